//! What a lease is for, when another system starts its processes.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Lease;
use crate::words::words;

words! {
    /// An outside system that gets its devices here.
    FrontEnd {
        Kubernetes = "kubernetes",
        Yarn = "yarn",
        /// Podman or Docker. They draw on the same devices as people do.
        Containers = "containers",
    }
}

impl FrontEnd {
    /// Those that keep books of their own, and so must have devices to themselves. Each has a queue
    /// that is named by its word.
    pub const MANAGERS: [Self; 2] = [Self::Kubernetes, Self::Yarn];

    /// Whose devices the leases of a queue get, if not the people's.
    pub fn of_queue(queue: &str) -> Option<Self> {
        Self::MANAGERS.into_iter().find(|manager| manager.word() == queue)
    }

    /// In a sentence.
    pub fn name(self) -> &'static str {
        match self {
            Self::Kubernetes => "Kubernetes",
            Self::Yarn => "YARN",
            Self::Containers => "containers",
        }
    }
}

/// A name that its system does not have, or has yet to tell, is null.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Workload {
    pub front_end: FrontEnd,
    pub namespace: Option<String>,
    pub pod: Option<String>,
    pub application: Option<String>,
    pub container: Option<String>,
}

impl Workload {
    pub fn unnamed(front_end: FrontEnd) -> Self {
        Self { front_end, namespace: None, pod: None, application: None, container: None }
    }

    /// From the widest to the narrowest.
    pub fn names(&self) -> [Option<&str>; 4] {
        [&self.namespace, &self.pod, &self.application, &self.container].map(Option::as_deref)
    }
}

/// Like `research/train-0/main`, or the front end's word if it has no name.
impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Vec::from_iter(self.names().into_iter().flatten())[..] {
            [] => self.front_end.fmt(f),
            ref names => f.pad(&names.join("/")),
        }
    }
}

impl Lease {
    /// kubelet starts and ends a pod's processes, so its lease has no job and only kubelet ends it.
    pub fn is_pod(&self) -> bool {
        self.terms.workload.as_ref().is_some_and(|it| it.front_end == FrontEnd::Kubernetes)
    }

    /// Who has it, in a sentence. A pod has no user.
    pub fn holder(&self) -> String {
        match &self.terms.workload {
            Some(pod) if self.is_pod() => pod.to_string(),
            _ => self.user.name.clone(),
        }
    }
}
