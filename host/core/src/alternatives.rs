//! The alternative ways in which a node could meet a request. They are worked out once, so that it
//! is cheap to ask whether a waiter fits.

mod making;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::fabric::{Fabric, GaveUp, Listing};
use crate::partitions::Change;
use crate::request::{resources_of, subjects};
use crate::{Amount, Demand, Holdings, Inventory, Offer, Request, Selector, WHOLE};

/// One way to read a request: how many devices of each resource.
type Plan<'a> = BTreeMap<&'a str, usize>;

/// One way to meet a request. Any choice from its offer meets the hard requirements too.
#[derive(Clone, Debug)]
pub(crate) struct Alternative {
    /// The number of its plan. Alternatives of one plan draw on the same resources.
    pub plan: usize,
    needs: Vec<Need>,
    /// The most that it can take.
    pub wants: Holdings,
    /// Set if there are too many linked sets to list. This alternative then stands for the unlisted
    /// ones, and searches for one on demand.
    fabric: Option<Arc<Fabric>>,
}

/// What an alternative needs of one resource.
#[derive(Clone, Debug)]
struct Need {
    count: usize,
    /// Ascending positions, each with the thousandths that the request takes of that device.
    candidates: Vec<(usize, u32)>,
    /// The devices that the request names.
    required: Vec<usize>,
    /// Whether the request's share and selector apply to this resource.
    subject: bool,
    /// The changes of cards that would bring further candidates, each with the thousandths that the
    /// request takes of those.
    makeable: Vec<(Arc<Change>, u32)>,
}

impl Need {
    /// The candidates that have enough room.
    fn open(&self, room: &impl Fn(usize) -> u32) -> impl Iterator<Item = (usize, u32)> {
        self.candidates.iter().copied().filter(move |&(at, takes)| room(at) >= takes)
    }

    fn positions(&self) -> impl Iterator<Item = usize> {
        self.candidates.iter().map(|&(at, _)| at)
    }

    fn fits(&self, room: &impl Fn(usize) -> u32) -> bool {
        if !self.makeable.is_empty() {
            return self.missing(room, &|_| true).is_some();
        }
        self.open(room).take(self.count).count() == self.count
            && self.required.iter().all(|named| self.open(room).any(|(at, _)| at == *named))
    }
}

impl Alternative {
    /// `room` gives the thousandths that can be had of a device.
    pub fn fits(&self, room: &impl Fn(usize) -> u32) -> bool {
        self.needs.iter().all(|need| need.fits(room))
            && self.fabric.as_ref().is_none_or(|fabric| self.search(fabric, room).is_some())
    }

    /// Narrows this alternative to one linked set that has room.
    fn search(&self, fabric: &Fabric, room: &impl Fn(usize) -> u32) -> Option<Self> {
        let open = self.subjects().flat_map(|need| need.open(room));
        let cards = self.subjects().flat_map(|need| need.open_cards(room));
        let open = BTreeSet::from_iter(open.map(|(at, _)| at).chain(cards));
        self.within(&fabric.find_among(|at| open.contains(&at))?)
    }

    /// Every device that this alternative could use.
    pub fn usable(&self) -> impl Iterator<Item = usize> {
        self.needs.iter().flat_map(|need| {
            let has_choice = need.count > need.required.len();
            let positions = need.positions();
            let positions = positions.filter(move |at| has_choice || need.required.contains(at));
            positions.chain(need.in_the_way())
        })
    }

    /// Every candidate, with the thousandths that the request takes of it and whether it is named.
    pub fn candidates(&self) -> impl Iterator<Item = (usize, u32, bool)> {
        self.needs.iter().flat_map(|need| {
            let own = need.candidates.iter();
            let own = own.map(|&(at, takes)| (at, takes, need.required.contains(&at)));
            own.chain(need.in_the_way().map(|at| (at, WHOLE, false)))
        })
    }

    /// Whether it would fit if the devices that the request names were free.
    pub fn lacks_only_named(&self, open: &impl Fn(usize) -> u32) -> bool {
        let named = |at: &usize| self.needs.iter().any(|need| need.required.contains(at));
        self.fits(&|at| if named(&at) { WHOLE } else { open(at) })
    }

