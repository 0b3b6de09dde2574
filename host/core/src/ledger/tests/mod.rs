mod estimates;
mod linked;
mod model;
mod promises;
mod repartitioning;
mod scheduling;
mod site_rules;

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use super::*;
use crate::{
    DeviceNode, DeviceNumber, EligibleDevices, Findings, Grant, Link, Queue, Ranking, Request,
    Scope, Situation, UnknownDevice, User,
};

const START: SystemTime = SystemTime::UNIX_EPOCH;

fn device(id: &str, index: u32, resource: &str, minor: u32) -> Device {
    let (path, number) = (PathBuf::from(format!("/dev/{id}")), DeviceNumber { major: 60, minor });
    let node =
        DeviceNode { claim: path.clone(), path, scope: Scope::Exclusive, number: Some(number) };
    let class = resource.rsplit('/').next().unwrap();
    Device {
        pci: Some(format!("0000:{minor:02x}:00.0")),
        nodes: vec![node],
        ..Device::new(id.parse().unwrap(), index, resource, class)
    }
}

/// Four GPUs of one vendor, two of another, and two NICs.
fn mixed() -> Vec<Device> {
    let kinds = [("a", "a.com/gpu", 4), ("b", "b.com/gpu", 2), ("n", "n.com/nic", 2)];
    let each = kinds.into_iter().flat_map(|(p, resource, n)| (0..n).map(move |i| (p, resource, i)));
    each.zip(10..)
        .map(|((p, resource, i), minor)| device(&format!("{p}{i}"), i, resource, minor))
        .collect()
}

fn inventory(devices: Vec<Device>) -> Arc<Inventory> {
    Arc::new(Inventory::join([("test", &Findings { devices, ..Default::default() })]))
}

fn ledger(devices: Vec<Device>) -> Ledger {
    let mut ledger = Ledger::default();
    ledger.set_inventory(inventory(devices));
    ledger
}

/// Reads `gpu=2 a0`.
fn request(words: &str) -> Request {
    let mut request = Request::default();
    for word in words.split_whitespace() {
        match word.split_once('=') {
            Some((key, n)) => drop(request.resources.insert(key.into(), n.parse().unwrap())),
            None => drop(request.devices.insert(word.parse().unwrap())),
        }
    }
    request
}

fn waiter(id: u64, request: Request, within: Option<u64>) -> Lease {
    let user = User { uid: 1000, name: "user".into() };
    Lease {
        within: within.map(LeaseId),
        ..Lease::new(LeaseId(id), user, request, Default::default(), START)
    }
}

fn fifo(_: &Queue, situation: &Situation) -> Ranking {
    situation.oldest_first()
}

impl Ledger {
    /// For tests in which the scheduler only ever starts waiters.
    fn next_turn(&self, time: SystemTime, order: Order<'_>) -> Option<(LeaseId, EligibleDevices)> {
        let now = crate::Now { time, uptime: Uptime(Duration::ZERO) };
        match self.next_action(now, order, &mut |_, _, _| unreachable!())? {
            Action::Start(id, eligible) => Some((id, eligible)),
            _ => unreachable!(),
        }
    }
}

/// Gives a waiter the first devices that it may have.
fn start(
    ledger: &mut Ledger,
    id: LeaseId,
    eligible: &EligibleDevices,
    now: SystemTime,
) -> Vec<usize> {
    let (lease, choice) =
        (ledger.get(id).unwrap().clone(), eligible.choose(|it| it.first_fit("".into())));
    let chosen = choice.devices().to_vec();
    let grant = Grant::new(ledger.inventory(), &lease.request, choice, now);
    ledger.put(Lease { grant: Some(Grant { backfilled: eligible.backfills, ..grant }), ..lease });
    chosen
}

fn serve(ledger: &mut Ledger) {
    while let Some((id, eligible)) = ledger.next_turn(START, &mut fifo) {
        start(ledger, id, &eligible, START);
    }
}

fn ask(ledger: &mut Ledger, id: u64, words: &str, within: Option<u64>) {
    ledger.admit(&request(words), within.map(LeaseId), None).unwrap();
    ledger.put(waiter(id, request(words), within));
    serve(ledger);
}

fn held(ledger: &Ledger, id: u64) -> Vec<&str> {
    ledger.get(LeaseId(id)).unwrap().devices().iter().map(|held| held.id.as_str()).collect()
}

