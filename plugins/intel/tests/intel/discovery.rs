use hostler_sdk::{Attributes, Scope};
use hostler_test_support::captures;

use super::*;

fn nodes(address: &str) -> Vec<(String, Scope)> {
    device(address).nodes.into_iter().map(|node| (node.path, node.scope)).collect()
}

fn scopes(address: &str) -> Vec<Scope> {
    nodes(address).into_iter().map(|(_, scope)| scope).collect()
}

#[test]
fn cards_come_first_and_each_has_its_own_two_nodes() {
    node();
    let line = |it: &Device| format!("{} {} {} {}", it.index, it.id, it.resource, it.model);
    let expected = [
        "0 intel-0000:03:00.0 intel.com/gpu Intel Arc B580",
        "1 intel-0000:0b:00.0 intel.com/gpu Intel Arc A770",
        "2 intel-0000:21:00.0 intel.com/gpu Intel Arc Pro B60",
        "3 intel-0000:21:00.1 intel.com/gpu Intel Arc Pro B60",
        "4 intel-0000:21:00.2 intel.com/gpu Intel Arc Pro B60",
        "5 intel-0000:00:02.0 intel.com/igpu Intel GPU a780",
    ];
    assert_eq!(Vec::from_iter(devices().iter().map(line)), expected);
    let own = ["/dev/dri/renderD129", "/dev/dri/card1"].map(|it| (it.into(), Scope::Exclusive));
    assert_eq!(nodes(XE), own);
}

#[test]
fn every_other_node_of_a_card_is_denied_and_none_of_an_integrated_gpu() {
    let machine = node();
    for (class, name) in [("mtd", "mtd0"), ("graphics", "fb1"), ("i2c-dev", "i2c-7")] {
        machine.entry(class, name, XE, Some(&format!("/dev/{name}")));
    }
    machine.entry("graphics", "fb0", INTEGRATED, Some("/dev/fb0"));
    let denied = |address| device(address).attributes.text("denied-nodes").map(String::from);
    assert_eq!(denied(XE).unwrap(), "/dev/mei1,/dev/mtd0,/dev/fb1,/dev/i2c-7");
    assert_eq!([denied(INTEGRATED), denied(I915)], [None, None]);

    for bus in 10..40 {
        machine.entry("i2c-dev", &format!("i2c-{bus}"), XE, Some(&format!("/dev/i2c-{bus}")));
    }
    assert_eq!(denied(XE).unwrap().split(',').count(), 32);
    assert!(Intel::discover().unwrap().notes[0].contains("gpu 0 has too many nodes"));
}

#[test]
fn desktop_keeps_an_integrated_gpu_and_the_card_node_of_its_monitor() {
    let machine = node();
    assert_eq!(scopes(INTEGRATED), [Scope::Control; 2]);
    machine.file(&file(I915, "drm/card2/card2-DP-1/status"), "connected\n");
    assert_eq!(scopes(I915), [Scope::Exclusive, Scope::Control]);
    assert_eq!(device(I915).attributes.flag("drives-display"), Some(true));

    machine.setting("integrated-as-gpu", true);
    assert_eq!(device(INTEGRATED).resource, "intel.com/gpu");
    assert_eq!(scopes(INTEGRATED), [Scope::Exclusive; 2]);
}

#[test]
fn unknown_product_is_a_card_only_if_its_driver_treats_it_as_one() {
    let machine = node();
    for address in [XE, DIVIDED, VIRTUAL[0]] {
        machine.file(&file(address, "device"), "0x1234\n");
    }
    let classes = || [XE, DIVIDED, VIRTUAL[0]].map(|address| device(address).class);
    assert_eq!(classes(), ["gpu", "igpu", "igpu"]);
    machine.file(&file(DIVIDED, "hwmon/hwmon5/name"), "xe\n");
    assert_eq!(classes(), ["gpu"; 3]);
}

#[test]
fn divided_card_is_withheld_even_if_virtual_machines_have_all_its_functions() {
    let machine = node();
    assert_eq!(device(VIRTUAL[1]).parent, Some(device(DIVIDED).id));
    assert_eq!(device(VIRTUAL[1]).withheld, None);
    VIRTUAL.iter().for_each(|address| bind(&machine, address, "xe-vfio-pci"));
    assert_eq!(devices().len(), 4);
    assert!(device(DIVIDED).withheld.unwrap().contains("virtual functions"));
    machine.file(&file(DIVIDED, "sriov_numvfs"), "0\n");
    assert_eq!(device(DIVIDED).withheld, None);
}

#[test]
fn virtual_function_of_a_card_that_is_passed_through_is_withheld() {
    bind(&node(), DIVIDED, "vfio-pci");
    assert!(device(VIRTUAL[0]).withheld.unwrap().contains("VFIO"));
}

#[test]
fn card_that_did_not_start_is_listed_or_noted() {
    let machine = node();
    machine.remove(&file(XE, "drm")).file(&file(XE, "survivability_mode"), "Boot\n");
    assert!(device(XE).withheld.unwrap().contains("firmware must be flashed"));
    machine.remove(&file(I915, "driver")).remove(&file(VIRTUAL[0], "driver"));
    assert_eq!(Intel::discover().unwrap().notes, ["the Intel card at 0000:0b:00.0 has no driver"]);
}

#[test]
fn memory_is_given_only_where_a_file_has_it() {
    let machine = node();
    let memory = |address| device(address).attributes.integer("memory");
    assert_eq!([XE, I915, INTEGRATED].map(memory), [Some(12_809_404_416), None, None]);
    assert_eq!(VIRTUAL.map(memory), [Some(4 << 30), Some(8 << 30)]);
    let tiles = format!("drm/{XE}/vram0 100\ndrm/{XE}/vram1 20\n");
    machine.file("/sys/fs/cgroup/dmem.capacity", tiles);
    machine.file(&file(I915, "drm/card2/lmem_total_bytes"), "4096\n");
    assert_eq!([XE, I915].map(memory), [Some(120), Some(4096)]);
}

#[test]
fn real_laptops_gpu_is_integrated() {
    let Some(tree) = captures::tree("more-vendors/intel-i915-card1") else { return };
    let machine = Machine::from_folder(tree.path());
    // The capture has the function's folder, but not its place on the bus or its DRM entries.
    machine.link(&format!("/sys/bus/pci/devices/{INTEGRATED}"), "/sys/class/drm/card1/device");
    machine.file(&file(INTEGRATED, "drm/card1/dev"), "226:1\n");
    let [gpu] = &devices()[..] else { panic!("{:?}", devices()) };
    assert_eq!((&*gpu.class, &*gpu.model), ("igpu", "Intel GPU 5917"));
    assert_eq!(gpu.attributes.text("driver"), Some("i915"));
    assert_eq!(nodes(INTEGRATED), [("/dev/dri/card1".into(), Scope::Control)]);
}
