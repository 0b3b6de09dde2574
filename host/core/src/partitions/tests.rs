use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;

/// A whole A100 of 40 GB.
pub(crate) fn a100() -> Card {
    let profile = |name: &str, gib: u64, size, starts: &[u32], most| Profile {
        name: name.into(),
        resource: format!("a.com/{}", name.replace('+', ".")),
        class: "mig".into(),
        devices: 1,
        memory: Some(gib << 30),
        size,
        starts: starts.into(),
        most,
        special: name.contains('+'),
    };
    let profiles = vec![
        profile("1g.5gb+me", 5, 1, &[0, 1, 2, 3, 4, 5, 6], 1),
        profile("1g.5gb", 5, 1, &[0, 1, 2, 3, 4, 5, 6], 7),
        profile("2g.10gb", 10, 2, &[0, 2, 4], 3),
        profile("4g.20gb", 20, 4, &[0], 1),
        profile("3g.20gb", 20, 4, &[0, 4], 2),
        profile("7g.40gb", 40, 8, &[0], 1),
    ];
    Card { slots: 8, profiles, split: Some(false), parts: Vec::new() }
}

/// Does to a card what its driver would, and fails where that would refuse.
pub(crate) fn apply(card: &mut Card, id: &str, step: &Step) {
    match step {
        Step::SetSplit(split) => {
            assert!(card.parts.is_empty() && card.split == Some(!split));
            card.split = Some(*split);
        }
        Step::Create(site) => {
            let profile = card.profile(&site.profile).unwrap().clone();
            assert!(card.split == Some(true) && profile.starts.contains(&site.start));
            assert_eq!(card.slots_under(&card.parts) & card.slots_of(site), 0, "{site} overlaps");
            let twins = card.parts.iter().filter(|it| it.site.profile == site.profile).count();
            assert!(twins < profile.most as usize);
            let id = format!("{id}-{}-{}", site.profile.replace('+', "."), site.start);
            card.parts.push(Part { site: site.clone(), devices: vec![id.parse().unwrap()] });
        }
        Step::Remove(site) => {
            let at = card.parts.iter().position(|it| it.site == *site).unwrap();
            card.parts.remove(at);
        }
    }
}

fn site(text: &str) -> Site {
    let (profile, start) = text.split_once('@').unwrap();
    Site { profile: profile.into(), start: start.parse().unwrap() }
}

/// Plans on an A100 with parts like `1g.5gb@6`. A `!` marks a busy one, and a `?` somebody else's.
fn plan(parts: &str, layout: &str) -> String {
    let (mut card, mut ours, mut busy) = (a100(), BTreeSet::new(), BTreeSet::new());
    for word in parts.split_whitespace() {
        let site = site(word.trim_end_matches(['!', '?']));
        card.split = Some(true);
        apply(&mut card, "a", &Step::Create(site.clone()));
        ours.extend((!word.ends_with('?')).then(|| site.clone()));
        busy.extend(word.ends_with('!').then_some(site));
    }
    match card.plan(&layout.parse().unwrap(), &ours, |part| busy.contains(&part.site)) {
        Ok(steps) => Vec::from_iter(steps.iter().map(Step::to_string)).join(", "),
        Err(why) => why.to_string(),
    }
}

#[test]
fn layout_is_read_however_it_is_spelt_and_written_one_way() {
    for text in
        ["3g.20gb,2x1g.5gb", " 1G.5GB, 3g.20gb ,1g.5gb", "2 x 1g.5gb,1x3g.20gb", "2*1g.5gb,3g.20gb"]
    {
        assert_eq!(text.parse::<Layout>().unwrap().to_string(), "3g.20gb,2x1g.5gb", "{text}");
    }
    assert!("Whole".parse::<Layout>().unwrap().is_whole());
    assert_eq!("cpx".parse::<Layout>().unwrap().to_string(), "cpx");
    let huge = "99999999999xa";
    for text in
        ["", ",", "a,", "a b", "whole,a", "0xa", "65xa", "40xa,40xb", "2x", "2x2xa", huge, "é"]
    {
        assert!(text.parse::<Layout>().is_err(), "{text}");
    }
}

#[test]
fn parts_are_placed_so_that_larger_ones_stay_possible() {
    assert_eq!(plan("", "1g.5gb"), "split the card, make 1g.5gb at slot 6");
    assert_eq!(plan("", "3g.20gb"), "split the card, make 3g.20gb at slot 4");
    assert_eq!(plan("1g.5gb@6", "2g.10gb,1g.5gb"), "make 2g.10gb at slot 4");
}

#[test]
fn parts_that_match_are_kept_and_busy_ones_before_idle_ones() {
    assert_eq!(plan("1g.5gb@0 3g.20gb@4", "3g.20gb,1g.5gb"), "");
    assert_eq!(plan("1g.5gb@0! 1g.5gb@6", "1g.5gb"), "remove 1g.5gb at slot 6");
    assert_eq!(
        plan("1g.5gb@0 1g.5gb@1 1g.5gb@4!", "3g.20gb,2x1g.5gb"),
        "remove 1g.5gb at slot 0, remove 1g.5gb at slot 1, make 3g.20gb at slot 0, make 1g.5gb at slot 5"
    );
    assert_eq!(plan("1g.5gb@0", "whole"), "remove 1g.5gb at slot 0, make the card whole");
}

