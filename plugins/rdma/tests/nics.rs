//! The plugin on a machine that is written here, and on a real one's tree.

#![allow(clippy::unwrap_used)]

#[path = "../../../tests/captures.rs"]
mod captures;
#[path = "../../../tests/fuzz/plugin.rs"]
mod fuzz;

use hostler_plugin_rdma::Rdma;
use hostler_sdk::discovery::{Discovery, Variable};
use hostler_sdk::fake::{self, Checkup, Machine};
use hostler_sdk::health::{Remedy, Verdict};
use hostler_sdk::{Attributes, Device, DeviceNode, Scope};

/// Those of the first NIC. Its second has no cable.
const PORTS: &str = "/sys/class/infiniband/mlx5_2/ports";

fn two_nics() -> Machine {
    let machine = Machine::new();
    for (name, pci, verbs) in [("mlx5_2", "0000:1a:00.0", 7), ("mlx5_10", "0000:9a:00.0", 0)] {
        machine.pci(pci, 0x15b3, 0x0207);
        let nic = machine.entry("infiniband", name, pci, None);
        let node = machine.entry("infiniband_verbs", &format!("uverbs{verbs}"), pci, None);
        machine
            .file(&node.file("ibdev"), name)
            .file(&nic.file("node_guid"), format!("b83f:d203:0000:000{verbs}\n"))
            .file(&nic.file("hca_type"), "MT4129\n")
            .file(&nic.file("ports/1/state"), "4: ACTIVE\n")
            .file(&nic.file("ports/1/rate"), "400 Gb/sec (4X NDR)\n")
            .file(&nic.file("ports/1/counters/link_downed"), "3\n")
            .file(&nic.file("ports/1/counters/symbol_error"), "50\n");
    }
    machine
        .file(&format!("{PORTS}/2/state"), "1: DOWN\n")
        .file(&format!("{PORTS}/2/phys_state"), "2: Polling\n");
    machine
}

fn devices() -> Vec<Device> {
    Rdma::discover().unwrap().topology.devices
}

fn ids() -> Vec<String> {
    devices().into_iter().map(|nic| nic.id).collect()
}

fn variables(devices: &[Device]) -> Vec<Variable> {
    Rdma::environment(&fake::job(devices)).unwrap().variables
}

fn after(machine: &Machine, nic: &mut Checkup<Rdma>, file: &str, text: &str) -> Verdict {
    machine.file(&format!("{PORTS}/{file}"), text);
    nic.tick().unwrap().verdict.unwrap()
}

#[test]
fn the_real_tree_has_nine_nics_whose_old_errors_are_no_fault() {
    let Some(tree) = captures::tree("sysfs/infiniband-h100-host") else { return };
    Machine::from_folder(tree);
    assert_eq!(
        ids(),
        "0 1 4 5 6 7 8 9 bond_0"
            .split(' ')
            .map(|end| format!("rdma-mlx5_{end}"))
            .collect::<Vec<_>>()
    );
    let reports =
        Vec::from_iter(devices().iter().map(|nic| Checkup::<Rdma>::of(nic).tick().unwrap()));
    assert!(reports.iter().all(|report| report.verdict == Some(Verdict::healthy())));
    let rates =
        Vec::from_iter(reports.iter().map(|report| report.reading("link-gigabits").unwrap()));
    assert_eq!((&rates[..8], rates[8]), (&[400.0; 8][..], 200.0));
    assert_eq!(reports[1].reading("link-downs-total"), Some(255.0));
    assert_eq!(reports[0].reading("sent-bytes-total"), Some(230_442_669_431_839.0 * 4.0));
}

#[test]
fn a_nic_goes_by_its_guid_or_else_its_address_and_tells_where_it_is() {
    let machine = two_nics();
    assert_eq!(ids(), ["rdma-b83fd20300000007", "rdma-b83fd20300000000"]);
    assert_eq!(devices()[0].attributes.text("pci-path"), Some("pci0000:1a/0000:1a:00.0"));
    machine.file("/sys/class/infiniband/mlx5_2/node_guid", "0000:0000:0000:0000\n");
    assert_eq!(ids()[0], "rdma-0000:1a:00.0");
    machine.file("/sys/class/infiniband/mlx5_2/node_guid", "b83f:d203:0000:0000\n");
    assert_eq!(ids(), ["rdma-0000:1a:00.0", "rdma-0000:9a:00.0"]);
}

