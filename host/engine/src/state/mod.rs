//! The state that must change in step with the ledger, and so is behind the engine's one lock.
//!
//! Each field has its own module. The methods here are the operations that span several fields.

mod devices;
mod environment;
mod inventory;
mod jobs;
mod leases;
mod operator;
mod partitions;
mod resets;
mod snapshot;
mod speeds;
mod splittable;
mod window;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

pub(crate) use devices::ProcessSample;
pub use environment::Variables;
use hostler_core::{Context, Input, Lease, LeaseId, Ledger, Maintenance, Refusal, State, Step};
use hostler_linux::{Isolator, Job, boot};
pub use snapshot::Snapshot;
pub use splittable::Splittable;
use tokio::sync::mpsc;

use crate::counters::Counters;
use crate::devices::Devices;
use crate::executor::Executor;
use crate::isolation::Enforcer;
use crate::journal::Journal;
use crate::lease_notes::LeaseNotes;
use crate::placement::Placement;
use crate::plugins::InlinePlugins;
use crate::preparations::Preparations;
use crate::settings::Settings;
use crate::store::Store;
use crate::usage::Usage;
use crate::wakers::Wakers;
use crate::{Error, clock};

/// The fact that holds the maintenance that is on, and how many have ended.
const MAINTENANCE: &str = "maintenance";
/// The fact that holds the maintenance that is scheduled.
pub(crate) const WINDOW: &str = "maintenance-window";

pub struct NodeState {
    pub(crate) leases: State,
    pub settings: Arc<Settings>,
    pub journal: Journal,
    pub plugins: InlinePlugins,
    pub devices: Devices,
    pub(crate) preparations: Preparations,
    pub isolation: Enforcer,
    pub usage: Usage,
    pub notes: LeaseNotes,
    pub counters: Counters,
    pub wakers: Wakers,
}

impl NodeState {
    /// Loads the stored state, and makes the kernel agree with it. `rebooted` holds the leases that
    /// a reboot ended, each with the time of its end.
    pub(crate) fn restore(
        store: Store,
        settings: Arc<Settings>,
        isolator: Arc<Isolator>,
        jobs: HashMap<LeaseId, Arc<Job>>,
        rebooted: &[(Lease, SystemTime)],
        steps: mpsc::UnboundedSender<(LeaseId, Step)>,
    ) -> Result<Self, Error> {
        let (maintenance, maintenances): (Option<Maintenance>, u32) =
            store.json_fact(MAINTENANCE)?;
        let mut ledger = Ledger::default();
        // A device may have failed while the daemon was down, so none is granted unchecked.
        ledger.pause(maintenance);
        ledger.set_maintenance_window(store.json_fact(WINDOW)?);
        ledger.set_clock(clock::wall());
        ledger.set_queues(settings.queues());
        for (account, past) in store.past_use()? {
            ledger.set_past_use(account, past);
        }
        for (lease, ended) in rebooted {
            if let Some((account, past)) = ledger.use_after(lease, *ended) {
                store.save_past_use(&account, &past)?;
                ledger.set_past_use(account, past);
            }
        }
        let (leases, mut guarded) = (store.live_leases()?, store.guarded()?);
        guarded.extend(leases.iter().flat_map(Lease::numbers));
        let mut state = Self {
            leases: State::new(ledger, store.last_id()?, settings.leases.enter_within),
            plugins: InlinePlugins::new(&[]),
            devices: Devices::restore(&store, &boot::id()?, maintenances, &settings)?,
            preparations: Preparations::restore(&store)?,
            isolation: Enforcer::new(isolator, guarded, jobs),
            usage: Usage::restore(&store, settings.clone())?,
            notes: LeaseNotes::default(),
            counters: Counters::default(),
            wakers: Wakers::new(steps),
            journal: Journal::new(store)?,
            settings,
        };
        // All leases are restored before any is settled, or one could close before its inner
        // leases.
        state.run(None, |machine, cx| {
            leases.into_iter().for_each(|it| drop(machine.handle(Input::Restore(it), cx)))
        });
        state.leases.ledger.set_passed_over(state.journal.passed.clone());
        state.rebuild_inventory()?;
        Ok(state)
    }

