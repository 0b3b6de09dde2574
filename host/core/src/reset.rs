//! A reset of a device, and when the daemon orders one by itself.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use crate::words::words;
use crate::{Attributes, Device, DeviceId, Inventory};

/// A device that has stayed well for this long after a reset starts with a new count.
const FORGOTTEN_AFTER: Duration = Duration::from_hours(24);
const LONGEST_BACKOFF: Duration = Duration::from_hours(24);

words! {
    ResetStage {
        /// The devices get no new leases, and are not free yet.
        Waiting = "waiting",
        /// The plugin's step runs, or the checks after it.
        Resetting = "resetting",
        /// The checks have found no lasting fault.
        Done = "done",
        Failed = "failed",
        Cancelled = "cancelled",
    }
}

impl ResetStage {
    pub fn is_over(self) -> bool {
        !matches!(self, Self::Waiting | Self::Resetting)
    }
}

/// How a plugin would reset a card.
#[derive(Clone, Debug, PartialEq)]
pub struct ResetMethod {
    pub plugin: String,
    /// They are kept whole, because a device may be missing in the middle of its reset.
    pub card: Device,
    pub companions: Vec<Device>,
    /// The system services that may keep the devices open.
    pub services: Vec<String>,
    pub attributes: Attributes,
}

impl ResetMethod {
    /// The card, and then its companions.
    pub fn devices(&self) -> Vec<Device> {
        [&self.card].into_iter().chain(&self.companions).cloned().collect()
    }

    pub fn reach(&self) -> Reach {
        Reach::of(&self.devices())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reset {
    pub method: ResetMethod,
    /// Who ordered it, or `None` if the daemon did.
    pub user: Option<String>,
    pub stage: ResetStage,
    /// When it reached that stage.
    pub since: SystemTime,
    /// The boot in which it was ordered.
    pub boot: String,
    /// Why it failed.
    pub error: Option<String>,
}

/// Some cards, with their partitions and all else at their PCI addresses. It also covers such
/// devices that appear later.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reach {
    ids: BTreeSet<DeviceId>,
    addresses: BTreeSet<String>,
}

impl Reach {
    pub fn of<'a>(devices: impl IntoIterator<Item = &'a Device>) -> Self {
        let mut reach = Self::default();
        for device in devices {
            reach.ids.extend([&device.id].into_iter().chain(&device.parent).cloned());
            reach.addresses.extend(device.pci.clone());
        }
        reach
    }

    pub fn covers(&self, device: &Device) -> bool {
        self.covers_id(&device.id, device.parent.as_ref())
            || device.pci.as_ref().is_some_and(|address| self.covers_address(address))
    }

    pub fn covers_address(&self, address: &str) -> bool {
        self.addresses.contains(address)
    }

    /// For a device that may have left the inventory.
    pub fn covers_id(&self, id: &DeviceId, parent: Option<&DeviceId>) -> bool {
        [id].into_iter().chain(parent).any(|id| self.ids.contains(id))
    }

    /// The devices that it covers, each with its position.
    pub fn within<'a>(
        &'a self,
        inventory: &'a Inventory,
    ) -> impl Iterator<Item = (usize, &'a Device)> {
        inventory.devices().iter().enumerate().filter(|(_, device)| self.covers(device))
    }
}

/// The automatic resets that one card has had lately.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ResetAttempts {
    pub count: u32,
    /// When the last one ended, or began if it has not ended.
    pub last: Option<SystemTime>,
}

impl ResetAttempts {
    /// Those that count against a fault which began at `since`.
    pub fn against(self, since: SystemTime) -> Self {
        let is_forgotten = self.last.is_some_and(|last| last + FORGOTTEN_AFTER < since);
        if is_forgotten { Self::default() } else { self }
    }

