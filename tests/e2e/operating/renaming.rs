//! What was known of a device stays with it when an upgrade changes its id.

use hostler_api::Device;

use super::*;

/// A version of `acme` that takes its cards from the setting `table`, since all share the settings.
fn listing(table: &str, version: &str) -> Vec<u8> {
    let reads =
        replaced(&unruly_as("acme", version, NEEDS_NODES), "devices.", &format!("{table:_<7}."));
    assert_ne!(reads, unruly_as("acme", version, NEEDS_NODES));
    reads
}

/// Version 1 of `acme` runs. Each table has cards in the same slots under its own ids.
fn with_cards<'a>(rig: &'a mut Rig, settings: &str) -> &'a mut Rig {
    for (table, ids) in [("old", "abc"), ("new", "xyz"), ("turned", "bca"), ("more", "xyza")] {
        let card = |(n, id)| {
            format!(
                "{{ id = '{id}', class = 'card', pci = '0000:f{n}:00.0', node = '/dev/acme{n}' }}"
            )
        };
        let cards = Vec::from_iter(ids.chars().enumerate().map(card)).join(", ");
        rig.configure(&format!("plugins.acme.settings.{table:_<7} = [{cards}]"));
    }
    for line in ["discover = 'devices'"].into_iter().chain(settings.lines()) {
        rig.configure(&format!("plugins.acme.settings.{line}"));
    }
    rig.configure("plugins.acme.grant = ['nodes']");
    rig.add_plugin("acme.wasm", &listing("old", "1")).start();
    cards(rig, "abc");
    rig
}

/// The cards, once they have these ids.
#[track_caller]
fn cards(rig: &Rig, ids: &str) -> Vec<Device> {
    let listed = |status: &hostler_api::Status| {
        String::from_iter(status.devices.iter().skip(8).map(|it| it.id.as_str())) == ids
    };
    rig.until("the cards have their ids", listed).devices.split_off(8)
}

#[track_caller]
fn only_the_first_is_drained(rig: &Rig, ids: &str) {
    let drained = Vec::from_iter(cards(rig, ids).iter().map(|card| card.drain.is_some()));
    assert_eq!(drained, [true, false, false]);
    rig.hostler("run --device card:0 --no-wait -- true").failed(125, "its fan rattles");
}

#[test]
fn drain_stays_with_its_card_whether_or_not_the_daemon_sees_the_upgrade() {
    on(ANY, |rig| {
        with_cards(rig, "").hostler("drain a --note 'its fan rattles'").succeeded();
        only_the_first_is_drained(rig.add_plugin("acme.wasm", &listing("turned", "2")), "bca");

        rig.stop(Signal::KILL);
        only_the_first_is_drained(rig.add_plugin("acme.wasm", &listing("new", "3")).start(), "xyz");
        rig.crash_and_restart();
        only_the_first_is_drained(rig, "xyz");
        rig.hostler("events").printed(&["b is now x, since its plugin has changed"]);

        rig.hostler("undrain x").succeeded();
        let back = cards(rig.add_plugin("acme.wasm", &listing("old", "1")), "abc");
        assert!(back.iter().all(|card| card.drain.is_none()));
    });
}

#[test]
fn drain_stays_with_its_card_across_an_upgrade_and_a_reboot() {
    on(ENFORCING, |rig| {
        with_cards(rig, "").hostler("drain a --note 'its fan rattles'").succeeded();
        rig.stop(Signal::KILL);
        // Or version 1 would run first, and see that the same cards are there in the new boot.
        fs::remove_file(rig.path("state/plugins/acme.wasm")).unwrap();
        rig.reboot().add_plugin("acme.wasm", &listing("new", "2")).start();
        only_the_first_is_drained(rig, "xyz");

        // It was another card after all, and the drained one turns up in a fourth slot.
        rig.hostler("undrain x").succeeded();
        let all = cards(rig.add_plugin("acme.wasm", &listing("more", "3")), "xyza");
        let drained = Vec::from_iter(all.iter().map(|card| card.drain.is_some()));
        assert_eq!(drained, [false, false, false, true]);
    });
}

#[test]
fn fault_reservation_exclusion_and_clean_up_follow_their_cards() {
    on(ANY, |rig| {
        // A clean-up that fails shows that it was made, and leaves a fault that lasts.
        with_cards(rig, "clean-up = 'fail'").hostler("run --device a -- true").succeeded();
        rig.until_idle();
        let job = rig.run("--device b");
        let waiter = rig.submit("--device b");
        rig.hostler("reserve --device c --for 1h").succeeded();
        rig.configure("devices.exclude = ['c']").save_config();
        judged(rig, "acme.wasm");

        let renamed = cards(rig.add_plugin("acme.wasm", &listing("new", "2")), "xyz");
        let note = renamed[2].drain.as_ref().and_then(|drain| drain.note.as_deref());
        assert_eq!(note, Some("devices.exclude names it by its former id, c"));
        rig.crash_and_restart();
        rig.hostler("run --device x --no-wait -- true").failed(125, "not cleaned after lease 1");
        rig.hostler("reserve --show").succeeded().printed(&["HOSTLER_DEVICES=z"]);

        signal(job.pid(), Signal::KILL);
        rig.until("its lease is gone", |status| status.leases.len() == 2);
        waiter.await_stderr("waits for card 1");
        let cause = "not cleaned after lease 2: plugin acme failed in clean-up";
        rig.hostler("run --device y --no-wait -- true").failed(125, cause);
    });
}

