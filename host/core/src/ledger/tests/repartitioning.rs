//! Cards that are split and joined for requests.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::partitions::tests::{a100, apply};
use crate::partitions::{Aim, Card, OnDemand, Site, Step};
use crate::{Amount, Booking, LeaseKind, Portion, Reservation, Value};

/// A ledger, and the cards that an engine would change for it.
struct Node {
    ledger: Ledger,
    cards: Vec<Card>,
    foreign: Vec<Site>,
    /// A card that is not split on demand.
    fixed: Option<&'static str>,
    pauses: BTreeMap<Aim, String>,
    changes: usize,
}

impl Node {
    fn new(cards: usize) -> Self {
        let (ledger, cards) = (Ledger::default(), vec![a100(); cards]);
        let (foreign, pauses) = (Vec::new(), BTreeMap::new());
        let mut node = Self { ledger, cards, foreign, fixed: None, pauses, changes: 0 };
        node.discover();
        node
    }

    fn limit(&mut self, key: &str, amount: Amount) {
        let per_user = [(key.into(), amount)].into();
        let queue = Queue { name: Queues::DEFAULT.into(), per_user, ..Default::default() };
        self.ledger.set_queues(Queues::new([queue], Queues::HALF_LIFE, Queues::PATIENCE));
    }

    fn discover(&mut self) {
        let sized = |mut device: Device, bytes: u64| {
            device.attributes.insert("memory".into(), Value::Integer(bytes.cast_signed()));
            device
        };
        let (mut devices, mut on_demand) = (Vec::new(), Vec::new());
        for (index, card) in (0..).zip(&self.cards) {
            let withheld = (!card.is_whole()).then(|| "it is split".into());
            let whole =
                Device { withheld, ..device(&format!("a{index}"), index, "a.com/gpu", index) };
            for part in &card.parts {
                let profile = card.profile(&part.site.profile).unwrap();
                let resource = &profile.resource;
                let device =
                    Device::new(part.devices[0].clone(), devices.len() as u32, resource, "mig");
                let device = sized(device, profile.memory.unwrap());
                devices.push(Device { parent: Some(whole.id.clone()), ..device });
            }
            let sites = card.parts.iter().map(|it| it.site.clone());
            let removable = sites.filter(|it| !self.foreign.contains(it)).collect();
            let (id, pauses) = (whole.id.clone(), self.pauses.clone());
            on_demand.push(OnDemand {
                id,
                card: card.clone(),
                removable,
                links: BTreeSet::new(),
                pauses,
            });
            devices.push(sized(whole, 40 << 30));
        }
        let mut inventory = Arc::unwrap_or_clone(inventory(devices));
        on_demand.retain(|it| self.fixed != Some(it.id.as_str()));
        on_demand.iter().for_each(|it| inventory.split_on_demand(it.id.as_str()));
        self.ledger.set_inventory(Arc::new(inventory));
        self.ledger.set_on_demand(on_demand);
    }

    /// Makes the next change, and returns whom it was for.
    fn change(&mut self) -> Option<LeaseId> {
        let Repartition { waiter, card, steps, claimed } =
            self.ledger.next_repartition(START, &mut fifo)?;
        let described = &mut self.cards[self.ledger.inventory.get(&card).unwrap().index as usize];
        for id in described.in_the_way(&card, &steps) {
            let at = self.ledger.inventory.position(&id).unwrap();
            assert_eq!(self.ledger.holders(at).next(), None, "{id} is in use");
        }
        steps.iter().for_each(|step| apply(described, card.as_str(), step));
        self.ledger.set_repartitioned_for([(waiter, claimed)].into());
        self.changes += 1;
        self.discover();
        Some(waiter)
    }

    fn settle(&mut self) {
        serve(&mut self.ledger);
        let mut unserved = None;
        while let Some(waiter) = self.change() {
            assert!(unserved.is_none_or(|it| it == waiter), "a change was made in vain");
            serve(&mut self.ledger);
            unserved = held(&self.ledger, waiter.0).is_empty().then_some(waiter);
        }
        assert_eq!(unserved, None, "a change was made in vain");
    }

