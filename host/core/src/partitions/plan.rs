//! Works out the steps that give a card a layout.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::{Card, Layout, Part, Profile, Site, Slots, Step};
use crate::and_list;

/// Bounds the search on a card with very many slots. Today's cards need a few hundred.
const MOST_TRIES: usize = 20_000;

/// Why a card cannot have a layout.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unplaceable {
    #[error("it has no profile {name}, only {known}")]
    UnknownProfile { name: String, known: String },
    #[error("it cannot have {0}")]
    UnknownSite(Site),
    #[error("it can have at most {most} of {name}")]
    TooMany { name: String, most: u32 },
    #[error("those parts take {needed} slots, and it has {slots}")]
    TooLarge { needed: u32, slots: u32 },
    #[error("those parts do not fit together, because {0}")]
    Overlap(String),
    #[error("Hostler did not make {0}, and removes only its own parts; use the vendor's tool")]
    Foreign(String),
}

/// The busy parts that are removed, all parts that are removed, and the placements that are lost.
type Cost = (usize, usize, Vec<(u32, usize)>);

struct Search<'a> {
    card: &'a Card,
    /// One entry for each part to place, with its starts in the order in which to try them.
    wanted: Vec<(&'a Profile, Vec<u32>)>,
    /// The parts that may be removed, and whether each is busy.
    own: Vec<(&'a Site, bool)>,
    chosen: Vec<Site>,
    best: Option<(Cost, Vec<Site>)>,
    tries: usize,
}

impl Card {
    /// The steps to a layout. Only parts that are `ours` are removed. Any other part counts towards
    /// the layout if that has its profile, and otherwise stays beside it.
    ///
    /// Among the ways to place the layout, this takes the one that removes the fewest busy parts,
    /// then the fewest parts, and then leaves room for the largest.
    pub fn plan(
        &self,
        layout: &Layout,
        ours: &BTreeSet<Site>,
        is_busy: impl Fn(&Part) -> bool,
    ) -> Result<Vec<Step>, Unplaceable> {
        let wanted = self.profiles_in(layout)?;
        let (own, foreign): (Vec<_>, Vec<_>) =
            self.parts.iter().partition(|part| ours.contains(&part.site));
        let own = Vec::from_iter(own.into_iter().map(|part| (&part.site, is_busy(part))));
        let placed = self.place(&wanted, own.clone(), &foreign);
        let Some(sites) = placed.filter(|_| !layout.is_whole() || foreign.is_empty()) else {
            return Err(self.explain(&wanted, &foreign));
        };
        let remove = own.into_iter().map(|(site, _)| site).filter(|site| !sites.contains(site));
        let remove = remove.cloned().collect();
        let create = sites.into_iter().filter(|site| !self.shows(&Step::Create(site.clone())));
        Ok(self.steps(remove, !layout.is_whole(), create.collect()))
    }

    /// The steps to the part at exactly this site, or without one to a whole card. Only parts that
    /// are `ours` and in the way are removed.
    pub fn steps_to(
        &self,
        site: Option<&Site>,
        ours: &BTreeSet<Site>,
    ) -> Result<Vec<Step>, Unplaceable> {
        if let Some(site) = site {
            if self.shows(&Step::Create(site.clone())) {
                return Ok(Vec::new());
            }
            if self.profile(&site.profile).is_none_or(|it| !it.starts.contains(&site.start)) {
                return Err(Unplaceable::UnknownSite(site.clone()));
            }
        }
        let slots = site.map_or(Slots::MAX, |site| self.slots_of(site));
        let sites = self.parts.iter().map(|part| &part.site);
        let remove = Vec::from_iter(sites.filter(|it| self.slots_of(it) & slots != 0).cloned());
        if remove.iter().any(|it| !ours.contains(it)) {
            let foreign = remove.iter().filter(|it| !ours.contains(it));
            return Err(Unplaceable::Foreign(and_list(foreign)));
        }
        Ok(self.steps(remove, site.is_some(), Vec::from_iter(site.cloned())))
    }

    /// A layout's profiles with their counts, the largest first.
    fn profiles_in(&self, layout: &Layout) -> Result<Vec<(&Profile, u32)>, Unplaceable> {
        let mut wanted = Vec::new();
        for (name, &count) in &layout.0 {
            let profile = self.profile(name).ok_or_else(|| Unplaceable::UnknownProfile {
                name: name.clone(),
                known: and_list(self.profiles.iter().map(|it| &it.name)),
            })?;
            if count > profile.most {
                return Err(Unplaceable::TooMany { name: name.clone(), most: profile.most });
            }
            wanted.push((profile, count));
        }
        let needed = wanted.iter().map(|(profile, count)| profile.size * count).sum();
        if needed > self.slots {
            return Err(Unplaceable::TooLarge { needed, slots: self.slots });
        }
        wanted.sort_by_key(|(profile, _)| Reverse(profile.size));
        Ok(wanted)
    }

    /// The sites of the wanted parts that the `foreign` ones do not supply.
    fn place<'a>(
        &'a self,
        wanted: &[(&'a Profile, u32)],
        own: Vec<(&'a Site, bool)>,
        foreign: &[&Part],
    ) -> Option<Vec<Site>> {
        let mut to_place = Vec::new();
        for &(profile, count) in wanted {
            let theirs = || foreign.iter().filter(|part| part.site.profile == profile.name);
            let usable = theirs().filter(|part| !part.devices.is_empty()).count();
            let missing = (count as usize).saturating_sub(usable);
            if missing > 0 && missing + theirs().count() > profile.most as usize {
                return None;
            }
            // The parts that exist come first, so that even a search that is cut short keeps them.
            let mut starts = profile.starts.clone();
            let busy = |start| own.iter().find(|it| *it.0 == profile.site(start)).map(|it| it.1);
            starts.sort_by_key(|&start| Reverse(busy(start)));
            to_place.extend(std::iter::repeat_n((profile, starts), missing));
        }
        let mut search =
            Search { card: self, wanted: to_place, own, chosen: Vec::new(), best: None, tries: 0 };
        search.extend(self.slots_under(foreign.iter().copied()), 0);
        search.best.map(|(_, sites)| sites)
    }

    fn explain(&self, wanted: &[(&Profile, u32)], foreign: &[&Part]) -> Unplaceable {
        if self.place(wanted, Vec::new(), &[]).is_some() {
            return Unplaceable::Foreign(and_list(foreign.iter().map(|part| &part.site)));
        }
        let rule = |(profile, _): &(&Profile, u32)| {
            let starts = Vec::from_iter(profile.starts.iter().map(u32::to_string)).join(" or ");
            format!("{} takes {} from slot {starts}", profile.name, profile.size)
        };
        Unplaceable::Overlap(and_list(wanted.iter().map(rule)))
    }
}

impl Search<'_> {
    /// Places the next part at each of its starts, leaving out the first `skipped`.
    fn extend(&mut self, taken: Slots, skipped: usize) {
        let depth = self.chosen.len();
        let Some((profile, starts)) = self.wanted.get(depth).cloned() else {
            return self.consider(taken);
        };
        // Equal parts take their starts in order, so that no set of sites is tried twice.
        let repeats = self.wanted.get(depth + 1).is_some_and(|(next, _)| next.name == profile.name);
        for (number, start) in starts.into_iter().enumerate().skip(skipped) {
            let slots = profile.slots_at(start);
            if slots & taken == 0 && self.tries < MOST_TRIES {
                self.tries += 1;
                self.chosen.push(profile.site(start));
                self.extend(taken | slots, if repeats { number + 1 } else { 0 });
                self.chosen.pop();
            }
        }
    }

    fn consider(&mut self, taken: Slots) {
        let removed = || self.own.iter().filter(|(site, _)| !self.chosen.contains(site));
        let busy = removed().filter(|(_, busy)| *busy).count();
        let cost = (busy, removed().count(), self.card.loss(0, taken));
        if self.best.as_ref().is_none_or(|(best, _)| cost < *best) {
            self.best = Some((cost, self.chosen.clone()));
        }
    }
}
