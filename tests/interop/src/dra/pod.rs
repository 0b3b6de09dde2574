//! A user's pod and its claim, and what the pod can open.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use hostler_api::{Device, Lease};
use serde_json::{Deserializer, Value, json};

use super::cluster::{Cluster, RESOURCES};
use super::node::{FOLDER, Node};
use super::slices::attribute;
use super::until;
use crate::checks::same;
use crate::kubernetes::any_pod::{AnyPod, PODS, PodApi};
use crate::kubernetes::pod::{container, opened, sorted};
use crate::kubernetes::programs::BASE;

/// A request for one device of any class for which a CEL expression holds. The expression finds
/// the device's attributes in `it`.
pub fn matching(expression: &str) -> Value {
    let expression = format!("cel.bind(it, device.attributes['hostler'], {expression})");
    json!({"deviceClassName": "hostler", "selectors": [{"cel": {"expression": expression}}]})
}

pub fn exactly(device: &Device) -> Value {
    matching(&format!("has(it.id) && it.id == '{}'", device.id))
}

impl Cluster {
    /// Creates a pod, a claim or a template.
    fn create(&self, mut object: Value) -> Result<()> {
        let kind = object["kind"].as_str().context("no kind")?.to_lowercase();
        let group = if kind == "pod" { "/api/v1" } else { RESOURCES };
        if kind == "pod" {
            object["spec"]["hostNetwork"] = true.into();
            // The image's own command runs until it is told to end.
            object["spec"]["containers"][0]["image"] = BASE.into();
            object["spec"]["containers"][0]["command"].take();
        }
        let path = format!("{group}/namespaces/default/{kind}s?fieldValidation=Strict");
        self.request("POST", &path, &object.to_string()).map(drop)
    }

    pub fn create_template(&self, name: &str, requests: Value) -> Result<()> {
        self.create(json!({
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaimTemplate",
            "metadata": {"name": name},
            "spec": {"spec": {"devices": {"requests": requests}}},
        }))
    }

    /// Creates what a file of `examples/kubernetes/dra/claims/` holds, after `edit` has seen each
    /// object.
    pub fn create_example(&self, name: &str, edit: impl Fn(&mut Value)) -> Result<()> {
        let file = format!("--filename={FOLDER}/claims/{name}.yaml");
        let flags = ["create", "--dry-run=client", "--validate=false", "--output=json", &file];
        for object in Deserializer::from_str(&self.kubectl(&flags)?).into_iter() {
            let mut object = object?;
            edit(&mut object);
            self.create(object)?;
        }
        Ok(())
    }
}

pub type Pod<'a> = AnyPod<'a, Cluster>;

impl PodApi for Cluster {
    fn create_pod(&self, pod: Value) -> Result<()> {
        self.create(pod)
    }

    fn read_pod(&self, path: &str) -> Result<Value> {
        self.get(path)
    }

    fn run_kubectl(&self, arguments: &[&str]) -> Result<String> {
        self.kubectl(arguments)
    }
}

impl<'a> Pod<'a> {
    /// Creates the example that has one pod of this name.
    pub fn example(cluster: &'a Cluster, name: &str) -> Result<Self> {
        cluster.create_example(name, |_| {})?;
        Ok(Self::named(cluster, name))
    }

    /// Creates a pod whose claim has this one request.
    pub fn claiming(cluster: &'a Cluster, name: &str, request: Value) -> Result<Self> {
        cluster.create_template(name, json!([{"name": "main", "exactly": request}]))?;
        Self::from_template(cluster, name, name)
    }

    /// Like `claiming`, but with no template. The pod calls the claim by the claim's own name,
    /// because kubelet 1.34 shows the health of no other claim.
    pub fn witness(cluster: &'a Cluster, name: &str, request: Value) -> Result<Self> {
        cluster.create(json!({
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaim",
            "metadata": {"name": name},
            "spec": {"devices": {"requests": [{"name": "main", "exactly": request}]}},
        }))?;
        let spec = json!({
            "resourceClaims": [{"name": name, "resourceClaimName": name}],
            "containers": [{"name": "main", "resources": {"claims": [{"name": name}]}}],
        });
        Self::submit(cluster, name, spec)
    }

    pub fn from_template(cluster: &'a Cluster, name: &str, template: &str) -> Result<Self> {
        let spec = json!({
            "resourceClaims": [{"name": "devices", "resourceClaimTemplateName": template}],
            "containers": [{"name": "main", "resources": {"claims": [{"name": "devices"}]}}],
        });
        Self::submit(cluster, name, spec)
    }

    /// Creates a pod that asks in `limits`, as it would ask a device plugin.
    pub fn limited(cluster: &'a Cluster, name: &str, count: usize, resource: &str) -> Result<Self> {
        Self::submit(cluster, name, json!({"containers": [container("main", count, resource)]}))
    }

    pub fn container(&self) -> Result<Value> {
        Ok(self.get()?["status"]["containerStatuses"][0].clone())
    }

