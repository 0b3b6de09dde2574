//! Says why a request can never be met.

use std::collections::BTreeSet;

use crate::request::{amount, resources_of};
use crate::{Device, Inventory, Request, and_list};

/// No amount of waiting would meet the request.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot lease {request}: {cause}")]
pub struct Impossible {
    pub request: Request,
    pub cause: String,
}

/// A device that a request may draw on, with why it cannot be leased if it cannot.
type Member<'a> = (&'a Device, Option<&'a str>);

/// How many devices that are out of use a sentence names.
const NAMED: usize = 3;

impl Impossible {
    /// `owner` names the pool.
    pub(crate) fn explain(
        request: &Request,
        inventory: &Inventory,
        pool: &[Member<'_>],
        owner: &str,
    ) -> Self {
        let named = request.devices.iter().find_map(|id| {
            match pool.iter().find(|(device, _)| device.id == *id) {
                Some(member) => out_of_use(member),
                None => {
                    let name = inventory.get(id).map_or_else(|| id.to_string(), Device::label);
                    Some(format!("{owner} does not have {name}"))
                }
            }
        });
        let cause = named
            .or_else(|| request.counts().find_map(|(key, count)| shortage(key, count, pool, owner)))
            .or_else(|| contradiction(request, inventory))
            .unwrap_or_else(|| {
                format!("{owner} has enough for each part, but not for all at once")
            });
        Self { request: request.clone(), cause }
    }
}

fn out_of_use(&(device, why): &Member<'_>) -> Option<String> {
    Some(format!("{} is {}", device.label(), why?))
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
            format!("{owner} has none, only {}", and_list(known))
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
