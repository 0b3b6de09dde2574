//! Nodes are built, and then looked at as a plugin would look at them.

mod anonymity;
mod captures;
mod compute_partitions;
mod faults;
mod fuzzing;
mod mig;
mod nodes;
mod pastes;
mod recordings;
mod stand_ins;

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fs};

use hostler_linux::nvml::{Gpu, Snapshot};
use tempfile::TempDir;

use crate::{Error, Node, Simulation};

struct Built {
    simulation: Simulation,
    snapshot: Arc<Snapshot>,
    _folder: TempDir,
}

fn named(name: &str) -> Node {
    Node::parse(name.as_ref()).unwrap()
}

fn pasted(text: impl AsRef<[u8]>) -> Result<Node, Error> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("topo.txt");
    fs::write(&path, text).unwrap();
    Node::parse(path.as_os_str())
}

fn skip(test: &str, why: &str) {
    assert!(env::var_os("HOSTLER_NO_SKIP").is_none(), "cannot test {test}: {why}");
    writeln!(io::stderr(), "skipped {test}: {why}").unwrap();
}

impl Built {
    fn new(node: &Node) -> Self {
        let folder = TempDir::new().unwrap();
        let simulation = node.build(folder.path()).unwrap();
        Self { snapshot: simulation.nvml().unwrap(), simulation, _folder: folder }
    }

    fn gpu(&self, index: usize) -> &Gpu {
        &self.snapshot.gpus[index]
    }

    fn folder_of(&self, address: &str) -> PathBuf {
        self.simulation.root().join("sys/bus/pci/devices").join(address).canonicalize().unwrap()
    }

    fn sysfs(&self, gpu: usize, name: &str) -> String {
        let text = fs::read_to_string(self.folder_of(&self.gpu(gpu).pci).join(name));
        text.unwrap().trim_end().into()
    }

    fn numa_nodes(&self) -> String {
        let nodes = (0..self.snapshot.gpus.len()).map(|gpu| self.sysfs(gpu, "numa_node"));
        nodes.collect::<Vec<_>>().join(" ")
    }

    fn is_switched(&self) -> bool {
        self.snapshot.gpus.iter().flat_map(|gpu| &gpu.nvlinks).any(|link| link.to_switch)
    }

    /// The cell that `nvidia-smi topo -m` would print, from NVML's answers.
    fn cell(&self, a: usize, b: usize) -> String {
        let (from, to) = (self.gpu(a), self.gpu(b));
        let switched = |gpu: &Gpu| gpu.nvlinks.iter().filter(|link| link.to_switch).count();
        let direct = from.nvlinks.iter().filter(|link| link.remote.as_ref() == Some(&to.pci));
        match direct.count() + switched(from).min(switched(to)) {
            _ if a == b => "X".into(),
            0 => self.level(a, b).into(),
            links => format!("NV{links}"),
        }
    }

    fn row(&self, gpu: usize) -> String {
        (0..self.snapshot.gpus.len()).map(|b| self.cell(gpu, b)).collect::<Vec<_>>().join(" ")
    }

    fn level(&self, a: usize, b: usize) -> &str {
        let peer = self.gpu(a).peers.iter().find(|peer| peer.index as usize == b).unwrap();
        ["PSB", "PIX", "PXB", "PHB", "NODE", "SYS"][peer.level as usize / 10]
    }

    /// NUMA nodes decide between NODE and SYS, and real machines disagree with theirs, so here
    /// both mean only that the host bridges differ.
    #[track_caller]
    fn assert_bridges_agree_with_nvml(&self) {
        let top = self.simulation.root().join("sys/devices");
        let paths: Vec<_> = self.snapshot.gpus.iter().map(|gpu| self.folder_of(&gpu.pci)).collect();
        for (a, b) in (0..paths.len()).flat_map(|b| (0..b).map(move |a| (a, b))) {
            let [one, other] = [a, b].map(|gpu| paths[gpu].strip_prefix(&top).unwrap());
            let same_grandparent = one.ancestors().nth(2) == other.ancestors().nth(2);
            let levels = match one.iter().zip(other).take_while(|(x, y)| x == y).count() {
                0 => "NODE or SYS",
                1 => "PHB",
                _ if same_grandparent => "PIX",
                _ => "PXB",
            };
            assert!(levels.contains(self.level(a, b)), "{one:?} and {other:?} are {levels}");
        }
    }
}