    pub fn ledger(&self) -> &Ledger {
        &self.leases.ledger
    }

    /// Gives the state machine an input, and does all that follows from it.
    pub fn handle(&mut self, input: Input) -> Result<(), Refusal> {
        self.handle_joining(input, None)
    }

    /// Like [`handle`](Self::handle), for an input with which a job joins its lease.
    pub(crate) fn handle_joining(
        &mut self,
        input: Input,
        job: Option<Arc<Job>>,
    ) -> Result<(), Refusal> {
        let handled = self.run(job, |machine, cx| machine.handle(input, cx));
        let handled = handled.map_err(|rejection| self.refusal(rejection));
        self.settle();
        handled
    }

    /// Gives the state machine several inputs, and serves no waiter until it has had them all.
    pub fn handle_all(&mut self, inputs: Vec<Input>) -> Result<(), Refusal> {
        if inputs.is_empty() {
            return Ok(());
        }
        let mut handled = Ok(());
        for input in inputs {
            handled = handled.and(self.run(None, |machine, cx| machine.handle(input, cx)));
        }
        let handled = handled.map_err(|rejection| self.refusal(rejection));
        self.settle();
        handled
    }

    fn settle(&mut self) {
        self.run(None, State::settle);
        let due = self.leases.next_tick(clock::read());
        if due.is_some_and(|due| self.wakers.timer_due.is_none_or(|set| due < set)) {
            self.wakers.timer.notify_one();
        }
    }

    /// Handles an input whose result nobody needs. The state machine retries failed writes.
    pub(crate) fn send(&mut self, input: Input) {
        drop(self.handle(input));
    }

    fn run<T>(
        &mut self,
        joining: Option<Arc<Job>>,
        work: impl FnOnce(&mut State, &mut Context<'_>) -> T,
    ) -> T {
        let readings = self.readings_for_policies();
        let executor = &mut Executor {
            settings: &self.settings,
            plugins: &self.plugins,
            journal: &mut self.journal,
            isolation: &mut self.isolation,
            devices: &mut self.devices,
            usage: &mut self.usage,
            notes: &mut self.notes,
            counters: &mut self.counters,
            wakers: &mut self.wakers,
            joining,
            began: Instant::now(),
        };
        let policies = &Placement {
            policies: &self.plugins.policies,
            preparations: &self.preparations,
            readings,
        };
        work(&mut self.leases, &mut Context { now: clock::read(), policies, executor })
    }

    pub(crate) fn placement(&self) -> Placement<'_> {
        let readings = self.readings_for_policies();
        Placement { policies: &self.plugins.policies, preparations: &self.preparations, readings }
    }

    fn readings_for_policies(&self) -> Option<hostler_core::Readings> {
        let is_wanted = self.plugins.wanted.readings;
        is_wanted.then(|| self.devices.health.all_readings(self.ledger().inventory()))
    }

    /// Frees the caches and the spare room that a busy time has left.
    pub fn shrink(&mut self) {
        self.wakers.leases.shrink_to_fit();
        self.isolation.jobs.shrink_to_fit();
        self.journal.store().free_cache();
        if !self.ledger().has_waiters() {
            self.plugins.stop_report_policies();
        }
    }

    /// Handles the deadlines and retries that are due, and returns the time until the next one.
    pub(crate) fn tick(&mut self) -> Option<Duration> {
        const RETRY: Duration = Duration::from_secs(1);
        if std::mem::take(&mut self.wakers.retry) && self.rebuild_inventory().is_err() {
            self.wakers.retry = true;
        }
        // This keeps the tick from waking the timer task that it runs on.
        self.wakers.timer_due = Some(boot::uptime());
        self.send(Input::Tick);
        let now = clock::read();
        let retry = self.wakers.retry.then(|| now.uptime.after(RETRY));
        self.wakers.timer_due = self.leases.next_tick(now).into_iter().chain(retry).min();
        self.wakers.timer_due.map(|time| time.0.saturating_sub(now.uptime.0))
    }
}
