//! Calls a plugin's check off the daemon's thread, and records its answer.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use hostler_core::{Device, HealthRecord, Occasion, Report, Trigger};
use hostler_sandbox::{CallError, HealthChecker};
use tokio::time::timeout;

use super::Checker;
use crate::device_events::Item;
use crate::devices::{self, CheckTrigger};
use crate::runtime::{lock, off_thread};

/// A check that runs this long past its own deadline can only be stuck in the kernel.
const STUCK_AFTER: Duration = Duration::from_secs(5);

impl Checker {
    /// Runs checks of a device off the daemon's thread. Returns `None` if an operator cleared the
    /// device or ended a maintenance meanwhile, or if the device's checks were paused, because the
    /// answer is then out of date.
    pub(super) async fn call<T: Send + 'static>(
        &self,
        device: &Device,
        run: impl FnOnce(Check) -> T + Send + 'static,
    ) -> Option<T> {
        let (engine, name) = (&self.engine, &self.plugin.manifest().name);
        let check = {
            let state = engine.state();
            let health = &state.devices.health;
            let (boot, maintenances) =
                (health.boot().into(), health.maintenances(&device.id, name));
            Check {
                health_checker: self.health_checker.clone(),
                device: device.clone(),
                record: health.record(&device.id, name),
                occasion: Occasion { trigger: Trigger::Timer, time: 0, boot, maintenances },
            }
        };
        let before = (check.record.state.clone(), check.occasion.maintenances);
        let mut call = std::pin::pin!(off_thread(move || run(check)));
        let limit =
            Duration::from_millis(self.plugin.config().limits.wall_ms.get().into()) + STUCK_AFTER;
        let answer = match timeout(limit, &mut call).await {
            Ok(answer) => answer,
            Err(_) => {
                let why = format!("plugin {name} is stuck in a check of {}", device.label());
                for device in self.devices() {
                    self.record(&device, Err(&why), CheckTrigger::OnDemand, None);
                }
                call.await
            }
        };
        if self.is_paused(device) {
            return None;
        }
        let health = &engine.state().devices.health;
        let after = (health.record(&device.id, name).state, health.maintenances(&device.id, name));
        (after == before).then_some(answer)
    }

    pub(super) fn record(
        &self,
        device: &Device,
        report: Result<Report, impl ToString>,
        trigger: CheckTrigger,
        log_read: Option<u64>,
    ) {
        let (name, report) = (&self.plugin.manifest().name, report.map_err(|e| e.to_string()));
        self.engine.state().record_check(
            device,
            name,
            devices::Check { report, trigger, log_read },
        );
    }
}

/// What a check of one device needs, to run on another thread.
pub struct Check {
    health_checker: Arc<Mutex<HealthChecker>>,
    device: Device,
    record: HealthRecord,
    occasion: Occasion,
}

impl Check {
    pub fn on(&mut self, trigger: Trigger, time: u64) -> Result<Report, CallError> {
        (self.occasion.trigger, self.occasion.time) = (trigger, time);
        let Self { health_checker, device, record, occasion } = self;
        lock(health_checker).check(device, occasion, record.worst_verdict(), &record.state)
    }

    pub fn on_item(&mut self, item: &Item) -> Result<Report, CallError> {
        self.on(item.trigger.clone(), item.microseconds)
    }

    pub fn changes_nothing(&self, report: &Report) -> bool {
        let Report { verdict, fixed, events, state, readings: _ } = report;
        verdict.is_none() && !fixed && events.is_empty() && *state == self.record.state
    }
}