    fn ask(&mut self, id: u64, words: &str) -> Vec<&str> {
        ask(&mut self.ledger, id, words, None);
        self.settle();
        held(&self.ledger, id)
    }

    fn end(&mut self, id: u64) {
        self.ledger.remove(LeaseId(id));
        self.settle();
    }

    fn why(&self, id: u64) -> String {
        let lease = self.ledger.get(LeaseId(id)).unwrap();
        self.ledger
            .wait_reasons(lease, &self.ledger.position_of(lease, START, &mut fifo))
            .to_string()
    }
}

#[test]
fn parts_are_packed_onto_one_card_and_leave_room_for_large_ones() {
    let mut node = Node::new(2);
    assert_eq!(node.ask(1, "a.com/1g.5gb=1"), ["a0-1g.5gb-6"]);
    assert_eq!(node.ask(2, "mig=1"), ["a0-1g.5gb-5"]);
    assert_eq!(node.ask(3, "a.com/4g.20gb=1"), ["a0-4g.20gb-0"]);
    assert_eq!(node.ask(4, "gpu=1"), ["a1"]);
}

#[test]
fn idle_part_is_used_again_and_gives_way_only_when_it_must() {
    let mut node = Node::new(1);
    assert_eq!(node.ask(1, "a.com/3g.20gb=1"), ["a0-3g.20gb-4"]);
    node.end(1);
    assert_eq!(node.ask(2, "a.com/2g.10gb=2").len(), 2);
    assert_eq!(node.ask(3, "a.com/3g.20gb=1"), ["a0-3g.20gb-4"]);
    assert_eq!(node.changes, 3);
    node.end(3);
    assert_eq!(node.ask(4, "a.com/1g.5gb=1"), ["a0-1g.5gb-6"]);
}

#[test]
fn request_for_whole_cards_holds_back_parts_and_free_slots_until_it_has_them() {
    let mut node = Node::new(2);
    node.ask(1, "a.com/1g.5gb=2");
    node.ask(2, "a.com/1g.5gb=1");
    assert!(node.ask(3, "gpu=2").is_empty());
    assert_eq!(
        node.why(3),
        "held by lease 1 (user) and lease 2 (user); a card has to be repartitioned for it"
    );
    node.end(1);
    assert!(node.ask(4, "a.com/1g.5gb=1").is_empty());
    node.end(2);
    assert_eq!((held(&node.ledger, 3), held(&node.ledger, 4)), (vec!["a0", "a1"], vec![]));
    node.end(3);
    assert_eq!(node.ask(5, "a0"), [""; 0]);
    node.end(4);
    assert_eq!(held(&node.ledger, 5), ["a0"]);
}

#[test]
fn request_for_a_part_is_not_passed_by_later_ones_for_the_whole_card() {
    let mut node = Node::new(1);
    node.ask(1, "gpu=1");
    node.ask(2, "a.com/1g.5gb=1");
    node.ask(3, "gpu=1");
    node.end(1);
    assert_eq!((held(&node.ledger, 2), held(&node.ledger, 3)), (vec!["a0-1g.5gb-6"], vec![]));
}

#[test]
fn part_goes_to_the_waiter_that_it_was_made_for() {
    let mut node = Node::new(1);
    ask(&mut node.ledger, 1, "a.com/7g.40gb=1", None);
    assert_eq!(node.change(), Some(LeaseId(1)));
    let mut urgent = waiter(2, request("a.com/7g.40gb=1"), None);
    urgent.terms.front = true;
    node.ledger.put(urgent);
    node.settle();
    assert_eq!(held(&node.ledger, 1), ["a0-7g.40gb-0"]);
}

#[test]
fn waiter_that_goes_first_for_its_part_takes_nothing_that_was_held_back_from_it() {
    let mut node = Node::new(2);
    node.ask(1, "a.com/1g.5gb=1");
    node.ask(2, "a.com/1g.5gb=2");
    node.ask(3, "a0");
    node.end(2);
    assert_eq!(node.ask(4, "a.com/1g.5gb=2"), ["a1-1g.5gb-6", "a1-1g.5gb-5"]);
}

