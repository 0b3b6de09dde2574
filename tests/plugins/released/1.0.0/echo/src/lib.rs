//! Exports every function of `hostler:plugin@1.0.0`, calls every import, and has every key of a
//! manifest. It answers with what it was told, so that a test sees both directions.
//!
//! `../echo.wasm` was built from this. It stands for other people's plugins, so if a change breaks
//! it or its tests, mend the change.

use hostler_sdk::discovery::{
    Discovery, DriverFile, FileKind, Findings, Job, Mount, Needs, Steps, Variable,
};
use hostler_sdk::health::{Baselines, Health, Occasion, Remedy, Report, Trigger, Verdict};
use hostler_sdk::ordering::{Ordering, Situation, Turn};
use hostler_sdk::placement::{Choice, Placement, Request};
use hostler_sdk::{
    Attributes, Device, Link, Result, Topology, files, log, nvml, programs, settings, sysfs,
};

hostler_sdk::manifest!(
    r#"
name = "echo"
version = "1.0.0"
description = "Answers with what it was told"
hardware = ["/sys/class/echo"]

[capabilities]
nvml = true
judge = true
read = ["/sys/kernel/echo"]
nodes = ["/dev/echo*"]
variables = ["ECHO_*"]
mounts = ["/opt/echo"]
driver-files = ["libecho*"]
run.say = ["/opt/echo/bin/say", "--word={word}", "{file:voices}"]
"#
);
hostler_sdk::export_discovery!(Echo);
hostler_sdk::export_health!(Echo);
hostler_sdk::export_placement!(Echo);
hostler_sdk::export_ordering!(Echo);

pub struct Echo {
    topology: Topology,
}

fn describe(job: &Job) -> String {
    let Job { devices, isolated, in_container, options } = job;
    let nodes = devices.iter().flat_map(|device| &device.nodes).map(|node| node.path.as_str());
    let (nodes, image) = (Vec::from_iter(nodes).join(","), options.text("image").unwrap_or("none"));
    format!("{nodes}, isolated {isolated}, in a container {in_container}, image {image}")
}

impl Discovery for Echo {
    fn discover() -> Result<Findings> {
        let mut devices = Vec::new();
        for (index, entry) in sysfs::numbered("echo", "echo")? {
            let mut device = entry.device(index, "example.com/echo", "npu");
            device.model = files::text("/sys/kernel/echo/model")?;
            device.attributes.extend(settings::all());
            devices.push(device);
        }
        let cable = |b| Link { a: 0, b, kind: "cable".into(), count: 2, bandwidth: Some(500) };
        let links = (1..devices.len() as u32).map(cable).collect();
        let number = files::stat("/dev/echo0")?;
        let notes = vec![
            format!("{}:{}", number.major, number.minor),
            programs::text("say", &["hello", "alto"])?,
            match nvml::latest() {
                Ok(snapshot) => snapshot.driver_version,
                Err(nvml::Error::Absent(why) | nvml::Error::Failed(why)) => why,
                Err(nvml::Error::Denied) => "denied".into(),
            },
        ];
        let steps = Steps::PREPARE | Steps::CLEAN_UP;
        Ok(Findings { steps, notes, ..Findings::new(devices, links) })
    }

    fn environment(job: &Job) -> Result<Needs> {
        let variables =
            vec![Variable::set("ECHO_JOB", describe(job)), Variable::remove("ECHO_OLD")];
        let (host_path, container_path) = ("/opt/echo/share".into(), "/echo".into());
        let mounts = vec![Mount { host_path, container_path, read_only: true, required: false }];
        let library = DriverFile::new(FileKind::Library, "libecho.so.1").alias("libecho.so");
        Ok(Needs { variables, mounts, driver_files: vec![library.required()] })
    }

    fn processes(device: &Device) -> Result<Option<Vec<u32>>> {
        Ok(Some(vec![100 + device.index]))
    }

    fn prepare(job: &Job) -> Result<()> {
        Err(describe(job))
    }

    fn clean_up(device: &Device) -> Result<()> {
        log::error(format_args!("nothing was left on {}", device.label()));
        Ok(())
    }
}

impl Health for Echo {
    fn check(
        device: &Device,
        occasion: &Occasion,
        previous: Option<&Verdict>,
        state: &[u8],
    ) -> Result<Report> {
        let heard = match &occasion.trigger {
            Trigger::Timer => "the timer".into(),
            Trigger::KernelLog(line) => line.clone(),
            Trigger::DriverEvent(event) => format!("XID {}", event.integer("xid").unwrap_or(0)),
        };
        let mut kept = Baselines::recall(state, occasion);
        let mut report = Report::new(Verdict::degraded(heard, Remedy::Reset));
        report.measure("microseconds", Some(kept.rise("time", Some(occasion.time)) as f64));
        report.events.extend(previous.map(|it| format!("{} had {}", device.label(), it.reason)));
        Ok(Report { fixed: occasion.maintenances > 0, state: kept.state(), ..report })
    }
}

impl Placement for Echo {
    fn new(topology: Topology) -> Self {
        Self { topology }
    }

    fn place(&mut self, request: &Request) -> Result<Choice> {
        let devices = request.lowest(|candidate| std::cmp::Reverse(candidate.device));
        let ids = devices.iter().map(|&at| self.topology.devices[at as usize].id.as_str());
        Ok(Choice { reason: Vec::from_iter(ids).join(" "), devices })
    }
}

impl Ordering for Echo {
    fn order(situation: &Situation) -> Result<Vec<Turn>> {
        let first = &situation.waiters[0];
        let (user, limit) = (&situation.account_of(first).user, first.time_limit_ms().unwrap_or(0));
        let reason = format!("{user} wants {} for {limit} ms", situation.pools[0].resource);
        Ok(situation.lowest_first(&reason, |waiter| waiter.wants[0]))
    }
}
