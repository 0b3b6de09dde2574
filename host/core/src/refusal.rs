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

/// How many withheld devices a sentence names.
const NAMED: usize = 3;

impl Impossible {
    /// `pool` holds the devices that the request may draw on, and `owner` names that pool.
    pub(crate) fn explain(
        request: &Request,
        inventory: &Inventory,
        pool: &[&Device],
        owner: &str,
    ) -> Self {
        let named = request.devices.iter().find_map(|id| {
            match pool.iter().find(|device| device.id == *id) {
                Some(device) => withheld(device),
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

fn withheld(device: &Device) -> Option<String> {
    Some(format!("{} is withheld ({})", device.label(), device.withheld.as_ref()?))
}

fn shortage(key: &str, count: usize, pool: &[&Device], owner: &str) -> Option<String> {
    let resources = resources_of(pool.iter().copied(), key);
    let of = |resource: &str| -> Vec<&Device> {
        pool.iter().copied().filter(|device| device.resource == resource).collect()
    };
    let usable = |resource: &str| of(resource).iter().filter(|d| d.withheld.is_none()).count();
    if resources.iter().any(|resource| usable(resource) >= count) {
        return None;
    }
    let mut cause = match resources[..] {
        [] if pool.is_empty() => format!("{owner} has no devices"),
        [] => {
            let known: BTreeSet<String> = pool
                .iter()
                .map(|device| format!("{} ({})", device.resource, device.class))
                .collect();
            format!("{owner} has none, only {}", and_list(known))
        }
        [resource] => format!("{owner} has {}", of(resource).len()),
        _ => {
            let each = resources.iter().map(|resource| amount(of(resource).len(), resource));
            format!("{owner} has {}, and one key is never met from two", and_list(each))
        }
    };
    let out: Vec<String> =
        pool.iter().filter(|device| device.answers_to(key)).filter_map(|d| withheld(d)).collect();
    for sentence in out.iter().take(NAMED) {
        cause += &format!(", and {sentence}");
    }
    if out.len() > NAMED {
        cause += &format!(", as are {} more", out.len() - NAMED);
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
            Some(format!("it names {}, and one key is never met from two", and_list(resources)))
        } else {
            None
        }
    })
}
