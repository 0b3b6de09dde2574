//! Files in `conf.d` add to the configuration, for the daemon and for every command that reads it.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::health::withheld;
use crate::reload::refused as config_refused;

const GRANT: &str = "[plugins.acme]\ngrant = ['nodes']\n";

fn drop_in(rig: &Rig, name: &str, text: &str) -> String {
    let path = rig.path("conf.d").join(name);
    fs::rename(rig.put(&format!("conf.d/{name}.dpkg-new"), text, 0o644), &path).unwrap();
    path.display().to_string()
}

fn set_mode(rig: &Rig, path: &str, mode: u32) {
    fs::set_permissions(rig.path(path), Permissions::from_mode(mode)).unwrap();
}

#[track_caller]
fn follows(rig: &Rig, excluded: &[usize]) {
    rig.until("no file is refused", |status| status.configuration.error.is_none());
    until("the files are followed", || (withheld(rig) == excluded).then_some(()));
}

#[test]
fn plugin_and_its_grant_may_arrive_in_either_order() {
    on(ANY, |rig| {
        let plugin = unruly_as("acme", "1", NEEDS_NODES);
        refused(rig.start().add_plugin("acme.wasm", &plugin), "acme.wasm", "grant = [");
        let file = drop_in(rig, "acme.toml", GRANT);
        assert_eq!(runs(rig, "1"), None);
        assert_eq!(rig.status().configuration.drop_ins, [&*file]);

        drop_in(rig, "acme.toml", "[plugins.acme]\ngrant = []");
        refused(rig, "acme.wasm", &format!("change it there instead; see {file}, line 2"));
        fs::remove_file(&file).unwrap();
        fs::remove_file(rig.path("plugins/acme.wasm")).unwrap();
        rig.until("both are gone", |it| {
            it.configuration.drop_ins.is_empty() && it.notes.is_empty()
        });

        drop_in(rig, "acme.toml", GRANT);
        rig.until("it is read", |status| !status.configuration.drop_ins.is_empty());
        assert_eq!(runs(rig.add_plugin("acme.wasm", &plugin), "1"), None);
        rig.crash_and_restart();
        assert_eq!(runs(rig, "1"), None);
    });
}

#[test]
fn conflict_names_both_files_and_leaves_the_old_configuration_in_force() {
    on(ANY, |rig| {
        let first = drop_in(rig, "a.toml", "\ndevices.exclude = [1]");
        drop_in(rig.start(), "b.toml", "devices.exclude = [1]\nhealth.evict = true");
        rig.logged("the configuration is reloaded, which changes health.evict");

        let second = drop_in(rig, "b.toml", "[devices]\n\nexclude = [2]");
        let why =
            format!("{second}, line 3: devices.exclude has a different value in {first}, line 2");
        let error = config_refused(rig, &why);
        assert_eq!((error.file, error.line), (Some(second), Some(3)));
        assert_eq!(withheld(rig), [1]);
        rig.hostler("config check").failed(1, &why);
        assert!(rig.hostler("doctor").stdout.contains("b.toml, line 3"));
        Ran::of(&mut rig.daemon()).failed(1, &why);

        fs::remove_file(first).unwrap();
        follows(rig, &[2]);
        fs::remove_dir_all(rig.path("conf.d")).unwrap();
        follows(rig, &[]);
    });
}

#[test]
fn half_written_drop_in_is_not_taken_and_an_emptied_one_only_on_sighup() {
    on(ANY, |rig| {
        let path = drop_in(rig, "a.toml", "devices.exclude = [1]");
        rig.start();
        let mut file = File::create(&path).unwrap();
        file.write_all(b"devices.exclude = [2]").unwrap();
        assert_eq!(config_refused(rig, "open for writing").file.as_ref(), Some(&path));
        assert_eq!(withheld(rig), [1]);
        drop(file);
        follows(rig, &[2]);

        drop_in(rig, "new.toml", "");
        rig.until("it is taken", |status| status.configuration.drop_ins.len() == 2);
        fs::write(&path, "").unwrap();
        config_refused(rig, "a.toml: it is empty");
        assert_eq!(withheld(rig), [2]);
        signal(rig.daemon_pid(), Signal::HUP);
        follows(rig, &[]);
    });
}

