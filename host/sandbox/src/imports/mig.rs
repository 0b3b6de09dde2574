//! Lets a plugin read how a GPU is split, and change that during a step.

use std::time::{Duration, Instant};

use hostler_linux::nvml::mig::{Action, Error, Layout};

use crate::imports::State;
use crate::text::sanitised;
use crate::wit::mig;

const READ_TIMEOUT: Duration = Duration::from_secs(8);
/// A change of mode may reset the GPU.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(60);

type Answer = wasmtime::Result<Result<mig::Layout, mig::Error>>;

impl mig::Host for State {
    fn read(&mut self, gpu: String) -> Answer {
        self.mig(&gpu, Action::Read)
    }

    fn set_mode(&mut self, gpu: String, enabled: bool) -> Answer {
        self.mig(&gpu, Action::SetMode(enabled))
    }

    fn create_gpu_instance(&mut self, gpu: String, profile: u32, start: u32) -> Answer {
        self.mig(&gpu, Action::CreateGpuInstance { profile, start })
    }

    fn create_compute_instance(&mut self, gpu: String, gpu_instance: u32) -> Answer {
        self.mig(&gpu, Action::CreateComputeInstance { gpu_instance })
    }

    fn destroy_compute_instance(&mut self, gpu: String, gpu_instance: u32, id: u32) -> Answer {
        self.mig(&gpu, Action::DestroyComputeInstance { gpu_instance, id })
    }

    fn destroy_gpu_instance(&mut self, gpu: String, id: u32) -> Answer {
        self.mig(&gpu, Action::DestroyGpuInstance { id })
    }
}

impl State {
    fn mig(&mut self, gpu: &str, action: Action) -> Answer {
        self.count_call()?;
        self.meter.check()?;
        let answer = match self.ask_driver(gpu, action) {
            Ok(answer) => answer.map(layout).map_err(error),
            Err(why) => {
                self.deny(|| format!("permission to {action} for {}: {why}", sanitised(gpu)));
                Err(mig::Error::Denied(why))
            }
        };
        // A call that was given up for being late fails the plugin's, and the error names the limit.
        self.meter.check()?;
        Ok(answer)
    }

    /// The outer error is why the action is denied.
    fn ask_driver(&mut self, gpu: &str, action: Action) -> Result<Result<Layout, Error>, String> {
        if !self.plugin.grant.mig() {
            return Err("it has not been granted mig".into());
        }
        let (Some(hardware), Some(deadline)) = (&self.hardware, self.meter.deadline()) else {
            return Err("a call that a request waits for cannot use the driver".into());
        };
        let driver = hardware.mig.as_ref().ok_or("only the daemon can use MIG")?;
        let left = deadline.saturating_duration_since(Instant::now());
        if action == Action::Read {
            return Ok(driver(gpu, action, left.min(READ_TIMEOUT)));
        }
        let step = self.step.as_mut().ok_or("only a step may change a device")?;
        let card = step.begin_on_card(gpu)?;
        let (plugin, words) = (self.plugin.manifest.name.as_str(), format!("a call to {action}"));
        // This comes first, since the driver may take the machine down.
        tracing::info!(plugin, "a step of {} begins {words}", card.label());
        let answer = driver(gpu, action, left.min(CHANGE_TIMEOUT));
        step.record(plugin, &card, words, answer.as_ref().err().map(ToString::to_string));
        Ok(answer)
    }
}

fn error(error: Error) -> mig::Error {
    match error {
        Error::Unsupported => mig::Error::Unsupported,
        Error::Invalid => mig::Error::Invalid,
        Error::NoRoom => mig::Error::NoRoom,
        Error::InUse => mig::Error::InUse,
        Error::NeedsReset => mig::Error::NeedsReset,
        Error::Failed(why) => mig::Error::Failed(why),
    }
}

fn layout(layout: Layout) -> mig::Layout {
    let profiles = layout.profiles.into_iter().map(|profile| mig::Profile {
        id: profile.id,
        kind: profile.kind,
        name: profile.name,
        compute_slices: profile.compute_slices,
        memory: profile.memory,
        most: profile.most,
        size: profile.size,
        starts: profile.starts,
        attributes: Vec::new(),
    });
    let instances = layout.instances.into_iter().map(|instance| mig::GpuInstance {
        id: instance.id,
        profile: instance.profile,
        start: instance.start,
        compute_instances: instance.compute_instances,
    });
    mig::Layout {
        enabled: layout.enabled,
        pending: layout.pending,
        profiles: profiles.collect(),
        instances: instances.collect(),
    }
}
