//! The bundled `nvidia` plugin.

use hostler_core::{Scope, Value};
use hostler_linux::nvml::{Failure, Gpu, GpuProcess, NvLink, Peer, Snapshot};

use super::*;

/// Minors run against the indexes.
fn card(index: u32) -> Gpu {
    Gpu {
        index,
        uuid: format!("GPU-{index}"),
        name: "Tesla V100".into(),
        pci: format!("0000:1{index}:00.0"),
        minor: 7 - index,
        nvlinks: Vec::new(),
        peers: Vec::new(),
        instances: Vec::new(),
        processes: None,
        attributes: [("memory".into(), Value::Integer(16 << 30))].into(),
    }
}

fn answering(machine: &Machine, gpus: Vec<Gpu>, failures: Vec<Failure>) -> Hardware {
    let snapshot = Arc::new(Snapshot {
        driver_version: "580.1".into(),
        library_version: None,
        gpus,
        failures,
    });
    Hardware { nvml: Arc::new(move || Ok(Arc::clone(&snapshot))), ..machine.simulated() }
}

fn known_to_the_driver(machine: &Machine, index: u32) {
    let text =
        format!("Model: \t Tesla V100\nGPU UUID: \t GPU-{index}\nDevice Minor: \t {}\n", 7 - index);
    machine.file(&format!("proc/driver/nvidia/gpus/0000:1{index}:00.0/information"), &text);
}

fn own_node(device: &Device) -> &Path {
    &device.nodes.iter().find(|node| node.scope == Scope::Exclusive).unwrap().path
}

#[test]
fn a_gpu_has_the_node_of_its_minor_and_its_place_from_sysfs() {
    let (machine, place) = (Machine::new(), "pci0000:0f/0000:0f:00.0/0000:10:00.0");
    machine.pci(place, "0x030200").pci("pci0000:11/0000:11:00.0", "0x030200");
    machine.file(&format!("sys/devices/{place}/numa_node"), "1\n");
    machine.file(&format!("sys/devices/{place}/local_cpulist"), "8-15\n");
    machine.file("sys/devices/pci0000:11/0000:11:00.0/numa_node", "-1\n");
    let plugin = bundled("nvidia");
    let found = discover(&plugin, answering(&machine, vec![card(0), card(1), card(2)], vec![]));
    let devices = found.unwrap().devices;
    let first = &devices[0];
    assert_eq!((first.id.as_str(), first.resource.as_str()), ("GPU-0", "nvidia.com/gpu"));
    assert_eq!((first.label().as_str(), &first.withheld), ("gpu 0", &None));
    assert_eq!(own_node(first), Path::new("/state/nodes/nvidia7"));
    assert_eq!(first.nodes.iter().filter(|node| node.scope == Scope::Control).count(), 4);
    assert_eq!(first.attributes["cpus"], Value::Text("8-15".into()));
    assert_eq!(first.attributes["pci-path"], Value::Text(place.into()));
    assert_eq!(first.attributes["memory"], Value::Integer(16 << 30));
    assert_eq!(devices.iter().map(|gpu| gpu.numa_node).collect::<Vec<_>>(), [Some(1), None, None]);
    assert_eq!(plugin.status().error, None);
}

#[test]
fn links_are_direct_switched_or_over_pcie() {
    let mut gpus: Vec<Gpu> = (0..4).map(card).collect();
    let direct =
        |to: &Gpu| NvLink { remote: Some(to.pci.clone()), to_switch: false, version: Some(1) };
    let switched = NvLink { remote: None, to_switch: true, version: Some(7) };
    gpus[0].nvlinks = vec![direct(&gpus[1]); 2];
    gpus[1].nvlinks = vec![direct(&gpus[0]); 2];
    gpus[2].nvlinks = vec![switched.clone(); 18];
    gpus[3].nvlinks = vec![switched; 16];
    gpus[0].peers = vec![Peer { index: 1, level: 10 }, Peer { index: 3, level: 50 }];
    let found = discover(&bundled("nvidia"), answering(&Machine::new(), gpus, vec![])).unwrap();
    let links = found.links.iter().map(|l| (l.a, l.b, l.kind.as_str(), l.count, l.bandwidth));
    assert_eq!(
        links.collect::<Vec<_>>(),
        [
            (0, 1, "nvlink", 2, Some(40_000)),
            (0, 1, "pcie-switch", 1, None),
            (0, 3, "system", 1, None),
            (2, 3, "nvswitch", 16, Some(800_000)),
        ]
    );
}

#[test]
fn lost_and_mig_gpus_are_withheld_and_keep_their_nodes() {
    let machine = Machine::new();
    (0..3).for_each(|index| known_to_the_driver(&machine, index));
    let mut mig = card(2);
    mig.attributes.insert("mig-enabled".into(), Value::Flag(true));
    mig.peers.push(Peer { index: 0, level: 50 });
    let lost = vec![Failure { index: 1, reason: "the GPU is lost".into() }];
    let found =
        discover(&bundled("nvidia"), answering(&machine, vec![card(0), mig], lost)).unwrap();
    let [good, lost, mig] = &found.devices[..] else { panic!("not three GPUs") };
    assert_eq!(Vec::from_iter(found.links.iter().map(|link| (link.a, link.b))), [(0, 2)]);
    assert_eq!(good.withheld, None);
    assert!(mig.withheld.as_ref().unwrap().contains("MIG mode"));
    assert_eq!((lost.id.as_str(), lost.index), ("GPU-1", 1));
    assert_eq!(lost.withheld.as_deref(), Some("NVML cannot describe it: the GPU is lost"));
    assert_eq!(own_node(lost), Path::new("/state/nodes/nvidia6"));
}

