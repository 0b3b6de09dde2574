//! Faults of a GPU, as the NVML worker reports them.

use hostler_core::Value;
use hostler_linux::nvml::{Fault, Snapshot};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum NvmlFault {
    /// It has fallen off the bus.
    Lost,
    /// A call for it never returns.
    Hang,
    /// One more uncorrectable memory error.
    Ecc,
}

pub(crate) fn apply(snapshot: &mut Snapshot, pci: &str, fault: NvmlFault) {
    let Some(gpu) = snapshot.gpus.iter_mut().find(|gpu| gpu.pci == pci) else { return };
    let index = gpu.index;
    match fault {
        NvmlFault::Lost => snapshot.fail(index, &Fault::Lost),
        NvmlFault::Hang => snapshot.fail(index, &Fault::Unresponsive),
        // A GPU that does not answer gives no counts.
        NvmlFault::Ecc if gpu.attributes.contains_key("fault") => {}
        NvmlFault::Ecc => {
            let count = gpu.attributes.entry("ecc-uncorrected".into()).or_insert(Value::Integer(0));
            if let Value::Integer(count) = count {
                *count += 1;
            }
        }
    }
}
