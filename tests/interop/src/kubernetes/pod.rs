//! A user's pod, and what it can open.

use anyhow::{Context, Result, bail, ensure};
use hostler_api::Lease;
use serde_json::{Value, json};

use super::any_pod::{AnyPod, PodApi};
use super::cluster::Cluster;
use super::programs::BASE;
use crate::checks::{eventually, same};
use crate::guest::Guest;

pub const GPU: &str = "nvidia.com/gpu";

/// This command runs until it is told to end.
pub fn container(name: &str, count: usize, resource: &str) -> Value {
    json!({"name": name, "image": BASE, "resources": {"limits": {resource: count}}})
}

pub type Pod<'a> = AnyPod<'a, Cluster>;

impl PodApi for Cluster {
    fn create_pod(&self, mut pod: Value) -> Result<()> {
        let spec = &mut pod["spec"];
        spec["hostNetwork"] = true.into();
        if spec["restartPolicy"].is_null() {
            spec["restartPolicy"] = "Never".into();
        }
        self.create(&pod)
    }

    fn read_pod(&self, path: &str) -> Result<Value> {
        Ok(self.fetch(path)?.parse()?)
    }

    fn run_kubectl(&self, arguments: &[&str]) -> Result<String> {
        self.kubectl(arguments)
    }
}

impl<'a> Pod<'a> {
    /// Creates a pod with one container, `main`.
    pub fn start(cluster: &'a Cluster, name: &str, count: usize, resource: &str) -> Result<Self> {
        let pod = Self::submit(
            cluster,
            name,
            json!({"containers": [container("main", count, resource)]}),
        )?;
        pod.until("Running")?;
        Ok(pod)
    }

    pub fn until(&self, phase: &str) -> Result<()> {
        // A pod that has failed never recovers.
        let status = eventually(|| {
            let status = self.get()?["status"].clone();
            let found = &status["phase"];
            ensure!(found == phase || found == "Failed", "pod {} is {found}", self.name);
            Ok(status)
        })?;
        ensure!(status["phase"] == phase, "pod {} has failed: {status}", self.name);
        Ok(())
    }

    pub fn until_unschedulable(&self) -> Result<()> {
        eventually(|| {
            let condition = self.get()?["status"]["conditions"][0].clone();
            let wanted =
                condition["message"].as_str().is_some_and(|it| it.contains("Insufficient"));
            ensure!(wanted, "pod {} is not short of devices: {condition}", self.name);
            Ok(())
        })
    }

    pub fn delete(&self) -> Result<()> {
        self.cluster.kubectl(&["delete", "pod", &self.name]).map(drop)
    }

    pub fn log(&self, container: &str) -> Result<String> {
        self.cluster.fetch(&format!("{}/log?container={container}", self.path()))
    }

    pub fn allocation(&self) -> Result<Value> {
        self.cluster.allocation(self.get()?["metadata"]["uid"].as_str().context("no uid")?)
    }

    /// The one lease that names this container, once there is one.
    pub fn lease(&self, container: &str) -> Result<Lease> {
        let name = format!("default/{}/{container}", self.name);
        eventually(|| {
            let mut leases = self.cluster.guest.status()?.leases;
            leases.retain(|lease| lease.workload.as_ref().is_some_and(|it| it.to_string() == name));
            same(&format!("leases of {name}"), leases.len(), 1)?;
            Ok(leases.remove(0))
        })
    }

    /// The ids of the GPUs that it opens, sorted.
    pub fn opens(&self) -> Result<Vec<String>> {
        let gpus = self.cluster.gpus()?;
        let opened = self.opens_of(&Vec::from_iter(gpus.iter().map(|gpu| gpu.node.as_str())))?;
        Ok(sorted(gpus.iter().filter(|gpu| opened.contains(&gpu.node)).map(|gpu| &gpu.id)))
    }

    pub fn opens_of(&self, nodes: &[&str]) -> Result<Vec<String>> {
        opened(&self.cluster.guest, nodes, |script| self.sh(script))
    }

    /// Fails unless it opens this many GPUs, and they are those of its lease.
    pub fn holds(&self, count: usize) -> Result<Lease> {
        let lease = self.lease("main")?;
        same("devices of the lease", lease.devices.len(), count)?;
        same("GPUs that it opens", self.opens()?, sorted(&lease.devices))?;
        Ok(lease)
    }
}

/// Returns those of the guest's device nodes that the kernel lets a container open. `sh` runs a
/// script in the container, which first creates any node that the container lacks.
pub fn opened(
    guest: &Guest,
    nodes: &[&str],
    sh: impl FnOnce(&str) -> Result<String>,
) -> Result<Vec<String>> {
    let script = format!(
        "echo '{}' | while read path major minor; do node=/dev/${{path##*/dev/}}; \
         if [ -c $node ]; then echo -n 'given '; else node=/made; mknod $node c $major $minor; fi; \
         head -c0 $node 2>&1; rm -f /made; done",
        guest.run(&[&["stat", "--format=%n %Hr %Lr"], nodes].concat())?
    );
    let answers = sh(&script)?;
    same("answers", answers.lines().count(), nodes.len())?;
    let mut opened = Vec::new();
    for (&node, answer) in nodes.iter().zip(answers.lines()) {
        // The nodes have no driver, which the kernel finds out after the device filter.
        match (answer.starts_with("given "), answer.rsplit(": ").next()) {
            (true, Some("No such device or address")) => opened.push(node.into()),
            (false, Some("Operation not permitted")) => {}
            _ => bail!("the pod opens {node}: {answer}"),
        }
    }
    Ok(opened)
}

pub fn sorted(ids: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    let mut ids = Vec::from_iter(ids.into_iter().map(|id| id.to_string()));
    ids.sort();
    ids
}
