//! Follows `docs/plugin-authors/plugin-tutorial.md`, and compares what it shows with what happens.

use std::fs::{self, File};
use std::process::Child;
use std::time::Instant;

use super::tools::{author, has_rust};
use crate::rig::*;

const TUTORIAL: &str = include_str!("../../../docs/plugin-authors/plugin-tutorial.md");

struct Reader<'a> {
    rig: &'a Rig,
    /// The `export` lines so far, since each command has a shell of its own.
    exports: String,
    daemon: Option<Child>,
}

#[test]
fn the_tutorial_leads_from_nothing_to_a_card_that_heals_and_shows_what_really_happens() {
    if !has_rust() {
        return;
    }
    on(ANY, |rig| {
        let mut reader = Reader { rig, exports: String::new(), daemon: None };
        for block in TUTORIAL.split("```").skip(1).step_by(2) {
            match block.split_once('\n').unwrap() {
                ("console", session) => {
                    for step in format!("\n{session}").split("\n$ ").skip(1) {
                        let (command, shown) = step.split_once('\n').unwrap_or((step, ""));
                        reader.run(command, shown);
                    }
                }
                ("diff", edit) => reader.edit(edit),
                ("toml", file) => {
                    let name = file.lines().next().unwrap().strip_prefix("# ").unwrap();
                    // Otherwise the first job may have to wait while a health plugin is compiled.
                    fs::write(rig.path(name), format!("{}\n{file}", shared_cache())).unwrap();
                }
                ("rust" | "text", file) => {
                    let (_, name) = file.lines().next().unwrap().split_once(' ').unwrap();
                    fs::write(rig.path(name), file).unwrap();
                }
                (kind, _) => panic!("the test cannot follow a block of {kind:?}"),
            }
        }
        assert!(reader.daemon.is_some(), "the tutorial started no daemon");
    });
}

impl Reader<'_> {
    fn run(&mut self, command: &str, shown: &str) {
        if command.starts_with("export ") {
            self.exports += &format!("{command}\n");
        } else if command.starts_with("hostler daemon ") {
            let log = File::create(self.rig.path("log")).unwrap();
            let mut daemon = self.rig.shell(None, command);
            self.daemon = Some(daemon.env_remove("HOSTLER_SOCKET").stderr(log).spawn().unwrap());
            until("the daemon's log is as shown", || fits(shown, &self.rig.log()));
        } else {
            // A reader repeats a look at the daemon until it has caught up.
            let is_a_look = ["hostler plugin list", "hostler devices"].contains(&command);
            let began = Instant::now();
            until(command, || {
                let ran = author(self.rig, &format!("{}({command}) 2>&1", self.exports));
                let as_shown =
                    fits(shown, &ran.stdout) && (ran.code == Some(0)) != shown.contains("error:");
                let may_repeat = is_a_look && began.elapsed() < TIMEOUT / 2;
                assert!(as_shown || may_repeat, "$ {command}\n{}\nis not\n{shown}", ran.stdout);
                as_shown
            });
        }
    }

    /// The first line names the file.
    fn edit(&self, diff: &str) {
        let (name, lines) = diff.split_once('\n').unwrap();
        let path = self.rig.path(name.strip_prefix("# ").unwrap());
        let without = |mark| {
            let kept = lines.lines().filter(|line| !line.starts_with(mark));
            String::from_iter(kept.flat_map(|line| [line.get(1..).unwrap_or_default(), "\n"]))
        };
        let (text, old) = (fs::read_to_string(&path).unwrap(), without('+'));
        assert_eq!(text.matches(&old).count(), 1, "{name} must hold this once:\n{old}");
        fs::write(path, text.replace(&old, &without('-'))).unwrap();
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        if let Some(daemon) = &mut self.daemon {
            let _ = (daemon.kill(), daemon.wait());
        }
    }
}

/// `…` stands for any text, and the width of white space does not count.
fn fits(shown: &str, printed: &str) -> bool {
    let squeeze = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    let (printed, mut pieces) = (squeeze(printed), shown.split('…').map(squeeze));
    let rest = pieces.next().and_then(|first| printed.strip_prefix(&first));
    let Some(last) = pieces.next_back() else { return rest == Some("") };
    let rest = pieces.fold(rest, |rest, piece| Some(rest?.split_once(&piece)?.1));
    rest.is_some_and(|rest| rest.ends_with(&last))
}

#[test]
fn only_an_ellipsis_lets_the_output_differ() {
    assert!(fits("took …\n…\ndone", "took   3 ms\nand more\ndone\n"));
    for (shown, printed) in [("", "a"), ("a", "a b"), ("a … c", "a c d"), ("… b … a …", "a b")]
    {
        assert!(!fits(shown, printed), "{shown:?} {printed:?}");
    }
}
