//! The types generated from `wit/`, and how the host's own are shown to a plugin.

use std::time::Duration;

use hostler_core::{
    Attributes, Device, DeviceNode, Inventory, Offer, Options, Quantities, Scope, Situation, Value,
    WHOLE,
};

/// The version of the package `hostler:plugin`.
pub(crate) const VERSION: &str = "1.1.0";

mod generated {
    wasmtime::component::bindgen!({
        path: "../../wit",
        inline: "
            package hostler:host;

            world called {
                include hostler:plugin/discovery-plugin@1.1.0;
                include hostler:plugin/health-plugin@1.1.0;
                include hostler:plugin/control-imports@1.1.0;
                include hostler:plugin/mig-imports@1.1.0;
                include hostler:plugin/recovery-plugin@1.1.0;
                include hostler:plugin/lease-clean-up-plugin@1.1.0;
                include hostler:plugin/partitioning-plugin@1.1.0;
                include hostler:plugin/placement-plugin@1.1.0;
                include hostler:plugin/ordering-plugin@1.1.0;
                include hostler:plugin/admission-plugin@1.1.0;
            }
        ",
        world: "hostler:host/called",
        imports: { default: trappable },
        exports: { default: async },
    });
}

pub(crate) use generated::Called as World;
pub(crate) use generated::exports::hostler::plugin::admission;
pub(crate) use generated::exports::hostler::plugin::partitioning;
pub(crate) use generated::exports::hostler::plugin::{discovery, health, ordering, placement};
pub(crate) use generated::exports::hostler::plugin::{lease_clean_up, recovery};
pub(crate) use generated::hostler::plugin::context;
pub(crate) use generated::hostler::plugin::control;
pub(crate) use generated::hostler::plugin::{files, log, mig, nvml, programs, settings, types};

pub(crate) fn options(options: &Options) -> Vec<types::Attribute> {
    let text = |(name, value): (&String, &String)| types::Attribute {
        name: name.clone(),
        value: types::Value::Text(value.clone()),
    };
    options.iter().map(text).collect()
}

pub(crate) fn attributes(attributes: &Attributes) -> Vec<types::Attribute> {
    let attribute = |(name, value): (&String, &Value)| types::Attribute {
        name: name.clone(),
        value: match value {
            Value::Flag(flag) => types::Value::Flag(*flag),
            Value::Integer(integer) => types::Value::Integer(*integer),
            Value::Real(real) => types::Value::Real(*real),
            Value::Text(text) => types::Value::Text(text.clone()),
        },
    };
    attributes.iter().map(attribute).collect()
}

/// Its nodes go by the paths that its plugin claimed, since a simulation has them elsewhere.
pub(crate) fn device(device: &Device) -> types::Device {
    let node = |node: &DeviceNode| types::DeviceNode {
        path: node.claim.to_string_lossy().into(),
        scope: match node.scope {
            Scope::Exclusive => types::Scope::Exclusive,
            Scope::Shared => types::Scope::Shared,
            Scope::Control => types::Scope::Control,
        },
    };
    types::Device {
        id: device.id.to_string(),
        index: device.index,
        resource: device.resource.clone(),
        class: device.class.clone(),
        model: device.model.clone(),
        pci: device.pci.clone(),
        numa_node: device.numa_node,
        parent: device.parent.as_ref().map(ToString::to_string),
        withheld: device.withheld.clone(),
        nodes: device.nodes.iter().map(node).collect(),
        attributes: attributes(&device.attributes),
    }
}

pub(crate) fn topology(inventory: &Inventory) -> types::Topology {
    let links = inventory.links().iter().map(|link| types::Link {
        a: link.a as u32,
        b: link.b as u32,
        kind: link.kind.clone(),
        count: link.count,
        bandwidth: inventory.present_bandwidth(link),
    });
    types::Topology { devices: policy_devices(inventory), links: links.collect() }
}

