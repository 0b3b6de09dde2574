//! `health.auto-reset`.

use hostler_core::Remedy;

use super::*;

const QUICKLY: &str = "health.auto-reset = true\nhealth.reset-backoff = '10ms'";

#[test]
fn failed_card_heals_once_its_job_has_ended_and_serves_the_next() {
    on(ANY, |rig| {
        let mut job = start_mender(rig.configure(QUICKLY), "").run("--device 0");
        let next = rig.submit("--device 0");
        hang(rig, 0);
        waits_for(rig, "lease 1");
        assert_eq!((job.ask("echo alive"), steps(rig)), ("alive".into(), 0));
        job.kill();
        next.started();
        assert_eq!((reaches(rig, ResetStage::Done).user, steps(rig)), (None, 1));
    });
}

#[test]
fn card_needs_repair_after_the_limit_whatever_restarts_come_between() {
    on(ANY, |rig| {
        rig.configure("health.auto-reset = true\nhealth.reset-backoff = '1h'");
        hang(start_mender(rig.configure("health.reset-limit = 2"), "reset = 'in-vain'"), 0);
        reaches(rig, ResetStage::Failed);
        rig.crash_and_restart();
        until("the next try is shown", || rig.status_text().contains("due to be reset in 5"));
        assert_eq!(steps(rig), 1);

        rig.reconfigure("'1h'", "'10ms'").save_config();
        let status = rig.until("it needs repair", |s| s.devices[0].remedy == Some(Remedy::Repair));
        let reason = "2 automatic resets have not cured it, so it needs repair: it hung";
        assert_eq!((status.devices[0].reason.as_deref(), steps(rig)), (Some(reason), 2));

        rig.hostler("clear 0").succeeded();
        hang(rig, 0);
        until("the daemon tries anew", || steps(rig) > 2);
    });
}

#[test]
fn daemon_leaves_alone_a_card_that_is_drained_or_whose_reset_was_cancelled() {
    on(ANY, |rig| {
        let mut job = start_mender(rig.configure(QUICKLY), "").run("--device 1");
        rig.hostler("drain 0").succeeded();
        [0, 1].into_iter().for_each(|card| hang(rig, card));
        waits_for(rig, "lease 1");
        rig.hostler("reset --cancel 1").succeeded();
        job.kill();
        rig.until_idle();
        // By the time that this card has healed, the others have had their chance.
        hang(rig, 2);
        assert_eq!(reaches(rig, ResetStage::Done).label, "card 2");
        assert_eq!(steps(rig), 1);
        rig.hostler("undrain 0").succeeded();
        becomes(rig, 0, Health::Healthy);
    });
}

#[test]
fn waiting_reset_is_withdrawn_when_its_fault_ends() {
    on(ANY, |rig| {
        let _job = start_mender(rig.configure(QUICKLY), "plan = 'pair'").run("--device 1");
        hang(rig, 0);
        waits_for(rig, "lease 1");
        rig.hostler("clear 0").succeeded();
        until_usable(rig);
        assert_eq!(steps(rig), 0);
    });
}

#[test]
fn faulty_companion_does_not_bring_a_cancelled_reset_back() {
    on(ANY, |rig| {
        let mut job = start_mender(rig.configure(QUICKLY), "plan = 'pair'").run("--device 1");
        [0, 1].into_iter().for_each(|card| hang(rig, card));
        waits_for(rig, "lease 1");
        rig.hostler("reset --cancel 0").succeeded();
        job.kill();
        rig.until_idle();
        // By the time that this card has healed, the others have had their chance.
        hang(rig, 2);
        reset_when(rig, |it| it.label == "card 2" && it.stage == Some(ResetStage::Done));
        assert_eq!(steps(rig), 1);
    });
}

#[test]
fn operators_order_stands_when_the_automatic_reset_that_it_joined_would_be_withdrawn() {
    on(ANY, |rig| {
        let mut job = start_mender(rig.configure(QUICKLY), "").run("--device 0");
        hang(rig, 0);
        waits_for(rig, "lease 1");
        rig.hostler("reset 0 --no-wait").succeeded();
        rig.hostler("drain 0").succeeded();
        job.kill();
        assert!(reaches(rig, ResetStage::Done).user.is_some());
    });
}

#[test]
fn drained_card_that_becomes_a_companion_during_the_wait_is_not_reset() {
    on(ANY, |rig| {
        let mut job = start_mender(rig.configure(QUICKLY), "plan = 'alone'").run("--device 0");
        rig.hostler("drain 1").succeeded();
        hang(rig, 0);
        waits_for(rig, "lease 1");
        rig.reconfigure("'alone'", "'pair'").crash_and_restart();
        job.kill();
        rig.logged("card 0 is no longer to be reset");
        assert_eq!(steps(rig), 0);
    });
}