    /// The devices that a waiter holds back. If a resource has enough `open` devices, that is as
    /// many as it needs. Otherwise it is every candidate, since any may be free first.
    pub fn holds_back(&self, open: &impl Fn(usize) -> u32) -> Vec<usize> {
        if let Some(fabric) = &self.fabric {
            let found = self.search(fabric, open);
            return found.map_or_else(|| self.usable().collect(), |it| it.holds_back(open));
        }
        let mut held_back = Vec::new();
        for need in &self.needs {
            if !need.makeable.is_empty() {
                held_back.extend(need.held_for_changes(open));
                continue;
            }
            let unnamed = |at: &usize| !need.required.contains(at);
            let free = Vec::from_iter(need.open(open).map(|(at, _)| at).filter(unnamed));
            match free.len().checked_sub(need.count - need.required.len()) {
                Some(spare) => held_back.extend(free[spare..].iter().chain(&need.required)),
                None => held_back.extend(need.positions()),
            }
        }
        held_back
    }

    pub fn offer(&self, request: &Request, room: &impl Fn(usize) -> u32) -> Option<Offer> {
        if self.needs_change() {
            return None;
        }
        if let Some(fabric) = &self.fabric {
            return self.search(fabric, room)?.offer(request, room);
        }
        let mut offer = Offer { options: request.options.clone(), ..Default::default() };
        for need in &self.needs {
            if !need.fits(room) {
                return None;
            }
            let most = need.open(room).map(|(_, takes)| takes).max().unwrap_or(WHOLE);
            // A policy is told only the largest share, so each candidate is shown with at least
            // that much free.
            let part_free = need.open(room).map(|(at, _)| (at, room(at).max(most)));
            offer.free.extend(part_free.filter(|&(_, free)| free < WHOLE));
            offer.demands.push(Demand {
                count: need.count,
                share: (most < WHOLE).then_some(most),
                candidates: need.open(room).map(|(at, _)| at).collect(),
                required: need.required.clone(),
            });
        }
        Some(offer)
    }

    /// A copy with only the candidates to `keep`, if those are still enough.
    fn narrowed(&self, keep: impl Fn(&Need, usize, u32) -> bool) -> Option<Self> {
        let narrow = |old: &Need| {
            let makeable = old.makeable.iter().filter(|(it, takes)| keep(old, it.card, *takes));
            let (required, makeable) = (old.required.clone(), makeable.cloned().collect());
            let mut need = Need { candidates: Vec::new(), required, makeable, ..*old };
            need.candidates.extend(old.candidates.iter().filter(|&&(at, n)| keep(old, at, n)));
            need.fits(&|_| WHOLE).then_some(need)
        };
        let needs = self.needs.iter().map(narrow).collect::<Option<_>>()?;
        Some(Self { plan: self.plan, needs, wants: Holdings::default(), fabric: None })
    }

    fn within(&self, set: &[usize]) -> Option<Self> {
        self.narrowed(|need, at, _| !need.subject || set.binary_search(&at).is_ok())
    }

    fn subjects(&self) -> impl Iterator<Item = &Need> {
        self.needs.iter().filter(|need| need.subject)
    }

    fn subject_candidates(&self) -> impl Iterator<Item = (usize, u32)> {
        self.subjects().flat_map(Need::with_cards)
    }

    fn by_numa_node(&self, inventory: &Inventory) -> Vec<Self> {
        let node = |at: usize| inventory.devices()[at].numa_node;
        // On a machine with a single NUMA node, no device names one.
        let single = (0..inventory.devices().len()).all(|at| node(at).is_none());
        let nodes = BTreeSet::from_iter(self.subject_candidates().map(|(at, _)| node(at)));
        let nodes = nodes.into_iter().filter(|one| single || one.is_some());
        nodes.filter_map(|one| self.narrowed(|_, at, _| node(at) == one)).collect()
    }

