//! `--linked` and `--connected-by`, against a search of every subset.

use proptest::prelude::*;

use super::*;

/// GPUs named `g0` and up, of which the last `others` are another vendor's.
fn wired(size: usize, others: usize, joined: impl Fn(usize, usize) -> bool) -> Ledger {
    let resource = |at| if at < size - others { "a.com/gpu" } else { "b.com/gpu" };
    let gpu = |at: usize| device(&format!("g{at}"), at as u32, resource(at), at as u32);
    let pairs = (0..size).flat_map(|b| (0..b).map(move |a| (a, b))).filter(|&(a, b)| joined(a, b));
    let link = |(a, b)| Link { a, b, kind: "nvlink".into(), count: 1, bandwidth: None };
    let (devices, links) = ((0..size).map(gpu).collect(), pairs.map(link).collect());
    let mut ledger = Ledger::default();
    let findings = Findings { devices, links, ..Default::default() };
    ledger.set_inventory(Arc::new(Inventory::join([("test", &findings)])));
    ledger
}

fn linked(words: &str) -> Request {
    let mut request = request(words);
    request.select.linked = true;
    request
}

fn connected(words: &str) -> Request {
    let mut request = request(words);
    request.select.connected_by = Some("NVLink".into());
    request
}

/// What a new request gets at once.
fn granted(ledger: &Ledger, words: &str) -> Option<Vec<usize>> {
    granted_for(ledger, linked(words))
}

fn granted_for(ledger: &Ledger, request: Request) -> Option<Vec<usize>> {
    let eligible = ledger.eligible(&waiter(999, request, None), START, &mut fifo)?;
    Some(eligible.choose(|offer| offer.first_fit("".into())).devices().to_vec())
}

fn occupy(ledger: &mut Ledger, busy: impl Iterator<Item = usize>) {
    busy.for_each(|at| ask(ledger, at as u64 + 1, &format!("g{at}"), None));
}

fn all_but_partners(a: usize, b: usize) -> bool {
    a / 2 != b / 2
}

/// The same for every run, and without a pattern.
fn scattered(a: usize, b: usize, percent: u64) -> bool {
    let mix = |x: u64| (x ^ x >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(mix((a << 16 | b) as u64)) >> 32) % 100 < percent
}

#[test]
fn set_is_found_however_many_others_there_are() {
    let mut ledger = wired(64, 0, all_but_partners);
    assert_eq!(granted(&ledger, "g1 g3"), Some(vec![1, 3]));
    assert_eq!(granted(&ledger, "gpu=32").map(|set| set.len()), Some(32));
    for none in ["g0 g1", "gpu=33"] {
        let refusal = ledger.admit(&linked(none), None, None).unwrap_err();
        assert!(!refusal.undecided && refusal.cause.contains("a direct link"), "{refusal}");
    }
    occupy(&mut ledger, (0..64).step_by(2));
    assert_eq!(granted(&ledger, "gpu=32"), Some((1..64).step_by(2).collect()));

    let hidden = |a, b| if b < 48 { a % 3 != b % 3 && scattered(a, b, 90) } else { a >= 48 };
    assert_eq!(granted(&wired(64, 0, hidden), "gpu=16"), Some((48..64).collect()));
}

#[test]
fn waiter_keeps_a_linked_set_and_starts_when_one_is_free() {
    let mut ledger = wired(64, 0, all_but_partners);
    occupy(&mut ledger, (0..64).step_by(2).chain([1]));
    ledger.put(waiter(100, linked("gpu=32"), None));
    ask(&mut ledger, 101, "gpu=1", None);
    assert!(held(&ledger, 100).is_empty() && held(&ledger, 101).is_empty());
    ledger.remove(LeaseId(2));
    serve(&mut ledger);
    assert_eq!(held(&ledger, 100).len(), 32);
}

#[test]
fn largest_node_with_every_link_is_searched_to_the_end() {
    assert_eq!(granted(&wired(360, 0, |_, _| true), "gpu=360").map(|set| set.len()), Some(360));
}

#[test]
fn search_that_gives_up_says_so() {
    let ledger = wired(250, 0, |a, b| scattered(a, b, 90));
    let refusal = ledger.admit(&linked("gpu=50"), None, None).unwrap_err();
    assert!(refusal.undecided && refusal.cause.contains("gave up"), "{refusal}");
}

