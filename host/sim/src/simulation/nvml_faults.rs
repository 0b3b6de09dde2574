//! Faults of a GPU, as the NVML worker reports them.

use hostler_core::Value;
use hostler_linux::boot;
use hostler_linux::nvml::{Fault, Gpu, Snapshot};

const FEW_CORRECTED_ERRORS: i64 = 3;
/// As fast as the count of a real GB200 with failing memory rose.
const STORM_ERRORS_PER_SECOND: u64 = 17_700;
/// What a GPU whose readings fail still gives. Its memory's size and use come from one call.
const STILL_GIVEN: [&str; 10] = [
    "memory",
    "memory-used",
    "memory-reserved",
    "compute-capability",
    "mig-enabled",
    "display-active",
    "persistence-mode",
    "nvlinks-inactive",
    "nvswitch-ports",
    "fabric-manager",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum NvmlFault {
    /// It has fallen off the bus.
    Lost,
    /// A call for it never returns.
    Hang,
    /// The calls for its readings fail.
    Readings,
    /// One more uncorrectable memory error.
    Ecc,
    /// A few more corrected memory errors.
    EccCorrected,
    /// Corrected memory errors without end, from this microsecond of the monotonic clock.
    EccStorm {
        since: u64,
    },
    /// A row of memory waits to be remapped, or a page to be retired.
    Remap,
    /// A memory channel waits to be repaired.
    Repair,
    /// Its SRAM has had too many errors.
    Sram,
    /// Its memory is beyond repair.
    Unrepairable,
    /// One more NVLink is down.
    Nvlink,
    AllNvlinks,
    /// It reports its NVLink fabric as unhealthy.
    Fabric,
    /// The node's fabric manager has stopped.
    FabricManager,
}

impl NvmlFault {
    /// A storm that starts now.
    pub fn ecc_storm() -> Self {
        Self::EccStorm { since: now() }
    }

    /// Whether a reset leaves the fault as it is.
    pub(super) fn outlasts_reset(self) -> bool {
        matches!(
            self,
            Self::Lost
                | Self::EccStorm { .. }
                | Self::Sram
                | Self::Unrepairable
                | Self::FabricManager
        )
    }

    /// Why no real GPU like this one could show the fault.
    pub(super) fn why_impossible(self, gpu: &Gpu) -> Option<String> {
        if matches!(self, Self::Nvlink | Self::AllNvlinks) && gpu.nvlinks.is_empty() {
            return Some("it has no NVLinks".into());
        }
        let names = self.attributes();
        if names.iter().any(|&name| gpu.attributes.contains_key(name)) {
            return None;
        }
        let name = names.first()?;
        Some(format!("NVML gives it no `{name}`; the GPUs of the node hgx-h100 have that"))
    }

    /// The attribute that shows the fault, and after it any that older GPUs have in its place.
    fn attributes(self) -> &'static [&'static str] {
        match self {
            Self::EccCorrected | Self::EccStorm { .. } => &["ecc-corrected"],
            Self::Remap => &["rows-pending", "pages-pending"],
            Self::Repair => &["channel-repair-pending"],
            Self::Sram => &["sram-threshold-exceeded"],
            Self::Unrepairable => &["memory-unrepairable"],
            Self::Fabric => &["fabric-health"],
            Self::FabricManager => &["fabric-manager"],
            Self::Lost | Self::Hang | Self::Readings => &[],
            Self::Ecc | Self::Nvlink | Self::AllNvlinks => &[],
        }
    }
}

fn now() -> u64 {
    boot::monotonic().as_micros() as u64
}

/// Applies each fault to the GPU at its PCI address.
pub(super) fn apply_all(snapshot: &mut Snapshot, mut faults: Vec<(&str, NvmlFault)>) {
    // A GPU that does not answer hides its other faults, whichever came first.
    faults.sort_by_key(|(_, fault)| match fault {
        NvmlFault::Lost | NvmlFault::Hang => 2,
        NvmlFault::Readings => 1,
        _ => 0,
    });
    for (pci, fault) in faults {
        if let Some(at) = snapshot.gpus.iter().position(|gpu| gpu.pci == pci) {
            apply(snapshot, at, fault);
        }
    }
}

fn apply(snapshot: &mut Snapshot, at: usize, fault: NvmlFault) {
    let gpu = &mut snapshot.gpus[at];
    let index = gpu.index;
    match fault {
        NvmlFault::Lost => snapshot.fail(index, &Fault::Lost),
        NvmlFault::Hang => snapshot.fail(index, &Fault::Unresponsive),
        // A recording may hold a GPU that did not answer.
        _ if gpu.attributes.contains_key("fault") => {}
        NvmlFault::Readings => fail_readings(gpu),
        NvmlFault::Ecc => count(gpu, "ecc-uncorrected", 1),
        NvmlFault::EccCorrected => count(gpu, "ecc-corrected", FEW_CORRECTED_ERRORS),
        NvmlFault::EccStorm { since } => {
            let errors = now().saturating_sub(since) / 1000 * STORM_ERRORS_PER_SECOND / 1000;
            count(gpu, "ecc-corrected", errors.cast_signed());
        }
        NvmlFault::Remap | NvmlFault::Repair | NvmlFault::Sram | NvmlFault::Unrepairable => {
            set(gpu, fault, &Value::Integer(1));
        }
        NvmlFault::Nvlink => take_link_down(&mut snapshot.gpus, at),
        NvmlFault::AllNvlinks => {
            (0..gpu.nvlinks.len()).for_each(|_| take_link_down(&mut snapshot.gpus, at));
        }
        NvmlFault::Fabric => set(gpu, fault, &Value::Text("unhealthy".into())),
        NvmlFault::FabricManager => {
            let stopped = Value::Text("stopped".into());
            snapshot.gpus.iter_mut().for_each(|gpu| set(gpu, fault, &stopped));
        }
    }
}

fn count(gpu: &mut Gpu, name: &str, more: i64) {
    if let Value::Integer(count) = gpu.attributes.entry(name.into()).or_insert(Value::Integer(0)) {
        *count = count.saturating_add(more);
    }
}

fn set(gpu: &mut Gpu, fault: NvmlFault, value: &Value) {
    for &name in fault.attributes() {
        if let Some(old) = gpu.attributes.get_mut(name) {
            old.clone_from(value);
        }
    }
}

fn fail_readings(gpu: &mut Gpu) {
    let mut failed = Vec::new();
    if let Some(Value::Text(earlier)) = gpu.attributes.remove("failed-readings") {
        failed.push(earlier);
    }
    gpu.attributes.retain(|name, _| {
        let is_given = STILL_GIVEN.contains(&name.as_str());
        failed.extend((!is_given).then(|| name.clone()));
        is_given
    });
    gpu.attributes.insert("failed-readings".into(), Value::Text(failed.join(",")));
}

/// A link between two GPUs goes down at both ends.
fn take_link_down(gpus: &mut [Gpu], at: usize) {
    let Some(link) = gpus[at].nvlinks.pop() else { return };
    count(&mut gpus[at], "nvlinks-inactive", 1);
    let own = Some(gpus[at].pci.clone());
    if let Some(peer) = gpus.iter_mut().find(|gpu| link.remote.as_ref() == Some(&gpu.pci))
        && let Some(back) = peer.nvlinks.iter().rposition(|link| link.remote == own)
    {
        peer.nvlinks.remove(back);
        count(peer, "nvlinks-inactive", 1);
    }
}
