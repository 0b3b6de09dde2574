//! The plugin's own table in the configuration.

pub use crate::host::settings::all;
use crate::{Attributes, Result, Value};

/// A setting that is `true` or `false`, if the operator has set it.
pub fn flag(name: &str) -> Result<Option<bool>> {
    match all().value(name) {
        None => Ok(None),
        Some(Value::Flag(flag)) => Ok(Some(*flag)),
        Some(_) => Err(format!("the setting `{name}` must be true or false")),
    }
}

/// A note for each setting that is not one of these, for `Findings::notes`.
pub fn unknown(known: &[&str]) -> Vec<String> {
    let why = match known {
        [] => "the plugin has no settings".into(),
        [only] => format!("there is only {only}"),
        [others @ .., last] => format!("there are only {} and {last}", others.join(", ")),
    };
    let unknown = all().into_iter().filter(|setting| !known.contains(&setting.name.as_str()));
    unknown.map(|setting| format!("the setting {} is ignored: {why}", setting.name)).collect()
}
