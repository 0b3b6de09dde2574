//! What a user's pod is in both the suites `kubernetes` and `dra`. Each adds its own methods.

use anyhow::Result;
use serde_json::{Value, json};

pub const PODS: &str = "/api/v1/namespaces/default/pods";

pub trait PodApi {
    fn create_pod(&self, pod: Value) -> Result<()>;
    fn read_pod(&self, path: &str) -> Result<Value>;
    fn run_kubectl(&self, arguments: &[&str]) -> Result<String>;
}

pub struct AnyPod<'a, C> {
    pub cluster: &'a C,
    pub name: String,
}

impl<'a, C: PodApi> AnyPod<'a, C> {
    pub fn named(cluster: &'a C, name: &str) -> Self {
        Self { cluster, name: name.into() }
    }

    pub fn submit(cluster: &'a C, name: &str, spec: Value) -> Result<Self> {
        let metadata = json!({"name": name});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        cluster.create_pod(pod).map(|()| Self::named(cluster, name))
    }

    pub fn path(&self) -> String {
        format!("{PODS}/{}", self.name)
    }

    pub fn get(&self) -> Result<Value> {
        self.cluster.read_pod(&self.path())
    }

    /// Runs a script in the first container.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.cluster.run_kubectl(&["exec", &self.name, "--", "sh", "-c", script])
    }

    pub fn sh_in(&self, container: &str, script: &str) -> Result<String> {
        self.cluster.run_kubectl(&["exec", &self.name, "-c", container, "--", "sh", "-c", script])
    }

    pub fn variable(&self, name: &str) -> Result<String> {
        self.sh(&format!("echo \"${name}\""))
    }
}
