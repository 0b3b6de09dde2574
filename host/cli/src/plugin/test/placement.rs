//! Checks a plugin's `placement` interface, with requests as the daemon would make them.

use std::collections::BTreeMap;
use std::sync::Arc;

use hostler_core::{Demand, Device, Facts, Findings, Inventory, Offer, and_list};
use hostler_daemon::Workbench;
use hostler_sandbox::{Hardware, Plugin, Policy};

use super::report::{Placement, Report, Verdict};

/// The simulated node to use if the real one has no devices to choose among.
const BUILT_IN: &str = "dgx1-v100";
const HELP: &str = "for each demand choose exactly `count` of its `candidates`, with all that are \
                    `required` among them; a device is its position in the latest topology";

pub fn test(plugin: &Plugin, bench: &Workbench, report: &mut Report) -> anyhow::Result<()> {
    let Some(mut policy) = plugin.policy() else { return Ok(()) };
    let vendors = bench.bundled_vendors()?;
    let mut found = discover(&vendors, &bench.hardware);
    if vendors.iter().all(|vendor| vendor.manifest().name != report.name) {
        found.push((report.name.clone(), report.found.clone()));
    }
    let mut place = "this node's devices".to_owned();
    if pools(&join(&found)).iter().all(|pool| pool.len() < 2) {
        found = discover(&vendors, &bench.simulate(BUILT_IN)?);
        place = format!("the built-in node {BUILT_IN}, as this one has no devices to choose among");
    }
    report.placed_on = Some(place);

    let inventory = join(&found);
    let all = pools(&inventory);
    let each = |demands: fn(&[usize]) -> Vec<Demand>| {
        let demands = all.iter().flat_map(|pool| demands(pool));
        Vec::from_iter(demands.map(|demand| Offer { demands: vec![demand], ..Default::default() }))
    };
    let mut check = |name: &str, inventory: &Arc<Inventory>, offers: Vec<Offer>| {
        policy.show(Facts::sample(inventory, 1));
        let verdict = run_offers(&mut policy, inventory, &offers, &mut report.placements);
        report.check(name, verdict);
    };
    check("it places on an idle node", &inventory, each(idle));
    check("it places on a partly busy node", &inventory, each(busy));
    check("it takes required devices", &inventory, each(requiring));

    // The new NICs shift every position, which exposes a policy that keeps its old topology.
    found.insert(0, ("made-up".into(), synthetic_nics()?));
    let changed = join(&found);
    check("it meets several demands, on a changed node", &changed, combined(&pools(&changed)));
    Ok(())
}

/// The devices that a policy is told of: this node's, or a built-in node's if it has none.
pub fn some_devices(bench: &Workbench) -> anyhow::Result<Arc<Inventory>> {
    let vendors = bench.bundled_vendors()?;
    let own = join(&discover(&vendors, &bench.hardware));
    Ok(if pools(&own).is_empty() {
        join(&discover(&vendors, &bench.simulate(BUILT_IN)?))
    } else {
        own
    })
}

/// A vendor that fails has no devices to offer.
pub fn discover(vendors: &[Plugin], hardware: &Hardware) -> Vec<(String, Findings)> {
    let findings = |vendor: &Plugin| {
        let found = vendor.discoverer(hardware.clone())?.discover().ok()?;
        Some((vendor.manifest().name.clone(), found))
    };
    vendors.iter().filter_map(findings).collect()
}

fn join(found: &[(String, Findings)]) -> Arc<Inventory> {
    Arc::new(Inventory::join(found.iter().map(|(plugin, found)| (plugin.as_str(), found))))
}

/// The devices that can be leased, for each resource.
fn pools(inventory: &Inventory) -> Vec<Vec<usize>> {
    let mut pools: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    for (at, device) in inventory.devices().iter().enumerate() {
        if device.withheld.is_none() {
            pools.entry(&device.resource).or_default().push(at);
        }
    }
    pools.into_values().collect()
}

