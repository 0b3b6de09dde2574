//! Makes the parts that a cluster manager has chosen, and removes them once their leases have gone.
//!
//! A manager's scheduler counts a card's slots itself, so a part goes exactly where it says.

use std::sync::Arc;

use hostler_core::DeviceId;
use hostler_core::partitions::{Card, Part, Site, Step};

use super::{Plan, Progress};
use crate::NodeState;
use crate::devices::partitions::Want;

/// A wish for one part of a card, or for the whole card. It lasts until it is dropped, and from
/// then on only a lease keeps the part.
pub struct Loan(Arc<Want>);

/// Asks for the part at `site`, or without one for the whole card.
pub fn borrow(state: &mut NodeState, card: &DeviceId, site: Option<Site>) -> Loan {
    let want = Arc::new(Want { card: card.clone(), site });
    let partitions = &mut state.devices.partitions;
    partitions.wants.retain(|it| it.strong_count() > 0);
    partitions.wants.push(Arc::downgrade(&want));
    partitions.wake.notify_one();
    Loan(want)
}

impl Loan {
    /// The devices that were asked for, or why they do not exist yet.
    pub fn devices(&self, state: &NodeState) -> Result<Vec<DeviceId>, Progress> {
        let (Want { card: id, site }, partitions) = (&*self.0, &state.devices.partitions);
        let is_on_demand = state.on_demand_ids().contains(id);
        let card = partitions.descriptions.get(id).map(|it| it.card.as_ref());
        match (site, card) {
            (None, _) if !is_on_demand => return Ok(vec![id.clone()]),
            (None, Some(card)) if card.is_none_or(Card::is_whole) => return Ok(vec![id.clone()]),
            (Some(site), Some(Some(card))) => {
                // During a change, the description may still have a part that has gone.
                let is_listed = |id| state.ledger().inventory().get(id).is_some();
                if let Some(part) = card.part(site).filter(|it| !it.devices.is_empty())
                    && part.devices.iter().all(is_listed)
                {
                    return Ok(part.devices.clone());
                }
            }
            _ => {}
        }
        if !is_on_demand {
            return Err(Progress::Failed("the card is not split on demand any more".into()));
        }
        let in_the_way = card.flatten().and_then(|card| {
            let steps = card.steps_to(site.as_ref(), &partitions.made(id)).ok()?;
            Some(card.in_the_way(id, &steps))
        });
        if let Some(drained) = drained(state, id, &in_the_way.unwrap_or_default()) {
            return Err(Progress::Failed(format!("{} is drained", state.card_label(drained))));
        }
        Err(partitions.progress.get(id).cloned().unwrap_or(Progress::Changing))
    }
}

/// A drained card is left as it is, and a part's drain would be forgotten together with the part.
fn drained<'a>(
    state: &NodeState,
    card: &'a DeviceId,
    devices: &'a [DeviceId],
) -> Option<&'a DeviceId> {
    [card].into_iter().chain(devices).find(|id| state.devices.drain_of(id).is_some())
}

/// Has the task look again at each card that has a part to be made or given back.
pub(super) fn unsettle(state: &mut NodeState) {
    let partitions = &state.devices.partitions;
    let settled = partitions.descriptions.iter().filter(|(_, it)| it.is_settled);
    let due = settled.map(|(id, _)| id).filter(|id| plan(state, id).is_some());
    for id in Vec::from_iter(due.cloned()) {
        state.devices.partitions.descriptions.entry(id).and_modify(|it| it.is_settled = false);
    }
}

/// The next change of a card without a layout. A wish that can be met comes first, then
/// a part to give back, and last a wish that has to wait.
pub(super) fn plan(state: &NodeState, id: &DeviceId) -> Option<Plan> {
    let partitions = &state.devices.partitions;
    let record = partitions.records.get(id);
    let wants = partitions.wants.iter().filter_map(|it| it.upgrade());
    let wants = Vec::from_iter(wants.filter(|it| it.card == *id));
    if partitions.layout(id).is_some()
        || wants.is_empty() && record.is_none_or(|it| it.lent.is_empty())
    {
        return None;
    }
    let (card, made) = (partitions.card(id)?, partitions.made(id));
    let is_wanted = |site: Option<&Site>| wants.iter().any(|it| it.site.as_ref() == site);
    let is_free = |devices: &[DeviceId]| {
        state.users_of(devices).is_none() && state.why_not_to_change(id, devices).is_none()
    };
    // Two wishes that exclude each other must not take turns at undoing each other's change.
    let undoes_another = |step: &Step| match step {
        Step::Remove(site) => is_wanted(Some(site)) && card.shows(&Step::Create(site.clone())),
        _ => card.is_whole() && is_wanted(None),
    };
    let mut blocked = None;
    if state.on_demand_ids().contains(id) {
        for want in &wants {
            match card.steps_to(want.site.as_ref(), &made) {
                Ok(steps) if steps.is_empty() || steps.iter().any(undoes_another) => {}
                Ok(steps) => {
                    let in_the_way = card.in_the_way(id, &steps);
                    if drained(state, id, &in_the_way).is_some() {
                        continue;
                    }
                    if is_free(&in_the_way) {
                        return Some(Ok((steps, in_the_way)));
                    }
                    blocked.get_or_insert(Ok((steps, in_the_way)));
                }
                Err(why) => drop(blocked.get_or_insert(Err(why))),
            }
        }
    }
    let is_spare = |part: &&Part| {
        record.is_some_and(|it| it.lent.contains(&part.site))
            && made.contains(&part.site)
            && !is_wanted(Some(&part.site))
            && is_free(&part.devices)
            && drained(state, id, &part.devices).is_none()
    };
    let spare = card.parts.iter().find(is_spare);
    spare.map(|it| Ok((vec![Step::Remove(it.site.clone())], it.devices.clone()))).or(blocked)
}
