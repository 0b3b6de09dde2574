//! The operator's table, `[plugins.nvidia.settings]`.

use hostler_sdk::{Attribute, Value, settings};

use crate::health::Action;

pub struct Settings {
    xids: Vec<(u32, Action)>,
    /// How long the hardware must slow a GPU down before that counts.
    pub throttle_seconds: u64,
    /// A bad setting costs only itself.
    pub complaints: Vec<String>,
}

impl Settings {
    pub fn read() -> Self {
        let mut read = Self { xids: Vec::new(), throttle_seconds: 60, complaints: Vec::new() };
        for setting in settings::all() {
            if let Err(why) = read.take(&setting) {
                read.complaints.push(format!("the setting {} is ignored: {why}", setting.name));
            }
        }
        read
    }

    fn take(&mut self, Attribute { name, value }: &Attribute) -> Result<(), String> {
        if let Some(code) = name.strip_prefix("xid.").and_then(|code| code.parse().ok()) {
            let action = if let Value::Text(word) = value { Action::parse(word) } else { None };
            let words = || Action::ALL.map(Action::word).join(", ");
            self.xids.push((code, action.ok_or_else(|| format!("it must be one of {}", words()))?));
        } else if name == "throttle-seconds" {
            let Value::Integer(seconds @ 0..) = value else {
                return Err("it must be a whole number of seconds".into());
            };
            self.throttle_seconds = seconds.unsigned_abs();
        } else {
            return Err("the settings are xid.NUMBER and throttle-seconds".into());
        }
        Ok(())
    }

    pub fn action(&self, xid: u32, default: Action) -> Action {
        self.xids.iter().find(|(code, _)| *code == xid).map_or(default, |&(_, action)| action)
    }
}
