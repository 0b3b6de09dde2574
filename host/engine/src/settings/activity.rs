//! The settings for leases that use too little of their devices, or too much.

use std::time::Duration;

use hostler_core::{IdleRule, Lease, Queues, Reclaim};
use serde::{Deserialize, Deserializer, de};

use super::Settings;
use super::checks::{known_users, within};
use super::tables::users;
use crate::InvalidSetting;

const SHORTEST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(30 * 24 * 60 * 60);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Idle {
    #[serde(with = "hostler_core::duration")]
    window: Duration,
    #[serde(deserialize_with = "percentage")]
    threshold: f64,
    action: IdleAction,
    #[serde(with = "hostler_core::duration")]
    grace: Duration,
    only_if_awaited: bool,
    #[serde(deserialize_with = "users")]
    exempt_users: Vec<String>,
    reservations: IdleOverrides,
}

/// The keys of `[idle]` that differ for a queue, or for reservations.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct IdleOverrides {
    #[serde(with = "hostler_core::duration")]
    window: Option<Duration>,
    #[serde(deserialize_with = "some_percentage")]
    threshold: Option<f64>,
    action: Option<IdleAction>,
    #[serde(with = "hostler_core::duration")]
    grace: Option<Duration>,
    only_if_awaited: Option<bool>,
    /// These add to the others, so that no override takes an exemption away.
    #[serde(deserialize_with = "users")]
    exempt_users: Vec<String>,
}

