//! Runs the fuzz targets under libFuzzer. See `docs/contributors/fuzzing.md`.

mod build;

use std::fs::{self, File};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use build::Target;
pub use build::{ARCHIVES, wrap_rustc};
use clap::Args;
use hostler_test_support::FUZZ_ARGUMENTS;

const LIMITS: [&str; 3] = [
    "-max_len=16384",
    "-rss_limit_mb=1024",
    // The target limits an input's processor time itself.
    "-timeout=0",
];

#[derive(Args)]
pub struct Flags {
    /// Run the targets that have any of these in their name [default: all]
    filters: Vec<String>,
    /// How long to run each target
    #[arg(long, value_name = "SECONDS", default_value = "10")]
    time: NonZero<u32>,
    /// How many targets to run at once [default: one for each core]
    #[arg(long, short, value_name = "COUNT")]
    jobs: Option<NonZero<usize>>,
    /// Print the targets' names, and run none
    #[arg(long)]
    list: bool,
}

pub fn run(flags: Flags) -> Result<()> {
    let mut targets = build::targets()?;
    let is_chosen = |name: &str| flags.filters.iter().any(|filter| name.contains(filter));
    targets.retain(|target| flags.filters.is_empty() || is_chosen(&target.name));
    ensure!(!targets.is_empty(), "no target has such a name\n  help: `--list` prints them all");
    if flags.list {
        targets.iter().for_each(|target| println!("{}", target.name));
        return Ok(());
    }

    let jobs = flags.jobs.map_or_else(thread::available_parallelism, Ok)?;
    let (waiting, failures) = (Mutex::new(targets.iter()), Mutex::new(Vec::new()));
    let next = || waiting.lock().ok()?.next();
    println!(
        "{:>10} {:>14} {:>11} {:>7}  target",
        "executions", "edges at start", "at the end", "MiB"
    );
    thread::scope(|scope| {
        for _ in 0..jobs.get() {
            scope.spawn(|| {
                while let Some(target) = next() {
                    if let Err(error) = fuzz(target, flags.time) {
                        println!("FAILED {}\n{error:#}\n", target.name);
                        failures.lock().into_iter().for_each(|mut it| it.push(&*target.name));
                    }
                }
            });
        }
    });
    let failures = failures.lock().map(|names| names.clone()).unwrap_or_default();
    ensure!(failures.is_empty(), "these targets failed:\n  {}", failures.join("\n  "));
    Ok(())
}

/// Where a target's corpus and log are kept.
fn folder_of(target: &Target) -> Result<PathBuf> {
    let target_folder = env::current_exe()?.ancestors().nth(2).map(Path::to_owned);
    Ok(target_folder.context("no target folder")?.join("fuzz").join(target.name.replace("::", "/")))
}

fn fuzz(target: &Target, seconds: NonZero<u32>) -> Result<()> {
    let folder = folder_of(target)?;
    let (corpus, log_file) = (folder.join("corpus"), folder.join("log"));
    fs::create_dir_all(&corpus)?;
    // libFuzzer ends the process, so the test cannot remove its own temporary files.
    let scratch = tempfile::tempdir()?;
    let arguments = [
        LIMITS.join("\n"),
        format!("-max_total_time={seconds}"),
        "-print_final_stats=1".into(),
        // A failing input joins the corpus, so every later run begins by trying it again.
        format!("-artifact_prefix={}/", corpus.display()),
        corpus.display().to_string(),
    ];
    let log = File::create(&log_file)?;
    let mut test = Command::new(&target.program);
    test.args(["--exact", &target.test, "--nocapture"]).current_dir(&target.package_folder);
    test.env(FUZZ_ARGUMENTS, arguments.join("\n")).env("TMPDIR", scratch.path());
    let status = test.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).status()?;

    let log = String::from_utf8_lossy(&fs::read(&log_file)?).into_owned();
    let figures = if status.success() { figures(&log) } else { None };
    let [executions, first, last, memory] =
        figures.with_context(|| format!("{}\n  log: {}", failure(&log), log_file.display()))?;
    println!("{executions:>10} {first:>14} {last:>11} {memory:>7}  {}", target.name);
    Ok(())
}

/// The executions, the edges that were covered at the start and at the end, and the peak memory.
fn figures(log: &str) -> Option<[u64; 4]> {
    let after = |label| log.rsplit_once(label)?.1.split_whitespace().next()?.parse().ok();
    let labels = ["number_of_executed_units:", "INITED cov:", "DONE   cov:", "peak_rss_mb:"];
    Vec::from_iter(labels.into_iter().flat_map(after)).try_into().ok()
}

/// What the log says went wrong, and the input that caused it.
fn failure(log: &str) -> String {
    const MOST_SHOWN: usize = 2000;
    let lines = log.lines().skip_while(|it| !it.contains("panicked") && !it.contains("ERROR"));
    let is_message = |it: &&str| !it.starts_with("note: ") && *it != "stack backtrace:";
    let mut lines = Vec::from_iter(lines.take_while(is_message).take(6));
    let saved = log.rsplit_once("Test unit written to ").and_then(|(_, rest)| rest.lines().next());
    let input = saved.and_then(|file| fs::read(file).ok()).unwrap_or_default();
    let input = input.split_first_chunk().map(|(example, bytes)| {
        format!("input: b\"{}\", header {}", bytes.escape_ascii(), u16::from_le_bytes(*example))
    });
    lines.extend(input.as_deref().into_iter().chain(saved));
    if lines.is_empty() {
        return "  the test did not start libFuzzer, or was killed".into();
    }
    let cut = |line: &&str| format!("  {}", &line[..line.floor_char_boundary(MOST_SHOWN)]);
    Vec::from_iter(lines.iter().map(cut)).join("\n")
}
