//! Reservations: devices for all of a user's processes.

mod booking;
mod ending;
mod extend;
mod maintenance;
mod restarts;

use hostler_api::Lease;
use hostler_core::{Isolation, LeaseId, LeaseState};
use rustix::process::Signal;

use crate::rig::*;

/// Gives what the user is told.
fn eval(shell: &Job, flags: &str) -> String {
    shell.ask(&format!("eval \"$(hostler reserve {flags})\""))
}

fn visible(shell: &Job) -> String {
    shell.ask("echo $CUDA_VISIBLE_DEVICES")
}

fn lease(rig: &Rig, id: u64) -> Lease {
    serde_json::from_value(rig.http("GET", &format!("/v1/leases/{id}"), "").1).unwrap()
}

#[test]
fn fence_opens_to_every_process_of_the_user_and_closes_at_release() {
    on(V2, |rig| {
        let nodes = rig.fence_clients().start().nodes();
        let [shell, earlier, other] = [ALICE, ALICE, BOB].map(|uid| rig.login(Some(uid)));
        let job = rig.run_as(ALICE, "--device 0");
        assert!(eval(&shell, "--device 3,5").contains("for another 4h"));
        assert_eq!([shell.opens(&nodes), earlier.opens(&nodes)], [[3, 5]; 2]);
        assert_eq!((other.opens(&nodes), job.opens(&nodes)), (vec![], vec![0]));
        assert_eq!(lease(rig, 2).isolation, Isolation::Confined);
        rig.hostler("status").printed(&[&format!("lease 2 ({ALICE}) is reserved for another")]);
        rig.hostler("leases").printed(&["reserved confined"]);
        rig.hostler_as(BOB, "reserve --show 2").failed(1, "belongs to");

        assert!(shell.ask("hostler release $HOSTLER_LEASE").contains("lease 2 is released"));
        assert_eq!((earlier.opens(&nodes), job.opens(&nodes)), (vec![], vec![0]));
    });
}

#[test]
fn variables_count_from_zero_only_while_the_fence_shows_these_devices_alone() {
    on(NEW_V2, |rig| {
        let devices =
            rig.fence_clients().configure(&format!("fence.exempt-users = ['{BOB}']")).start();
        let ids = devices.device_ids();
        let [first, second, exempt] = [ALICE, ALICE, BOB].map(|uid| rig.login(Some(uid)));
        eval(&first, "--device 4,6");
        eval(&second, "--show");
        assert!(eval(&exempt, "--device 7").contains("this reservation is advisory"));
        assert_eq!([&first, &second, &exempt].map(visible), ["0,1", "0,1", &ids[7]]);

        assert!(eval(&second, "--device 2").contains("because lease 3 adds to them"));
        assert!(eval(&first, "--show").contains("you have the reservations 1 and 3"));
        eval(&first, "--show 1");
        assert_eq!([&first, &second].map(visible), [&format!("{},{}", ids[4], ids[6]), &*ids[2]]);
        // Another shell may still have the numbers.
        assert!(lease(rig, 1).warnings[0].contains("once gave numbers"));

        rig.hostler("release 3").succeeded();
        eval(&first, "--show");
        assert_eq!(visible(&first), "0,1");
        rig.reconfigure("'enforce'", "'audit'");
        rig.save_config().logged("because the fence no longer hides the others");
        assert_eq!(lease(rig, 1).isolation, Isolation::Advisory);
        eval(&first, "--show");
        assert!(visible(&first).starts_with(&ids[4]));
    });
}

#[test]
fn user_is_told_when_the_fence_moves_off_the_shell_that_was_given_numbers() {
    on(NEW_V2, |rig| {
        let shell = rig.fence_clients().start().login(Some(ALICE));
        eval(&shell, "--device 5");
        let (client_cgroup, other) =
            (rig.client_cgroup().name.clone(), rig.client_cgroup().child("other").name);
        rig.reconfigure(&format!("'{client_cgroup}'"), &format!("'{other}'"));
        rig.save_config().logged("because the fence no longer hides the others");

        rig.hostler("maintenance begin").succeeded();
        rig.hostler_as(ALICE, "extend --by 1h").failed(1, "the node is in maintenance");
    });
}

#[test]
fn shell_outside_the_fenced_cgroups_gets_ids_and_is_told_why() {
    on(NEW_V2, |rig| {
        let name = rig.client_cgroup().child("elsewhere").name;
        rig.fence(&name).start();
        let shown = rig.hostler_as(ALICE, "reserve --device 1 --json").succeeded();
        assert!(shown.stderr.contains("the fence does not hold this process"));
        let lease = shown.json();
        assert_eq!(lease["isolation"], "advisory");
        assert_eq!(lease["environment"]["CUDA_VISIBLE_DEVICES"], lease["devices"][0]);
    });
}

