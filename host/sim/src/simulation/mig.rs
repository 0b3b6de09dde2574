//! Splits simulated GPUs by the driver's rules.
//!
//! The state is kept with the injected faults, so it outlasts the daemon and ends with the boot.

use std::sync::{Arc, LazyLock};

use hostler_core::{Attributes, Value};
use hostler_linux::nvml::mig::{Action, Answer, Error, GpuInstance, Layout, Profile};
use hostler_linux::nvml::{Gpu, Instance, Snapshot, Unavailable};
use serde::{Deserialize, Serialize};

use super::Simulation;
use super::injection::Injected;
use crate::machine::uuid_of;

/// The only simulated model with MIG is the H100.
static PROFILES: LazyLock<Vec<Profile>> = LazyLock::new(|| {
    let lines = include_str!("h100-profiles.txt").lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| parse(line).expect("the table of profiles is well formed")).collect()
});
const MEMORY_SLICES: u32 = 8;
const COMPUTE_SLICES: u32 = 7;

/// The instances of a GPU that is in MIG mode.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Split(Vec<GpuInstance>);

fn parse(line: &str) -> Option<Profile> {
    let words = Vec::from_iter(line.split_whitespace());
    let [_, kind, id, slices, most, mib, size, starts, name] = words[..] else { return None };
    Some(Profile {
        id: id.parse().ok()?,
        kind: kind.parse().ok()?,
        name: Some(format!("MIG {name}")),
        compute_slices: slices.parse().ok()?,
        memory: mib.parse::<u64>().ok()? << 20,
        most: most.parse().ok()?,
        size: size.parse().ok()?,
        starts: starts.split(',').map(|start| start.parse().ok()).collect::<Option<_>>()?,
    })
}

fn profile(id: u32) -> Option<&'static Profile> {
    PROFILES.iter().find(|profile| profile.id == id)
}

impl Simulation {
    /// Reads or changes the layout of the GPU with this UUID, as the NVML worker does.
    pub fn mig(&self, uuid: &str, action: Action) -> Answer {
        let snapshot = self.nvml().map_err(|why| Error::Failed(why.to_string()))?;
        let gpu = snapshot.gpus.iter().find(|gpu| gpu.uuid == uuid);
        let gpu = gpu.ok_or_else(|| Error::Failed("NVML does not list the GPU".into()))?;
        if let Some(failure) = snapshot.failures.iter().find(|it| it.index == gpu.index) {
            return Err(Error::Failed(failure.reason.clone()));
        }
        // A recording does not hold its GPUs' profiles.
        if !gpu.attributes.contains_key("mig-enabled") || self.recorded_nodes.is_some() {
            return Err(Error::Unsupported);
        }
        let mut injected = self.injected();
        let mut split = injected.mig.get(&gpu.pci).cloned();
        if action != Action::Read {
            split = change(split, gpu, action)?;
            match &split {
                Some(split) => injected.mig.insert(gpu.pci.clone(), split.clone()),
                None => injected.mig.remove(&gpu.pci),
            };
            self.save(&injected).map_err(|error| Error::Failed(error.to_string()))?;
        }
        let enabled = split.is_some();
        // The call that gives names is promised only in MIG mode.
        let shown = |profile: &Profile| Profile {
            name: if enabled { profile.name.clone() } else { None },
            ..profile.clone()
        };
        let profiles = PROFILES.iter().map(shown).collect();
        Ok(Layout { enabled, pending: enabled, profiles, instances: split.unwrap_or_default().0 })
    }

    /// The snapshot with its instances, before any work or fault.
    pub(super) fn split_nvml(&self, injected: &Injected) -> Result<Arc<Snapshot>, Unavailable> {
        let mut snapshot = self.nvml.clone()?;
        if self.recorded_nodes.is_none() {
            for (pci, split) in &injected.mig {
                let gpus = Arc::make_mut(&mut snapshot).gpus.iter_mut();
                gpus.filter(|gpu| gpu.pci == *pci && gpu.attributes.contains_key("mig-enabled"))
                    .for_each(|gpu| split.show(gpu));
            }
        }
        Ok(snapshot)
    }
}

impl Injected {
    /// A reset destroys a GPU's instances, and leaves its mode.
    pub(super) fn drop_instances(&mut self, pci: &str) {
        self.mig.entry(pci.into()).and_modify(|split| split.0.clear());
    }
}

