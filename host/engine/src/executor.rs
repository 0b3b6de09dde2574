//! Carries out what the state machine decides: in the store, in the kernel, and by starting steps.

use std::sync::Arc;
use std::time::Instant;

use hostler_core::{Change, Lease, LeaseId, LeaseState, Ledger, ProcessStatus, Step, Transition};
use hostler_linux::{Job, is_suspended};

use crate::clock;
use crate::counters::Counters;
use crate::devices::Devices;
use crate::isolation::Enforcer;
use crate::journal::Journal;
use crate::lease_notes::LeaseNotes;
use crate::plugins::InlinePlugins;
use crate::settings::Settings;
use crate::usage::Usage;
use crate::wakers::Wakers;

pub struct Executor<'a> {
    pub settings: &'a Settings,
    pub plugins: &'a InlinePlugins,
    pub journal: &'a mut Journal,
    pub isolation: &'a mut Enforcer,
    pub devices: &'a mut Devices,
    pub usage: &'a mut Usage,
    pub notes: &'a mut LeaseNotes,
    pub counters: &'a mut Counters,
    pub wakers: &'a mut Wakers,
    /// A job that joins its lease with the next transition.
    pub joining: Option<Arc<Job>>,
    /// When work on the next transition began.
    pub began: Instant,
}

impl hostler_core::Executor for Executor<'_> {
    fn store(&mut self, Transition { lease, change, event }: &Transition) -> Result<(), String> {
        let stored = self.journal.commit(event.as_slice(), |store| match change {
            Change::Close(past_use) => {
                if let Some((account, past)) = past_use {
                    store.save_past_use(account, past)?;
                }
                self.usage.save(lease.id, store)?;
                store.close(lease, clock::now())
            }
            Change::Split(split) => {
                self.usage.save_split(lease.id, split, store)?;
                store.save(lease, None)?;
                store.save(split, None)
            }
            _ => {
                // Its figures are final, and the daemon may die during the teardown.
                if lease.outcome.is_some() {
                    self.usage.save(lease.id, store)?;
                }
                store.save(lease, self.joining.as_deref().map(Job::record))
            }
        });
        stored.map_err(|refusal| refusal.error)
    }

    fn enforce(&mut self, ledger: &Ledger, lease: &Lease) -> Result<(), String> {
        if let Some(job) = self.joining.take() {
            self.isolation.entering.remove(&lease.id);
            self.isolation.jobs.insert(lease.id, job);
        }
        let mut enforced = self.isolation.allow(lease);
        if enforced.is_ok() && !lease.devices().is_empty() {
            enforced = self.isolation.update_fence(ledger, Some(lease));
        }
        enforced
            .inspect_err(|error| tracing::error!(lease = lease.id.0, "{error}"))
            .map_err(|it| it.to_string())
    }

    fn applied(
        &mut self,
        ledger: &mut Ledger,
        Transition { lease, change, event }: &Transition,
        before: Option<LeaseState>,
    ) {
        if before != ledger.state(lease.id) {
            self.wakers.leases.remove(&lease.id);
        }
        // The client has not heard of its grant yet, so its command cannot have started.
        if lease.job_has_run()
            && lease.exit.is_none()
            && let Some(job) = self.isolation.job(lease.id)
        {
            job.listen_for_exit();
        }
        self.journal.unsynced |= lease.is_reservation() && *change != Change::InMemory;
        match change {
            Change::Enforce => {
                if matches!(before, None | Some(LeaseState::Waiting)) && !lease.is_external() {
                    self.counters.granted(ledger, lease, self.began.elapsed());
                }
                self.journal.save_passed(ledger.passed_over());
            }
            Change::Close(_) => self.forget(ledger, lease),
            Change::Split(split) => {
                self.usage.split(lease.id, split);
                // The specs for containers list the reservation's devices.
                self.wakers.inventory.send_replace(());
            }
            // The fence holds a reservation's time limit, and must close when the reservation ends.
            Change::Update if lease.is_reservation() && event.is_some() => {
                self.update_fence(ledger, lease)
            }
            Change::Force if lease.is_reservation() => self.update_fence(ledger, lease),
            _ => {}
        }
        self.began = Instant::now();
    }

    fn start(&mut self, id: LeaseId, step: Step) {
        // The receiver is gone only when the daemon is stopping.
        let _ = self.wakers.steps.send((id, step));
    }

    fn process_status(&self, waiter: &Lease) -> ProcessStatus {
        if self.isolation.job(waiter.id).is_some_and(|job| job.has_ended()) {
            ProcessStatus::Ended
        } else if self.isolation.waiting_process(waiter).is_some_and(is_suspended) {
            ProcessStatus::Stopped
        } else {
            ProcessStatus::Running
        }
    }
}

impl Executor<'_> {
    fn forget(&mut self, ledger: &mut Ledger, lease: &Lease) {
        if lease.split_from().is_none() {
            self.counters.ended(ledger, lease);
        }
        self.usage.forget(lease.id);
        self.notes.forget(lease.id);
        self.isolation.jobs.remove(&lease.id);
        self.update_fence(ledger, lease);
        // This may have been a shared device's last lease, so reassess before serving a waiter.
        if self.devices.unclean.next_due(ledger).is_some() {
            let events =
                self.devices.assess(None, ledger, self.plugins, self.settings, self.wakers);
            self.journal.announce(&events);
        }
    }

    /// Updates the fence for a change that cannot be undone. A failure is retried later.
    fn update_fence(&mut self, ledger: &Ledger, changed: &Lease) {
        if !changed.devices().is_empty()
            && let Err(error) = self.isolation.update_fence(ledger, None)
        {
            tracing::error!("{error}");
            self.wakers.retry_later();
        }
    }
}