/// They have no PCI address, NUMA node or links, as a policy must expect of some devices.
fn synthetic_nics() -> anyhow::Result<Findings> {
    let nic = |index| {
        let id = format!("made-up-nic-{index}").parse()?;
        let nic = Device::new(id, index, "example.com/made-up-nic", "nic");
        anyhow::Ok(Device { model: "A made-up NIC".into(), ..nic })
    };
    Ok(Findings { devices: vec![nic(0)?, nic(1)?], ..Findings::default() })
}

/// Every small count, and of the large ones half, all but one, and all. Two comes first, since the
/// first answer is the one that is shown.
fn counts(most: usize) -> impl Iterator<Item = usize> {
    let is_tried = move |&count: &usize| count <= 8 || count == most / 2 || count + 1 >= most;
    [2, 1].into_iter().chain(3..=most).filter(move |&count| count <= most).filter(is_tried)
}

fn idle(pool: &[usize]) -> Vec<Demand> {
    let demand = |count| Demand { count, candidates: pool.into(), ..Default::default() };
    counts(pool.len()).map(demand).collect()
}

fn busy(pool: &[usize]) -> Vec<Demand> {
    let patterns: [fn(usize, usize) -> bool; 5] = [
        |at, _| at % 2 == 1,
        |at, all| at >= all / 2,
        |at, all| at < all / 2,
        |at, _| at % 3 != 0,
        |at, all| at + 1 == all,
    ];
    let free = |is_free: fn(usize, usize) -> bool| {
        Vec::from_iter((0..pool.len()).filter(|&at| is_free(at, pool.len())).map(|at| pool[at]))
    };
    patterns.into_iter().flat_map(|pattern| idle(&free(pattern))).collect()
}

fn requiring(pool: &[usize]) -> Vec<Demand> {
    let mut demands = Vec::new();
    for demand in idle(pool).into_iter().chain(busy(pool)) {
        let (first, last) = (demand.candidates[0], demand.candidates[demand.candidates.len() - 1]);
        demands.push(Demand { required: vec![last], ..demand.clone() });
        if demand.count >= 2 {
            demands.push(Demand { required: vec![first, last], ..demand });
        }
    }
    demands
}

/// Offers with a demand on every resource.
fn combined(pools: &[Vec<usize>]) -> Vec<Offer> {
    let each = Vec::from_iter(pools.iter().map(|p| [idle(p), busy(p), requiring(p)].concat()));
    let most = each.iter().map(Vec::len).max().unwrap_or_default();
    let nth = |n: usize| each.iter().map(|demands| demands[n % demands.len()].clone()).collect();
    (0..most).map(|n| Offer { demands: nth(n), ..Default::default() }).collect()
}

/// Stops at the first wrong answer.
fn run_offers(
    policy: &mut Policy,
    inventory: &Arc<Inventory>,
    offers: &[Offer],
    shown: &mut Vec<Placement>,
) -> Verdict {
    for (n, offer) in offers.iter().enumerate() {
        let request = and_list(offer.demands.iter().map(describe));
        let choice = match policy.place(inventory, offer) {
            Ok(choice) => choice,
            Err(error) => return Verdict::of_call(&format!("asked for {request}"), &error, HELP),
        };
        if choice.reason.trim().is_empty() {
            let help = "say in one sentence why it chose these; users are shown that";
            return Verdict::failed(format!("asked for {request}: it gave no reason"), help);
        }
        if n == 0 {
            let devices = choice.devices().iter().map(|&at| inventory.devices()[at].label());
            shown.push(Placement { request, devices: devices.collect(), reason: choice.reason });
        }
    }
    Verdict::Passed
}

/// Describes a demand by positions, as the policy sees it: `2 of [1, 3, 5] with [5]`.
fn describe(Demand { count, candidates, required, .. }: &Demand) -> String {
    let with = if required.is_empty() { String::new() } else { format!(" with {required:?}") };
    format!("{count} of {candidates:?}{with}")
}
