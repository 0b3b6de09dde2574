//! Ids, nodes, links and what a job gets.

use hostler_plugin_tenstorrent::Tenstorrent;
use hostler_sdk::discovery::{Discovery, Job, Variable};
use hostler_sdk::fake::{self, Machine};
use hostler_sdk::{Attributes, Device};
use hostler_test_support::fuzz;

use crate::machine::*;

const A: &str = "TT-000000000000000A";
const B: &str = "TT-000000000000000B";

fn nodes(chip: &Device) -> Vec<&str> {
    chip.nodes.iter().map(|node| node.path.as_str()).collect()
}

#[test]
fn n300_is_one_device_with_the_memory_of_both_chips() {
    two("n300");
    let chip = &chips()[0];
    assert_eq!((&*chip.id, &*chip.resource), (A, "tenstorrent.com/wormhole"));
    assert_eq!(chip.model, "Tenstorrent Wormhole n300");
    assert_eq!(chip.attributes.integer("chips"), Some(2));
    assert_eq!(chip.attributes.integer("memory"), Some(24 << 30));
    assert_eq!(Tenstorrent::discover().unwrap().topology.links, []);
}

#[test]
fn p300_is_two_devices_on_one_board() {
    two("p300a");
    let found = Tenstorrent::discover().unwrap().topology;
    assert_eq!(found.links, [fake::link(0, 1, "same-board", 1)]);
}

#[test]
fn id_and_variable_follow_a_chip_whose_node_is_renumbered() {
    let machine = two("p150a");
    chips();
    unplug(&machine, 0, FIRST);
    unplug(&machine, 1, SECOND);
    plug(&machine, 0, SECOND, "p150a", 2, 0xb);
    plug(&machine, 1, FIRST, "p150a", 1, 0xa);
    let chip = chips().remove(0);
    assert_eq!((&*chip.id, nodes(&chip)), (B, vec!["/dev/tenstorrent/0"]));
    let needs = Tenstorrent::environment(&fake::job(&[chip])).unwrap();
    assert_eq!(needs.variables, [Variable::set("TT_VISIBLE_DEVICES", SECOND)]);
}

#[test]
fn job_without_chips_is_told_of_none() {
    let needs = Tenstorrent::environment(&fake::job(&[])).unwrap();
    assert_eq!(needs.variables, [Variable::set("TT_VISIBLE_DEVICES", "")]);
}

#[test]
fn chip_is_described_as_before_while_it_hangs_or_is_reset() {
    let machine = two("p150a");
    let before = chips();
    silence(&machine, 0);
    machine.file(&file(1, "tt_serial"), "FFFFFFFFFFFFFFFF\n");
    machine.file(&file(1, "tt_asic_id"), "FFFFFFFFFFFFFFFF\n");
    machine.file(&file(1, "tt_card_type"), "unknown\n");
    assert_eq!(chips(), before);
}

#[test]
fn chip_that_has_never_answered_is_withheld_and_still_guarded() {
    silence(&two("n150"), 0);
    let found = chips();
    assert!(found[0].withheld.is_some() && found[1].withheld.is_none());
    assert_eq!(nodes(&found[0]), ["/dev/tenstorrent/0"]);
}

#[test]
fn chip_whose_firmware_has_no_asic_id_is_known_by_its_address() {
    two("n150").remove(&file(0, "tt_asic_id"));
    let chip = chips().remove(0);
    assert_eq!((&*chip.id, chip.withheld), ("tenstorrent.com-wormhole-0000:01:00.0", None));
}

#[test]
fn link_by_id_is_claimed_only_while_it_leads_to_the_chips_own_node() {
    let link = "/dev/tenstorrent/by-id/blackhole-000000000000000A";
    let machine = two("p150a");
    machine.link(link, "../0");
    assert_eq!(nodes(&chips()[0]), ["/dev/tenstorrent/0", link]);
    machine.remove(link).link(link, "../1");
    assert_eq!(nodes(&chips()[0]), ["/dev/tenstorrent/0"]);
}

#[test]
fn container_gets_huge_pages_unless_an_iommu_translates_for_its_chips() {
    let machine = two("n150");
    machine.file("/sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages", "0\n");
    for (address, group, kind) in [(FIRST, 5, "identity\n"), (SECOND, 6, "DMA-FQ\n")] {
        let group = format!("/sys/kernel/iommu_groups/{group}");
        machine.file(&format!("{group}/type"), kind);
        machine.link(&format!("/sys/bus/pci/devices/{address}/iommu_group"), &group);
    }
    for (chip, mounts) in chips().into_iter().zip([&["/dev/hugepages-1G"][..], &[]]) {
        assert_eq!(chip.attributes.text("advice.huge-pages").is_some(), !mounts.is_empty());
        let job = Job { in_container: true, ..fake::job(&[chip]) };
        let needs = Tenstorrent::environment(&job).unwrap();
        assert_eq!(Vec::from_iter(needs.mounts.iter().map(|it| &it.host_path)), mounts);
        assert!(needs.variables.is_empty() && needs.mounts.iter().all(|it| !it.read_only));
    }
}

#[test]
fn mistake_in_a_cable_costs_that_cable_and_is_explained() {
    let machine = two("p150a");
    machine.setting("ethernet.0", format!(" {SECOND}  {FIRST} 4"));
    machine.setting("ethernet.1", format!("{FIRST} {SECOND}"));
    for (name, text, why) in [
        ("ethernet.2", format!("{FIRST} {FIRST}"), "one chip twice"),
        ("ethernet.2", format!("{FIRST} 51:00.0"), "no chip has the PCI address 51:00.0"),
        ("ethernet.2", format!("{FIRST} {SECOND} 0"), "write two PCI addresses"),
        ("ethernet.2", format!("{FIRST}-{SECOND}"), "write two PCI addresses"),
        ("cables.0", format!("{FIRST} {SECOND}"), "only the list `ethernet`"),
    ] {
        machine.setting(name, text);
        let found = Tenstorrent::discover().unwrap();
        assert!(found.notes.iter().any(|note| note.contains(why)), "{:?}", found.notes);
        assert_eq!(found.topology.links, [fake::link(0, 1, "ethernet", 5)]);
    }
}

#[test]
fn cable_may_stand_alone_and_have_commas_and_the_addresses_of_lspci() {
    let machine = two("p150a");
    machine.setting("ethernet", format!("{FIRST}, {}, 2", &SECOND[5..]));
    let found = Tenstorrent::discover().unwrap();
    assert_eq!(found.topology.links, [fake::link(0, 1, "ethernet", 2)]);
    assert_eq!(found.notes, [""; 0]);
}

#[test]
fn damaged_file_leaves_every_node_guarded() {
    two("p300a").damage_each_file(|path| {
        let found = chips();
        let claimed = Vec::from_iter(found.iter().flat_map(nodes));
        assert_eq!(claimed, ["/dev/tenstorrent/0", "/dev/tenstorrent/1"], "{path}");
    });
}

#[test]
fn fuzzing_any_file_gives_distinct_devices_and_reports_that_the_host_takes() {
    let machine = Machine::from_folder("tests/node");
    fuzz::each_file::<Tenstorrent>(&machine, || Ok(Tenstorrent::discover()?.topology.devices));
}
