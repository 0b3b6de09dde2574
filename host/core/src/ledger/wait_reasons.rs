//! Why a request waits.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Conflict, Ledger, Limited, QueuePosition, Tenure};
use crate::{Availability, Lease, LeaseId, Maintenance, Occupant};

/// How many holders, or occupied devices, are named.
const NAMED: usize = 4;

/// The kind of reason for which a request waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Obstacle {
    Maintenance,
    Stranded,
    Limit,
    Leases,
    Occupant,
    Check,
    Store,
    /// It would run into a booking, or into scheduled maintenance.
    Booking,
    /// It has preempted jobs, which are saving their state.
    Preemption,
    /// A device that it could use is being reset, or is kept free for that.
    Reset,
    /// A card has to be split or joined for it.
    Partitioning,
}

/// One thing that is in a request's way. A `gap` is the longest time limit that could start now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WaitReason {
    Maintenance(Maintenance),
    Limit {
        limited: Limited,
        user: String,
        gap: Option<Duration>,
    },
    StoreFailing,
    /// It would run into what is described, which begins at a time that is given in words.
    RunsInto {
        what: String,
        start: String,
        gap: Option<Duration>,
    },
    /// It has preempted these leases.
    Preempting(Vec<Competitor>),
    /// It will preempt jobs once they have run for this long.
    AwaitsMinimumRun(Duration),
    /// The first few leases that hold devices which it could use, and how many more there are.
    HeldBy(Vec<Competitor>, usize),
    /// A device's label, and the processes that use it without a lease.
    Occupied(String, Vec<Occupant>),
    /// A device's label, and how far its reset is.
    Resetting(String, String),
    /// The free devices are held back for an earlier request.
    KeptFor {
        lease: Competitor,
        gap: Option<Duration>,
    },
    /// So many requests are ahead of it.
    Behind(usize),
    /// A later request goes first, for this reason.
    Overtaken(Competitor, String),
    /// The devices are being checked or cleaned.
    Checking,
    /// A card is being split or joined for it.
    Repartitioning,
    /// A card has to be split or joined for it. If that cannot be done now: a card's label, and why.
    NeedsRepartition(Option<(String, String)>),
    /// Its own user has reserved devices that would do.
    Reserved {
        user: String,
        lease: LeaseId,
    },
}

/// A lease that is in another's way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Competitor {
    pub id: LeaseId,
    pub user: String,
    pub releasing: bool,
}

/// The main reason comes first, and there is always one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WaitReasons(pub Vec<WaitReason>);

impl WaitReasons {
    pub fn obstacle(&self) -> Obstacle {
        match self.0.first() {
            Some(WaitReason::Maintenance(_)) => Obstacle::Maintenance,
            Some(WaitReason::Limit { .. }) => Obstacle::Limit,
            Some(WaitReason::StoreFailing) => Obstacle::Store,
            Some(WaitReason::RunsInto { .. }) => Obstacle::Booking,
            Some(WaitReason::Preempting(_)) => Obstacle::Preemption,
            Some(WaitReason::Occupied(..)) => Obstacle::Occupant,
            Some(WaitReason::Resetting(..)) => Obstacle::Reset,
            Some(WaitReason::Checking) => Obstacle::Check,
            Some(WaitReason::Repartitioning | WaitReason::NeedsRepartition(_)) => {
                Obstacle::Partitioning
            }
            _ => Obstacle::Leases,
        }
    }

    /// Adds that no grant can be stored, unless the request would wait even with every device free.
    pub fn add_store_failure(&mut self) {
        if !matches!(self.obstacle(), Obstacle::Maintenance | Obstacle::Limit) {
            self.0.retain(|reason| *reason != WaitReason::Checking);
            self.0.insert(0, WaitReason::StoreFailing);
        }
    }
}

