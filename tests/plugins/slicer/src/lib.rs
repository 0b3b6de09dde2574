//! A vendor plugin with one card of four slots, for the tests of partitioning. A test's program
//! stands for the hardware, and the settings `describe` and `step` say how the plugin misbehaves.

use hostler_sdk::discovery::{Discovery, Findings, Job, Needs};
use hostler_sdk::partitioning::{Card, Part, Partitioning, Profile};
use hostler_sdk::{Attributes, Device, Result, control, programs, settings};

hostler_sdk::manifest!(
    r#"
name = "slicer"
version = "0.1.0"
description = "Splits a made-up card"

[capabilities.run]
show = ["/opt/hostler-test/bin/slicectl", "show"]
change = ["/opt/hostler-test/bin/slicectl", "{verb}", "{object}"]
"#
);
hostler_sdk::export_discovery!(Slicer);
hostler_sdk::export_partitioning!(Slicer);

pub struct Slicer;

const CARD: &str = "card";

/// Does what the setting for a function says, and returns the word for the caller's own cases.
fn misbehave(function: &str) -> String {
    let word = settings::all().text(function).unwrap_or_default().to_owned();
    match word.as_str() {
        "spin" => loop {
            std::hint::black_box(());
        },
        "panic" => panic!("asked to panic in {function}"),
        _ => word,
    }
}

fn profile(name: &str, size: u32) -> Profile {
    Profile {
        name: name.into(),
        resource: format!("example.com/{name}"),
        class: "slice".into(),
        devices: 1,
        memory: Some(u64::from(size) << 30),
        size,
        starts: (0..4).step_by(size as usize).collect(),
        most: 4 / size,
        attributes: Vec::new(),
    }
}

/// The program prints `split` if the card is, and a line like `half-2 made` for each part.
fn card() -> Result<Card> {
    let shown = programs::text("show", &[])?;
    let part = |line: &str| {
        let (id, state) = line.split_once(' ')?;
        let (profile, start) = id.split_once('-')?;
        let devices = Vec::from_iter((state == "made").then(|| id.to_owned()));
        Some(Part { profile: profile.into(), start: start.parse().ok()?, devices })
    };
    Ok(Card {
        slots: 4,
        profiles: vec![profile("quarter", 1), profile("half", 2)],
        split: Some(shown.lines().any(|line| line == "split")),
        parts: shown.lines().filter_map(part).collect(),
        attributes: Vec::new(),
    })
}

fn change(card: &Device, verb: &str, object: &str) -> Result<()> {
    match misbehave("step").as_str() {
        "nothing" => Ok(()),
        "write" => Ok(control::write(card, "reset", "1")?),
        _ => Ok(programs::text("change", &[verb, object]).map(drop)?),
    }
}

impl Discovery for Slicer {
    fn discover() -> Result<Findings> {
        let Card { split, parts, .. } = card()?;
        let withheld = (split == Some(true)).then(|| "it is split".into());
        let mut devices =
            vec![Device { withheld, ..Device::new(CARD, 0, "example.com/card", "card") }];
        for Part { profile, start, devices: ids } in parts {
            let resource = format!("example.com/{profile}");
            let device = |id| Device {
                parent: Some(CARD.into()),
                ..Device::new(id, start, &resource, "slice")
            };
            devices.extend(ids.into_iter().map(device));
        }
        Ok(Findings::new(devices, Vec::new()))
    }

    fn environment(_: &Job) -> Result<Needs> {
        Ok(Needs::variables([]))
    }
}

impl Partitioning for Slicer {
    fn describe(_: &Device) -> Result<Option<Card>> {
        let mut card = card()?;
        let part = |profile: &str, start, id: &str| Part {
            profile: profile.into(),
            start,
            devices: vec![id.into()],
        };
        let parts = match misbehave("describe").as_str() {
            "slots" => return Ok(Some(Card { slots: 65, ..card })),
            "many" => return Ok(Some(Card { profiles: vec![profile("half", 2); 65], ..card })),
            "beyond" => {
                card.profiles[1].starts.push(u32::MAX);
                return Ok(Some(card));
            }
            "name" => {
                card.profiles[0].name = "\x1b[2J".into();
                return Ok(Some(card));
            }
            "overlap" => vec![part("half", 0, "a"), part("quarter", 1, "b")],
            "misplaced" => vec![part("half", 1, "a")],
            "itself" => vec![part("half", 0, CARD)],
            "phantom" => vec![part("half", 0, "a")],
            _ => return Ok(Some(card)),
        };
        Ok(Some(Card { parts, split: Some(true), ..card }))
    }

    fn set_split(card: &Device, split: bool) -> Result<()> {
        change(card, if split { "split" } else { "join" }, CARD)
    }

    fn create(card: &Device, profile: &str, start: u32) -> Result<()> {
        change(card, "create", &format!("{profile}-{start}"))
    }

    fn remove(card: &Device, profile: &str, start: u32) -> Result<()> {
        change(card, "remove", &format!("{profile}-{start}"))
    }
}
