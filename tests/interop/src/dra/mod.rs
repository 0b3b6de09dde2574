//! A real control plane and two kubelets, with the daemon installed from the Helm chart.

mod access;
mod chart;
mod claims;
mod cluster;
mod dividing;
mod figures;
mod health;
mod node;
mod outages;
mod pod;
mod slices;
mod without_gates;

use std::path::PathBuf;
use std::rc::Rc;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use clap::builder::PossibleValuesParser;

use super::checks::{Checks, eventually_within};
use super::debian;
use super::kubernetes::release::{self, Build};
use cluster::{ALPHA_GATES, Cluster, H100_ALONE, MIXED};

const NEEDS: [(&str, &str); 3] =
    [("/usr/bin/curl", "curl"), ("/usr/bin/openssl", "openssl"), ("/usr/sbin/ip", "iproute2")];

/// Each group starts with no pod.
type Group = (&'static str, fn(&mut Cluster, &mut Checks) -> Result<()>);

const WITH_GATES: [Group; 13] = [
    ("selection", claims::selection),
    ("extended-resources", claims::extended_resources),
    ("shared-claim", claims::shared_claim),
    ("fault", health::fault),
    ("shares", dividing::shares),
    ("partitions", dividing::partitions),
    ("daemon-crash", outages::daemon),
    ("kubelet-restart", outages::kubelet),
    ("reboot", outages::reboot),
    ("figures", figures::figures),
    ("api-server-away", outages::api_server),
    // These come last. One replaces a node's hardware, and one reviews every request so far.
    ("parameters", claims::parameters),
    ("access", access::access),
];
const WITHOUT_GATES: [Group; 4] = [
    ("gates-off", without_gates::fallbacks),
    ("several-requests", claims::several_requests),
    ("switching-apis", without_gates::switching),
    ("chart", chart::chart),
];

#[derive(clap::Args)]
pub struct Flags {
    /// The groups of checks to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(WITH_GATES.iter().chain(&WITHOUT_GATES).map(|group| group.0)))]
    groups: Vec<String>,
    /// The binary to deploy, such as a release build for `figures` [default: the debug build]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// After a group has failed, keep the cluster as it is until you press Enter
    #[arg(long)]
    hold: bool,
}

pub fn run(flags: &Flags) -> Result<()> {
    super::require(&[debian::NEEDS, release::NEEDS, &NEEDS].concat())?;
    let build = Rc::new(Build::of(flags.binary.clone().map_or_else(crate::hostler, Ok)?)?);
    let mut checks = Checks::default();
    let two_nodes = || {
        let mut cluster = Cluster::start(&build, &MIXED, ALPHA_GATES)?;
        cluster.boot_second_node(None)?;
        Ok(cluster)
    };
    let one_node = || Cluster::start(&build, &H100_ALONE, "");
    checks.group("two nodes, with the alpha gates on", |checks| {
        flags.run_groups(&WITH_GATES, two_nodes, checks)
    });
    checks.group("one node, with the default gates", |checks| {
        flags.run_groups(&WITHOUT_GATES, one_node, checks)
    });
    checks.finish()
}

impl Flags {
    /// Starts the cluster only if one of these groups was chosen.
    fn run_groups(
        &self,
        groups: &[Group],
        start: impl FnOnce() -> Result<Cluster>,
        checks: &mut Checks,
    ) -> Result<()> {
        let mut groups = groups.to_vec();
        groups.retain(|group| self.groups.is_empty() || self.groups.iter().any(|it| it == group.0));
        if groups.is_empty() {
            return Ok(());
        }
        let mut cluster = start()?;
        cluster.deploy().inspect_err(|_| self.explain_failure(&cluster))?;
        for (title, group) in groups {
            let failed = checks.failed();
            checks.group(title, |checks| group(&mut cluster, checks));
            if checks.failed() > failed {
                self.explain_failure(&cluster);
            }
            checks.check("no lease outlasts the pods", || cluster.clear());
        }
        Ok(())
    }

    fn explain_failure(&self, cluster: &Cluster) {
        eprintln!("{}", cluster.logs());
        if self.hold {
            eprintln!("{}Press Enter to go on.", cluster.ways_in());
            // With no terminal, there is nobody to wait for.
            let _ = std::io::stdin().read_line(&mut String::new());
        }
    }
}

/// Like `eventually`, but it polls slowly enough to leave the cluster the processors, and waits
/// long enough for kubelet, which retries a claim only after a minute or more.
fn until<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    const PATIENCE: Duration = Duration::from_secs(120);
    eventually_within(PATIENCE, || attempt().inspect_err(|_| sleep(Duration::from_millis(200))))
}