impl Ledger {
    pub fn wait_reasons(&self, lease: &Lease, position: &QueuePosition) -> WaitReasons {
        // The gap is rounded down to minutes, so that it still holds when the user has typed it.
        let gap = position.gap.map(|gap| Duration::from_mins(gap.as_secs() / 60));
        let (gap, user) = (gap.filter(|gap| !gap.is_zero()), lease.user.name.clone());
        let victims = lease.nomination.iter().flat_map(|it| &it.victims);
        let victims = Vec::from_iter(victims.filter_map(|&id| self.competitor(id)));
        let mut reasons = match (&self.maintenance, &position.limited) {
            (Some(maintenance), _) => vec![WaitReason::Maintenance(maintenance.clone())],
            (_, Some(limited)) => vec![WaitReason::Limit { limited: limited.clone(), user, gap }],
            _ if !victims.is_empty() => vec![WaitReason::Preempting(victims)],
            _ => self.contention(lease, position, gap),
        };
        let is_own_and_enough = |it: &&Lease| {
            it.user.uid == lease.user.uid
                && !lease.is_reservation()
                && position.holders.binary_search(&it.id).is_ok()
                && self.admit(&lease.request, Some(it.id), None).is_ok()
        };
        let own = self.reservations().find(is_own_and_enough);
        reasons.extend(
            own.map(|it| WaitReason::Reserved { user: it.user.name.clone(), lease: it.id }),
        );
        WaitReasons(reasons)
    }

    fn competitor(&self, id: LeaseId) -> Option<Competitor> {
        let lease = self.get(id)?;
        Some(Competitor { id, user: lease.user.name.clone(), releasing: lease.outcome.is_some() })
    }

    /// What a conflict is with, and when that begins, in words.
    pub(crate) fn describe_conflict(&self, conflict: Conflict) -> Option<(String, String)> {
        let (what, start) = match conflict {
            Conflict::Booking(id) => {
                let lease = self.get(id)?;
                (format!("the booking of {}", lease.label()), lease.booking()?.start)
            }
            Conflict::Maintenance => {
                let window = self.window.as_ref()?;
                let note = window.note.as_ref().map(|note| format!(" ({note})"));
                (format!("scheduled maintenance{}", note.unwrap_or_default()), window.start)
            }
        };
        Some((what, self.clock.show(start)))
    }

    fn contention(
        &self,
        lease: &Lease,
        position: &QueuePosition,
        gap: Option<Duration>,
    ) -> Vec<WaitReason> {
        if self.repartitioning.served.contains_key(&lease.id) {
            return vec![WaitReason::Repartitioning];
        }
        let competitor = |id| self.competitor(id);
        let conflict = position.conflict.and_then(|it| self.describe_conflict(it));
        let mut reasons =
            Vec::from_iter(conflict.map(|(what, start)| WaitReason::RunsInto { what, start, gap }));
        // It is said only once that a shorter job could start.
        let gap = if reasons.is_empty() { gap } else { None };
        if !position.holders.is_empty() {
            let named =
                position.holders.iter().take(NAMED).filter_map(|&id| competitor(id)).collect();
            reasons.push(WaitReason::HeldBy(named, position.holders.len().saturating_sub(NAMED)));
        }
        if position.will_preempt {
            let rules = self.queues.preemption;
            let times = self.preemptible_leases().map(|job| rules.min_run_time_against(job, lease));
            reasons.extend(times.max().map(WaitReason::AwaitsMinimumRun));
        }
        let nominated = position.usable.iter().flat_map(|&at| &self.holders[at]);
        let mut nominated =
            nominated.filter(|it| it.tenure == Tenure::Nominated && it.lease != lease.id);
        let kept_for = position
            .held_back_for
            .or_else(|| Some(nominated.find(|it| it.pool == lease.within)?.lease));
        let occupied = |&at: &usize| match &self.availability[at] {
            Availability::Occupied(by) if lease.within.is_none() => {
                Some(WaitReason::Occupied(self.inventory.devices()[at].label(), by.clone()))
            }
            Availability::Resetting(words) if lease.within.is_none() => {
                Some(WaitReason::Resetting(self.inventory.devices()[at].label(), words.clone()))
            }
            _ => None,
        };
        reasons.extend(position.usable.iter().filter_map(occupied).take(NAMED));
        if let Some(lease) = kept_for.and_then(competitor) {
            reasons.push(WaitReason::KeptFor { lease, gap });
        }
        reasons.extend((position.position > 1).then(|| WaitReason::Behind(position.position - 1)));
        if let Some((id, why)) = &position.overtaken {
            reasons.extend(competitor(*id).map(|lease| WaitReason::Overtaken(lease, why.clone())));
        }
        reasons.extend(self.repartition_reason(lease, reasons.is_empty()));
        if reasons.is_empty() { vec![WaitReason::Checking] } else { reasons }
    }
}
