//! Finds NVLinks that are down, and remembers where a GPU's links led.

use hostler_sdk::Attributes;
use hostler_sdk::nvml::{Gpu, Snapshot};

use super::action::{Action, Finding};
use super::{readings, signs};

/// The largest machines have twelve switches.
const MOST_REMOTES: usize = 12;
/// How many GPUs a baseboard without switches has.
const BASEBOARD_SIZES: [usize; 2] = [4, 8];

/// What has been seen of a GPU's links in this boot. A link that is down no longer says where it led.
#[derive(Default)]
pub struct Wiring {
    /// As they were when the most were up.
    bundles: Vec<Bundle>,
    ports: Vec<Ports>,
}

/// The links to one far end.
struct Bundle {
    remote: Option<String>,
    to_switch: bool,
    count: usize,
}

/// The ports of one switch that have led to a GPU, with a bit for each.
struct Ports {
    switch: String,
    own: u64,
    others: u64,
}

/// Which GPU a port of a switch leads to.
pub enum End {
    Own,
    Other,
    Unknown,
}

impl Wiring {
    pub fn learn(&mut self, gpu: &Gpu, snapshot: &Snapshot) {
        let bundles = bundles(gpu);
        if total(&bundles) > total(&self.bundles) {
            self.bundles = bundles;
        }
        for each in &snapshot.gpus {
            for (switch, port) in ports(each) {
                let Some(bit) = 1_u64.checked_shl(port) else { continue };
                let (own, others) = if each.uuid == gpu.uuid { (bit, 0) } else { (0, bit) };
                self.add_ports(switch, own, others);
            }
        }
    }

    fn add_ports(&mut self, switch: &str, own: u64, others: u64) {
        if let Some(known) = self.ports.iter_mut().find(|known| known.switch == switch) {
            known.own |= own;
            known.others |= others;
        } else if self.ports.len() < MOST_REMOTES && is_address(switch) {
            self.ports.push(Ports { switch: switch.into(), own, others });
        }
    }

    /// The switches that the GPU has been linked to. `None` is one whose address is hidden.
    pub fn switches(&self) -> impl Iterator<Item = Option<&str>> {
        self.bundles.iter().filter(|bundle| bundle.to_switch).map(|bundle| bundle.remote.as_deref())
    }

    /// `None` if the driver has never numbered the ports of that switch.
    pub fn port(&self, switch: &str, port: u32) -> Option<End> {
        let known = self.ports.iter().find(|known| known.switch == switch)?;
        let bit = 1_u64.checked_shl(port)?;
        Some(match (known.own & bit, known.others & bit) {
            (0, 0) => End::Unknown,
            (0, _) => End::Other,
            _ => End::Own,
        })
    }

    /// Reads a line of the kept state.
    pub fn take(&mut self, words: &[&str]) -> Option<()> {
        match *words {
            [kind @ ("links" | "switch-links"), remote, count]
                if self.bundles.len() < MOST_REMOTES =>
            {
                let remote = is_address(remote).then(|| remote.into());
                let count = count.parse::<u16>().ok()?.into();
                self.bundles.push(Bundle { remote, to_switch: kind == "switch-links", count });
            }
            ["ports", switch, own, others] => {
                let bits = |word| u64::from_str_radix(word, 16).ok();
                self.add_ports(switch, bits(own)?, bits(others)?);
            }
            _ => return None,
        }
        Some(())
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        let bundles = self.bundles.iter().map(|Bundle { remote, to_switch, count }| {
            let kind = if *to_switch { "switch-links" } else { "links" };
            format!("{kind} {} {count}", remote.as_deref().unwrap_or("-"))
        });
        let ports =
            |Ports { switch, own, others }: &Ports| format!("ports {switch} {own:x} {others:x}");
        bundles.chain(self.ports.iter().map(ports))
    }
}

/// The GPU still computes, and only its traffic with other GPUs is slower.
pub fn missing(gpu: &Gpu, wiring: &Wiring, snapshot: &Snapshot) -> Option<Finding> {
    let (up, (_, against)) = (gpu.nvlinks.len(), lack(gpu, wiring, snapshot)?);
    let reason =
        format!("it has {up} of its NVLinks up, and {against}; see `nvidia-smi nvlink --status`");
    Some(Finding::new(Action::Degrade, reason))
}

/// The part of the links that it should have which is up, unless it has none at all.
pub fn part_up(gpu: &Gpu, wiring: &Wiring, snapshot: &Snapshot) -> Option<f64> {
    match lack(gpu, wiring, snapshot) {
        Some((due, _)) => Some(gpu.nvlinks.len() as f64 / due as f64),
        None => (!wiring.bundles.is_empty() || down(gpu) > 0).then_some(1.0),
    }
}

