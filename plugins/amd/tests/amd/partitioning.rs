//! Compute partition modes.

use std::cell::Cell;

use hostler_plugin_amd::Amd;
use hostler_sdk::Device;
use hostler_sdk::control::Cause;
use hostler_sdk::fake::Machine;
use hostler_sdk::partitioning::{Card, Partitioning};

use crate::machine::{CARD, NODES, add_node, bare, devices};

/// A card with so many nodes of so many dies each, as the host passes it.
fn card(mode: &str, available: &str, nodes: u32, dies: u32) -> (Machine, Device) {
    let machine = bare();
    machine.pci("0000:03:00.0", 0x1002, 0x1200);
    for low in 0..nodes {
        add_node(&machine, 1 + low, (3, low), 0xa1, 128 + low);
        let properties = format!(
            "simd_count 152\nlocation_id {}\ndrm_render_minor {}\nunique_id 161\nnum_xcc {dies}\n",
            0x300 + low,
            128 + low
        );
        let folder = format!("{NODES}/{}", 1 + low);
        machine.file(&format!("{folder}/properties"), properties).file(
            &format!("{folder}/mem_banks/0/properties"),
            format!("size_in_bytes {}\n", (24_u64 << 30) * u64::from(dies)),
        );
    }
    machine
        .file(&format!("{CARD}/current_compute_partition"), format!("{mode}\n"))
        .file(&format!("{CARD}/available_compute_partition"), format!("{available}\n"));
    let first = devices().remove(0);
    (
        machine,
        Device { id: first.parent.clone().unwrap_or(first.id.clone()), parent: None, ..first },
    )
}

fn offered(card: &Card) -> Vec<(&str, u32, u64)> {
    card.profiles.iter().map(|it| (&*it.name, it.devices, it.memory.unwrap() >> 30)).collect()
}

#[test]
fn whole_card_offers_the_drivers_modes_by_its_number_of_dies() {
    let (_machine, mi300x) = card("SPX", "SPX, DPX, QPX, CPX", 1, 8);
    let described = Amd::describe(&mi300x).unwrap().unwrap();
    assert_eq!(offered(&described), [("dpx", 2, 96), ("qpx", 4, 48), ("cpx", 8, 24)]);
    assert_eq!((described.split, described.parts), (None, vec![]));
    let (machine, mi300a) = card("SPX", "SPX, TPX, CPX", 1, 6);
    assert_eq!(
        offered(&Amd::describe(&mi300a).unwrap().unwrap()),
        [("tpx", 3, 48), ("cpx", 6, 24)]
    );
    machine.remove(&format!("{CARD}/available_compute_partition"));
    assert_eq!(Amd::describe(&mi300a), Ok(None));
}

#[test]
fn split_card_has_one_part_with_all_its_partitions() {
    let (_machine, card) = card("QPX", "QPX, CPX", 4, 2);
    let described = Amd::describe(&card).unwrap().unwrap();
    assert_eq!(offered(&described), [("qpx", 4, 48), ("cpx", 8, 24)]);
    let [part] = &described.parts[..] else { panic!("{described:?}") };
    assert_eq!((&*part.profile, &part.devices), ("qpx", &crate::machine::ids()));
}

#[test]
fn steps_write_only_what_is_not_so_already() {
    let (machine, card) = card("SPX", "SPX, DPX, CPX", 1, 4);
    machine.on_write("partition", |machine, _, mode| {
        machine.file(&format!("{CARD}/current_compute_partition"), mode);
        Ok(())
    });
    assert_eq!([(); 2].map(|()| Amd::create(&card, "cpx", 0)), [Ok(()), Ok(())]);
    Amd::create(&card, "dpx", 0).unwrap();
    for profile in ["cpx", "dpx", "dpx"] {
        Amd::remove(&card, profile, 0).unwrap();
    }
    assert_eq!(
        machine.actions(),
        ["CPX", "DPX", "SPX"].map(|it| format!("{} partition {it}", card.id))
    );
}

#[test]
fn busy_driver_is_asked_again_and_a_memory_partition_in_the_way_is_named() {
    let (machine, card) = card("QPX", "QPX, CPX", 4, 2);
    machine.file(&format!("{CARD}/current_memory_partition"), "NPS4\n");
    let errno = Cell::new(16);
    machine
        .on_write("partition", move |_, _, _| Err(Cause::Failed((errno.replace(22), "".into()))));
    let refusal = Amd::remove(&card, "qpx", 0).unwrap_err();
    assert!(refusal.contains("refuses SPX while the card's memory is split as NPS4"), "{refusal}");
    assert_eq!(machine.actions().len(), 2);
}
