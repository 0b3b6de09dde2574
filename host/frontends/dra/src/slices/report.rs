//! How publication stands, for `status`, `doctor` and the metrics.

use hostler_api::{Problem, Publication};
use hostler_kubernetes::MANAGER;

use crate::api::Error;

#[derive(Default)]
pub struct Report {
    pub publication: Publication,
    /// Why nothing can be published or withdrawn for now.
    pub failure: Option<Problem>,
    /// The pools that are refused, and what is offered otherwise than configured.
    pub notes: Vec<Problem>,
}

impl Report {
    /// Logs a failure when it is new, since the tries may go on for hours.
    pub fn fail(&mut self, text: String, remedy: String) {
        let failure = Problem { remedy: Some(remedy), ..Problem::new(MANAGER.name, text) };
        if self.failure.as_ref() != Some(&failure) {
            tracing::warn!("{}", failure.text);
        }
        (self.failure, self.publication.in_sync) = (Some(failure), false);
    }
}

pub fn remedy(error: &Error) -> &'static str {
    match (error, error.status()) {
        (Error::Setup(_), _) | (_, Some(401)) => {
            "check kubernetes.kubeconfig, or the pod's service account"
        }
        (Error::NoNode(_), _) => "start kubelet, or set kubernetes.node-name to the node's name",
        (_, Some(403)) => {
            "let the daemon list, watch, create, update and delete resourceslices, and get nodes"
        }
        (_, Some(404)) => "DRA needs Kubernetes 1.34 or later",
        _ => "the daemon keeps trying, and local leases are not affected",
    }
}
