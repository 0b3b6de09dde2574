//! What a valid configuration names that this node does not have. That is no error, since a device
//! or a plugin may be yet to come, but it is more often a slip that leaves a limit without effect.

use hostler_core::Inventory;

use super::Config;

impl Config {
    pub fn unknown_devices(&self, inventory: &Inventory) -> Vec<String> {
        let lacking =
            |who, name: &str| format!("{who} names {name:?}, which this node does not have");
        let mut unknown = self.device_names();
        unknown.retain(|(_, name)| inventory.all_named(name).is_empty());
        let mut notes =
            Vec::from_iter(unknown.iter().map(|(key, name)| lacking(key.join("."), name)));
        for queue in self.queues().iter() {
            let mut limits =
                [&queue.guaranteed, &queue.maximum, &queue.per_user].into_iter().flatten();
            let unknown =
                limits.find(|(key, _)| !inventory.devices().iter().any(|it| it.answers_to(key)));
            notes.extend(unknown.map(|(key, _)| lacking(format!("queue {}", queue.name), key)));
        }
        notes
    }

    /// `places` and `orders` tell whether a policy of that name is loaded.
    pub fn unknown_policies(
        &self,
        places: impl Fn(&str) -> bool,
        orders: impl Fn(&str) -> bool,
    ) -> Vec<String> {
        let mut notes = Vec::new();
        for queue in self.queues().iter() {
            let note = |kind, name, so| {
                format!("queue {}: no {kind} policy {name:?} is loaded, so {so}", queue.name)
            };
            if !places(&queue.placement) {
                notes.push(note("placement", &queue.placement, "it gets the first free devices"));
            }
            if !orders(&queue.ordering) {
                notes.push(note("ordering", &queue.ordering, "its oldest request goes first"));
            }
        }
        notes
    }
}
