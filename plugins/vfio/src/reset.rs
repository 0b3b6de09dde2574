//! Resets a group's functions, after a lease or on the operator's order.
//!
//! `vfio-pci` also resets a function when it is closed, but tells nobody if that fails.

use std::time::Duration;

use hostler_sdk::control::{self, Cause};
use hostler_sdk::recovery::{self, Plan, Recovery};
use hostler_sdk::{Attribute, Attributes, Device, Result};

use crate::group::{Group, can_reset};
use crate::settings::Settings;
use crate::{FUNCTIONS, Vfio};

const EBUSY: i32 = 16;
/// `VFIO_GROUP_FLAGS_VIABLE`.
const VIABLE: u32 = 1;
/// The kernel may close the files of a process a moment after it has ended.
const CLOSING_TIME: Duration = Duration::from_secs(1);

impl Recovery for Vfio {
    fn plan(device: &Device, _: &[Device]) -> Result<Option<Plan>> {
        // `pcie` can bring back a function that has left the bus.
        let Some(group) = Group::numbered(device.index)? else { return Ok(None) };
        if let Some(obstacle) = group.obstacle(&Settings::read()?) {
            return Err(obstacle);
        }
        match group.main_function() {
            function if can_reset(function) => Ok(Some(Plan::alone())),
            function => Err(format!("{} has no reset method", function.address)),
        }
    }

    fn reset(devices: &[Device], _: &[Attribute]) -> Result<()> {
        devices.iter().try_for_each(reset)
    }
}

pub fn reset(device: &Device) -> Result<()> {
    let group = current_group(device)?;
    if let Some(obstacle) = group.reset_obstacle(&Settings::read()?) {
        return Err(obstacle);
    }
    // A reset through sysfs would succeed under a running virtual machine.
    require_unused(device, &group)?;
    for function in group.bound.iter().filter(|function| can_reset(function)) {
        control::write(device, "reset", &function.address)
            .map_err(|error| format!("{} was not reset: {error}", function.address))?;
    }
    Ok(())
}

/// Looks again just before a job starts, since the group may have changed after its discovery.
pub fn require_usable(device: &Device) -> Result<()> {
    let group = current_group(device)?;
    if let Some(obstacle) = group.obstacle(&Settings::read()?) {
        return Err(format!("{} cannot be leased: {obstacle}", device.label()));
    }
    match require_unused(device, &group)? & VIABLE {
        0 => Err(format!("the kernel says that IOMMU group {} is not viable", group.number)),
        _ => Ok(()),
    }
}

/// The group as it is now, which must still have each function that the device was listed with.
fn current_group(device: &Device) -> Result<Group> {
    let gone = |what: &str| format!("{what} is no longer bound to vfio-pci");
    let group = Group::numbered(device.index)?.ok_or_else(|| gone(&device.label()))?;
    let mut listed = device.attributes.text(FUNCTIONS).unwrap_or_default().split_terminator(',');
    match listed.find(|address| !group.addresses().contains(address)) {
        Some(address) => Err(gone(address)),
        None => Ok(group),
    }
}

/// Returns the group's flags. The kernel lets only one user have a group, so this also finds a user
/// who has no device node open any more, and whom the host's search therefore misses.
fn require_unused(device: &Device, group: &Group) -> Result<u32> {
    let in_use = || format!("a process without a lease is using IOMMU group {}", group.number);
    // This is `struct vfio_group_status`. A kernel overwrites the flags, and a simulation does not.
    let status = [8, VIABLE].map(u32::to_ne_bytes).concat();
    let ask = || match control::ioctl(device, "status", &status) {
        Err(control::Error { cause: Cause::Failed((EBUSY, _)), .. }) => None,
        answer => Some(answer),
    };
    match recovery::wait_for(CLOSING_TIME, ask).ok_or_else(in_use)? {
        Ok(status) => Ok(status.last_chunk().map_or(0, |flags| u32::from_ne_bytes(*flags))),
        // This kernel has no nodes for groups. The driver enables a function while it is open.
        Err(control::Error { cause: Cause::NotFound, .. }) => {
            let is_open = group.bound.iter().any(|it| it.entry().parse::<u32>("enable") > Some(0));
            if is_open { Err(in_use()) } else { Ok(VIABLE) }
        }
        Err(error) => Err(error.into()),
    }
}
