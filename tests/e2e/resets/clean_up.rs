//! A clean-up that sees a whole lease.

use super::*;

#[test]
fn plugin_gets_all_of_a_leases_cards_at_once_and_an_error_withholds_them_all() {
    on(ANY, |rig| {
        start_mender(rig, "clean-up = 'fail'").configure("health.auto-reset = true").save_config();
        rig.hostler("run --device 0 --device 2 -- true").succeeded();
        rig.until_idle();
        assert_eq!(rig.logged("cleans card-0+card-2.").matches("cleans ").count(), 1);
        let failed = [0, 1, 2].map(|card| device(rig, card).has_failed_clean_up());
        assert_eq!(failed, [true, false, true]);
        // No reset promises to wipe the card.
        rig.hostler("reset 0").failed(1, "it was not cleaned after lease 1");
        assert_eq!(steps(rig), 1);
    });
}

#[test]
fn shared_card_is_cleaned_once_its_last_lease_has_gone() {
    on(ANY, |rig| {
        start_mender(
            rig.configure("sharing = { allow = true, devices = ['card'] }"),
            "clean-up = 'well'",
        );
        let [mut first, mut last] = [(); 2].map(|()| rig.run("--device 1 --share 0.5"));
        first.kill();
        rig.until("one lease is left", |status| status.leases.len() == 1);
        assert!(!rig.log().contains("cleans "));
        last.kill();
        rig.logged("cleans card-1.");
    });
}

#[test]
fn cards_of_a_lease_that_a_reboot_ended_are_cleaned_together() {
    on(V2, |rig| {
        let mut job = start_mender(rig, "clean-up = 'well'").run("--device 0 --device 1");
        rig.stop(Signal::KILL);
        job.kill();
        until_usable(rig.reboot().start());
        rig.logged("cleans card-0+card-1.");
    });
}
