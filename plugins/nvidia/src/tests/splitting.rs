//! Making and removing MIG instances.

use hostler_sdk::mig::{Error, GpuInstance, Layout, Profile};
use hostler_sdk::nvml::Instance;
use hostler_sdk::partitioning::{Card, Partitioning};

use super::*;

const THREE: u32 = 9;

fn profile(kind: u32, id: u32, compute_slices: u32, mib: u64, size: u32) -> Profile {
    let (memory, starts) = (mib << 20, (0..7).step_by(size as usize).collect());
    let (name, most, attributes) = (None, 1, Vec::new());
    Profile { id, kind, name, compute_slices, memory, most, size, starts, attributes }
}

/// An A100 with 40 GB.
fn layout(instances: &[(u32, &[u32])]) -> Layout {
    let profiles = vec![
        profile(0, 19, 1, 4864, 1),
        profile(2, THREE, 3, 20096, 4),
        profile(4, 0, 7, 40192, 8),
        profile(7, 20, 1, 4864, 1),
        profile(9, 15, 1, 9984, 2),
        profile(40, 99, 1, 4864, 1),
    ];
    let instance = |&(start, within): &(u32, &[u32])| GpuInstance {
        id: 1 + start / 4,
        profile: THREE,
        start,
        compute_instances: within.into(),
    };
    let enabled = !instances.is_empty();
    Layout {
        enabled,
        pending: enabled,
        profiles,
        instances: instances.iter().map(instance).collect(),
    }
}

fn card(layout: Layout) -> (Machine, Device) {
    let machine = Machine::new();
    let instance = Instance {
        uuid: "MIG-x".into(),
        gpu_instance: 2,
        compute_instance: 0,
        attributes: vec![Attribute::new("name", "A100 MIG 3g.20gb")],
    };
    let attributes = integers(&[("memory", 40960 << 20)]);
    answer(&machine, Gpu { attributes, instances: vec![instance], ..gpu() });
    machine.mig("GPU-a", layout);
    (machine, Nvidia::discover().unwrap().topology.devices.remove(0))
}

fn described(card: &Device) -> Card {
    Nvidia::describe(card).unwrap().unwrap()
}

#[test]
fn whole_card_offers_its_profiles_under_the_names_that_they_will_have() {
    let (_machine, card) = card(layout(&[]));
    let Card { slots, split, profiles, .. } = described(&card);
    assert_eq!((slots, split), (8, Some(false)));
    let names = Vec::from_iter(profiles.iter().map(|profile| profile.name.as_str()));
    assert_eq!(names, ["1g.5gb", "3g.20gb", "7g.40gb", "1g.5gb+me", "1g.10gb"]);
    assert_eq!(profiles[3].resource, "nvidia.com/mig-1g.5gb.me");
    assert_eq!(profiles[3].attributes, [Attribute::new("special", true)]);
    let instance = &Nvidia::discover().unwrap().topology.devices[1];
    assert_eq!((&profiles[1].resource, &profiles[1].class), (&instance.resource, &instance.class));
}

#[test]
fn drivers_name_wins_and_the_derived_one_still_selects_the_profile() {
    let mut layout = layout(&[]);
    layout.profiles[0].name = Some("MIG 1g.6gb".into());
    let (machine, card) = card(layout);
    assert_eq!(described(&card).profiles[0].name, "1g.6gb");
    Nvidia::create(&card, "1g.5gb", 6).unwrap();
    assert_eq!(machine.actions()[0], "GPU-a create-gpu-instance 19 6");
    assert!(Nvidia::create(&card, "2g.10gb", 0).unwrap_err().contains("no MIG profile 2g.10gb"));
}

#[test]
fn card_without_mig_or_without_profiles_cannot_be_split() {
    let (machine, card) = card(Layout { profiles: Vec::new(), ..layout(&[]) });
    assert_eq!(Nvidia::describe(&card), Ok(None));
    machine.mig("GPU-a", layout(&[])).mig_fails("read", Error::Unsupported);
    assert_eq!(Nvidia::describe(&card), Ok(None));
}

#[test]
fn only_a_gpu_instance_without_a_compute_instance_is_half_made() {
    let (machine, card) = card(layout(&[(0, &[]), (4, &[0])]));
    let parts = described(&card).parts.into_iter().map(|it| (it.start, it.devices));
    assert_eq!(Vec::from_iter(parts), [(0, vec![]), (4, vec!["MIG-x".to_owned()])]);
    machine.mig("GPU-a", layout(&[(0, &[0])]));
    assert!(Nvidia::describe(&card).unwrap_err().contains("does not list all"));
}

#[test]
fn repeated_create_does_only_what_is_left() {
    let (machine, card) = card(layout(&[]));
    machine.mig_fails("create-compute-instance", Error::Failed("it crashed".into()));
    let outcomes = [(); 3].map(|()| Nvidia::create(&card, "3g.20gb", 4));
    assert_eq!(outcomes, [Err("it crashed".into()), Ok(()), Ok(())]);
    let compute = "GPU-a create-compute-instance 0";
    assert_eq!(machine.actions(), ["GPU-a create-gpu-instance 9 4", compute, compute]);
}

#[test]
fn remove_goes_from_the_inside_out_and_spares_another_profile_in_that_place() {
    let (machine, card) = card(layout(&[(0, &[0]), (4, &[0, 1])]));
    for (profile, start) in [("1g.5gb", 0), ("3g.20gb", 4), ("3g.20gb", 4)] {
        Nvidia::remove(&card, profile, start).unwrap();
    }
    assert_eq!(
        machine.actions(),
        [
            "GPU-a destroy-compute-instance 2 0",
            "GPU-a destroy-compute-instance 2 1",
            "GPU-a destroy-gpu-instance 2"
        ]
    );
}

#[test]
fn mode_is_left_pending_only_if_a_reset_is_all_that_it_needs() {
    let (machine, card) = card(layout(&[]));
    machine.mig_fails("set-mode", Error::NeedsReset);
    assert!(Nvidia::set_split(&card, true).unwrap_err().contains("hostler reset"));
    machine.mig_fails("set-mode", Error::InUse);
    assert!(Nvidia::set_split(&card, true).unwrap_err().contains("in use"));
    let [on, off] = ["GPU-a set-mode true", "GPU-a set-mode false"];
    assert_eq!(machine.actions(), [on, on, off]);
}
