//! Reads `nvidia-smi -q -x`.

use anyhow::{Context, ensure};
use hostler_api::Device;
use roxmltree::{Document, Node, ParsingOptions};

use crate::selftest::comparison::pci_address;

/// Each element that tells of a fault, with its text when there is none, and the attribute that
/// Hostler should have for it.
const FAULTS: [(&str, &str, &str); 6] = [
    ("gpu_recovery_action", "None", "recovery-action"),
    ("remapped_rows/remapped_row_failure", "No", "rows-failed"),
    ("remapped_rows/remapped_row_pending", "No", "rows-pending"),
    ("ecc_errors/aggregate/sram_threshold_exceeded", "No", "sram-threshold-exceeded"),
    ("ecc_errors/channel_repair_pending", "No", "channel-repair-pending"),
    ("ecc_errors/tpc_repair_pending", "No", "tpc-repair-pending"),
];
/// The element has moved and been renamed over the years.
const POWER: [&str; 4] = [
    "gpu_power_readings/average_power_draw",
    "gpu_power_readings/instant_power_draw",
    "gpu_power_readings/power_draw",
    "power_readings/power_draw",
];

pub struct Smi {
    pub driver: Option<String>,
    /// In the order of their indexes.
    pub gpus: Vec<Gpu>,
}

/// What the tool shows as `N/A` or as an error is `None`.
pub struct Gpu {
    pub pci: String,
    pub uuid: Option<String>,
    pub name: Option<String>,
    pub architecture: Option<String>,
    pub minor: Option<u32>,
    /// The total less the driver's reserve.
    pub usable_mib: Option<f64>,
    pub used_mib: Option<f64>,
    pub percent: Option<f64>,
    pub celsius: Option<f64>,
    pub watts: Option<f64>,
    /// Since the last reset.
    pub uncorrected: Option<f64>,
    pub is_persistent: bool,
    pub is_partitioned: bool,
    pub instances: usize,
    pub fabric: Option<String>,
    /// Whether a process has a compute context on it.
    pub computes: bool,
    /// Whether each fault is present, by the name of Hostler's attribute for it.
    pub faults: Vec<(&'static str, bool)>,
}

impl Smi {
    pub fn parse(xml: &str) -> anyhow::Result<Self> {
        // It names a DTD, which is not fetched.
        let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
        let start = xml.find('<').unwrap_or_default();
        let end =
            xml.rfind("</nvidia_smi_log>").map_or(xml.len(), |at| at + "</nvidia_smi_log>".len());
        let document = Document::parse_with_options(xml.get(start..end).unwrap_or(xml), options)?;
        let log = document.root_element();
        ensure!(log.has_tag_name("nvidia_smi_log"), "it is not a report of nvidia-smi");
        let gpus = log.children().filter(|node| node.has_tag_name("gpu")).map(Gpu::parse);
        Ok(Self { driver: text(log, "driver_version"), gpus: gpus.collect::<Result<_, _>>()? })
    }

    /// For a MIG instance, its card.
    pub fn gpu_of(&self, device: &Device) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| device.pci.as_ref() == Some(&gpu.pci))
    }
}

impl Gpu {
    fn parse(gpu: Node) -> anyhow::Result<Self> {
        let number = |path: &str| text(gpu, path)?.split(' ').next()?.parse::<f64>().ok();
        let is = |path, word| text(gpu, path).as_deref() == Some(word);
        let each = |path, tag| {
            let children = find(gpu, path).into_iter().flat_map(|list| list.children());
            children.filter(move |node| node.has_tag_name(tag))
        };
        let counts = find(gpu, "ecc_errors/volatile").into_iter().flat_map(|it| it.children());
        let counts = counts.filter(|count| count.tag_name().name().contains("uncorrectable"));
        let fault = |(path, sound, attribute)| Some((attribute, text(gpu, path)? != sound));
        let reserved = number("fb_memory_usage/reserved").unwrap_or_default();
        Ok(Self {
            pci: gpu.attribute("id").and_then(pci_address).context("a GPU has no PCI address")?,
            uuid: text(gpu, "uuid"),
            name: text(gpu, "product_name"),
            architecture: text(gpu, "product_architecture"),
            minor: text(gpu, "minor_number").and_then(|minor| minor.parse().ok()),
            usable_mib: number("fb_memory_usage/total").map(|total| total - reserved),
            used_mib: number("fb_memory_usage/used"),
            percent: number("utilization/gpu_util"),
            celsius: number("temperature/gpu_temp"),
            watts: POWER.into_iter().find_map(number),
            uncorrected: counts.filter_map(|it| it.text()?.parse().ok()).reduce(|a: f64, b| a + b),
            is_persistent: is("persistence_mode", "Enabled"),
            is_partitioned: is("mig_mode/current_mig", "Enabled"),
            instances: each("mig_devices", "mig_device").count(),
            fabric: text(gpu, "fabric/state"),
            computes: each("processes", "process_info")
                .any(|it| text(it, "type").as_deref() != Some("G")),
            faults: FAULTS.into_iter().filter_map(fault).collect(),
        })
    }
}