#[test]
fn without_nvml_a_note_says_why_and_the_drivers_gpus_are_withheld() {
    let (machine, plugin) = (Machine::new(), bundled("nvidia"));
    let found = || discover(&plugin, machine.simulated()).unwrap();
    assert!(found().notes.is_empty(), "a node without an NVIDIA card is not told of the library");

    machine.pci("pci0000:10/0000:10:00.0", "0x030200");
    machine.file("sys/devices/pci0000:10/0000:10:00.0/vendor", "0x10de\n");
    assert!(found().notes[0].starts_with("no NVIDIA GPUs: libnvidia-ml.so.1 was not found"));
    assert!(found().notes[0].contains("the PCI bus has NVIDIA cards at 0000:10:00.0"));
    assert_eq!(found().devices, []);

    known_to_the_driver(&machine, 0);
    let device = found().devices.remove(0);
    assert_eq!(own_node(&device), Path::new("/state/nodes/nvidia7"));
    assert_eq!(device.withheld.unwrap(), "NVML is not available: libnvidia-ml.so.1 was not found");
}

#[test]
fn each_sign_of_a_gpu_wakes_the_plugin() {
    let is_idle = |hardware: Hardware| bundled("nvidia").is_idle_on(&hardware);
    assert!(is_idle(Machine::new().real()));
    for (file, text) in [
        ("proc/driver/nvidia/params", ""),
        ("sys/module/nvidia/version", "580.1\n"),
        ("sys/bus/pci/devices/0000:10:00.0/vendor", "0x10de\n"),
    ] {
        let machine = Machine::new();
        machine.file(file, text);
        assert!(!is_idle(machine.real()), "{file}");
    }
}

/// Under WSL, neither sysfs nor `/proc` shows the GPU.
#[test]
fn nvml_alone_wakes_the_plugin_whenever_it_appears() {
    let (machine, plugin) = (Machine::new(), bundled("nvidia"));
    assert_eq!(discover(&plugin, machine.simulated()).unwrap().devices, []);
    assert!(plugin.is_idle_on(&machine.simulated()));
    let found = discover(&plugin, answering(&machine, vec![card(0)], vec![])).unwrap();
    assert_eq!(found.devices[0].id.as_str(), "GPU-0");
}

#[test]
fn card_on_vfio_is_no_reason_to_check_the_driver() {
    let (machine, plugin) = (Machine::new(), bundled("nvidia"));
    let notes = || discover(&plugin, machine.simulated()).unwrap().notes;
    let add = |address: &str, uevent: &str| {
        machine.pci(&format!("pci0000:10/{address}"), "0x030200");
        machine.file(&format!("sys/devices/pci0000:10/{address}/vendor"), "0x10de\n");
        machine.file(&format!("sys/devices/pci0000:10/{address}/uevent"), uevent);
    };
    add("0000:10:00.0", "DRIVER=vfio-pci\n");
    machine.file("sys/module/nvidia/version", "580.1\n");
    assert_eq!(notes(), [""; 0]);
    add("0000:11:00.0", "");
    assert!(notes()[0].contains("NVIDIA cards at 0000:11:00.0, so check"), "{:?}", notes());
}

#[test]
fn nvml_that_fails_is_an_error() {
    let nvml = Arc::new(|| Err(Unavailable::Failed("NVML does not answer".into())));
    let error = discover(&bundled("nvidia"), Hardware { nvml, ..Machine::new().real() });
    assert_eq!(error.unwrap_err().fault.to_string(), "NVML does not answer");
}

#[test]
fn processes_come_from_the_snapshot() {
    let processes = [42, 7].map(|pid| GpuProcess { pid, attributes: Default::default() });
    let gpus = vec![Gpu { processes: Some(processes.into()), ..card(0) }, card(1)];
    let mut discoverer =
        bundled("nvidia").discoverer(answering(&Machine::new(), gpus, vec![])).unwrap();
    let answers = [0, 1, 2].map(|index| discoverer.processes(&gpu(index)).unwrap());
    assert_eq!(answers, [Some(vec![7, 42]), None, None]);
}

#[test]
fn cuda_gets_numbers_from_zero_when_isolated_and_uuids_otherwise() {
    let mut environment = bundled("nvidia").environment().unwrap();
    let mut variables = |devices: &[&Device], isolated| {
        let variables =
            environment.variables(devices, isolated, &Default::default()).unwrap().into_iter();
        variables.map(|(name, value)| format!("{name}={} ", value.unwrap())).collect::<String>()
    };
    let expected = |cuda, container| {
        format!(
            "CUDA_VISIBLE_DEVICES={cuda} CUDA_DEVICE_ORDER=PCI_BUS_ID \
             NVIDIA_VISIBLE_DEVICES={container} CUDA_MPS_PIPE_DIRECTORY={{lease-folder}} "
        )
    };
    assert_eq!(variables(&[&gpu(2), &gpu(5)], true), expected("0,1", "GPU-2,GPU-5"));
    assert_eq!(variables(&[&gpu(2), &gpu(5)], false), expected("GPU-2,GPU-5", "GPU-2,GPU-5"));
    assert_eq!(variables(&[], true), expected("", "void"));
}
