//! A cluster of two nodes, as its administrator sees it. The first also runs the control plane.

use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::node::{Disk, FOLDER, Node, Spec};
use super::until;
use crate::checks::same;
use crate::kubernetes::programs;
use crate::kubernetes::release::{Build, Release};

/// Two linked RTX A6000, an L40S, two AMD GPUs beside a NIC, and a T4 that is kept for local users.
pub const MIXED: Spec = Spec {
    name: "one",
    address: "10.99.0.1",
    hardware: "mixed",
    settings: "kubernetes.exclude = ['nvidia.com/gpu:3']",
};
/// Eight H100, of which one can be shared and one can be split.
pub const H100: Spec = Spec {
    name: "two",
    address: "10.99.0.2",
    hardware: "hgx-h100",
    settings: "sharing = { allow = true, devices = [6] }\npartitioning.on-demand = [7]",
};
pub const SHARED_GPU: usize = 6;
pub const SPLIT_GPU: usize = 7;
/// The same hardware as the only node of a cluster.
pub const H100_ALONE: Spec = Spec { name: MIXED.name, address: MIXED.address, ..H100 };

/// The features that are alpha, and therefore off by default, in Kubernetes 1.34.
pub const ALPHA_GATES: &str = "DRADeviceTaints=true,DRAPartitionableDevices=true,\
    DRAConsumableCapacity=true,DRAExtendedResource=true,ResourceHealthStatus=true";

pub const API_SERVER: &str = "kube-apiserver";
pub const RESOURCES: &str = "/apis/resource.k8s.io/v1";
const SYSTEM: &str = "--namespace=kube-system";
const CONTROLLERS: &str = "daemonset-controller,serviceaccount-controller,\
    root-ca-certificate-publisher-controller,garbage-collector-controller,\
    resourceclaim-controller,device-taint-eviction-controller";

pub struct Cluster {
    /// The first node, and the second once it has joined.
    nodes: Vec<Node>,
    build: Rc<Build>,
    pub gates: &'static str,
}

impl Cluster {
    /// Starts the control plane and the first node.
    pub fn start(build: &Rc<Build>, first: &'static Spec, gates: &'static str) -> Result<Self> {
        let one = Node::boot(first, build, None)?;
        programs::install_control_plane(&one.guest)?;
        Release::install_helm(&one.guest)?;
        one.sh(&format!("cd {FOLDER} && sh control-plane.sh '{gates}'"))?;
        let cluster = Self { nodes: vec![one], build: build.clone(), gates };
        cluster.start_api_server()?;
        let flags = format!(
            "--kubeconfig={FOLDER}/admin.kubeconfig --leader-elect=false --secure-port=0 \
             --feature-gates={gates}"
        );
        let one = cluster.one();
        one.spawn("kube-scheduler", &flags)?;
        let authority = format!("--root-ca-file={FOLDER}/certificates/apiserver.crt");
        let flags = format!("{flags} {authority} --controllers={CONTROLLERS}");
        one.spawn("kube-controller-manager", &flags)?;
        one.start_kubelet(gates)?;
        Ok(cluster)
    }

    pub fn start_api_server(&self) -> Result<()> {
        self.one().spawn(API_SERVER, &format!("$(cat {FOLDER}/api-server.flags)"))?;
        until(|| self.request("GET", "/readyz", "")).map(drop)
    }

    pub fn cut_power_of_second_node(&mut self) -> Result<Disk> {
        self.nodes.drain(1..).next().context("there is no second node")?.cut_power()
    }

    pub fn boot_second_node(&mut self, disk: Option<Disk>) -> Result<()> {
        let two = Node::boot(&H100, &self.build, disk)?;
        // The last boot's cable goes a moment after its namespace.
        until(|| self.one().guest.connect(&two.guest, "cable"))?;
        self.one().sh("ip link set cable up && ip route add 10.99.0.2 dev cable")?;
        two.sh("ip address add 10.99.0.2/32 dev cable && ip link set cable up && \
                ip route add 10.98.0.0/15 dev cable")?;
        two.start_kubelet(self.gates)?;
        self.nodes.push(two);
        Ok(())
    }

    pub fn one(&self) -> &Node {
        &self.nodes[0]
    }

    pub fn two(&self) -> Result<&Node> {
        self.node(H100.name)
    }

    pub fn node(&self, name: &str) -> Result<&Node> {
        let node = self.nodes.iter().find(|node| node.spec.name == name);
        node.with_context(|| format!("there is no node {name:?}"))
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        let config = format!("--kubeconfig={FOLDER}/admin.kubeconfig");
        self.one().guest.run(&[&["kubectl", &config, "--cache-dir=/tmp/kube"], arguments].concat())
    }

