//! Whether a request could ever be met, and in which ways.

use std::sync::Arc;
use std::time::SystemTime;

use super::{Ledger, Pool, Requirements};
use crate::alternatives::Alternative;
use crate::{Impossible, Lease, LeaseState, Manager, Request, Restriction};

impl Ledger {
    /// Refuses a request that could not be met even with every device free. Without a queue, no
    /// limit applies, and the request cannot have a cluster manager's devices.
    pub fn admit(
        &self,
        request: &Request,
        within: Pool,
        queue: Option<&str>,
    ) -> Result<(), Impossible> {
        self.admit_as(request, within, queue, false)
    }

    /// Refuses a lease that could not be granted even with every device free.
    pub fn admit_lease(&self, lease: &Lease) -> Result<(), Impossible> {
        let (queue, may_exceed) = (Some(&*lease.terms.queue), self.queues.may_exceed(lease));
        self.admit_as(&lease.request, lease.within, queue, may_exceed).map_err(|mut impossible| {
            lease.terms.admission.iter().for_each(|note| impossible.cause += &format!("; {note}"));
            impossible
        })
    }

    fn admit_as(
        &self,
        request: &Request,
        within: Pool,
        queue: Option<&str>,
        may_exceed: bool,
    ) -> Result<(), Impossible> {
        let refuse = |cause| {
            Err(Impossible { request: self.inventory.describe(request), cause, undecided: false })
        };
        if let Some(outer) = within.filter(|&id| self.state(id) != Some(LeaseState::Active)) {
            return refuse(format!("it comes from within lease {outer}, which is not active"));
        }
        let manager = queue.and_then(|queue| self.queues.manager_of(queue));
        let capacity = |at| self.capacity_for(within, manager, at);
        let alternatives = request.search_alternatives(&self.inventory, &capacity);
        let mut alternatives =
            alternatives.map_err(|_| Impossible::undecided(request, &self.inventory))?;
        if within.is_none() && manager.is_none() {
            alternatives.extend(self.alternatives_with(request, &self.repartitioning.possible));
        }
        if !alternatives.is_empty() {
            let (Some(queue), None) = (queue, within) else { return Ok(()) };
            // One alternative within the queue's limits is enough.
            let causes =
                alternatives.iter().map(|it| self.queues.forbids(queue, &it.wants, may_exceed));
            let causes: Vec<_> = causes.collect::<Option<_>>().unwrap_or_default();
            return causes.into_iter().next().map_or(Ok(()), refuse);
        }
        let devices = self.inventory.devices().iter().enumerate();
        let pool = devices.filter(|(_, device)| self.share_of(within, device) > 0);
        let out = |at| match self.inventory.owner(at) {
            _ if self.is_for(within, manager, at) => {
                let is_out = self.availability[at].is_out() && self.capacity_of(within, at) == 0;
                is_out.then(|| self.availability[at].to_string())
            }
            Some(owner) => Some(format!("kept for {}", owner.title)),
            None => manager.map(|manager| format!("not given to {}", manager.title)),
        };
        let ruled_out = |device| Some(format!("ruled out by {}", request.ruled_out_by(device)?));
        let pool = Vec::from_iter(pool.map(|(at, it)| (it, out(at).or_else(|| ruled_out(it)))));
        let owner = match within {
            Some(outer) => format!("lease {outer}, which this runs in,"),
            None => "this node".to_owned(),
        };
        let mut impossible =
            Impossible::explain(request, &self.inventory, &pool, &capacity, &owner);
        if within.is_none() && manager.is_none() {
            let note = self.ruled_out_cards_note(request).or_else(|| self.on_demand_note(request));
            impossible.cause += &note.unwrap_or_default();
        }
        Err(impossible)
    }

    /// A part that does not exist yet is in no note of an admission plugin, so the plugin is named here.
    fn ruled_out_cards_note(&self, request: &Request) -> Option<String> {
        let is_to_blame = |it: &&Restriction| {
            let mut without = request.clone();
            without.restrictions.retain(|other| other != *it);
            !self.alternatives_with(&without, &self.repartitioning.possible).is_empty()
        };
        let plugin = &request.restrictions.iter().find(is_to_blame)?.plugin;
        Some(format!("; plugin {plugin} rules out a card that could be repartitioned for it"))
    }

    /// A lease with the terms on which it starts now. Its queue's rules may have changed since it
    /// was asked for, and a booking that starts late still ends on time.
    pub(crate) fn with_final_terms(&self, mut lease: Lease, now: SystemTime) -> Lease {
        lease.terms.preemptible = self.queues.is_preemptible(&lease);
        if let Some((_, end)) = self.period_of(&lease) {
            lease.terms.time = Some(end.duration_since(now).unwrap_or_default());
        } else if lease.within.is_none() {
            lease.terms.time = self.queues.get(&lease.terms.queue).time_limit_now(lease.terms.time);
        }
        Lease { nomination: None, ..lease }
    }

    /// Whether a request could be met once enough leases have ended.
    pub(crate) fn could_serve(&self, lease: &Lease) -> bool {
        !self.requirements(lease).alternatives.is_empty()
    }

    pub(super) fn alternatives(
        &self,
        request: &Request,
        pool: Pool,
        manager: Option<Manager>,
    ) -> Vec<Alternative> {
        request.alternatives(&self.inventory, &|at| self.capacity_for(pool, manager, at))
    }

    pub(super) fn requirements(&self, lease: &Lease) -> Arc<Requirements> {
        let (account, lines) = (self.account(lease), self.lines.get(&lease.within));
        if let Some(known) = lines.and_then(|lines| lines.requirements(&account, lease)) {
            return known;
        }
        let queue = &lease.terms.queue;
        let mut alternatives =
            self.alternatives(&lease.request, lease.within, self.queues.manager_of(queue));
        if self.draws_on_changes(lease) {
            alternatives.extend(self.alternatives_with(&lease.request, &self.repartitioning.ready));
        }
        if lease.within.is_none() {
            let may_exceed = self.queues.may_exceed(lease);
            alternatives.retain(|it| self.queues.forbids(queue, &it.wants, may_exceed).is_none());
        }
        Requirements::new(alternatives)
    }
}
