//! The commands and flags that the manual shows, against the binary's `--help`.

use std::collections::BTreeMap;
use std::process::Command;

use super::pages::{self, Page};
use crate::rig::*;

/// The flags of container engines, `cargo xtask` and scenarios that the manual names without their
/// command.
const FOREIGN_FLAGS: &[&str] = &[
    "--build-arg",
    "--cgroups",
    "--detach",
    "--gpu-freq",
    "--privileged",
    "--user",
    "--container-executor",
    "--java-home",
    "--minutes",
    "--nodes",
    "--only",
    "--yarn-cgroups",
    "--kernel",
    "--on",
    "--reason",
    "--variable",
];

/// The `--help` of each command that was asked for, or `None` if there is no such command.
#[derive(Default)]
struct Help(BTreeMap<Vec<String>, Option<String>>);

impl Help {
    fn of(&mut self, command: &[String]) -> Option<String> {
        let ask = || {
            let mut hostler = Command::new(env!("CARGO_BIN_EXE_hostler"));
            let ran = Ran::of(hostler.arg("help").args(command));
            (ran.code == Some(0)).then_some(ran.stdout)
        };
        self.0.entry(command.into()).or_insert_with(ask).clone()
    }

    /// The help of a command, and of all that are listed below it.
    fn with_subcommands(&mut self, command: &[String]) -> String {
        let help = self.of(command).unwrap();
        let below = |name: String| self.with_subcommands(&[command, &[name]].concat());
        String::from_iter(subcommands(&help).into_iter().map(below)) + &help
    }

    /// The first of the words after `hostler` that is a command or a flag which does not exist.
    fn unknown_word<'a>(&mut self, words: &[&'a str]) -> Option<&'a str> {
        let mut command = Vec::new();
        let mut help = self.of(&command).unwrap();
        for (at, word) in words.iter().enumerate() {
            let follows_flag = words[..at].last().is_some_and(|it| it.starts_with('-'));
            let is_name = word.chars().all(|c| c.is_ascii_lowercase() || c == '-');
            if word.starts_with("--") && !has_flag(&help, word) {
                return Some(word);
            }
            if is_name && !word.starts_with('-') && !follows_flag && !subcommands(&help).is_empty()
            {
                command.push(word.to_string());
                let Some(inner) = self.of(&command) else { return Some(word) };
                help = inner;
            }
        }
        None
    }
}

fn subcommands(help: &str) -> Vec<String> {
    let rows = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let rows = rows.take_while(|line| !line.is_empty()).filter(|line| !line.starts_with("   "));
    let names = rows.filter_map(|row| row.split_whitespace().next());
    names.filter(|name| *name != "help").map(String::from).collect()
}

fn flag_in(text: &str) -> &str {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').next().unwrap()
}

fn has_flag(help: &str, flag: &str) -> bool {
    let options = help.lines().map(str::trim).filter(|line| line.starts_with('-'));
    let names = options.flat_map(|line| line.split(' ').take(2));
    let aliases = help.split("[alias").skip(1).filter_map(|rest| rest.split(']').next());
    let mut all = names.chain(aliases.flat_map(|list| list.split(' ')));
    all.any(|word| flag_in(word) == flag_in(flag))
}

/// The arguments of each `hostler` in a line of shell, without those of the job's own command.
fn calls(line: &str) -> Vec<Vec<&str>> {
    let words = line.split([' ', '(', '[', ']']).filter(|word| !word.is_empty());
    let words = Vec::from_iter(words.take_while(|word| *word != "#"));
    let commands = words.split(|word| ["--", "|", "&&", "||", ";", "&", ">"].contains(word));
    let arguments = commands.filter_map(|words| {
        let start = words.iter().position(|word| !["$", "sudo", "eval", "\"$"].contains(word))?;
        words[start..].strip_prefix(&["hostler"])
    });
    arguments.map(Vec::from).collect()
}

/// What a reader might type.
fn lines(page: &Page) -> Vec<String> {
    let mut lines = page.spans.clone();
    for (language, text) in &page.blocks {
        let is_typed = |line: &&str| language == "sh" || line.starts_with("$ ");
        lines.extend(text.replace("\\\n", " ").lines().filter(is_typed).map(String::from));
    }
    lines
}

#[test]
fn every_command_and_flag_that_is_shown_exists() {
    let mut help = Help::default();
    let everything = help.with_subcommands(&[]);
    let (mut checked, mut unknown) = (0, Vec::new());
    for page in pages::all() {
        for line in lines(&page) {
            let calls = calls(&line);
            checked += calls.len();
            let is_unknown_flag = line.starts_with("--")
                && !has_flag(&everything, &line)
                && !FOREIGN_FLAGS.contains(&flag_in(&line));
            if is_unknown_flag || calls.iter().any(|words| help.unknown_word(words).is_some()) {
                unknown.push(format!("{}: {line}", page.path.display()));
            }
        }
    }
    assert!(checked > 200 && unknown.is_empty(), "of {checked} commands: {unknown:#?}");
}

#[test]
fn misspelt_commands_and_misplaced_flags_are_found() {
    let mut help = Help::default();
    for (line, wrong) in [
        ("sudo hostler run --gpus=2 -- python --fast # --slow", None),
        ("$ hostler statis", Some("statis")),
        ("hostler plugin instal x.wasm", Some("instal")),
        ("hostler status --gpus 2", Some("--gpus")),
        ("make && hostler run --gpu 2", Some("--gpu")),
    ] {
        assert_eq!(help.unknown_word(&calls(line)[0]), wrong, "{line}");
    }
}
