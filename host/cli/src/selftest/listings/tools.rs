//! How each vendor's tool is asked for its cards, and how its answer is read.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use hostler_api::Device;
use serde_json::Value;

use super::{Card, Vendor};
use crate::selftest::comparison::{integer, pci_address, text};
use crate::selftest::tool::json_in;

const LSPCI: &[&str] = &["-D", "-n", "-vmm", "-k"];

pub const VENDORS: &[Vendor] = &[
    Vendor {
        plugin: "intel",
        tool: "xpu-smi",
        folders: "/usr/bin",
        arguments: &["discovery", "-j"],
        parse: xpu_smi,
        facts: &[("card node", card_node)],
        lists_others: false,
    },
    Vendor {
        plugin: "gaudi",
        tool: "hl-smi",
        folders: "/usr/bin",
        arguments: &["-Q", "index,module_id,bus_id,temperature.aip", "-f", "csv,noheader"],
        parse: hl_smi,
        facts: &[("index", index), ("module id", |it| number(it, "module-id"))],
        lists_others: false,
    },
    Vendor {
        plugin: "tenstorrent",
        tool: "tt-smi",
        folders: "/usr/local/bin",
        arguments: &["-s", "--snapshot_no_tty"],
        parse: tt_smi,
        facts: &[("board type", |it| text(it, "card-type").map(String::from))],
        lists_others: false,
    },
    Vendor {
        plugin: "neuron",
        tool: "neuron-ls",
        folders: "/opt/aws/neuron/bin",
        arguments: &["--json-output"],
        parse: neuron_ls,
        facts: &[("core count", |it| number(it, "cores")), ("memory", |it| number(it, "memory"))],
        lists_others: false,
    },
    Vendor {
        plugin: "accel",
        tool: "lspci",
        folders: "/usr/sbin:/sbin",
        arguments: LSPCI,
        parse: lspci_drivers,
        facts: &[("product", product), ("driver", |it| text(it, "driver").map(String::from))],
        lists_others: true,
    },
    Vendor {
        plugin: "vfio",
        tool: "lspci",
        folders: "/usr/sbin:/sbin",
        arguments: LSPCI,
        parse: lspci_groups,
        facts: &[
            ("product", product),
            ("IOMMU group", index),
            ("list of functions", |it| text(it, "functions").map(String::from)),
        ],
        lists_others: true,
    },
];

fn index(device: &Device) -> Option<String> {
    Some(device.index.to_string())
}

fn number(device: &Device, attribute: &str) -> Option<String> {
    Some(integer(device, attribute)?.to_string())
}

/// These plugins end a model's name with the numbers of its vendor and its product.
fn product(device: &Device) -> Option<String> {
    device.model.rsplit(' ').next().map(String::from)
}

fn card_node(device: &Device) -> Option<String> {
    let mut names = device.nodes.iter().filter_map(|node| node.path.file_name()?.to_str());
    names.find(|name| name.starts_with("card")).map(String::from)
}

fn entries<'a>(list: &'a Value, name: &str) -> Result<&'a [Value]> {
    Ok(list.as_array().with_context(|| format!("it has no {name}"))?)
}

fn xpu_smi(printed: &str) -> Result<Vec<Card>> {
    let card = |entry: &Value| {
        let place = entry["pci_bdf_address"].as_str().and_then(pci_address);
        let node = entry["drm_device"].as_str().and_then(|path| path.strip_prefix("/dev/dri/"));
        let facts = vec![node.filter(|name| name.starts_with("card")).map(String::from)];
        Ok(Card { place: place.context("a GPU has no address")?, facts, ..Card::default() })
    };
    entries(&json_in::<Value>(printed)?["device_list"], "device_list")?.iter().map(card).collect()
}

/// A value that a card does not give is `N/A`, and a temperature is like `31 C`.
fn hl_smi(printed: &str) -> Result<Vec<Card>> {
    let card = |line: &str| {
        let [index, module, address, heat] = Vec::from_iter(line.split(',').map(str::trim))[..]
        else {
            bail!("a line does not have four values");
        };
        Ok(Card {
            place: pci_address(address).context("a card has no address")?,
            facts: [index, module].map(|it| Some(it.parse::<u32>().ok()?.to_string())).into(),
            celsius: heat.split(' ').next().and_then(|degrees| degrees.parse().ok()),
            peers: None,
        })
    };
    printed.lines().filter(|line| !line.trim().is_empty()).map(card).collect()
}

/// An n300's second chip is listed as `n300 R`. It is reached only through the first.
fn tt_smi(printed: &str) -> Result<Vec<Card>> {
    let card = |entry: &Value| {
        let board = &entry["board_info"];
        let kind = board["board_type"].as_str().unwrap_or_default();
        if kind.ends_with(" R") {
            return None;
        }
        // The tool and the driver have different names for a Galaxy, so only cards are compared.
        let name = kind.split(' ').next().filter(|name| name.starts_with(['n', 'p']));
        let heat = entry["telemetry"]["asic_temperature"].as_str();
        Some(Card {
            place: pci_address(board["bus_id"].as_str()?)?,
            facts: vec![name.map(String::from)],
            celsius: heat.and_then(|degrees| degrees.trim().parse().ok()),
            peers: None,
        })
    };
    let snapshot: Value = json_in(printed)?;
    Ok(entries(&snapshot["device_info"], "device_info")?.iter().filter_map(card).collect())
}