#[test]
fn connected_request_gets_neighbours_on_a_ring_and_on_a_large_mesh() {
    let mut ring = wired(8, 0, |a, b| b - a == 1 || b - a == 7);
    occupy(&mut ring, [2, 5].into_iter());
    assert_eq!(granted_for(&ring, connected("gpu=4")), Some(vec![0, 1, 6, 7]));
    assert_eq!(granted_for(&ring, connected("gpu=5")), None);

    let mut mesh = wired(256, 0, |a, b| b - a == 16 || (b - a == 1 && b % 16 > 0));
    occupy(&mut mesh, 64..80);
    assert!(granted_for(&mesh, connected("gpu=176")).is_some_and(|set| set[0] == 80));
    assert!(granted_for(&mesh, connected("gpu=31 g80 g255")).is_some());
    let refusal = mesh.admit(&connected("gpu=30 g0 g255"), None, None).unwrap_err();
    assert!(!refusal.undecided && refusal.cause.contains("links connect"), "{refusal}");
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn connected_request_is_met_exactly_if_some_subset_would_do(
        links in prop::collection::btree_set((0..14usize, 0..14usize), 10..90),
        counts in (1..7usize, 0..3usize),
        named in prop::collection::btree_set(0..10usize, 0..4),
        busy in prop::collection::btree_set(0..14usize, 0..6),
    ) {
        prop_assume!(named.len() <= counts.0);
        let joined = |a: usize, b: usize| links.contains(&(a.min(b), a.max(b)));
        let mut ledger = wired(14, 4, joined);
        let names = String::from_iter(named.iter().map(|at| format!(" g{at}")));
        let request = connected(&format!("a.com/gpu={} b.com/gpu={}{names}", counts.0, counts.1));
        let is_connected = |set: &[usize]| {
            let mut reached = vec![set[0]];
            while let Some(&next) = set.iter().find(|&&b| !reached.contains(&b) && reached.iter().any(|&a| joined(a, b))) {
                reached.push(next);
            }
            reached.len() == set.len()
        };
        let meets = |set: &[usize]| {
            set.len() == counts.0 + counts.1
                && set.iter().filter(|&&at| at < 10).count() == counts.0
                && named.iter().all(|at| set.contains(at))
                && is_connected(set)
        };
        let sets = (0..1u32 << 14).map(|bits| Vec::from_iter((0..14).filter(|at| bits >> at & 1 == 1)));
        let sets = Vec::from_iter(sets.filter(|set| meets(set)));
        let refusal = ledger.admit(&request, None, None).err();
        prop_assert_eq!(refusal.map(|it| it.undecided), sets.is_empty().then_some(false));

        occupy(&mut ledger, busy.iter().copied());
        let is_free = |set: &Vec<usize>| set.iter().all(|at| !busy.contains(at));
        match granted_for(&ledger, request) {
            Some(set) => prop_assert!(meets(&set) && is_free(&set), "{set:?}"),
            None => prop_assert!(!sets.iter().any(is_free)),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    /// Without the links between partners, 18 GPUs can have more sets than are listed.
    #[test]
    fn linked_request_is_met_exactly_if_some_subset_would_do(
        cut in prop::collection::vec((0..18usize, 0..18usize), 0..40),
        cuts_matter: bool,
        counts in (1..8usize, 0..4usize),
        named in prop::collection::btree_set(0..12usize, 0..2),
        busy in prop::collection::btree_set(0..18usize, 0..8),
    ) {
        let joined = |a, b| all_but_partners(a, b) && !(cuts_matter && cut.contains(&(a, b)));
        let others = if counts.1 == 0 { 0 } else { 6 };
        let mut ledger = wired(18, others, joined);
        let names = String::from_iter(named.iter().map(|at| format!(" g{at}")));
        let words = format!("a.com/gpu={} b.com/gpu={}{names}", counts.0, counts.1);
        let meets = |set: &[usize]| {
            set.len() == counts.0 + counts.1
                && set.iter().filter(|&&at| at < 18 - others).count() == counts.0
                && named.iter().all(|at| set.contains(at))
                && set.iter().all(|&b| set.iter().all(|&a| a >= b || joined(a, b)))
        };
        let sized = (0..1u32 << 18).filter(|bits| bits.count_ones() as usize == counts.0 + counts.1);
        let sets = sized.map(|bits| Vec::from_iter((0..18).filter(|at| bits >> at & 1 == 1)));
        let sets = Vec::from_iter(sets.filter(|set| meets(set)));
        let refusal = ledger.admit(&linked(&words), None, None).err();
        prop_assert_eq!(refusal.map(|it| it.undecided), sets.is_empty().then_some(false));

        occupy(&mut ledger, busy.iter().copied());
        let is_free = |set: &Vec<usize>| set.iter().all(|at| !busy.contains(at));
        match granted(&ledger, &words) {
            Some(set) => prop_assert!(meets(&set) && is_free(&set), "{set:?}"),
            None => prop_assert!(!sets.iter().any(is_free)),
        }
    }
}

#[test]
fn consecutive_set_has_no_gap_and_is_connected_by_the_links_that_there_are() {
    let consecutive = |ledger: &Ledger, words: &str| {
        let mut request = request(words);
        request.select.connected_by = Some("consecutive".into());
        granted_for(ledger, request)
    };
    let mut unlinked = wired(8, 2, |_, _| false);
    occupy(&mut unlinked, [1, 3].into_iter());
    assert_eq!(consecutive(&unlinked, "gpu=2"), Some(vec![4, 5]));
    assert_eq!(consecutive(&unlinked, "gpu=3"), None, "g6 is another vendor's");

    // Two rows of four, with links along the rows and between them.
    let mut grid = wired(8, 0, |a, b| b - a == 4 || (b - a == 1 && b != 4));
    occupy(&mut grid, [0].into_iter());
    assert_eq!(consecutive(&grid, "gpu=4"), Some(vec![4, 5, 6, 7]));
    assert_eq!(consecutive(&grid, "gpu=5"), Some(vec![1, 2, 3, 4, 5]));
    assert_eq!(consecutive(&grid, "g3 g4"), None);
}

#[test]
fn manager_that_cannot_wait_is_offered_a_connected_set_while_there_is_one() {
    let needing = |at: u32| {
        let mut device = device(&format!("g{at}"), at, "a.com/gpu", at);
        device.attributes.insert("connected-by".into(), crate::Value::Text("consecutive".into()));
        device
    };
    let findings = Findings { devices: (0..6).map(needing).collect(), ..Default::default() };
    let inventory = Inventory::join([("test", &findings)]);
    for (candidates, chosen) in [(vec![0, 2, 4, 5], [4, 5]), (vec![0, 2, 4], [0, 2])] {
        let demands = vec![crate::Demand { count: 2, candidates, ..Default::default() }];
        let offer = crate::Offer { demands, ..Default::default() };
        let eligible = crate::EligibleDevices::connected_if_possible(offer, &inventory);
        assert_eq!(eligible.choose(|offer| offer.first_fit("".into())).devices(), chosen);
    }
}
