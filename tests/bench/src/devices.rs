//! What each operation costs on a node of 128 whole devices, and on one of 1,024.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hostler_api::{Client, DeviceState, Injection, NewLease};
use hostler_core::{LeaseId, LeaseState};
use hostler_test_support::programs::output;
use procfs::process::Process;
use tokio::time::sleep;

use super::daemon::{Daemon, PATIENCE};
use super::footprint::{Memory, processor_time};
use super::jobs::stopwatch;
use super::reader::Reader;
use super::times::Times;

const SIZES: [usize; 2] = [128, 1024];
/// The devices form a torus with rows of this many, so each has four links.
const ROW: usize = 16;
/// One round of discovery, and six of health checks.
const IDLE: Duration = Duration::from_secs(30);
const FIRST_STATE: &str = "/sys/class/neuron_device/neuron0/reset";
/// This command prints the result of opening each of its arguments.
const OPEN: [&str; 5] = ["--", "sh", "-c", r#"LC_ALL=C cat "$@" 2>&1; true"#, "sh"];

/// Each figure's name, and its value.
type Figures = Vec<(&'static str, f64)>;

pub async fn run(hostler: &Path) -> Result<()> {
    let (mut nodes, mut figures) = (Vec::new(), [Figures::new(), Figures::new()]);
    for (size, figures) in SIZES.into_iter().zip(&mut figures) {
        let mut node = Node::start(hostler, size)?;
        node.measure_start(figures).await?;
        nodes.push(node);
    }
    measure_idle(&nodes, &mut figures).await?;
    for (node, figures) in nodes.iter().zip(&mut figures) {
        node.measure_checks(figures).await?;
        node.measure_leases(figures).await?;
        node.measure_full(figures).await?;
    }
    println!("{:52} {:>9} {:>9} {:>7}", "devices", SIZES[0], SIZES[1], "ratio");
    for ((what, small), (_, large)) in figures[0].iter().zip(&figures[1]) {
        println!("{what:52} {small:9.2} {large:9.2} {:7.1}", large / small);
    }
    Ok(())
}

async fn measure_idle(nodes: &[Node], figures: &mut [Figures]) -> Result<()> {
    let processes = nodes.iter().map(|node| Process::new(node.daemon.pid().cast_signed()));
    let processes = processes.collect::<Result<Vec<_>, _>>()?;
    sleep(Duration::from_secs(3)).await;
    let before = processes.iter().map(processor_time).collect::<Result<Vec<_>>>()?;
    sleep(IDLE).await;
    for ((process, before), figures) in processes.iter().zip(before).zip(figures) {
        let load = (processor_time(process)? - before).div_duration_f64(IDLE);
        figures.push(("idle, % of a core", load * 100.0));
        figures.push(("idle, MiB of anonymous memory", Memory::of([process])?.anonymous));
    }
    Ok(())
}

struct Node {
    daemon: Daemon,
    size: usize,
}

impl Node {
    fn start(hostler: &Path, size: usize) -> Result<Self> {
        let daemon = Daemon::prepare(hostler, |folder, command| {
            lay_out(&folder.join("node"), size)?;
            command.arg("--simulate").arg(folder.join("node"));
            Ok("leases.enter-within = '1d'\n".into())
        })?;
        Ok(Self { daemon, size })
    }

    /// Returns once every device has been found and checked.
    async fn usable(&self) -> Result<()> {
        let began = Instant::now();
        loop {
            let devices = self.daemon.ready().await?.devices;
            if devices.iter().filter(|it| it.state == Some(DeviceState::Usable)).count()
                == self.size
            {
                return Ok(());
            }
            ensure!(began.elapsed() < PATIENCE, "not all of {} devices are usable", self.size);
            sleep(Duration::from_millis(10)).await;
        }
    }

    async fn measure_start(&mut self, figures: &mut Figures) -> Result<()> {
        // The first start fills the compile cache.
        self.usable().await?;
        let mut times = Times::default();
        for _ in 0..3 {
            let started = self.daemon.restart()?;
            self.usable().await?;
            times.add(started.elapsed());
        }
        figures.push(("the start, with the simulation's copy of sysfs, ms", median(&times)));
        let links = self.daemon.client().topology().await?.links.len();
        ensure!(links == 2 * self.size, "{} devices have {links} links", self.size);
        self.daemon.enforcing().await
    }

    async fn measure_checks(&self, figures: &mut Figures) -> Result<()> {
        // An injection is answered after a discovery and a round of health checks.
        let write = Injection::Write { path: FIRST_STATE.into(), value: "1".into() };
        let mut client = self.daemon.client();
        let round = time(3, async || Ok(client.inject(&write).await.map(drop)?)).await?;
        let plugins = self.daemon.client().plugins().await?;
        let plugin = plugins.iter().find(|it| it.name == "neuron").context("no neuron plugin")?;
        for (function, what) in
            [("discover", "the plugin's discovery, ms"), ("check", "the plugin's health check, ms")]
        {
            let calls = plugin.calls.iter().find(|it| it.function == function);
            let calls = calls.with_context(|| format!("{function} was not called"))?;
            ensure!(calls.failures == 0, "{function} failed: {:?}", plugin.error);
            figures.push((what, calls.mean_us as f64 / 1000.0));
        }
        figures.push(("both, with the daemon's part, ms", round));
        Ok(())
    }

    async fn measure_leases(&self, figures: &mut Figures) -> Result<()> {
        let mut client = self.daemon.client();
        for (what, count, rounds) in [
            ("taking and releasing 1 device, ms", 1, 200),
            ("taking and releasing 8 devices, ms", 8, 50),
            ("taking and releasing all devices, ms", self.size, 5),
        ] {
            let request = request(count)?;
            let both = async || {
                let id = take(&mut client, &request, count).await?;
                Ok(client.release(id).await.map(drop)?)
            };
            figures.push((what, time(rounds, both).await?));
        }
        for (what, count) in [("a job on 1 device, ms", 1), ("a job on all devices, ms", self.size)]
        {
            self.check_confinement(count).await?;
            let (resource, mut times) = (format!("accelerator={count}"), Times::default());
            for _ in 0..7 {
                let words = ["run", "--resource", &resource, "--", "true"];
                times.add(stopwatch(&mut self.daemon.hostler(&words))?);
                self.daemon.idle().await?;
            }
            figures.push((what, median(&times)));
        }
        Ok(())
    }

    /// The nodes have no driver, which the kernel finds out only after its device filter.
    async fn check_confinement(&self, count: usize) -> Result<()> {
        let devices = self.daemon.client().devices().await?;
        let nodes = devices.iter().flat_map(|device| &device.nodes).map(|node| &node.path);
        let mut job = self.daemon.hostler(&["run", "--resource", &format!("accelerator={count}")]);
        let complaints = output(job.args(OPEN).args(nodes))?;
        let found = ["No such device or address", "Operation not permitted"]
            .map(|error| complaints.matches(error).count());
        ensure!(found == [count, self.size - count], "a job was allowed and denied {found:?}");
        self.daemon.idle().await
    }

    async fn measure_full(&self, figures: &mut Figures) -> Result<()> {
        let (mut client, request, began) = (self.daemon.client(), request(1)?, Instant::now());
        let mut leases = Vec::new();
        for _ in 0..self.size {
            leases.push(take(&mut client, &request, 1).await?);
        }
        figures.push(("filling the node with leases of 1 device, ms", millis(began.elapsed())));
        ensure!(client.lease(&request).await.is_err(), "a full node granted a lease");

        let mut reader = Reader::connect(&self.daemon.path("socket")).await?;
        for (what, route, item) in [
            ("a status of the full node, ms", "/v1/status", r#""state":"active""#),
            ("a scrape of the full node, ms", "/metrics", "\nhostler_lease_held_ratio{"),
        ] {
            let answer = String::from_utf8(reader.get(route).await?.into())?;
            ensure!(answer.matches(item).count() == self.size, "{route} lacks a lease");
            figures.push((what, time(5, async || reader.get(route).await.map(drop)).await?));
        }

        let began = Instant::now();
        for id in leases {
            client.release(id).await?;
        }
        figures.push(("emptying it, ms", millis(began.elapsed())));
        self.daemon.idle().await
    }
}

/// Returns the median in milliseconds.
async fn time(rounds: u32, mut operation: impl AsyncFnMut() -> Result<()>) -> Result<f64> {
    let mut times = Times::default();
    for _ in 0..rounds {
        let began = Instant::now();
        operation().await?;
        let time = began.elapsed();
        times.add(time);
        // Without this pause, a report would wait for this user's share of the daemon's time.
        if time > Duration::from_millis(5) {
            sleep((time * 3).min(Duration::from_millis(300))).await;
        }
    }
    Ok(median(&times))
}

fn request(count: usize) -> Result<NewLease> {
    Ok(serde_json::from_value(serde_json::json!({"resources": {"accelerator": count}}))?)
}

async fn take(client: &mut Client, request: &NewLease, count: usize) -> Result<LeaseId> {
    let lease = client.lease(request).await?;
    ensure!(
        lease.state == LeaseState::Active && lease.devices.len() == count,
        "it was not granted"
    );
    ensure!(!lease.reason.contains(", as policy "), "its devices are {}", lease.reason);
    Ok(lease.id)
}

fn median(times: &Times) -> f64 {
    millis(times.percentile(50))
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

/// Writes the sysfs tree of so many Inferentia2 devices.
fn lay_out(folder: &Path, size: usize) -> Result<()> {
    for index in 0..size {
        let in_row = |step| index - index % ROW + (index + step) % ROW;
        let peers = [in_row(1), in_row(ROW - 1), (index + ROW) % size, (index + size - ROW) % size];
        let device = folder.join(format!("sys/class/neuron_device/neuron{index}"));
        for (name, text) in [
            ("connected_devices", &*peers.map(|peer| peer.to_string()).join(", ")),
            ("core_count", "2"),
            ("reset", "1"),
            ("info/serial_number", &format!("{:016x}", 0xa000 + index)),
            ("info/architecture/device_name", "Inferentia2"),
            ("stats/hardware/mem_ecc_uncorrected", "0"),
            ("stats/hardware/sram_ecc_uncorrected", "0"),
        ] {
            let file = device.join(name);
            fs::create_dir_all(file.parent().unwrap_or(&device))?;
            fs::write(file, format!("{text}\n"))?;
        }
    }
    Ok(())
}
