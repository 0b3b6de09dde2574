//! Runs Slurm's own commands, and reads their answers. Every call blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use hostler_core::printable;
use hostler_linux::program;

use crate::hostlist;

/// Longer than Slurm's own default for a message, so that its error usually comes first.
const TIME_LIMIT: Duration = Duration::from_secs(20);
/// How `scontrol requeue` refuses a job of `srun`, and one with `--no-requeue`.
const NEVER_REQUEUED: [&str; 2] = ["Only batch jobs are accepted", "is presently disabled"];

#[derive(Clone, Debug)]
pub struct Commands {
    pub node: String,
    pub bin_dir: PathBuf,
    pub conf_dir: PathBuf,
}

#[derive(Debug, thiserror::Error)]
#[error("`{command}` failed: {why}")]
pub struct Error {
    command: String,
    why: String,
}

/// The node, as slurmctld knows it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// The base state and its flags, like `MIXED` and `DRAIN`.
    pub state: Vec<String>,
    pub reason: Option<String>,
    pub gres: String,
    /// When slurmd started, in seconds since 1970 by the clock of this node.
    pub started: Option<i64>,
}

/// The keys of `slurm.conf` and `cgroup.conf`.
pub type Settings = BTreeMap<String, String>;

impl Commands {
    fn run(&self, name: &str, arguments: &[&str]) -> Result<String, Error> {
        let file = self.bin_dir.join(name);
        let failure = |why: &str| Error {
            command: format!(
                "{} {}",
                file.display(),
                arguments[..arguments.len().min(2)].join(" ")
            ),
            why: printable(why.trim().lines().last().unwrap_or("it gave no reason")).into(),
        };
        // Without the file, the commands would wait for it, or search DNS for a controller.
        let conf = self.conf_dir.join("slurm.conf");
        if !conf.exists() {
            return Err(failure(&format!("there is no {}", conf.display())));
        }
        let environment = BTreeMap::from([
            ("SLURM_CONF".into(), conf.to_string_lossy().into()),
            ("SLURM_TIME_FORMAT".into(), "%s".into()),
        ]);
        let words = Vec::from_iter(arguments.iter().map(|it| it.to_string()));
        let output = program::run(&file, &words, &environment, Instant::now() + TIME_LIMIT)
            .map_err(|error| failure(&error.to_string()))?;
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        match output.status {
            0 => Ok(stdout.into()),
            _ if stderr.trim().is_empty() => Err(failure(&stdout)),
            _ => Err(failure(&stderr)),
        }
    }

    pub(crate) fn show_node(&self) -> Result<Node, Error> {
        let text = self.run("scontrol", &["show", "node", &self.node])?;
        parse_node(&text).ok_or_else(|| Error {
            command: "scontrol show node".into(),
            why: format!("it does not give the state of {}", self.node),
        })
    }

    pub(crate) fn show_config(&self) -> Result<Settings, Error> {
        let text = self.run("scontrol", &["show", "config"])?;
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        Ok(pairs.map(|(key, value)| (key.trim().into(), value.trim().into())).collect())
    }

    pub(crate) fn update_node(&self, changes: &[&str]) -> Result<(), Error> {
        let node = format!("NodeName={}", self.node);
        self.run("scontrol", &[&["update", &node], changes].concat()).map(drop)
    }

    /// The jobs that have an allocation on the node, including those that are completing.
    pub(crate) fn jobs(&self) -> Result<BTreeSet<String>, Error> {
        let node = format!("--nodelist={}", self.node);
        let text = self.run("squeue", &["--noheader", "--all", &node, "--format=%A"])?;
        Ok(text.split_whitespace().map(String::from).collect())
    }

    /// A name may hold anything, so each is asked for alone.
    pub(crate) fn job_name(&self, job: &str) -> Result<String, Error> {
        let job = format!("--jobs={job}");
        let text = self.run("squeue", &["--noheader", "--all", &job, "--format=%j"])?;
        Ok(text.lines().next().unwrap_or_default().into())
    }

    /// The indexes of a job's devices on this node. `None` if the answer cannot be trusted.
    pub(crate) fn job_gpus(&self, job: u32) -> Result<Option<BTreeSet<u32>>, Error> {
        let Some(job) = self.exact_id(job)? else { return Ok(None) };
        let text = self.run("scontrol", &["--details", "show", "job", &job])?;
        Ok(parse_job_gpus(&text, &self.node))
    }

    /// Sends a job that must not start back to the queue. One that Slurm cannot requeue, such as an
    /// interactive job, is cancelled.
    pub fn send_back(&self, job: u32) -> Result<(), Error> {
        let Some(job) = self.exact_id(job)? else { return Ok(()) };
        // A heterogeneous job, whose parts have ids like `12+1`, is requeued only as a whole.
        let job = job.split('+').next().unwrap_or_default();
        // `Incomplete` leaves alone a job that its user has cancelled meanwhile, or that the prolog
        // on another of its nodes has requeued.
        match self.run("scontrol", &["requeue", "Incomplete", job]) {
            Err(error) if NEVER_REQUEUED.iter().any(|it| error.why.contains(it)) => {
                self.run("scancel", &[job]).map(drop)
            }
            requeued => requeued.map(drop),
        }
    }

