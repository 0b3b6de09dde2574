//! What the soak measures, and how much of each is noise and not growth.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use procfs::process::{Process, all_processes};
use rusqlite::{Connection, OpenFlags};

use super::node::{Node, STATE};

pub struct Gauge {
    pub name: &'static str,
    read: fn(&Node) -> Result<u64>,
    /// By how much it may rise under load: this much, or this many hundredths.
    noise: (u64, u64),
    /// How much more than before the idle daemon may have after the load. `None` for what keeps the
    /// size that the load has given it.
    idle_noise: Option<u64>,
}

const fn gauge(
    name: &'static str,
    read: fn(&Node) -> Result<u64>,
    noise: (u64, u64),
    idle_noise: Option<u64>,
) -> Gauge {
    Gauge { name, read, noise, idle_noise }
}

pub const GAUGES: [Gauge; 14] = [
    gauge("anonymous memory, KiB", |it| memory(it, "Anonymous"), (1024, 10), None),
    // Its share of the binary's pages changes with the number of clients that are running.
    gauge("PSS, KiB", |it| memory(it, "Pss"), (4096, 10), None),
    gauge("descriptors", |it| sum(it, |it| Ok(it.fd_count()? as u64)), (8, 0), Some(2)),
    gauge("threads", |it| sum(it, |it| Ok(it.stat()?.num_threads as u64)), (8, 0), None),
    gauge("cgroups", |_| cgroups(), (4, 0), Some(0)),
    gauge("pinned BPF programs", |_| Ok(files("/sys/fs/bpf").len() as u64), (4, 0), Some(0)),
    gauge("BPF maps, KiB", bpf_maps, (8, 0), None),
    gauge("files in the run folder", |_| Ok(files("/run/hostler").len() as u64), (4, 0), Some(0)),
    // The compile cache gets a file for each of the swapped plugins.
    gauge("files in the state folder", |_| Ok(files(STATE).len() as u64), (2, 0), Some(4)),
    gauge("the store's log, KiB", |_| kib("hostler.db-wal"), (4096, 0), None),
    gauge("the store's file, KiB", |_| kib("hostler.db"), UNJUDGED, None),
    // The history is as long as the load has lately been fast.
    gauge("… less its events, KiB", |_| store(LESS_EVENTS), (256, 50), None),
    gauge("rows other than events", |_| other_rows(), (100, 50), None),
    gauge("events beyond their limit", |_| store(SURPLUS_EVENTS), (1000, 0), None),
];

/// The store keeps 10,000 events of each kind. No hour's load makes that many reloads or faults, so
/// the file still grows by those. The three gauges after it judge all that it holds.
const UNJUDGED: (u64, u64) = (u64::MAX, 0);
const LESS_EVENTS: &str = "SELECT sum(pgsize) / 1024 FROM dbstat WHERE name NOT LIKE '%events%'";
const SURPLUS_EVENTS: &str =
    "SELECT sum(max(n - 10000, 0)) FROM (SELECT count(*) AS n FROM events GROUP BY kind)";

/// A value for each of the `GAUGES`.
#[derive(Clone, Copy)]
pub struct Sample(pub [u64; GAUGES.len()]);

impl Sample {
    pub fn take(node: &Node) -> Result<Self> {
        let mut values = [0; GAUGES.len()];
        for (value, gauge) in values.iter_mut().zip(&GAUGES) {
            *value =
                (gauge.read)(node).with_context(|| format!("cannot measure {}", gauge.name))?;
        }
        Ok(Self(values))
    }

    pub fn lowest(samples: &[Self]) -> Self {
        Self::ranked(samples, 0)
    }

    pub fn median(samples: &[Self]) -> Self {
        Self::ranked(samples, samples.len() / 2)
    }

    fn ranked(samples: &[Self], rank: usize) -> Self {
        Self(std::array::from_fn(|at| {
            let mut values = Vec::from_iter(samples.iter().map(|sample| sample.0[at]));
            *values.select_nth_unstable(rank).1
        }))
    }

    pub fn grown_since(&self, earlier: &Self) -> Vec<String> {
        self.beyond(earlier, |gauge, was| Some(gauge.noise.0.max(was * gauge.noise.1 / 100)))
    }

    pub fn left_since(&self, earlier: &Self) -> Vec<String> {
        self.beyond(earlier, |gauge, _| gauge.idle_noise)
    }

    fn beyond(&self, earlier: &Self, noise: fn(&Gauge, u64) -> Option<u64>) -> Vec<String> {
        let growth = |(gauge, (was, is)): (&Gauge, (u64, u64))| {
            let has_grown = is.saturating_sub(was) > noise(gauge, was)?;
            has_grown.then(|| format!("{} grew from {was} to {is}", gauge.name))
        };
        GAUGES.iter().zip(earlier.0.into_iter().zip(self.0)).filter_map(growth).collect()
    }
}

/// Adds up the daemon and its children, any of which may end meanwhile.
fn sum(node: &Node, read: impl Fn(&Process) -> Result<u64>) -> Result<u64> {
    let is_child = |it: &Process| it.stat().is_ok_and(|stat| stat.ppid == node.pid());
    let children = all_processes()?.flatten().filter(is_child).flat_map(|child| read(&child));
    Ok(read(&Process::new(node.pid())?)? + children.sum::<u64>())
}

fn memory(node: &Node, field: &str) -> Result<u64> {
    sum(node, |process| {
        let sums = process.smaps_rollup()?.memory_map_rollup;
        let bytes = sums.iter().find_map(|all| all.extension.map.get(field));
        Ok(bytes.context("the process has ended")? / 1024)
    })
}

fn number(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
}

fn cgroups() -> Result<u64> {
    let stat = fs::read_to_string("/sys/fs/cgroup/cgroup.stat")?;
    number(&stat, "nr_descendants").context("cgroup.stat has no count")
}

/// Since Linux 6.4, a map's `memlock` follows the number of its entries.
fn bpf_maps(node: &Node) -> Result<u64> {
    let entries = fs::read_dir(format!("/proc/{}/fdinfo", node.pid()))?.flatten();
    let maps = entries.flat_map(|it| fs::read_to_string(it.path()));
    let maps = maps.filter(|info| info.contains("map_type:"));
    Ok(maps.filter_map(|info| number(&info, "memlock:")).sum::<u64>() / 1024)
}

/// All that is below a folder.
fn files(folder: impl AsRef<Path>) -> Vec<fs::DirEntry> {
    let entries = Vec::from_iter(fs::read_dir(folder).into_iter().flatten().flatten());
    let below = Vec::from_iter(entries.iter().flat_map(|entry| files(entry.path())));
    entries.into_iter().chain(below).collect()
}

fn kib(file: &str) -> Result<u64> {
    Ok(fs::metadata(Path::new(STATE).join(file))?.size() / 1024)
}

/// A connection that stayed open could keep the daemon from starting its log again.
fn open_store() -> Result<Connection> {
    let file = Path::new(STATE).join("hostler.db");
    Ok(Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_ONLY)?)
}

fn store(query: &str) -> Result<u64> {
    Ok(open_store()?.query_row(query, [], |row| row.get::<_, u32>(0))?.into())
}

/// It asks the store for its tables, so that it also counts one that is added later.
fn other_rows() -> Result<u64> {
    let counts = "SELECT 'SELECT ' || group_concat('(SELECT count(*) FROM ' || name || ')', ' + ')
                  FROM sqlite_schema WHERE type = 'table' AND name != 'events'";
    store(&open_store()?.query_row(counts, [], |row| row.get::<_, String>(0))?)
}
