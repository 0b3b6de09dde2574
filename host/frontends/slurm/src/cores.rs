//! Translates the kernel's CPU numbers to Slurm's core numbers.
//!
//! Slurm takes hwloc's logical numbers: the sockets are in the order of their lowest CPUs, and the
//! cores are counted through one socket after another. Threads do not count.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

#[derive(Debug, Default)]
pub struct Sockets(Vec<Socket>);

#[derive(Debug, Default)]
struct Socket {
    cpus: BTreeSet<u32>,
    /// Each core is known by the list of its threads.
    cores: BTreeSet<String>,
}

impl Sockets {
    /// Reads the online CPUs from the sysfs under `root`. It blocks.
    pub fn read(root: &Path) -> Self {
        let cpu = |entry: fs::DirEntry| {
            let number = entry.file_name().to_str()?.strip_prefix("cpu")?.parse().ok()?;
            let read = |file| fs::read_to_string(entry.path().join("topology").join(file)).ok();
            Some((number, read("physical_package_id")?, read("thread_siblings_list")?))
        };
        let entries = fs::read_dir(root.join("sys/devices/system/cpu")).into_iter().flatten();
        Self::of(entries.flatten().filter_map(cpu))
    }

    /// Each CPU comes with a name for its socket, and one for its core.
    fn of(cpus: impl Iterator<Item = (u32, String, String)>) -> Self {
        let mut by_name = BTreeMap::<String, Socket>::new();
        for (cpu, socket, core) in cpus {
            let socket = by_name.entry(socket).or_default();
            socket.cpus.insert(cpu);
            socket.cores.insert(core);
        }
        let mut sockets = Vec::from_iter(by_name.into_values());
        sockets.sort_by_key(|socket| socket.cpus.first().copied());
        Self(sockets)
    }

    /// The cores of every socket that has a CPU in a list like `0-7,16-23`. Slurm accepts only
    /// whole sockets.
    pub fn cores_near(&self, cpus: &str) -> Option<String> {
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.trim().parse::<u32>().ok()?..=last.trim().parse().ok()?)
        };
        let near = cpus.split(',').map(range).collect::<Option<Vec<_>>>()?;
        let (mut first, mut ranges) = (0, Vec::new());
        for Socket { cpus, cores } in &self.0 {
            if cpus.iter().any(|cpu| near.iter().any(|range| range.contains(cpu))) {
                ranges.push(format!("{first}-{}", first + cores.len() - 1));
            }
            first += cores.len();
        }
        (!ranges.is_empty()).then(|| ranges.join(","))
    }

    /// The words for the node's line, if all sockets and all cores are alike.
    pub fn shape(&self) -> Option<String> {
        let size = |socket: &Socket| (socket.cores.len(), socket.cpus.len());
        let (cores, cpus) = size(self.0.first()?);
        let is_even = self.0.iter().all(|it| size(it) == (cores, cpus)) && cpus % cores == 0;
        let (sockets, threads) = (self.0.len(), cpus / cores);
        is_even
            .then(|| format!("Sockets={sockets} CoresPerSocket={cores} ThreadsPerCore={threads}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sixteen CPUs, of which `n` and `n + 8` are one core's threads.
    fn machine(socket_of: fn(u32) -> u32) -> Sockets {
        Sockets::of((0..16).map(|cpu| (cpu, socket_of(cpu).to_string(), (cpu % 8).to_string())))
    }

    #[test]
    fn cores_are_numbered_by_socket_however_the_firmware_numbers_cpus() {
        let blocks = machine(|cpu| cpu % 8 / 4);
        assert_eq!(blocks.cores_near("4-7,12-15").unwrap(), "4-7");
        assert_eq!(blocks.shape().unwrap(), "Sockets=2 CoresPerSocket=4 ThreadsPerCore=2");
        let alternating = machine(|cpu| 1 - cpu % 2);
        assert_eq!(alternating.cores_near("0,2,4,6,8,10,12,14").unwrap(), "0-3");
        assert_eq!(alternating.cores_near("1,3,5,7").unwrap(), "4-7");
    }

    #[test]
    fn part_of_a_socket_stands_for_all_of_it_and_unknown_cpus_for_nothing() {
        let sockets = machine(|cpu| cpu % 8 / 4);
        assert_eq!(sockets.cores_near("2-3").unwrap(), "0-3");
        assert_eq!(sockets.cores_near("3-4").unwrap(), "0-3,4-7");
        assert_eq!([sockets.cores_near("90-99"), sockets.cores_near("x")], [None, None]);
    }
}
