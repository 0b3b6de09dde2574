//! The tables about preempting jobs, and about booking devices ahead.

use std::time::Duration;

use hostler_core::{BookingRules, PreemptionRules};
use serde::Deserialize;

use super::checks::within;
use crate::InvalidSetting;

const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_hours(24);
const YEAR: Duration = Duration::from_hours(366 * 24);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Preemption {
    #[serde(with = "hostler_core::duration")]
    min_run_time: Duration,
    /// The default is never more than `max_grace`.
    #[serde(with = "hostler_core::duration")]
    grace: Option<Duration>,
    /// The default is never less than `grace`.
    #[serde(with = "hostler_core::duration")]
    max_grace: Option<Duration>,
}

impl Default for Preemption {
    fn default() -> Self {
        Self { min_run_time: PreemptionRules::default().min_run_time, grace: None, max_grace: None }
    }
}

impl Preemption {
    pub(super) fn rules(&self) -> PreemptionRules {
        let usual = PreemptionRules::default().max_grace.max(self.grace.unwrap_or_default());
        let max_grace = self.max_grace.unwrap_or(usual);
        let grace = self.grace.unwrap_or(PreemptionRules::default().grace.min(max_grace));
        PreemptionRules { min_run_time: self.min_run_time, grace, max_grace }
    }

    pub(super) fn check(&self) -> Result<(), InvalidSetting> {
        within(&["preemption", "min-run-time"], self.min_run_time, Duration::ZERO, YEAR)?;
        let grace = self.grace.unwrap_or_default();
        within(&["preemption", "grace"], grace, Duration::ZERO, DAY)?;
        within(&["preemption", "max-grace"], self.max_grace.unwrap_or(DAY), grace, DAY)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Booking {
    #[serde(with = "hostler_core::duration")]
    horizon: Duration,
    #[serde(with = "hostler_core::duration")]
    notice: Duration,
    #[serde(with = "hostler_core::duration")]
    lapse_after: Duration,
}

impl Default for Booking {
    fn default() -> Self {
        let BookingRules { horizon, notice, lapse_after } = BookingRules::default();
        Self { horizon, notice, lapse_after }
    }
}

impl Booking {
    pub(super) fn rules(&self) -> BookingRules {
        let Self { horizon, notice, lapse_after } = *self;
        BookingRules { horizon, notice, lapse_after }
    }

    pub(super) fn check(&self) -> Result<(), InvalidSetting> {
        within(&["booking", "horizon"], self.horizon, Duration::ZERO, YEAR)?;
        within(&["booking", "notice"], self.notice, Duration::ZERO, YEAR)?;
        within(&["booking", "lapse-after"], self.lapse_after, SECOND, YEAR)
    }
}
