//! The words in which several commands describe jobs.

use hostler_api::{Job, Progress};
use hostler_core::{JobId, JobState, and_list};

/// Like `98 succeeded and 2 failed`.
pub fn counts(progress: &Progress) -> String {
    let count = |state: &JobState| Some(format!("{} {state}", progress.states.get(state.word())?));
    and_list(JobState::ALL.iter().filter_map(count))
}

/// Says how a job or an array ended. `job` is the job itself, unless it is an array.
pub fn ending(id: JobId, name: &str, progress: &Progress, job: Option<&Job>) -> String {
    let Some(job) = job else {
        return format!("array {id} ({name}) has ended: {}", counts(progress));
    };
    let how = match job.state {
        JobState::Succeeded => return format!("job {id} ({name}) has succeeded"),
        JobState::Failed => "has failed",
        JobState::Cancelled => "was cancelled",
        _ => "has ended",
    };
    format!("job {id} ({name}) {how}: {}", job.reason)
}

/// The form in which a user can type it again: `21`, or `20_3` in an array.
pub fn id(job: &Job) -> String {
    match job.array.zip(job.array_index) {
        Some((array, index)) => format!("{array}_{index}"),
        None => job.id.to_string(),
    }
}

/// Like `1-3,7`, and cut short after a few ranges.
pub fn ranges(numbers: &[u64]) -> String {
    const MOST: usize = 4;
    let ranges = numbers.chunk_by(|a, b| a + 1 == *b).map(|range| match range {
        [first, .., last] => format!("{first}-{last}"),
        _ => range[0].to_string(),
    });
    crate::output::truncated(ranges, MOST, |_| "…".into()).join(",")
}
