//! The operator's `[plugins.generic.settings]`, in which each table is one rule.

use hostler_sdk::{Attribute, Attributes, Result, Value, settings};

use crate::pattern::Pattern;

const KEYS: [&str; 4] = ["path", "resource", "class", "model"];

pub struct Rule {
    pub pattern: Pattern,
    pub resource: String,
    pub class: String,
    pub model: String,
}

/// The good rules, and a sentence about each bad one.
pub fn read() -> (Vec<Rule>, Vec<String>) {
    let mut tables: Vec<(String, Vec<Attribute>)> = Vec::new();
    for Attribute { name, value } in settings::all() {
        let name = format!("settings.{name}");
        let (table, key) = name.rsplit_once('.').unwrap_or_default();
        let field = Attribute::new(key, value);
        match tables.iter_mut().find(|(name, _)| name == table) {
            Some((_, fields)) => fields.push(field),
            None => tables.push((table.into(), vec![field])),
        }
    }
    let (mut rules, mut problems) = (Vec::new(), Vec::new());
    for (table, fields) in tables {
        match rule(&fields) {
            Ok(rule) => rules.push(rule),
            Err(why) => problems.push(format!("plugins.generic.{table} is ignored: {why}")),
        }
    }
    (rules, problems)
}

fn rule(fields: &[Attribute]) -> Result<Rule> {
    for Attribute { name, value } in fields {
        if !KEYS.contains(&name.as_str()) {
            return Err(format!("its key {name:?} is not one of {}", KEYS.join(", ")));
        } else if !matches!(value, Value::Text(_)) {
            return Err(format!("its {name} must be text"));
        }
    }
    let pattern = Pattern::parse(fields.text("path").ok_or("it needs a path, like /dev/acme*")?)?;
    let resource = fields.text("resource").ok_or("it needs a resource, like acme.com/card")?;
    let class = fields.text("class").unwrap_or("device");
    let model = fields.text("model").unwrap_or("character device");
    if !resource.split_once('/').is_some_and(|(domain, name)| is_part(domain) && is_part(name)) {
        return Err(format!("its resource {resource:?} is not like acme.com/card"));
    }
    let is_lower = class.starts_with(char::is_lowercase) && !class.contains(char::is_uppercase);
    if !is_part(class) || !is_lower {
        return Err(format!("its class {class:?} is not a word in small letters, like camera"));
    }
    if model.len() > 128 || model.contains(char::is_control) {
        return Err("its model is not one short line".into());
    }
    Ok(Rule { pattern, resource: resource.into(), class: class.into(), model: model.into() })
}

fn is_part(part: &str) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    part.len() <= 63
        && part.starts_with(edge)
        && part.ends_with(edge)
        && part.chars().all(|c| edge(c) || "-_.".contains(c))
}
