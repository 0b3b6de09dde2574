//! The plugin on a fake machine, whose files follow `drivers/vfio` and `drivers/pci/pci-sysfs.c`.

#![allow(clippy::unwrap_used)]

use hostler_plugin_vfio::Vfio;
use hostler_sdk::control::Cause;
use hostler_sdk::discovery::{Discovery, Variable};
use hostler_sdk::fake::{self, Machine};
use hostler_sdk::recovery::Recovery;
use hostler_sdk::{Attributes, Device, Scope};
use hostler_test_support::fuzz;

const GPU: &str = "0000:01:00.0";
const AUDIO: &str = "0000:01:00.1";
const NIC: &str = "0000:02:00.0";

fn file(address: &str, name: &str) -> String {
    format!("/sys/bus/pci/devices/{address}/{name}")
}

fn add(machine: &Machine, address: &str, class: u16, group: u32, driver: &str) {
    let folder = format!("/sys/kernel/iommu_groups/{group}");
    machine.pci(address, 0x10de, class);
    machine
        .file(&file(address, "device"), format!("{:#06x}\n", 0x2000 + class))
        .file(&file(address, "reset"), "")
        .file(&file(address, "reset_method"), "flr bus\n")
        .link(&file(address, "iommu_group"), &folder)
        .link(&format!("{folder}/devices/{address}"), &file(address, ""));
    bind(machine, address, driver);
}

fn bind(machine: &Machine, address: &str, driver: &str) {
    let line = if driver.is_empty() { String::new() } else { format!("DRIVER={driver}\n") };
    machine.file(&file(address, "uevent"), line);
}

fn add_group_node(machine: &Machine, name: &str) {
    machine.file(&format!("/sys/class/vfio/{name}/uevent"), format!("DEVNAME=vfio/{name}\n"));
}

/// Group 7 has a GPU, its audio controller and their root port. Group 9 has a NIC.
fn unconfigured() -> Machine {
    let machine = Machine::new();
    add(&machine, "0000:00:01.0", 0x0604, 7, "pcieport");
    add(&machine, GPU, 0x0300, 7, "vfio-pci");
    add(&machine, AUDIO, 0x0403, 7, "vfio-pci");
    add(&machine, NIC, 0x0200, 9, "mlx5_vfio_pci");
    machine.entry("vfio-dev", "vfio0", GPU, Some("/dev/vfio/devices/vfio0"));
    machine.entry("vfio-dev", "vfio1", AUDIO, Some("/dev/vfio/devices/vfio1"));
    // Without `CONFIG_VFIO_DEVICE_CDEV`, the entry has no node.
    machine.entry("vfio-dev", "vfio2", NIC, None);
    add_group_node(&machine, "7");
    add_group_node(&machine, "9");
    machine.node("/dev/vfio/vfio", 10, 196);
    machine
}

fn machine() -> Machine {
    let machine = unconfigured();
    machine.setting("devices", "accelerators");
    machine
}

fn devices() -> Vec<Device> {
    Vfio::discover().unwrap().topology.devices
}

fn gpu() -> Device {
    devices().remove(0)
}

fn resets(machine: &Machine) -> Vec<String> {
    let actions = machine.actions();
    actions.iter().filter_map(|action| Some(action.split_once(" reset ")?.1.into())).collect()
}

#[track_caller]
fn assert_has(text: impl Into<Option<String>>, words: &str) {
    let text = text.into().unwrap_or_default();
    assert!(text.contains(words), "{text:?} lacks {words:?}");
}

#[test]
fn group_is_one_device_with_every_node_that_reaches_it() {
    let machine = machine();
    machine.node("/dev/iommu", 10, 120);
    let gpu = gpu();
    assert_eq!(
        (&*gpu.id, gpu.index, &*gpu.resource, &*gpu.model, gpu.withheld),
        ("vfio-0000:01:00.0", 7, "vfio/10de-2300", "GPU 10de:2300", None)
    );
    assert_eq!(
        Vec::from_iter(gpu.nodes.iter().map(|node| (&*node.path, node.scope))),
        [
            ("/dev/vfio/7", Scope::Exclusive),
            ("/dev/vfio/devices/vfio0", Scope::Exclusive),
            ("/dev/vfio/devices/vfio1", Scope::Exclusive),
            ("/dev/vfio/vfio", Scope::Control),
            ("/dev/iommu", Scope::Control),
        ]
    );
}