    fn by_linked_set(&self, inventory: &Inventory, select: &Selector) -> Result<Vec<Self>, GaveUp> {
        let quota = |need: &Need| (need.count, need.with_cards().map(|(at, _)| at).collect());
        let required = self.subjects().flat_map(|need| &need.required).copied().collect();
        let quotas = Vec::from_iter(self.subjects().map(quota));
        let regained = Vec::from_iter(self.changes().flat_map(|change| &change.links));
        let fabric = Fabric::new(inventory, select, &quotas, required, &regained);
        let Listing { sets, complete } = fabric.list()?;
        let mut alternatives = Vec::from_iter(sets.iter().filter_map(|set| self.within(set)));
        if !complete {
            let rest = self.narrowed(|need, at, _| !need.subject || fabric.could_include(at));
            alternatives.extend(rest.map(|rest| Self { fabric: Some(Arc::new(fabric)), ..rest }));
        }
        Ok(alternatives)
    }

    /// A number of bytes is a smaller share of a large card than of a small one, and a limit may
    /// allow only the smaller share.
    fn by_size(&self) -> Vec<Self> {
        let sizes = BTreeSet::from_iter(self.subject_candidates().map(|(_, takes)| takes));
        let up_to = |most| self.narrowed(|need, _, takes| !need.subject || takes <= most);
        sizes.into_iter().filter_map(up_to).collect()
    }

    fn with_wants(mut self, inventory: &Inventory) -> Self {
        for need in &self.needs {
            let own = need.candidates.iter().map(|&(at, takes)| (&inventory.devices()[at], takes));
            let made = need.makeable.iter().map(|(change, takes)| (&change.device, *takes));
            if let Some((device, takes)) = own.chain(made).max_by_key(|&(_, takes)| takes) {
                let most = Amount(need.count as u64 * u64::from(takes));
                self.wants.add(&device.resource, &device.class, most);
            }
            if let Some((card, each)) = need.most_of_a_card(inventory) {
                let most = Amount(need.count as u64 * each.0);
                self.wants.add_split(&card.resource, &card.class, most);
            }
        }
        self
    }
}

impl Request {
    /// The devices from which it can be met, if those that are `usable` are enough.
    pub fn offer(&self, inventory: &Inventory, usable: impl Fn(usize) -> bool) -> Option<Offer> {
        let room = |at| if usable(at) { WHOLE } else { 0 };
        self.alternatives(inventory, &room).first()?.offer(self, &room)
    }

    /// `capacity` gives the thousandths of a device that could ever be had.
    pub(crate) fn alternatives(
        &self,
        inventory: &Inventory,
        capacity: &impl Fn(usize) -> u32,
    ) -> Vec<Alternative> {
        self.search_alternatives(inventory, capacity).unwrap_or_default()
    }

    /// Like `alternatives`, but fails if the search gave up before it found any.
    pub(crate) fn search_alternatives(
        &self,
        inventory: &Inventory,
        capacity: &impl Fn(usize) -> u32,
    ) -> Result<Vec<Alternative>, GaveUp> {
        self.search_with_changes(inventory, capacity, &[])
    }

    /// Like `search_alternatives`, with the devices that these changes would bring as well.
    pub(crate) fn search_with_changes(
        &self,
        inventory: &Inventory,
        capacity: &impl Fn(usize) -> u32,
        changes: &[Arc<Change>],
    ) -> Result<Vec<Alternative>, GaveUp> {
        let plans = self.plans(inventory, changes).into_iter().enumerate();
        let mut alternatives = Vec::from_iter(plans.filter_map(|(number, plan)| {
            let needs = self.needs(&plan, inventory, capacity, changes)?;
            Some(Alternative { plan: number, needs, wants: Holdings::default(), fabric: None })
        }));
        // A request for no device has one alternative, which no requirement rules out.
        if alternatives.iter().all(|alternative| !alternative.needs.is_empty()) {
            if self.select.same_numa {
                let split = alternatives.iter().flat_map(|it| it.by_numa_node(inventory));
                alternatives = split.collect();
            }
            if self.part.is_some() {
                alternatives = alternatives.iter().flat_map(Alternative::by_size).collect();
            }
            if !inventory.on_demand().is_empty() {
                let both = |it: Alternative| it.with_fixed_parts(inventory).into_iter().chain([it]);
                alternatives = alternatives.into_iter().flat_map(both).collect();
            }
            if self.select.needs_links() {
                let searches = Vec::from_iter(
                    alternatives.iter().map(|it| it.by_linked_set(inventory, &self.select)),
                );
                let gave_up = searches.iter().any(Result::is_err);
                alternatives = searches.into_iter().flatten().flatten().collect();
                if gave_up && alternatives.is_empty() {
                    return Err(GaveUp);
                }
            }
        }
        Ok(alternatives.into_iter().map(|it| it.with_wants(inventory)).collect())
    }