/// How many links should be up, if fewer are, and what shows that.
fn lack(gpu: &Gpu, wiring: &Wiring, snapshot: &Snapshot) -> Option<(usize, String)> {
    // MIG mode turns a GPU's links off.
    if signs::is_in_mig_mode(gpu) || readings::failed(gpu).any(|name| name.starts_with("nvlinks")) {
        return None;
    }
    let up = gpu.nvlinks.len();
    let is_excused = |bundle: &&Bundle| {
        let is_remote = |other: &&Gpu| bundle.remote.as_ref() == Some(&other.pci);
        snapshot.gpus.iter().find(is_remote).is_some_and(is_out)
    };
    let earlier = total(&wiring.bundles) - total(wiring.bundles.iter().filter(is_excused));
    if up < earlier {
        return Some((earlier, format!("{earlier} were up earlier in this boot")));
    }
    let peer = better_peer(gpu, snapshot)?;
    let due = peer.nvlinks.len();
    Some((due, format!("gpu {} of the same model has {due}", peer.index)))
}

/// A GPU of the same model whose links show that this one should have more.
fn better_peer<'a>(gpu: &Gpu, snapshot: &'a Snapshot) -> Option<&'a Gpu> {
    let alike = || snapshot.gpus.iter().filter(|other| other.name == gpu.name);
    let up = gpu.nvlinks.len();
    // A direct link is also down when the GPU at its far end is out, or belongs to another machine.
    let all_in = BASEBOARD_SIZES.contains(&alike().count())
        && snapshot.failures.is_empty()
        && !alike().any(is_out);
    let shows_a_lack = |peer: &&Gpu| {
        // A virtual machine that has half of a mesh sees GPUs that differ by one link, and each
        // of them has links down.
        let clear = up == 0 || down(peer) == 0 || peer.nvlinks.len() > up + 1;
        is_switched(peer) || all_in && down(gpu) > 0 && is_wired_on_a_baseboard(peer) && clear
    };
    let better = alike().filter(|peer| !is_out(peer) && peer.nvlinks.len() > up);
    better.filter(shows_a_lack).min_by_key(|peer| std::cmp::Reverse(peer.nvlinks.len()))
}

/// A plug-in card has links only where somebody has fitted a bridge, so its peers prove nothing. A
/// bridge joins two cards, or four of the NVL models.
fn is_wired_on_a_baseboard(gpu: &Gpu) -> bool {
    let takes_wide_bridge = gpu.name.split(' ').any(|word| word == "NVL");
    gpu.name.contains("SXM") || bundles(gpu).len() > 1 && !takes_wide_bridge
}

/// Whether its links are down for a reason that is no fault of their far ends.
fn is_out(gpu: &Gpu) -> bool {
    signs::is_in_mig_mode(gpu) || gpu.attributes.value("fault").is_some()
}

fn bundles(gpu: &Gpu) -> Vec<Bundle> {
    let mut bundles: Vec<Bundle> = Vec::new();
    for link in &gpu.nvlinks {
        match bundles.iter_mut().find(|bundle| bundle.remote == link.remote) {
            Some(bundle) => bundle.count += 1,
            None => bundles.push(Bundle {
                remote: link.remote.clone(),
                to_switch: link.to_switch,
                count: 1,
            }),
        }
    }
    bundles.truncate(MOST_REMOTES);
    bundles
}

fn total<'a>(bundles: impl IntoIterator<Item = &'a Bundle>) -> usize {
    bundles.into_iter().map(|bundle| bundle.count).sum()
}

/// How many of its links exist and are down.
pub fn down(gpu: &Gpu) -> i64 {
    gpu.attributes.integer("nvlinks-inactive").unwrap_or(0)
}

pub fn is_switched(gpu: &Gpu) -> bool {
    gpu.nvlinks.iter().any(|link| link.to_switch)
}

/// The address of the switch at the far end of each active link.
pub fn switches(gpu: &Gpu) -> impl Iterator<Item = &str> {
    gpu.nvlinks.iter().filter(|link| link.to_switch).filter_map(|link| link.remote.as_deref())
}

/// The switch and its port at the far end of each active link, where the driver says.
pub fn ports(gpu: &Gpu) -> impl Iterator<Item = (&str, u32)> {
    let ends = gpu.attributes.text("nvswitch-ports").unwrap_or_default().split(',');
    ends.filter_map(|end| {
        let (switch, port) = end.split_once('/')?;
        Some((switch, port.parse().ok()?))
    })
}

/// Whether a text can be a PCI address, and so is safe as one short word of the kept state.
pub fn is_address(text: &str) -> bool {
    (12..=16).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_hexdigit() || b":.".contains(&byte))
}
