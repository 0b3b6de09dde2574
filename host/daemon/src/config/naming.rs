//! The places where a configuration names devices, and what can be wrong with such a name.

use hostler_core::FrontEnd;

use super::{Config, Mistake};

impl Config {
    /// Each with the key of its list or table.
    pub(super) fn device_names(&self) -> Vec<(Vec<&'static str>, &String)> {
        let mut all = Vec::new();
        let mut lists = vec![
            (["devices", "allow"], self.devices.allow.as_deref()),
            (["devices", "exclude"], Some(&self.devices.exclude[..])),
            (["sharing", "devices"], self.sharing.devices.as_deref()),
        ];
        for &front_end in FrontEnd::ALL {
            let Some(selection) = self.selection(front_end) else { continue };
            lists.push(([front_end.word(), "devices"], selection.devices));
            lists.push(([front_end.word(), "exclude"], Some(selection.exclude)));
        }
        for (key, names) in lists {
            all.extend(names.into_iter().flatten().map(|name| (key.into(), name)));
        }
        all.extend(self.device_labels.keys().map(|name| (vec!["device-labels"], name)));
        let replicated = self.kubernetes.iter().flat_map(|it| it.replicas.keys());
        all.extend(replicated.map(|name| (vec!["kubernetes", "replicas"], name)));
        all
    }

    /// Other tools' ways to name several devices would match none here, and so exclude none.
    pub(super) fn check_device_names(&self) -> Result<(), Mistake> {
        for (key, name) in self.device_names() {
            let problem = match name.as_str() {
                "all" | "*" => "names no device; name a class, like \"gpu\"",
                _ if name.contains(',') => "is a list; name each device by itself",
                _ if is_range(name) => "is a range; name each device by itself",
                _ => continue,
            };
            return Err(Mistake::at(&key, format!("{name:?} {problem}")).item(name));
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