/// `None` is a GPU that is not in MIG mode.
fn change(split: Option<Split>, gpu: &Gpu, action: Action) -> Result<Option<Split>, Error> {
    let mut processes = gpu.processes.iter().flatten();
    if let Action::SetMode(enabled) = action {
        let has_instances = split.as_ref().is_some_and(|split| !split.0.is_empty());
        return match enabled == split.is_some() {
            true => Ok(split),
            false if has_instances || processes.next().is_some() => Err(Error::InUse),
            false => Ok(enabled.then(Split::default)),
        };
    }
    let mut split = split.ok_or(Error::Unsupported)?;
    match action {
        Action::Read | Action::SetMode(_) => {}
        Action::CreateGpuInstance { profile, start } => split.create(profile, start)?,
        Action::CreateComputeInstance { gpu_instance } => {
            let within = &mut split.instance(gpu_instance)?.compute_instances;
            if !within.is_empty() {
                return Err(Error::NoRoom);
            }
            within.push(0);
        }
        Action::DestroyComputeInstance { gpu_instance, id } => {
            let within = &mut split.instance(gpu_instance)?.compute_instances;
            let at = within.iter().position(|&other| other == id).ok_or(Error::Invalid)?;
            let place = Value::Integer(gpu_instance.into());
            if processes.any(|process| process.attributes.get("gpu-instance") == Some(&place)) {
                return Err(Error::InUse);
            }
            within.remove(at);
        }
        Action::DestroyGpuInstance { id } => {
            if !split.instance(id)?.compute_instances.is_empty() {
                return Err(Error::InUse);
            }
            split.0.retain(|instance| instance.id != id);
        }
    }
    Ok(Some(split))
}

impl Split {
    fn instance(&mut self, id: u32) -> Result<&mut GpuInstance, Error> {
        self.0.iter_mut().find(|instance| instance.id == id).ok_or(Error::Invalid)
    }

    fn with_profiles(&self) -> impl Iterator<Item = (&GpuInstance, &'static Profile)> {
        self.0.iter().filter_map(|instance| Some((instance, profile(instance.profile)?)))
    }

    fn create(&mut self, id: u32, start: u32) -> Result<(), Error> {
        let wanted = profile(id).filter(|it| it.starts.contains(&start)).ok_or(Error::Invalid)?;
        let overlaps = self.with_profiles().any(|(other, profile)| {
            other.start < start + wanted.size && start < other.start + profile.size
        });
        let slices: u32 = self.with_profiles().map(|(_, profile)| profile.compute_slices).sum();
        let alike = self.0.iter().filter(|other| other.profile == id).count() as u32;
        if overlaps || slices + wanted.compute_slices > COMPUTE_SLICES || alike >= wanted.most {
            return Err(Error::NoRoom);
        }
        // The driver numbers the whole card 0, its halves 1 and 2, its quarters from 3, and so on.
        let number = MEMORY_SLICES / wanted.size - 1 + start / wanted.size;
        self.0.push(GpuInstance { id: number, profile: id, start, compute_instances: Vec::new() });
        self.0.sort_by_key(|instance| instance.start);
        Ok(())
    }

    fn show(&self, gpu: &mut Gpu) {
        gpu.attributes.insert("mig-enabled".into(), Value::Flag(true));
        gpu.attributes.remove("utilisation");
        if !gpu.nvlinks.is_empty() {
            let links = std::mem::take(&mut gpu.nvlinks).len() as i64;
            gpu.attributes.insert("nvlinks-inactive".into(), Value::Integer(links));
        }
        if !self.0.is_empty() {
            gpu.attributes.retain(|name, _| !name.starts_with("rows-"));
        }
        for (instance, profile) in self.with_profiles() {
            let name = format!("{} {}", gpu.name, profile.name.as_deref().unwrap_or_default());
            let attributes = Attributes::from([
                ("name".into(), Value::Text(name)),
                ("memory".into(), Value::Integer(profile.memory.cast_signed())),
                ("memory-used".into(), Value::Integer(0)),
            ]);
            gpu.instances.extend(instance.compute_instances.iter().map(|&compute| Instance {
                // A later instance in the same place gets the same UUID, which is the harder case.
                uuid: uuid_of("MIG", &format!("{}/{}/{compute}", gpu.uuid, instance.id)),
                gpu_instance: instance.id,
                compute_instance: compute,
                attributes: attributes.clone(),
            }));
        }
    }
}