#[test]
fn submitted_job_follows_the_card_that_it_names_or_that_admission_has_left_it() {
    on(ANY, |rig| {
        rig.add_plugin("wayward.wasm", include_bytes!("../../plugins/dist/wayward.wasm"));
        rig.configure("scheduling.admission = ['wayward']");
        rig.configure("plugins.wayward.settings.attempt = 'accept'");
        with_cards(rig, "");
        let flags = [
            "--device b",
            "--resource card=1 --option admit=only:b",
            "--resource card=1 --option admit=except:a+c",
        ];
        let output = rig.path("out").display().to_string();
        let submit = |flags| {
            let ran = rig.hostler(&format!("submit --hold --output {output} {flags} -- true"));
            ran.succeeded().stdout.trim().parse().unwrap()
        };
        let (first, later) = (flags.map(submit), flags.map(submit));
        cards(rig.add_plugin("acme.wasm", &listing("new", "2")), "xyz");
        for ids in [first, later] {
            for id in ids {
                rig.hostler(&format!("resume {id}")).succeeded();
                rig.job_in(id, hostler_core::JobState::Succeeded);
                assert_eq!(rig.jobs_of(id)[0].devices, ["y".parse().unwrap()]);
            }
            rig.crash_and_restart();
        }
    });
}

#[test]
fn version_that_finds_none_of_the_cards_does_not_replace_one_that_does() {
    on(ANY, |rig| {
        with_cards(rig, "").add_plugin("acme.wasm", &listing("none", "2"));
        for _ in 0..2 {
            let error = runs(rig, "1").unwrap();
            assert!(error.contains("it finds none of the devices that version 1 finds"), "{error}");
            cards(rig, "abc");
            rig.crash_and_restart();
        }
        // Nor while the cards are away, as when their driver is being upgraded too.
        rig.reconfigure("settings.old", "settings.off").crash_and_restart();
        let error = runs(rig, "1").unwrap();
        assert!(error.contains("cannot be tried until those of version 1 are back"), "{error}");
    });
}

#[test]
fn refused_version_stays_refused_when_the_state_folder_is_deleted_under_the_daemon() {
    on(ANY, |rig| {
        runs(with_cards(rig, "").add_plugin("acme.wasm", &listing("none", "2")), "1").unwrap();
        fs::rename(rig.path("state"), rig.path("deleted")).unwrap();
        fs::remove_dir_all(rig.path("deleted")).unwrap();
        rig.stop(Signal::TERM);
        runs(rig.start(), "1").unwrap();
        cards(rig, "abc");
    });
}

#[test]
fn version_that_finds_none_of_the_cards_is_reported_if_the_old_one_may_not_run() {
    let remove: fn(&mut Rig) = |rig| {
        rig.add_plugin("acme-2.wasm", &listing("none", "2"));
        refused(rig, "acme-2.wasm", "acme.wasm already runs as acme");
        fs::remove_file(rig.path("plugins/acme.wasm")).unwrap();
    };
    let unpin: fn(&mut Rig) = |rig| {
        let digest = rig.add_plugin("acme.wasm", &listing("none", "2")).digest("plugins/acme.wasm");
        rig.configure(&format!("plugins.acme.sha256 = '{digest}'")).save_config();
    };
    const LOST: &str = "acme: it finds none of the devices that it found before";
    for replace in [remove, unpin] {
        on(ANY, |rig| {
            replace(with_cards(rig, ""));
            for _ in 0..2 {
                rig.until_noted(LOST);
                rig.hostler("doctor").printed(&[LOST]);
                rig.crash_and_restart();
            }
        });
    }
}

#[test]
fn file_that_finds_no_gpu_does_not_replace_the_bundled_plugin() {
    on(ANY, |rig| {
        rig.configure("plugins.nvidia.replace-bundled = true");
        rig.start().put("mine.wasm", unruly_as("nvidia", "9", ""), 0o644);
        rig.hostler("plugin install mine.wasm --yes").failed(1, "it finds none of the devices");
        rig.crash_and_restart();
        refused(rig, "nvidia.wasm", "it finds none of the devices");
        rig.hostler("run --gpus 8 -- true").succeeded();
    });
}

#[test]
fn new_plugin_takes_no_card_from_one_that_was_there_before() {
    on(ANY, |rig| {
        let card = "{ id = 'q', resource = 'able.com/card', pci = '0000:f0:00.0' }";
        rig.configure(&format!(
            "plugins.able.settings = {{ discover = 'devices', devices = [{card}] }}"
        ));
        with_cards(rig, "").add_plugin("able.wasm", &unruly_as("able", "1", ""));
        for _ in 0..2 {
            let left_out = |note: &String| note.starts_with("able: q is left out");
            rig.until("it is reported", |status| status.notes.iter().any(left_out));
            cards(rig, "abc");
            rig.crash_and_restart();
        }
    });
}
