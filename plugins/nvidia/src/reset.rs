//! Resets GPUs with `nvidia-smi`, since NVML has no public call for that.

use hostler_sdk::nvml::{self, Gpu};
use hostler_sdk::recovery::{Plan, Recovery};
use hostler_sdk::{Attribute, Attributes, Device, Result, programs};

use crate::Nvidia;

/// A verdict has this flag if the fault is an NVSwitch's. `plan` gets it as `fault.fabric`.
pub const FABRIC: &str = "fabric";
/// The plan's flag for a reset of every GPU in one command.
const ALL: &str = "all";
/// The plan's list of the PCI addresses of the GPUs that are in persistence mode.
const PERSISTENT: &str = "persistent";
/// The major compute capabilities.
const AMPERE: u32 = 8;
const HOPPER: u32 = 9;
const BY_HAND: &str = "run `hostler maintenance begin`, stop nvidia-fabricmanager, and run \
                       `nvidia-smi --gpu-reset`";

impl Recovery for Nvidia {
    fn plan(device: &Device, others: &[Device]) -> Result<Option<Plan>> {
        if device.attributes.flag(&format!("fault.{FABRIC}")) == Some(true) {
            return Err(format!("a reset of one GPU mends no NVSwitch; {BY_HAND}"));
        }
        // Without a snapshot, nvidia-smi itself refuses a reset that needs other GPUs.
        let gpus = nvml::latest().map(|snapshot| snapshot.gpus).unwrap_or_default();
        let is_alone = gpus.iter().all(|gpu| !ties_to_peers(gpu, device));
        let is_managed = |gpu: &Gpu| gpu.attributes.text("fabric-manager") == Some("running");
        if !is_alone && gpus.iter().any(is_managed) {
            return Err(format!("its NVSwitches must be reset with it; {BY_HAND}"));
        }
        let is_card = |other: &&Device| other.resource == device.resource && other.parent.is_none();
        let companions = Vec::from_iter(others.iter().filter(|other| !is_alone && is_card(other)));

        let is_reset = |gpu: &&Gpu| !is_alone || device.pci.as_ref() == Some(&gpu.pci);
        let is_persistent = |gpu: &&Gpu| gpu.attributes.flag("persistence-mode") == Some(true);
        let persistent = gpus.iter().filter(is_reset).filter(is_persistent);
        let persistent = Vec::from_iter(persistent.map(|gpu| gpu.pci.as_str())).join(",");
        let mut plan = Plan::with(companions);
        plan.attributes =
            vec![Attribute::new(ALL, !is_alone), Attribute::new(PERSISTENT, persistent)];
        // The first lets go of a GPU when its persistence mode ends, and the second takes part in
        // the reset of a single GPU.
        plan.services = vec!["nvidia-persistenced".into(), "nv-fabricmanager".into()];
        Ok(Some(plan))
    }

    fn reset(devices: &[Device], attributes: &[Attribute]) -> Result<()> {
        let card = devices.first().and_then(|device| device.pci.as_deref());
        let card = card.ok_or("it has no PCI address")?;
        let persistent = attributes.text(PERSISTENT).unwrap_or_default();
        let set_persistence = |mode| {
            let set = |gpu| programs::text("persistence", &[gpu, mode]).map(drop);
            // One GPU's failure must not keep the others from being set.
            Vec::from_iter(persistent.split_terminator(',').map(set)).into_iter().collect()
        };
        // A GPU that needs a reset may refuse this, and then the reset says whether it matters.
        let _: std::result::Result<(), _> = set_persistence("0");
        let reset = match attributes.flag(ALL) {
            Some(true) => smi("reset-all", &[]),
            _ => smi("reset", &[card]),
        };
        let restored = set_persistence("1");
        reset?;
        restored
            .map_err(|error| format!("it was reset, but not put back in persistence mode: {error}"))
    }
}

/// The cause of a failure is in the first lines, and advice follows it.
fn smi(name: &str, arguments: &[&str]) -> Result<()> {
    let output = programs::run(name, arguments)?;
    if output.status == 0 {
        return Ok(());
    }
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].join(&b' ')).into_owned();
    let said = Vec::from_iter(said.split_whitespace()).join(" ");
    Err(format!("nvidia-smi ended with status {}: {said}", output.status))
}

/// Whether this GPU's links show that the device cannot be reset alone. NVIDIA then wants its peers
/// reset in the same command, and no work on any GPU of the node.
fn ties_to_peers(gpu: &Gpu, device: &Device) -> bool {
    let is_own = device.pci.as_ref() == Some(&gpu.pci);
    let leads_to_it = |link: &nvml::Nvlink| link.remote.is_some() && link.remote == device.pci;
    let is_linked = gpu.nvlinks.iter().any(|link| is_own || leads_to_it(link));
    let capability = gpu.attributes.text("compute-capability");
    match capability.and_then(|text| text.split('.').next()?.parse::<u32>().ok()) {
        Some(HOPPER..) => false,
        Some(AMPERE) => is_own && gpu.attributes.text("fabric-manager") == Some("stopped"),
        _ => is_linked,
    }
}
