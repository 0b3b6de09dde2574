//! How cards are split into parts, and where a part should go.
//!
//! A card is a row of equal slots, and a part takes some that are next to each other.

mod changes;
mod layout;
mod plan;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::BTreeMap;
use std::fmt;

pub(crate) use changes::Change;
pub use changes::{Aim, OnDemand};
pub use layout::{InvalidLayout, Layout, is_profile_name};
pub use plan::Unplaceable;
use serde::{Deserialize, Serialize};

use crate::DeviceId;

/// A set of slots, with one bit for each.
pub(crate) type Slots = u64;

/// The fields are documented in `wit/partitioning.wit`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    pub name: String,
    pub resource: String,
    pub class: String,
    pub devices: u32,
    pub memory: Option<u64>,
    pub size: u32,
    pub starts: Vec<u32>,
    pub most: u32,
    pub special: bool,
}

/// What a part is known by: its profile and its first slot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Site {
    pub profile: String,
    pub start: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub site: Site,
    /// Empty if it is only half made.
    pub devices: Vec<DeviceId>,
}

/// A plugin's checked description of a card. Every placement lies within the slots, every part has
/// a known profile, and no two parts overlap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    pub slots: u32,
    pub profiles: Vec<Profile>,
    /// `None` if the card has no mode to change.
    pub split: Option<bool>,
    pub parts: Vec<Part>,
}

/// One call that changes a card.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    SetSplit(bool),
    Create(Site),
    Remove(Site),
}

impl Profile {
    /// The slots that it takes from `start`.
    pub fn slots_at(&self, start: u32) -> Slots {
        (Slots::MAX >> (Slots::BITS - self.size)) << start
    }

    fn site(&self, start: u32) -> Site {
        Site { profile: self.name.clone(), start }
    }
}

impl Card {
    pub const MOST_SLOTS: u32 = Slots::BITS;

    pub fn profile(&self, name: &str) -> Option<&Profile> {
        self.profiles.iter().find(|profile| profile.name == name)
    }

    pub fn part(&self, site: &Site) -> Option<&Part> {
        self.parts.iter().find(|part| part.site == *site)
    }

    pub fn is_whole(&self) -> bool {
        self.parts.is_empty() && self.split != Some(true)
    }

    /// Whether the card is as a step should have left it.
    pub fn shows(&self, step: &Step) -> bool {
        match step {
            Step::SetSplit(split) => self.split == Some(*split),
            Step::Create(site) => self.part(site).is_some_and(|part| !part.devices.is_empty()),
            Step::Remove(site) => self.part(site).is_none(),
        }
    }

    /// Whether a step turns the whole card into parts or back, so that nothing may have it open.
    pub fn changes_mode(&self, step: &Step) -> bool {
        match step {
            Step::SetSplit(_) => true,
            Step::Create(site) => {
                self.split.is_none() && (self.parts.is_empty() || self.is_mode(site))
            }
            Step::Remove(_) => self.split.is_none() && self.parts.len() == 1,
        }
    }

    /// The devices that must be free for these steps. `id` is the card's own.
    pub fn in_the_way(&self, id: &DeviceId, steps: &[Step]) -> Vec<DeviceId> {
        let touched = steps.iter().fold(0, |slots, step| match step {
            Step::Create(site) | Step::Remove(site) => slots | self.slots_of(site),
            Step::SetSplit(_) => Slots::MAX,
        });
        let removed = self.parts.iter().filter(|it| self.slots_of(&it.site) & touched != 0);
        let own = (self.is_whole() && !steps.is_empty()).then_some(id);
        removed.flat_map(|part| &part.devices).chain(own).cloned().collect()
    }

    /// Whether a part is in fact a mode of the whole card, which another such part replaces.
    fn is_mode(&self, site: &Site) -> bool {
        self.split.is_none() && self.profile(&site.profile).is_some_and(|it| it.size == self.slots)
    }

    fn slots_of(&self, site: &Site) -> Slots {
        self.profile(&site.profile).map_or(0, |profile| profile.slots_at(site.start))
    }

    fn slots_under<'a>(&self, parts: impl IntoIterator<Item = &'a Part>) -> Slots {
        parts.into_iter().fold(0, |slots, part| slots | self.slots_of(&part.site))
    }

    /// The placements that become impossible when `more` is taken as well as `taken`. It gives each
    /// size with a count, the largest size first, so the least loss keeps large parts possible.
    fn loss(&self, taken: Slots, more: Slots) -> Vec<(u32, usize)> {
        let mut lost = BTreeMap::new();
        for profile in &self.profiles {
            for slots in profile.starts.iter().map(|&start| profile.slots_at(start)) {
                if slots & taken == 0 && slots & more != 0 {
                    *lost.entry(profile.size).or_default() += 1;
                }
            }
        }
        lost.into_iter().rev().collect()
    }

    /// The steps that remove some parts and make others, with the change of mode that this needs.
    fn steps(&self, mut remove: Vec<Site>, split: bool, create: Vec<Site>) -> Vec<Step> {
        // Such a card may be unable to be whole in between.
        if create.iter().any(|site| self.is_mode(site)) {
            remove.retain(|site| !self.is_mode(site));
        }
        let mode = (self.split == Some(!split)).then_some(Step::SetSplit(split));
        let removals = remove.into_iter().map(Step::Remove);
        removals.chain(mode).chain(create.into_iter().map(Step::Create)).collect()
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at slot {}", self.profile, self.start)
    }
}

/// The text is worded to follow "cannot".
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SetSplit(true) => f.write_str("split the card"),
            Self::SetSplit(false) => f.write_str("make the card whole"),
            Self::Create(site) => write!(f, "make {site}"),
            Self::Remove(site) => write!(f, "remove {site}"),
        }
    }
}
