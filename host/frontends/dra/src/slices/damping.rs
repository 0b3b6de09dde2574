//! Steadies how devices stand, so that one that flaps causes few writes and gets no claims.
//!
//! A turn for the worse counts at once. A recovery counts once it has lasted for the device's hold,
//! which is nothing at first, and doubles each time that a recovery does not last.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::offer::{Pool, Standing};

const SHORTEST_HOLD: Duration = Duration::from_secs(1);
const LONGEST_HOLD: Duration = Duration::from_mins(1);
/// A recovery that lasts this long clears the hold.
const CALM: Duration = Duration::from_mins(5);
/// For how long a device keeps its standing while it is being checked.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Damping {
    /// By the device's name.
    histories: BTreeMap<String, History>,
    first_round: Option<Instant>,
}

#[derive(Default)]
struct History {
    shown: Option<Standing>,
    unknown_since: Option<Instant>,
    better_since: Option<Instant>,
    recovered: Option<Instant>,
    hold: Duration,
}

impl Damping {
    /// Replaces each standing with the one to show, and returns when one may next change by itself.
    ///
    /// A standing stays unknown only just after a start, when what the last daemon has published
    /// is the best that is known.
    pub fn apply(&mut self, pools: &mut BTreeMap<String, Pool>, now: Instant) -> Option<Instant> {
        let first_round = *self.first_round.get_or_insert(now);
        let mut earlier = std::mem::take(&mut self.histories);
        for offer in pools.values_mut().flat_map(|pool| &mut pool.offers) {
            let new = || History { unknown_since: Some(first_round), ..History::default() };
            let mut history = earlier.remove(&offer.device.name).unwrap_or_else(new);
            history.observe(offer.standing, now);
            offer.standing = history.shown;
            self.histories.insert(offer.device.name.clone(), history);
        }
        self.histories.values().flat_map(History::deadlines).filter(|&due| due > now).min()
    }
}

impl History {
    fn observe(&mut self, actual: Option<Standing>, now: Instant) {
        self.unknown_since = if actual.is_none() { self.unknown_since.or(Some(now)) } else { None };
        let actual = match self.unknown_since {
            Some(since) if now < since + PATIENCE => self.shown,
            Some(_) => self.shown.max(Some(Standing::Unavailable)),
            None => actual,
        };
        if actual >= self.shown {
            if actual > self.shown
                && let Some(recovered) = self.recovered.take()
            {
                let doubled = (2 * self.hold).clamp(SHORTEST_HOLD, LONGEST_HOLD);
                self.hold = if now < recovered + CALM { doubled } else { Duration::ZERO };
            }
            (self.shown, self.better_since) = (actual, None);
        } else if now >= *self.better_since.get_or_insert(now) + self.hold {
            (self.shown, self.better_since, self.recovered) = (actual, None, Some(now));
        }
    }

    fn deadlines(&self) -> impl Iterator<Item = Instant> {
        let recovery = self.better_since.map(|since| since + self.hold);
        recovery.into_iter().chain(self.unknown_since.map(|since| since + PATIENCE))
    }
}

#[cfg(test)]
mod tests {
    use Standing::{Fit, Unavailable, Unhealthy};

    use super::super::offer::Offer;
    use super::*;

    /// What is shown of one device that stands as given in each second.
    fn shown(actual: impl IntoIterator<Item = Option<Standing>>) -> Vec<Option<Standing>> {
        let (mut damping, start) = (Damping::default(), Instant::now());
        let round = |(standing, second)| {
            let offers = vec![Offer { device: Default::default(), standing }];
            let mut pools = BTreeMap::from([(String::new(), Pool { counters: None, offers })]);
            damping.apply(&mut pools, start + Duration::from_secs(second));
            pools[""].offers[0].standing
        };
        actual.into_iter().zip(0..).map(round).collect()
    }

    #[test]
    fn first_fault_and_first_recovery_count_at_once() {
        let actual = [Fit, Unhealthy, Fit, Unhealthy, Fit, Fit].map(Some);
        assert_eq!(shown(actual), [Fit, Unhealthy, Fit, Unhealthy, Unhealthy, Fit].map(Some));
    }

    #[test]
    fn flapping_of_any_period_is_never_hidden_and_changes_little() {
        for period in [1, 2, 7, 45] {
            let flap = |second: usize| {
                Some(if (second / period).is_multiple_of(2) { Fit } else { Unhealthy })
            };
            let actual = Vec::from_iter((0..3600).map(flap).chain([Some(Fit); 61]));
            let shown = shown(actual.clone());
            assert!(shown.iter().zip(&actual).all(|(shown, actual)| shown >= actual));
            assert!(shown.windows(2).filter(|it| it[0] != it[1]).count() <= 16, "{period}");
            assert_eq!(shown.last(), Some(&Some(Fit)));
        }
    }

    #[test]
    fn device_that_is_being_checked_keeps_its_standing_for_a_while() {
        assert_eq!(shown([None, None, Some(Fit), None]), [None, None, Some(Fit), Some(Fit)]);
        assert_eq!(shown([None; 6])[4..], [None, Some(Unavailable)]);
        let after_a_fault = shown([Some(Unhealthy)].into_iter().chain([None; 9]));
        assert_eq!(after_a_fault, [Some(Unhealthy); 10]);
    }
}
