//! Submitted jobs under logind, through logouts and a reboot. These checks share the guests of the
//! cases `logout` and `reboot`. polkit lets alice turn on lingering, and does not let bob.

use anyhow::{Context, Result, ensure};
use hostler_api::Job;
use hostler_core::JobState::{self, Failed, Succeeded, Waiting};

use crate::checks::{Checks, same};
use crate::vm::cards::{Card, VFIO};
use crate::vm::machine::Vm;
use crate::vm::shell::{Process, Shell};
use crate::vm::wait::eventually;

/// Without the delay, a user's manager outlives their last login only if they linger.
const KILL_AT_LOGOUT: &str = "printf '%s\\n' KillUserProcesses=yes UserStopDelaySec=0 \
                              >>/etc/systemd/logind.conf; systemctl restart systemd-logind";

/// The command that submits a `task`, and prints only what `submit` has to tell its user.
fn submit(name: &str, card: Card, flags: &str) -> String {
    let device = card.address();
    format!("hostler submit --name {name} --device {device} {flags} -- task {name} 2>&1 >/dev/null")
}

fn says(message: &str, parts: &[&str]) -> Result<()> {
    ensure!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
    Ok(())
}

/// Waits until the user's tasks have noted these starts, in any order, and no others.
fn wait_for_starts(vm: &Vm, user: &str, starts: &[&str]) -> Result<()> {
    eventually(|| has_starts(vm, user, starts))
}

fn has_starts(vm: &Vm, user: &str, starts: &[&str]) -> Result<()> {
    let mut starts = starts.to_vec();
    starts.sort_unstable();
    same("starts", vm.sh(&format!("sort /home/{user}/started"))?, starts.join("\n"))
}

/// Waits for each named job's state and number of attempts. Root asks, so no runner is started.
fn wait_for_jobs(vm: &Vm, wanted: &[(&str, JobState, u32)]) -> Result<()> {
    eventually(|| {
        let jobs: Vec<Job> = serde_json::from_str(&vm.sh("hostler jobs --all --json")?)?;
        for &(name, state, attempts) in wanted {
            let job = jobs.iter().find(|job| job.name == name).context("a job is not listed")?;
            let what = format!("{name} ({})", job.reason);
            match same(&what, (job.state, job.attempts), (state, attempts)) {
                // A job that is over will not change.
                Err(error) if job.state.is_over() => return Ok(Err(error)),
                compared => compared?,
            }
        }
        Ok(Ok(()))
    })?
}

/// Logs out, and waits until logind has done all that it does about that.
fn log_out(vm: &Vm, shell: &Shell, state_of_user: &str) -> Result<()> {
    shell.log_out()?;
    let state = format!("loginctl show-user --value -p State {} || echo gone", shell.name());
    eventually(|| same("the user", vm.sh(&state)?, state_of_user))
}

