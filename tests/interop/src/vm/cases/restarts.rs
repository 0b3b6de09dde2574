//! What outlasts the daemon, a login session, and the boot.

use anyhow::{Context, Result, ensure};
use hostler_api::{Health, Lease};
use hostler_core::{Isolation, LeaseState};

use super::{Case, FENCE, submitted};
use crate::checks::{Checks, same};
use crate::vm::cards::{End, GPUS, Severity};
use crate::vm::machine::Vm;
use crate::vm::shell::Process;
use crate::vm::wait::eventually;

/// Holds a transaction open, as a long report does.
const READER: &str = "setsid -f sh -c \"{ echo 'BEGIN; SELECT count(*) FROM facts;'; sleep 600; } | \
                      sqlite3 /var/lib/hostler/hostler.db >/run/reading\" </dev/null >/dev/null 2>&1";

pub fn kill(vm: &mut Vm, checks: &mut Checks) -> Result<()> {
    vm.configure(FENCE)?;
    let alice = vm.log_in("alice")?;
    let (job, short) = (alice.job_on(GPUS[0])?, alice.job_on(GPUS[1])?);
    let lease = vm.lease_of(&job)?.id;
    let kill = "kill -KILL $(systemctl show --value --property=MainPID hostler)";

    checks.check("systemd starts a killed daemon again, which finds the job", || {
        vm.sh(kill)?;
        eventually(|| {
            vm.sh("systemctl show -p NRestarts hostler | grep =1; systemctl is-active hostler")
        })?;
        let found = vm.lease_of(&job)?;
        same("lease", (found.id, found.isolation), (lease, Isolation::Fenced))
    });
    checks.check(
        "while a killed daemon stays down, the job is confined and the fence holds",
        || {
            vm.sh(&format!("{kill}; systemctl stop hostler"))?;
            same("the daemon answers", vm.status().is_ok(), false)?;
            vm.opens_only(&job, &[GPUS[0]])?;
            vm.opens_only(&alice, &[])
        },
    );
    checks.check("the card of a job that ended meanwhile goes to the next job", || {
        short.end()?;
        vm.sh("systemctl start hostler")?;
        vm.opens_only(&alice.job(&format!("--device {}", GPUS[1].address()))?, &[GPUS[1]])?;
        vm.opens_only(&job, &[GPUS[0]])
    });
    Ok(())
}

pub fn logout(vm: &mut Vm, checks: &mut Checks) -> Result<()> {
    vm.configure(FENCE)?;
    let alice = vm.log_in("alice")?;
    let job = alice.job_on(GPUS[0])?;
    alice.sh(&format!("hostler reserve {}", GPUS[1].request()))?;
    alice.log_out()?;

    checks.check("a job under nohup outlasts its user's logout, and stays confined", || {
        eventually(|| {
            same("alice", vm.sh("loginctl show-user --value -p State alice")?, "closing")
        })?;
        same("isolation", vm.lease_of(&job)?.isolation, Isolation::Fenced)?;
        vm.opens_only(&job, &[GPUS[0]])
    });
    checks.check("when logind ends the user's processes, the job's card is free", || {
        vm.sh("loginctl kill-user alice")?;
        eventually(|| vm.sh("test ! -e /sys/fs/cgroup/user.slice/user-1000.slice"))?;
        same("the job lives", job.is_alive()?, false)?;
        eventually(|| vm.is_leased(GPUS[0]))
    });
    checks.check("at her next login the reservation is open to her, and nothing else", || {
        vm.opens_only(&vm.log_in("alice")?, &[GPUS[1]])
    });
    submitted::logouts(vm, checks)
}

pub fn reboot(vm: &mut Vm, checks: &mut Checks) -> Result<()> {
    // A job without a time limit would not start before the scheduled maintenance.
    vm.configure("[queues.default]\ndefault-time = '4h'")?;
    submitted::before_reboot(vm, checks)?;
    outlasts(vm, checks, |vm, checks| {
        let card = GPUS[1].address();
        let booked = vm.sh(&format!("hostler reserve --device {card} --at 'in 24h' --json"))?;
        let booked: Lease = serde_json::from_str(&booked)?;
        vm.sh("hostler maintenance schedule --at 'in 48h' --for 2h --note firmware")?;
        let window = vm.status()?.scheduled_maintenance.context("nothing is scheduled")?;

        vm.reboot()?;
        submitted::after_reboot(vm, checks)?;
        checks.check("a booking and scheduled maintenance are kept, with their times", || {
            let status = vm.status()?;
            same("maintenance", status.scheduled_maintenance, Some(window))?;
            let found = status.leases.iter().find(|lease| lease.id == booked.id);
            let found = found.context("the booking is not listed")?;
            let plan = |it: &Lease| it.booking.clone().map(|it| (it.start, it.end, it.devices));
            same("booking", (found.state, plan(found)), (LeaseState::Booked, plan(&booked)))
        });
        // The checks that `reboot` shares with `power-cut` expect no other lease.
        vm.sh(&format!("hostler release {}", booked.id)).map(drop)
    })
}

pub fn power_cut(vm: &mut Vm, checks: &mut Checks) -> Result<()> {
    outlasts(vm, checks, |vm, _| vm.power_cut())
}

fn outlasts(vm: &mut Vm, checks: &mut Checks, restart: Case) -> Result<()> {
    let [drained, reserved, failed] = GPUS;
    vm.configure(FENCE)?;
    let alice = vm.log_in("alice")?;
    alice.job_on(failed)?;
    same("recovered", vm.inject(failed, End::Device, Severity::Fatal)?, false)?;
    vm.wait_for(&[failed], Health::Unhealthy)?;
    let boot = vm.sh("cat /proc/sys/kernel/random/boot_id")?;
    // A reader keeps SQLite's checkpoints from syncing anything.
    vm.sh(READER)?;
    eventually(|| vm.sh("test -s /run/reading"))?;
    // These come last, so that the kernel has no time to write what the daemon did not flush.
    let before = alice.sh(&format!("hostler reserve {} --json", reserved.request()))?;
    let before: Lease = serde_json::from_str(&before)?;
    vm.sh(&format!("hostler drain {} --note 'loud fan'", drained.address()))?;

    restart(vm, checks)?;
    ensure!(vm.sh("cat /proc/sys/kernel/random/boot_id")? != boot, "it is the same boot");
    checks.check("the drain is kept with its note, and the card is refused", || {
        let drain = vm.device(drained)?.drain.context("the card is not drained")?;
        same("note", drain.note.as_deref(), Some("loud fan"))?;
        vm.is_refused(drained).map(drop)
    });
    checks.check("the reservation is kept, and the job's lease is gone", || {
        let leases = vm.status()?.leases.into_iter().map(|lease| (lease.id, lease.devices));
        same("leases", Vec::from_iter(leases), [(before.id, before.devices)])
    });
    checks.check("the fence is up again, and open only for the reserved card", || {
        vm.opens_only(&vm.log_in("alice")?, &[reserved])
    });
    checks.check("the card whose recovery had failed is healthy and leased", || {
        vm.wait_for(&[failed], Health::Healthy)?;
        vm.is_leased(failed)
    });
    Ok(())
}
