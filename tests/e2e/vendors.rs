//! The `amd`, `nec-ve`, `rdma` and `pcie` plugins, in the real sandbox.

mod absent;
mod drm_use;
mod guarding;
mod health;
mod intel;
mod neuron;
mod placing;
mod tenstorrent;
mod vfio;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use hostler_api::{Device, Health};
pub use hostler_test_support::captures;
use serde_json::{Value, json};

use crate::rig::*;

const KFD: &str = "class/kfd/kfd/topology/nodes";

/// Runs a test on a daemon that simulates a real machine's tree.
fn on_capture(name: &str, test: impl Fn(&Rig) + Sync) {
    let Some(tree) = captures::tree(name) else { return };
    on(ANY, |rig| test(start_on_tree(rig, tree.path())));
}

fn start_on_tree<'a>(rig: &'a mut Rig, tree: &Path) -> &'a mut Rig {
    // On a busy machine, an unoptimised daemon can need over 15 s to find 63 partitions.
    rig.configure("plugins.amd.limits.wall-ms = 60000").simulate(tree.to_str().unwrap()).start()
}

/// The devices that a request would get, if only `among` were free.
fn placed(rig: &Rig, resources: Value, among: &[Device]) -> Vec<Device> {
    let ids = Vec::from_iter(among.iter().map(|device| &device.id));
    let (code, answer) = rig.http(
        "POST",
        "/v1/placements",
        &json!({ "resources": resources, "among": ids }).to_string(),
    );
    assert_eq!(code, 200, "{answer}");
    let chosen =
        |device: &&Device| answer["devices"].as_array().unwrap().contains(&json!(device.id));
    among.iter().filter(chosen).cloned().collect()
}

fn indexes(devices: &[Device]) -> Vec<u32> {
    devices.iter().map(|device| device.index).collect()
}

/// Writes a file below the `sys/` of the folder `root`, in one step.
fn write(rig: &Rig, path: &str, text: &str) {
    let path = rig.path("root/sys").join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(rig.path("draft"), text).unwrap();
    fs::rename(rig.path("draft"), path).unwrap();
}

/// Adds a PCI function below a root port of the host bridge on `bridge`, and gives its folder.
fn add_function(rig: &Rig, bridge: u8, bus: u8) -> String {
    let address = format!("0000:{bus:02x}:00.0");
    let folder = format!("devices/pci0000:{bridge:02x}/0000:{bridge:02x}:01.0/{address}");
    write(rig, &format!("{folder}/current_link_width"), "16\n");
    let links = rig.path("root/sys/bus/pci/devices");
    fs::create_dir_all(&links).unwrap();
    symlink(format!("../../../{folder}"), links.join(address)).unwrap();
    folder
}

/// KFD lists the card on this bus, whose unique id is that number too, as this node.
fn list_gpu(rig: &Rig, node: u32, bus: u32) {
    let (location, minor) = (bus << 8, 127 + node);
    let properties = format!(
        "simd_count 416\nlocation_id {location}\ndrm_render_minor {minor}\nunique_id {bus}\n"
    );
    write(rig, &format!("{KFD}/{node}/properties"), &properties);
}

/// Two host bridges, each with a GPU and a NIC. The NICs are numbered against the GPUs.
pub fn two_gpus_and_two_nics(rig: &mut Rig) -> &mut Rig {
    write(rig, &format!("{KFD}/0/properties"), "simd_count 0\n");
    for (node, bridge, nic) in [(1, 0x10, 1), (2, 0x80, 0)] {
        let gpu = add_function(rig, bridge, bridge + 1);
        write(rig, &format!("{gpu}/ras/umc_err_count"), "ue: 0\nce: 0\n");
        list_gpu(rig, node, u32::from(bridge) + 1);
        let function = add_function(rig, bridge, bridge + 2);
        let entry = format!("class/infiniband/mlx5_{nic}");
        write(rig, &format!("{entry}/ports/1/state"), "4: ACTIVE\n");
        write(
            rig,
            &format!("{function}/infiniband_verbs/uverbs{nic}/ibdev"),
            &format!("mlx5_{nic}\n"),
        );
        symlink(format!("../../../{function}"), rig.path(&format!("root/sys/{entry}/device")))
            .unwrap();
    }
    let root = rig.path("root");
    rig.simulate(root.to_str().unwrap())
}

/// The stand-ins for the nodes of these names.
fn nodes<const N: usize>(rig: &Rig, names: [&str; N]) -> [PathBuf; N] {
    let all = Vec::from_iter(rig.status().devices.into_iter().flat_map(|device| device.nodes));
    names.map(|name| {
        all.iter().find(|node| node.path.to_str().unwrap().ends_with(name)).unwrap().path.clone()
    })
}