impl Default for Idle {
    fn default() -> Self {
        Self {
            window: Duration::from_secs(30 * 60),
            threshold: 0.05,
            action: IdleAction::None,
            grace: Duration::from_secs(15 * 60),
            only_if_awaited: false,
            exempt_users: Vec::new(),
            reservations: IdleOverrides::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum IdleAction {
    None,
    Reclaim,
}

/// What happens to a share that uses more memory than it has booked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Overrun {
    Flag,
    End,
}

impl Settings {
    pub fn idle_rule(&self, lease: &Lease) -> IdleRule {
        let overrides = self.idle_overrides(lease);
        IdleRule {
            window: overrides.clone().find_map(|it| it.window).unwrap_or(self.idle.window),
            threshold: overrides.clone().find_map(|it| it.threshold).unwrap_or(self.idle.threshold),
        }
    }

    /// `None` if the lease is only warned when it is idle.
    pub fn reclaim(&self, lease: &Lease) -> Option<Reclaim> {
        let (idle, overrides) = (&self.idle, self.idle_overrides(lease));
        let action = overrides.clone().find_map(|it| it.action).unwrap_or(idle.action);
        let is_user =
            |name: &String| *name == lease.user.name || name.parse() == Ok(lease.user.uid);
        let mut exempt =
            overrides.clone().flat_map(|it| &it.exempt_users).chain(&idle.exempt_users);
        if action == IdleAction::None || lease.is_external() || exempt.any(is_user) {
            return None;
        }
        Some(Reclaim {
            grace: overrides.clone().find_map(|it| it.grace).unwrap_or(idle.grace),
            only_if_awaited: overrides
                .clone()
                .find_map(|it| it.only_if_awaited)
                .unwrap_or(idle.only_if_awaited),
        })
    }

    /// The tables that go before `[idle]` for a lease. For each key, the first that sets it wins.
    fn idle_overrides(&self, lease: &Lease) -> impl Iterator<Item = &IdleOverrides> + Clone {
        let name = &lease.terms.queue;
        // A lease whose queue is gone follows the default queue. A manager's queue has no table.
        let is_managed = self.pools.iter().any(|pool| pool.manager.name == name);
        let default = if is_managed { None } else { self.queues.get(Queues::DEFAULT) };
        let of_queue = self.queues.get(name).or(default).map(|queue| &queue.idle);
        of_queue.into_iter().chain(lease.is_reservation().then_some(&self.idle.reservations))
    }

    /// Each table that overrides `[idle]`, with its key.
    fn idle_tables(&self) -> impl Iterator<Item = (Vec<&str>, &IdleOverrides)> {
        let of_queues =
            self.queues.iter().map(|(name, it)| (vec!["queues", name, "idle"], &it.idle));
        of_queues.chain([(vec!["idle", "reservations"], &self.idle.reservations)])
    }

    pub(super) fn check_idle(&self) -> Result<(), InvalidSetting> {
        let check = |table: &[&str], window, grace| {
            within(&[table, &["window"]].concat(), window, SHORTEST, LONGEST)?;
            within(&[table, &["grace"]].concat(), grace, Duration::ZERO, LONGEST)
        };
        let Idle { window, grace, .. } = self.idle;
        check(&["idle"], window, grace)?;
        self.idle_tables().try_for_each(|(table, it)| {
            check(&table, it.window.unwrap_or(window), it.grace.unwrap_or(grace))
        })
    }

    /// Checks that the exempt users exist. This may block.
    pub(super) fn check_idle_users(&self) -> Result<(), InvalidSetting> {
        known_users(&["idle", "exempt-users"], &self.idle.exempt_users)?;
        self.idle_tables().try_for_each(|(table, it)| {
            known_users(&[&table[..], &["exempt-users"]].concat(), &it.exempt_users)
        })
    }
}

fn some_percentage<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f64>, D::Error> {
    #[derive(Deserialize)]
    struct Percentage(#[serde(deserialize_with = "percentage")] f64);
    Ok(Option::<Percentage>::deserialize(from)?.map(|ratio| ratio.0))
}

/// A bare number is refused, since 1 could mean 1% or all.
fn percentage<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    let value = toml::Value::deserialize(from)?;
    let ratio = value.as_str().and_then(hostler_core::percentage).filter(|&ratio| ratio > 0.0);
    ratio.ok_or_else(|| {
        de::Error::custom(format!("{value} is not a percentage above 0 and up to 100, like \"5%\""))
    })
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use hostler_core::{LeaseId, LeaseKind, Reservation, Terms, User};

    use super::*;

    fn settings() -> Settings {
        let idle = "window = '1h'\naction = 'reclaim'\ngrace = '1m'\nexempt-users = ['ann']
                    reservations = { window = '2h', grace = '2m', exempt-users = [1001] }";
        let queues = "default.idle.threshold = '10%'
                      lab.idle = { grace = '3m', exempt-users = ['cy'] }
                      staff.idle.action = 'none'
                      plain = {}";
        let (idle, queues) = (toml::from_str(idle).unwrap(), toml::from_str(queues).unwrap());
        Settings { idle, queues, ..Settings::default() }
    }

    fn lease(queue: &str, reserved: bool, (uid, name): (u32, &str)) -> Lease {
        let (user, terms) =
            (User { uid, name: name.into() }, Terms { queue: queue.into(), ..Terms::default() });
        let mut lease =
            Lease::new(LeaseId(1), user, Default::default(), terms, SystemTime::UNIX_EPOCH);
        if reserved {
            lease.kind = LeaseKind::Reservation(Reservation::default());
        }
        lease
    }

    #[test]
    fn each_key_comes_from_the_queue_then_from_reservations_then_from_idle() {
        let settings = settings();
        for (queue, reserved, hours, threshold, grace) in [
            ("plain", false, 1, 0.05, Some(1)),
            ("plain", true, 2, 0.05, Some(2)),
            ("lab", false, 1, 0.05, Some(3)),
            ("lab", true, 2, 0.05, Some(3)),
            ("staff", true, 2, 0.05, None),
            ("gone", false, 1, 0.1, Some(1)),
        ] {
            let lease = lease(queue, reserved, (5, "dee"));
            let rule = IdleRule { window: Duration::from_hours(hours), threshold };
            assert_eq!(settings.idle_rule(&lease), rule, "{queue}");
            assert_eq!(settings.reclaim(&lease).map(|it| it.grace), grace.map(Duration::from_mins));
        }
    }

    #[test]
    fn exemptions_add_up() {
        let exempt = |queue, reserved| {
            let users = [(1000, "ann"), (1001, "ben"), (1002, "cy")];
            users.map(|user| settings().reclaim(&lease(queue, reserved, user)).is_none())
        };
        assert_eq!(exempt("plain", false), [true, false, false]);
        assert_eq!(exempt("lab", false), [true, false, true]);
        assert_eq!(exempt("lab", true), [true; 3]);
    }
}