#[test]
fn drop_in_that_others_can_write_to_or_that_is_no_file_is_refused() {
    on(ANY, |rig| {
        drop_in(rig, "a.toml", "devices.exclude = [1]");
        rig.put("elsewhere/b.toml", "health.evict = true", 0o644);
        rig.put_link("conf.d/b.toml", "../elsewhere/b.toml");
        rig.start();
        for (path, open, closed) in [("conf.d/a.toml", 0o666, 0o644), ("conf.d", 0o777, 0o755)] {
            set_mode(rig, path, open);
            let why = format!("others can write to {},", rig.path(path).display());
            assert!(config_refused(rig, &why).file.unwrap().ends_with(path));
            rig.hostler("config check").failed(1, &why);
            Ran::of(&mut rig.daemon()).failed(1, &why);
            set_mode(rig, path, closed);
            follows(rig, &[1]);
        }
        set_mode(rig, "elsewhere", 0o777);
        rig.hostler("config check").failed(1, "elsewhere, so the daemon will not use it");

        fs::remove_dir_all(rig.path("elsewhere")).unwrap();
        config_refused(rig, "conf.d/b.toml: No such file");
        fs::remove_file(rig.path("conf.d/b.toml")).unwrap();
        Ran::of(&mut rig.shell(None, "mkfifo -m 644 conf.d/b.toml")).succeeded();
        config_refused(rig, "conf.d/b.toml: it is not a regular file");
        rig.hostler("config check").failed(1, "conf.d/b.toml: it is not a regular file");
        assert_eq!(withheld(rig), [1]);
    });
}

#[test]
fn volume_is_followed_as_kubelet_changes_it() {
    on(ANY, |rig| {
        let publish = |rig: &Rig, name: &str, index: usize| {
            let text = format!("devices.exclude = [{index}]");
            rig.put(&format!("conf.d/..{index}/{name}"), text, 0o644);
            rig.put_link("conf.d/..data_tmp", &format!("..{index}"));
            rig.put_link(&format!("conf.d/{name}"), &format!("..data/{name}"));
            fs::rename(rig.path("conf.d/..data_tmp"), rig.path("conf.d/..data")).unwrap();
            set_mode(rig, "conf.d", 0o777);
        };
        publish(rig, "a.toml", 1);
        follows(rig.start(), &[1]);
        // The link a.toml now leads nowhere, until kubelet removes it.
        publish(rig, "b.toml", 2);
        follows(rig, &[2]);
        let in_force = rig.status().configuration.drop_ins;
        assert_eq!(in_force, [rig.path("conf.d/b.toml").display().to_string()]);
    });
}

#[test]
fn warnings_name_the_drop_in_and_a_key_may_need_a_restart() {
    on(ANY, |rig| {
        let text = "listen = '127.0.0.1:0'\ndevices.exclude = [\n'GPU-typo']\n\
                    scheduling.placement = 'other'\nnotify.a.program = '/no/such'";
        let file = drop_in(rig.start(), "a.toml", text);
        let status = rig.until("it is read", |status| !status.configuration.drop_ins.is_empty());
        assert_eq!(status.configuration.needs_restart, ["listen"]);
        let checked = rig.hostler("config check").succeeded();
        assert!(checked.stdout.ends_with(&format!(
            "hostler.toml is valid, together with:\n  {file}\n\
             the running daemon needs a restart for listen\n"
        )));
        for warning in ["3: devices.exclude names \"GPU-typo\"", "4: queue default: no placement"] {
            let warning = format!("{file}, line {warning}");
            assert!(checked.stderr.contains(&warning), "{}", checked.stderr);
            assert!(status.notes.iter().any(|note| note.starts_with(&warning)), "{warning}");
        }
        assert!(checked.stderr.contains(&format!("{file}, line 5: notify.a cannot send")));
    });
}