#[test]
fn every_device_in_the_real_trees_is_found_and_can_be_leased() {
    for (name, resource, count) in [
        ("amd-kfd/vega10-2gpu", "amd.com/gpu", 2),
        ("amd-kfd/mi210-xgmi-pcie", "amd.com/gpu", 8),
        ("amd-kfd/mi300-cpx", "amd.com/gpu", 63),
        ("sysfs/nec-ve-8", "nec.com/ve", 8),
        ("sysfs/infiniband-h100-host", "rdma/hca", 9),
    ] {
        on_capture(name, |rig| {
            let status = rig.until("all are healthy", |s| {
                s.devices.iter().all(|d| d.health == Health::Healthy)
            });
            assert_eq!(status.devices.len(), count, "{name}");
            let job = rig.run(&format!("--resource {resource}={count} --no-wait"));
            assert_eq!(
                BTreeSet::from_iter(job.ask("echo $HOSTLER_DEVICES").split(',')).len(),
                count
            );
        });
    }
}

#[test]
fn a_job_stays_in_one_xgmi_hive() {
    on_capture("amd-kfd/mi210-xgmi-pcie", |rig| {
        let devices = rig.status().devices;
        assert_eq!(indexes(&placed(rig, json!({ "gpu": 4 }), &devices[1..])), [4, 5, 6, 7]);
        assert_eq!(indexes(&placed(rig, json!({ "gpu": 2 }), &devices[3..6])), [4, 5]);
    });
}

#[test]
fn a_job_stays_on_the_partitions_of_one_card() {
    on_capture("amd-kfd/mi300-cpx", |rig| {
        let devices = rig.status().devices;
        for (count, cards) in [(4, 1), (8, 1), (16, 2)] {
            let chosen = placed(rig, json!({ "gpu": count }), &devices[5..]);
            let parents =
                BTreeSet::from_iter(chosen.iter().map(|device| device.parent.clone().unwrap()));
            assert_eq!((chosen.len(), parents.len()), (count, cards));
        }
    });
}

#[test]
fn a_vector_engine_job_stays_under_one_switch_and_is_told_its_card() {
    on_capture("sysfs/nec-ve-8", |rig| {
        assert_eq!(
            indexes(&placed(rig, json!({ "vector-engine": 4 }), &rig.status().devices[1..])),
            [4, 5, 6, 7]
        );
        assert_eq!(rig.run("--device 5").ask("echo $VE_NODE_NUMBER"), "5");
    });
}

#[test]
fn a_job_gets_the_nic_beside_its_gpu() {
    on(ANY, |rig| {
        two_gpus_and_two_nics(rig).start();
        let job = rig.run("--gpus 1 --resource nic=1");
        let told = job.ask("echo $ROCR_VISIBLE_DEVICES $NCCL_IB_HCA $UCX_NET_DEVICES");
        let pairs =
            ["GPU-0000000000000011 =mlx5_1:1 mlx5_1:1", "GPU-0000000000000081 =mlx5_0:1 mlx5_0:1"];
        assert!(pairs.contains(&told.as_str()), "{told}");
    });
}

#[test]
fn a_job_opens_its_own_amd_gpu_and_every_nic() {
    on(ENFORCING, |rig| {
        two_gpus_and_two_nics(rig).start();
        let nodes = nodes(rig, ["renderD128", "renderD129", "kfd", "uverbs0", "uverbs1"]);
        let job = rig.run("--device 0000:81:00.0");
        assert_eq!(job.opens(&nodes), [1, 2, 3, 4]);
        assert_eq!(job.ask("echo ${ROCR_VISIBLE_DEVICES-unset}"), "unset");
        assert_eq!(rig.run("--gpus 0").opens(&nodes), [3, 4]);
    });
}

#[test]
fn exclusive_nics_are_denied_to_other_jobs() {
    on(ENFORCING, |rig| {
        two_gpus_and_two_nics(rig).configure("plugins.rdma.settings.exclusive = true").start();
        let nodes = nodes(rig, ["uverbs0", "uverbs1", "rdma_cm"]);
        assert_eq!(rig.run("--device rdma-0000:12:00.0").opens(&nodes), [1, 2]);
        assert_eq!(rig.run("--gpus 1").opens(&nodes), [2]);
    });
}

#[test]
fn id_drain_and_history_follow_a_card_whose_render_node_moves() {
    on(NEW_V2, |rig| {
        let node = |device: &Device| device.nodes[0].path.file_name().unwrap().to_owned();
        let before = two_gpus_and_two_nics(rig).start().status().devices.remove(0);
        rig.hostler("drain 0 --note fan").succeeded();
        rig.stop(rustix::process::Signal::TERM);
        list_gpu(rig, 1, 0x81);
        list_gpu(rig, 2, 0x11);

        let devices = rig.reboot().start().status().devices;
        let drained = Vec::from_iter(devices.iter().filter(|device| device.drain.is_some()));
        let [after] = drained[..] else { panic!("{drained:?}") };
        assert_eq!((&after.id, &after.pci), (&before.id, &before.pci));
        assert_eq!([node(&before), node(after)], ["renderD128", "renderD129"]);
        assert!(rig.hostler(&format!("events --device {}", after.id)).stdout.contains("(fan)"));
    });
}
