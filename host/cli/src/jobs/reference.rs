//! How a user names jobs: `21`, `21-30`, or as in Slurm `20_3` and `20_[1-9,12]` for indexes of
//! array 20. These are also the forms that `hostler jobs` prints.

use std::collections::BTreeSet;
use std::str::FromStr;

use anyhow::bail;
use hostler_api::{Client, Error, Job, JobFilter, MOST_JOBS_PER_USER};
use hostler_core::{JobId, LeaseId};

use super::array::parse_indexes;
use crate::request;

const EXPECTED: &str = "expected jobs like 21, 21-30, or 20_3 and 20_[1-9] for indexes of array 20";

/// One argument, which may list several jobs with commas between them.
#[derive(Clone, Debug, PartialEq)]
pub struct JobRef(Vec<Part>);

#[derive(Clone, Debug, PartialEq)]
enum Part {
    Job(JobId),
    Indexes(JobId, BTreeSet<u32>),
}

impl FromStr for JobRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut listed = 0;
        let mut numbers = |list: &str| match parse_indexes(list) {
            Ok(array) if listed + array.indexes.len() > MOST_JOBS_PER_USER => Err(format!(
                "the ranges of one argument may have at most {MOST_JOBS_PER_USER} jobs"
            )),
            Ok(array) if array.max_running.is_none() => {
                listed += array.indexes.len();
                Ok(array.indexes)
            }
            _ => Err(EXPECTED.to_owned()),
        };
        let mut in_brackets = false;
        let is_separator = |character| {
            in_brackets = character == '[' || in_brackets && character != ']';
            character == ',' && !in_brackets
        };
        let mut parts = Vec::new();
        for part in text.split(is_separator).map(str::trim) {
            match part.split_once('_') {
                Some((array, list)) => {
                    let array = LeaseId(array.parse().or(Err(EXPECTED))?);
                    parts.push(Part::Indexes(array, numbers(list.trim_matches(['[', ']']))?));
                }
                None if part.contains('-') => {
                    parts
                        .extend(numbers(part)?.into_iter().map(|id| Part::Job(LeaseId(id.into()))));
                }
                None => parts.push(Part::Job(LeaseId(request::id(part)?))),
            }
        }
        Ok(Self(parts))
    }
}

pub async fn resolve_all(client: &mut Client, jobs: &[JobRef]) -> anyhow::Result<Vec<JobId>> {
    let mut ids = Vec::new();
    for part in jobs.iter().flat_map(|job| &job.0) {
        let (array, mut missing) = match part {
            Part::Job(id) => {
                ids.push(*id);
                continue;
            }
            Part::Indexes(array, indexes) => (*array, indexes.clone()),
        };
        if missing.len() > 1 {
            let filter = JobFilter { id: Some(array), ..JobFilter::default() };
            let jobs = client.jobs(&filter).await?.into_iter().filter(|it| it.array == Some(array));
            let named = jobs.filter(|job| job.array_index.is_some_and(|it| missing.remove(&it)));
            ids.extend(named.map(|job| job.id));
        }
        // One list may not hold all of a large array.
        for index in missing {
            let filter =
                JobFilter { id: Some(array), array_index: Some(index), ..JobFilter::default() };
            match client.jobs(&filter).await?.pop().filter(|job| job.array == Some(array)) {
                Some(job) => ids.push(job.id),
                None => bail!("there is no array {array} with the index {index}"),
            }
        }
    }
    Ok(ids)
}

/// The job with this id, or one job of the array with this id.
pub async fn find_any(client: &mut Client, id: JobId) -> Result<Option<Job>, Error> {
    let filter = JobFilter { id: Some(id), limit: Some(1), ..JobFilter::default() };
    Ok(client.jobs(&filter).await?.pop())
}

/// Returns `None` for an array.
pub async fn find(client: &mut Client, id: JobId) -> Result<Option<Job>, Error> {
    Ok(find_any(client, id).await?.filter(|job| job.id == id))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_list_of_jobs_prints_can_be_typed_again() {
        let (job, of_20) = (
            |id| Part::Job(LeaseId(id)),
            |it: &[u32]| Part::Indexes(LeaseId(20), it.iter().copied().collect()),
        );
        let parts = vec![job(5), job(7), job(8), of_20(&[1, 2, 9]), of_20(&[3, 4])];
        assert_eq!("5,7-8, 20_[1-2,9],20_3-4".parse(), Ok(JobRef(parts)));
        for bad in ["", "a", "20_", "_3", "9-5", "20_[1,…]", "20_1%2", "-1"] {
            assert!(bad.parse::<JobRef>().is_err(), "{bad}");
        }
    }

    #[test]
    fn fuzzing_gives_a_bounded_number_of_jobs() {
        hostler_test_support::fuzz::run(&["5,7-8, 20_[1-2,9],20_3-4", "1-400"], |mutant| {
            let Ok(JobRef(parts)) = mutant.text().parse() else { return false };
            let size = |part: &Part| match part {
                Part::Job(_) => 1,
                Part::Indexes(_, indexes) => indexes.len(),
            };
            assert!(
                parts.iter().map(size).sum::<usize>() <= MOST_JOBS_PER_USER + mutant.bytes.len()
            );
            true
        });
    }

    #[test]
    fn many_long_ranges_are_refused_before_they_fill_the_memory() {
        for range in ["1-40000", "7_[1-40000]"] {
            let refusal = [range; 10_000].join(",").parse::<JobRef>().unwrap_err();
            assert!(refusal.contains("at most 50000 jobs"), "{refusal}");
        }
    }
}
