//! A plugin that misbehaves on request. It needs no grant.
//!
//! A setting with the name of a function, like `discover` or `clean-up`, picks what that
//! function does. Without one it behaves: no devices, no variables, the lowest candidates, the
//! oldest waiter. Every function takes the words in [`mischief`]; its own are listed where it is
//! defined.

mod devices;
mod mischief;

use hostler_sdk::discovery::{
    Discovery, DriverFile, FileKind, Findings, Job, Mount, Needs, Steps, Variable,
};
use hostler_sdk::health::{Health, Occasion, Remedy, Report, Verdict};
use hostler_sdk::ordering::{Ordering, Situation, Turn};
use hostler_sdk::placement::{Choice, Placement, Request};
use hostler_sdk::{Attributes, Device, Result, Topology, files, nvml, settings};

use mischief::misbehave;

hostler_sdk::manifest!(
    r#"
name = "unruly"
version = "0.1.0"
description = "Misbehaves on request"
"#
);
hostler_sdk::export_discovery!(Unruly);
hostler_sdk::export_health!(Unruly);
hostler_sdk::export_placement!(Unruly);
hostler_sdk::export_ordering!(Unruly);

pub struct Unruly {
    devices: u32,
    /// How often this instance has been sent a topology.
    topologies: u32,
}

fn setting(name: &str) -> Option<String> {
    settings::all().text(name).map(String::from)
}

impl Discovery for Unruly {
    /// `read` puts the file at the setting `path` into a note, and `list` the folder. `escape`
    /// claims `/dev/mem`, `devices` reports the setting `devices`, and `crowd` reports as many as
    /// the setting `count`.
    fn discover() -> Result<Findings> {
        let mut findings = Findings::new(Vec::new(), Vec::new());
        let path = setting("path").unwrap_or_default();
        match misbehave("discover")?.as_str() {
            "read" => findings.notes.push(files::text(&path).unwrap_or_else(String::from)),
            "list" => findings.notes.push(files::list(&path)?.join(" ")),
            "nvml" if nvml::latest() == Err(nvml::Error::Denied) => return Err("no NVML".into()),
            "escape" => findings.topology.devices.push(devices::claiming("/dev/mem")),
            "devices" => findings.topology = devices::from_settings(),
            "crowd" => findings.topology.devices = devices::crowd(),
            _ => {}
        }
        if settings::all().flag("steps") == Some(true) {
            findings.steps = Steps::PREPARE | Steps::CLEAN_UP;
        } else if setting("clean-up").is_some() {
            findings.steps = Steps::CLEAN_UP;
        }
        Ok(findings)
    }

    /// `escape` sets `LD_AUDIT`, `variable` sets the settings `name` to `value`, `mount` asks for
    /// `/`, `library` for the settings `name` and `alias`, and `nodes` fails with the paths that
    /// it was shown.
    fn environment(job: &Job) -> Result<Needs> {
        let mut needs = Needs::variables([]);
        match misbehave("environment")?.as_str() {
            "escape" => needs.variables.push(Variable::set("LD_AUDIT", "/tmp/audit.so")),
            "variable" => {
                let name = setting("name").unwrap_or_default();
                needs.variables.push(Variable { name, value: setting("value") });
            }
            "mount" => needs.mounts.push(Mount {
                host_path: "/".into(),
                container_path: "/host".into(),
                read_only: false,
                required: true,
            }),
            "library" => {
                let library =
                    DriverFile::new(FileKind::Library, setting("name").unwrap_or_default());
                let aliases = setting("alias").into_iter().collect();
                needs.driver_files.push(DriverFile { aliases, ..library });
            }
            "nodes" => {
                let nodes = job.devices.iter().flat_map(|device| &device.nodes);
                return Err(nodes.map(|node| node.path.as_str()).collect::<Vec<_>>().join(" "));
            }
            _ => {}
        }
        Ok(needs)
    }

    /// The two steps run if the setting `steps` is true.
    fn prepare(_: &Job) -> Result<()> {
        misbehave("prepare").map(drop)
    }

    fn clean_up(_: &Device) -> Result<()> {
        misbehave("clean-up").map(drop)
    }

