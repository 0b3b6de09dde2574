//! `hostler selftest` on real drivers.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::checks::{Checks, same};
use crate::vm::cards::GPUS;
use crate::vm::machine::Vm;
use crate::vm::wait::PATIENCE;

pub fn passes(vm: &mut Vm, checks: &mut Checks) -> Result<()> {
    let job = vm.root().job_on(GPUS[0])?;
    checks.check("it passes through the installed daemon, and leaves a running job alone", || {
        passes_through(vm, "installed")?;
        same("leases", vm.status()?.leases.len(), 1)?;
        vm.opens_only(&job, &[GPUS[0]])
    });
    job.end()?;
    checks.check("it passes with a daemon of its own, where none has a store", || {
        vm.sh("systemctl stop hostler; rm /var/lib/hostler/hostler.db*")?;
        passes_through(vm, "private")
    });
    Ok(())
}

fn passes_through(vm: &Vm, daemon: &str) -> Result<()> {
    let report =
        has_passed(vm, "generic", &["lease", "others-denied", "denied-to-others", "return"])?;
    same("daemon", &report["daemon"], daemon)?;
    same("simulation", &report["simulation"], &Value::Null)
}

/// Runs the self-test, requires that these checks of a plugin passed, and returns the report.
pub fn has_passed(vm: &Vm, plugin: &str, names: &[&str]) -> Result<Value> {
    let selftest = "hostler selftest --json --output $(mktemp --directory)/report";
    let report: Value = serde_json::from_str(&vm.root().sh_within(selftest, 3 * PATIENCE)?)?;
    for name in names {
        let all = report["checks"].as_array().into_iter().flatten();
        let mut named = all.filter(|check| check["plugin"] == plugin && check["name"] == *name);
        let passed = named.any(|check| check["outcome"] == "passed");
        ensure!(passed, "the check {name} did not pass: {}", report["checks"]);
    }
    Ok(report)
}