#[test]
fn a_job_without_nics_keeps_them_all_unless_they_are_made_exclusive() {
    let machine = two_nics();
    let nodes = |scope| {
        vec![
            DeviceNode::new("/dev/infiniband/uverbs7", scope),
            DeviceNode::new("/dev/infiniband/rdma_cm", Scope::Control),
        ]
    };
    assert_eq!((devices().remove(0).nodes, variables(&[])), (nodes(Scope::Control), vec![]));
    machine.setting("exclusive", true);
    let cleared = ["NCCL_IB_HCA", "UCX_NET_DEVICES"].map(Variable::remove);
    assert_eq!(
        (devices().remove(0).nodes, variables(&[])),
        (nodes(Scope::Exclusive), cleared.into())
    );
    machine.setting("exclusive", "yes");
    assert_eq!(Rdma::discover().unwrap_err(), "the setting `exclusive` must be true or false");
}

#[test]
fn a_misspelt_setting_gets_a_note() {
    two_nics().setting("exclusive", false).setting("exclusiv", true);
    let notes = Rdma::discover().unwrap().notes;
    assert_eq!(notes, ["the setting exclusiv is ignored: there is only exclusive"]);
}

#[test]
fn an_exclusive_nic_that_cannot_be_guarded_is_withheld() {
    let machine = two_nics();
    machine
        .remove("/sys/class/infiniband_verbs/uverbs7")
        .remove("/sys/bus/pci/devices/0000:1a:00.0/infiniband_verbs");
    assert_eq!(devices()[0].withheld, None);
    machine.setting("exclusive", true);
    let withheld = Vec::from_iter(devices().into_iter().map(|nic| nic.withheld));
    assert_eq!(
        withheld,
        [Some("it has no uverbs node to guard; is ib_uverbs loaded?".into()), None]
    );
}

#[test]
fn nccl_and_ucx_are_told_exactly_the_jobs_ports() {
    two_nics();
    let ports = "mlx5_2:1,mlx5_2:2,mlx5_10:1";
    let expected = [
        Variable::set("NCCL_IB_HCA", format!("={ports}")),
        Variable::set("UCX_NET_DEVICES", ports),
    ];
    assert_eq!(variables(&devices()), expected);
}

#[test]
fn losing_a_port_degrades_a_nic_and_losing_the_last_takes_it_out() {
    let machine = two_nics();
    let nic = &mut Checkup::of(&devices()[0]);
    assert_eq!(after(&machine, nic, "2/state", "1: DOWN"), Verdict::healthy());
    assert_eq!(after(&machine, nic, "2/state", "4: ACTIVE"), Verdict::healthy());
    let second = "port 2 is DOWN, Polling";
    assert_eq!(after(&machine, nic, "2/state", "1: DOWN"), Verdict::degraded(second, Remedy::Time));
    let both = format!("port 1 is INIT; {second}");
    assert_eq!(after(&machine, nic, "1/state", "2: INIT"), Verdict::unhealthy(both, Remedy::Time));
}

#[test]
fn errors_degrade_a_nic_only_while_they_rise() {
    let machine = two_nics();
    let nic = &mut Checkup::of(&devices()[0]);
    let degraded = |reason| Verdict::degraded(reason, Remedy::Time);
    assert_eq!(after(&machine, nic, "1/counters/symbol_error", "50"), Verdict::healthy());
    assert_eq!(after(&machine, nic, "1/counters/symbol_error", "59"), Verdict::healthy());
    assert_eq!(nic.log("mlx5_core 0000:1a:00.0: Link down").unwrap().verdict, None);
    assert_eq!(
        after(&machine, nic, "1/counters/symbol_error", "69"),
        degraded("symbol_error on port 1 rose by 10")
    );
    assert_eq!(
        after(&machine, nic, "1/counters/link_downed", "4"),
        degraded("link_downed on port 1 rose by 1")
    );
    assert_eq!(after(&machine, nic, "1/counters/link_downed", "0"), Verdict::healthy());
}

#[test]
fn a_damaged_file_costs_at_most_a_fact_about_its_own_nic() {
    let machine = two_nics();
    let sound = devices();
    let mut nics = Vec::from_iter(sound.iter().map(Checkup::<Rdma>::of));
    machine.damage_each_file(|path| {
        let (found, own) = (devices(), usize::from(path.contains("0000:9a:00.0")));
        assert_eq!(
            (&found[1 - own], &found[own].nodes),
            (&sound[1 - own], &sound[own].nodes),
            "{path}"
        );
        assert!(!format!("{found:?}").contains('\\'), "{path}");
        for (at, nic) in nics.iter_mut().enumerate() {
            let known = at != own || !path.ends_with("ports/1/state");
            assert_eq!(
                nic.tick().ok().and_then(|report| report.verdict),
                known.then(Verdict::healthy),
                "{path}"
            );
        }
    });
}

#[test]
fn fuzzing_any_file_gives_distinct_devices_and_reports_that_the_host_takes() {
    fuzz::each_file::<Rdma>(&two_nics(), || Ok(Rdma::discover()?.topology.devices));
}
