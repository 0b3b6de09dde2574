//! The sysfs tree that a new vendor plugin comes with: two cards, laid out as the kernel would.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Context;

use super::{Name, assets};

/// The PCI bus and the CPUs of each card. Each has a NUMA node to itself.
const CARDS: [(&str, &str); 2] = [("0000:3b", "0-7"), ("0000:af", "8-15")];

pub fn write(name: &Name, node: &Path) -> anyhow::Result<()> {
    let sys = node.join("sys");
    for (index, (bus, cpus)) in CARDS.into_iter().enumerate() {
        let address = format!("{bus}:00.0");
        let function = format!("devices/pci{bus}/{address}");
        let entry = format!("{function}/{name}/{name}{index}");
        for (folder, file, text) in [
            (&function, "vendor", "0x1234"),
            (&function, "device", "0x0001"),
            (&function, "class", "0x120000"),
            (&function, "numa_node", &index.to_string()),
            (&function, "local_cpulist", cpus),
            (&function, &format!("hwmon/hwmon{index}/temp1_input"), "41000"),
            (&entry, "dev", &format!("240:{index}")),
            (&entry, "uevent", &format!("MAJOR=240\nMINOR={index}\nDEVNAME={name}{index}")),
            (&entry, "model", "Model One"),
            (&entry, "serial", &format!("SN100{index}")),
            (&entry, "state", "ready"),
            (&entry, "reset", "0"),
        ] {
            assets::write(&sys.join(folder).join(file), format!("{text}\n").as_bytes())?;
        }
        for (link, target) in [
            (format!("bus/pci/devices/{address}"), format!("../../../{function}")),
            (format!("class/{name}/{name}{index}"), format!("../../{entry}")),
            (format!("{entry}/device"), format!("../../../{address}")),
        ] {
            let link = sys.join(link);
            let made = link.parent().map_or(Ok(()), fs::create_dir_all);
            let made = made.and_then(|()| symlink(target, &link));
            made.with_context(|| format!("cannot make the link {}", link.display()))?;
        }
    }
    Ok(())
}