/// `nc_count` counts logical cores, each of which may be several physical ones.
fn neuron_ls(printed: &str) -> Result<Vec<Card>> {
    let node = |number: &Value| Some(format!("neuron{}", number.as_u64()?));
    let card = |entry: &Value| {
        let each = entry["logical_neuroncore_config"].as_u64().unwrap_or(1);
        let cores = entry["nc_count"].as_u64().map(|count| count.saturating_mul(each));
        let peers = entry["connected_to"].as_array().into_iter().flatten().filter_map(node);
        Ok(Card {
            place: node(&entry["neuron_device"]).context("a device has no number")?,
            facts: [cores, entry["memory_size"].as_u64()].map(|it| Some(it?.to_string())).into(),
            celsius: None,
            peers: Some(peers.collect()),
        })
    };
    json_in::<Vec<Value>>(printed)?.iter().map(card).collect()
}

/// `lspci -vmm` prints a paragraph of tags and values for each function.
struct Function<'a>(BTreeMap<&'a str, &'a str>);

impl<'a> Function<'a> {
    fn all(printed: &'a str) -> Vec<Self> {
        let tags = |record: &'a str| record.lines().filter_map(|line| line.split_once(":\t"));
        let functions = printed.split("\n\n").map(|record| Self(tags(record).collect()));
        functions.filter(|function| function.0.contains_key("Slot")).collect()
    }

    fn get(&self, tag: &str) -> Option<String> {
        self.0.get(tag).map(|&value| value.into())
    }

    fn card(&self, more: impl IntoIterator<Item = Option<String>>) -> Card {
        let product = self.get("Vendor").zip(self.get("Device")).map(|(a, b)| format!("{a}:{b}"));
        let facts = [product].into_iter().chain(more).collect();
        Card { place: self.0["Slot"].into(), facts, ..Card::default() }
    }
}

fn lspci_drivers(printed: &str) -> Result<Vec<Card>> {
    Ok(Function::all(printed).iter().map(|it| it.card([it.get("Driver")])).collect())
}

/// Before pciutils 3.7, `lspci` does not know the groups.
fn lspci_groups(printed: &str) -> Result<Vec<Card>> {
    let mut bound = Function::all(printed);
    bound.retain(|function| function.get("Driver").is_some_and(|driver| driver.contains("vfio")));
    let card = |function: &Function| {
        let group = function.get("IOMMUGroup");
        let members = bound.iter().filter(|other| other.get("IOMMUGroup") == group);
        let members = Vec::from_iter(members.map(|member| member.0["Slot"])).join(",");
        let members = group.is_some().then_some(members);
        function.card([group, members])
    };
    Ok(bound.iter().map(card).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(place: &str, facts: &[Option<&str>]) -> Card {
        let facts = facts.iter().map(|fact| fact.map(String::from)).collect();
        Card { place: place.into(), facts, ..Card::default() }
    }

    #[test]
    fn value_that_a_tool_does_not_give_is_not_made_up() {
        let listed = hl_smi("0, N/A, 0000:B3:00.0, N/A\n\n").unwrap();
        assert_eq!(listed, [card("0000:b3:00.0", &[Some("0"), None])]);
        let listed = xpu_smi(r#"{"device_list": [{"pci_bdf_address": "0000:4d:00.0"}]}"#).unwrap();
        assert_eq!(listed, [card("0000:4d:00.0", &[None])]);
        let listed = lspci_groups("Slot:\t0000:01:00.0\nDriver:\tvfio-pci\n\n").unwrap();
        assert_eq!(listed, [card("0000:01:00.0", &[None; 3])]);
    }

    #[test]
    fn remote_chip_is_no_card() {
        let chip = |kind| format!(r#"{{"board_info": {{"bus_id": "0000:01:00.0", {kind}}}}}"#);
        let [local, remote] = [r#""board_type": "n300 L""#, r#""board_type": "n300 R""#].map(chip);
        let listed =
            tt_smi(&format!("Detected Chips: 2\n{{\"device_info\": [{local}, {remote}]}}"));
        assert_eq!(listed.unwrap(), [card("0000:01:00.0", &[Some("n300")])]);
    }

    #[test]
    fn logical_cores_are_counted_as_physical_ones() {
        let printed = r#"[{"neuron_device": 3, "connected_to": null, "nc_count": 4,
            "logical_neuroncore_config": 2}]"#;
        let expected = Card { peers: Some(Vec::new()), ..card("neuron3", &[Some("8"), None]) };
        assert_eq!(neuron_ls(printed).unwrap(), [expected]);
    }

    #[test]
    fn complaint_is_not_read_as_an_empty_list() {
        for parse in [xpu_smi, hl_smi, tt_smi, neuron_ls] {
            assert!(parse("the driver is not loaded\n").is_err());
            assert!(parse("{\"error\": \"no driver\"}\n").is_err());
        }
    }
}
