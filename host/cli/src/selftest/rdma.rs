//! RDMA NICs, against `ibstat` or `ibv_devinfo`.

use std::fs;
use std::path::Path;

use hostler_api::Device;

use super::comparison::{Comparison, reading, text};
use super::report::{Checked, Outcome};
use super::session::Session;
use super::tool::Tool;
use crate::output::counted;

pub const PLUGIN: &str = "rdma";
/// This mark is in the product data of a NIC that only manages a board's NVSwitches.
const MANAGES_SWITCHES: &[u8] = b"SMDL=SW_MNG";

#[derive(Debug, Default, PartialEq)]
struct Nic {
    name: String,
    firmware: Option<String>,
    ports: Vec<Port>,
}

#[derive(Debug, Default, PartialEq)]
struct Port {
    number: String,
    is_active: bool,
    /// Only `ibstat` gives it.
    gigabits: Option<f64>,
    link_layer: Option<String>,
}

/// Both tools print a NIC's name, then its fields, and then each port with its own.
fn parse(printed: &str) -> anyhow::Result<Vec<Nic>> {
    let mut nics: Vec<Nic> = Vec::new();
    for line in printed.lines() {
        let quoted = line.split('\'').nth(1).filter(|name| line.ends_with(&format!(" '{name}'")));
        if let Some(name) = line.strip_prefix("hca_id:").or(quoted) {
            nics.push(Nic { name: name.trim().into(), ..Nic::default() });
        } else if let (Some(nic), Some((key, value))) = (nics.last_mut(), line.split_once(':')) {
            nic.take(key.trim(), value.trim());
        }
    }
    anyhow::ensure!(!nics.is_empty() || printed.trim().is_empty(), "it names no NIC");
    Ok(nics)
}

impl Nic {
    fn take(&mut self, key: &str, value: &str) {
        let numbered = key.strip_prefix("Port ").filter(|rest| rest.parse::<u32>().is_ok());
        if let Some(number) = numbered.or((key == "port").then_some(value)) {
            return self.ports.push(Port { number: number.into(), ..Port::default() });
        }
        let word = value.split(' ').next().unwrap_or_default();
        match (key, self.ports.last_mut()) {
            ("Firmware version" | "fw_ver", _) if !value.is_empty() => {
                self.firmware = Some(value.into());
            }
            ("State" | "state", Some(port)) => {
                port.is_active = matches!(word, "Active" | "PORT_ACTIVE")
            }
            ("Rate", Some(port)) => port.gigabits = word.parse().ok(),
            ("Link layer" | "link_layer", Some(port))
                if matches!(word, "InfiniBand" | "Ethernet") =>
            {
                port.link_layer = Some(word.into());
            }
            _ => {}
        }
    }
}

pub async fn compare(session: &mut Session<'_>) {
    let devices = session.devices_of(PLUGIN);
    let listed = async {
        let tool = Tool::find(session, &["ibstat", "ibv_devinfo"], "/usr/sbin")?;
        let nics = tool.ask(&[], parse).await?;
        let nics = session.read_files(|root| without_managers(root, nics)).await?;
        Checked::Ok((tool.name, nics))
    };
    let listed = listed.await;
    if devices.is_empty() && !listed.as_ref().is_ok_and(|(_, nics)| !nics.is_empty()) {
        return;
    }
    let with = |check: fn(&'static str, &[Device], &[Nic]) -> Outcome| match &listed {
        Ok((tool, nics)) => check(tool, &devices, nics),
        Err(error) => Err(error.clone()),
    };
    session.report.add(Some(PLUGIN), "discovery", with(discovery));
    session.report.add(Some(PLUGIN), "readings", with(readings));
}

/// Hostler leaves out every function of such a NIC, and only some of them have the mark.
fn without_managers(root: &Path, mut nics: Vec<Nic>) -> Vec<Nic> {
    let function = |nic: &Nic| root.join(format!("sys/class/infiniband/{}/device", nic.name));
    let slot = |nic: &Nic| Some(function(nic).canonicalize().ok()?.with_extension(""));
    let is_marked = |nic: &&Nic| {
        let data = fs::read(function(nic).join("vpd")).unwrap_or_default();
        data.windows(MANAGES_SWITCHES.len()).any(|part| part == MANAGES_SWITCHES)
    };
    let managers = Vec::from_iter(nics.iter().filter(is_marked).filter_map(slot));
    nics.retain(|nic| slot(nic).is_none_or(|slot| !managers.contains(&slot)));
    nics
}

