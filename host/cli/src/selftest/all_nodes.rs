//! Looks in sysfs for the nodes of a plugin's devices, since a node that the plugin has missed is
//! open to every job.

use std::fs;
use std::path::{Path, PathBuf};

use hostler_api::Device;
use hostler_core::Scope;

use super::job::Job;
use super::leases;
use super::report::Checked;
use super::session::Session;

/// The classes whose nodes give the use of an accelerator, unlike those of its I2C buses or clocks.
const CLASSES: [&str; 6] =
    ["accel", "drm", "habanalabs", "neuron_device", "tenstorrent", "vfio-dev"];

pub async fn check(session: &mut Session<'_>, plugin: &'static str, outsider: &mut Checked<Job>) {
    let devices = session.devices_of(plugin);
    if devices.is_empty() {
        return;
    }
    let check = async {
        session.require_real()?;
        let nodes = session.read_files(move |root| guarded(root, plugin, &devices)).await?;
        let job = outsider.as_mut().map_err(|error| error.clone())?;
        leases::is_denied(session, job, "a job without a device", nodes, "from sysfs").await
    };
    let outcome = check.await;
    session.report.add(Some(plugin), "all-nodes", outcome);
}

fn guarded(root: &Path, plugin: &str, devices: &[Device]) -> Vec<PathBuf> {
    let mut addresses = Vec::from_iter(devices.iter().filter_map(|device| device.pci.clone()));
    let mut nodes = Vec::new();
    if plugin == "vfio" {
        for address in std::mem::take(&mut addresses) {
            let link = root.join(format!("sys/bus/pci/devices/{address}/iommu_group"));
            let Ok(group) = link.canonicalize() else { continue };
            nodes.extend(name_of(&group).map(|number| root.join("dev/vfio").join(number)));
            addresses.extend(entries(&group.join("devices")).filter_map(|it| name_of(&it)));
        }
    }
    for class in CLASSES {
        // Neuron's driver ties its nodes to no function.
        let is_all_theirs = (plugin, class) == ("neuron", "neuron_device");
        let is_theirs = |entry: &PathBuf| {
            let mut places = [entry.clone(), entry.join("device")].into_iter();
            let is_below =
                |path: PathBuf| addresses.iter().any(|it| path.iter().any(|part| part == &**it));
            is_all_theirs || places.any(|place| place.canonicalize().is_ok_and(is_below))
        };
        let found = entries(&root.join("sys/class").join(class)).filter(is_theirs);
        nodes.extend(found.filter_map(|entry| node_of(root, &entry)));
    }
    // A plugin leaves some nodes to everybody on purpose, such as those of a desktop's GPU.
    let open = devices.iter().flat_map(|it| &it.nodes).filter(|it| it.scope == Scope::Control);
    let open = Vec::from_iter(open.filter_map(|node| node.path.canonicalize().ok()));
    nodes.retain(|node| node.canonicalize().is_ok_and(|node| !open.contains(&node)));
    nodes.sort();
    nodes.dedup();
    nodes
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn name_of(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_str()?.into())
}

fn node_of(root: &Path, entry: &Path) -> Option<PathBuf> {
    let uevent = fs::read_to_string(entry.join("uevent")).ok()?;
    Some(root.join("dev").join(uevent.lines().find_map(|line| line.strip_prefix("DEVNAME="))?))
}
