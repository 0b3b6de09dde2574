//! `hostler jobs`.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use hostler_api::{Job, JobFilter, MOST_JOBS_LISTED};
use hostler_core::{DeviceId, JobState, bytes, span};

use super::reference::{JobRef, resolve_all};
use super::{runner, words};
use crate::connection::Socket;
use crate::output::{self, joined_or_dash, note, or_dash};
use crate::{describe, usage, waiting};

const RECENT: Duration = Duration::from_hours(7 * 24);
/// How many lines of jobs that have ended the table shows, unless the flags select them.
const MOST_ENDED_LINES: usize = 30;
/// Up to this many jobs of one sweep get a line each, if they differ in their devices or results.
const MOST_LISTED_SINGLY: usize = 16;
/// The same for jobs whose lines would all say the same, such as waiting ones.
const MOST_REPEATED: usize = 3;

#[derive(Args)]
pub struct Flags {
    /// Show these jobs in full, or each job of these arrays
    #[arg(value_name = "JOB")]
    jobs: Vec<JobRef>,
    /// Show every user's jobs, however long ago they ended
    #[arg(long, short)]
    all: bool,
    /// Show this user's jobs [default: your own]
    #[arg(long, short, value_name = "USER")]
    user: Option<String>,
    /// Show only the jobs in this state; repeat it or use commas
    #[arg(long, value_name = "STATE", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(JobState::ALL.iter().map(|it| it.word()))
        .map(|word| word.to_lowercase()))]
    state: Vec<String>,
    /// Show only the jobs with this name
    #[arg(long, value_name = "TEXT")]
    name: Option<String>,
    /// Leave out the jobs that had ended by then: a time ago like 12h, or a UTC date like
    /// 2030-01-31 [default: 7d]
    #[arg(long, value_name = "WHEN", value_parser = usage::parse_time)]
    since: Option<SystemTime>,
    /// Leave out the jobs that were submitted after then
    #[arg(long, value_name = "WHEN", value_parser = usage::parse_time)]
    until: Option<SystemTime>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

type Labels = BTreeMap<DeviceId, String>;

pub async fn jobs(flags: &Flags, socket: &Socket) -> anyhow::Result<()> {
    let mut client = socket.client();
    let ids = resolve_all(&mut client, &flags.jobs).await?;
    runner::revive_quietly(socket).await;
    let filter = flags.filter();
    let mut jobs = if ids.is_empty() { client.jobs(&filter).await? } else { Vec::new() };
    for &id in &ids {
        let found = client.jobs(&JobFilter { id: Some(id), ..filter.clone() }).await?;
        if found.is_empty() {
            // This fails for an unknown job, and not for one that the other flags leave out.
            client.progress(id, Duration::ZERO).await?;
        }
        jobs.extend(found);
    }
    let ended = jobs.iter().filter(|job| job.state.is_over()).count();
    if ended.max(jobs.len() - ended) >= MOST_JOBS_LISTED as usize {
        note(format!(
            "the list stops at {MOST_JOBS_LISTED} jobs; narrow it with --state or --until"
        ));
    }
    if flags.json {
        return output::json(&jobs);
    }
    let devices = client.devices().await?;
    if devices.iter().any(|device| device.simulated) {
        note("this node is simulated");
    }
    let labels = Labels::from_iter(devices.into_iter().map(|it| (it.id, it.label)));
    match &jobs[..] {
        [] => {
            let is_recent = filter.since_ms.is_some() && flags.since.is_none();
            note(format!(
                "there is no such job{}",
                if is_recent { " in the last week" } else { "" }
            ));
            Ok(())
        }
        [job] if ids == [job.id] => output::print(&details(job, &labels)?),
        _ => output::print(&flags.table(&jobs, &labels)?),
    }
}

impl Flags {
    fn filter(&self) -> JobFilter {
        let is_usual = !self.all && self.jobs.is_empty();
        let own = is_usual.then(|| rustix::process::geteuid().as_raw().to_string());
        let recent = self.until.unwrap_or_else(SystemTime::now).checked_sub(RECENT);
        let millis =
            |time: SystemTime| waiting::millis(time.duration_since(UNIX_EPOCH).unwrap_or_default());
        JobFilter {
            user: self.user.clone().or(own),
            name: self.name.clone(),
            state: (!self.state.is_empty()).then(|| self.state.join(",")),
            since_ms: self.since.or(if is_usual { recent } else { None }).map(millis),
            until_ms: self.until.map(millis),
            ..JobFilter::default()
        }
    }

