//! `hostler submit`: saves a command for the user's runner, and has the daemon queue it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use clap::{ArgGroup, Args};
use hostler_api::{Client, Code, Error, NewJobs, Submitted, output_path};
use hostler_core::span;

use super::array::{self, Indexes};
use super::reference::{JobRef, resolve_all};
use super::runner::{self, Settings, Spool, Spooled};
use super::{JobFlags, notify};
use crate::command::{require_one_word, require_program, shown_command};
use crate::connection::{RetryingClient, Socket};
use crate::output::{self, note};
use crate::{request, waiting};

#[derive(Args)]
#[group(skip)]
#[command(
    group(ArgGroup::new(request::REQUIRED_GROUP).required(true).multiple(true)),
    after_help = "It prints the id of the job or the array. The job runs later in this folder, with \
                  this environment, and goes on after you log out."
)]
pub struct Flags {
    #[command(flatten)]
    request: request::Flags,
    #[command(flatten)]
    job: JobFlags,
    /// Run the command once for each index, which is in HOSTLER_ARRAY_INDEX; 0-99%4 is a hundred
    /// jobs, four at a time
    #[arg(long, value_name = "INDEXES", value_parser = array::parse_indexes)]
    array: Option<Indexes>,
    /// Run a job for each line of this file: a shell command, or more arguments for COMMAND
    #[arg(long, value_name = "FILE", conflicts_with = "array")]
    lines: Option<PathBuf>,
    /// Run at most this many jobs of the array at a time
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_running: Option<u32>,
    /// Start only once this job or array has succeeded; repeat it or use commas
    #[arg(long, value_name = "JOB")]
    after: Vec<JobRef>,
    /// Start only once this job or array has ended, in any way; repeat it or use commas
    #[arg(long, value_name = "JOB")]
    after_any: Vec<JobRef>,
    /// Run a job that fails up to this many more times
    #[arg(long, value_name = "N", default_value_t = 0)]
    retries: u32,
    /// Do not start before `hostler resume`
    #[arg(long)]
    hold: bool,
    /// Append the output to this file, where %j is the job's id, %A the array's, %a the index and %x
    /// the name [default: hostler-%j.out, or hostler-%A_%a.out in an array]
    #[arg(long, short, value_name = "PATH")]
    output: Option<String>,
    #[command(flatten)]
    notify: notify::Flags,
    /// Say what was submitted, and where its output goes
    #[arg(long, short)]
    verbose: bool,
    /// The command and its arguments
    #[arg(value_name = "COMMAND", required_unless_present = "lines", trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub async fn submit(flags: &Flags, socket: &Socket) -> anyhow::Result<()> {
    let lines = flags.lines.as_deref().map(array::read_lines).transpose()?.unwrap_or_default();
    let folder = std::env::current_dir().context("cannot find the current folder")?;
    let mut new = flags.request(&lines, &folder)?;
    if let Some(program) = flags.command.first() {
        require_one_word(program)?;
        require_program(program)?;
        crate::launchers::warn(&flags.command);
    }
    let mut client = socket.client();
    new.after = resolve_all(&mut client, &flags.after).await?;
    new.after_any = resolve_all(&mut client, &flags.after_any).await?;
    let spooled = Spooled {
        command: flags.command.clone(),
        lines,
        name: new.name.clone(),
        output: new.output.clone(),
        bind_cpus: flags.job.bind_cpus,
        notify: flags.notify.notifier()?,
        settings: Settings::of_this_process(folder, &socket.path()),
    };
    spooled.check_lines()?;
    let spool = Spool::for_this_process(&socket.path())?;
    (new.runner, new.key) = (spool.runner(), spool.add(&spooled)?);

    let submitted = send(client, &spool, &new).await?;
    if let Err(error) = output::print(&format!("{}\n", submitted.id)) {
        output::warning(&format!(
            "job {} is queued, but its id cannot be printed: {error}",
            submitted.id
        ));
    }
    describe(flags, &new, &submitted);
    // The job is queued whatever happens here, so a script must not take it for refused.
    if let Err(error) = runner::ensure(&spool, socket).await {
        output::warning(&format!(
            "{error:#}\n  help: the job waits until `hostler runner` succeeds"
        ));
    }
    Ok(())
}

