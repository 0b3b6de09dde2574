//! The built-in nodes, captured trees, and what ends up on disk.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use hostler_linux::nvml::Unavailable;
use tempfile::TempDir;

use super::{Built, named};
use crate::Node;
use crate::built_in::{BUILT_IN, INSTINCT};

fn with_nvml() -> impl Iterator<Item = &'static str> {
    BUILT_IN.iter().copied().filter(|&name| name != INSTINCT)
}

fn minors(built: &Built) -> Vec<u32> {
    built.snapshot.gpus.iter().map(|gpu| gpu.minor).collect()
}

#[test]
fn built_in_nodes_have_their_real_wiring() {
    let [dgx1, hgx, dgx2, mixed] =
        ["dgx1-v100", "hgx-h100", "dgx2-v100", "mixed"].map(|name| Built::new(&named(name)));
    assert_eq!(dgx1.row(5), "SYS NV2 SYS SYS NV1 X NV2 NV1");
    assert_eq!(dgx1.sysfs(5, "local_cpulist"), "20-39,60-79");
    assert_eq!(minors(&dgx1), [0, 1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(hgx.row(0), format!("X{}", " NV18".repeat(7)));
    assert_eq!(minors(&hgx), [2, 3, 0, 1, 6, 7, 4, 5]);
    assert_eq!(dgx2.row(0), format!("X{}", " NV6".repeat(15)));
    assert_eq!([mixed.row(0), mixed.row(2)], ["X NV4 SYS SYS", "SYS SYS X NODE"]);
    assert_eq!(mixed.numa_nodes(), "0 0 1 1");

    let links = dgx2.snapshot.gpus.iter().flat_map(|gpu| &gpu.nvlinks);
    let switches: BTreeSet<_> = links.map(|link| link.remote.as_ref().unwrap()).collect();
    let class = |address| fs::read_to_string(dgx2.folder_of(address).join("class")).unwrap();
    assert_eq!(switches.iter().map(|s| class(s)).collect::<Vec<_>>(), ["0x068000\n"; 12]);
    for switch in switches {
        let driver = dgx2.folder_of(switch).join("driver").canonicalize().unwrap();
        assert!(driver.ends_with("sys/bus/pci/drivers/nvidia-nvswitch"), "{driver:?}");
        assert_eq!(driver.join(switch).canonicalize().unwrap(), dgx2.folder_of(switch));
        let listed = dgx2.simulation.root().join("proc/driver/nvidia-nvswitch/devices");
        let information = fs::read_to_string(listed.join(switch).join("information")).unwrap();
        assert!(information.contains("\nUUID: SWX-"), "{information}");
    }
}

#[test]
fn sysfs_and_proc_say_what_nvml_says() {
    for name in with_nvml() {
        let built = Built::new(&named(name));
        built.assert_bridges_agree_with_nvml();
        assert!(built.snapshot.gpus.is_sorted_by(|a, b| a.pci < b.pci), "NVML counts in bus order");
        let root = built.simulation.root();
        for gpu in &built.snapshot.gpus {
            let link = fs::read_link(root.join("sys/bus/pci/devices").join(&gpu.pci)).unwrap();
            assert!(link.starts_with("../../../devices"), "{link:?}");
            assert_eq!(built.sysfs(gpu.index as usize, "vendor"), "0x10de");
            let folder = root.join("proc/driver/nvidia/gpus").join(&gpu.pci);
            let information = fs::read_to_string(folder.join("information")).unwrap();
            assert!(information.contains(&format!("GPU UUID: \t {}\n", gpu.uuid)));
            assert!(information.contains(&format!("Device Minor: \t {}\n", gpu.minor)));
        }
    }
}

#[test]
fn uuids_are_the_same_in_every_release_and_differ_between_nodes() {
    let nodes: Vec<_> = with_nvml().map(|name| Built::new(&named(name))).collect();
    assert_eq!(nodes[0].gpu(0).uuid, "GPU-06cb9fd4-7aa5-8548-d127-1f92ca4c1f89");
    let gpus = nodes.iter().flat_map(|built| &built.snapshot.gpus);
    assert_eq!(gpus.map(|gpu| &gpu.uuid).collect::<BTreeSet<_>>().len(), 8 + 8 + 16 + 4);
}

#[test]
fn building_again_replaces_whatever_was_there() {
    let old = Built::new(&named("dgx2-v100"));
    let root = old.simulation.root();
    let mixed = named("mixed");
    mixed.build(root).unwrap();
    assert_eq!(fs::read_dir(root.join("proc/driver/nvidia/gpus")).unwrap().count(), 4);
    assert_eq!(fs::read_dir(root.join("sys/bus/pci/devices")).unwrap().count(), 14);

    let version = root.join("sys/module/nvidia/version");
    fs::write(&version, "changed").unwrap();
    mixed.build(root).unwrap();
    assert_eq!(fs::read_to_string(version).unwrap().trim(), old.snapshot.driver_version);
}

#[test]
fn captured_tree_is_copied_with_its_links_and_has_no_nvml() {
    let (capture, state) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    for folder in ["sys/devices/ve0", "sys/class", "proc"] {
        fs::create_dir_all(capture.path().join(folder)).unwrap();
    }
    fs::write(capture.path().join("sys/devices/ve0/dev"), "238:0\n").unwrap();
    fs::write(capture.path().join("proc/devices"), "238 ve\n").unwrap();
    symlink("../devices/ve0", capture.path().join("sys/class/ve0")).unwrap();

    let simulation = Node::parse(capture.path().as_os_str()).unwrap().build(state.path()).unwrap();
    let root = simulation.root();
    assert_eq!(fs::read_link(root.join("sys/class/ve0")).unwrap(), Path::new("../devices/ve0"));
    assert_eq!(fs::read_to_string(root.join("sys/class/ve0/dev")).unwrap(), "238:0\n");
    assert_eq!(fs::read_to_string(root.join("proc/devices")).unwrap(), "238 ve\n");
    assert!(matches!(simulation.nvml(), Err(Unavailable::Absent(_))));
}

#[test]
fn link_left_by_a_capture_is_not_written_through() {
    let [capture, state, outside] = [(); 3].map(|()| TempDir::new().unwrap());
    fs::write(outside.path().join("precious"), "").unwrap();
    fs::create_dir(capture.path().join("sys")).unwrap();
    symlink(outside.path(), capture.path().join("sys/devices")).unwrap();
    Node::parse(capture.path().as_os_str()).unwrap().build(state.path()).unwrap();

    named("mixed").build(state.path()).unwrap();
    let left: Vec<_> = fs::read_dir(&outside).unwrap().map(|e| e.unwrap().file_name()).collect();
    assert_eq!(left, ["precious"]);
}

#[test]
fn what_is_no_node_is_refused_with_the_choices() {
    let refusal = |spec: &Path| Node::parse(spec.as_os_str()).unwrap_err().to_string();
    assert!(refusal(Path::new("dgx9")).ends_with("dgx1-v100, hgx-h100, dgx2-v100, mi300x, mixed"));
    assert!(refusal(TempDir::new().unwrap().path()).contains("nor a folder that holds sys/"));
    assert!(refusal(Path::new("/")).contains("/sys: it is this machine's own"));
}