#[test]
fn no_part_is_made_beyond_a_limit() {
    let mut node = Node::new(1);
    node.limit("mig", Amount::ONE);
    node.ask(1, "a.com/1g.5gb=1");
    assert!(node.ask(2, "a.com/2g.10gb=1").is_empty());
    assert!(node.why(2).starts_with("queue default allows each user 1 mig"), "{}", node.why(2));
    assert!(node.ledger.admit(&request("a.com/2g.10gb=2"), None, Some("default")).is_err());
    assert_eq!(node.changes, 1);
}

#[test]
fn part_counts_as_its_fraction_of_the_card_towards_a_limit_on_cards() {
    let mut node = Node::new(3);
    node.limit("gpu", Amount::ONE);
    assert!(node.ledger.admit(&request("a.com/7g.40gb=2"), None, Some("default")).is_err());
    assert_eq!(node.ask(1, "a.com/3g.20gb=1").len(), 1);
    assert_eq!(node.ask(2, "a.com/2g.10gb=2").len(), 2);
    assert!(node.ask(3, "gpu=1").is_empty() && node.ask(4, "a.com/1g.5gb=1").is_empty());
    assert!(node.why(3).starts_with("queue default allows each user 1 GPU"), "{}", node.why(3));
    assert_eq!((node.changes, node.ledger.capacity().of("gpu")), (3, Amount(3000)));
    node.end(1);
    node.end(2);
    assert_eq!(held(&node.ledger, 3).len(), 1);
}

#[test]
fn user_who_may_have_no_card_still_gets_the_parts_of_a_fixed_one() {
    let mut node = Node::new(2);
    for (card, id) in node.cards.iter_mut().zip(["a0", "a1"]) {
        apply(card, id, &Step::SetSplit(true));
        apply(card, id, &Step::Create(Site { profile: "1g.5gb".into(), start: 0 }));
    }
    node.fixed = Some("a1");
    node.discover();
    node.limit("gpu", Amount(0));
    assert_eq!(node.ask(1, "a.com/1g.5gb=1"), ["a1-1g.5gb-0"]);
    assert!(node.ask(2, "a.com/1g.5gb=1").is_empty());
}

#[test]
fn card_that_fails_at_one_kind_of_change_is_still_given_the_other() {
    for (failed, first, second) in [(Aim::Split, "mig=1", "gpu=1"), (Aim::Join, "gpu=1", "mig=1")] {
        let mut node = Node::new(1);
        apply(&mut node.cards[0], "a0", &Step::SetSplit(true));
        node.pauses.insert(failed, "that has failed".into());
        node.discover();
        assert!(node.ask(1, first).is_empty());
        assert_eq!(node.ask(2, second).len(), 1, "{failed:?}");
    }
}

#[test]
fn request_that_no_change_could_meet_is_refused() {
    let mut node = Node::new(1);
    let refusal =
        |node: &Node, words| node.ledger.admit(&request(words), None, None).unwrap_err().cause;
    assert!(
        refusal(&node, "a.com/1g.5gb=8")
            .ends_with("repartitioning its cards would not be enough either")
    );
    assert!(refusal(&node, "a.com/9g=1").contains("; on demand it can make a.com/1g.5gb, "));
    refusal(&node, "gpu=2");
    refusal(&node, "gpu=1 a.com/1g.5gb=1");

    let site = Site { profile: "1g.5gb".into(), start: 0 };
    apply(&mut node.cards[0], "a0", &Step::SetSplit(true));
    apply(&mut node.cards[0], "a0", &Step::Create(site.clone()));
    node.foreign.push(site);
    node.discover();
    refusal(&node, "gpu=1");
    refusal(&node, "a.com/4g.20gb=1");
    assert_eq!(node.ask(1, "a.com/3g.20gb=1"), ["a0-3g.20gb-4"]);
}

