//! Takes cards out of use for a step that needs them unopened, such as a reset.
//!
//! An [`Outage`] keeps new leases off the cards. [`Outage::wait_until_free`] gives an [`Idle`] once
//! nothing uses them. The caller then runs its step, and calls [`Idle::finish`]. Nothing here is
//! stored, so after a restart the caller begins again, before the first grant.

mod users;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use hostler_core::partitions::Card;
use hostler_core::{Device, DeviceId, Reach};
use tokio::sync::MutexGuard;
use tokio::time::{Instant, sleep, timeout};

use crate::Engine;
use crate::check_pause::CheckPause;
use crate::devices::{OutageEntry, OutageId, PauseCause};
use crate::hardware::ClosedDriver;
use crate::maintenance::DRIVER_START_TIMEOUT;
use crate::processes::POLL_INTERVAL;
use crate::runtime::off_thread;

/// How long the plugins get to judge what was logged before the step.
const LAST_CHECK_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a card may take to be found again. Its driver makes its nodes some time after a rescan.
const RETURN_TIMEOUT: Duration = Duration::from_secs(15);
/// The pause after a try that failed only once the driver was closed, which disturbs every GPU.
const RETRY_AFTER: Duration = Duration::from_secs(10);

/// The cards return to use when this is dropped, which locks the node's state.
pub(crate) struct Outage {
    engine: Arc<Engine>,
    pub(crate) id: OutageId,
    cards: Vec<Device>,
    keeps_driver: bool,
}

/// While this exists, nothing uses the cards, nobody judges them, and no maintenance begins.
pub(crate) struct Idle<'a> {
    outage: &'a Outage,
    driver: ClosedDriver,
    pause: CheckPause<'a>,
    /// The cards that were split before the step.
    split: BTreeSet<DeviceId>,
    turn: Option<MutexGuard<'a, ()>>,
}

/// Keeps cards out of use while an action that was given up at its deadline may yet change them.
pub(crate) fn hold_while_stuck(engine: &Arc<Engine>, cards: &[Device]) {
    for card in cards.iter().filter(|card| engine.machine.has_stuck_action(card)) {
        let purpose = "changed by an action that is stuck in the kernel";
        let outage = Outage::begin(engine, std::slice::from_ref(card), purpose);
        outage.mark_begun();
        tokio::spawn(async move {
            while outage.cards.iter().any(|card| outage.engine.machine.has_stuck_action(card)) {
                sleep(POLL_INTERVAL).await;
            }
            drop(outage);
        });
    }
}

impl Outage {
    /// `purpose` completes "the device is being", like `reset`. It locks the node's state.
    pub fn begin(engine: &Arc<Engine>, cards: &[Device], purpose: &'static str) -> Self {
        let mut state = engine.state();
        let id = state.devices.outages.add(Reach::of(cards), purpose);
        state.reassess(None);
        Self { engine: engine.clone(), id, cards: cards.to_vec(), keeps_driver: false }
    }

    /// For a step that the NVML worker itself carries out. The worker then stays open.
    pub fn keeping_driver(mut self) -> Self {
        self.keeps_driver = true;
        self
    }

    /// For a step that an earlier daemon left half done. Not even a pod may be given the cards.
    pub fn mark_begun(&self) {
        self.update(|entry| entry.has_begun = true);
    }

    pub fn set_waits_for(&self, what: Option<String>) {
        if let Some(entry) = self.engine.state().devices.outages.entries.get_mut(&self.id) {
            entry.waits_for = what;
        }
    }

