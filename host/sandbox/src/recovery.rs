//! Calls to a plugin's `recovery` interface.

use hostler_core::{Attributes, Device};

use crate::imports::Reach;
use crate::instance::Instance;
use crate::status::Role;
use crate::text::sanitised;
use crate::wit::{self, recovery};
use crate::{CallError, Fault, Hardware, Plugin, ResetPlan, answers, shortage};

const PLAN: &str = "plan-reset";

/// Has a plugin reset devices. Its calls block, so keep it off any async thread.
pub struct Resetter(Instance<recovery::Guest>);

impl Plugin {
    pub fn resetter(&self, hardware: Hardware) -> Option<Resetter> {
        Instance::new(self, Role::Recovery, Some(hardware)).map(Resetter)
    }
}

impl Resetter {
    /// How the plugin would reset a device, if it can. The plan's companions are among `others`.
    pub fn plan(
        &mut self,
        device: &Device,
        others: &[Device],
    ) -> Result<Option<ResetPlan>, CallError> {
        let (shown, shown_others) =
            (wit::device(device), Vec::from_iter(others.iter().map(wit::device)));
        // A refusal is about the device, so the plugin's status must not show it as a failure.
        let answer = self.0.call(
            PLAN,
            self.0.limits().hardware_call(),
            async |store, guest| guest.call_plan_reset(store, &shown, &shown_others).await.map(Ok),
            |answer, warning| {
                // A companion may have been missed, because a read failed.
                shortage::check()?;
                Ok(match answer {
                    Ok(plan) => {
                        Ok(plan.map(|it| answers::plan(it, others, warning)).transpose()?)
                    }
                    Err(refusal) => Err(sanitised(&refusal)),
                })
            },
        )?;
        let plugin = self.0.plugin.manifest().name.clone();
        answer.map_err(|why| CallError { plugin, function: PLAN, fault: Fault::Reported(why) })
    }

    /// Resets the first device, and its companions after it. `attributes` are the plan's.
    pub fn reset(&mut self, devices: &[Device], attributes: &Attributes) -> Result<(), CallError> {
        let shown = Vec::from_iter(devices.iter().map(wit::device));
        let attributes = wit::attributes(attributes);
        self.0.step(
            "reset",
            Reach::Card,
            devices,
            async |store, guest| guest.call_reset(store, &shown, &attributes).await,
            |(), _| Ok(()),
        )
    }
}
