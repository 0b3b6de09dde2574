//! Keeps drains, faults, leases and clean-ups with a device when a plugin's upgrade changes its id.

use std::collections::{BTreeMap, BTreeSet};

use hostler_core::{
    Allocation, DeviceId, Drain, Event, EventDetails, HealthRecord, Inventory, Lease, LeaseId,
    Refusal, Request,
};
use hostler_linux::boot;

use super::{Devices, Discovered, Unclean};
use crate::journal::Journal;
use crate::plugins::locations::{Locations, Renamings};
use crate::store::{self, Store};

impl Devices {
    /// Moves all that is known of devices to their new ids. It is stored in one commit with
    /// `save_more`. `owed` are further clean-ups, and `excluded` is `devices.exclude`.
    pub(crate) fn rename(
        &mut self,
        (locations, renamings): &(Locations, Renamings),
        owed: BTreeMap<DeviceId, (LeaseId, Allocation)>,
        excluded: &[String],
        inventory: &Inventory,
        journal: &mut Journal,
        save_more: impl FnOnce(&Store) -> Result<(), store::Error>,
    ) -> Result<(), Refusal> {
        let touched = BTreeSet::from_iter(renamings.keys().chain(renamings.values().flatten()));
        let successors = self.discovered.successors(renamings, locations);
        let mut drains = moved(&self.drains, &successors, |_, _| {});
        drains.extend(exclusions(excluded, renamings, inventory));
        let records = moved(&self.health.records, &successors, keep_worst);
        let mut unclean = Unclean(moved(&self.unclean.0, &successors, |_, _| {}));
        unclean.0.extend(owed);
        unclean.0.iter_mut().for_each(|(id, (_, held))| held.id = id.clone());

        let event = |(old, new): (&DeviceId, &Vec<DeviceId>)| {
            let details = EventDetails::DeviceRenamed { ids: new.clone() };
            Event::new(old.as_str(), details).on(new.iter().chain([old]))
        };
        journal.commit(&Vec::from_iter(renamings.iter().map(event)), |store| {
            for &id in &touched {
                store.forget_health_records(id)?;
                for (source, record) in records.get(id).into_iter().flatten() {
                    store.save_health_record(id, source, record)?;
                }
            }
            store.set_drains(&drains)?;
            unclean.save(store)?;
            rename_submissions(store, renamings)?;
            store.set_json_fact(Discovered::LOCATIONS, locations)?;
            save_more(store)
        })?;
        (self.drains, self.health.records, self.unclean) = (drains, records, unclean);
        self.discovered.times_renamed += 1;
        self.recheck(|id| touched.contains(id));
        Ok(())
    }
}

/// Drains the devices that `devices.exclude` names by an id which no longer means them.
fn exclusions(
    names: &[String],
    renamings: &Renamings,
    inventory: &Inventory,
) -> Vec<(DeviceId, Drain)> {
    let excluded = BTreeSet::from_iter(names.iter().flat_map(|name| inventory.all_named(name)));
    let is_open = |id: &&DeviceId| inventory.position(id).is_some_and(|at| !excluded.contains(&at));
    let mut drains = Vec::new();
    for (old, new) in renamings {
        if names.iter().any(|name| name == old.as_str()) {
            let note = Some(format!("devices.exclude names it by its former id, {old}"));
            let drain = Drain { user: "hostler".into(), note, since: boot::wall_clock() };
            drains.extend(new.iter().filter(is_open).map(|id| (id.clone(), drain.clone())));
        }
    }
    drains
}

/// Moves all entries at once, since ids may be exchanged. `merge` joins two that meet.
fn moved<T: Clone>(
    entries: &BTreeMap<DeviceId, T>,
    renamings: &Renamings,
    merge: impl Fn(&mut T, &T),
) -> BTreeMap<DeviceId, T> {
    let mut after = BTreeMap::new();
    for (old, entry) in entries {
        for id in renamings.get(old).map_or(std::slice::from_ref(old), Vec::as_slice) {
            let place = after.entry(id.clone());
            place.and_modify(|there| merge(there, entry)).or_insert_with(|| entry.clone());
        }
    }
    after
}

fn keep_worst(kept: &mut BTreeMap<String, HealthRecord>, other: &BTreeMap<String, HealthRecord>) {
    for (source, record) in other {
        let record = match kept.remove(source) {
            Some(first) => first.join(record.clone()),
            None => record.clone(),
        };
        kept.insert(source.clone(), record);
    }
}

/// Follows the devices that a request names, and those that admission has left it.
fn rename_request(request: &mut Request, renamings: &Renamings) {
    let now = |id: &DeviceId| renamings.get(id).cloned().unwrap_or_else(|| vec![id.clone()]);
    request.devices = request.devices.iter().flat_map(now).collect();
    request.restrictions.iter_mut().for_each(|it| it.rename(now));
}

/// Submitted jobs get their leases from the stored requests.
fn rename_submissions(store: &Store, renamings: &Renamings) -> Result<(), store::Error> {
    for mut submission in store.open_submissions()? {
        let before = submission.request.clone();
        rename_request(&mut submission.request, renamings);
        if submission.request != before {
            store.update_submission(&submission)?;
        }
    }
    Ok(())
}

/// Returns the lease under the new ids, and the clean-ups that its teardown will no longer do.
///
/// An external lease keeps the ids that its manager knows. A lease whose device was split or joined
/// with another keeps its ids too. Both go on holding the hardware by its nodes.
pub(crate) fn rename_lease(
    lease: &Lease,
    renamings: &Renamings,
    inventory: &Inventory,
) -> (Lease, BTreeMap<DeviceId, (LeaseId, Allocation)>) {
    let (mut renamed, mut owed) = (lease.clone(), BTreeMap::new());
    rename_request(&mut renamed.request, renamings);
    let Some(grant) = &mut renamed.grant else { return (renamed, owed) };
    // A granted lease's request keeps the ids that its user gave.
    renamed.request.devices.clone_from(&lease.request.devices);
    for held in &mut grant.devices {
        let Some(successors) = renamings.get(&held.id) else { continue };
        let is_alone = |id| renamings.values().flatten().filter(|other| *other == id).count() == 1;
        let only = match &successors[..] {
            [id] if is_alone(id) && !lease.is_external() => inventory.get(id),
            _ => None,
        };
        // A lease that is ending may be cleaning up under the old id at this moment.
        let is_missed = only.is_none() || lease.outcome.is_some();
        if is_missed && held.steps.clean_up && lease.within.is_none() {
            owed.extend(successors.iter().map(|id| (id.clone(), (lease.id, held.clone()))));
        }
        if let Some(device) = only {
            (held.id, held.parent) = (device.id.clone(), device.parent.clone());
        }
    }
    (renamed, owed)
}