/// Removes the submission's file if it is certain that the daemon has not queued it.
async fn send(client: Client, spool: &Spool, new: &NewJobs) -> anyhow::Result<Submitted> {
    let may_be_queued = Cell::new(false);
    let submit = async |client: &mut Client| {
        let answer = client.submit(new).await;
        match &answer {
            Err(Error::Unreachable { .. }) => {}
            Err(Error::Refused(refusal)) if refusal.code != Code::Failed => {}
            _ => may_be_queued.set(true),
        }
        answer
    };
    match RetryingClient::new(client).send(submit).await {
        Err(error) if may_be_queued.get() => {
            bail!(
                "{error}\n  help: the job may be queued even so; see `hostler jobs` before you repeat this"
            )
        }
        answer => Ok(answer.inspect_err(|_| spool.remove(&new.key))?),
    }
}

impl Flags {
    fn request(&self, lines: &BTreeMap<u32, String>, folder: &Path) -> anyhow::Result<NewJobs> {
        let (array, limit) = match &self.array {
            Some(array) => (Vec::from_iter(array.indexes.iter().copied()), array.max_running),
            None => (lines.keys().copied().collect(), None),
        };
        if array.is_empty() && self.max_running.is_some() {
            bail!("--max-running limits an array, so it needs --array or --lines");
        }
        if limit.zip(self.max_running).is_some_and(|(one, other)| one != other) {
            bail!("--array and --max-running give different limits; give only one");
        }
        let name = match &self.lines {
            Some(file) if self.command.is_empty() => self.job.name_of(&[file.into()]),
            _ => self.job.name_of(&self.command),
        };
        let usual = if array.is_empty() { "hostler-%j.out" } else { "hostler-%A_%a.out" };
        Ok(NewJobs {
            time_ms: self.job.time.map(waiting::millis),
            command: shown_command(&self.command),
            lines: lines.values().cloned().collect(),
            output: output_pattern(self.output.as_deref().unwrap_or(usual), &name, folder)?,
            max_running: limit.or(self.max_running),
            retries: self.retries,
            hold: self.hold,
            array,
            name,
            ..self.job.add_to(self.request.spec()?).into()
        })
    }
}

/// Makes a pattern absolute, and fills in what is known already.
fn output_pattern(pattern: &str, name: &str, folder: &Path) -> anyhow::Result<String> {
    let literal = |text: &str| text.replace('%', "%%");
    let (mut filled, mut characters) = (String::new(), pattern.chars());
    while let Some(character) = characters.next() {
        match (character, if character == '%' { characters.next() } else { None }) {
            ('%', Some('x')) => filled += &literal(&name.replace('/', "_")),
            ('%', Some(field @ ('j' | 'A' | 'a' | '%'))) => filled.extend(['%', field]),
            ('%', _) => bail!("--output knows %j, %A, %a and %x; write %% for a percent sign"),
            _ => filled.push(character),
        }
    }
    // The shell leaves the tilde in `--output=~/logs` and inside quotes.
    if let Some(rest) = filled.strip_prefix("~/") {
        let home = std::env::home_dir().context("--output starts with ~, but HOME is not set")?;
        filled = format!("{}/{rest}", literal(&home.to_string_lossy()));
    }
    if filled.is_empty() || filled.ends_with('/') || folder.join(&filled).is_dir() {
        bail!("--output needs the path of a file, like logs/%j.out");
    }
    if filled.starts_with('/') {
        return Ok(filled);
    }
    let why = "the current folder's name is not UTF-8, so give --output an absolute path";
    Ok(format!("{}/{filled}", literal(folder.to_str().context(why)?.trim_end_matches('/'))))
}

fn describe(flags: &Flags, new: &NewJobs, submitted: &Submitted) {
    let Submitted { id, jobs, time_ms, admission, simulated } = submitted;
    if *simulated {
        note("this node is simulated");
    }
    admission.iter().for_each(note);
    if let Some(limit) = time_ms.filter(|_| *time_ms != new.time_ms || flags.verbose) {
        note(format!("the time limit is {}", span(Duration::from_millis(limit))));
    }
    if flags.verbose && new.array.is_empty() {
        note(format!("job {id} writes to {}", output_path(&new.output, *id, *id, None)));
    } else if flags.verbose {
        note(format!(
            "array {id} has {}, which write to {}",
            output::counted(*jobs as usize, "job"),
            new.output
        ));
    }
}

#[cfg(test)]
mod tests {
    use hostler_core::LeaseId;

    use super::*;

    #[test]
    fn only_the_pattern_itself_can_have_fields() {
        let pattern = output_pattern("logs/%x-%a%%.out", "a/%j", Path::new("/100%a")).unwrap();
        let path = output_path(&pattern, LeaseId(5), LeaseId(4), Some(7));
        assert_eq!(path, "/100%a/logs/a_%j-7%.out");
        for bad in ["%N.out", "50%", "logs/", ""] {
            assert!(output_pattern(bad, "a", Path::new("/")).is_err(), "{bad}");
        }
    }
}