#[test]
fn waiter_for_a_card_that_cannot_be_changed_now_says_why_and_holds_nothing_back() {
    let mut node = Node::new(1);
    node.pauses.insert(Aim::Split, "that has failed".into());
    node.discover();
    assert!(node.ask(1, "a.com/1g.5gb=1").is_empty());
    assert_eq!(node.why(1), "gpu 0 has to be repartitioned for it, but that has failed");
    assert_eq!(node.ask(2, "gpu=1"), ["a0"]);
}

#[test]
fn booked_card_is_not_split_even_for_a_job_that_would_end_in_time() {
    let mut node = Node::new(2);
    let (start, end) = (START + Duration::from_hours(5), START + Duration::from_hours(6));
    let devices = [("a0".parse().unwrap(), crate::WHOLE)].into();
    let booking = Some(Booking { devices, ..Booking::new(start, end) });
    let kind = LeaseKind::Reservation(Reservation { booking, ..Default::default() });
    node.ledger.put(Lease { kind, ..waiter(1, request("a0"), None) });
    let mut short = waiter(2, request("a.com/1g.5gb=1"), None);
    short.terms.time = Some(Duration::from_mins(1));
    node.ledger.put(short);
    node.settle();
    assert_eq!(held(&node.ledger, 2), ["a1-1g.5gb-6"]);
}

#[test]
fn amount_of_memory_becomes_the_smallest_part_that_has_it() {
    let node = Node::new(1);
    let part_for = |gib: u64| {
        let asked = Request { part: Some(Portion::Memory(gib << 30)), ..request("gpu=1") };
        node.ledger.with_part_for_memory(&asked).map(|it| it.to_string())
    };
    let parts = [1, 5, 6, 11, 40].map(|gib| part_for(gib).unwrap());
    assert_eq!(
        parts,
        ["1g.5gb", "1g.5gb", "2g.10gb", "3g.20gb", "7g.40gb"].map(|it| format!("1 a.com/{it}"))
    );
    assert_eq!(part_for(41), None);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    /// `change` and `settle` check that no job is disturbed, and that no change is made in vain.
    #[test]
    fn nobody_starves_while_later_requests_keep_coming(
        kinds in prop::collection::vec(0..8_usize, 24),
        ends in prop::collection::vec(any::<prop::sample::Index>(), 400),
    ) {
        const WANTS: [&str; 8] = [
            "gpu=1", "gpu=2", "a1", "a.com/1g.5gb=1", "a.com/1g.5gb=3", "a.com/2g.10gb=1",
            "a.com/3g.20gb=2", "a.com/4g.20gb=1",
        ];
        let mut node = Node::new(2);
        for (id, kind) in (1..).zip(&kinds[..8]) {
            node.ask(id, WANTS[*kind]);
        }
        // Later jobs never end, so one that took what an earlier request needs would starve it.
        let mut later = (100..).zip(&kinds[8..]);
        for end in ends {
            later.next().map(|(id, kind)| node.ask(id, WANTS[*kind]));
            let running = Vec::from_iter(node.ledger.holding().map(|it| it.id.0).filter(|&id| id < 100));
            if running.is_empty() {
                break;
            }
            node.end(*end.get(&running));
        }
        let left = Vec::from_iter(node.ledger.leases().map(|it| it.id.0).filter(|&id| id < 100));
        prop_assert_eq!(left, [0; 0]);
    }
}

#[test]
fn refusal_names_the_plugin_that_rules_out_the_card_to_be_split() {
    let (node, mut wanted) = (Node::new(1), request("a.com/1g.5gb=1"));
    assert!(node.ledger.admit(&wanted, None, None).is_ok());
    let except = ["a0".parse().unwrap()].into();
    wanted.restrictions.push(crate::Restriction { plugin: "keep".into(), only: None, except });
    let cause = node.ledger.admit(&wanted, None, None).unwrap_err().cause;
    assert!(cause.contains("; plugin keep rules out a card that could be"), "{cause}");
}
