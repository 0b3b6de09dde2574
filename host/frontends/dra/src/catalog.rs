//! Finds what the name of a slice's device stands for.

use hostler_core::partitions::{Card, Profile, Site};
use hostler_core::{Device, DeviceId};
use hostler_engine::NodeState;
use hostler_kubernetes::MANAGER;

use crate::names;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// A position in the inventory.
    Device(usize),
    /// A partition that is made on demand, and need not exist yet.
    Site { card: DeviceId, site: Site },
}

/// Looks only among Kubernetes' devices. Names are unique on the node, so no pool is needed.
pub fn locate(state: &NodeState, name: &str) -> Option<Target> {
    let inventory = state.ledger().inventory();
    let is_owned = |at: &usize| inventory.owner(*at) == Some(MANAGER);
    let mut owned = (0..inventory.devices().len()).filter(is_owned);
    if let Some(at) = owned.find(|&at| names::device(&inventory.devices()[at].id) == name) {
        return Some(Target::Device(at));
    }
    state.splittable().into_iter().find_map(|it| {
        let whole = &inventory.devices()[inventory.position(&it.id).filter(is_owned)?];
        let mut sites = sites(whole, it.card.as_ref()?).into_iter().map(|(_, site)| site);
        let site = sites.find(|site| names::site(&it.id, site) == name)?;
        Some(Target::Site { card: it.id, site })
    })
}

/// The partitions that a claim may ask for. The scheduler takes the first that fits, so the
/// smallest come first, and each fills the card from its end, where large ones cannot start.
pub fn sites<'a>(whole: &Device, card: &'a Card) -> Vec<(&'a Profile, Site)> {
    // A claim could not tell a part with the card's own resource from the whole card.
    let profiles =
        card.profiles.iter().filter(|it| it.devices == 1 && it.resource != whole.resource);
    let mut sites = Vec::from_iter(profiles.flat_map(|profile| {
        let site = move |&start| (profile, Site { profile: profile.name.clone(), start });
        profile.starts.iter().map(site)
    }));
    sites.sort_by_key(|(it, site)| (it.special, it.size, it.memory, u32::MAX - site.start));
    sites
}