#[test]
fn nothing_is_leased_until_the_operator_chooses() {
    let machine = unconfigured();
    let found = || {
        let findings = Vfio::discover().unwrap();
        (Vec::from_iter(findings.topology.devices.iter().map(|it| it.index)), findings.notes)
    };
    assert_eq!(found().0, [0; 0]);
    assert_has(found().1.pop(), "it leaves 0000:01:00.0 alone");
    for (choice, groups) in [
        ("all", &[7, 9][..]),
        ("none", &[]),
        ("accelerators", &[7]),
        ("10DE:2200", &[9]),
        ("02:00.0", &[9]),
        (AUDIO, &[7]),
    ] {
        machine.setting("devices.0", choice);
        assert_eq!(found(), (groups.into(), vec![]), "{choice}");
    }
    machine.setting("devices.1", "0000:00:01.0");
    assert_has(found().1.pop(), "name 0000:00:01.0, which is not bound");
}

#[test]
fn mistake_in_the_settings_is_an_error() {
    for (name, value, words) in [
        ("devices", "gpus", "devices must be an address"),
        ("without-reset.1", "10de", "without-reset.1 must be"),
        ("device", "all", "has \"device\""),
        ("devices.gpu", "all", "has \"devices.gpu\""),
    ] {
        machine().setting(name, value);
        assert_has(Vfio::discover().err(), words);
    }
}

#[test]
fn job_gets_the_addresses_and_groups_of_its_devices() {
    machine().setting("devices", "all");
    let variables = |devices: &[Device]| Vfio::environment(&fake::job(devices)).unwrap().variables;
    let addresses = Variable::list("VFIO_PCI_ADDRESSES", [GPU, AUDIO, NIC]);
    assert_eq!(variables(&devices()), [addresses, Variable::set("VFIO_GROUPS", "7,9")]);
    assert_eq!(variables(&[]), ["VFIO_PCI_ADDRESSES", "VFIO_GROUPS"].map(Variable::remove));
}

#[test]
fn group_is_viable_only_without_a_driver_that_does_dma() {
    let machine = machine();
    bind(&machine, AUDIO, "snd_hda_intel");
    assert_has(gpu().withheld, "not viable, because snd_hda_intel drives 0000:01:00.1");
    for driver in ["", "pci-stub"] {
        bind(&machine, AUDIO, driver);
        assert_eq!((gpu().withheld, gpu().attributes.text("functions")), (None, Some(GPU)));
    }
}

#[test]
fn group_without_an_iommu_is_guarded_and_never_leased() {
    let machine = machine();
    add_group_node(machine.remove("/sys/class/vfio/7"), "noiommu-7");
    assert_has(gpu().withheld, "no-IOMMU mode");
    assert_eq!(gpu().nodes[0].path, "/dev/vfio/noiommu-7");
}

#[test]
fn physical_function_is_neither_leased_nor_reset_under_its_virtual_functions() {
    machine().file(&file(GPU, "sriov_numvfs"), "2\n");
    assert_has(gpu().withheld, "has virtual functions");
    assert_has(Vfio::plan(&gpu(), &[]).err(), "has virtual functions");
}

#[test]
fn function_without_a_reset_withholds_its_group_until_the_operator_accepts_that() {
    let machine = machine();
    machine.file(&file(AUDIO, "reset_method"), "");
    assert_has(gpu().withheld, "0000:01:00.1 has no reset method");
    machine.remove(&file(AUDIO, "reset_method")).remove(&file(AUDIO, "reset"));
    assert_has(gpu().withheld, "0000:01:00.1 has no reset method");
    assert_has(Vfio::clean_up(&gpu()).err(), "no reset method");

    machine.setting("without-reset", "10de:2403");
    assert_eq!(gpu().withheld, None);
    Vfio::clean_up(&gpu()).unwrap();
    assert_eq!(resets(&machine), [GPU]);
}

