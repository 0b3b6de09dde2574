//! Splits cards with MIG. A part is a GPU instance, with one compute instance that has all of it.

use hostler_sdk::mig::{self, Error, GpuInstance, Layout};
use hostler_sdk::partitioning::{Card, Part, Partitioning, Profile};
use hostler_sdk::{Attribute, Attributes, Device, Result, nvml};

use crate::Nvidia;
use crate::mig::{CLASS, resource};

const GIB: u64 = 1 << 30;

impl Partitioning for Nvidia {
    fn describe(card: &Device) -> Result<Option<Card>> {
        let layout = match mig::read(&card.id) {
            Err(Error::Unsupported) => return Ok(None),
            layout => layout.map_err(explain)?,
        };
        let ends = layout.profiles.iter().flat_map(|it| it.starts.iter().map(|at| at + it.size));
        let Some(slots) = ends.max() else { return Ok(None) };
        Ok(Some(Card {
            slots,
            profiles: layout.profiles.iter().filter_map(|it| offer(card, it)).collect(),
            split: Some(layout.enabled),
            parts: parts(card, &layout)?,
            attributes: Vec::new(),
        }))
    }

    fn set_split(card: &Device, split: bool) -> Result<()> {
        match mig::set_mode(&card.id, split) {
            Ok(_) => Ok(()),
            Err(Error::InUse) => {
                // A mode that is left pending would take effect at some later reset.
                _ = mig::set_mode(&card.id, !split);
                Err("the driver cannot change the MIG mode while the card is in use; stop the \
                     programs that watch it, such as DCGM and nvsm"
                    .into())
            }
            Err(error) => Err(explain(error)),
        }
    }

    fn create(card: &Device, profile: &str, start: u32) -> Result<()> {
        let mut layout = mig::read(&card.id).map_err(explain)?;
        let id = find(card, &layout, profile)?;
        // The driver refuses a place that is taken, even by the very instance that is asked for.
        if instance(&layout, id, start).is_none() {
            layout = mig::create_gpu_instance(&card.id, id, start).map_err(explain)?;
        }
        let made = instance(&layout, id, start).ok_or("the driver does not list the instance")?;
        if made.compute_instances.is_empty() {
            mig::create_compute_instance(&card.id, made.id).map_err(explain)?;
        }
        Ok(())
    }

    fn remove(card: &Device, profile: &str, start: u32) -> Result<()> {
        let layout = mig::read(&card.id).map_err(explain)?;
        let Some(found) = instance(&layout, find(card, &layout, profile)?, start) else {
            return Ok(());
        };
        for &compute in &found.compute_instances {
            mig::destroy_compute_instance(&card.id, found.id, compute).map_err(explain)?;
        }
        mig::destroy_gpu_instance(&card.id, found.id).map(drop).map_err(explain)
    }
}

fn instance(layout: &Layout, profile: u32, start: u32) -> Option<&GpuInstance> {
    layout.instances.iter().find(|it| it.profile == profile && it.start == start)
}

/// The driver's id of a profile. It may have been chosen by its derived name, before MIG was on.
fn find(card: &Device, layout: &Layout, wanted: &str) -> Result<u32> {
    let by = |name: fn(&Device, &mig::Profile) -> Option<String>| {
        layout.profiles.iter().find(|it| name(card, it).as_deref() == Some(wanted))
    };
    let found = by(name).or_else(|| by(derived_name));
    Ok(found.ok_or_else(|| format!("the card has no MIG profile {wanted}"))?.id)
}

fn offer(card: &Device, profile: &mig::Profile) -> Option<Profile> {
    let name = name(card, profile)?;
    // Such a profile takes the card's media engines, or lacks them, or can draw.
    let special = name.contains(['+', '-']).then(|| Attribute::new("special", true));
    Some(Profile {
        resource: resource(&name),
        class: CLASS.into(),
        devices: 1,
        memory: Some(profile.memory),
        size: profile.size,
        starts: profile.starts.clone(),
        most: profile.most,
        attributes: Vec::from_iter(special),
        name,
    })
}

fn parts(card: &Device, layout: &Layout) -> Result<Vec<Part>> {
    let mut listed = Vec::new();
    if layout.instances.iter().any(|it| !it.compute_instances.is_empty()) {
        let gpus = nvml::latest().map_err(crate::explain)?.gpus.into_iter();
        listed.extend(gpus.filter(|gpu| gpu.uuid == card.id).flat_map(|gpu| gpu.instances));
    }
    let part = |instance: &GpuInstance| {
        let uuid = |&compute: &u32| {
            let ids = (instance.id, compute);
            let found = listed.iter().find(|it| (it.gpu_instance, it.compute_instance) == ids);
            // Without its device, the part would pass for one that is half made.
            Ok(found.ok_or("NVML does not list all MIG instances yet")?.uuid.clone())
        };
        let profile = layout.profiles.iter().find(|profile| profile.id == instance.profile);
        let profile = profile.and_then(|profile| name(card, profile));
        Ok(Part {
            profile: profile.ok_or("NVML does not give the profile of a MIG instance")?,
            start: instance.start,
            devices: instance.compute_instances.iter().map(uuid).collect::<Result<_>>()?,
        })
    };
    layout.instances.iter().map(part).collect()
}

fn name(card: &Device, profile: &mig::Profile) -> Option<String> {
    let given = profile.name.as_deref().and_then(|name| name.strip_prefix("MIG "));
    let given = given.map(|name| name.trim().to_ascii_lowercase().replace(',', "."));
    given.or_else(|| derived_name(card, profile))
}

/// The name that NVIDIA's own tools work out. Its size is not the instance's, but so many eighths
/// of the card's. `None` for a kind of profile that is newer than this plugin.
fn derived_name(card: &Device, profile: &mig::Profile) -> Option<String> {
    let suffix = match profile.kind {
        0..=6 | 9 => "",
        7 | 8 => "+me",
        10..=12 | 17 => "+gfx",
        13 | 14 => "-me",
        15 | 16 => "+me.all",
        _ => return None,
    };
    let total = u64::try_from(card.attributes.integer("memory")?).ok().filter(|&it| it > 0)?;
    let eighths = profile.memory.checked_mul(8)?.div_ceil(total);
    let gigabytes = (eighths * total.div_ceil(GIB) + 4) / 8;
    Some(format!("{}g.{gigabytes}gb{suffix}", profile.compute_slices))
}

fn explain(error: Error) -> String {
    match error {
        Error::Denied(why) | Error::Failed(why) => why,
        Error::Unsupported => "the card is not in MIG mode, or is a virtual GPU".into(),
        Error::Invalid => "the driver has no such placement or instance".into(),
        Error::NoRoom => {
            "the driver has no room for the instance; see `nvidia-smi mig -lgi`".into()
        }
        Error::InUse => "a process is using the instance; see `nvidia-smi`".into(),
        Error::NeedsReset => "the MIG mode changes only when the card is reset; run `hostler \
                              reset` on it, or reboot if this is a virtual machine"
            .into(),
    }
}
