//! The places where a configuration names devices, and what can be wrong with such a name.

use hostler_core::Inventory;

use super::Settings;
use crate::{InvalidSetting, SettingWarning};

/// A name of devices, with the key of the list or table that has it.
pub type DeviceName = (Vec<&'static str>, String);

impl Settings {
    fn device_names(&self) -> Vec<DeviceName> {
        let lists = [
            (["devices", "allow"], self.devices.allow.as_deref()),
            (["devices", "exclude"], Some(&self.devices.exclude[..])),
            (["sharing", "devices"], self.sharing.devices.as_deref()),
            (["partitioning", "on-demand"], Some(&self.partitioning.on_demand[..])),
        ];
        let mut all = Vec::new();
        for (key, names) in lists {
            all.extend(names.into_iter().flatten().map(|name| (key.into(), name.clone())));
        }
        all.extend(self.front_end_names.iter().cloned());
        all.extend(self.device_labels.keys().map(|name| (vec!["device-labels"], name.clone())));
        all.extend(self.measured_names());
        all
    }

    /// Returns a note for each named device that this node lacks. That is no error, since the
    /// device may appear later, but it is more often a typo that leaves a limit without effect.
    pub fn unknown_devices(&self, inventory: &Inventory) -> Vec<SettingWarning> {
        let lacking = |who: String, key: &[&str], name: &str| {
            let text = format!("{who} names {name:?}, which this node does not have");
            SettingWarning::at(key, Some(name), text)
        };
        let mut unknown = self.device_names();
        unknown.retain(|(_, name)| inventory.all_named(name).is_empty());
        let mut notes =
            Vec::from_iter(unknown.iter().map(|(key, name)| lacking(key.join("."), key, name)));
        for queue in self.queues().iter() {
            let limits = [
                ("guaranteed", &queue.guaranteed),
                ("maximum", &queue.maximum),
                ("per-user", &queue.per_user),
            ];
            let is_known = |name: &str| inventory.devices().iter().any(|it| it.answers_to(name));
            notes.extend(limits.into_iter().find_map(|(limit, amounts)| {
                let name = amounts.keys().find(|name| !is_known(name))?;
                Some(lacking(
                    format!("queue {}", queue.name),
                    &["queues", &queue.name, limit],
                    name,
                ))
            }));
        }
        notes
    }

    /// Returns a note for each policy that the settings name, and that is not loaded.
    pub fn unknown_policies(
        &self,
        has_placement: impl Fn(&str) -> bool,
        has_ordering: impl Fn(&str) -> bool,
        has_admission: impl Fn(&str) -> bool,
    ) -> Vec<SettingWarning> {
        let missing = self.scheduling.admission.iter().filter(|name| !has_admission(name));
        let mut notes = Vec::from_iter(missing.map(|name| {
            let text =
                format!("no admission plugin {name:?} is loaded, so only admins' requests pass");
            SettingWarning::at(&["scheduling", "admission"], Some(name), text)
        }));
        for queue in self.queues().iter() {
            let own = self.queues.get(&*queue.name);
            let note = |kind, is_own, name, fallback| {
                let queue: &str = &queue.name;
                let text =
                    format!("queue {queue}: no {kind} policy {name:?} is loaded, so {fallback}");
                let key: &[&str] =
                    if is_own { &["queues", queue, kind] } else { &["scheduling", kind] };
                SettingWarning::at(key, None, text)
            };
            if !has_placement(&queue.placement) {
                let is_own = own.is_some_and(|own| own.placement.is_some());
                notes.push(note(
                    "placement",
                    is_own,
                    &queue.placement,
                    "it gets the first free devices",
                ));
            }
            if !has_ordering(&queue.ordering) {
                let is_own = own.is_some_and(|own| own.ordering.is_some());
                notes.push(note(
                    "ordering",
                    is_own,
                    &queue.ordering,
                    "its oldest request goes first",
                ));
            }
        }
        notes
    }

    /// Refuses other tools' lists and ranges, which would silently match no device here.
    pub(super) fn check_device_names(&self) -> Result<(), InvalidSetting> {
        for (key, name) in self.device_names() {
            let problem = match name.as_str() {
                "all" | "*" => "names no device; name a class, like \"gpu\"",
                _ if name.contains(',') => "is a list; name each device by itself",
                _ if is_range(&name) => "is a range; name each device by itself",
                _ => continue,
            };
            return Err(InvalidSetting::at(&key, format!("{name:?} {problem}")).item(&name));
        }
        Ok(())
    }
}

/// Like `0-3`, `0..3` or `gpu:0-3`.
fn is_range(name: &str) -> bool {
    let is_index = |text: &str| text.trim().parse::<u16>().is_ok();
    ["-", "–", ".."].iter().filter_map(|dash| name.rsplit_once(dash)).any(|(first, last)| {
        first.trim_end().rsplit([':', ' ']).next().is_some_and(is_index) && is_index(last)
    })
}