#[test]
fn impossible_requests_are_refused_with_the_cause() {
    let mut devices = mixed();
    devices[3].withheld = Some("fell off the bus".into());
    let ledger = ledger(devices);
    let refusal = |words| ledger.admit(&request(words), None, None).unwrap_err().to_string();
    assert_eq!(
        refusal("a.com/gpu=4"),
        "cannot lease 4 a.com/gpu: this node has 4, and a.com/gpu:3 is withheld (fell off the bus)"
    );
    assert!(
        refusal("gpu=5")
            .contains("4 a.com/gpu and 2 b.com/gpu, but a job gets them from only one of those")
    );
    assert!(refusal("fpga=1").contains("has no fpga, only a.com/gpu (gpu), b.com/gpu (gpu) and"));
    assert!(refusal("a3").ends_with("a.com/gpu:3 is withheld (fell off the bus)"));
    assert!(refusal("gone").ends_with("this node does not have gone"));
    assert!(refusal("gpu=1 a0 a1").ends_with("it asks for 1 GPU but names 2"));
    assert!(refusal("gpu=2 a0 b0").contains("it names a.com/gpu and b.com/gpu"));
    assert!(
        refusal("nic=2 n.com/nic=1").ends_with("enough for each part, but not for all at once")
    );
}

#[test]
fn stopped_waiter_holds_nothing_back_and_returns_to_its_place() {
    let mut ledger = ledger(mixed());
    for (id, words) in [(1, "a.com/gpu=3"), (2, "a.com/gpu=4"), (3, "a.com/gpu=1"), (4, "a0")] {
        ask(&mut ledger, id, words, None);
    }
    assert!(held(&ledger, 3).is_empty());
    assert!(ledger.set_stopped(LeaseId(2), true) && !ledger.set_stopped(LeaseId(1), true));
    serve(&mut ledger);
    assert_eq!(held(&ledger, 3), ["a3"]);
    assert_eq!(ledger.positions(START, &mut fifo)[&LeaseId(2)].position, 1);

    ledger.remove(LeaseId(1));
    ledger.remove(LeaseId(3));
    ledger.set_inventory(inventory(mixed()));
    let next = |ledger: &Ledger| ledger.next_turn(START, &mut fifo).map(|(id, _)| id.0);
    assert_eq!(next(&ledger), Some(4));
    assert!(ledger.set_stopped(LeaseId(2), false));
    assert_eq!(next(&ledger), Some(2));
}

#[test]
fn named_devices_count_towards_the_key_that_covers_them() {
    let mut ledger = ledger(mixed());
    ask(&mut ledger, 1, "gpu=2 b1 n1", None);
    assert_eq!(held(&ledger, 1), ["b0", "b1", "n1"]);
}

#[test]
fn waiter_for_a_named_device_holds_up_no_other() {
    let mut ledger = ledger(mixed());
    ask(&mut ledger, 1, "a0", None);
    ask(&mut ledger, 2, "a0", None);
    ask(&mut ledger, 3, "gpu=1", None);
    assert_eq!(held(&ledger, 3), ["a1"]);
    let position = &ledger.positions(START, &mut fifo)[&LeaseId(2)];
    assert_eq!((position.position, &position.holders[..]), (1, &[LeaseId(1)][..]));
}

#[test]
fn leases_within_a_lease_share_out_its_devices() {
    let mut ledger = ledger(mixed());
    ask(&mut ledger, 1, "a1 a2", None);
    let refusal = ledger.admit(&request("gpu=3"), Some(LeaseId(1)), None).unwrap_err();
    assert_eq!(refusal.cause, "lease 1, which this runs in, has 2");
    (2..=4).for_each(|id| ask(&mut ledger, id, "gpu=1", Some(1)));
    assert_eq!([2, 3, 4].map(|id| held(&ledger, id)), [vec!["a1"], vec!["a2"], vec![]]);
    ledger.remove(LeaseId(2));
    serve(&mut ledger);
    assert_eq!(held(&ledger, 4), ["a1"]);
    assert_eq!(Vec::from_iter(ledger.holders(1)), [LeaseId(1)]);
}

#[test]
fn held_card_stays_taken_when_it_is_renamed_or_partitioned() {
    let renamed = device("other", 0, "a.com/gpu", 10);
    let partition = Device { parent: "a0".parse().ok(), ..device("part", 0, "a.com/gpu", 99) };
    for changed in [renamed, partition] {
        let mut ledger = ledger(mixed());
        ask(&mut ledger, 1, "a0", None);
        ledger.set_inventory(inventory(vec![changed]));
        ask(&mut ledger, 2, "gpu=1", None);
        assert!(held(&ledger, 2).is_empty());
        ledger.remove(LeaseId(1));
        serve(&mut ledger);
        assert_eq!(held(&ledger, 2).len(), 1);
    }
}

