//! The plugin on a machine that is written here, and on a real one's tree.

#![allow(clippy::unwrap_used)]

use hostler_plugin_rdma::Rdma;
use hostler_sdk::discovery::{Discovery, Variable};
use hostler_sdk::fake::{self, Checkup, Machine};
use hostler_sdk::files::Cause;
use hostler_sdk::health::{Remedy, Verdict};
use hostler_sdk::{Attributes, Device, DeviceNode, Scope};
use hostler_test_support::{captures, fuzz};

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
    let states = Vec::from_iter(nics.iter_mut().map(|nic| nic.tick().unwrap().state));
    machine.damage_each_file(|path| {
        let (found, own) = (devices(), usize::from(path.contains("0000:9a:00.0")));
        assert_eq!(
            (&found[1 - own], &found[own].nodes),
            (&sound[1 - own], &sound[own].nodes),
            "{path}"
        );
        assert!(!format!("{found:?}").contains('\\'), "{path}");
        for (at, nic) in nics.iter_mut().enumerate() {
            nic.state.clone_from(&states[at]);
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

#[test]
fn a_machine_without_nics_gives_no_device_and_no_note() {
    Machine::new().setting("exclusive", true);
    let findings = Rdma::discover().unwrap();
    assert_eq!((findings.topology.devices, findings.notes), (vec![], vec![]));
}

#[test]
fn an_exclusive_nic_has_its_management_nodes_guarded_too() {
    let machine = two_nics();
    for (name, nic) in [("umad0", "mlx5_2"), ("issm0", "mlx5_2"), ("umad1", "mlx5_3")] {
        let node = format!("/dev/infiniband/{name}");
        let entry = machine.entry("infiniband_mad", name, "0000:1a:00.0", Some(&node));
        machine.file(&entry.file("ibdev"), nic);
    }
    machine.entry("fwctl", "fwctl0", "0000:1a:00.0", Some("/dev/fwctl/fwctl0"));
    assert_eq!(devices()[0].nodes.len(), 2);
    machine.setting("exclusive", true);
    let expected = ["/dev/infiniband/issm0", "/dev/infiniband/umad0", "/dev/fwctl/fwctl0"];
    assert_eq!(devices()[0].nodes[2..], expected.map(|path| DeviceNode::new(path, Scope::Shared)));
    assert_eq!(devices()[1].nodes.len(), 2);

    // A node that `/dev` lacks would have the host withhold the NIC.
    machine.node(&devices()[0].nodes[0].path, 231, 192).remove("/dev/fwctl/fwctl0");
    assert_eq!(devices()[0].nodes.len(), 4);
}

#[test]
fn every_function_of_a_slot_that_manages_switches_is_left_out_after_one_read() {
    let machine = two_nics();
    for (name, function) in [("mlx5_0", 0), ("mlx5_1", 1), ("mlx5_3", 2)] {
        let pci = machine.pci(&format!("0000:05:00.{function}"), 0x15b3, 0x0207);
        machine.entry("infiniband", name, &pci.address, None);
        machine.file(&pci.file("vpd"), if function == 1 { "SMDL=SW_MNG\n" } else { "" });
    }
    let listed = || Vec::from_iter(devices().into_iter().map(|nic| (nic.index, nic.pci.unwrap())));
    let expected = [(2, "0000:1a:00.0".to_owned()), (4, "0000:9a:00.0".to_owned())];
    assert_eq!(listed(), expected);
    machine.file("/sys/bus/pci/devices/0000:05:00.1/vpd", "");
    machine.file("/sys/bus/pci/devices/0000:1a:00.0/vpd", "SMDL=SW_MNG\n");
    assert_eq!(listed(), expected);
}

fn refuse(machine: &Machine, file: &str) {
    machine.unreadable(&format!("{PORTS}/{file}"), Cause::Failed("Invalid argument".into()));
}

#[test]
fn a_counter_that_never_works_is_no_fault_and_is_left_alone_until_maintenance() {
    let machine = two_nics();
    machine.remove(&format!("{PORTS}/2"));
    refuse(&machine, "1/counters/link_downed");
    let nic = &mut Checkup::<Rdma>::of(&devices()[0]);
    for _ in 0..3 {
        assert_eq!(nic.tick().unwrap().verdict, Some(Verdict::healthy()));
    }
    machine.file(&format!("{PORTS}/1/counters/link_downed"), "7\n");
    let state = nic.state.clone();
    for _ in 0..1000 {
        let report = nic.tick().unwrap();
        let readings = ["link-downs-total", "symbol-errors-total"].map(|it| report.reading(it));
        assert_eq!((readings, nic.fault(), &nic.state), ([None, Some(50.0)], None, &state));
    }
    nic.occasion.maintenances += 1;
    assert_eq!(nic.tick().unwrap().reading("link-downs-total"), Some(7.0));
}

#[test]
fn a_counter_that_stops_working_degrades_the_nic_and_is_tried_every_five_minutes() {
    let machine = two_nics();
    let nic = &mut Checkup::<Rdma>::of(&devices()[0]);
    nic.tick().unwrap();
    refuse(&machine, "1/counters/link_downed");
    let verdicts = [(); 3].map(|()| nic.tick().unwrap().verdict.unwrap());
    let gone = Verdict::degraded("link_downed on port 1 can no longer be read", Remedy::Time);
    assert_eq!(verdicts, [Verdict::healthy(), Verdict::healthy(), gone]);
    machine.file(&format!("{PORTS}/1/counters/link_downed"), "3\n");
    assert_eq!(checks_until_healthy(nic), Some(60));
}

fn logged(message: &str) -> String {
    format!("mlx5_core 0000:1a:00.0: {message}")
}

fn checks_until_healthy(nic: &mut Checkup<Rdma>) -> Option<u32> {
    (1..1000).find(|_| nic.tick().is_ok() && nic.fault().is_none())
}

const TIMEOUT: &str =
    "wait_func:1186:(pid 77): ACCESS_REG(0x805) timeout. Will cause a leak of a command resource";

#[test]
fn firmware_that_stops_answering_takes_the_nic_out_until_it_answers_ten_minutes_later() {
    two_nics();
    for message in [
        TIMEOUT,
        "wait_func_handle_exec_timeout:1156:(pid 77): cmd[3]: CREATE_QP(0x500) No done completion",
        "cb_timeout_handler:947:(pid 9): cmd[1]: CREATE_MKEY(0x200) Async, timeout. Will cause a \
         leak of a command resource",
        "wait_func:1189:(pid 77): QUERY_VPORT_STATE(0x750) canceled on out of queue timeout.",
        "wait_func:1192:(pid 77): CREATE_CQ(0x400) timeout while waiting for command semaphore.",
        "cmd_work_handler:993:(pid 9): CREATE_CQ(0x400) timed out while waiting for a slot.",
        "poll_health:801:(pid 0): device's health compromised - reached miss count",
    ] {
        let nic = &mut Checkup::<Rdma>::of(&devices()[0]);
        let stalled = Verdict::unhealthy("its firmware has stopped answering", Remedy::Time);
        assert_eq!(nic.log(&logged(message)).unwrap().verdict, Some(stalled), "{message}");
        // A read would block meanwhile.
        assert_eq!(nic.tick().unwrap().readings, []);
        assert_eq!(checks_until_healthy(nic), Some(119));
    }
}

#[test]
fn firmware_that_does_not_answer_when_it_is_asked_again_needs_a_reset() {
    let machine = two_nics();
    let nic = &mut Checkup::<Rdma>::of(&devices()[0]);
    nic.log(&logged(TIMEOUT)).unwrap();
    refuse(&machine, "1/state");
    assert_eq!((1..1000).find(|_| nic.tick().is_err()), Some(120));
    assert_eq!(nic.log(&logged(TIMEOUT)).unwrap().verdict.unwrap().remedy, Remedy::Reset);
    machine.file(&format!("{PORTS}/1/state"), "4: ACTIVE\n");
    assert_eq!(checks_until_healthy(nic), None);
}

#[test]
fn a_fatal_error_lasts_until_the_driver_starts_the_nic_afresh_or_a_reboot() {
    two_nics();
    let resumed = "mlx5_pci_resume Device state = 1 health sensors: 0 pci_status: 1. Done, err =";
    let faults = [
        "poll_health:785:(pid 0): Fatal error 1 detected",
        "print_health_info:425:(pid 0): PCI slot is unavailable",
        "print_health_info:460:(pid 0): Cold reset is required",
        "mlx5_health_try_recover:338:(pid 9): health recovery flow aborted, PCI reads still not working",
        "mlx5_health_try_recover:343:(pid 9): health recovery failed",
        "mlx5_fw_fatal_reporter_err_work:657:(pid 9): Driver is in error state. Unloading",
        "wait_fw_init:201:(pid 9): Firmware over 120000 MS in pre-initializing state, aborting",
        "mlx5_pci_slot_reset:2118:(pid 9): mlx5_pci_slot_reset: wait vital failed with error code: -110",
        "mlx5_pci_slot_reset:1520:(pid 9): mlx5_pci_slot_reset: wait_vital timed out",
        "mlx5_pci_resume:1540:(pid 9): mlx5_pci_resume: mlx5_load_one failed with error code: -5",
        "mlx5_pci_link_toggle:580:(pid 9): Firmware is not responsive (0xffff) after 2000 ms",
        &format!("{resumed} -110, device Failed"),
    ];
    let recovered = format!("{resumed} 0, device recovered");
    let cures = [
        Some("health recovery succeeded"),
        Some("firmware version: 28.39.1002"),
        Some("mlx5_pci_resume: device recovered"),
        Some(recovered.as_str()),
        None,
    ];
    for (fault, cure) in faults.into_iter().zip(cures.into_iter().cycle()) {
        let nic = &mut Checkup::<Rdma>::of(&devices()[0]);
        nic.log(&logged(fault)).unwrap();
        assert_eq!(checks_until_healthy(nic), None, "{fault}");
        match cure {
            Some(message) => drop(nic.log(&logged(message))),
            None => nic.reboot(),
        }
        assert_eq!(checks_until_healthy(nic), Some(1), "{cure:?}");

        nic.log(&logged(fault)).unwrap();
        nic.occasion.maintenances += 1;
        assert_eq!(checks_until_healthy(nic), Some(1), "the operator says that it was reset");
    }
}

#[test]
fn warnings_other_functions_and_forged_lines_cost_nothing() {
    two_nics();
    let nic = &mut Checkup::<Rdma>::of(&devices()[0]);
    for line in [
        logged("mlx5_pcie_event:302:(pid 9): Detected insufficient power on the PCIe slot (27W)."),
        logged("mlx5_pcie_event:298:(pid 9): PCIe slot power capability was not advertised."),
        logged(
            "mlx5_cmd_out_err:838:(pid 77): ACCESS_REG(0x805) op_mod(0x1) failed, status bad \
             resource(0x5), syndrome (0x305684), err(-22)",
        ),
        logged(
            "wait_func_handle_exec_timeout:1151:(pid 7): cmd[3]: NOP(0x80d) recovered after timeout",
        ),
        logged("Port module event[error]: module 0, Cable error, High Temperature"),
        logged(TIMEOUT).replace("00.0", "00.1"),
        format!("a.out[77]: segfault at 0 ip 0 sp 0 error 4 in {}", logged(TIMEOUT)),
    ] {
        assert_eq!(nic.log(&line).unwrap().verdict, None, "{line}");
    }
    assert_eq!(checks_until_healthy(nic), Some(1));
}

#[test]
fn the_ports_of_a_gaudi_card_are_left_to_that_card() {
    let machine = two_nics();
    let before = ids();
    machine.pci("0000:19:00.0", 0x1da3, 0x1200);
    machine.entry("infiniband", "hbl_0", "0000:19:00.0", None);
    assert_eq!(ids(), before);
}

#[test]
fn fuzzing_a_log_line_counts_only_against_the_nic_that_it_names() {
    two_nics();
    let lines = [TIMEOUT, "Fatal error 1 detected", "PCI slot is unavailable"].map(logged);
    fuzz::each_line::<Rdma>(&devices()[0], &["0000:1a:00.0"], &lines);
}