/// With the operator's labels, and without nodes.
pub(crate) fn policy_devices(inventory: &Inventory) -> Vec<types::Device> {
    let devices = inventory.devices().iter().enumerate().map(|(at, each)| {
        let mut shown = types::Device { nodes: Vec::new(), ..device(each) };
        // Only the operator gives labels.
        shown.attributes.retain(|attribute| !attribute.name.starts_with("label-"));
        shown.attributes.extend(
            options(inventory.labels(at))
                .into_iter()
                .map(|label| types::Attribute { name: format!("label-{}", label.name), ..label }),
        );
        shown.attributes.retain(|attribute| ![SLOW_TO_HOST, SLOW_TO].contains(&&*attribute.name));
        shown.attributes.extend(attributes(&slow_links(inventory, at)));
        shown
    });
    devices.collect()
}

const SLOW_TO_HOST: &str = "slow-to-host";
const SLOW_TO: &str = "slow-to";

fn slow_links(inventory: &Inventory, at: usize) -> Attributes {
    let mut all = Attributes::new();
    if let Some(percent) = inventory.slow_to_host(at) {
        all.insert(SLOW_TO_HOST.into(), Value::Integer(percent.into()));
    }
    let peers = Vec::from_iter(inventory.slow_peers(at).map(|(to, it)| format!("{to}={it}")));
    if !peers.is_empty() {
        all.insert(SLOW_TO.into(), Value::Text(peers.join(",")));
    }
    all
}

pub(crate) fn request(offer: &Offer) -> placement::Request {
    let candidate = |&at: &usize| placement::Candidate {
        device: at as u32,
        free: offer.free.get(&at).copied().unwrap_or(WHOLE),
        last_resort: offer.last_resort.contains(&at),
    };
    let demands = offer.demands.iter().map(|demand| placement::Demand {
        count: demand.count as u32,
        share: demand.share.unwrap_or(WHOLE),
        candidates: demand.candidates.iter().map(candidate).collect(),
        required: demand.required.iter().map(|&at| at as u32).collect(),
    });
    placement::Request { demands: demands.collect(), options: options(&offer.options) }
}

/// Amounts are listed by position and not by name, because each string that is copied in costs a call into the plugin.
pub(crate) fn situation(situation: &Situation) -> ordering::Situation {
    let Situation { waiters, accounts, capacity, half_life, .. } = situation;
    // What is held, used or wanted of a resource may outlast its last device.
    let mut resources = Vec::from_iter(capacity.keys());
    let of_accounts = accounts.iter().flat_map(|account| [&account.holds, &account.used]);
    for quantities in of_accounts.chain(waiters.iter().map(|waiter| &*waiter.wants)) {
        for resource in quantities.keys() {
            if !resources.contains(&resource) {
                resources.push(resource);
            }
        }
    }
    let amount = |of: &Quantities, resource: &String| of.get(resource).copied().unwrap_or_default();
    let amounts = |of| resources.iter().map(|resource| amount(of, resource)).collect();
    let ms = |time: Duration| i64::try_from(time.as_millis()).unwrap_or(i64::MAX);

    let pools = resources.iter().map(|&resource| ordering::Pool {
        resource: resource.clone(),
        capacity: amount(capacity, resource),
    });
    let accounts = accounts.iter().map(|account| ordering::Account {
        user: account.user.clone(),
        queue: account.queue.clone(),
        holds: amounts(&account.holds),
        used: amounts(&account.used),
        attributes: Vec::new(),
    });
    let waiters = waiters.iter().map(|waiter| ordering::Waiter {
        account: waiter.account as u32,
        wants: amounts(&waiter.wants),
        waited_ms: ms(waiter.waited) as u64,
        fits: waiter.fits,
        attributes: Vec::from_iter(waiter.time.map(|time| types::Attribute {
            name: "time-limit-ms".into(),
            value: types::Value::Integer(ms(time)),
        })),
    });
    ordering::Situation {
        waiters: waiters.collect(),
        accounts: accounts.collect(),
        pools: pools.collect(),
        half_life_ms: ms(*half_life) as u64,
        attributes: Vec::new(),
    }
}
