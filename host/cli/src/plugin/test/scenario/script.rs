//! Reads a scenario's file. Each line is a command, split into words as a shell would.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use clap::{Args, Parser, Subcommand, ValueEnum};
use hostler_api::SimFault;
use hostler_core::partitions::Layout;
use hostler_core::{Condition, Remedy, and_list, duration};
use jiff::civil::DateTime;

use crate::request;

const MAX_BYTES: u64 = 1 << 20;
/// The parts of the configuration that a scenario follows.
const SETTABLE: [&str; 6] =
    ["plugins.", "health.", "discovery.interval", "queues.", "scheduling.", "sharing."];

pub struct Script {
    pub file: PathBuf,
    pub node: Option<(usize, String)>,
    /// In UTC, which is the node's time zone.
    pub starts: Option<DateTime>,
    /// The `set` lines as a configuration file, in which each has the same line number as here.
    pub config: String,
    pub lines: Vec<Line>,
}

pub struct Line {
    pub number: usize,
    pub text: String,
    pub command: Command,
}

#[derive(Parser)]
#[command(name = "", no_binary_name = true, disable_help_flag = true)]
#[command(disable_help_subcommand = true, arg_required_else_help = false)]
pub enum Command {
    Node {
        node: String,
    },
    Set {
        line: String,
    },
    Starts {
        date: jiff::civil::Date,
        time: jiff::civil::Time,
    },
    Log {
        line: String,
    },
    Write(FileChange),
    Fault {
        device: String,
        fault: SimFault,
    },
    /// What the hardware does when it is next reset.
    #[command(subcommand, arg_required_else_help = false)]
    OnReset(Effect),
    /// What the hardware does at a plugin's next write or ioctl.
    #[command(subcommand, arg_required_else_help = false)]
    OnAction(Effect),
    Wait {
        #[arg(value_parser = duration::parse)]
        time: Duration,
    },
    Clear {
        device: String,
    },
    Reset {
        device: String,
    },
    Partition {
        device: String,
        layout: Layout,
    },
    Run(Box<Run>),
    End {
        job: String,
    },
    #[command(subcommand, arg_required_else_help = false)]
    Expect(Expectation),
}

#[derive(Args, Clone)]
pub struct FileChange {
    pub path: String,
    #[arg(allow_hyphen_values = true)]
    pub value: String,
}

#[derive(Subcommand)]
pub enum Effect {
    Write(FileChange),
}

#[derive(Args)]
pub struct Run {
    pub job: String,
    #[arg(long, default_value = "alice")]
    pub user: String,
    #[arg(long, value_delimiter = ',')]
    pub group: Vec<String>,
    #[arg(long)]
    pub admin: bool,
    #[arg(long, value_parser = duration::parse)]
    pub time: Option<Duration>,
    #[command(flatten)]
    pub request: request::Flags,
}

#[derive(Subcommand)]
pub enum Expectation {
    Devices {
        count: usize,
    },
    Device {
        device: String,
        #[arg(value_parser = |text: &str| one_of(Condition::ALL, text))]
        health: Condition,
        #[arg(long, value_parser = |text: &str| one_of(Remedy::ALL, text))]
        remedy: Option<Remedy>,
        #[arg(long)]
        reason: Option<String>,
    },
    Reading {
        device: String,
        name: String,
        #[arg(allow_negative_numbers = true)]
        value: f64,
    },
    Event {
        device: String,
        text: String,
    },
    Job(JobExpectation),
    #[command(subcommand, arg_required_else_help = false)]
    Step(StepPattern),
    NoOtherSteps,
    Failure {
        text: String,
    },
}

#[derive(Args)]
pub struct JobExpectation {
    pub job: String,
    pub state: JobState,
    #[arg(long, value_delimiter = ',')]
    pub on: Vec<String>,
    #[arg(long)]
    pub queue: Option<String>,
    #[arg(long, value_parser = duration::parse)]
    pub time: Option<Duration>,
    #[arg(long)]
    pub reason: Option<String>,
    #[arg(long, value_parser = request::pair::<String>)]
    pub variable: Vec<(String, String)>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum JobState {
    Refused,
    Waiting,
    Running,
    Ended,
}

impl Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.pad(value.get_name()))
    }
}

