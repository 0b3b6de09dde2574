//! Turns NVML's answers into a snapshot. It runs only in the worker process.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::path::Path;

use hostler_core::{Attributes, Value};
use nvml_wrapper::enums::device::{SampleValue, UsedGpuMemory};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT;
use nvml_wrapper::{Device, Nvml};

use super::{Answer, Failure, Gpu, GpuProcess, Instance, NvLink, Peer, Snapshot, Unavailable, raw};

/// Driver packages often lack the name without a version.
const LIBRARY: &str = "libnvidia-ml.so.1";
const MOST_NVLINKS: u32 = 36;

/// NVML is never shut down: the process's end does that, and the wrapper's destructor can hang in
/// the driver or panic.
pub struct Driver(ManuallyDrop<Nvml>);

/// Why one GPU cannot be described.
#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("it has fallen off the bus; see the kernel log, then reset it or reboot")]
    Lost,
    #[error("it needs a reset; run `nvidia-smi --gpu-reset` on it, or reboot")]
    NeedsReset,
    #[error("the daemon may not open it; check its node's mode and the daemon's device filter")]
    Denied,
    #[error("NVML does not give its {0} ({1}); see `nvidia-smi` and the kernel log")]
    Unanswered(&'static str, NvmlError),
    #[error("NVML gives {0:?} as its PCI address")]
    Address(String),
}

impl Driver {
    pub fn load(library: Option<&Path>) -> Result<Self, Unavailable> {
        let library = library.unwrap_or(Path::new(LIBRARY));
        match Nvml::builder().lib_path(library.as_os_str()).init() {
            Ok(nvml) => Ok(Self(ManuallyDrop::new(nvml))),
            Err(NvmlError::LibloadingError(error)) => {
                let why = format!(
                    "cannot load NVIDIA's library {} ({error}); install the NVIDIA driver, or set \
                     `nvml.library` in hostler.toml to the library's path",
                    library.display()
                );
                let installed = library.is_absolute() && library.exists();
                Err(if installed { Unavailable::Failed(why) } else { Unavailable::Absent(why) })
            }
            Err(NvmlError::FailedToLoadSymbol(error)) => Err(Unavailable::Failed(format!(
                "{} is not NVIDIA's management library ({error}); set `nvml.library` in \
                 hostler.toml to the path of {LIBRARY}",
                library.display()
            ))),
            Err(error) => Err(unavailable("start", error)),
        }
    }

    pub fn snapshot(&self) -> Answer {
        let nvml = &*self.0;
        let count = nvml.device_count().map_err(|error| unavailable("count the GPUs", error))?;
        let (mut devices, mut gpus, mut failures) = (Vec::new(), Vec::new(), Vec::new());
        for index in 0..count {
            let found = required("handle", nvml.device_by_index(index))
                .and_then(|device| Ok((describe(index, &device)?, device)));
            match found {
                Ok((gpu, device)) => {
                    gpus.push(gpu);
                    devices.push(device);
                }
                Err(fault) => failures.push(Failure {
                    index,
                    reason: fault.to_string(),
                    attributes: Attributes::new(),
                }),
            }
        }
        for b in 0..gpus.len() {
            for a in 0..b {
                if let Ok(level) = nvml.topology_common_ancestor(&devices[a], &devices[b]) {
                    for (from, to) in [(a, b), (b, a)] {
                        let peer = Peer { index: gpus[to].index, level: level.as_c() };
                        gpus[from].peers.push(peer);
                    }
                }
            }
        }
        let driver_version = nvml.sys_driver_version().unwrap_or_else(|_| "unknown".into());
        Ok(Snapshot { driver_version, gpus, failures })
    }
}

