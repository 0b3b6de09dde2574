//! Ids, links and the runtime's variables.

use hostler_plugin_neuron::Neuron;
use hostler_sdk::discovery::{Discovery, Job};
use hostler_sdk::fake::{self, Machine};
use hostler_sdk::{Attribute, Attributes, DeviceNode, Result, Scope};
use hostler_test_support::fuzz;

use crate::machine::*;

/// The variables, each like `NAME=VALUE` or `-NAME`, of a job on the devices with these indexes.
fn variables(indexes: &[u32], isolated: bool, lnc: Option<&str>) -> Result<String> {
    let mut own = devices();
    own.retain(|device| indexes.contains(&device.index));
    let options = Vec::from_iter(lnc.map(|size| Attribute::new("lnc", size)));
    let needs = Neuron::environment(&Job { isolated, options, ..fake::job(&own) })?;
    let shown = needs.variables.into_iter().map(|variable| match variable.value {
        Some(value) => format!("{}={value}", variable.name),
        None => format!("-{}", variable.name),
    });
    Ok(Vec::from_iter(shown).join(" "))
}

#[test]
fn both_layouts_give_the_same_devices_and_the_links_of_the_torus() {
    let [old, new] = [OLD, NEW].map(|layout| {
        layout.machine();
        Neuron::discover().unwrap().topology
    });
    assert_eq!(old, new);
    let device = &new.devices[10];
    assert_eq!((&*device.id, &*device.model), ("NEURON-0000000000000a0a", "AWS Trainium2"));
    assert_eq!(device.nodes, [DeviceNode::new("/dev/neuron10", Scope::Exclusive)]);
    assert_eq!(device.attributes.integer("memory"), Some(96 << 30));
    assert_eq!(new.links.len(), 32);
    assert_eq!(new.links[..4], [1, 3, 4, 12].map(|peer| fake::link(0, peer, "neuronlink", 1)));
}

#[test]
fn device_of_an_unknown_kind_is_described_by_the_platforms_files() {
    let machine = NEW.machine();
    machine.file(&file(0, "info/architecture/device_name"), "Trainium3\n");
    machine.file("/sys/class/neuron_device/neuron_soc/hbm_capacity", "144\n");
    machine.file("/sys/class/neuron_device/platform/supported_lnc_degrees", "1 2\n");
    let nic = machine.pci("0000:c9:00.0", 0x1d0f, 0x0200);
    machine.file(&nic.file("numa_node"), "1\n");
    machine.link(&file(0, "neuron_core0/info/efa_device"), &nic.entry().path);
    let found = devices();
    assert_eq!((found.len(), found[0].attributes.integer("memory")), (16, Some(144 << 30)));
    assert_eq!((found[0].numa_node, &found[0].pci), (Some(1), &None));
    assert!(variables(&[0], false, None).unwrap().starts_with("NEURON_RT_VISIBLE_CORES=0-3 "));
}

#[test]
fn device_keeps_its_id_while_its_firmware_does_not_answer() {
    let (machine, before) = (OLD.machine(), devices());
    machine.file(&file(3, "info/serial_number"), "\n");
    assert_eq!(devices(), before);
}

#[test]
fn isolated_job_takes_all_the_cores_that_it_can_see() {
    OLD.machine();
    assert_eq!(variables(&[4, 5], true, None).unwrap(), "-NEURON_RT_VISIBLE_CORES");
    let small = variables(&[4, 5], true, Some("1")).unwrap();
    assert_eq!(small, "-NEURON_RT_VISIBLE_CORES NEURON_LOGICAL_NC_CONFIG=1");
}

#[test]
fn advisory_job_is_told_its_logical_cores_together_with_their_size() {
    OLD.machine();
    for (lnc, cores, size) in [(None, "16-23", 2), (Some("1"), "32-47", 1)] {
        let expected = format!("NEURON_RT_VISIBLE_CORES={cores} NEURON_LOGICAL_NC_CONFIG={size}");
        assert_eq!(variables(&[4, 5], false, lnc), Ok(expected));
    }
    Machine::from_folder("tests/node");
    let inferentia = variables(&[5], false, None).unwrap();
    assert_eq!(inferentia, "NEURON_RT_VISIBLE_CORES=10-11 NEURON_LOGICAL_NC_CONFIG=1");
    assert!(variables(&[5], true, Some("2")).unwrap_err().contains("must be 1 on AWS Inferentia2"));
}

#[test]
fn size_that_the_device_lacks_is_refused() {
    OLD.machine();
    for size in ["0", "4", "two", ""] {
        assert!(
            variables(&[0], true, Some(size)).unwrap_err().contains("must be 1 or 2"),
            "{size}"
        );
    }
}

#[test]
fn job_whose_devices_have_a_gap_is_warned() {
    OLD.machine();
    let told = variables(&[0, 1, 4], false, None).unwrap();
    assert!(
        told.contains("CORES=0-7,16-19 ") && told.contains("HOSTLER_WARNING_NEURON="),
        "{told}"
    );
}

#[test]
fn damaged_file_leaves_every_node_guarded() {
    Machine::from_folder("tests/node").damage_each_file(|path| {
        let nodes = devices().into_iter().flat_map(|device| device.nodes).map(|node| node.path);
        assert!(nodes.eq((0..6).map(|index| format!("/dev/neuron{index}"))), "{path}");
    });
}

#[test]
fn fuzzing_any_file_gives_distinct_devices_and_reports_that_the_host_takes() {
    let machine = Machine::from_folder("tests/node");
    fuzz::each_file::<Neuron>(&machine, || Ok(Neuron::discover()?.topology.devices));
}
