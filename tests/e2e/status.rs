//! `hostler status`, in a pipe and on a terminal.

mod timeline;

use std::io::Read;
use std::process::Stdio;

use rustix::process::Signal;

use crate::rig::*;

/// The cells of a device's line.
fn cells(shown: &str, label: &str) -> Vec<String> {
    let line = shown.lines().find(|line| line.starts_with(&format!("{label}  "))).unwrap();
    line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).map(String::from).collect()
}

/// What it prints on a terminal of this size.
fn on_terminal(rig: &Rig, variables: &str, columns: u32) -> String {
    let line = format!(
        "env TERM=xterm {variables} script -qec 'stty rows 50 cols {columns}; hostler status' /dev/null"
    );
    Ran::of(rig.shell(None, &line).env_remove("NO_COLOR")).succeeded().stdout
}

#[test]
fn each_device_has_one_line_with_its_use_and_holder_and_then_come_the_waiters() {
    on(ANY, |rig| {
        let job = rig.configure("sharing.allow = true").start().run("--device 0 --time 4h");
        let _shares = [(); 2].map(|()| rig.run("--device 1 --share 0.25"));
        rig.compute(0, job.pid(), "--utilisation 93% --memory 12GiB");
        let _waiter = rig.submit("--gpus 8");
        let shown = rig.hostler("status").succeeded().stdout;
        let (first, user) = (cells(&shown, "gpu 0"), rig.lease_of(&job).user);
        assert_eq!(first[2..6], ["healthy", "93%", "12/32G", "1"], "{shown}");
        assert!(
            user.starts_with(first[6].trim_end_matches('…')) && first[7].ends_with("s/4h"),
            "{shown}"
        );
        assert_eq!(cells(&shown, "gpu 1")[5], "2,3");
        assert_eq!(cells(&shown, "gpu 7")[3..], ["0%", "0/32G", "-", "-", "-", "-"]);
        assert_eq!(first[8], "sh");
        let [last, waiter, shared] =
            ["\ngpu 7 ", "\n1. lease 4 (", "\ngpu 1 is shared: 0.25 to lease 2"]
                .map(|text| shown.find(text).unwrap());
        assert!(last < waiter && waiter < shared, "{shown}");
    });
}

#[test]
fn it_fits_its_width_whatever_the_names_and_has_colour_only_where_that_is_wanted() {
    on(ANY, |rig| {
        let (class, model) = ("c".repeat(30), "幅".repeat(40));
        let wide = format!(
            "{{ id = 'w', resource = 'acme.com/{class}', class = '{class}', model = '{model}' }}"
        );
        rig.configure(&format!(
            "plugins.unruly.settings = {{ discover = 'devices', devices = [{wide}] }}"
        ));
        let _job = rig
            .add_unruly()
            .simulate("mixed")
            .start()
            .run(&format!("--resource {class}=1 --time 300d"));
        rig.hostler(&format!("drain w --note {}", "long".repeat(60))).succeeded();
        let widest = |shown: &str| {
            shown.lines().map(|it| it.trim_end().chars().count() + it.matches('幅').count()).max()
        };

        let piped = rig.hostler("status").succeeded().stdout;
        assert!(widest(&piped) == Some(80) && !piped.contains('\x1b'), "{piped}");
        assert!(on_terminal(rig, "", 80).contains("\x1b[32mhealthy"));
        for columns in [40, 60, 80, 200] {
            let plain = on_terminal(rig, "NO_COLOR=1", columns);
            assert!(widest(&plain) == Some(columns as usize) && !plain.contains('\x1b'), "{plain}");
        }
    });
}

#[test]
fn watching_follows_changes_and_outlasts_the_daemon() {
    on(ANY, |rig| {
        let line = "script -qefc 'stty rows 14 cols 80; hostler status --watch -n 100ms' /dev/null";
        let mut watch = rig.start().shell(None, line);
        let mut watch = watch.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut terminal = watch.stdout.take().unwrap();
        let mut shows = |text: &str| {
            let mut drawn = Vec::new();
            until(text, || {
                let mut more = [0; 1 << 16];
                let length = terminal.read(&mut more).unwrap();
                drawn.extend(&more[..length]);
                String::from_utf8_lossy(&drawn).contains(text)
            });
        };
        shows("\x1b[H");
        rig.stop(Signal::KILL);
        shows("The daemon has not answered for");
        rig.start().hostler("drain 7").succeeded();
        // There is no room for every device, and the one that is not well must not be what goes.
        for text in ["gpu 7 is drained", "\x1b[2Kgpu 7  ", "more devices)"] {
            shows(text);
        }
        drop((watch.kill(), watch.wait()));

        let two =
            rig.hostler("status --watch --json --interval 100ms | head -2").succeeded().stdout;
        assert_eq!(
            two.lines()
                .filter_map(|it| serde_json::from_str::<hostler_api::Status>(it).ok())
                .count(),
            2
        );
    });
}
