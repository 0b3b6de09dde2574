//! The words by which a target selects events.

use hostler_core::{EventDetails, Outcome, words};
use hostler_engine::store::StoredEvent;
use serde::Deserialize;

words! {
    Topic {
        Fault = "fault",
        Idle = "idle",
        Overrun = "overrun",
        Refused = "refused",
        Occupied = "occupied",
        // The rest are the kinds of `hostler events --kind`.
        Health = "health",
        Device = "device",
        Lease = "lease",
        Plugin = "plugin",
        Config = "config",
        Operator = "operator",
    }
}

impl Topic {
    pub const DEFAULT: [Self; 4] = [Self::Fault, Self::Idle, Self::Overrun, Self::Refused];

    fn of(details: &EventDetails) -> Option<Self> {
        use EventDetails::*;
        match details {
            HealthChanged { .. } | DeviceVanished | DeviceAppeared | DeviceWithheld { .. } => {
                Some(Self::Fault)
            }
            ResetEnded { .. } => Some(Self::Fault),
            LeaseEnded { ending, .. } => match ending.outcome {
                Outcome::Evicted => Some(Self::Fault),
                Outcome::Idle => Some(Self::Idle),
                Outcome::Overran => Some(Self::Overrun),
                _ => None,
            },
            LeaseWarning { cause: Some(Outcome::Idle), .. } => Some(Self::Idle),
            LeaseWarning { cause: Some(Outcome::Overran), .. } => Some(Self::Overrun),
            PluginRefused { .. } | ConfigRefused { .. } => Some(Self::Refused),
            DeviceOccupied { .. } => Some(Self::Occupied),
            _ => None,
        }
    }
}

pub fn selects(topics: &[Topic], event: &StoredEvent) -> bool {
    let narrow = EventDetails::deserialize(&event.details).ok().as_ref().and_then(Topic::of);
    topics.iter().any(|&topic| topic.word() == event.kind || Some(topic) == narrow)
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use hostler_core::{Event, EventKind};

    use super::*;

    #[test]
    fn every_kind_of_event_is_a_topic() {
        assert!(EventKind::ALL.iter().all(|kind| Topic::from_word(kind.word()).is_some()));
    }

    #[test]
    fn default_leaves_out_what_concerns_only_a_jobs_user() {
        let stored = |it| StoredEvent::new(&Event::new("", it), SystemTime::UNIX_EPOCH);
        let leftover = "finished, so its leftover process is idle (7) is being ended".into();
        let leftover = stored(EventDetails::LeaseWarning { warning: leftover, cause: None });
        assert!(!selects(&Topic::DEFAULT, &leftover) && selects(&[Topic::Lease], &leftover));
        assert!(selects(&Topic::DEFAULT, &stored(EventDetails::DeviceVanished)));
    }
}