fn unavailable(action: &str, error: NvmlError) -> Unavailable {
    match error {
        NvmlError::DriverNotLoaded => Unavailable::Absent(
            "NVIDIA's library is installed, but its driver is not loaded; if this node has NVIDIA \
             GPUs, run `modprobe nvidia`"
                .into(),
        ),
        NvmlError::LibraryNotFound => Unavailable::Absent(
            "NVIDIA's library cannot find the rest of the driver; install the NVIDIA driver".into(),
        ),
        NvmlError::LibRmVersionMismatch => Unavailable::Failed(
            "NVIDIA's library and the loaded kernel module have different versions, as after an \
             upgrade; reload the module or reboot"
                .into(),
        ),
        NvmlError::NoPermission | NvmlError::OperatingSystem => Unavailable::Failed(format!(
            "NVML is not allowed to {action}; check that the daemon can open /dev/nvidiactl"
        )),
        _ => Unavailable::Failed(format!(
            "NVML cannot {action} ({error}); see `nvidia-smi` and the kernel log"
        )),
    }
}

/// For what a GPU cannot be leased without.
fn required<T>(what: &'static str, answer: Result<T, NvmlError>) -> Result<T, Fault> {
    answer.map_err(|error| match error {
        NvmlError::GpuLost => Fault::Lost,
        NvmlError::ResetRequired => Fault::NeedsReset,
        NvmlError::NoPermission | NvmlError::OperatingSystem => Fault::Denied,
        _ => Fault::Unanswered(what, error),
    })
}

/// For the rest: an error costs only that fact, unless it speaks of the whole GPU.
fn optional<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, Fault> {
    match answer {
        Err(NvmlError::GpuLost) => Err(Fault::Lost),
        Err(NvmlError::ResetRequired) => Err(Fault::NeedsReset),
        answer => Ok(answer.ok()),
    }
}

fn unsupported(error: &NvmlError) -> bool {
    use NvmlError::{FailedToLoadSymbol, FunctionNotFound, NotSupported};
    matches!(error, NotSupported | FunctionNotFound | FailedToLoadSymbol(_))
}

fn describe(index: u32, device: &Device) -> Result<Gpu, Fault> {
    let uuid = required("UUID", device.uuid())?;
    let address = required("PCI address", device.pci_info())?.bus_id;
    // A GPU of unknown mode must not pass for a whole one.
    let mig = match device.mig_mode() {
        Err(error) if unsupported(&error) => None,
        mode => Some(required("MIG mode", mode)?.current != 0),
    };
    let capability = optional(device.cuda_compute_capability())?;
    Ok(Gpu {
        index,
        uuid,
        name: optional(device.name())?.unwrap_or_else(|| "NVIDIA GPU".into()),
        pci: sysfs_address(&address).ok_or(Fault::Address(address))?,
        minor: required("minor number", device.minor_number())?,
        nvlinks: nvlinks(device)?,
        peers: Vec::new(),
        instances: if mig == Some(true) { instances(device)? } else { Vec::new() },
        processes: processes(device)?,
        attributes: present([
            ("memory", memory(device)?),
            (
                "compute-capability",
                capability.map(|c| Value::Text(format!("{}.{}", c.major, c.minor))),
            ),
            ("mig-enabled", mig.map(Value::Flag)),
        ]),
    })
}

fn memory(device: &Device) -> Result<Option<Value>, Fault> {
    Ok(optional(device.memory_info())?.and_then(|memory| integer(memory.total)))
}

fn nvlinks(device: &Device) -> Result<Vec<NvLink>, Fault> {
    let mut links = Vec::new();
    for number in 0..MOST_NVLINKS {
        let link = device.link_wrapper_for(number);
        if optional(link.is_active())? != Some(true) {
            continue;
        }
        links.push(NvLink {
            remote: optional(link.remote_pci_info())?.and_then(|pci| sysfs_address(&pci.bus_id)),
            to_switch: match optional(raw::remote_type(device, number))? {
                None | Some(raw::UNKNOWN) => is_on_a_switch(device)?,
                Some(kind) => kind == raw::SWITCH,
            },
            version: optional(link.version())?.filter(|&version| version != 0),
        });
    }
    Ok(links)
}

