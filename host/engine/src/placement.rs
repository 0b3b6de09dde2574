//! Asks the policy plugins whose turn it is, and which devices a lease gets.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use hostler_core::{
    Choice, Device, EligibleDevices, Estimate, EstimateContext, Facts, FactsWanted, LaterJobs,
    Lease, LeaseId, Ledger, NoEstimate, Now, Policies, Queue, Ranking, Readings, Situation, Spare,
};
use hostler_linux::boot::thread_time;

use crate::clock;
use crate::plugins;
use crate::preparations::Preparations;

/// The processor time that the policies may use for one set of estimates.
const ESTIMATE_TIME: Duration = Duration::from_millis(50);

pub struct Placement<'a> {
    pub policies: &'a RefCell<plugins::Policies>,
    pub preparations: &'a Preparations,
    /// `None` if no policy wants them.
    pub readings: Option<Readings>,
}

impl Policies for Placement<'_> {
    fn rank(&self, queue: &Queue, situation: &Situation) -> Ranking {
        self.policies.borrow_mut().rank(&queue.ordering, situation, self.readings.as_ref())
    }

    fn choose(&self, ledger: &Ledger, eligible: EligibleDevices, lease: &Lease) -> Choice {
        self.place(ledger, eligible, lease)
    }
}

impl Placement<'_> {
    pub fn estimates(
        &self,
        ledger: &Ledger,
        later: &[LaterJobs],
        is_store_failing: bool,
    ) -> BTreeMap<LeaseId, Estimate> {
        let (Now { time, uptime }, used) = (clock::read(), Cell::new(Duration::ZERO));
        // A fallback that decides nothing real is not counted.
        let fallbacks = self.policies.borrow().fallbacks.clone();
        let cx = EstimateContext {
            now: time,
            uptime,
            order: &mut |queue, situation| timed(&used, || self.rank(queue, situation)),
            place: &mut |ledger, it, lease| timed(&used, || self.choose(ledger, it, lease)),
            has_time: &|| used.get() < ESTIMATE_TIME,
        };
        let mut estimates = ledger.estimates(later, cx);
        self.policies.borrow_mut().fallbacks = fallbacks;
        if is_store_failing {
            let known = estimates.values_mut().filter(|estimate| estimate.is_ok());
            known.for_each(|estimate| *estimate = Err(NoEstimate::StoreFailing));
        }
        estimates
    }

    /// Those of the idle devices that waiters need in order to start.
    pub fn needed_of(
        &self,
        ledger: &Ledger,
        spare: Vec<Spare>,
        is_stopped: &dyn Fn(&Lease) -> bool,
    ) -> Vec<Spare> {
        let fallbacks = self.policies.borrow().fallbacks.clone();
        let needed = ledger.needed_of(
            spare,
            clock::read(),
            &mut |queue, it| self.rank(queue, it),
            is_stopped,
        );
        self.policies.borrow_mut().fallbacks = fallbacks;
        needed
    }

    /// What a policy wants to know when it decides on one lease.
    pub fn facts(&self, ledger: &Ledger, wanted: FactsWanted, lease: &Lease) -> Facts {
        let readings = self.readings.clone().unwrap_or_default();
        Facts { readings, ..ledger.facts(wanted, [lease], clock::now()) }
    }

    /// Devices that are already prepared with the request's options come first.
    pub fn place(&self, ledger: &Ledger, mut eligible: EligibleDevices, lease: &Lease) -> Choice {
        let Lease { request, terms, .. } = lease;
        let (inventory, options) = (ledger.inventory(), &request.options);
        if !options.is_empty() {
            eligible.favour(|at| {
                self.preparations.options.get(&inventory.devices()[at].id) == Some(options)
            });
        }
        let queue_policy = &ledger.queues().get(&terms.queue).placement;
        let policy = terms.placement.as_ref().unwrap_or(queue_policy);
        let facts = |wanted| self.facts(ledger, wanted, lease);
        let mut choice = self.policies.borrow_mut().choose(policy, inventory, &eligible, facts);
        // A policy's reason covers only the devices that it was offered, so say which those were.
        let chosen = || choice.devices().iter().map(|&at| &inventory.devices()[at]);
        let has_rival = |it: &&Device| {
            let rivals = |other: &Device| other.class == it.class && other.resource != it.resource;
            request.resources.contains_key(&it.class) && inventory.devices().iter().any(rivals)
        };
        let is_narrowed = !request.restrictions.is_empty() && !choice.devices().is_empty();
        if !request.select.is_empty() || is_narrowed {
            choice.reason += " (of those that meet the request)";
        } else if let Some(Device { resource, .. }) = chosen().find(has_rival) {
            choice.reason += &format!(" (of {resource})");
        }
        choice
    }
}

/// Adds the processor time of a call to `used`.
fn timed<T>(used: &Cell<Duration>, call: impl FnOnce() -> T) -> T {
    let (before, answer) = (thread_time(), call());
    used.set(used.get() + thread_time().saturating_sub(before));
    answer
}
