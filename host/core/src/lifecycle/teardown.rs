//! From the end of a lease until its devices are free. The lease's kind selects the steps.

use std::collections::VecDeque;

use super::{Context, Input, Rejection, State, Step};
use crate::{Lease, LeaseId, LeaseKind, Outcome};

#[derive(Debug)]
pub(super) struct Teardown {
    /// Those that are not finished.
    steps: VecDeque<Step>,
    /// Whether the first of them has been started.
    running: bool,
}

impl Teardown {
    /// Whether any process may have used the lease.
    pub fn is_needed(lease: &Lease) -> bool {
        match lease.kind {
            LeaseKind::Job { attached, .. } => attached,
            LeaseKind::Reservation(_) => lease.grant.is_some(),
            LeaseKind::External(_) => true,
        }
    }

    pub fn of(lease: &Lease) -> Self {
        let usable = lease.was_usable();
        let (notify, terminate, used) = match lease.kind {
            LeaseKind::Job { attached: false, .. } => (false, false, false),
            // The outer job may open an inner lease's devices, and is searched for when it ends.
            LeaseKind::Job { .. } => (lease.job_has_run(), true, usable && lease.within.is_none()),
            LeaseKind::Reservation(_) => (lease.grant.is_some(), usable, usable),
            // Its manager ends its processes, and starts none if the lease fails.
            LeaseKind::External(_) => (false, false, lease.outcome != Some(Outcome::Failed)),
        };
        let steps = [
            (Step::Notify, notify),
            (Step::Grace, notify && lease.outcome == Some(Outcome::Preempted)),
            (Step::Terminate, terminate),
            (Step::AwaitHolders, used && !lease.devices().is_empty()),
            (Step::CleanUp, used && lease.devices().iter().any(|it| it.steps.clean_up)),
        ];
        let steps = steps.into_iter().filter_map(|(step, needed)| needed.then_some(step));
        Self { steps: steps.collect(), running: false }
    }
}

impl Lease {
    /// Whether its job's process may have become the user's command. If not, it is still the client.
    pub fn job_has_run(&self) -> bool {
        self.was_usable() && self.outcome != Some(Outcome::Moved)
    }
}

impl State {
    /// Whether a lease's devices are ready for the next, and are held only until that can be stored.
    pub fn awaits_store(&self, id: LeaseId) -> bool {
        self.teardowns.get(&id).is_some_and(|it| it.steps.is_empty())
            && self.ledger.inner(id).next().is_none()
    }

    pub(super) fn finish_step(&mut self, id: LeaseId, step: Step) {
        if let Some(teardown) = self.teardowns.get_mut(&id)
            && teardown.steps.pop_front_if(|first| *first == step).is_some()
        {
            teardown.running = false;
            self.to_advance.insert(id);
        }
    }

    /// Starts the next step, or frees the devices after the last.
    ///
    /// Inner leases end once their jobs have been told why, and have had their grace time. They
    /// close before the search for holders, which would otherwise find their processes.
    pub(super) fn advance_teardown(
        &mut self,
        id: LeaseId,
        cx: &mut Context<'_>,
    ) -> Result<(), Rejection> {
        let inner = Vec::from_iter(self.ledger.inner(id));
        let Some(teardown) = self.teardowns.get_mut(&id) else { return Ok(()) };
        let next = teardown.steps.front().copied();
        let may_start =
            inner.is_empty() || matches!(next, Some(Step::Notify | Step::Grace | Step::Terminate));
        match next {
            None if may_start => return self.handle(Input::Discard(id), cx),
            Some(step) if may_start && !teardown.running => {
                teardown.running = true;
                cx.executor.start(id, step);
            }
            _ => {}
        }
        let mut ended = Ok(());
        if !matches!(next, Some(Step::Notify | Step::Grace)) {
            for inner in inner {
                ended = ended.and(self.handle(Input::End(inner, Outcome::Released, None), cx));
            }
        }
        ended
    }
}