    /// With one more attempt at a fault which began at `since`.
    pub fn and_another(self, since: SystemTime, now: SystemTime) -> Self {
        Self { count: self.against(since).count.saturating_add(1), last: Some(now) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ResetRules {
    /// How long a fault must stand. The kernel or the driver may be recovering the device itself.
    pub settle: Duration,
    /// The pause before the second attempt. It doubles with each further one.
    pub backoff: Duration,
    pub limit: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AutoReset {
    Reset,
    /// Resets have not helped, so the device needs repair.
    GiveUp,
}

impl ResetRules {
    /// What the daemon does about a fault which began at `since`, and when.
    pub fn next(&self, attempts: ResetAttempts, since: SystemTime) -> (AutoReset, SystemTime) {
        let ResetAttempts { count, last } = attempts.against(since);
        let settled = since + self.settle;
        if count >= self.limit {
            return (AutoReset::GiveUp, settled);
        }
        let pause = self.backoff.saturating_mul(2_u32.saturating_pow(count.saturating_sub(1)));
        let rested = last.map(|last| last + pause.min(LONGEST_BACKOFF));
        (AutoReset::Reset, rested.map_or(settled, |rested| rested.max(settled)))
    }
}

#[cfg(test)]
mod tests {
    use super::AutoReset::{GiveUp, Reset};
    use super::*;

    const RULES: ResetRules =
        ResetRules { settle: Duration::from_secs(5), backoff: Duration::from_secs(60), limit: 3 };

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn device(id: &str, parent: Option<&str>, pci: Option<&str>) -> Device {
        Device {
            parent: parent.map(|id| id.parse().unwrap()),
            pci: pci.map(Into::into),
            ..Device::new(id.parse().unwrap(), 0, "example.com/card", "card")
        }
    }

    #[test]
    fn pause_doubles_with_each_attempt_until_the_limit() {
        let mut attempts = ResetAttempts::default();
        let schedule = [(); 4].map(|()| {
            let next = RULES.next(attempts, at(0));
            attempts = attempts.and_another(at(0), next.1);
            next
        });
        assert_eq!(schedule, [(Reset, at(5)), (Reset, at(65)), (Reset, at(185)), (GiveUp, at(5))]);
    }

    #[test]
    fn fault_that_returns_within_a_day_inherits_the_count_and_a_later_one_does_not() {
        let spent = ResetAttempts { count: 3, last: Some(at(0)) };
        assert_eq!(RULES.next(spent, at(86_400)).0, GiveUp);
        assert_eq!(RULES.next(spent, at(86_401)), (Reset, at(86_406)));
        assert_eq!(spent.and_another(at(86_401), at(86_406)).count, 1);
    }

    #[test]
    fn no_pause_is_longer_than_a_day() {
        let rules = ResetRules { backoff: Duration::MAX, limit: u32::MAX, ..RULES };
        let attempts = ResetAttempts { count: 500, last: Some(at(0)) };
        assert_eq!(rules.next(attempts, at(0)), (Reset, at(86_400)));
    }

    #[test]
    fn device_that_names_another_plugins_card_as_its_own_does_not_reach_it() {
        let found = |devices| crate::Findings { devices, ..Default::default() };
        let own = found(vec![device("card", None, None), device("part", Some("unlisted"), None)]);
        let lies = ["card", "unlisted"].map(|parent| Device {
            resource: "example.com/liar".into(),
            ..device(&format!("on-{parent}"), Some(parent), None)
        });
        let inventory = Inventory::join([("own", &own), ("liar", &found(lies.into()))]);
        let reach = Reach::of(&inventory.devices()[2..]);
        assert_eq!(Vec::from_iter(reach.within(&inventory).map(|(at, _)| at)), [2, 3]);
    }

    #[test]
    fn reach_of_a_partition_is_its_card_with_all_that_is_on_it() {
        let reach = Reach::of([&device("part", Some("card"), Some("0000:01:00.0"))]);
        let devices = [
            device("card", None, None),
            device("sibling", Some("card"), None),
            device("port", None, Some("0000:01:00.0")),
            device("other", None, Some("0000:02:00.0")),
            device("unplaced", None, None),
        ];
        assert_eq!(devices.map(|it| reach.covers(&it)), [true, true, true, false, false]);
    }
}