#[test]
fn any_number_of_jobs_run_on_a_reservation_and_end_with_it() {
    on(EVERY, |rig| {
        let nodes = rig.start().nodes();
        let told = rig.hostler("reserve --device 2,3").succeeded().stderr;
        assert!(told.contains("this reservation is advisory"), "{told}");
        rig.hostler("run --lease 1 -- true").succeeded();
        let (mut first, mut second) = (rig.run("--lease 1"), rig.run("--lease 1"));
        if rig.kernel != Kernel::Advisory {
            assert_eq!((second.opens(&nodes), visible(&second)), (vec![2, 3], "0,1".into()));
            assert_eq!(second.opens_under("hostler run --device 3 --", &nodes), [3]);
        }
        assert!(
            eval(&first, "--gpus 1").contains("a job can use only the devices of its own lease")
        );
        let own = visible(&first);
        first.ask("unset CUDA_VISIBLE_DEVICES");
        eval(&first, "--show");
        assert_eq!(visible(&first), own);
        assert!(!rig.hostler("run --gpus 7 --no-wait -- true").stderr.contains("--lease"));
        rig.hostler("run --device 2 --no-wait -- true").failed(75, "`hostler run --lease 1`");
        rig.crash_and_restart();
        rig.hostler("release 1").succeeded();
        assert!(!first.ended().success() && !second.ended().success());
        rig.until_idle();
    });
}

#[test]
fn stdout_is_only_what_a_shell_can_evaluate() {
    on(ANY, |rig| {
        let odd = "it's $(a) `socket`;";
        rig.start().put_link(odd, "socket");
        let mut reserve = rig.shell(None, "hostler reserve --gpus 1");
        let printed = Ran::of(reserve.env("HOSTLER_SOCKET", odd)).succeeded().stdout;
        assert!(printed.lines().all(|it| it.starts_with("export ") || it.starts_with("unset ")));
        let mut shell = rig.shell(None, r#"sh -c 'eval "$V"; printf %s "$HOSTLER_SOCKET"'"#);
        assert!(Ran::of(shell.env("V", printed)).stdout.ends_with(&format!("/{odd}")));
        rig.hostler("reserve --show --shell fish").printed(&["set -gx HOSTLER_LEASE 1\n"]);
    });
}

#[test]
fn it_waits_its_turn_and_a_waiter_that_is_killed_leaves_nothing() {
    on(ANY, |rig| {
        let holder = rig.start().run("--device 0");
        rig.hostler("reserve --device 0 --no-wait").failed(75, "held by lease 1");
        rig.hostler("reserve --device 0 --wait 50ms").failed(75, "its time ran out");
        let [mut killed, mut orphan, mut patient] = [(); 3].map(|()| {
            let waiter = Job::spawn(rig.shell(None, "hostler reserve --device 0"));
            waiter.await_stderr("waits for");
            waiter
        });
        killed.kill();
        rig.outcome(LeaseId(3));
        rig.stop(Signal::KILL);
        orphan.kill();
        drop(holder);
        orphan.ended();
        rig.start();
        assert!(patient.ended().success());
        let left = Vec::from_iter(rig.status().leases.iter().map(|it| (it.id.0, it.state)));
        assert_eq!(left, [(5, LeaseState::Active)]);
    });
}

#[test]
fn it_keeps_to_its_queues_limits_and_needs_no_process() {
    on(ANY, |rig| {
        rig.configure("queues.default = { max-time = '2h', per-user = { gpu = 1 } }");
        rig.configure("leases.enter-within = '1s'").start();
        rig.hostler("reserve --gpus 1 --for 3h").failed(1, "allows a lease 2h at most");
        let (code, made) =
            rig.http("POST", "/v1/leases", r#"{"resources": {"gpu": 1}, "reserve": true}"#);
        assert_eq!((code, &made["time_ms"]), (201, &7_200_000.into()));
        rig.hostler("reserve --gpus 1 --no-wait").failed(75, "allows each user 1 GPU");
        rig.http("POST", "/v1/leases", r#"{"resources": {"gpu": 0}}"#);
        assert!(rig.outcome(LeaseId(2)).contains("expired"));
        assert_eq!(lease(rig, 1).state, LeaseState::Active);
    });
}