#[derive(Subcommand)]
pub enum StepPattern {
    Prepare(Devices),
    CleanUp(Devices),
    Reset(Devices),
    SetSplit {
        card: String,
        #[arg(action = clap::ArgAction::Set)]
        split: bool,
    },
    Create(PartPattern),
    Remove(PartPattern),
    Write {
        device: String,
        name: String,
        #[arg(allow_hyphen_values = true)]
        value: String,
    },
    Ioctl {
        device: String,
        name: String,
        hex: Option<String>,
    },
    Program {
        #[arg(required = true, allow_hyphen_values = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
}

#[derive(Args)]
pub struct Devices {
    #[arg(required = true, value_delimiter = ',')]
    pub devices: Vec<String>,
}

#[derive(Args)]
pub struct PartPattern {
    pub card: String,
    pub profile: String,
    pub start: Option<u32>,
}

fn one_of<T: Copy + Display>(all: &[T], text: &str) -> Result<T, String> {
    let found = all.iter().copied().find(|word| word.to_string() == text);
    found.ok_or_else(|| format!("the choices are {}", and_list(all)))
}

impl Script {
    pub fn read(file: &Path) -> anyhow::Result<Self> {
        let (shown, mut bytes) = (file.display(), Vec::new());
        let read = File::open(file).and_then(|it| it.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        read.with_context(|| format!("cannot read {shown}"))?;
        ensure!(bytes.len() as u64 <= MAX_BYTES, "{shown} has more than 1 MiB");
        Self::parse(file, &encoding_rs::UTF_8.decode(&bytes).0)
    }

    fn parse(file: &Path, text: &str) -> anyhow::Result<Self> {
        let mut script = Self {
            file: file.into(),
            node: None,
            starts: None,
            config: String::new(),
            lines: Vec::new(),
        };
        // Text that was copied from a web page has no-break spaces.
        let text = text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ");
        for (number, text) in (1..).zip(text.lines().map(str::trim)) {
            if !text.is_empty() && !text.starts_with('#') {
                script.add(number, text).with_context(|| script.place(number))?;
            }
            script.config.push('\n');
        }
        ensure!(
            script.lines.iter().any(|line| matches!(line.command, Command::Expect(_))),
            "{} expects nothing, so it could not fail\n  \
             help: add a line like `expect device 0 healthy`",
            file.display()
        );
        Ok(script)
    }

    /// Like `tests/heal.scenario:7`.
    pub fn place(&self, number: usize) -> String {
        format!("{}:{number}", self.file.display())
    }

    fn add(&mut self, number: usize, text: &str) -> anyhow::Result<()> {
        match command(text)? {
            Command::Node { .. } | Command::Set { .. } | Command::Starts { .. }
                if !self.lines.is_empty() =>
            {
                bail!(
                    "`node`, `set` and `starts` describe the beginning; move this line to the top"
                )
            }
            Command::Node { node } => {
                ensure!(self.node.replace((number, node)).is_none(), "the node is named twice");
            }
            Command::Starts { date, time } => {
                ensure!((1970..=9000).contains(&date.year()), "the year must be from 1970 to 9000");
                let earlier = self.starts.replace(date.to_datetime(time));
                ensure!(earlier.is_none(), "the start is given twice");
            }
            Command::Set { line } => {
                ensure!(
                    SETTABLE.iter().any(|start| line.starts_with(start)),
                    "a scenario can set only keys that start with {}\n  \
                     help: write the key in full, like `set health.interval = \"1m\"`",
                    and_list(SETTABLE.map(|start| format!("`{start}`")))
                );
                self.config += &line;
            }
            command => self.lines.push(Line { number, text: text.into(), command }),
        }
        Ok(())
    }
}

fn command(text: &str) -> anyhow::Result<Command> {
    match text.split_once(char::is_whitespace).map(|(verb, rest)| (verb, rest.trim_start())) {
        Some(("set", line)) => return Ok(Command::Set { line: line.into() }),
        // A kernel line may have quotes and `#` of its own, so it needs none around it.
        Some(("log", line)) => {
            let within = |quote| line.strip_prefix(quote)?.strip_suffix(quote);
            let line = within('"').or_else(|| within('\'')).unwrap_or(line);
            return Ok(Command::Log { line: line.into() });
        }
        _ => {}
    }
    let words = shlex::split(text).context("a quote is not closed")?;
    let is_curly = |word: &String| word.starts_with(['“', '„', '‘']);
    ensure!(!words.iter().any(is_curly), "it has curly quotes; write \" or ' instead");
    Command::try_parse_from(words).map_err(|error| {
        let message = error.to_string();
        let lines = message.lines().map(str::trim).filter(|line| !line.is_empty());
        let lines = lines.take_while(|it| !it.starts_with("Usage:") && !it.starts_with("For more"));
        let message = Vec::from_iter(lines).join("\n  ").replace("subcommand", "command");
        anyhow!(
            "{}\n  help: docs/plugin-authors/scenarios.md lists the commands",
            message.trim_start_matches("error: ")
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const END: &str = "expect devices 1";

    fn parse(text: &str) -> Result<Script, String> {
        Script::parse("s".as_ref(), text).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn log_line_is_taken_as_it_is_unless_it_is_wholly_in_quotes() {
        let said = "acme #1: can't  reset";
        for typed in [said.into(), format!("\"{said}\""), format!("  '{said}' ")] {
            let script = parse(&format!("log\t{typed}\r\n{END}")).unwrap();
            assert!(matches!(&script.lines[0].command, Command::Log { line } if line == said));
        }
    }

    #[test]
    fn settings_keep_their_line_numbers() {
        let script =
            parse(&format!("# A comment\nnode a\nset health.evict = true\n{END}")).unwrap();
        assert_eq!(script.config, "\n\nhealth.evict = true\n\n");
    }

    #[test]
    fn each_mistake_names_its_line() {
        for (line, problem) in [
            ("expct devices 1", "'expect'"),
            ("expect", "requires a command"),
            ("expect device 0 broken", "healthy, unknown, degraded and unhealthy"),
            ("expect device 0", "<HEALTH>"),
            ("expect failure 'open", "a quote is not closed"),
            ("expect failure “it broke”", "curly quotes"),
            ("wait 10", "needs a unit"),
            ("run a --gpus x", "whole number"),
            ("set cache-dir = '/tmp'", "can set only keys"),
            ("node other", "named twice"),
            ("starts 05/01/2026 12:00", "<DATE>"),
        ] {
            let error = parse(&format!("node a\n\n{line}\n{END}")).err().unwrap();
            assert!(error.starts_with("s:3: ") && error.contains(problem), "{error}");
        }
        assert!(parse(&format!("{END}\nnode a")).err().unwrap().contains("to the top"));
    }

    #[test]
    fn scenario_that_expects_nothing_is_refused() {
        for text in ["", "# expect devices 1", "node a\nwait 1m"] {
            assert!(parse(text).err().unwrap().starts_with("s expects nothing"), "{text}");
        }
    }

    #[test]
    fn fuzzing_gives_settings_on_their_own_lines_or_an_error_that_names_the_file() {
        let scenario = "node a\nset health.evict = true\nlog acme: fell off\nwait 30s\n\
                        write /sys/a \"In reset\"\nexpect reading 0 resets 1\n\
                        expect device 0 unhealthy --remedy time --reason fell\n";
        hostler_test_support::fuzz::run(&[scenario], |mutant| match parse(&mutant.text()) {
            Ok(script) => {
                let settings = Vec::from_iter(script.config.lines());
                assert!(script.lines.iter().all(|line| settings[line.number - 1].is_empty()));
                true
            }
            Err(error) => {
                assert!(error.starts_with("s:") || error.starts_with("s expects"), "{error}");
                false
            }
        });
    }
}