/// Older drivers do not say where each link ends, but count those that end at a switch.
fn is_on_a_switch(device: &Device) -> Result<bool, Fault> {
    let field = FieldId(NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT);
    let samples = optional(device.field_values_for(&[field]))?.unwrap_or_default();
    let count = samples.into_iter().flatten().find_map(|sample| sample.value.ok());
    Ok(matches!(count, Some(SampleValue::U32(1..) | SampleValue::U64(1..))))
}

fn instances(device: &Device) -> Result<Vec<Instance>, Fault> {
    let mut instances = Vec::new();
    // The count is of slots. Any of them may be empty, or be emptied while we look.
    for slot in 0..optional(device.mig_device_count())?.unwrap_or(0) {
        let found = device
            .mig_device_by_index(slot)
            .and_then(|instance| Ok((instance.uuid()?, raw::instance_ids(&instance)?, instance)));
        if let Some((uuid, (gpu_instance, compute_instance), instance)) = optional(found)? {
            let name = optional(instance.name())?.map(Value::Text);
            let attributes = present([("name", name), ("memory", memory(&instance)?)]);
            instances.push(Instance { uuid, gpu_instance, compute_instance, attributes });
        }
    }
    Ok(instances)
}

/// A partial list would let a holder go unseen, so it is all or nothing.
fn processes(device: &Device) -> Result<Option<Vec<GpuProcess>>, Fault> {
    let compute =
        list(|| device.running_compute_processes_v2(), || device.running_compute_processes());
    let graphics = match list(
        || device.running_graphics_processes_v2(),
        || device.running_graphics_processes(),
    ) {
        Err(NvmlError::NotSupported) => Ok(Vec::new()),
        graphics => graphics,
    };
    let (Some(compute), Some(graphics)) = (optional(compute)?, optional(graphics)?) else {
        return Ok(None);
    };
    // A process with both kinds of context is in both lists.
    let mut found = BTreeMap::new();
    for process in compute.into_iter().chain(graphics) {
        let ProcessInfo { pid, gpu_instance_id, compute_instance_id, used_gpu_memory } = process;
        let memory = match used_gpu_memory {
            UsedGpuMemory::Used(bytes) => integer(bytes),
            UsedGpuMemory::Unavailable => None,
        };
        let attributes = present([
            ("memory", memory),
            ("gpu-instance", gpu_instance_id.and_then(integer)),
            ("compute-instance", compute_instance_id.and_then(integer)),
        ]);
        let key = (pid, gpu_instance_id, compute_instance_id);
        found.entry(key).or_insert(GpuProcess { pid, attributes });
    }
    Ok(Some(found.into_values().collect()))
}

type Listing = Result<Vec<ProcessInfo>, NvmlError>;

/// Version 2 of the call comes first: early 535 drivers write larger records through version 3,
/// which garbles the list and can overrun the wrapper's buffer.
fn list(v2: impl Fn() -> Listing, v3: impl Fn() -> Listing) -> Listing {
    let ask = || v2().or_else(|error| if unsupported(&error) { v3() } else { Err(error) });
    // The wrapper counts, then fetches; more processes may have started in between.
    (0..3)
        .map(|_| ask())
        .find(|listing| !matches!(listing, Err(NvmlError::InsufficientSize(_))))
        .unwrap_or(Err(NvmlError::InsufficientSize(None)))
}

fn integer(number: impl TryInto<i64>) -> Option<Value> {
    number.try_into().ok().map(Value::Integer)
}

fn present<const N: usize>(facts: [(&str, Option<Value>); N]) -> Attributes {
    facts.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

/// NVML writes `00000000:3B:00.0` for sysfs's `0000:3b:00.0`, and all ones for a switch that a
/// virtual machine cannot see.
fn sysfs_address(text: &str) -> Option<String> {
    let parts = text.split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok());
    match parts.collect::<Option<Vec<_>>>()?[..] {
        [domain, bus @ ..=0xff, device @ ..=0x1f, function @ ..=7] => {
            Some(format!("{domain:04x}:{bus:02x}:{device:02x}.{function}"))
        }
        _ => None,
    }
}
