//! Which devices each cluster manager has to itself.

use std::collections::BTreeSet;

use hostler_core::{FrontEnd, Inventory};

use super::{Config, Mistake};

/// The `devices` and `exclude` of a front end's table.
#[derive(Clone, Copy)]
pub(crate) struct Selection<'a> {
    pub devices: Option<&'a [String]>,
    pub exclude: &'a [String],
}

impl Selection<'_> {
    /// Partitions go with their card.
    pub fn positions(self, inventory: &Inventory) -> BTreeSet<usize> {
        let named = |names: &[String]| {
            BTreeSet::from_iter(names.iter().flat_map(|name| inventory.with_partitions(Some(name))))
        };
        &self.devices.map_or_else(|| (0..inventory.devices().len()).collect(), named)
            - &named(self.exclude)
    }
}

impl Config {
    /// `None` while that front end is off.
    pub fn selection(&self, front_end: FrontEnd) -> Option<Selection<'_>> {
        let (devices, exclude) = match front_end {
            FrontEnd::Kubernetes => self.kubernetes.as_ref().map(|it| (&it.devices, &it.exclude)),
            FrontEnd::Yarn => self.yarn.as_ref().map(|it| (&it.devices, &it.exclude)),
            FrontEnd::Containers => self.containers.as_ref().map(|it| (&it.devices, &it.exclude)),
        }?;
        Some(Selection { devices: devices.as_deref(), exclude })
    }

    /// A manager that names no devices gets those that the other does not.
    pub(super) fn give_devices(&self, inventory: &mut Inventory) {
        let managers = FrontEnd::MANAGERS.into_iter();
        let mut managers =
            Vec::from_iter(managers.filter_map(|it| Some((it, self.selection(it)?))));
        managers.sort_by_key(|(_, selection)| selection.devices.is_none());
        for (manager, selection) in managers {
            for at in selection.positions(inventory) {
                if selection.devices.is_some() || inventory.owner(at).is_none() {
                    inventory.give(at, manager);
                }
            }
        }
    }

    /// Two different names for one device can be told only from the inventory, which withholds it.
    pub(super) fn check_owners(&self) -> Result<(), Mistake> {
        if let Some(name) = self.queues.keys().find(|name| FrontEnd::of_queue(name).is_some()) {
            let problem = format!("this name is taken by the leases of [{name}]");
            return Err(Mistake::at(&["queues", name], problem));
        }
        match FrontEnd::MANAGERS.map(|manager| self.selection(manager).map(|it| it.devices)) {
            [Some(None), Some(None)] => Err(Mistake::at(
                &["yarn"],
                "it and [kubernetes] would both have every device; give one of them `devices`",
            )),
            [Some(Some(first)), Some(Some(second))] => {
                let excluded =
                    |manager| self.selection(manager).is_some_and(|it| !it.exclude.is_empty());
                let both = second.iter().find(|name| first.contains(name));
                both.filter(|_| !FrontEnd::MANAGERS.into_iter().any(excluded)).map_or(
                    Ok(()),
                    |name| {
                        let problem = format!("{name:?} is also in kubernetes.devices");
                        Err(Mistake::at(&["yarn", "devices"], problem).item(name))
                    },
                )
            }
            _ => Ok(()),
        }
    }
}
