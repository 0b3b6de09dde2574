//! The schema of the value `config`. It comes from the manual's tables of keys, which a test keeps
//! equal to the daemon's, so that Helm refuses a mistyped key before it replaces any pod.

use anyhow::{Context, Result};
use serde_json::{Value, json};

/// Returns the chart's schema with a new part for `config`. The other parts are written by hand.
pub fn with_config(schema: &str, reference: &str) -> Result<String> {
    let mut schema: Value = serde_json::from_str(schema).context("the schema is not JSON")?;
    let section = reference.split("\n## ").find(|it| it.starts_with("Keys\n"));
    schema["properties"]["config"] = of_keys(section.context("the manual lists no keys")?);
    Ok(format!("{schema:#}\n"))
}

fn of_keys(tables: &str) -> Value {
    let rows = Vec::from_iter(tables.lines().filter_map(|row| {
        let (key, rest) = row.strip_prefix("| `")?.split_once("` | ")?;
        Some((key, rest.split(" | ").next()?.trim_matches('`')))
    }));
    let mut config = table();
    for &(key, default) in &rows {
        let mut place = &mut config;
        for name in key.split('.') {
            place = match name {
                "NAME" => &mut place["additionalProperties"],
                name => &mut place["properties"][name],
            };
            if !place.is_object() {
                *place = table();
            }
        }
        // A key without a default may override one of the same name, as a queue's `idle` keys do.
        let name = key.rsplit('.').next();
        let is_switch = rows.iter().any(|&(other, default)| {
            other.rsplit('.').next() == name && matches!(default, "true" | "false")
        });
        *place = json!({"type": types(default, is_switch)});
    }
    config
}

fn table() -> Value {
    json!({"type": "object", "additionalProperties": false})
}

/// Only a switch takes a boolean, since YAML reads `off` and `no` as booleans.
fn types(default: &str, is_switch: bool) -> Value {
    match default.chars().next() {
        Some('"') => json!("string"),
        Some('0'..='9') => json!("number"),
        Some('[') if !default.contains("](") => json!("array"),
        Some('{') => json!(["object", "string"]),
        _ if is_switch => json!("boolean"),
        _ => json!(["string", "array", "number"]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_get_their_tables_and_the_types_of_their_defaults() {
        let config = of_keys(
            "| Key | Default |\n\
             | `socket` | [above](#places) | yes | A path |\n\
             | `idle.only` | `false` | | A switch |\n\
             | `queues.NAME.idle.only` | none | | Replaces it |\n\
             | `queues.NAME.priority` | `0` | | A number |",
        );
        let queue = &config["properties"]["queues"]["additionalProperties"];
        assert_eq!(queue["additionalProperties"], false);
        assert_eq!(queue["properties"]["priority"]["type"], "number");
        assert_eq!(queue["properties"]["idle"]["properties"]["only"]["type"], "boolean");
        assert_eq!(config["properties"]["socket"]["type"][0], "string");
    }
}
