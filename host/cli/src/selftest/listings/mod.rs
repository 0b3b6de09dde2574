//! The vendors whose tool prints one list of cards, against that list.

mod tools;

use hostler_api::Device;

use super::comparison::{Comparison, links_between, reading, with_retries};
use super::report::{Checked, Outcome};
use super::session::Session;
use super::tool::Tool;
use crate::output::counted;
pub use tools::VENDORS;

/// Two sensors of one card, or two moments, can differ by this much.
const TOLERANCE_CELSIUS: f64 = 10.0;

pub struct Vendor {
    pub plugin: &'static str,
    tool: &'static str,
    /// Where the tool is installed, if that may be off the `PATH`.
    folders: &'static str,
    arguments: &'static [&'static str],
    parse: fn(&str) -> anyhow::Result<Vec<Card>>,
    /// Each fact's name, and Hostler's value for it.
    facts: &'static [(&'static str, Lookup)],
    /// Whether the tool also lists cards that are not this plugin's to find.
    lists_others: bool,
}

type Lookup = fn(&Device) -> Option<String>;

/// What a tool says of one card.
#[derive(Debug, Default, PartialEq)]
struct Card {
    /// Its PCI address or, if its plugin knows none, the name of its node.
    place: String,
    /// In the order of [`Vendor::facts`].
    facts: Vec<Option<String>>,
    celsius: Option<f64>,
    /// The places of the cards that it is linked to, if the tool knows links.
    peers: Option<Vec<String>>,
}

impl Card {
    fn among<'a>(&self, devices: &'a [Device]) -> Option<&'a Device> {
        devices.iter().find(|device| is_at(device, &self.place))
    }
}

fn is_at(device: &Device, place: &str) -> bool {
    device.pci.as_deref() == Some(place) || device.nodes.iter().any(|it| it.path.ends_with(place))
}

pub async fn compare(session: &mut Session<'_>) {
    for vendor in VENDORS {
        vendor.compare(session).await;
    }
}

impl Vendor {
    async fn compare(&self, session: &mut Session<'_>) {
        let devices = session.devices_of(self.plugin);
        if devices.is_empty() && self.lists_others {
            return;
        }
        let cards = match self.list(session).await {
            Ok(cards) if !(cards.is_empty() && devices.is_empty()) => cards,
            Err(error) if !devices.is_empty() => {
                return session.report.add(Some(self.plugin), "discovery", Err(error));
            }
            _ => return,
        };
        session.report.add(Some(self.plugin), "discovery", self.discovery(&devices, &cards));
        if cards.iter().any(|card| card.peers.is_some()) {
            let outcome = self.topology(session, &devices, &cards).await;
            session.report.add(Some(self.plugin), "topology", outcome);
        }
        if cards.iter().any(|card| card.celsius.is_some()) {
            let outcome = with_retries(session, async |session| self.readings(session).await).await;
            session.report.add(Some(self.plugin), "readings", outcome);
        }
    }

    /// Leaves out the cards that the operator has given to another plugin.
    async fn list(&self, session: &Session<'_>) -> Checked<Vec<Card>> {
        let tool = Tool::find(session, &[self.tool], self.folders)?;
        let mut cards = tool.ask(self.arguments, self.parse).await?;
        let all = &session.status().devices;
        cards.retain(|card| card.among(all).is_none_or(|device| device.plugin == self.plugin));
        Ok(cards)
    }

    fn discovery(&self, devices: &[Device], cards: &[Card]) -> Outcome {
        let mut comparison = Comparison::with(self.tool);
        for card in cards {
            let Some(device) = card.among(devices) else {
                if !self.lists_others {
                    comparison.lacks(&card.place);
                }
                continue;
            };
            comparison.agree();
            for ((name, ours), theirs) in self.facts.iter().zip(&card.facts) {
                let what = format!("the {name} of {}", device.label);
                comparison.same(what, ours(device), theirs.clone());
            }
        }
        // The tools pass over most of what is built into a processor.
        let is_card = |device: &&Device| !["igpu", "npu"].contains(&device.class.as_str());
        for device in devices.iter().filter(is_card) {
            if !cards.iter().any(|card| is_at(device, &card.place)) {
                comparison.unlisted(device);
            }
        }
        comparison.outcome(&counted(devices.len(), "device"))
    }

    async fn topology(
        &self,
        session: &mut Session<'_>,
        devices: &[Device],
        cards: &[Card],
    ) -> Outcome {
        let (topology, mut comparison) =
            (session.client.topology().await?, Comparison::with(self.tool));
        let found = Vec::from_iter(cards.iter().filter_map(|it| Some((it, it.among(devices)?))));
        let names = |from: &Card, to: &Card| from.peers.iter().flatten().any(|it| *it == to.place);
        let word = |is_linked| Some(if is_linked { "present" } else { "absent" });
        for (at, (first, a)) in found.iter().enumerate() {
            for (second, b) in &found[at + 1..] {
                // Without PCI addresses, every link is one of the vendor's own.
                let ours = !links_between(&topology, a, b).is_empty();
                let theirs = names(first, second) || names(second, first);
                let what = format!("the link between {} and {}", a.label, b.label);
                comparison.same(what, word(ours), word(theirs));
            }
        }
        comparison.outcome("the links")
    }

    async fn readings(&self, session: &mut Session<'_>) -> Outcome {
        let cards = self.list(session).await?;
        session.refresh().await?;
        let (devices, mut comparison) =
            (session.devices_of(self.plugin), Comparison::with(self.tool));
        for card in &cards {
            let Some(device) = card.among(&devices) else { continue };
            let (what, ours) =
                (format!("the temperature of {}", device.label), reading(device, "temperature"));
            comparison.near(what, ours, card.celsius, TOLERANCE_CELSIUS);
        }
        comparison.outcome("the readings")
    }
}