    /// One task of an array has the array's own id, which would stand for all its tasks. This gives
    /// an id like `12_3` for it, and `None` for a job that is over.
    fn exact_id(&self, job: u32) -> Result<Option<String>, Error> {
        let (job, start) = (format!("--jobs={job}"), format!("{job} "));
        let text = self.run("squeue", &["--noheader", "--all", &job, "--format=%A %i"])?;
        Ok(text.lines().find_map(|line| line.strip_prefix(&start)).map(String::from))
    }
}

/// Reads what `scontrol show node` prints. A field whose value is free text has a line of its own.
fn parse_node(text: &str) -> Option<Node> {
    let field = |key: &str| text.lines().find_map(|line| line.trim_start().strip_prefix(key));
    let state = field("State=")?.split_whitespace().next()?;
    // Slurm adds who set the reason and when, as in `[root@2027-01-01T10:00:00]`.
    let without_stamp = |reason: &str| match reason.trim_end().rsplit_once(" [") {
        Some((reason, stamp)) if stamp.contains('@') && stamp.ends_with(']') => reason.to_owned(),
        _ => reason.trim_end().to_owned(),
    };
    let started = field("BootTime=").and_then(|it| it.split_once("SlurmdStartTime="));
    Some(Node {
        state: state.split('+').map(|it| it.trim_end_matches('*').into()).collect(),
        reason: field("Reason=").map(without_stamp),
        gres: field("Gres=").unwrap_or_default().trim().into(),
        started: started.and_then(|(_, time)| time.trim().parse().ok()),
    })
}

/// Reads a line like `Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES=gpu:a:2(IDX:0-1),gpu:b:1(IDX:3)`.
fn parse_job_gpus(text: &str, node: &str) -> Option<BTreeSet<u32>> {
    let mut details = text.lines().filter_map(|line| {
        let (nodes, rest) = line.trim_start().strip_prefix("Nodes=")?.split_once(" CPU_IDs=")?;
        hostlist::contains(nodes, node)?.then_some(rest)
    });
    // Slurm prints a job's name and comment as they are, so they could imitate that line.
    let (Some(details), None) = (details.next(), details.next()) else { return None };
    let (_, resources) = details.split_once(" GRES=")?;
    let mut indexes = BTreeSet::new();
    for item in resources.split(')').filter_map(|item| item.split_once("(IDX:")) {
        let (name, list) = (item.0.rsplit(',').next()?, item.1);
        if name == "gpu" || name.starts_with("gpu:") {
            for index in hostlist::expand(&format!("[{list}]"))? {
                indexes.insert(index.parse().ok()?);
            }
        }
    }
    Some(indexes)
}

#[cfg(test)]
mod tests {
    use hostler_test_support::fuzz;

    use super::*;

    #[test]
    fn node_is_read_from_its_own_lines() {
        let text = "NodeName=n1 Arch=x86_64\n   Gres=gpu:a:2(S:0)\n   State=MIXED+DRAIN Weight=1\n   \
                    BootTime=1798700000 SlurmdStartTime=1798700060\n   \
                    Reason=fan [2] State=IDLE [root@2027-01-01T10:00:00]\n   Comment=Reason=no\n";
        let node = parse_node(text).unwrap();
        assert_eq!(node.state, ["MIXED", "DRAIN"]);
        assert_eq!(node.started, Some(1_798_700_060));
        assert_eq!(
            (&*node.gres, node.reason.as_deref()),
            ("gpu:a:2(S:0)", Some("fan [2] State=IDLE"))
        );
        assert_eq!(parse_node("Node n1 not found\n"), None);
    }

    #[test]
    fn jobs_devices_are_those_of_this_node_unless_its_name_imitates_them() {
        let text = "JobId=1 JobName=a\n     Nodes=n[1-2] CPU_IDs=0 Mem=0 \
                    GRES=gpu:a:3(IDX:0-1,5),nic:1(IDX:2),lic(CNT:1),gpu:b:1(IDX:3)\n     \
                    Nodes=n3 CPU_IDs=0 Mem=0 GRES=gpu:a:1(IDX:7)\n";
        assert_eq!(parse_job_gpus(text, "n2"), Some([0, 1, 3, 5].into()));
        let forged = text.replace("Name=a", "Name=\nNodes=n2 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:6)");
        assert_eq!(parse_job_gpus(&forged, "n2"), None);
    }

    #[test]
    fn fuzzing_a_jobs_comment_never_changes_its_devices() {
        let comments = ["a\nNodes=n[3-9] CPU_IDs=0 GRES=gpu:a:2(IDX:6-7)", "(IDX:4) Nodes=n2"];
        fuzz::run(&comments, |mutant| {
            let details = "     Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES=gpu:a:2(IDX:0,5)";
            let text = format!("JobId=1\n{details}\n   Comment={}\n", mutant.text());
            parse_job_gpus(&text, "n2").inspect(|gpus| assert_eq!(*gpus, [0, 5].into())).is_some()
        });
    }

    #[test]
    fn fuzzing_a_nodes_reason_never_changes_its_state() {
        fuzz::run(&["fan [2]\n State=IDLE\nGres=gpu:9 [root@2027-01-01T10:00:00]"], |mutant| {
            let text = format!("Gres=gpu:2\n State=MIXED+DRAIN\n Reason={}", mutant.text());
            let node = parse_node(&text).unwrap();
            assert!(node.state == ["MIXED", "DRAIN"] && node.gres == "gpu:2");
            node.reason.is_some()
        });
    }
}
