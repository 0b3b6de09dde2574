//! Checks the description of a card that can be split.
//!
//! Any flaw fails the whole answer, because the slots of a part that was left out would seem free.

use std::collections::BTreeSet;

use hostler_core::partitions::{Card, Part, Profile, Site, is_profile_name};
use hostler_core::{DeviceId, Value};

use super::at_most;
use super::device::{Flaws, attributes, is_resource, is_word};
use crate::Violation;
use crate::text::sanitised;
use crate::wit::partitioning;

const MAX_PROFILES: usize = 64;
const MAX_DEVICES: u32 = 64;

fn require(ok: bool, flaw: impl FnOnce() -> String) -> Result<(), Violation> {
    if ok { Ok(()) } else { Err(Violation::Card(sanitised(&flaw()))) }
}

pub(crate) fn card(answer: partitioning::Card, id: &DeviceId) -> Result<Card, Violation> {
    let partitioning::Card { slots, profiles, split, parts, .. } = answer;
    let most = Card::MOST_SLOTS;
    require((1..=most).contains(&slots), || format!("it has {slots} slots, not 1 to {most}"))?;
    at_most(MAX_PROFILES, "profiles", profiles.len())?;
    at_most(slots as usize, "parts", parts.len())?;
    require(split != Some(false) || parts.is_empty(), || "it has parts, but is not split".into())?;

    let mut card = Card { slots, profiles: Vec::new(), split, parts: Vec::new() };
    for raw in profiles {
        require(card.profile(&raw.name).is_none(), || format!("it has {} twice", raw.name))?;
        card.profiles.push(profile(raw, slots)?);
    }
    let (mut taken, mut ids) = (0, BTreeSet::from([id.clone()]));
    for partitioning::Part { profile, start, devices } in parts {
        let site = Site { profile, start };
        let profile = card.profile(&site.profile).filter(|it| it.starts.contains(&start));
        let slots = profile.map_or(0, |profile| profile.slots_at(start));
        require(slots != 0, || format!("its profiles do not allow {site}"))?;
        require(slots & taken == 0, || format!("{site} overlaps another part"))?;
        taken |= slots;
        at_most(MAX_DEVICES as usize, "devices of one part", devices.len())?;
        let parsed = Vec::from_iter(devices.iter().filter_map(|id| id.parse::<DeviceId>().ok()));
        let are_new =
            parsed.len() == devices.len() && parsed.iter().all(|id| ids.insert(id.clone()));
        require(are_new, || format!("{site} has a device whose id is invalid or taken"))?;
        card.parts.push(Part { site, devices: parsed });
    }
    card.parts.sort_by_key(|part| part.site.start);
    Ok(card)
}

fn profile(raw: partitioning::Profile, slots: u32) -> Result<Profile, Violation> {
    let partitioning::Profile {
        name, resource, class, devices, memory, size, starts, most, ..
    } = raw;
    require(is_profile_name(&name), || format!("\"{name}\" is not a profile's name like 1g.10gb"))?;
    let rule = |ok, flaw: &str| require(ok, || format!("the profile {name} {flaw}"));
    rule(is_resource(&resource), "has no resource like example.com/gpu")?;
    rule(is_word(&class), "has no class like gpu")?;
    rule((1..=MAX_DEVICES).contains(&devices), "does not become 1 to 64 devices")?;
    let is_within = |start: &u32| start.checked_add(size).is_some_and(|end| end <= slots);
    rule((1..=slots).contains(&size) && starts.iter().all(is_within), "does not fit the slots")?;
    let starts = Vec::from_iter(BTreeSet::from_iter(starts));
    let mut flaws = Flaws(None);
    let special = attributes(raw.attributes, &mut flaws).get("special") == Some(&Value::Flag(true));
    rule(flaws.0.is_none(), "has an invalid attribute")?;
    let most = most.min(starts.len() as u32);
    Ok(Profile { name, resource, class, devices, memory, size, starts, most, special })
}
