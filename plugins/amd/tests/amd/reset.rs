//! Which cards are reset together, and how a failed reset shows.

use hostler_plugin_amd::Amd;
use hostler_sdk::fake::Machine;
use hostler_sdk::files::{self, Cause};
use hostler_sdk::recovery::Recovery;

use crate::machine::{CARD, NODES, add_node, devices, furnished};

fn join(machine: &Machine, nodes: &[u32], hive: u64) {
    for node in nodes {
        let path = format!("{NODES}/{node}/properties");
        machine.file(&path, format!("{}\nhive_id {hive}\n", files::text(&path).unwrap()));
    }
}

/// The indexes of the companions of the device at this position.
fn companions(at: usize) -> Vec<u32> {
    let mut others = devices();
    let device = others.remove(at);
    let ids = Amd::plan(&device, &others).unwrap().unwrap().companions;
    others.iter().filter(|other| ids.contains(&other.id)).map(|other| other.index).collect()
}

#[test]
fn a_card_is_reset_with_its_partitions_and_its_hive_and_no_other() {
    let machine = furnished();
    add_node(&machine, 4, (5, 0), 0xc3, 131);
    assert_eq!([0, 1, 3].map(companions), [vec![], vec![2], vec![]]);
    join(&machine, &[1, 2, 3], 7);
    join(&machine, &[4], 8);
    assert_eq!([0, 1, 3].map(companions), [vec![1, 2], vec![0, 2], vec![]]);
}

#[test]
fn a_card_that_kfd_does_not_describe_may_be_in_any_hive() {
    let machine = furnished();
    join(&machine, &[2, 3], 7);
    machine.file(&format!("{CARD}/uevent"), "DRIVER=amdgpu\n");
    machine.unreadable(&format!("{NODES}/1/properties"), Cause::Failed("not permitted".into()));
    assert_eq!([0, 1].map(companions), [vec![1, 2], vec![0, 2]]);
}

#[test]
fn a_reset_counts_only_if_amd_smi_says_so_and_the_card_answers() {
    let machine = furnished();
    let reset = |answer: &str| {
        machine.program("reset", &["0000:03:00.0"], format!("GPU: 0\n    GPU_RESET: {answer}\n"));
        Amd::reset(&devices(), &[])
    };
    assert_eq!(reset("Successfully reset GPU"), Ok(()));
    assert_eq!(machine.ran(), ["reset 0000:03:00.0"]);
    let failure = "amd-smi did not reset it: GPU: 0 GPU_RESET: Failed to reset GPU";
    assert_eq!(reset("Failed to reset GPU"), Err(failure.into()));

    for file in ["gpu_busy_percent", "hwmon/hwmon4/temp2_input", "hwmon/hwmon4/power1_input"] {
        machine.unreadable(&format!("{CARD}/{file}"), Cause::Failed("timed out".into()));
    }
    let failure = "0000:03:00.0 gives none of its readings after the reset";
    assert_eq!(reset("Successfully reset GPU"), Err(failure.into()));
}
