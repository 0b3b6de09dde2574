//! AMD's GPUs, against `rocm-smi` or `amd-smi`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use hostler_api::Device;
use serde_json::Value;

use super::comparison::{
    Comparison, MIB, links_between, memory_mib, pci_address, reading, with_retries,
};
use super::job::Job;
use super::leases;
use super::report::{Checked, Outcome, skip};
use super::session::Session;
use super::tool::{Tool, json_in};
use crate::output::counted;

pub const PLUGIN: &str = "amd";
const ROCM_SMI: &str = "rocm-smi";
const NOT_ATTEMPTED: [&str; 2] = [
    "whether a job's managed memory on an AMD GPU is attributed to its lease",
    "whether memory can be allocated through an MI300's spare card node",
];

/// What a tool says of a card, or of one of its partitions.
#[derive(Debug, Default, PartialEq)]
struct Card {
    /// The tool's own.
    number: u32,
    /// A PCI address without its function, in which partitions differ.
    slot: String,
    memory_mib: Option<f64>,
    used_mib: Option<f64>,
    celsius: Option<f64>,
    percent: Option<f64>,
}

fn slot(address: &str) -> Option<String> {
    Some(pci_address(address)?.split_once('.')?.0.into())
}

type Sections = BTreeMap<String, BTreeMap<String, String>>;

fn parse_rocm_smi(printed: &str) -> anyhow::Result<Vec<Card>> {
    let card = |(name, values): (String, BTreeMap<String, String>)| {
        let number = |key: &str| values.get(key)?.parse::<f64>().ok();
        let sensor = |name| number(&format!("Temperature (Sensor {name}) (C)"));
        Some(Card {
            number: name.strip_prefix("card")?.parse().ok()?,
            slot: slot(values.get("PCI Bus")?)?,
            memory_mib: number("VRAM Total Memory (B)").map(|bytes| bytes / MIB),
            used_mib: number("VRAM Total Used Memory (B)").map(|bytes| bytes / MIB),
            celsius: sensor("edge").or(sensor("junction")),
            percent: number("GPU use (%)"),
        })
    };
    Ok(json_in::<Sections>(printed)?.into_iter().filter_map(card).collect())
}

fn parse_amd_smi(printed: &str) -> anyhow::Result<Vec<Card>> {
    let card = |(number, entry): (u32, Value)| {
        Some(Card { number, slot: slot(entry["bdf"].as_str()?)?, ..Card::default() })
    };
    let cards = (0..).zip(json_in::<Vec<Value>>(printed)?).map(card).collect::<Option<_>>();
    cards.context("a GPU has no `bdf`")
}

async fn list(tool: &Tool) -> Checked<Vec<Card>> {
    if tool.name != ROCM_SMI {
        return tool.ask(&["list", "--json"], parse_amd_smi).await;
    }
    let shown = ["--showbus", "--showmeminfo", "vram", "--showtemp", "--showuse", "--json"];
    tool.ask(&shown, parse_rocm_smi).await
}

pub async fn compare(session: &mut Session<'_>) {
    let devices = session.devices_of(PLUGIN);
    let listed = async {
        let tool = Tool::find(session, &[ROCM_SMI, "amd-smi"], "/opt/rocm/bin")?;
        Checked::Ok((list(&tool).await?, tool))
    };
    let listed = listed.await;
    if devices.is_empty() && !listed.as_ref().is_ok_and(|(cards, _)| !cards.is_empty()) {
        return;
    }
    let outcomes = match &listed {
        Ok((cards, tool)) => [
            discovery(tool.name, &devices, cards),
            topology(session, tool, &devices, cards).await,
            with_retries(session, async |session| readings(session, tool).await).await,
        ],
        Err(error) => [(); 3].map(|()| Err(error.clone())),
    };
    for (name, outcome) in ["discovery", "topology", "readings"].into_iter().zip(outcomes) {
        session.report.add(Some(PLUGIN), name, outcome);
    }
    session.report.not_attempted(&NOT_ATTEMPTED);
}

fn device_of<'a>(card: &Card, devices: &'a [Device]) -> Option<&'a Device> {
    devices.iter().find(|it| it.pci.as_deref().and_then(slot).as_ref() == Some(&card.slot))
}

/// The tools divide a card's figures among its partitions in ways of their own.
fn whole<'a>(card: &Card, devices: &'a [Device]) -> Option<&'a Device> {
    device_of(card, devices).filter(|device| device.parent.is_none())
}

fn discovery(tool: &'static str, devices: &[Device], cards: &[Card]) -> Outcome {
    let mut comparison = Comparison::with(tool);
    for card in cards {
        match device_of(card, devices) {
            Some(device) => {
                let (what, ours) = (format!("the slot of {}", device.label), device.pci.as_deref());
                comparison.same(what, ours.and_then(slot), Some(card.slot.clone()));
            }
            None => comparison.lacks(format!("a GPU at {}", card.slot)),
        }
        // An integrated GPU has the machine's memory, of which the tools show only a part.
        if let Some(device) = whole(card, devices).filter(|device| device.class == "gpu") {
            let what = format!("the memory of {} in MiB", device.label);
            let within = card.memory_mib.unwrap_or_default() / 100.0;
            comparison.near(what, memory_mib(device), card.memory_mib, within);
        }
    }
    for device in devices {
        if cards.iter().all(|card| device_of(card, std::slice::from_ref(device)).is_none()) {
            comparison.unlisted(device);
        }
    }
    comparison.outcome(&counted(cards.len(), "GPU"))
}

