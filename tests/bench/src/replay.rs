//! How long a production trace takes to replay, and how the bundled policies do on it.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use hostler_test_support::workspace;

const TRACE: &str = "../shared/data/trace/openb_pod_list_default.csv";
const RUNS: usize = 5;

pub fn run(hostler: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let config = folder.path().join("hostler.toml");
    let replay = |flags: &[&str]| {
        let mut command = Command::new(hostler);
        command.args(["plugin", "replay", TRACE, "--simulate", "dgx1-v100", "--config"]);
        let ran = command.arg(&config).args(flags).current_dir(workspace()).output()?;
        // A policy in quarantine is not called, which would make the time look too good.
        let complaint = String::from_utf8_lossy(&ran.stderr);
        ensure!(ran.status.success() && complaint.is_empty(), "the replay failed: {complaint}");
        Ok(String::from_utf8(ran.stdout)?)
    };
    // A cache that does not exist is not used, so every run compiles its plugins.
    fs::write(&config, "cache-dir = 'none'\n")?;
    let timed = |_| {
        let started = Instant::now();
        replay(&[]).map(|_| started.elapsed())
    };
    let mut times = (0..RUNS).map(timed).collect::<Result<Vec<_>>>()?;
    times.sort_unstable();
    let (median, slowest) = (times[RUNS / 2], times[RUNS - 1]);
    println!("replay of the whole trace: median {median:.2?}, slowest {slowest:.2?}, {RUNS} runs");
    println!("\n{}", replay(&["--longest", "6h"])?);
    let with_priority = "--preemptible BE --priority BE=-1";
    for flags in ["--preemptible BE", with_priority, &format!("{with_priority} --checkpoint")] {
        let all = format!("--longest 6h --placement topology {flags}");
        println!("with {flags}:\n{}", replay(&Vec::from_iter(all.split(' ')))?);
    }
    Ok(())
}
