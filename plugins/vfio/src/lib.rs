//! Makes a device of each IOMMU group that the operator has bound to `vfio-pci`, and chosen.

mod group;
mod reset;
mod settings;

use hostler_sdk::discovery::{Discovery, Findings, Job, Needs, Steps, Variable};
use hostler_sdk::{Attributes, Device, Result, Scope, files};

use group::Group;
use settings::Settings;

hostler_sdk::manifest!(
    r#"
name = "vfio"
version = "0.1.0"
description = "Leases the IOMMU groups that are bound to vfio-pci, and resets them between leases"
options = []
hardware = ["/sys/class/vfio/*", "/sys/class/vfio-dev/*"]

[capabilities]
read = ["/sys/kernel/iommu_groups"]
nodes = ["/dev/vfio/*", "/dev/vfio/devices/*", "/dev/iommu"]
variables = ["VFIO_PCI_ADDRESSES", "VFIO_GROUPS"]
write.reset = "{group}/reset"
ioctl.status = { node = "/dev/vfio/*", number = 0x3b67, size = 8 }
"#
);
hostler_sdk::export_discovery!(Vfio);
hostler_sdk::export_recovery!(Vfio);

const ADDRESSES: &str = "VFIO_PCI_ADDRESSES";
const GROUPS: &str = "VFIO_GROUPS";
/// The attribute with the addresses of the functions that a job gets, joined by commas.
const FUNCTIONS: &str = "functions";
/// These reach no device until the opener attaches a group to them.
const CONTROL_NODES: [&str; 2] = ["/dev/vfio/vfio", "/dev/iommu"];
const UNSAFE_INTERRUPTS: [&str; 2] = [
    "/sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts",
    "/sys/module/iommufd/parameters/allow_unsafe_interrupts",
];

pub struct Vfio;

impl Discovery for Vfio {
    fn discover() -> Result<Findings> {
        let settings = Settings::read()?;
        let (chosen, others): (Vec<_>, Vec<_>) =
            Group::all()?.into_iter().partition(|group| settings.leases(group));
        let devices = chosen.iter().map(|group| device(group, &settings)).collect();
        let mut findings = Findings::new(devices, Vec::new());
        // Having a `prepare` step also keeps a device from being shared, which a group cannot be.
        findings.steps = Steps::PREPARE | Steps::CLEAN_UP;
        findings.notes.extend(settings.note(&chosen, &others));
        Ok(findings)
    }

    fn environment(job: &Job) -> Result<Needs> {
        if job.devices.is_empty() {
            return Ok(Needs::variables([ADDRESSES, GROUPS].map(Variable::remove)));
        }
        let addresses = job.devices.iter().filter_map(|it| it.attributes.text(FUNCTIONS));
        Ok(Needs::variables([
            Variable::list(ADDRESSES, addresses),
            Variable::list(GROUPS, job.indexes()),
        ]))
    }

    /// `vfio-pci` resets a function when a job first opens it, so this only looks.
    fn prepare(job: &Job) -> Result<()> {
        job.devices.iter().try_for_each(reset::require_usable)
    }

    fn clean_up(device: &Device) -> Result<()> {
        reset::reset(device)
    }
}

fn device(group: &Group, settings: &Settings) -> Device {
    let function = group.main_function();
    let product = group::product(function).unwrap_or("0000:0000".into());
    let resource = format!("vfio/{}", product.replace(':', "-"));
    // A group's number depends on the order in which the kernel found the devices.
    let mut device =
        Device::new(format!("vfio-{}", function.address), group.number, &resource, "vfio");
    device.model = format!("{} {product}", group::kind(function));
    device.withheld = group.obstacle(settings);
    function.locate(&mut device);
    device.set(FUNCTIONS, Some(group.addresses().join(",")));
    device.claim(group.nodes(), Scope::Exclusive);
    device.claim(CONTROL_NODES.into_iter().filter(|it| files::stat(it).is_ok()), Scope::Control);
    if UNSAFE_INTERRUPTS.iter().any(|file| files::text(file).is_ok_and(|it| it == "Y")) {
        let advice = "allow_unsafe_interrupts is set, so a job may be able to send the machine \
                      any interrupt; turn on interrupt remapping, and remove that module parameter";
        device.set("advice.unsafe-interrupts", Some(advice));
    }
    device
}
