//! The task that keeps slurmctld and the ledger in step. No lease of a local user waits for it.

use std::sync::Arc;

use hostler_core::Outcome;
use hostler_engine::runtime::{lock, off_thread};
use tokio::time::{Instant, sleep_until};

use crate::commands::Error;
use crate::config::Config;
use crate::drain::{self, Wanted};
use crate::front_end::Slurm;
use crate::leases;

impl Slurm {
    pub async fn watch(self: Arc<Self>) {
        let (mut history, mut availability, mut inventory) = {
            let state = self.engine.state();
            let wakers = &state.wakers;
            (state.journal.changes(), wakers.availability_changes(), wakers.inventory_changes())
        };
        let (mut due, mut must_look) = (Instant::now(), true);
        loop {
            let Ok(config) = self.config() else {
                self.forget().await;
                self.configured.notified().await;
                due = Instant::now();
                continue;
            };
            let is_due = due <= Instant::now();
            if is_due || must_look {
                self.look(&config).await;
            }
            if is_due {
                self.poll(&config).await;
                due = Instant::now() + config.interval;
            } else {
                self.update_drain(&config, false).await;
            }
            self.name_jobs(&config).await;
            must_look = false;
            tokio::select! {
                () = sleep_until(due) => {}
                () = self.configured.notified() => due = Instant::now(),
                _ = inventory.changed() => must_look = true,
                _ = availability.changed() => {}
                _ = history.changed() => {}
            }
        }
    }

    /// Asks slurmctld about everything that can change without our knowledge.
    pub(crate) async fn poll(&self, config: &Config) {
        self.end_lost_jobs(config).await;
        self.update_drain(config, true).await;
        if lock(&self.controller).error.is_none() {
            self.read_settings(config).await;
        }
    }

    pub(crate) async fn read_settings(&self, config: &Config) {
        let commands = config.commands();
        match off_thread(move || commands.show_config()).await {
            Ok(settings) => lock(&self.controller).settings = Some(settings),
            Err(error) => self.note_failure(&error),
        }
    }

    /// Tells slurmctld if the wanted state has changed. With `verify` it looks in any case, since
    /// an operator may have resumed the node.
    pub(crate) async fn update_drain(&self, config: &Config, verify: bool) {
        let mut applied = self.applied.lock().await;
        let Some(local) = lock(&self.local).clone() else { return };
        let wanted = match self.engine.is_discovering() {
            true => Wanted::Unknown,
            false => drain::wanted(&self.engine.state(), &local.listed),
        };
        if !verify && (wanted == Wanted::Unknown || applied.as_ref() == Some(&wanted)) {
            return;
        }
        let (commands, sent) = (config.commands(), wanted.clone());
        let outcome = off_thread(move || commands.apply(&sent, &local.edition)).await;
        // After a failure the next poll tries again, and not every event.
        *applied = Some(wanted);
        match outcome {
            Ok(node) => {
                let mut controller = lock(&self.controller);
                (controller.node, controller.error) = (Some(node), None);
            }
            Err(error) => self.note_failure(&error),
        }
    }

    /// Ends the leases whose epilog was lost, or came while the daemon was down.
    async fn end_lost_jobs(&self, config: &Config) {
        // A lease that is made during the query may be missing from its answer.
        let before = Vec::from_iter(
            leases::live(&self.engine.state()).map(|(job, lease)| (job.to_owned(), lease.id)),
        );
        if before.is_empty() {
            return;
        }
        let commands = config.commands();
        match off_thread(move || commands.jobs()).await {
            Ok(running) => {
                let mut state = self.engine.state();
                for (_, id) in before.into_iter().filter(|(job, _)| !running.contains(job)) {
                    drop(state.release(id, Outcome::Exited));
                }
            }
            Err(error) => self.note_failure(&error),
        }
    }

    /// A prolog is not told its job's name, and must not wait for slurmctld to give it.
    async fn name_jobs(&self, config: &Config) {
        if lock(&self.controller).error.is_some() {
            return;
        }
        let unnamed = Vec::from_iter(
            leases::live(&self.engine.state())
                .filter(|(_, lease)| lease.terms.name.is_none())
                .map(|(job, lease)| (job.to_owned(), lease.id)),
        );
        for (job, id) in unnamed {
            let commands = config.commands();
            match off_thread(move || commands.job_name(&job)).await {
                Ok(name) => leases::name(&mut self.engine.state(), id, &name),
                Err(error) => return self.note_failure(&error),
            }
        }
    }

    fn note_failure(&self, error: &Error) {
        let text = error.to_string();
        if lock(&self.controller).error.replace(text.clone()) != Some(text) {
            tracing::warn!("{error}");
        }
    }
}
