//! A `[notify.NAME]` table of the configuration.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use hostler_engine::InvalidSetting;
use hostler_engine::settings::within;
use serde::Deserialize;

use super::topic::Topic;

/// Each target may hold a thread of the pool that the health checks use too.
const MAX_TARGETS: usize = 16;
const MAX_NAME: usize = 64;

pub type Targets = BTreeMap<String, Target>;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Target {
    pub url: Option<Url>,
    pub url_file: Option<PathBuf>,
    pub program: Option<PathBuf>,
    pub arguments: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub events: Vec<Topic>,
    #[serde(with = "hostler_core::duration")]
    pub timeout: Duration,
    #[serde(with = "hostler_core::duration")]
    pub retry: Duration,
}

impl Default for Target {
    fn default() -> Self {
        Self {
            url: None,
            url_file: None,
            program: None,
            arguments: Vec::new(),
            environment: BTreeMap::new(),
            events: Topic::DEFAULT.into(),
            timeout: Duration::from_secs(30),
            retry: Duration::from_secs(5),
        }
    }
}

/// A webhook's address. Whoever knows it can post there, so no message quotes it.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Url(String);

impl Url {
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

impl TryFrom<String> for Url {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        let (scheme, rest) = text.split_once("://").unwrap_or_default();
        if !["https", "http"].contains(&&*scheme.to_ascii_lowercase()) {
            Err("a webhook's URL begins with https:// or http://")
        } else if rest.is_empty() || rest.starts_with(['/', '?', '#']) {
            Err("the URL has no host")
        } else if rest.contains(|c: char| c.is_whitespace() || c.is_control()) {
            Err("the URL has a space or a line break in it; give one URL, and write a space as %20")
        } else {
            Ok(Self(text.into()))
        }
    }
}

/// Runs the checks that do not depend on this machine.
pub fn check(targets: &Targets) -> Result<(), InvalidSetting> {
    if let Some(name) = targets.keys().nth(MAX_TARGETS) {
        let problem = format!("there may be at most {MAX_TARGETS} targets");
        return Err(InvalidSetting::at(&["notify", name], problem));
    }
    targets.iter().try_for_each(|(name, target)| target.check(name))
}

impl Target {
    fn check(&self, name: &str) -> Result<(), InvalidSetting> {
        let of_table = |problem: &str| Err(InvalidSetting::at(&["notify", name], problem));
        let of_key = |key, problem| Err(InvalidSetting::at(&["notify", name, key], problem));
        let is_plain = |c: char| c.is_alphanumeric() || "-_".contains(c);
        if !(1..=MAX_NAME).contains(&name.chars().count()) || !name.chars().all(is_plain) {
            return of_table(&format!("a name has 1 to {MAX_NAME} letters, digits, - and _"));
        }
        let receivers = [self.url.is_some(), self.url_file.is_some(), self.program.is_some()];
        match receivers.into_iter().filter(|&given| given).count() {
            0 => return of_table("say where its events go, with `url`, `url-file` or `program`"),
            1 => {}
            _ => return of_table("give only one of `url`, `url-file` and `program` in each table"),
        }
        for (key, path) in [("program", &self.program), ("url-file", &self.url_file)] {
            if path.as_ref().is_some_and(|path| path.to_string_lossy().contains("://")) {
                return of_key(key, "it takes a file's path; give a webhook's address as `url`");
            }
        }
        if self.program.is_none() && !self.arguments.is_empty() {
            return of_key("arguments", "only a `program` takes arguments");
        }
        if self.environment.keys().any(|name| name.is_empty() || name.contains(['=', '\0'])) {
            return of_key("environment", "write each variable like { NAME = \"value\" }");
        }
        if self.events.is_empty() {
            return of_key("events", "it is empty; leave it out to get the usual events");
        }
        let (least, minute) = (Duration::from_millis(10), Duration::from_secs(60));
        within(&["notify", name, "timeout"], self.timeout, least, 10 * minute)?;
        within(&["notify", name, "retry"], self.retry, least, minute)
    }
}