    fn table(&self, jobs: &[Job], labels: &Labels) -> anyhow::Result<String> {
        let lists_each = !self.jobs.is_empty() || !self.state.is_empty();
        let mut lines =
            if lists_each { jobs.iter().map(|job| vec![job]).collect() } else { grouped(jobs) };
        // The jobs that have ended come first, so that the live ones are nearest the prompt.
        lines.sort_by_key(|line| (!line[0].state.is_over(), line[0].id));
        let ended = lines.iter().filter(|line| line[0].state.is_over()).count();
        let shows_all = lists_each || self.all || self.since.is_some() || self.name.is_some();
        let hidden = if shows_all { 0 } else { ended.saturating_sub(MOST_ENDED_LINES) };
        if hidden > 0 {
            let count = lines[..hidden].iter().map(Vec::len).sum();
            note(format!("`--since 7d` also shows {} before these", output::counted(count, "job")));
        }
        let heading =
            ["ID", "NAME", "USER", "STATE", "DEVICES", "WAITED", "RAN", "USE", "MEMORY", "NOTE"];
        output::table(heading, lines[hidden..].iter().map(|line| row(line, labels)))
    }
}

/// Puts the jobs of one sweep that are in one state on one line, if there are many.
fn grouped(jobs: &[Job]) -> Vec<Vec<&Job>> {
    let mut groups = BTreeMap::<_, Vec<&Job>>::new();
    for job in jobs {
        let key = (job.array, job.uid, &job.name, &job.request, job.state.word(), terms(job));
        groups.entry(key).or_default().push(job);
    }
    let lines = groups.into_values().flat_map(|group| {
        let are_alike = match group[0].state {
            JobState::Waiting | JobState::Held | JobState::Cancelled => true,
            JobState::Succeeded => group[0].array.is_some(),
            _ => false,
        };
        let stays_apart = group.len() <= if are_alike { MOST_REPEATED } else { MOST_LISTED_SINGLY };
        if stays_apart { group.into_iter().map(|job| vec![job]).collect() } else { vec![group] }
    });
    lines.collect()
}

fn row(jobs: &[&Job], labels: &Labels) -> [String; 10] {
    let job = jobs[0];
    let numbers = jobs.iter().map(|it| it.array_index.map_or(it.id.0, u64::from));
    let id = match (jobs.len(), job.array, words::ranges(&Vec::from_iter(numbers))) {
        (1, ..) => words::id(job),
        (_, Some(array), indexes) => format!("{array}_[{indexes}]"),
        (_, None, ids) => ids,
    };
    let (state, devices) = match jobs.len() {
        1 => (job.state.to_string(), devices(job, labels)),
        count => (format!("{count} {}", job.state), format!("{} each", wants(job, labels))),
    };
    let longest = |time: fn(&Job) -> Option<Duration>| jobs.iter().filter_map(|it| time(it)).max();
    let uses = Vec::from_iter(jobs.iter().filter_map(|job| job.utilisation));
    let mean_use = (!uses.is_empty()).then(|| uses.iter().sum::<f64>() / uses.len() as f64);
    [
        id,
        job.name.clone(),
        job.user.clone(),
        state,
        devices,
        or_dash(longest(waited).map(span)),
        or_dash(longest(ran).map(span)),
        or_dash(mean_use.map(percent)),
        or_dash(jobs.iter().filter_map(|job| job.peak_memory).max().map(bytes)),
        match jobs.iter().all(|it| it.reason == job.reason) || !job.state.is_over() {
            true => note_of(jobs),
            false => format!("{}: {}", words::id(job), job.reason),
        },
    ]
}

/// The first job's remark, and what sets these jobs apart.
fn note_of(jobs: &[&Job]) -> String {
    let times = jobs.iter().map(|job| job.preemptions).sum();
    // The state of a job that ended by its only preemption says as much.
    let is_told = jobs[0].state == JobState::Preempted && times as usize == jobs.len();
    let preempted = match times {
        _ if times == 0 || is_told => None,
        1 => Some("preempted once".into()),
        _ => Some(format!("preempted {times} times")),
    };
    let parts = [remark(jobs[0])].into_iter().chain(terms(jobs[0])).chain(preempted);
    Vec::from_iter(parts.filter(|part| !part.is_empty())).join("; ")
}

/// The terms that can still affect a job.
fn terms(job: &Job) -> Vec<String> {
    match job.state {
        JobState::Waiting | JobState::Held => {
            describe::terms(job.preemptible, job.priority, job.front)
        }
        JobState::Running => describe::terms(job.preemptible, 0, false),
        _ => Vec::new(),
    }
}

