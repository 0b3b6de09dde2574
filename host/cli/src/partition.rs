//! `hostler partition`.

use std::time::Duration;

use anyhow::bail;
use clap::Args;
use hostler_api::{Card, CardState, Client, Part, Profile};
use hostler_core::bytes;
use hostler_core::partitions::Layout;

use crate::output::{self, Format, joined_or_dash, note, or_dash, table};

const POLL: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct Flags {
    /// The card's id, index or PCI address; without it, every card that can be split is listed
    device: Option<String>,
    /// The parts that the card is to have, like 3g.20gb,2x1g.5gb or cpx, or `whole`; without it, the
    /// card's profiles and parts are shown
    layout: Option<String>,
    /// Return once the layout is stored, without waiting until the card has it
    #[arg(long, requires = "layout")]
    no_wait: bool,
    /// Stop keeping the card's layout, and leave its parts as they are
    #[arg(long, requires = "device", conflicts_with = "layout")]
    forget: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn run(mut client: Client, flags: Flags) -> anyhow::Result<()> {
    let Flags { device, layout, no_wait, forget, format: Format { json } } = flags;
    let Some(device) = device else { return list(&client.cards().await?, json) };
    let card = match &layout {
        Some(layout) if no_wait => client.set_layout(&device, layout).await?,
        Some(layout) => {
            let card = client.set_layout(&device, layout).await?;
            wait(&mut client, card, &layout.parse()?).await?
        }
        None if forget => client.forget_layout(&device).await?,
        None => client.card(&device).await?,
    };
    if json {
        return output::json(&card);
    }
    note_simulation([&card]);
    let mut text = summary(std::slice::from_ref(&card))?;
    if !card.parts.is_empty() {
        let rows = card.parts.iter().map(|it| part(&card, it));
        text += &format!("\n{}", table(["PART", "SLOTS", "MADE BY", "LEASES", "DEVICES"], rows)?);
    }
    if layout.is_none() && !forget {
        let heading = ["PROFILE", "RESOURCE", "DEVICES", "MEMORY", "SLOTS", "STARTS AT", "MOST"];
        text += &format!("\n{}", table(heading, card.profiles.iter().map(profile))?);
    }
    output::print(&text)
}

/// Follows the card by its id, because a change may shift the indexes.
async fn wait(client: &mut Client, mut card: Card, layout: &Layout) -> anyhow::Result<Card> {
    let (wanted, mut said) = (layout.to_string(), None);
    loop {
        let label = &card.label;
        // The daemon drops the layout `whole` once the card has it.
        let is_done = layout.is_whole() && card.layout.is_none() && !card.split;
        if is_done {
            return Ok(card);
        }
        if card.layout.as_ref() != Some(&wanted) {
            bail!("somebody has changed the layout of {label} meanwhile");
        }
        match (card.state, &card.reason) {
            (CardState::Ready, _) => return Ok(card),
            (CardState::Failed, why) => bail!(
                "{label} does not have the layout {wanted} yet: {}\n  help: the daemon keeps \
                 trying; to stop it, run `hostler partition {} --forget`",
                why.as_deref().unwrap_or_default(),
                card.id
            ),
            (CardState::Waiting, Some(why)) if card.reason != said => {
                note(format!("{label} is waiting: {why}"));
                if said.replace(why.clone()).is_none() {
                    note("the daemon goes on even if you press Ctrl-C; --forget stops it");
                }
            }
            _ => {}
        }
        tokio::time::sleep(POLL).await;
        card = client.card(card.id.as_str()).await?;
    }
}

fn list(cards: &[Card], json: bool) -> anyhow::Result<()> {
    if json {
        return output::json(&cards);
    }
    if cards.is_empty() {
        note("no card of this node can be split");
        return Ok(());
    }
    note_simulation(cards);
    let mut models: Vec<[String; 2]> = Vec::new();
    for card in cards {
        let profiles = joined_or_dash(card.profiles.iter().map(|it| it.name.clone()), " ");
        let row = [card.model.clone(), profiles];
        if !models.contains(&row) {
            models.push(row);
        }
    }
    output::print(&format!("{}\n{}", summary(cards)?, table(["MODEL", "PROFILES"], models)?))
}

fn note_simulation<'a>(cards: impl IntoIterator<Item = &'a Card>) {
    if cards.into_iter().any(|card| card.simulated) {
        note("simulated node");
    }
}

fn summary(cards: &[Card]) -> anyhow::Result<String> {
    let row = |card: &Card| {
        let parts = match &card.parts[..] {
            _ if card.slots == 0 => "-".into(),
            [] if card.split => "none".into(),
            [] => "whole".into(),
            parts => joined_or_dash(parts.iter().map(|part| part.profile.clone()), ","),
        };
        let layout = card.layout.clone().or(card.on_demand.then(|| "on demand".into()));
        let state = match card.state {
            CardState::Ready => "ready",
            CardState::Changing => "changing",
            CardState::Waiting => "waiting",
            CardState::Failed => "failed",
        };
        let reason = card.reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
        [card.label.clone(), card.model.clone(), parts, or_dash(layout), format!("{state}{reason}")]
    };
    table(["CARD", "MODEL", "PARTS", "LAYOUT", "STATE"], cards.iter().map(row))
}

fn part(card: &Card, part: &Part) -> [String; 5] {
    let Part { profile, start, devices, own, leases } = part;
    let slots = match card.profiles.iter().find(|it| it.name == *profile) {
        Some(Profile { size: size @ 2.., .. }) => format!("{start}-{}", start + size - 1),
        _ => start.to_string(),
    };
    [
        profile.clone(),
        slots,
        if *own { "hostler" } else { "another" }.into(),
        joined_or_dash(leases.iter().map(ToString::to_string), ","),
        joined_or_dash(devices.iter().map(ToString::to_string), ","),
    ]
}

fn profile(profile: &Profile) -> [String; 7] {
    let Profile { name, resource, devices, memory, size, starts, most } = profile.clone();
    let starts = joined_or_dash(starts.iter().map(u32::to_string), ",");
    let memory = or_dash(memory.map(bytes));
    [name, resource, devices.to_string(), memory, size.to_string(), starts, most.to_string()]
}