fn find<'a, 'text>(node: Node<'a, 'text>, path: &str) -> Option<Node<'a, 'text>> {
    path.split('/').try_fold(node, |node, tag| node.children().find(|it| it.has_tag_name(tag)))
}

fn text(node: Node, path: &str) -> Option<String> {
    const UNKNOWN: [&str; 5] =
        ["N/A", "Not Supported", "Unknown Error", "Insufficient", "Requested"];
    let text = find(node, path)?.text()?.trim().trim_start_matches('[');
    (!text.is_empty() && !UNKNOWN.iter().any(|word| text.starts_with(word))).then(|| text.into())
}

/// The UUIDs in the output of `nvidia-smi -L`.
pub fn listed_uuids(printed: &str) -> Vec<&str> {
    printed.split("(UUID: ").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0)).collect()
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::path::Path;

    use super::*;

    #[test]
    fn an_old_drivers_elements_and_a_desktop_are_understood() {
        let xml = "WARNING: infoROM is corrupted\n<?xml version=\"1.0\" ?>\n\
            <!DOCTYPE nvidia_smi_log SYSTEM \"nvsmi_device_v11.dtd\">\n<nvidia_smi_log>\
            <gpu id=\"00000000:3B:00.0\"><uuid>Unknown Error</uuid>\
            <fb_memory_usage><total>8192 MiB</total></fb_memory_usage>\
            <power_readings><power_draw>9.50 W</power_draw></power_readings>\
            <remapped_rows>N/A</remapped_rows><gpu_recovery_action>Reset</gpu_recovery_action>\
            <processes><process_info><type>G</type></process_info></processes>\
            </gpu></nvidia_smi_log>\n";
        let gpu = Smi::parse(xml).unwrap().gpus.remove(0);
        assert_eq!((&*gpu.pci, gpu.uuid, gpu.computes), ("0000:3b:00.0", None, false));
        assert_eq!((gpu.usable_mib, gpu.watts, gpu.celsius), (Some(8192.0), Some(9.5), None));
        assert_eq!(gpu.faults, [("recovery-action", true)]);
        assert!(Smi::parse(&xml.replace(">G<", ">C+G<")).unwrap().gpus[0].computes);
        assert!(Smi::parse("No devices were found").is_err());
    }

    #[test]
    fn the_reports_of_real_machines_are_read() {
        let folder =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data/nvidia-smi-q");
        if !folder.exists() {
            assert!(std::env::var_os("HOSTLER_NO_SKIP").is_none(), "there is no ../shared/data");
            let why = "skipped the reports of real machines: there is no ../shared/data";
            return writeln!(std::io::stderr(), "{why}").unwrap();
        }
        let boards = [
            ("a100", 1),
            ("b200", 8),
            ("gb200", 4),
            ("gb300", 4),
            ("h100", 8),
            ("l40s", 1),
            ("t4", 1),
        ];
        for (board, count) in boards {
            let xml = std::fs::read_to_string(folder.join(format!("qx-{board}.xml"))).unwrap();
            let smi = Smi::parse(&xml).unwrap();
            assert!(smi.driver.is_some() && smi.gpus.len() == count, "{board}");
            for gpu in &smi.gpus {
                let numbers = [
                    gpu.usable_mib,
                    gpu.used_mib,
                    gpu.percent,
                    gpu.celsius,
                    gpu.watts,
                    gpu.uncorrected,
                ];
                assert!(numbers.iter().all(Option::is_some), "{board}: {numbers:?}");
                assert!(gpu.name.as_ref().unwrap().to_lowercase().contains(board));
                assert!(gpu.uuid.is_some() && gpu.minor.is_some() && gpu.pci.len() == 12);
                assert!(!gpu.faults.is_empty() && gpu.faults.iter().all(|(_, is_there)| !is_there));
                assert!(!gpu.computes && gpu.instances == 0);
            }
            if board == "h100" {
                let gpu = &smi.gpus[0];
                assert_eq!((gpu.usable_mib, gpu.watts), (Some(81079.0), Some(68.57)));
            }
        }
    }

    #[test]
    fn fuzzing_gives_each_gpu_a_pci_address() {
        let xml = r#"a <!DOCTYPE nvidia_smi_log SYSTEM "a.dtd"><nvidia_smi_log>
<gpu id="00000000:3B:00.0"><uuid>GPU-1</uuid><minor_number>3</minor_number>
<fb_memory_usage><total>8192 MiB</total><reserved>[N/A]</reserved></fb_memory_usage>
<ecc_errors><volatile><dram_uncorrectable>2</dram_uncorrectable></volatile></ecc_errors>
</gpu></nvidia_smi_log>"#;
        hostler_test_support::fuzz::run(&[xml], |mutant| {
            let Ok(smi) = Smi::parse(&mutant.text()) else { return false };
            assert!(smi.gpus.iter().all(|gpu| hostler_core::PciAddress::parse(&gpu.pci).is_some()));
            true
        });
    }
}