/// Lists these GPUs with these minors, and gives the minors that leases 1 and 2 then have.
fn renumber(ledger: &mut Ledger, devices: &[(&str, u32)]) -> [Vec<u32>; 2] {
    let listed = devices.iter().zip(0..).map(|(&(id, minor), i)| device(id, i, "a.com/gpu", minor));
    ledger.set_inventory(inventory(listed.collect()));
    for lease in ledger.renumbered() {
        ledger.put(lease);
    }
    assert_eq!(ledger.renumbered(), []);
    [1, 2].map(|id| ledger.get(LeaseId(id)).unwrap().numbers().iter().map(|it| it.minor).collect())
}

fn two_leases() -> Ledger {
    let mut ledger = ledger(mixed());
    ask(&mut ledger, 1, "a0", None);
    ask(&mut ledger, 2, "a1", None);
    ledger
}

#[test]
fn leases_follow_cards_that_trade_their_minors_and_hold_no_other() {
    let mut ledger = two_leases();
    assert_eq!(renumber(&mut ledger, &[]), [[10], [11]]);
    assert_eq!(renumber(&mut ledger, &[("a0", 11), ("a1", 12), ("a2", 10)]), [[11], [12]]);
    ask(&mut ledger, 3, "gpu=1", None);
    assert_eq!(held(&ledger, 3), ["a2"]);
}

#[test]
fn missing_card_loses_its_minor_to_a_leased_card_and_not_to_what_may_be_itself_renamed() {
    assert_eq!(renumber(&mut two_leases(), &[("a1", 10)]), [vec![], vec![10, 11]]);
    assert_eq!(renumber(&mut two_leases(), &[("renamed", 10), ("a1", 11)]), [[10], [11]]);
}

#[test]
fn device_that_two_plugins_claim_is_listed_once_and_stays_guarded() {
    let first = Findings { devices: vec![device("x", 0, "a.com/gpu", 1)], ..Default::default() };
    let other = device("y", 0, "b.com/gpu", 2);
    let original = &first.devices[0];
    for (rival, cause) in [
        (
            Device { id: original.id.clone(), ..other.clone() },
            "gpu 0 of plugin one has the same id",
        ),
        (Device { pci: original.pci.clone(), ..other.clone() }, "has the same PCI address"),
        (Device { nodes: original.nodes.clone(), ..other.clone() }, "has the same device node"),
        (Device { resource: "a.com/gpu".into(), ..other.clone() }, "plugin one provides a.com/gpu"),
    ] {
        let number = rival.nodes[0].number.unwrap();
        let link = |a, b| Link { a, b, kind: "wire".into(), count: 1, bandwidth: None };
        let devices = vec![rival, device("p", 1, "c.com/gpu", 3), device("q", 2, "c.com/gpu", 4)];
        let second =
            Findings { devices, links: vec![link(0, 2), link(2, 1)], ..Default::default() };
        let joined = Inventory::join([("one", &first), ("two", &second)]);
        assert_eq!(Vec::from_iter(joined.devices().iter().map(|d| d.id.as_str())), ["x", "p", "q"]);
        assert_eq!(joined.links(), [link(2, 1)]);
        assert!(
            joined.conflict("two").unwrap().ends_with(cause) && joined.guarded().contains(&number)
        );
    }
}

#[test]
fn node_that_one_plugin_gives_to_two_devices_is_offered_once() {
    let node = inventory(vec![device("x", 0, "a.com/gpu", 1), device("y", 1, "a.com/gpu", 1)]);
    let withheld = Vec::from_iter(node.devices().iter().map(|device| device.withheld.as_deref()));
    assert_eq!(withheld, [None, Some("gpu 0 has the same device node")]);
}

#[test]
fn devices_are_found_by_id_index_or_pci_address() {
    let node = inventory(mixed());
    let find = |name| node.find(name).map(|device| device.id.as_str());
    for name in ["a2", "2", "gpu:2", "0000:0c:00.0", "00000000:0C:00.0", "0c:00.0"] {
        assert_eq!(find(name), Ok("a2"), "{name}");
    }
    assert_eq!([find("nic:1"), find("b.com/gpu:1")], [Ok("n1"), Ok("b1")]);
    assert!(matches!(find("1"), Err(UnknownDevice::Ambiguous { .. })));
    assert_eq!(find("7"), Err(UnknownDevice::Missing("7".into())));
}

#[test]
fn time_limit_on_waiting_lapses_with_the_grant() {
    let at = |seconds| Some(Uptime(Duration::from_secs(seconds)));
    let mut ledger = ledger(mixed());
    ledger.put(Lease { wait_deadline: at(5), expires: at(9), ..waiter(1, request("gpu=1"), None) });
    assert_eq!(ledger.deadlines().next(), Some((at(5).unwrap(), LeaseId(1), Outcome::TimedOut)));
    serve(&mut ledger);
    assert_eq!(ledger.deadlines().next(), Some((at(9).unwrap(), LeaseId(1), Outcome::Expired)));
}