    pub fn node(&self) -> Result<&'a Node> {
        self.cluster.node(self.get()?["spec"]["nodeName"].as_str().context("it is not scheduled")?)
    }

    pub fn until_running(&self) -> Result<()> {
        until(|| {
            let status = self.get()?["status"].take();
            let state = &status["containerStatuses"][0]["state"];
            let why = if state.is_null() { &status["conditions"] } else { state };
            ensure!(state["running"].is_object(), "pod {} is not running: {why}", self.name);
            Ok(())
        })
    }

    /// Waits until the scheduler says that no node has the devices.
    pub fn until_unschedulable(&self) -> Result<()> {
        until(|| {
            let condition = self.get()?["status"]["conditions"][0].clone();
            let message = condition["message"].as_str().unwrap_or_default();
            let short = ["cannot allocate", "Insufficient"].iter().any(|it| message.contains(it));
            ensure!(short, "pod {} is not short of devices: {condition}", self.name);
            Ok(())
        })
    }

    /// Waits until the pod's status gives its one device this health.
    pub fn until_health(&self, wanted: &str) -> Result<()> {
        until(|| {
            let claims = self.container()?["allocatedResourcesStatus"].take();
            ensure!(claims[0]["resources"][0]["health"] == wanted, "the status has {claims}");
            Ok(())
        })
    }

    /// Returns once kubelet has unprepared the claim and removed the pod.
    pub fn delete(&self) -> Result<()> {
        self.cluster.request("DELETE", &self.path(), "")?;
        until(|| {
            let pods = self.cluster.list(PODS)?;
            same("is there", pods.iter().any(|pod| pod["metadata"]["name"] == *self.name), false)
        })
    }

    /// Removes the pod from the API server without waiting for kubelet.
    pub fn force_delete(&self) -> Result<()> {
        let path = format!("{}?gracePeriodSeconds=0", self.path());
        self.cluster.request("DELETE", &path, "").map(drop)
    }

    fn claim_name(&self) -> Result<Option<String>> {
        let pod = self.get()?;
        let status = &pod["status"];
        let places = [
            &status["resourceClaimStatuses"][0],
            &status["extendedResourceClaimStatus"],
            &pod["spec"]["resourceClaims"][0],
        ];
        Ok(places.iter().find_map(|place| place["resourceClaimName"].as_str()).map(String::from))
    }

    /// Returns the slices' entries for the devices that the scheduler chose.
    pub fn allocated(&self) -> Result<Vec<Value>> {
        let name = self.claim_name()?.context("the pod has no claim")?;
        let path = format!("{RESOURCES}/namespaces/default/resourceclaims/{name}");
        let results = self.cluster.get(&path)?["status"]["allocation"]["devices"]["results"].take();
        let results: Vec<Value> = serde_json::from_value(results)?;
        until(|| {
            let mut entries = self.cluster.published(self.node()?)?;
            entries.retain(|entry| results.iter().any(|result| result["device"] == entry["name"]));
            same("allocated devices that are published", entries.len(), results.len())?;
            Ok(entries)
        })
    }

    /// The one lease that names the pod's claim, or the pod if it has no claim.
    pub fn lease(&self) -> Result<Lease> {
        let (node, claim) = (self.node()?, self.claim_name()?);
        until(|| {
            let mut leases = node.leases()?;
            leases.retain(|lease| match (&lease.workload, &claim) {
                (Some(workload), Some(_)) => workload.application == claim,
                (Some(workload), None) => workload.pod.as_ref() == Some(&self.name),
                (None, _) => false,
            });
            same(&format!("leases of pod {}", self.name), leases.len(), 1)?;
            Ok(leases.remove(0))
        })
    }

    /// Waits until the pod runs. Fails unless it opens every node of its lease's devices, and no
    /// node of any other device. Returns those devices.
    pub fn opens_its_lease(&self) -> Result<Vec<Device>> {
        self.until_running()?;
        let (node, lease) = (self.node()?, self.lease()?);
        let mut devices = node.devices()?;
        let all = nodes_of(&devices);
        devices.retain(|device| lease.devices.contains(&device.id));
        ensure!(!devices.is_empty(), "the lease has no device that exists: {lease:?}");
        let all = Vec::from_iter(all.iter().map(String::as_str));
        let found = opened(&node.guest, &all, |script| self.sh(script))?;
        same(&format!("nodes that pod {} opens", self.name), found, nodes_of(&devices))?;
        Ok(devices)
    }

    /// Like `opens_its_lease`, and the devices must also be those that the scheduler chose.
    pub fn holds(&self) -> Result<Vec<Device>> {
        let devices = self.opens_its_lease()?;
        let allocated = self.allocated()?;
        let chosen = sorted(allocated.iter().filter_map(|entry| attribute(entry, "id")));
        same("devices of the lease", sorted(devices.iter().map(|device| &device.id)), chosen)?;
        Ok(devices)
    }
}

fn nodes_of(devices: &[Device]) -> Vec<String> {
    let nodes = devices.iter().flat_map(|device| &device.nodes);
    Vec::from_iter(BTreeSet::from_iter(nodes.map(|node| node.path.display().to_string())))
}