    fn needs(
        &self,
        plan: &Plan<'_>,
        inventory: &Inventory,
        capacity: &impl Fn(usize) -> u32,
        changes: &[Arc<Change>],
    ) -> Option<Vec<Need>> {
        if making::compete(plan.keys().copied(), inventory, changes) {
            return None;
        }
        let devices = inventory.devices();
        let named: Vec<usize> =
            self.devices.iter().map(|id| inventory.position(id)).collect::<Option<_>>()?;
        let is_subject = subjects(devices.iter().filter(|d| plan.contains_key(&*d.resource)));
        let takes = |at: usize| match self.part {
            _ if !self.may_have(&devices[at]) => None,
            _ if !is_subject(&devices[at]) => Some(WHOLE),
            _ if !self.select.takes(inventory, at) => None,
            Some(part) => inventory.share_for(at, part),
            None => Some(WHOLE),
        };
        let need = |(&resource, &count): (&&str, &usize)| {
            let is_of_resource = |at: &usize| devices[*at].resource == resource;
            let candidate = |at| Some((at, takes(at).filter(|&takes| takes <= capacity(at))?));
            let candidates: Vec<_> =
                (0..devices.len()).filter(is_of_resource).filter_map(candidate).collect();
            let required = Vec::from_iter(named.iter().copied().filter(is_of_resource));
            let is_wanted = |change: &&Arc<Change>| {
                change.device.resource == resource
                    && (count > required.len() || (change.joins && required.contains(&change.card)))
            };
            let makeable = Vec::from_iter(changes.iter().filter(is_wanted).filter_map(|it| {
                let takes = match it.joins {
                    true => takes(it.card),
                    false if !self.may_have(&it.device) => None,
                    false if is_subject(&it.device) => self.takes_new_part(inventory, it),
                    false => Some(WHOLE),
                };
                Some((it.clone(), takes?))
            }));
            let first = candidates.first().map(|&(at, _)| &devices[at]);
            let subject = is_subject(first.or(makeable.first().map(|(it, _)| &it.device))?);
            let need = Need { count, candidates, required, subject, makeable };
            need.fits(capacity).then_some(need)
        };
        plan.iter().map(need).collect()
    }

    /// Each way to give every key one resource, in the inventory's order.
    fn plans<'a>(&self, inventory: &'a Inventory, changes: &'a [Arc<Change>]) -> Vec<Plan<'a>> {
        let mut plans = vec![Plan::new()];
        for (key, count) in self.counts() {
            let made = changes.iter().map(|change| &change.device);
            let resources = resources_of(inventory.devices().iter().chain(made), key);
            let with = |plan: &Plan<'a>, resource: &'a str| {
                let mut plan = plan.clone();
                *plan.entry(resource).or_default() += count;
                plan
            };
            plans = plans.iter().flat_map(|p| resources.iter().map(|r| with(p, r))).collect();
        }
        let mut counted = Plan::new();
        for device in self.devices.iter().filter_map(|id| inventory.get(id)) {
            if self.resources.keys().any(|key| device.answers_to(key)) {
                *counted.entry(&device.resource).or_default() += 1;
            } else {
                plans.iter_mut().for_each(|plan| *plan.entry(&device.resource).or_default() += 1);
            }
        }
        plans.retain(|plan| counted.iter().all(|(resource, n)| plan.get(resource) >= Some(n)));
        plans
    }
}
