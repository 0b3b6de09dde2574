//! The tables that say who gets which devices, and when.

use std::collections::BTreeMap;
use std::time::Duration;

use hostler_core::{Amount, Amounts, Inventory, Labels, Members, Queue, Queues, printable};
use serde::{Deserialize, Deserializer, de};

use super::Settings;
use super::checks::{known_groups, known_users, within};
use super::tables::{some_names, some_users};
use crate::accounts::Accounts;
use crate::{Error, InvalidSetting};

const MAX_QUEUES: usize = 64;
const MAX_ADMISSION_PLUGINS: usize = 16;
const MAX_LABELS: usize = 64;
const TEN_YEARS: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Scheduling {
    pub placement: String,
    pub ordering: String,
    pub user_placements: Vec<String>,
    pub admission: Vec<String>,
    #[serde(with = "hostler_core::duration")]
    half_life: Duration,
    #[serde(with = "hostler_core::duration")]
    patience: Duration,
}

impl Default for Scheduling {
    fn default() -> Self {
        Self {
            placement: "topology".into(),
            ordering: "fifo".into(),
            user_placements: vec!["topology".into(), "spread".into()],
            admission: Vec::new(),
            half_life: Queues::HALF_LIFE,
            patience: Queues::PATIENCE,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct QueueConfig {
    #[serde(deserialize_with = "some_users")]
    users: Option<Vec<String>>,
    groups: Option<Vec<String>>,
    #[serde(deserialize_with = "amounts")]
    guaranteed: Amounts,
    #[serde(deserialize_with = "amounts")]
    maximum: Amounts,
    #[serde(deserialize_with = "amounts")]
    per_user: Amounts,
    #[serde(with = "hostler_core::duration")]
    default_time: Option<Duration>,
    #[serde(with = "hostler_core::duration")]
    max_time: Option<Duration>,
    pub(super) placement: Option<String>,
    pub(super) ordering: Option<String>,
    pub(super) idle: super::IdleOverrides,
    priority: i32,
    preemptible: bool,
    preemptible_exceeds_per_user: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Sharing {
    allow: bool,
    #[serde(deserialize_with = "some_names")]
    pub devices: Option<Vec<String>>,
    smallest: f64,
    pub overrun: super::Overrun,
}

impl Default for Sharing {
    fn default() -> Self {
        Self { allow: false, devices: None, smallest: 0.01, overrun: super::Overrun::Flag }
    }
}

/// A table of labels. A number or a boolean needs no quotes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LabelTable(pub Labels);

impl<'de> Deserialize<'de> for LabelTable {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let table = BTreeMap::<String, LabelValue>::deserialize(from)?;
        Ok(Self(table.into_iter().map(|(name, LabelValue(value))| (name, value)).collect()))
    }
}

struct LabelValue(String);

impl<'de> Deserialize<'de> for LabelValue {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(from)? {
            toml::Value::String(text) => Ok(Self(text)),
            plain @ (toml::Value::Integer(_) | toml::Value::Boolean(_)) => {
                Ok(Self(plain.to_string()))
            }
            _ => Err(de::Error::custom(
                "a label is text; put quotes around a name or a value that has a dot",
            )),
        }
    }
}

/// A table like `{ gpu = 4 }`, or YARN's `"[yarn.io/gpu=4]"`.
fn amounts<'de, D: Deserializer<'de>>(from: D) -> Result<Amounts, D::Error> {
    const LIKE: &str = "like { gpu = 4 } or \"[yarn.io/gpu=4]\"";
    let wrong = |what: &dyn std::fmt::Display| {
        de::Error::custom(format!("{what} is no absolute amount of a resource, {LIKE}"))
    };
    let pairs: Vec<(String, f64)> = match toml::Value::deserialize(from)? {
        toml::Value::Table(table) => {
            let pair = |(key, value): (String, toml::Value)| match value {
                toml::Value::Table(_) => Err(de::Error::custom(format!(
                    "{key} is no resource; put quotes around a name that has a dot"
                ))),
                _ => Ok((key, value.clone().try_into().map_err(|_| wrong(&value))?)),
            };
            table.into_iter().map(pair).collect::<Result<_, D::Error>>()?
        }
        toml::Value::String(text) => {
            let list = text.trim().strip_prefix('[').and_then(|text| text.strip_suffix(']'));
            let items = list.ok_or_else(|| wrong(&format!("{text:?}")))?.split(',').map(str::trim);
            // YARN's amounts always name these two, which are not Hostler's to hand out.
            let ours = |item: &&str| {
                !matches!(item.split('=').next().map(str::trim), Some("memory" | "vcores" | ""))
            };
            let pair = |item: &str| {
                let (key, number) = item.split_once('=')?;
                Some((key.trim().to_owned(), number.trim().parse().ok()?))
            };
            let pairs = items.filter(ours).map(|item| pair(item).ok_or_else(|| wrong(&item)));
            pairs.collect::<Result<_, _>>()?
        }
        other => return Err(wrong(&other)),
    };
    let mut amounts = Amounts::new();
    for (key, number) in pairs {
        // YARN's own resources are vendor-neutral, as our classes are.
        let key = key.strip_prefix("yarn.io/").unwrap_or(&key);
        if amounts.insert(key.into(), number.try_into().map_err(de::Error::custom)?).is_some() {
            return Err(de::Error::custom(format!("{key} is given twice")));
        }
    }
    Ok(amounts)
}

impl Settings {
    pub fn queues(&self) -> Queues {
        let Scheduling { placement, ordering, half_life, patience, .. } = &self.scheduling;
        let mut tables = self.queues.clone();
        tables.entry(Queues::DEFAULT.into()).or_default();
        let queue = |(name, table): (String, QueueConfig)| Queue {
            name: name.into(),
            members: (table.users.is_some() || table.groups.is_some()).then(|| Members {
                users: table.users.unwrap_or_default(),
                groups: table.groups.unwrap_or_default(),
            }),
            guaranteed: table.guaranteed,
            maximum: table.maximum,
            per_user: table.per_user,
            default_time: table.default_time,
            max_time: table.max_time,
            placement: table.placement.unwrap_or_else(|| placement.clone()),
            ordering: table.ordering.unwrap_or_else(|| ordering.clone()),
            priority: table.priority,
            preemptible: table.preemptible,
            preemptible_exceeds_per_user: table.preemptible_exceeds_per_user,
        };
        let mut queues = Queues::new(tables.into_iter().map(queue), *half_life, *patience);
        (queues.preemption, queues.booking) = (self.preemption.rules(), self.booking.rules());
        let managed =
            |all: Queues, pool: &super::Pool| all.with_manager(pool.manager, placement, ordering);
        self.pools.iter().fold(queues, managed).with_grace(self.leases.kill_after)
    }

    /// Looks up the groups whose members have rights. This may block.
    pub fn accounts(&self) -> Result<Accounts, Error> {
        let of_queues = self.queues.values().flat_map(|queue| queue.groups.iter().flatten());
        Accounts::new(self.admin_group.clone(), of_queues.chain(&self.admin_group).collect())
    }

    /// Gives devices their labels, and says whose they are and which may be shared or split.
    pub fn annotate(&self, inventory: &mut Inventory) {
        self.give_devices(inventory);
        self.partitioning.on_demand.iter().for_each(|name| inventory.split_on_demand(name));
        inventory.label(None, &self.labels.0);
        let mut tables = Vec::from_iter(&self.device_labels);
        // The name that matches the fewest devices is applied last, and so wins.
        tables.sort_by_cached_key(|(name, _)| std::cmp::Reverse(inventory.all_named(name).len()));
        tables.into_iter().for_each(|(name, labels)| inventory.label(Some(name), &labels.0));
        let smallest = self.sharing.smallest.try_into().unwrap_or(Amount::ONE);
        match &self.sharing {
            Sharing { allow: false, .. } => {}
            Sharing { devices: None, .. } => inventory.share(Some("gpu"), smallest),
            Sharing { devices: Some(names), .. } => {
                names.iter().for_each(|name| inventory.share(Some(name), smallest));
            }
        }
    }

    pub(super) fn check_scheduling(&self) -> Result<(), InvalidSetting> {
        let second = Duration::from_secs(1);
        within(&["scheduling", "half-life"], self.scheduling.half_life, second, TEN_YEARS)?;
        within(&["scheduling", "patience"], self.scheduling.patience, second, TEN_YEARS)?;
        self.scheduling.check_admission()?;
        self.preemption.check()?;
        self.booking.check()?;
        if !(0.001..=1.0).contains(&self.sharing.smallest) {
            let problem = "it must be between 0.001 and 1";
            return Err(InvalidSetting::at(&["sharing", "smallest"], problem));
        }
        if self.queues.len() > MAX_QUEUES {
            let problem = format!("there may be {MAX_QUEUES} at most");
            return Err(InvalidSetting::at(&["queues"], problem));
        }
        check_labels(&["labels"], &self.labels.0)?;
        for (name, labels) in &self.device_labels {
            check_labels(&["device-labels", name], &labels.0)?;
        }
        self.queues.iter().try_for_each(|(name, queue)| queue.check(name))
    }

    /// Checks that the queues' users and groups exist. This may block.
    pub(super) fn check_members(&self) -> Result<(), InvalidSetting> {
        self.queues.iter().try_for_each(|(name, QueueConfig { users, groups, .. })| {
            known_users(&["queues", name, "users"], users.as_deref().unwrap_or_default())?;
            known_groups(&["queues", name, "groups"], groups.as_deref().unwrap_or_default())
        })
    }
}

impl Scheduling {
    fn check_admission(&self) -> Result<(), InvalidSetting> {
        let invalid = |problem: String| InvalidSetting::at(&["scheduling", "admission"], problem);
        if self.admission.len() > MAX_ADMISSION_PLUGINS {
            return Err(invalid(format!("there may be {MAX_ADMISSION_PLUGINS} plugins at most")));
        }
        for (at, name) in self.admission.iter().enumerate() {
            let in_name =
                |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b"-_".contains(&b);
            let problem = if name.is_empty() || !name.bytes().all(in_name) {
                "is no plugin's name; give each name by itself, as `hostler plugin list` shows it"
            } else if self.admission[..at].contains(name) {
                "is listed twice"
            } else {
                continue;
            };
            return Err(invalid(format!("{name:?} {problem}")).item(name));
        }
        Ok(())
    }
}

impl QueueConfig {
    fn check(&self, name: &str) -> Result<(), InvalidSetting> {
        if !is_word(name) {
            return Err(InvalidSetting::at(&["queues", name], format!("a queue's name is {WORD}")));
        }
        let exceeds = |(key, guaranteed): &(&String, &Amount)| {
            self.maximum.get(*key).is_some_and(|most| *guaranteed > most)
        };
        if let Some((key, guaranteed)) = self.guaranteed.iter().find(exceeds) {
            let problem = format!("{} is more than its maximum", guaranteed.named(key));
            return Err(InvalidSetting::at(&["queues", name, "guaranteed"], printable(&problem)));
        }
        let (second, most) = (Duration::from_secs(1), self.max_time.unwrap_or(TEN_YEARS));
        within(&["queues", name, "max-time"], most, second, TEN_YEARS)?;
        within(&["queues", name, "default-time"], self.default_time.unwrap_or(most), second, most)
    }
}

const WORD: &str = "1 to 63 letters, digits and -_./";

fn is_word(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_./".contains(&b))
}

fn check_labels(table: &[&str], labels: &Labels) -> Result<(), InvalidSetting> {
    if labels.len() > MAX_LABELS {
        let problem = format!("there may be {MAX_LABELS} labels at most");
        return Err(InvalidSetting::at(table, problem));
    }
    for (name, value) in labels {
        let at = |problem: String| Err(InvalidSetting::at(&[table, &[name]].concat(), problem));
        if !is_word(name) {
            return at(format!("a label's name is {WORD}"));
        }
        if value.len() > 128 || printable(value) != *value {
            return at("a label's value is one line of up to 128 bytes".into());
        }
    }
    Ok(())
}
