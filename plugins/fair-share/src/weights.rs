//! The plugin's settings: how much each user is due, against the others.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use hostler_sdk::{Attribute, Result, Value};

const ALLOWED: RangeInclusive<f64> = 0.001..=1000.0;

#[derive(Debug, Default)]
pub struct Weights(BTreeMap<String, f64>);

impl Weights {
    pub fn new(settings: &[Attribute]) -> Result<Self> {
        settings.iter().map(weight).collect::<Result<_>>().map(Self)
    }

    pub fn of(&self, user: &str) -> f64 {
        self.0.get(user).copied().unwrap_or(1.0)
    }
}

fn weight(Attribute { name, value }: &Attribute) -> Result<(String, f64)> {
    let Some(user) = name.strip_prefix("weights.") else {
        return Err(format!("it has no setting {name}; write a weight like weights.alice = 2"));
    };
    let weight = match *value {
        Value::Integer(integer) => Some(integer as f64),
        Value::Real(real) => Some(real),
        _ => None,
    };
    match weight.filter(|weight| ALLOWED.contains(weight)) {
        Some(weight) => Ok((user.into(), weight)),
        None => Err(format!(
            "its setting {name} must be a number from {} to {}",
            ALLOWED.start(),
            ALLOWED.end()
        )),
    }
}
