//! Spreads the kills over independent nodes, each in namespaces of its own, and keeps their evidence.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hostler_test_support::fake_nvml::FakeNvml;
use hostler_test_support::workspace;
use tokio::signal::unix::{SignalKind, signal};

use super::report::Report;
use super::{EVIDENCE, Flags, HOME, STOP, SWAPPED};
use crate::guest::Guest;

const NEEDS: [(&str, &str); 2] = [("/usr/bin/cc", "gcc"), ("/usr/sbin/useradd", "passwd")];
/// A node is judged and replaced after this many kills at most. That bounds its notes, which are in
/// memory, and the checker's time.
const KILLS_PER_NODE: u32 = 500;
/// What is kept of each node.
const KEPT: [(&str, &str); 4] = [
    (HOME, EVIDENCE),
    (HOME, "daemon.log"),
    ("/var/lib/hostler", "hostler.db"),
    ("/var/lib/hostler", "hostler.db-wal"),
];

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

struct Fleet {
    hostler: PathBuf,
    /// What each node gets in its `HOME`.
    files: tempfile::TempDir,
    folder: PathBuf,
    deadline: Option<Instant>,
}

pub fn run(flags: &Flags) -> Result<Report> {
    crate::require(&NEEDS)?;
    let fleet = &Fleet {
        hostler: flags.binary.clone().map_or_else(crate::hostler, Ok)?,
        files: tempfile::tempdir()?,
        folder: flags.evidence.clone().unwrap_or_else(|| workspace().join("target/crash")),
        deadline: flags.minutes.map(|it| Instant::now() + Duration::from_secs(60) * it),
    };
    ensure!(fleet.hostler.is_file(), "cannot find {}", fleet.hostler.display());
    FakeNvml(fleet.files.path()).compile()?;
    for file in SWAPPED.map(|name| format!("{name}.wasm")) {
        fs::copy(workspace().join("plugins/dist").join(&file), fleet.files.path().join(&file))?;
    }
    catch_signals()?;
    println!("# each node's evidence, log and store go to {}", fleet.folder.display());

    let count = flags.kills.div_ceil(KILLS_PER_NODE).next_multiple_of(flags.nodes);
    let share = |at: u32| flags.kills / count + u32::from(at < flags.kills % count);
    let (nodes, report) = (Mutex::new(0..count), Mutex::new(Report::default()));
    let next = || nodes.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || {
        while let Some(at) = next().filter(|_| !fleet.is_cut_short()) {
            let seed = flags.seed.wrapping_add(at.into());
            let verdict = fleet.run_node(seed, share(at));
            let (kills, failures) = (verdict.kills, verdict.failures().count());
            verdict.failures().take(3).for_each(|failure| println!("# {failure}"));
            let mut report = report.lock().unwrap_or_else(PoisonError::into_inner);
            report.add(verdict);
            println!("# seed-{seed}: {kills} kills, {failures} failures; {} in all", report.kills);
        }
    };
    thread::scope(|scope| (0..flags.nodes).for_each(|_| drop(scope.spawn(work))));
    let report = report.into_inner().unwrap_or_else(PoisonError::into_inner);
    if report.kills < flags.kills as usize {
        println!("# the campaign was cut short of its {} kills", flags.kills);
    }
    Ok(report)
}

/// Judges the evidence that a node has left in a folder.
pub fn judge(folder: &Path) -> Result<Report> {
    let file = folder.join(EVIDENCE);
    let evidence = fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    Ok(Report::of(&name, &serde_json::from_slice(&evidence)?))
}

impl Fleet {
    fn is_cut_short(&self) -> bool {
        IS_INTERRUPTED.load(Relaxed) || self.deadline.is_some_and(|it| it <= Instant::now())
    }

    fn run_node(&self, seed: u64, kills: u32) -> Report {
        let folder = self.folder.join(format!("seed-{seed}"));
        self.gather(seed, kills, &folder).and_then(|()| judge(&folder)).unwrap_or_else(|error| {
            let mut report = Report::default();
            report.breakdowns.push(format!("seed-{seed}: {error:#}"));
            report
        })
    }

    fn gather(&self, seed: u64, kills: u32, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        KEPT.iter().for_each(|(_, name)| drop(fs::remove_file(folder.join(name))));
        let guest = Guest::new(&self.hostler)?;
        guest.boot_idle()?;
        guest.copy_folder(self.files.path(), HOME)?;
        let campaign = format!("harness crash --kills {kills} --seed {seed} campaign");
        let has_ended = guest.follow(HOME, &campaign, |output| {
            output.lines().for_each(|line| println!("# seed-{seed}: {line}"));
            if self.is_cut_short() {
                drop(fs::write(guest.path(STOP), ""));
            }
        });
        for (from, name) in KEPT {
            // A node that has broken down may lack some of them.
            drop(fs::copy(guest.path(&format!("{from}/{name}")), folder.join(name)));
        }
        ensure!(has_ended?, "the campaign did not get to its end");
        Ok(())
    }
}

/// The first SIGINT or SIGTERM ends the kills, and a second one ends the program.
fn catch_signals() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _context = runtime.enter();
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        let mut signals = signal(kind)?;
        runtime.spawn(async move {
            while signals.recv().await.is_some() && !IS_INTERRUPTED.swap(true, Relaxed) {
                println!("# letting the jobs end, to judge the kills so far");
            }
            std::process::exit(1);
        });
    }
    thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    Ok(())
}
