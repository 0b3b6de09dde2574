//! Submitting jobs, and reading what became of them.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use hostler_api::Job;
use hostler_core::JobState;

use super::{Rig, until};

impl Rig {
    /// Makes the folders `homes` and `work`, in which every user can write.
    pub fn share_folders(&mut self) -> &mut Self {
        for folder in ["homes", "work"].map(|name| self.path(name)) {
            fs::create_dir_all(&folder).unwrap();
            fs::set_permissions(folder, Permissions::from_mode(0o1777)).unwrap();
        }
        self
    }

    /// Runs `hostler submit`, and returns the id that it prints.
    #[track_caller]
    pub fn batch(&self, arguments: &str) -> u64 {
        self.hostler(&format!("submit {arguments}")).succeeded().stdout.trim_end().parse().unwrap()
    }

    /// A job, or the jobs of an array. Unlike `hostler jobs`, this starts no runner.
    #[track_caller]
    pub fn jobs_of(&self, id: u64) -> Vec<Job> {
        serde_json::from_value(self.http("GET", &format!("/v1/jobs?id={id}"), "").1).unwrap()
    }

    #[track_caller]
    pub fn job_in(&self, id: u64, state: JobState) -> Job {
        until(&format!("job {id} is {state}"), || {
            self.jobs_of(id).pop().filter(|it| it.state == state)
        })
    }

    /// Waits until a file has this many lines, and returns them.
    #[track_caller]
    pub fn lines_of(&self, file: &str, count: usize) -> Vec<String> {
        until(&format!("{file} has {count} lines"), || {
            let text = fs::read_to_string(self.path(file)).ok()?;
            let lines = Vec::from_iter(text.lines().map(String::from));
            (lines.len() >= count && text.ends_with('\n')).then_some(lines)
        })
    }

    /// The processes of the test's own user's runners.
    pub fn runner_pids(&self) -> Vec<i32> {
        let runners = self.http("GET", "/v1/runners", "").1;
        let pids = runners.as_array().unwrap().iter().filter_map(|it| it["pid"].as_i64());
        pids.map(|pid| pid as i32).collect()
    }
}
