//! Says why a request can never be met.

use std::collections::BTreeSet;

use crate::request::{amount, resources_of, subjects};
use crate::{Device, Inventory, Portion, Request, Selector, WHOLE, and_list, bytes};

/// No amount of waiting would meet the request, as far as can be told.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot lease {request}: {cause}")]
pub struct Impossible {
    /// The request, in words.
    pub request: String,
    pub cause: String,
    /// A search gave up, so a set that would do may exist.
    pub undecided: bool,
}

/// A device that a request may draw on, with why it cannot be leased if it cannot.
type Member<'a> = (&'a Device, Option<String>);

/// How many devices that are out of use a sentence names.
const NAMED: usize = 3;

impl Impossible {
    pub(crate) fn undecided(request: &Request, inventory: &Inventory) -> Self {
        let cause = "the search for a linked set gave up, so there may still be one; name some of \
                     its devices with --device, or ask for fewer";
        Self { request: inventory.describe(request), cause: cause.into(), undecided: true }
    }

    /// `owner` names the pool.
    pub(crate) fn explain(
        request: &Request,
        inventory: &Inventory,
        pool: &[Member<'_>],
        capacity: &impl Fn(usize) -> u32,
        owner: &str,
    ) -> Self {
        let named = request.devices.iter().find_map(|id| {
            match pool.iter().find(|(device, _)| device.id == *id) {
                Some(member) => out_of_use(member),
                None => Some(format!("{owner} does not have {}", inventory.label_of(id))),
            }
        });
        let cause = named
            .or_else(|| request.counts().find_map(|(key, count)| shortage(key, count, pool, owner)))
            .or_else(|| contradiction(request, inventory))
            .or_else(|| failing_condition(request, inventory, capacity, owner))
            .unwrap_or_else(|| {
                format!("{owner} has enough for each part, but not for all at once")
            });
        Self { request: inventory.describe(request), cause, undecided: false }
    }
}

fn out_of_use((device, why): &Member<'_>) -> Option<String> {
    Some(format!("{} is {}", device.label(), why.as_ref()?))
}

fn shortage(key: &str, count: usize, pool: &[Member<'_>], owner: &str) -> Option<String> {
    let devices = || pool.iter().map(|&(device, _)| device);
    let resources = resources_of(devices(), key);
    let all = |resource: &str| devices().filter(|device| device.resource == resource).count();
    let usable = |resource: &str| {
        pool.iter().filter(|(device, out)| device.resource == resource && out.is_none()).count()
    };
    if resources.iter().any(|resource| usable(resource) >= count) {
        return None;
    }
    let mut cause = match resources[..] {
        [] if pool.is_empty() => format!("{owner} has no devices"),
        [] => {
            let known = BTreeSet::from_iter(
                devices().map(|device| format!("{} ({})", device.resource, device.class)),
            );
            format!("{owner} has no {key}, only {}", and_list(known))
        }
        [resource] => format!("{owner} has {}", all(resource)),
        _ => {
            let each = resources.iter().map(|resource| amount(all(resource), resource));
            format!("{owner} has {}, but a job gets them from only one of those", and_list(each))
        }
    };
    let out = Vec::from_iter(
        pool.iter().filter(|(device, _)| device.answers_to(key)).filter_map(out_of_use),
    );
    for sentence in out.iter().take(NAMED) {
        cause += &format!(", and {sentence}");
    }
    if out.len() > NAMED {
        cause += &format!(", and {} more are out of use", out.len() - NAMED);
    }
    Some(cause)
}

fn contradiction(request: &Request, inventory: &Inventory) -> Option<String> {
    request.resources.iter().find_map(|(key, &count)| {
        let named = || request.devices.iter().filter_map(|id| inventory.get(id));
        let covered = named().filter(|device| device.answers_to(key)).count();
        let resources = resources_of(named(), key);
        if covered > count as usize {
            Some(format!("it asks for {} but names {covered}", amount(count as usize, key)))
        } else if resources.len() > 1 {
            Some(format!(
                "it names {}, but a job gets them from only one of those",
                and_list(resources)
            ))
        } else {
            None
        }
    })
}

/// The first of a request's conditions that rules it out, if it could be met without any.
fn failing_condition(
    request: &Request,
    inventory: &Inventory,
    capacity: &impl Fn(usize) -> u32,
    owner: &str,
) -> Option<String> {
    let whole = |at| if capacity(at) > 0 { WHOLE } else { 0 };
    let mut tried = Request { part: None, select: Selector::default(), ..request.clone() };
    let usable = |tried: &Request| {
        let alternatives = tried.alternatives(inventory, &whole);
        BTreeSet::from_iter(alternatives.iter().flat_map(|alternative| alternative.usable()))
    };
    // The message describes the devices that qualified before the failing condition was added,
    // because that tells the user how to change it.
    let mut before = usable(&tried);
    if before.is_empty() {
        return None;
    }
    let mut fails = |add: &dyn Fn(&mut Request)| {
        add(&mut tried);
        let before = std::mem::replace(&mut before, usable(&tried));
        let is_subject = subjects(before.iter().map(|&at| &inventory.devices()[at]));
        let before = before.into_iter().filter(|&at| is_subject(&inventory.devices()[at]));
        usable(&tried).is_empty().then(|| Vec::from_iter(before))
    };
    let summary = |devices: Vec<usize>, what: &dyn Fn(usize) -> String| {
        let kinds = BTreeSet::from_iter(devices.iter().map(|&at| what(at)));
        let count = |kind: &String| devices.iter().filter(|&&at| what(at) == *kind).count();
        let counts = kinds.iter().map(|kind| format!("{} {kind}", count(kind)));
        format!("{owner} has {}", and_list(counts))
    };
    let of_size =
        |size: Option<u64>| format!("of {}", size.map_or_else(|| "unknown size".into(), bytes));
    let Selector { models, min_memory, labels, attributes, connected_by, linked, same_numa } =
        &request.select;
    if let Some(devices) = fails(&|tried| tried.select.models.clone_from(models)) {
        return Some(summary(devices, &|at| format!("of model {}", inventory.devices()[at].model)));
    }
    if let Some(devices) = fails(&|tried| tried.select.min_memory = *min_memory) {
        return Some(summary(devices, &|at| of_size(inventory.devices()[at].memory())));
    }
    for (name, value) in labels {
        let add =
            |tried: &mut Request| drop(tried.select.labels.insert(name.clone(), value.clone()));
        if let Some(devices) = fails(&add) {
            return Some(summary(devices, &|at| match inventory.labels(at).get(name) {
                Some(value) => format!("labelled {name}={value}"),
                None => format!("without the label {name}"),
            }));
        }
    }
    for comparison in attributes {
        if let Some(devices) = fails(&|tried| tried.select.attributes.push(comparison.clone())) {
            return Some(summary(devices, &|at| {
                comparison.found_in(&inventory.devices()[at].attributes)
            }));
        }
    }
    if let Some(devices) = fails(&|tried| tried.part = request.part) {
        let shared =
            Vec::from_iter(devices.iter().copied().filter(|&at| inventory.is_shareable(at)));
        return Some(match request.part {
            _ if shared.is_empty() => {
                "the operator has not allowed sharing them ([sharing])".into()
            }
            Some(Portion::Memory(_)) => summary(shared, &|at| {
                format!("{} to share", of_size(inventory.devices()[at].memory_to_share()))
            }),
            _ => summary(shared, &|_| "to share".into()),
        });
    }
    if let Some(devices) = fails(&|tried| tried.select.same_numa = *same_numa) {
        return Some(summary(devices, &|at| match inventory.devices()[at].numa_node {
            Some(node) => format!("on NUMA node {node}"),
            None => "on no known NUMA node".into(),
        }));
    }
    if let Some(kind) = connected_by
        && fails(&|tried| tried.select.connected_by = Some(kind.clone())).is_some()
    {
        let kinds = BTreeSet::from_iter(inventory.links().iter().map(|it| &it.kind));
        return Some(match kinds.iter().any(|it| it.eq_ignore_ascii_case(kind)) {
            _ if request.select.needs_consecutive() => {
                format!("{owner} does not have so many that are connected and without a gap")
            }
            true => format!("{owner} does not have so many that {kind} links connect"),
            false if kinds.is_empty() => format!("{owner} has no links"),
            false => format!("{owner} has no {kind} links, but only {}", and_list(kinds)),
        });
    }
    if fails(&|tried| tried.select.linked = *linked).is_some() {
        return Some(format!("{owner} does not have so many with a direct link between every two"));
    }
    let is_too_small = request.alternatives(inventory, capacity).is_empty();
    is_too_small.then(|| format!("{owner} has only a smaller share"))
}