fn device_of<'a>(nic: &Nic, devices: &'a [Device]) -> Option<&'a Device> {
    devices.iter().find(|device| text(device, "name") == Some(&nic.name))
}

/// A NIC that only Hostler lists is no difference: `ibstat` leaves out some kinds, and
/// `ibv_devinfo` those that it cannot open.
fn discovery(tool: &'static str, devices: &[Device], nics: &[Nic]) -> Outcome {
    let mut comparison = Comparison::with(tool);
    for nic in nics {
        let Some(device) = device_of(nic, devices) else {
            comparison.lacks(&nic.name);
            continue;
        };
        let ports = Vec::from_iter(nic.ports.iter().map(|port| port.number.as_str())).join(",");
        let link_layer = nic.ports.first().and_then(|port| port.link_layer.as_deref());
        for (name, theirs) in [
            ("firmware-version", nic.firmware.as_deref()),
            ("ports", Some(ports.as_str()).filter(|ports| !ports.is_empty())),
            ("link-layer", link_layer),
        ] {
            comparison.same(format!("`{name}` of {}", device.label), text(device, name), theirs);
        }
    }
    comparison.outcome(&counted(nics.len(), "NIC"))
}

fn readings(tool: &'static str, devices: &[Device], nics: &[Nic]) -> Outcome {
    let mut comparison = Comparison::with(tool);
    for (nic, device) in nics.iter().filter_map(|nic| Some((nic, device_of(nic, devices)?))) {
        let active = Vec::from_iter(nic.ports.iter().filter(|port| port.is_active));
        let ours = reading(device, "link-gigabits");
        let state = |is_up| Some(if is_up { "up" } else { "down" });
        let what = format!("the link of {}", device.label);
        comparison.same(what, state(ours.is_some()), state(!active.is_empty()));
        let theirs = active.iter().map(|port| port.gigabits).sum::<Option<f64>>();
        let what = format!("the rate of {} in Gb/s", device.label);
        comparison.near(what, ours, theirs.filter(|&gigabits| gigabits > 0.0), 1.0);
    }
    comparison.outcome("the readings")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_tools_give_the_same_nic() {
        let ibstat = "CA 'mlx5_0'\n\tCA type: MT4129\n\tFirmware version: 28.39.1002\n\tPort 1:\n\
                      \t\tState: Active\n\t\tPhysical state: LinkUp\n\t\tRate: 400\n\
                      \t\tPort GUID: 0x0002c90300a1b2c3\n\t\tLink layer: InfiniBand\n";
        let devinfo = "hca_id:\tmlx5_0\n\tfw_ver:\t\t\t\t28.39.1002\n\tphys_port_cnt:\t\t\t1\n\
                       \t\tport:\t1\n\t\t\tstate:\t\t\tPORT_ACTIVE (4)\n\t\t\tport_lid:\t\t7\n\
                       \t\t\tlink_layer:\t\tInfiniBand\n";
        for (printed, gigabits) in [(ibstat, Some(400.0)), (devinfo, None)] {
            let link_layer = Some("InfiniBand".into());
            let ports = vec![Port { number: "1".into(), is_active: true, gigabits, link_layer }];
            let nic = Nic { name: "mlx5_0".into(), firmware: Some("28.39.1002".into()), ports };
            assert_eq!(parse(printed).unwrap(), [nic]);
        }
        assert!(parse("").unwrap().is_empty() && parse("usage: ibstat").is_err());
    }

    #[test]
    fn fuzzing_gives_no_more_nics_and_ports_than_there_are_lines() {
        let listings = [
            "CA 'mlx5_0'\n\tFirmware version: 28.39\n\tPort 1:\n\t\tState: Active\n\t\tRate: 400\n",
            "hca_id:\tmlx5_0\n\tfw_ver:\t28.39\n\t\tport:\t1\n\t\t\tstate:\tPORT_ACTIVE (4)\n",
        ];
        hostler_test_support::fuzz::run(&listings, |mutant| {
            let Ok(nics) = parse(&mutant.text()) else { return false };
            assert!(
                nics.iter().map(|nic| 1 + nic.ports.len()).sum::<usize>() <= mutant.last_line()
            );
            true
        });
    }
}
