//! Several leases on one card.

use hostler_core::LeaseState;

use super::occupants;
use crate::rig::*;

const QUARTER: &str = "--gpus 0.25 --device 0";

fn two_shares(rig: &mut Rig) -> [Job; 2] {
    rig.configure("sharing.allow = true").start();
    [rig.run(QUARTER), rig.run(QUARTER)]
}

#[test]
fn each_share_shows_its_own_use_or_none_and_the_card_their_sum() {
    on(ANY, |rig| {
        let jobs = two_shares(rig);
        let figures = |flags: &str| {
            rig.compute(0, jobs[0].pid(), &format!("--utilisation 10% {flags}"));
            rig.compute(0, jobs[1].pid(), &format!("--utilisation 60% {flags}"));
            let card = rig.status().devices[0].readings["utilisation"];
            (card, jobs.each_ref().map(|job| rig.lease_of(job).usage[0].utilisation))
        };
        assert_eq!(figures(""), (0.7, [Some(0.1), Some(0.6)]));
        assert_eq!(figures("--no-figures"), (0.7, [None, None]));
    });
}

#[test]
fn idle_share_is_found_beside_a_busy_one() {
    on(ANY, |rig| {
        let [busy, idle] = two_shares(rig.configure(QUICK_IDLE));
        rig.compute(0, busy.pid(), "");
        let since = rig.lease_of(&idle).usage[0].measured_seconds;
        rig.lease_when(&idle, |it| it.usage[0].measured_seconds > since + 1.0 && it.idle.is_some());
        assert!(rig.lease_of(&busy).idle.is_none());
    });
}

#[test]
fn stranger_on_a_shared_card_blocks_further_shares() {
    on(ANY, |rig| {
        let (jobs, mut outsider) = (two_shares(rig), rig.login(None));
        jobs.iter().chain([&outsider]).for_each(|job| rig.compute(0, job.pid(), ""));
        assert_eq!(occupants(&rig.status(), 0), [outsider.pid()]);
        let waiter = rig.submit(QUARTER);
        assert_eq!(rig.lease_of(&waiter).state, LeaseState::Waiting);
        outsider.kill();
        waiter.started();
    });
}

#[test]
fn share_that_overruns_is_flagged_or_by_choice_ended_and_its_neighbour_is_not() {
    on(ANY, |rig| {
        let [mut greedy, modest] = two_shares(rig.configure("health.interval = '20ms'"));
        let card = rig.status().devices.remove(0).attributes.remove("memory");
        let Some(hostler_core::Value::Integer(card)) = card else { panic!("{card:?}") };
        let (id, booked) = (rig.lease_of(&greedy).id, card / 4);
        let overruns = |rig: &Rig, job| rig.lease_of(job).usage[0].overrun;
        rig.compute(0, modest.pid(), &format!("--memory {booked}"));
        rig.compute(0, greedy.pid(), &format!("--memory {}", booked + 1));
        assert_eq!([overruns(rig, &greedy), overruns(rig, &modest)], [true, false]);
        let mib = booked >> 20;
        let said = format!("uses {} MiB of gpu 0 where its share is {mib} MiB", mib + 1);
        assert!(rig.lease_of(&greedy).warnings.contains(&format!("this lease {said}")));
        assert!(rig.hostler("status").stdout.contains(&said));
        rig.compute(0, greedy.pid(), "--memory 1GiB");
        assert!(!overruns(rig, &greedy));
        assert_eq!(rig.hostler("events").stdout.matches(&said).count(), 1);

        rig.compute(0, greedy.pid(), &format!("--memory {}", booked + 1));
        rig.configure("sharing.overrun = 'end'").save_config();
        assert!(rig.outcome(id).ends_with(&format!("overran its share: it {said}")));
        assert!(!greedy.ended().success());
        assert_eq!(rig.lease_of(&modest.started()).state, LeaseState::Active);
    });
}

#[test]
fn share_ends_while_its_neighbour_has_the_card_open() {
    on(NEW_V2, |rig| {
        let _terminal = rig.use_fake_nvml().make_openable_node();
        let [first, second] = two_shares(rig.plug_in(&[gpu("a", 1, 0)]));
        second.hold_open(&rig.nvidia(0));
        let extra = format!("process {} 100", second.pid());
        let id = rig.plug_in(&[gpu("a", 1, 0).with(&extra)]).lease_of(&first).id;
        drop(first);
        assert!(rig.outcome(id).ends_with("it was killed by signal 9 (SIGKILL)"));
        assert_eq!(rig.lease_of(&second.started()).state, LeaseState::Active);
    });
}

#[test]
fn shared_device_is_cleaned_when_its_last_lease_has_gone_even_one_that_never_ran() {
    on(ANY, |rig| {
        rig.add_unruly_device("clean-up = 'fail'");
        rig.configure("sharing.allow = true\nsharing.devices = ['own']").start();
        let class = rig.status().devices.remove(8).resource;
        let body = format!(r#"{{"resources": {{"{class}": 0.5}}}}"#);
        let (_, unentered) = rig.http("POST", "/v1/leases", &body);
        rig.hostler(&format!("run --resource {class}=0.5 -- true")).succeeded();
        let status = rig.until("the job's lease has gone", |status| status.leases.len() == 1);
        assert_eq!(status.devices[8].withheld, None);

        let waiter = rig.submit("--device own");
        rig.crash_and_restart();
        assert_eq!(rig.status().devices[8].withheld, None);
        rig.hostler(&format!("release {}", unentered["id"])).succeeded();
        waiter.await_stderr("it was not cleaned after lease 2");
        assert_eq!(rig.lease_of(&waiter).state, LeaseState::Waiting);
    });
}
