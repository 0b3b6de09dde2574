//! Bad input gets an error that names the cause, and changes nothing.

use std::fs;

use crate::rig::*;

#[test]
fn bad_flags_are_named() {
    on(ANY, |rig| {
        rig.hostler("run --gpus 1 -- true").failed(125, "cannot reach the daemon at ");
        rig.start();
        for (arguments, code, cause) in [
            ("run -- true", 2, "--gpus"),
            ("run --gpus 1", 2, "COMMAND"),
            ("run --gpus -1 -- true", 2, "a whole number"),
            ("run --gpus 99999999999 -- true", 2, "a whole number"),
            ("run --resource gpu -- true", 2, "NAME=N"),
            ("run --gpus 1 --wait 5 -- true", 2, "unit"),
            ("run --gpus 1 --wait 5s --no-wait -- true", 2, "--no-wait"),
            ("run --gpus 1 --resource gpu=2 -- true", 125, "gpu is asked for twice"),
            ("run --resource =1 -- true", 125, "has 1 to 128 bytes"),
            ("run --gpus 1.5 -- true", 125, "`--gpus 2 --share 0.75`"),
            ("run --gpus a100:2 -- true", 2, "write --gpus 2 --model a100"),
            ("run --gpus 1 --gres gpu:1 -- true", 125, "gpu is asked for twice"),
            ("run --gres gpu:a100:2 -- true", 125, "of model a100"),
            ("run --gpus 1 --partition=long -- true", 2, "Slurm's; write --queue NAME"),
            ("reserve --gpus 1 -t 90", 2, "Slurm's; write --time 1h30m"),
            ("release one", 2, "that is not an id"),
            ("release ''", 2, "the id is empty"),
            ("release 7", 1, "there is no lease 7"),
        ] {
            rig.hostler(arguments).failed(code, cause);
        }
        assert_eq!(rig.run("--gpus 1").ask("echo $HOSTLER_LEASE"), "1");
    });
}

