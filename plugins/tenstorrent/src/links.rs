//! Finds the links between chips. Only the chips' firmware knows their Ethernet cables, so the
//! operator lists those.

use std::collections::BTreeMap;

use hostler_sdk::{Attribute, Device, Link, Value, discovery, settings};

use crate::chips::share_a_board;

/// A Wormhole has this many Ethernet channels, and a Blackhole has fewer.
const MAX_CHANNELS: u32 = 16;

/// The links, and a note for each setting that is ignored.
pub fn between(chips: &[Device]) -> (Vec<Link>, Vec<String>) {
    let (mut channels, mut notes) = (BTreeMap::new(), Vec::new());
    let position = |address: &str| {
        // `lspci` leaves the first domain out.
        let names = [address.to_ascii_lowercase(), format!("0000:{address}").to_ascii_lowercase()];
        chips.iter().position(|chip| chip.pci.as_ref().is_some_and(|it| names.contains(it)))
    };
    for setting in settings::all() {
        let ends = cable(&setting).and_then(|(a, b, count)| match (position(a), position(b)) {
            (Some(a), Some(b)) if a == b => Err("it names one chip twice".into()),
            (Some(a), Some(b)) => Ok(((a.min(b) as u32, a.max(b) as u32), count)),
            (None, _) => Err(format!("no chip has the PCI address {a}")),
            (_, None) => Err(format!("no chip has the PCI address {b}")),
        });
        match ends {
            Ok((pair, count)) => *channels.entry(pair).or_default() += count,
            Err(why) => notes.push(format!("the setting {} is ignored: {why}", setting.name)),
        }
    }
    let mut links = discovery::links(chips, "same-board", |chip| {
        chips.iter().filter(|other| share_a_board(chip, other)).map(|other| other.index).collect()
    });
    let ethernet = |((a, b), count)| Link { a, b, kind: "ethernet".into(), count, bandwidth: None };
    links.extend(channels.into_iter().map(ethernet));
    (links, notes)
}

/// The two addresses and the number of channels in an item of `ethernet`.
fn cable(setting: &Attribute) -> Result<(&str, &str, u32), String> {
    if setting.name.split('.').next() != Some("ethernet") {
        return Err("there is only the list `ethernet`".into());
    }
    let words = match &setting.value {
        Value::Text(text) => {
            let words = text.split(|c: char| c.is_whitespace() || c == ',');
            words.filter(|word| !word.is_empty()).collect()
        }
        _ => Vec::new(),
    };
    match words[..] {
        [a, b] => Ok((a, b, 1)),
        [a, b, count] if let Ok(count @ 1..=MAX_CHANNELS) = count.parse() => Ok((a, b, count)),
        _ => Err(format!(
            "write two PCI addresses and up to {MAX_CHANNELS} channels, like \
             \"0000:01:00.0 0000:41:00.0 4\""
        )),
    }
}