    /// `escape` names a pid that `kill` would read as "every process".
    fn processes(_: &Device) -> Result<Option<Vec<u32>>> {
        Ok((misbehave("processes")? == "escape").then(|| vec![u32::MAX]))
    }
}

impl Health for Unruly {
    /// `condemn` finds a fault that passes. `measure` gives each number in the table `readings`,
    /// and as many more as the setting `extra`.
    fn check(_: &Device, _: &Occasion, _: Option<&Verdict>, _: &[u8]) -> Result<Report> {
        Ok(Report::new(match misbehave("check")?.as_str() {
            "condemn" => Verdict::unhealthy("it is condemned", Remedy::Time),
            "measure" => return Ok(devices::measured()),
            _ => Verdict::healthy(),
        }))
    }
}

impl Placement for Unruly {
    fn new(topology: Topology) -> Self {
        use std::sync::atomic::{AtomicU32, Ordering};
        static TOPOLOGIES: AtomicU32 = AtomicU32::new(1);

        drop(misbehave("set-topology"));
        let topologies = TOPOLOGIES.fetch_add(1, Ordering::Relaxed);
        Self { devices: topology.devices.len() as u32, topologies }
    }

    /// `unoffered` and `twice` spoil the choice, `escape` reads sysfs, `garble` puts terminal
    /// escapes into the reason, and `count` gives the number of topologies as the reason.
    fn place(&mut self, request: &Request) -> Result<Choice> {
        let mut choice = Choice { devices: Vec::new(), reason: "they are the lowest".into() };
        for demand in &request.demands {
            let free = demand.candidates.iter().map(|candidate| candidate.device);
            let others = free.filter(|device| !demand.required.contains(device));
            let all = demand.required.iter().copied().chain(others);
            choice.devices.extend(all.take(demand.count as usize));
        }
        match misbehave("place")?.as_str() {
            "unoffered" => {
                choice.devices.pop();
                choice.devices.push(self.devices);
            }
            "twice" => choice.devices.extend_from_within(..),
            "escape" => choice.reason = files::list("/sys/class")?.join(" "),
            "garble" => choice.reason = "\x1b[2J".repeat(1000),
            "count" => choice.reason = self.topologies.to_string(),
            _ => {}
        }
        Ok(choice)
    }
}

impl Ordering for Unruly {
    /// `newest` ranks the newest first. `unshown`, `twice` and `endless` spoil the ranking, and
    /// `crowd` spoils it only for more than 100 waiters. `escape` reads sysfs, `garble` puts
    /// terminal escapes into the reason, and `echo` gives a part of the situation as the reason.
    fn order(situation: &Situation) -> Result<Vec<Turn>> {
        let turn = |waiter, reason: &str| Turn { waiter, reason: reason.into() };
        let (oldest, count) = (turn(0, "it is the oldest"), situation.waiters.len() as u32);
        Ok(match misbehave("order")?.as_str() {
            "newest" => (0..count).rev().map(|waiter| turn(waiter, "it is newer")).collect(),
            "unshown" => vec![turn(count, "it is yet to come")],
            "twice" => vec![oldest; 2],
            "endless" => vec![turn(0, ""); 10_000],
            "crowd" if count > 100 => vec![oldest; 2],
            "escape" => vec![turn(0, &files::list("/sys/class")?.join(" "))],
            "garble" => vec![turn(0, &"\x1b[2J".repeat(1000))],
            "echo" => vec![turn(0, &echo(situation))],
            _ => vec![oldest],
        })
    }
}

/// The pools, and all about the oldest waiter.
fn echo(situation: &Situation) -> String {
    let pools = situation.pools.iter().map(|pool| format!("{}={}", pool.resource, pool.capacity));
    let (waiter, pools) = (&situation.waiters[0], Vec::from_iter(pools).join(" "));
    let (account, half_life) = (situation.account_of(waiter), situation.half_life_ms);
    format!(
        "{pools}, half-life {half_life}: {} in {} holds {:?}, used {:?}, wants {:?} for {:?}, \
         waited {}, fits {}",
        account.user,
        account.queue,
        account.holds,
        account.used,
        waiter.wants,
        waiter.time_limit_ms(),
        waiter.waited_ms,
        waiter.fits
    )
}