    /// Waits until the cards have no lease, and no process but the system `services` has them open.
    /// Dropping the future undoes all that it has done.
    pub async fn wait_until_free(&self, services: &[String]) -> Idle<'_> {
        self.wait_and_ask(services, || async {}).await.0
    }

    /// Also runs `ask` once the cards are free. The last search for processes comes after it.
    pub async fn wait_and_ask<Answer: Future>(
        &self,
        services: &[String],
        ask: impl Fn() -> Answer,
    ) -> (Idle<'_>, Answer::Output) {
        // Until the start is over, a cluster manager's workloads may have no lease yet.
        drop(self.engine.started.subscribe().wait_for(|&started| started).await);
        self.engine.discovered().await;
        loop {
            let mut events = self.engine.state().journal.changes();
            if let Some(what) = self.claims() {
                self.set_waits_for(Some(what));
                drop(timeout(POLL_INTERVAL, events.changed()).await);
                continue;
            }
            let (what, delay) = match users::processes(&self.engine, &self.cards, services).await {
                Some(what) => (what, POLL_INTERVAL),
                None => match self.take(services, ask()).await {
                    Ok(taken) => return taken,
                    Err(what) => (what, RETRY_AFTER),
                },
            };
            self.set_waits_for(Some(what));
            sleep(delay).await;
        }
    }

    /// What comes first. A step that is stuck or was interrupted has its cards without the turn.
    fn claims(&self) -> Option<String> {
        let (listed, state) = (self.listed(), self.engine.state());
        let outages = &state.devices.outages;
        let is_first = outages.entries.get(&self.id).is_some_and(|own| own.has_begun);
        match listed.iter().find(|device| !is_first && outages.has_begun(device)) {
            Some(device) => Some(format!("the step on {} to end", device.label())),
            None => users::claims(&state, &self.cards),
        }
    }

    /// Lets go of the cards, and makes sure that nobody else has taken them meanwhile.
    async fn take<T>(
        &self,
        services: &[String],
        ask: impl Future<Output = T>,
    ) -> Result<(Idle<'_>, T), String> {
        let engine = &*self.engine;
        self.set_waits_for(Some("the daemon to finish its work on other devices".into()));
        let turn = engine.changing_maintenance.lock().await;
        self.set_waits_for(None);
        let no_claim = || self.claims().map_or(Ok(()), Err);
        no_claim()?;
        let stuck = |pid| format!("the NVML worker ({pid}), which is stuck in the driver");
        let driver = match !self.keeps_driver && self.uses_driver() {
            true => engine.machine.close_driver().await.map_err(stuck)?,
            false => ClosedDriver::default(),
        };
        engine.check_now(LAST_CHECK_TIMEOUT).await;
        let answer = ask.await;
        users::holders(engine, &self.cards, services).await.map_or(Ok(()), Err)?;

        // Nothing is awaited from here on, so no pod can be given a card in between.
        no_claim()?;
        let ids = self.listed().into_iter().chain(self.cards.clone()).map(|it| it.id).collect();
        let pause = engine.pause_checks(ids, PauseCause::Resetting);
        self.mark_begun();
        Ok((Idle { outage: self, driver, pause, split: self.split(), turn: Some(turn) }, answer))
    }

    /// The cards that are split. One that we have split may list no part, as after an earlier reset.
    fn split(&self) -> BTreeSet<DeviceId> {
        let (listed, state) = (self.listed(), self.engine.state());
        let partitions = &state.devices.partitions;
        let is_ours = |id: &DeviceId| {
            partitions.records.contains_key(id) && !partitions.card(id).is_some_and(Card::is_whole)
        };
        let ours = self.cards.iter().map(|card| card.id.clone()).filter(is_ours);
        listed.into_iter().filter_map(|device| device.parent).chain(ours).collect()
    }

    fn update(&self, change: impl FnOnce(&mut OutageEntry)) {
        let mut state = self.engine.state();
        state.devices.outages.entries.get_mut(&self.id).map(change);
        state.reassess(None);
    }

    /// The devices of the inventory that it covers.
    fn listed(&self) -> Vec<Device> {
        let inventory = self.engine.state().ledger().inventory().clone();
        Reach::of(&self.cards).within(&inventory).map(|(_, device)| device.clone()).collect()
    }

    /// Whether each card is listed again, and not withheld unless it was one of the `split` ones.
    fn is_back(&self, split: &BTreeSet<DeviceId>) -> bool {
        let listed = self.listed();
        self.cards.iter().all(|card| {
            let (reach, was_split) = (Reach::of([card]), split.contains(&card.id));
            listed.iter().any(|it| reach.covers(it) && (was_split || it.withheld.is_none()))
        })
    }

    fn uses_driver(&self) -> bool {
        let (listed, state) = (self.listed(), self.engine.state());
        let locations = &state.devices.discovered.locations;
        let located = listed.iter().chain(&self.cards).filter_map(|it| locations.get(&it.id));
        located.filter_map(|it| state.plugins.manifest(&it.plugin)).any(|it| it.capabilities.nvml)
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        let mut state = self.engine.state();
        state.devices.outages.entries.remove(&self.id);
        state.reassess(None);
    }
}

impl Idle<'_> {
    pub fn was_split(&self, card: &Device) -> bool {
        self.split.contains(&card.id)
    }

    /// Lets the rest of the node go on beside a step that is stuck. The cards stay unjudged.
    pub async fn step_aside(&mut self) {
        self.turn = None;
        std::mem::take(&mut self.driver).reopen().await;
    }

    /// Finds the devices again, and waits for their checks. If the step `succeeded`, no plugin is
    /// handed what the kernel has logged about them so far. Otherwise those lines are evidence.
    pub async fn finish(self, succeeded: bool) {
        let Self { outage, driver, pause, split, turn: _turn } = self;
        let (engine, reach) = (&outage.engine, Reach::of(&outage.cards));
        let (events, log) = (engine.device_events.clone(), engine.machine.kernel_log());
        let last_line = off_thread(move || events.last_line_now(&log)).await;
        driver.reopen().await;
        let deadline = Instant::now() + RETURN_TIMEOUT;
        engine.rediscover(DRIVER_START_TIMEOUT).await;
        while succeeded && !outage.is_back(&split) && Instant::now() < deadline {
            sleep(POLL_INTERVAL).await;
            engine.rediscover(DRIVER_START_TIMEOUT).await;
        }
        {
            let mut state = engine.state();
            if succeeded && let Some(last_line) = last_line {
                state.skip_log_lines(&reach, last_line);
            }
            let inventory = state.ledger().inventory().clone();
            state.devices.recheck(|id| inventory.get(id).is_some_and(|it| reach.covers(it)));
            state.reassess(None);
        }
        drop(pause);
        let deadline = Instant::now() + DRIVER_START_TIMEOUT;
        loop {
            engine.check_now(DRIVER_START_TIMEOUT).await;
            if engine.state().is_checked(&reach) || deadline <= Instant::now() {
                return;
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}