#[test]
fn time_with_two_readings_is_refused_everywhere_and_slurms_forms_work() {
    on(ANY, |rig| {
        rig.start();
        for command in [
            "run --gpus 1 --time TIME -- true",
            "run --gpus 1 --wait TIME -- true",
            "reserve --gpus 1 --for TIME",
            "extend 1 --by TIME",
            "release 1 --wait TIME",
            "usage --since TIME",
            "plugin replay trace.csv --longest TIME",
        ] {
            rig.hostler(&command.replace("TIME", "30M")).failed(2, "write 30m or 30months");
            rig.hostler(&command.replace("TIME", "90")).failed(2, "write 90s, 90m, 90h or 90d");
        }
        rig.hostler("run --gpus 1 --time 1:30 -- true").failed(2, "write 1h30m or 1m30s");
        for moment in ["12:00:00", "2030-01"] {
            rig.hostler(&format!("usage --since {moment}")).failed(2, "or a date in UTC");
        }
        rig.put("draft.toml", "\nhistory.keep = '6M'", 0o644);
        rig.hostler("config check draft.toml")
            .failed(1, r#"line 2: history.keep: cannot read "6M": M could be minutes or months"#);

        for (time, minutes) in [("1:30:00", 90), ("2-00:00:00", 48 * 60)] {
            let job = rig.run(&format!("--gpus 1 --time {time}"));
            assert_eq!(rig.lease_of(&job).time_ms, Some(minutes * 60_000));
        }
    });
}

#[test]
fn gres_asks_for_what_our_own_flags_would() {
    on(ANY, |rig| {
        rig.start();
        let request = |flags| {
            let job = rig.run(flags);
            rig.lease_of(&job).request
        };
        assert_eq!(request("--gres=gpu:v100:2"), request("--gpus 2 --model v100"));
    });
}

#[test]
fn limit_of_a_note_counts_characters_and_is_stated() {
    on(ANY, |rig| {
        rig.start();
        for command in ["drain 0", "maintenance begin"] {
            rig.hostler(&format!("{command} --help")).printed(&["at most 256 characters"]);
            let with_note =
                |length| rig.hostler(&format!("{command} --note {}", "é".repeat(length)));
            with_note(257).failed(1, "at most 256 characters, and this one has 257");
            with_note(256).succeeded();
        }
    });
}

#[test]
fn bad_requests_are_named() {
    on(ANY, |rig| {
        rig.start();
        let long = format!(r#"{{"key": "{}"}}"#, "x".repeat(100_000));
        for (body, status, cause) in [
            ("", 400, "must be a JSON object"),
            ("[]", 400, "must be a JSON object"),
            ("{}", 400, "names no resources"),
            (r#"{"resources": {"gpu": 2}"#, 400, "EOF"),
            (r#"{"resource": {"gpu": 2}}"#, 400, "unknown field `resource`"),
            (r#"{"resources": {"gpu": -1}}"#, 400, "resources.gpu"),
            (r#"{"resources": {"gpu": "2"}}"#, 400, "resources.gpu"),
            (r#"{"resources": {"gpu": 1000000}}"#, 422, "this node has 8"),
            (r#"{"resources": {"gpu": 4294967295}}"#, 400, "from 0.001 to a million"),
            (r#"{"resources": {"\u001b[2J": 1}}"#, 422, r"1 \u{1b}[2J"),
            (&long, 413, "at most 65536 bytes"),
        ] {
            let (got, refusal) = rig.http("POST", "/v1/leases", body);
            assert!(
                got == status && refusal["error"].as_str().unwrap().contains(cause),
                "{got} {refusal}"
            );
        }
        assert_eq!(rig.http("DELETE", "/v1/leases/x", "").0, 400);
        assert_eq!(rig.http("GET", "/v1/leases/1?while=asleep", "").0, 400);
        assert_eq!(rig.http("GET", "/v2/leases", "").0, 404);
        assert!(rig.status().leases.is_empty());
    });
}

#[test]
fn bad_configuration_is_named_before_anything_is_written() {
    on(ANY, |rig| {
        for (config, cause) in [
            ("\nsokcet = 'x'", "line 2"),
            ("[isolation]\nmood = 'auto'", "line 2: unknown key isolation.mood"),
            ("[isolation]\nmode = 'v3'", "expected one of `auto`"),
            ("[leases]\nkill-after = 5", "kill-after"),
            ("[leases]\nenter-within = '0s'", "line 2: leases.enter-within: it must be between"),
            ("[fence]\ncgroups = ['/']", "not a cgroup below the root"),
            ("[fence]\ncgroups = ['a/../..']", "not a cgroup below the root"),
            ("[fence]\nexempt-users = ['no-such-user']", "there is no user \"no-such-user\""),
            ("admin-group = 'no-such-group'", "there is no group \"no-such-group\""),
            ("[plugins.nvidia]\ngrants = []", "did you mean `grant`?"),
        ] {
            rig.config = config.into();
            Ran::of(&mut rig.daemon()).failed(1, cause);
            assert!(!rig.path("state").exists());
        }
        rig.hostler("daemon --config missing.toml").failed(1, "cannot read missing.toml");
    });
}

#[test]
fn configuration_saved_on_windows_is_read_like_any_other() {
    on(ANY, |rig| {
        rig.config = format!("\u{feff}{}", rig.config.replace('\n', "\r\n"));
        assert_eq!(rig.start().status().isolation_reason, "the configuration says so");
    });
}

#[test]
fn policy_that_does_not_exist_is_named() {
    on(ANY, |rig| {
        let complaint = "queue default: no placement policy \"topolgy\" is loaded";
        rig.configure("scheduling.placement = 'topolgy'").start().logged(complaint);
        assert!(rig.status_text().contains(complaint));
    });
}

#[test]
fn bad_node_is_named_before_anything_is_written() {
    on(ANY, |rig| {
        fs::write(rig.path("topo.txt"), "\tGPU0\tGPU1\nGPU0\t X \tNV2\nGPU1\tWAT\t X \n").unwrap();
        for (node, cause) in [("dgx9", "dgx1-v100"), ("topo.txt", "WAT")] {
            Ran::of(&mut rig.simulate(node).daemon()).failed(1, cause);
            assert!(!rig.path("state").exists());
        }
    });
}

#[test]
fn root_uses_no_folder_that_others_can_write_to() {
    on(NEW_V2, |rig| {
        for folder in ["state", "plugins"] {
            fs::create_dir(rig.path(folder)).unwrap();
            std::os::unix::fs::chown(rig.path(folder), Some(ALICE), None).unwrap();
            Ran::of(&mut rig.daemon())
                .failed(1, &format!("others can write to {}", rig.path(folder).display()));
            fs::remove_dir(rig.path(folder)).unwrap();
        }
    });
}
