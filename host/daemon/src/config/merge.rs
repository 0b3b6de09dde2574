//! Merges the files' tables. No file overrides another, so their order does not matter.

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use super::Config;

/// Adds the keys of `from` to `into`. If both have a key, and `agree` denies that its two values
/// are the same, the key is the error.
pub fn merge<'i>(
    into: &mut DeTable<'i>,
    from: DeTable<'i>,
    table: &[&str],
    agree: &impl Fn(&[&str], &DeValue<'i>, &DeValue<'i>) -> bool,
) -> Result<(), Vec<String>> {
    let mut entries = Vec::from_iter(from);
    entries.sort_by_key(|(name, _)| name.span().start);
    for (name, value) in entries {
        let Some(earlier) = into.get_mut(&name) else {
            into.insert(name, value);
            continue;
        };
        let key = [table, &[name.get_ref()]].concat();
        match (earlier.get_mut(), value.into_inner()) {
            (DeValue::Table(into), DeValue::Table(from)) => merge(into, from, &key, agree)?,
            (earlier, later) if agree(&key, earlier, &later) => {}
            _ => return Err(key.into_iter().map(String::from).collect()),
        }
    }
    Ok(())
}

/// Returns the configuration that sets only this key. By comparing two of these, `"60s"` is found
/// to be the same as `"1m"`.
pub fn with_only(key: &[&str], value: &DeValue<'_>) -> Option<Config> {
    let document = key.iter().rev().fold(value.clone(), |inner, &name| {
        DeValue::Table(DeTable::from_iter([(unplaced(name.into()), unplaced(inner))]))
    });
    Config::deserialize(deserializer(document)).ok()
}

pub fn plain(value: &DeValue<'_>) -> Option<toml::Value> {
    toml::Value::deserialize(deserializer(value.clone())).ok()
}

/// The spans of its errors are useless, since a merged table has those of several files.
pub fn deserializer(value: DeValue<'_>) -> ValueDeserializer<'_> {
    unplaced(value).into()
}

fn unplaced<T>(value: T) -> Spanned<T> {
    Spanned::new(0..0, value)
}
