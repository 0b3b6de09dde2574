//! How a user names a job: `21`, or `20_3` for index 3 of array 20, as in Slurm.

use std::str::FromStr;

use anyhow::Context;
use hostler_api::{Client, JobFilter};
use hostler_core::{JobId, LeaseId};

use crate::request;

#[derive(Clone, Copy, Debug)]
pub struct JobRef {
    id: JobId,
    array_index: Option<u32>,
}

impl FromStr for JobRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((array, index)) = text.split_once('_') else {
            return Ok(Self { id: LeaseId(request::id(text)?), array_index: None });
        };
        let expected = |_| "expected a job like 21, or 20_3 for index 3 of array 20".to_owned();
        let array_index = Some(index.trim().parse().map_err(expected)?);
        Ok(Self { id: LeaseId(array.trim().parse().map_err(expected)?), array_index })
    }
}

impl JobRef {
    pub async fn resolve(self, client: &mut Client) -> anyhow::Result<JobId> {
        let Self { id, array_index } = self;
        let Some(index) = array_index else { return Ok(id) };
        let filter = JobFilter { id: Some(id), array_index, ..JobFilter::default() };
        let job = client.jobs(&filter).await?.pop();
        Ok(job.with_context(|| format!("there is no array {id} with the index {index}"))?.id)
    }
}

pub async fn resolve_all(client: &mut Client, jobs: &[JobRef]) -> anyhow::Result<Vec<JobId>> {
    let mut ids = Vec::new();
    for job in jobs {
        ids.push(job.resolve(client).await?);
    }
    Ok(ids)
}
