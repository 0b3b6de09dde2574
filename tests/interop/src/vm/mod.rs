//! The Debian package in a qemu guest: a real kernel, real PCIe, real drivers and real logins.

mod cards;
mod cases;
mod daemon;
mod disk;
mod kernel;
mod machine;
mod qemu;
mod released;
mod shell;
mod terminal;
mod wait;

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;

use super::checks::Checks;
use super::debian;
use cases::{CASES, Case, UPGRADE};
use kernel::Version;
use machine::{Snapshot, Vm};

/// One guest runs on each core, up to this many, since each takes more than 1 GiB of memory.
const MAX_GUESTS: usize = 4;

const NEEDS: &[(&str, &str)] = &[
    ("/usr/bin/qemu-system-x86_64", "qemu-system-x86"),
    ("/usr/bin/qemu-img", "qemu-utils"),
    ("/usr/bin/mmdebstrap", "mmdebstrap"),
    ("/sbin/depmod", "kmod"),
    ("/sbin/mke2fs", "e2fsprogs"),
    ("/usr/bin/xz", "xz-utils"),
    ("/usr/bin/dpkg-shlibdeps", "dpkg-dev"),
];

#[derive(clap::Args)]
pub struct Flags {
    /// The kernels to boot, one after another
    #[arg(long = "kernel", value_name = "VERSION", value_delimiter = ',', default_value = "6.1")]
    kernels: Vec<Version>,
    /// The cases to run [default: all]
    #[arg(long = "case", value_name = "NAME", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(CASES.iter().map(|(name, _)| *name)))]
    cases: Vec<String>,
    /// The `hostler` to pack and install [default: a debug build of this checkout]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
}

pub fn run(flags: &Flags) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the guest is an x86-64 machine, so this must be one");
    super::require(&[debian::NEEDS, NEEDS].concat())?;
    let hostler = match &flags.binary {
        Some(binary) => std::path::absolute(binary)?,
        None => crate::hostler()?,
    };
    let is_chosen = |name: &str| flags.cases.is_empty() || flags.cases.iter().any(|it| it == name);
    let cases = Vec::from_iter(CASES.iter().copied().filter(|(name, _)| is_chosen(name)));

    let released = is_chosen(UPGRADE).then(released::package).transpose()?;

    let began = Instant::now();
    let scratch = tempfile::tempdir()?;
    let disk = disk::build(&hostler, released.as_deref(), scratch.path())?;
    let mut checks = Checks::default();
    for &version in &flags.kernels {
        checks.group(&format!("Linux {version}: boot, {}", after(began)), |checks| {
            run_on(version, &disk, &cases, began, checks)
        });
    }
    println!("# done, {}", after(began));
    drop(scratch);
    checks.finish()
}

fn run_on(
    version: Version,
    disk: &Path,
    cases: &[(&str, Case)],
    began: Instant,
    checks: &mut Checks,
) -> Result<()> {
    let snapshot = Snapshot::take(version, disk)?;
    let (remaining, checks) = (Mutex::new(cases.iter()), Mutex::new(checks));
    let next_case = || remaining.lock().expect("no thread panics with this lock").next();
    let run_cases = || {
        while let Some(&(name, case)) = next_case() {
            let mut results = Checks::buffered();
            results.group(&format!("Linux {version}: {name}, {}", after(began)), |results| {
                run_case(snapshot.resume(name)?, case, results)
            });
            checks.lock().expect("no thread panics with this lock").append(results);
        }
    };
    let guests = thread::available_parallelism()?.get().min(MAX_GUESTS);
    thread::scope(|scope| {
        for _ in 0..guests {
            scope.spawn(run_cases);
        }
    });
    Ok(())
}

fn run_case(mut vm: Vm, case: Case, results: &mut Checks) -> Result<()> {
    let outcome = case(&mut vm, results);
    if outcome.is_err() || results.failed() > 0 {
        results.print(&vm.logs());
    }
    outcome
}

fn after(began: Instant) -> String {
    format!("after {} s", began.elapsed().as_secs())
}