fn remark(job: &Job) -> String {
    match job.state {
        JobState::Waiting => match (start(job), &job.no_estimate) {
            (Some(start), _) => format!("starts {start}"),
            (None, Some(why)) if !job.reason.starts_with(why) => {
                format!("no estimate, because {why}")
            }
            (None, _) => job.reason.clone(),
        },
        JobState::Running | JobState::Succeeded if job.attempts > 1 => {
            format!("attempt {}", job.attempts)
        }
        JobState::Running | JobState::Succeeded => String::new(),
        _ => job.reason.clone(),
    }
}

fn start(job: &Job) -> Option<String> {
    let left = job.estimated_start?.duration_since(SystemTime::now()).unwrap_or_default().as_secs();
    Some(if left == 0 {
        "now".into()
    } else {
        format!("in about {}", span(Duration::from_secs(left)))
    })
}

fn details(job: &Job, labels: &Labels) -> anyhow::Result<String> {
    let stamp = |time| format!("{} ({} ago)", crate::local_time::show(time), describe::since(time));
    let quoted = |word: &String| shlex::try_quote(word).map_or_else(|_| word.clone(), Into::into);
    let exit = match (job.exit_code, job.signal) {
        (_, Some(signal)) => Some(format!("signal {signal}")),
        (Some(code), _) => Some(format!("code {code}")),
        _ => (job.state.is_over() && job.started.is_some()).then(|| "unknown".into()),
    };
    let no_estimate = job.no_estimate.as_ref().map(|why| format!("none, because {why}"));
    let terms = describe::terms(job.preemptible, job.priority, job.front);
    let fields = [
        (
            "Job",
            Some(
                job.array
                    .map_or(job.id.to_string(), |_| format!("{} ({})", job.id, words::id(job))),
            ),
        ),
        ("Name", Some(job.name.clone())),
        ("User", Some(job.user.clone())),
        ("State", Some(job.state.to_string())),
        ("Reason", Some(job.reason.clone())),
        ("Exit", exit),
        ("Command", job.command.as_ref().map(|it| Vec::from_iter(it.iter().map(quoted)).join(" "))),
        ("Output", job.output.clone()),
        ("Queue", Some(job.queue.clone())),
        ("Devices", Some(devices(job, labels))),
        ("Time limit", job.time_ms.map(|it| span(Duration::from_millis(it)))),
        ("Terms", (!terms.is_empty()).then(|| terms.join(", "))),
        ("Preemptions", (job.preemptions > 0).then(|| job.preemptions.to_string())),
        ("Attempts", (job.attempts > 1).then(|| job.attempts.to_string())),
        ("Submitted", Some(stamp(job.created))),
        ("Estimated start", start(job).or(no_estimate)),
        ("Started", job.started.map(stamp)),
        ("Ended", job.ended.map(stamp)),
        ("Waited", waited(job).map(span)),
        ("Ran", ran(job).map(span)),
        ("Mean use", job.utilisation.map(percent)),
        ("Peak memory", job.peak_memory.map(bytes)),
    ];
    output::aligned(fields.into_iter().filter_map(|(name, it)| Some(vec![format!("{name}:"), it?])))
}

fn wants(job: &Job, labels: &Labels) -> String {
    job.request.labelled(|id| Some((0, labels.get(id)?.clone())))
}

/// What it has or had, or else what it asks for.
fn devices(job: &Job, labels: &Labels) -> String {
    if job.started.is_none() {
        return wants(job, labels);
    }
    let mut last_kind = None;
    let label = |id: &DeviceId| match labels.get(id).and_then(|label| label.rsplit_once(' ')) {
        Some((kind, index)) if last_kind.replace(kind) == Some(kind) => index.to_owned(),
        _ => labels.get(id).cloned().unwrap_or_else(|| id.to_string()),
    };
    joined_or_dash(job.devices.iter().map(label), ",")
}

fn between(from: SystemTime, to: Option<SystemTime>) -> Duration {
    let time = to.unwrap_or_else(SystemTime::now).duration_since(from).unwrap_or_default();
    Duration::from_secs(time.as_secs())
}

fn waited(job: &Job) -> Option<Duration> {
    Some(between(job.created, job.started.or(job.ended)))
}

fn ran(job: &Job) -> Option<Duration> {
    Some(between(job.started?, job.ended))
}

fn percent(fraction: f64) -> String {
    format!("{:.0}%", 100.0 * fraction)
}