    /// Calls the API server without kubectl, which is too slow for polling.
    pub fn request(&self, method: &str, path: &str, body: &str) -> Result<String> {
        self.request_as("admin", method, path, body)
    }

    pub fn request_as(&self, token: &str, method: &str, path: &str, body: &str) -> Result<String> {
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let script = format!(
            r#"answer=$(curl -ksS --fail-with-body -X {method} -H "Authorization: Bearer $0" \
                 -H 'Content-Type: application/{kind}' --data "$2" "https://10.98.0.1$1") \
                 && printf %s "$answer" || ! printf %s "$answer" >&2"#
        );
        let answer = self.one().guest.run(&["sh", "-c", &script, token, path, body]);
        // The command line would bury the server's reason.
        answer.map_err(|error| {
            let error = error.to_string();
            anyhow::anyhow!("{method} {path}: {}", error.rsplit("` failed: ").next().unwrap_or(""))
        })
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        Ok(self.request("GET", path, "")?.parse()?)
    }

    pub fn list(&self, path: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(path)?["items"].take())?)
    }

    pub fn release(&self) -> Release<'_> {
        Release { guest: &self.one().guest, kubeconfig: format!("{FOLDER}/admin.kubeconfig") }
    }

    pub fn deploy(&self) -> Result<()> {
        self.release().apply(&[])?;
        self.nodes.iter().try_for_each(|node| self.until_ready(node))
    }

    pub fn daemon_pod(&self, node: &Node) -> Result<Value> {
        let on_node = format!("fieldSelector=spec.nodeName={}", node.spec.name);
        let mut pods = self.list(&format!("/api/v1/namespaces/kube-system/pods?{on_node}"))?;
        same("pods of the DaemonSet", pods.len(), 1)?;
        Ok(pods.remove(0))
    }

    /// Waits until the node's daemon runs and has published its devices.
    pub fn until_ready(&self, node: &Node) -> Result<()> {
        self.until_daemon_runs(node)?;
        until(|| same("nothing is published", self.published(node)?.is_empty(), false))
    }

    fn until_daemon_runs(&self, node: &Node) -> Result<()> {
        until(|| {
            let container = self.daemon_pod(node)?["status"]["containerStatuses"][0].clone();
            ensure!(container["ready"] == true, "its container is {}", container["state"]);
            Ok(())
        })?;
        until(|| same("no devices", node.devices()?.is_empty(), false))
    }

    /// Has the DaemonSet replace the node's pod, as for an upgrade.
    pub fn replace_daemon(&self, node: &Node) -> Result<()> {
        let pod = self.daemon_pod(node)?;
        let name = pod["metadata"]["name"].as_str().context("the pod has no name")?;
        self.kubectl(&["delete", SYSTEM, "pod", name])?;
        self.until_ready(node)
    }

    /// Upgrades the release to these values, and waits for the first node's new daemon.
    pub fn upgrade(&self, values: &[&str]) -> Result<()> {
        let uid = || Ok(self.daemon_pod(self.one())?["metadata"]["uid"].take());
        let before: Value = until(uid)?;
        self.release().apply(values)?;
        until(|| same("replaced", uid()? != before, true))?;
        self.until_daemon_runs(self.one())
    }

    /// Removes the users' pods and claims, and waits until no lease is left.
    pub fn clear(&self) -> Result<()> {
        let claims = format!("{RESOURCES}/namespaces/default/resourceclaims");
        let templates = format!("{RESOURCES}/namespaces/default/resourceclaimtemplates");
        for path in ["/api/v1/namespaces/default/pods", &claims, &templates] {
            self.request("DELETE", path, "")?;
            until(|| same(path, self.list(path)?.len(), 0))?;
        }
        self.nodes.iter().try_for_each(Node::until_idle)
    }

    /// Says how to get a shell on each node.
    pub fn ways_in(&self) -> String {
        let line = |node: &Node| {
            let (name, init) = (node.spec.name, node.guest.init());
            format!(
                "node {name}: nsenter --all --target {init} env KUBECONFIG={FOLDER}/admin.kubeconfig bash\n"
            )
        };
        self.nodes.iter().map(line).collect()
    }

    /// Returns the latest log lines, to explain a failure.
    pub fn logs(&self) -> String {
        let warnings = ["get", "events", "--all-namespaces", "--field-selector=type=Warning"];
        let events = self.kubectl(&warnings).unwrap_or_else(|error| error.to_string());
        let mut lines = Vec::from_iter(self.nodes.iter().map(Node::logs));
        lines.extend(events.lines().rev().take(10).map(String::from));
        lines.join("\n")
    }
}