#[test]
fn draft_is_checked_against_the_files_in_use() {
    on(ANY, |rig| {
        drop_in(rig, "acme.toml", GRANT);
        rig.start();
        let check = |arguments: &str| rig.hostler(&format!("config check {arguments}"));
        let other = "plugins.acme.grant = ['nvml']";
        let conflict = "line 1: plugins.acme.grant has a different value in ";
        for file in ["draft.toml", "next/acme.toml", "conf.d/acme.toml.new"] {
            rig.put(file, other, 0o644);
        }
        check("draft.toml")
            .failed(1, "acme.toml, line 2: plugins.acme.grant has a different value");
        check("--drop-in draft.toml").failed(1, &format!("draft.toml, {conflict}"));
        check("conf.d/acme.toml.new").failed(1, &format!("acme.toml.new, {conflict}"));
        for replacing in ["next/acme.toml", "draft.toml --name acme.toml"] {
            let checked = check(&format!("--drop-in {replacing}")).succeeded().stdout;
            assert!(checked.contains("hostler.toml") && !checked.contains("conf.d"), "{checked}");
        }
        check("draft.toml --drop-in next/acme.toml").succeeded();
        assert!(check("conf.d/acme.toml").succeeded().stdout.contains("hostler.toml"));
        check("--drop-in missing.toml").failed(1, "cannot read missing.toml");
        rig.put("open.conf", "", 0o666);
        check("--drop-in open.conf").failed(0, "ignores a drop-in named \"open.conf\"");
        check("--drop-in open.conf").failed(0, "others can write to");

        // A folder that has both is a whole configuration.
        rig.put("next/hostler.toml", other, 0o644);
        rig.put("next/conf.d/a.toml", "", 0o644);
        check("next/hostler.toml").succeeded();
        rig.put("next/conf.d/a.toml", "plugins.acme.grant = []", 0o644);
        check("next/conf.d/a.toml").failed(1, &format!("{conflict}{}", rig.path("next").display()));
    });
}

#[test]
fn drop_ins_need_no_main_file() {
    on(ANY, |rig| {
        let mut daemon = rig.daemon();
        fs::create_dir(rig.path("conf.d")).unwrap();
        set_mode(rig, "conf.d", 0o755);
        fs::rename(rig.path("hostler.toml"), rig.path("conf.d/all.toml.off")).unwrap();
        Ran::of(&mut daemon).failed(1, "cannot read hostler.toml");
        fs::rename(rig.path("conf.d/all.toml.off"), rig.path("conf.d/all.toml")).unwrap();
        rig.launch_as(daemon);
        drop_in(rig, "more.toml", "devices.exclude = [3]");
        follows(rig, &[3]);
        assert!(rig.hostler("config check").succeeded().stdout.starts_with("there is no "));
    });
}

#[test]
fn conf_d_of_another_program_is_left_alone() {
    on(ANY, |rig| {
        rig.put("site/conf.d/other.toml", "oops", 0o666);
        rig.put("site/gpus.toml", "state-dir = 'state'", 0o644);
        rig.put("etc/conf.d/other.toml", "oops", 0o666);
        rig.put("etc/hostler.toml", "state-dir = 'state'", 0o644);
        for file in ["site/gpus.toml", "etc/hostler.toml"] {
            let store = rig.path(file).with_file_name("state").display().to_string();
            rig.hostler(&format!("backup copy --config {file}")).failed(1, &store);
        }
        rig.put("shared/conf.d/other.toml", "[inputs]", 0o644);
        rig.put("shared/hostler.toml", "", 0o644);
        rig.hostler("config check shared/hostler.toml").failed(1, "conf.d is another program's");
        rig.put("conf.d/default.conf", "server {}", 0o666);
        set_mode(rig, "conf.d", 0o777);
        assert!(rig.start().status().configuration.drop_ins.is_empty());
    });
}

#[test]
fn commands_without_a_daemon_see_the_drop_ins() {
    on(ANY, |rig| {
        rig.start().stop(Signal::TERM);
        rig.put("acme.wasm", unruly_as("acme", "1", NEEDS_NODES), 0o644);
        let test = "plugin test acme.wasm --simulate dgx1-v100 --config hostler.toml";
        rig.hostler(test).failed(1, "--grant");
        let settings = "settings = { discover = 'devices', devices = [{ id = 'from-conf-d' }] }";
        drop_in(rig, "a.toml", &format!("state-dir = '../state'\n{GRANT}{settings}"));
        assert!(rig.hostler(test).stdout.contains("from-conf-d"));
        rig.hostler("backup copy --config hostler.toml").succeeded();
    });
}

#[test]
fn lack_of_descriptors_takes_no_drop_in_away() {
    on(ANY, |rig| {
        drop_in(rig, "a.toml", "devices.exclude = [1]");
        let shortage = DescriptorShortage::begin(rig.start().add_unruly(), 0);
        drop_in(rig, "b.toml", "health.evict = true");
        rig.logged("Too many open files");
        drop(shortage);
        let log = rig.logged("which changes health.evict");
        assert!(!log.contains("devices.exclude"), "{log}");
    });
}