async fn topology(
    session: &mut Session<'_>,
    tool: &Tool,
    devices: &[Device],
    cards: &[Card],
) -> Outcome {
    if tool.name != ROCM_SMI {
        return skip("only rocm-smi's links are understood");
    }
    if cards.iter().filter(|card| whole(card, devices).is_some()).count() < 2 {
        return skip("it needs two GPUs that are not partitioned");
    }
    let theirs: Sections = tool.ask(&["--showtopotype", "--json"], json_in).await?;
    let topology = session.client.topology().await?;
    let mut comparison = Comparison::with(tool.name);
    for (a, b) in cards.iter().flat_map(|a| cards.iter().map(move |b| (a, b))) {
        let Some((one, other)) = whole(a, devices).zip(whole(b, devices)) else { continue };
        let key = format!("(Topology) Link type between DRM devices {} and {}", a.number, b.number);
        let word = theirs.get("system").and_then(|system| system.get(&key)).map(String::as_str);
        let is_xgmi = links_between(&topology, one, other).iter().any(|link| link.kind == "xgmi");
        comparison.same(
            format!("the link from {} to {}", one.label, other.label),
            Some(if is_xgmi { "XGMI" } else { "PCIE" }),
            word.filter(|word| matches!(*word, "XGMI" | "PCIE")),
        );
    }
    comparison.outcome("the links")
}

async fn readings(session: &mut Session<'_>, tool: &Tool) -> Outcome {
    let cards = list(tool).await?;
    session.refresh().await?;
    let (devices, mut comparison) = (session.devices_of(PLUGIN), Comparison::with(tool.name));
    for card in &cards {
        // A card that sleeps is not read, since that would wake it.
        let is_awake = |device: &&Device| device.readings.contains_key("temperature");
        let Some(device) = whole(card, &devices).filter(is_awake) else { continue };
        let label = &device.label;
        let ours = |name, unit: f64| reading(device, name).map(|value| value / unit);
        let what = |name| format!("the {name} of {label}");
        comparison.near(what("temperature"), ours("temperature", 1.0), card.celsius, 10.0);
        // Somebody's work changes these from moment to moment.
        if device.leases.is_empty() && device.occupants.is_empty() {
            comparison.near(what("MiB in use"), ours("memory-used", MIB), card.used_mib, 128.0);
            comparison.near(what("utilisation"), ours("utilisation", 0.01), card.percent, 15.0);
        }
    }
    comparison.outcome("the readings")
}

/// Each MI300 has a card node for every partition that it could have. The driver opens one for
/// anybody, without tying it to a partition.
pub async fn check_spare_cards(session: &mut Session<'_>, outsider: &mut Checked<Job>) {
    if session.devices_of(PLUGIN).is_empty() {
        return;
    }
    let check = async {
        session.require_real()?;
        let nodes = session.read_files(partition_cards).await?;
        if nodes.is_empty() {
            return skip("no GPU has card nodes for partitions, as an MI300 has");
        }
        let (job, who) =
            (outsider.as_mut().map_err(|error| error.clone())?, "a job without a device");
        leases::is_denied(session, job, who, nodes, "of possible partitions").await
    };
    let outcome = check.await;
    session.report.add(Some(PLUGIN), "spare-cards", outcome);
}

fn partition_cards(root: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(root.join("sys/class/drm")).into_iter().flatten().flatten();
    let node = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        name.strip_prefix("card")?.parse::<u32>().ok()?;
        let parent = fs::read_link(entry.path().join("device")).ok()?;
        let is_partition = parent.file_name()?.to_str()?.starts_with("amdgpu_xcp");
        is_partition.then(|| root.join("dev/dri").join(name))
    };
    entries.filter_map(node).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_tools_are_read_below_their_warnings() {
        let printed = r#"WARNING: AMD GPU device(s) is/are in a low-power state
{"card3": {"PCI Bus": "0000:C1:00.0", "VRAM Total Memory (B)": "2097152", "GPU use (%)": "7", "VRAM Total Used Memory (B)": "None", "Temperature (Sensor edge) (C)": "N/A", "Temperature (Sensor junction) (C)": "41.0"}}
"#;
        let card = Card { number: 3, slot: "0000:c1:00".into(), ..Card::default() };
        let read = Card { memory_mib: Some(2.0), celsius: Some(41.0), percent: Some(7.0), ..card };
        assert_eq!(parse_rocm_smi(printed).unwrap(), [read]);

        let printed =
            "[\n    {\n        \"gpu\": 0,\n        \"bdf\": \"0000:0c:00.1\"\n    }\n]\n";
        let card = Card { slot: "0000:0c:00".into(), ..Card::default() };
        assert_eq!(parse_amd_smi(printed).unwrap(), [card]);
        assert!(parse_amd_smi("[{\"gpu\": 0}]").is_err() && parse_rocm_smi("no driver").is_err());
    }

    #[test]
    fn fuzzing_gives_each_card_a_slot() {
        let listings = [
            "WARNING: a\n{\"card3\": {\"PCI Bus\": \"0000:C1:00.0\", \"GPU use (%)\": \"7\"}}",
            "[{\"gpu\": 0, \"bdf\": \"0000:0c:00.1\"}]",
        ];
        hostler_test_support::fuzz::run(&listings, |mutant| {
            let parse = [parse_rocm_smi, parse_amd_smi][mutant.of];
            let Ok(cards) = parse(&mutant.text()) else { return false };
            assert!(cards.iter().all(|card| card.slot.split(':').count() == 3));
            true
        });
    }
}