pub fn logouts(vm: &Vm, checks: &mut Checks) -> Result<()> {
    let [one, other] = VFIO;
    let bob = vm.log_in("bob")?;
    checks.check("without lingering, submitted jobs outlive a logout that kills nothing", || {
        same("message", bob.sh(&submit("running", one, ""))?, "")?;
        same("message", bob.sh(&submit("waiting", one, ""))?, "")?;
        wait_for_starts(vm, "bob", &["running 1 bob"])?;
        log_out(vm, &bob, "closing")?;
        vm.sh("test ! -e /var/lib/systemd/linger/bob; touch /home/bob/go")?;
        wait_for_jobs(vm, &[("running", Succeeded, 1), ("waiting", Succeeded, 1)])
    });

    eventually(|| vm.sh("! loginctl show-user bob"))?;
    vm.sh(&format!("rm /home/bob/go /home/bob/started; {KILL_AT_LOGOUT}"))?;
    bob.log_in_again()?;
    let warning = ["will be ended when bob logs out", "KillUserProcesses=yes", "enable-linger bob"];
    checks.check("with KillUserProcesses, `submit` warns a user who may not linger", || {
        says(&bob.sh(&submit("killed", one, ""))?, &warning)?;
        says(&bob.sh(&submit("left", one, ""))?, &warning)
    });
    checks.check(
        "the logout fails his running job even with code 0, and the other still waits",
        || {
            wait_for_starts(vm, "bob", &["killed 1 bob"])?;
            log_out(vm, &bob, "gone")?;
            wait_for_jobs(vm, &[("killed", Failed, 1), ("left", Waiting, 0)])
        },
    );

    bob.log_in_again()?;
    checks.check(
        "the warning's advice replaces his runner, and says what that does not save",
        || {
            says(&bob.sh("hostler runner 2>&1")?, &warning)?;
            wait_for_starts(vm, "bob", &["killed 1 bob", "left 1 bob"])?;
            vm.sh("loginctl enable-linger bob")?;
            says(&bob.sh("hostler runner 2>&1")?, &["will outlive a logout", "running already"])
        },
    );
    checks.check("the warning is back while lingering is turned off again", || {
        vm.sh("loginctl disable-linger bob")?;
        let message = bob.sh("hostler runner 2>&1");
        vm.sh("loginctl enable-linger bob")?;
        says(&message?, &["will be ended when bob logs out", "lingering is off"])
    });
    checks.check("with lingering, a running and a waiting job outlive a logout that kills", || {
        same("message", bob.sh(&submit("kept", other, ""))?, "")?;
        same("message", bob.sh(&submit("next", other, ""))?, "")?;
        wait_for_starts(vm, "bob", &["killed 1 bob", "left 1 bob", "kept 1 bob"])?;
        log_out(vm, &bob, "lingering")?;
        vm.sh("touch /home/bob/go")?;
        wait_for_jobs(vm, &[("left", Failed, 1), ("kept", Succeeded, 1), ("next", Succeeded, 1)])
    });
    checks.check("`submit` warns in a service that would take the runner along", || {
        says(&vm.sh(&submit("held", one, "--hold"))?, &["if root-shell.service stops"])
    });
    Ok(())
}

/// Leaves two submitted jobs running. Another waits for one of them, and another for a `hostler run`
/// in a login, which a shutdown ends sooner than it ends the runners.
pub fn before_reboot(vm: &Vm, checks: &mut Checks) -> Result<()> {
    let [one, other] = VFIO;
    let alice = vm.log_in("alice")?;
    checks.check("`submit` turns on lingering where polkit allows it, and says so", || {
        says(&alice.sh(&submit("graceful", one, ""))?, &["turned on lingering for alice"])?;
        same("lingers", vm.sh("loginctl show-user --value -p Linger alice")?, "yes")
    });
    alice.job_on(other)?;
    alice.sh("hostler submit --name retried --gpus 0 --retries 1 -- task retried")?;
    alice.sh(&submit("behind-job", one, ""))?;
    let request = format!("--name behind-login --device {}", other.address());
    let id = alice.sh(&format!("sg video -c 'hostler submit {request} -- task behind-login'"))?;
    // A user's manager, and so their runners, are stopped only after their logins.
    alice.sh(&format!("nohup slow-to-end {id} >/dev/null 2>&1 &"))?;
    wait_for_starts(vm, "alice", &["graceful 1 alice", "retried 1 alice"])
}

pub fn after_reboot(vm: &Vm, checks: &mut Checks) -> Result<()> {
    vm.sh("touch /home/alice/go")?;
    checks.check("the jobs that waited run with nobody logged in, and not in the shutdown", || {
        wait_for_jobs(vm, &[("behind-job", Succeeded, 1), ("behind-login", Succeeded, 1)])?;
        vm.sh("test -e /home/alice/granted").context("the shutdown freed no card for a job")?;
        same("logins", vm.sh("loginctl list-sessions --no-legend")?, "")
    });
    checks.check("a job that the shutdown ended fails even with code 0, or is retried", || {
        wait_for_jobs(vm, &[("graceful", Failed, 1), ("retried", Succeeded, 2)])
    });
    checks.check("each attempt started once, with the group that it was submitted with", || {
        let before = ["graceful 1 alice", "retried 1 alice"];
        let after = ["retried 2 alice", "behind-job 1 alice", "behind-login 1 video"];
        has_starts(vm, "alice", &[&before[..], &after].concat())
    });
    Ok(())
}