#[test]
fn reset_that_could_do_nothing_is_refused() {
    machine().remove(&file(GPU, "reset")).setting("without-reset", "all");
    assert_has(Vfio::plan(&gpu(), &[]).err(), "0000:01:00.0 has no reset method");
}

#[test]
fn clean_up_resets_every_function_and_fails_if_one_is_not_reset() {
    let (machine, gpu) = (machine(), gpu());
    Vfio::clean_up(&gpu).unwrap();
    assert_eq!(resets(&machine), [GPU, AUDIO]);
    machine.on_write("reset", |_, _, address| match address {
        AUDIO => Err(Cause::Failed((25, "Inappropriate ioctl for device".into()))),
        _ => Ok(()),
    });
    assert_has(Vfio::clean_up(&gpu).err(), "0000:01:00.1 was not reset");
    bind(&machine, AUDIO, "");
    assert_has(Vfio::clean_up(&gpu).err(), "0000:01:00.1 is no longer bound");
}

#[test]
fn group_that_somebody_has_open_is_neither_handed_out_nor_reset() {
    let machine = machine();
    let assert_in_use = || {
        assert_has(Vfio::prepare(&fake::job(&[gpu()])).err(), "is using IOMMU group 7");
        assert_has(Vfio::clean_up(&gpu()).err(), "is using IOMMU group 7");
        assert_eq!(resets(&machine), [""; 0]);
    };
    machine.on_ioctl("status", |_, _, _| Err(Cause::Failed((16, "busy".into()))));
    assert_in_use();

    // Without `CONFIG_VFIO_GROUP`, only the functions have nodes.
    machine.remove("/sys/class/vfio").on_ioctl("status", |_, _, _| Err(Cause::NotFound));
    machine.file(&file(AUDIO, "enable"), "1\n");
    assert_in_use();
    machine.file(&file(AUDIO, "enable"), "0\n");
    Vfio::clean_up(&gpu()).unwrap();
}

#[test]
fn kernel_has_the_last_word_on_whether_a_group_is_viable() {
    let machine = machine();
    Vfio::prepare(&fake::job(&[gpu()])).unwrap();
    machine.on_ioctl("status", |_, _, status| {
        status[4..].fill(0);
        Ok(())
    });
    assert_has(Vfio::prepare(&fake::job(&[gpu()])).err(), "group 7 is not viable");
}

#[test]
fn unsafe_interrupts_get_advice() {
    let parameter = "/sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts";
    for (value, is_advised) in [("N\n", false), ("Y\n", true)] {
        machine().file(parameter, value);
        assert_eq!(gpu().attributes.text("advice.unsafe-interrupts").is_some(), is_advised);
    }
}

#[test]
fn damaged_file_costs_no_other_group() {
    let machine = machine();
    machine.setting("devices", "all").damage_each_file(|path| {
        let other = if path.contains(NIC) { 7 } else { 9 };
        assert!(devices().iter().any(|device| device.index == other), "{path}");
    });
}

#[test]
fn fuzzing_any_file_never_gives_two_devices_one_node() {
    let (machine, mut paths) = (machine(), Vec::new());
    machine.damage_each_file(|path| paths.push(path.to_owned()));
    paths.dedup();
    let sound = Vec::from_iter(paths.iter().map(|path| hostler_sdk::files::bytes(path).unwrap()));
    fuzz::run(&sound, |mutant| {
        machine.file(&paths[mutant.of], &mutant.bytes);
        let found = Vfio::discover();
        machine.file(&paths[mutant.of], &sound[mutant.of]);
        let Ok(found) = found else { return false };
        let nodes = found.topology.devices.iter().flat_map(|device| &device.nodes);
        let own =
            Vec::from_iter(nodes.filter(|it| it.scope == Scope::Exclusive).map(|it| &it.path));
        assert_eq!(std::collections::BTreeSet::from_iter(&own).len(), own.len(), "{own:?}");
        true
    });
}