#[test]
fn part_that_somebody_else_made_counts_or_stays_beside_the_layout() {
    assert_eq!(plan("3g.20gb@0?", "2x3g.20gb"), "make 3g.20gb at slot 4");
    assert_eq!(plan("1g.5gb@5?", "3g.20gb"), "make 3g.20gb at slot 0");
    for layout in ["whole", "7g.40gb", "4g.20gb"] {
        assert!(plan("1g.5gb@0?", layout).starts_with("Hostler did not make 1g.5gb at slot 0"));
    }
}

#[test]
fn layout_that_cannot_be_placed_is_refused_with_the_cause() {
    assert!(plan("", "9g").starts_with("it has no profile 9g, only 1g.5gb+me, 1g.5gb, 2g.10gb"));
    assert_eq!(plan("", "8x1g.5gb"), "it can have at most 7 of 1g.5gb");
    assert_eq!(plan("", "7g.40gb,1g.5gb"), "those parts take 9 slots, and it has 8");
    assert_eq!(
        plan("", "4g.20gb,2x2g.10gb"),
        "those parts do not fit together, because 4g.20gb takes 4 from slot 0 and 2g.10gb takes 2 \
         from slot 0 or 2 or 4"
    );
}

#[test]
fn mode_of_a_whole_card_replaces_another_in_one_step() {
    let mode = |name: &str| Profile { name: name.into(), size: 8, ..a100().profiles[5].clone() };
    let parts = vec![Part { site: site("cpx@0"), devices: vec!["p0".parse().unwrap()] }];
    let card = Card { slots: 8, profiles: vec![mode("cpx"), mode("qpx")], split: None, parts };
    let plan =
        |layout: &str| card.plan(&layout.parse().unwrap(), &[site("cpx@0")].into(), |_| false);
    let steps = plan("qpx").unwrap();
    assert_eq!(steps, [Step::Create(site("qpx@0"))]);
    assert!(card.changes_mode(&steps[0]));
    assert_eq!(card.in_the_way(&"card".parse().unwrap(), &steps), card.parts[0].devices);
    assert_eq!(plan("whole").unwrap(), [Step::Remove(site("cpx@0"))]);
}

/// Whether these profiles can be added to `taken`, by trying everything.
fn fits(profiles: &[&Profile], taken: Slots) -> bool {
    let [first, rest @ ..] = profiles else { return true };
    let mut places = first.starts.iter().map(|&start| first.slots_at(start));
    places.any(|slots| slots & taken == 0 && fits(rest, taken | slots))
}

proptest! {
    #[test]
    fn plan_reaches_every_layout_that_fits_and_leaves_other_parts_alone(
        existing in prop::collection::vec((1..6_usize, 0..7_u32, 0..4_u8), 0..12),
        wanted in prop::collection::vec(1..6_usize, 1..5),
        crash_after in 0..8_usize,
    ) {
        let (mut card, mut ours) = (Card { split: Some(true), ..a100() }, BTreeSet::new());
        for (profile, start, maker) in existing {
            let profile = card.profiles[profile].clone();
            if profile.starts.contains(&start) && card.slots_under(&card.parts) & profile.slots_at(start) == 0 {
                apply(&mut card, "a", &Step::Create(profile.site(start)));
                ours.extend((maker > 0).then(|| profile.site(start)));
            }
        }
        let foreign = Vec::from_iter(card.parts.iter().filter(|it| !ours.contains(&it.site)).cloned());
        let profiles = a100().profiles;
        let names = Vec::from_iter(wanted.iter().map(|&at| profiles[at].name.as_str()));
        let layout: Layout = names.join(",").parse().unwrap();
        let mut missing = Vec::from_iter(wanted.iter().map(|&at| &profiles[at]));
        for part in &foreign {
            let twin = missing.iter().position(|it| it.name == part.site.profile);
            twin.map(|at| missing.remove(at));
        }

        let planned = card.plan(&layout, &ours, |_| false);
        prop_assert_eq!(planned.is_ok(), fits(&missing, card.slots_under(&foreign)));
        let Ok(first) = planned else { return Ok(()) };
        // A plan that is cut short anywhere is finished by the next, in no more steps.
        let mut count = 0;
        for most in [crash_after, usize::MAX] {
            for step in card.plan(&layout, &ours, |_| false).unwrap().iter().take(most) {
                apply(&mut card, "a", step);
                if let Step::Create(site) = step {
                    ours.insert(site.clone());
                }
                count += 1;
            }
        }
        prop_assert_eq!(count, first.len());
        prop_assert_eq!(card.plan(&layout, &ours, |_| false), Ok(Vec::new()));
        prop_assert!(foreign.iter().all(|part| card.parts.contains(part)));
        let own = card.parts.iter().filter(|it| !foreign.contains(it)).map(|it| &it.site.profile);
        let (mut own, mut missing) = (Vec::from_iter(own), Vec::from_iter(missing.iter().map(|it| &it.name)));
        own.sort();
        missing.sort();
        prop_assert_eq!(own, missing);
    }
}
