//! Refuses an option of a request that nothing would act on.

use std::collections::BTreeSet;

use hostler_core::{Code, Inventory, Lease, Refusal, RequestSpec, and_list};
use hostler_sandbox::Manifest;

use crate::NodeState;

const IMAGE: &str = "image";

/// Each option must be taken by the placement `policy`, or for every device that could meet one
/// part of the request. A plugin that lists no options may take any, but an image only if it
/// prepares the device: people mistake `--image` for a container's, and must not be ignored.
pub fn require_taken<'a>(
    inventory: &Inventory,
    admission: &[String],
    manifest: impl Fn(&str) -> Option<&'a Manifest>,
    spec: &RequestSpec,
    policy: &str,
    ordering: &str,
) -> Result<(), Refusal> {
    for option in spec.options.keys() {
        let takes = |plugin: &str, prepares: bool| {
            manifest(plugin).is_some_and(|manifest| match &manifest.options {
                Some(listed) => listed.contains(option),
                None => option != IMAGE || prepares,
            })
        };
        // Few admission and ordering policies read options, so they take only those that they list.
        let mut others = admission.iter().map(|it| &**it).chain([ordering]);
        let is_listed = others.any(|plugin| {
            let listed = manifest(plugin).and_then(|it| it.options.as_ref());
            listed.is_some_and(|listed| listed.contains(option))
        });
        let is_taken =
            |&at: &usize| takes(inventory.plugin(at), inventory.devices()[at].steps.prepare);
        let parts = Vec::from_iter(parts(inventory, spec));
        // A part that no device meets passes here. It is refused later, or waits for discovery.
        if takes(policy, false) || is_listed || parts.iter().any(|part| part.iter().all(is_taken)) {
            continue;
        }
        let all = (0..inventory.devices().len()).filter(is_taken);
        let resources = BTreeSet::from_iter(all.map(|at| &inventory.devices()[at].resource));
        let mut why = match parts.iter().flatten().any(is_taken) {
            true => format!("not all of these devices take the option {option}"),
            false => format!("no plugin takes the option {option} for these devices"),
        };
        if !resources.is_empty() {
            why += &format!("; ask for {} by name, or leave it out", and_list(resources));
        } else {
            why += "; leave it out";
        }
        if option == IMAGE {
            why +=
                " (--image loads an image onto a board such as an FPGA, and starts no container)";
        }
        return Err(Refusal::new(Code::Invalid, why));
    }
    Ok(())
}

/// Devices are not prepared again for a lease within another, so it cannot ask for that.
pub fn require_prepared(
    state: &NodeState,
    spec: &RequestSpec,
    outer: &Lease,
) -> Result<(), Refusal> {
    let inventory = state.ledger().inventory();
    let around = std::iter::successors(Some(outer), |it| state.ledger().get(it.within?));
    let prepared = around.last().unwrap_or(outer);
    let is_held = |at: usize| outer.devices().iter().any(|it| it.id == inventory.devices()[at].id);
    let asked = parts(inventory, spec).flatten().filter(|&at| is_held(at));
    let asked = asked.filter(|&at| inventory.devices()[at].steps.prepare);
    let plugins = BTreeSet::from_iter(asked.map(|at| inventory.plugin(at)));
    let manifests = plugins.into_iter().filter_map(|name| state.plugins.manifest(name));
    for option in manifests.flat_map(|manifest| manifest.options.iter().flatten()) {
        if let Some(value) = spec.options.get(option)
            && prepared.request.options.get(option) != Some(value)
        {
            let why = format!(
                "the devices of lease {} were not prepared with {option}={value}, and a lease \
                 within it does not prepare them again; ask for that from outside the lease",
                prepared.id
            );
            return Err(Refusal::new(Code::Conflict, why));
        }
    }
    Ok(())
}

/// For each resource and each device that a request names, the positions that could meet it.
fn parts(inventory: &Inventory, spec: &RequestSpec) -> impl Iterator<Item = Vec<usize>> {
    let devices = inventory.devices();
    let keys = spec.resources.iter().filter(|(_, amount)| amount.0 > 0).map(|(key, _)| key);
    let of_key =
        |key: &String| (0..devices.len()).filter(|&at| devices[at].answers_to(key)).collect();
    let named = |name: &String| {
        Vec::from_iter(inventory.find(name).ok().and_then(|device| inventory.position(&device.id)))
    };
    keys.map(of_key).chain(spec.devices.iter().map(named))
}
