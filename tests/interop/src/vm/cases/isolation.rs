//! Who can open which node of a real driver.

use anyhow::{Result, ensure};
use hostler_core::Isolation;

use super::FENCE;
use crate::checks::{Checks, same};
use crate::probe::Access::{Allowed, Denied};
use crate::vm::cards::{self, GPUS, VFIO};
use crate::vm::machine::Vm;
use crate::vm::shell::{Process, Shell, quoted};
use crate::vm::wait::eventually;

pub fn two_users(vm: &mut Vm, checks: &mut Checks) -> Result<()> {
    let (alice, bob) = (vm.log_in("alice")?, vm.log_in("bob")?);
    checks.check("a GPU has a render node, a card node and a frame buffer", || {
        let nodes = vm.nodes(GPUS[0])?;
        let has = |kind: &&str| nodes.iter().any(|node| node.starts_with(kind));
        ensure!(["/dev/dri/renderD", "/dev/dri/card", "/dev/fb"].iter().all(has), "{nodes:?}");
        Ok(())
    });
    checks.check("while nothing is leased, a user opens every node", || {
        vm.opens_only(&alice, &Vec::from_iter(cards::all()))
    });
    let first = alice.job_on(GPUS[0])?;
    let second = bob.job(&format!("{} --device {}", GPUS[1].request(), VFIO[0].address()))?;
    checks.check("each job opens every node of its own cards, and none of another's", || {
        vm.opens_only(&first, &[GPUS[0]])?;
        vm.opens_only(&second, &[GPUS[1], VFIO[0]])
    });
    checks.check("the lease is its user's, and lies in the session that logind made", || {
        let lease = vm.lease_of(&first)?;
        same("lease", (lease.user.as_str(), lease.isolation), ("alice", Isolation::Confined))?;
        first.sh("grep '/user-1000.slice/session-.*.scope/hostler-' /proc/self/cgroup").map(drop)
    });
    checks.check("a job that asks for no device opens none", || {
        vm.opens_only(&bob.job("--gpus 0")?, &[])
    });
    checks.check("a leased card is busy for another user, who gets it when its job ends", || {
        let run = format!("hostler run {} -- true || echo $?", GPUS[0].request());
        same("exit code", bob.sh(&run)?, "75")?;
        first.end()?;
        vm.opens_only(&bob.job(&format!("--device {}", GPUS[0].address()))?, &[GPUS[0]])
    });
    checks.check("the events give the exit code of a job that failed", || {
        same("exit code", alice.sh("hostler run --gpus 0 -- sh -c 'exit 3' || echo $?")?, "3")?;
        let find = "hostler events | grep '(alice) has ended: it exited with code 3'";
        eventually(|| alice.sh(find).map(drop))
    });
    Ok(())
}

/// Has systemd run each script as a system service of bob's, which is where cron's jobs run too.
struct Service(Shell);

impl Process for Service {
    fn name(&self) -> &str {
        "bob's service"
    }

    fn sh(&self, script: &str) -> Result<String> {
        // In a file, since systemd would expand the variables of a command line.
        self.0.sh(&format!(
            "echo {} >/run/script; systemd-run --quiet --pipe --uid=bob sh -e /run/script | cat",
            quoted(script)
        ))
    }
}

/// With the package's own configuration.
pub fn private(vm: &mut Vm, checks: &mut Checks) -> Result<()> {
    let (alice, bob) = (vm.log_in("alice")?, vm.log_in("bob")?);
    let (leased, free) = (vm.nodes(GPUS[0])?, vm.nodes(GPUS[1])?);
    let job = alice.job_on(GPUS[0])?;
    let opens_only_free =
        |process: &dyn Process| process.expect(&leased, Denied).and(process.expect(&free, Allowed));
    checks.check("another user's login is denied a leased card, and opens a free one", || {
        opens_only_free(&bob)
    });
    checks
        .check("so is that user's system service", || opens_only_free(&Service(vm.root().clone())));
    checks.check("the job, its user's shell and root open the leased card", || {
        job.expect(&leased, Allowed)?;
        alice.expect(&leased, Allowed)?;
        vm.root().expect(&leased, Allowed)
    });
    checks.check("status tells the other user who has the card", || {
        eventually(|| bob.sh("hostler status | grep 'because lease 1 (alice) has gpu'").map(drop))
    });
    checks.check(
        "while the daemon is down, a reservation ends on time and a job stays private",
        || {
            alice.sh(&format!("hostler reserve {} --for 8s", GPUS[1].request()))?;
            vm.sh("systemctl kill --signal=STOP hostler")?;
            bob.expect(&free, Denied)?;
            vm.sh("systemctl kill --signal=KILL hostler; systemctl stop hostler")?;
            eventually(|| opens_only_free(&bob))
        },
    );
    checks.check("`hostler unfence` opens the card", || {
        vm.sh("hostler unfence")?;
        eventually(|| bob.expect(&leased, Allowed))
    });
    checks.check("a simulation leaves no fence on the machine when its daemon is killed", || {
        vm.sh(SIMULATE)?;
        same("fences", vm.sh("hostler unfence 2>&1")?, "hostler: no cgroup has a fence")
    });
    Ok(())
}

const SIMULATE: &str = "cd $(mktemp -d -p /var/tmp); \
    hostler daemon --simulate dgx1-v100 --state-dir state --socket socket 2>log & \
    until grep -q 'INFO fenced' log; do kill -0 $!; sleep 0.1; done; kill -KILL $!; wait $! || true";

pub fn fence(vm: &mut Vm, checks: &mut Checks) -> Result<()> {
    vm.configure(FENCE)?;
    let (alice, bob) = (vm.log_in("alice")?, vm.log_in("bob")?);
    checks.check("a user without a lease opens no node", || vm.opens_only(&bob, &[]));
    checks.check("status names that user", || {
        eventually(|| {
            let denials = vm.status()?.fence.denials;
            same("denied", Vec::from_iter(denials.into_iter().map(|it| it.user)), ["bob"])
        })
    });
    checks.check("a job is `fenced` and opens its own card, which its user's shell cannot", || {
        let job = alice.job_on(GPUS[0])?;
        same("isolation", vm.lease_of(&job)?.isolation, Isolation::Fenced)?;
        vm.opens_only(&job, &[GPUS[0]])?;
        vm.opens_only(&alice, &[])
    });
    checks.check("a reservation opens its card to its user's shell until it is released", || {
        let reserve = format!("variables=$(hostler reserve {})", GPUS[1].request());
        let lease = bob.sh(&format!("{reserve}; eval \"$variables\"; echo $HOSTLER_LEASE"))?;
        vm.opens_only(&bob, &[GPUS[1]])?;
        bob.sh(&format!("hostler release {lease}"))?;
        vm.opens_only(&bob, &[])
    });
    Ok(())
}
