//! Submitted jobs.

pub struct Batch;

impl Batch {
    pub fn backlog(&self, _: &hostler_engine::NodeState) -> Vec<hostler_api::Backlog> {
        Vec::new()
    }
}
