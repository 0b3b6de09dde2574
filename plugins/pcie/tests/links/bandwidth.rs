//! What the links carry, now and under load.

use super::*;

/// A function and its link: the present and the highest width, and the same for the speed.
fn end(machine: &Machine, folder: &str, widths: [u8; 2], speeds: [&str; 2]) {
    let address = folder.rsplit('/').next().unwrap();
    machine.link(&format!("/sys/bus/pci/devices/{address}"), folder);
    for (at, which) in ["current", "max"].into_iter().enumerate() {
        machine.file(&format!("{folder}/{which}_link_width"), format!("{}\n", widths[at]));
        machine
            .file(&format!("{folder}/{which}_link_speed"), format!("{} GT/s PCIe\n", speeds[at]));
    }
}

/// In whole GB/s: what a link carries now, and its peak.
fn rates(card: &mut Checkup<Pcie>, link: &str) -> [Option<u32>; 2] {
    let report = card.tick().unwrap();
    ["", "peak-"].map(|peak| {
        report.reading(&format!("pcie-{peak}bandwidth{link}")).map(|it| (it / 1e9).round() as u32)
    })
}

#[test]
fn an_idle_links_peak_is_what_both_ends_can_do_until_its_width_is_seen_at_work() {
    let (machine, mut card) = (Machine::new(), Checkup::<Pcie>::of(&device()));
    end(&machine, PORT, [1, 16], ["2.5", "16.0"]);
    end(&machine, CARD, [1, 16], ["2.5", "32.0"]);
    assert_eq!(rates(&mut card, ""), [Some(0), Some(32)]);
    end(&machine, CARD, [4, 16], ["16.0", "32.0"]);
    assert_eq!(rates(&mut card, ""), [Some(8), Some(8)]);
    end(&machine, CARD, [4, 16], ["2.5", "32.0"]);
    assert_eq!(rates(&mut card, ""), [Some(1), Some(8)]);
    machine.file(&format!("{CARD}/current_link_speed"), "Unknown\n");
    assert_eq!(rates(&mut card, ""), [None, None]);
}

/// A card below a switch, whose own link to the root port runs at the lowest speed.
fn below_switch(switch_vendor: &str, widths: [u8; 2], speeds: [&str; 2]) -> Machine {
    let (machine, up) = (Machine::new(), format!("{PORT}/0000:01:00.0"));
    let (down, card) = (format!("{up}/0000:02:00.0"), format!("{up}/0000:02:00.0/{ADDRESS}"));
    for (folder, vendor) in [(PORT, "0x1022"), (&up, switch_vendor)] {
        end(&machine, folder, [16, 16], ["2.5", "16.0"]);
        machine.file(&format!("{folder}/vendor"), vendor);
    }
    end(&machine, &down, widths, speeds);
    end(&machine, &card, widths, speeds);
    machine.file(&format!("{card}/vendor"), "0x1002");
    machine
}

#[test]
fn a_switchs_link_saves_power_only_if_the_switch_is_on_the_card() {
    for (vendor, peak) in [("0x10b5", None), ("0x1002", Some(32)), ("0x1022", Some(32))] {
        let _machine = below_switch(vendor, [16, 16], ["16.0", "16.0"]);
        assert_eq!(rates(&mut Checkup::of(&device()), "-above-1"), [Some(4), peak]);
    }
}

#[test]
fn a_fixed_single_lane_inside_a_card_is_no_link() {
    let _machine = below_switch("0x1002", [1, 1], ["2.5", "2.5"]);
    assert_eq!(rates(&mut Checkup::of(&device()), ""), [None, None]);
    assert_eq!(rates(&mut Checkup::of(&device()), "-above-1"), [Some(4), Some(32)]);
}
