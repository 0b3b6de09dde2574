//! The ways in which a pod asks for whole devices.

use anyhow::{Context, Result, ensure};
use hostler_api::Device;
use serde_json::{Value, json};

use super::cluster::{Cluster, H100, MIXED};
use super::node::FOLDER;
use super::pod::{Pod, exactly, matching};
use super::until;
use crate::checks::{Checks, same};
use crate::kubernetes::pod::{GPU, container, sorted};
use crate::kubernetes::programs::BASE;

fn resources(devices: &[Device]) -> Vec<String> {
    sorted(devices.iter().map(|device| &device.resource))
}

pub fn selection(cluster: &mut Cluster, checks: &mut Checks) -> Result<()> {
    let (one, two) = (cluster.one(), cluster.two()?);
    checks.check("a pod opens the GPU of its claim, and its lease has the pod's name", || {
        let pod = Pod::example(cluster, "one-gpu")?;
        let devices = pod.holds()?;
        same("resources", resources(&devices), [GPU])?;
        let lease = pod.lease()?;
        let variables = pod.sh("echo $HOSTLER_LEASE $HOSTLER_DEVICES $CUDA_VISIBLE_DEVICES")?;
        same("variables", variables, format!("{} {} 0", lease.id, devices[0].id))?;
        let workload = lease.workload.context("no workload")?;
        same("namespace", workload.namespace.as_deref(), Some("default"))?;
        same("pod", workload.pod.as_deref(), Some("one-gpu"))
    });
    checks.check("the lease ends with the pod", || cluster.clear());
    checks.check("selecting a model leads to the node that has it", || {
        let pod = Pod::claiming(cluster, "model", matching("it.model.contains('L40S')"))?;
        same("model", pod.holds()?[0].model.as_str(), "NVIDIA L40S")?;
        same("node", pod.node()?.spec.name, MIXED.name)
    });
    checks.check("selecting by memory and NUMA node leads to the other node", || {
        let large = "it.class == 'gpu' && it.memoryMiB > 70000 && it.numaNode == 1";
        let pod = Pod::claiming(cluster, "memory", matching(large))?;
        same("NUMA node", pod.holds()?[0].numa_node, Some(1))?;
        same("node", pod.node()?.spec.name, H100.name)
    });
    checks.check("a linked pair is the node's two GPUs that NVLink joins", || {
        cluster.create_example("linked-pair", |object| {
            if object["kind"] == "Pod" {
                object["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": MIXED.name});
            }
        })?;
        let devices = Pod::named(cluster, "linked-pair").holds()?;
        same("indexes", sorted(devices.iter().map(|device| device.index)), ["0", "1"])
    });
    checks.check("a GPU and a NIC under one PCIe root are those of two other plugins", || {
        // The NIC's root has only the AMD GPUs.
        let devices = Pod::example(cluster, "gpu-and-nic")?.holds()?;
        same("classes", sorted(devices.iter().map(|device| &device.class)), ["gpu", "nic"])?;
        same("has an AMD GPU", resources(&devices).contains(&"amd.com/gpu".into()), true)
    });
    checks.check("a GPU that is kept for local users is not published", || {
        let kept = one.devices()?.into_iter().find(|device| device.model.contains("T4"));
        same("its entry", cluster.entry(one, &kept.context("there is no T4")?)?, None::<Value>)
    });
    checks.check("a second claim for a GPU waits, and gets it when the first pod has gone", || {
        let gpu = two.gpu(0)?;
        let first = Pod::claiming(cluster, "first", exactly(&gpu))?;
        first.until_running()?;
        let second = Pod::claiming(cluster, "second", exactly(&gpu))?;
        second.until_unschedulable()?;
        first.delete()?;
        second.holds().map(drop)
    });
    checks.check("a pod that is deleted by force does not block its GPU", || {
        Pod::named(cluster, "second").force_delete()?;
        Pod::from_template(cluster, "third", "second")?.holds().map(drop)
    });
    Ok(())
}

pub fn extended_resources(cluster: &mut Cluster, checks: &mut Checks) -> Result<()> {
    for (name, count, resource) in [("nvidia", 2, GPU), ("amd", 1, "amd.com/gpu")] {
        checks.check(&format!("a pod with {resource}: {count} in its limits gets that"), || {
            let devices = Pod::limited(cluster, name, count, resource)?.holds()?;
            same("resources", resources(&devices), vec![resource; count])
        });
    }
    checks.check("two containers with limits each count their own GPUs", || {
        let containers = [container("one", 1, GPU), container("two", 2, GPU)];
        let pod = Pod::submit(cluster, "sidecar", json!({"containers": containers}))?;
        counts_gpus(&pod, &[("one", "0"), ("two", "0,1")])
    });
    Ok(())
}

pub fn several_requests(cluster: &mut Cluster, checks: &mut Checks) -> Result<()> {
    let request = |name, count| json!({"name": name, "exactly": {"deviceClassName": "hostler-gpu", "count": count}});
    cluster.create_template("three", json!([request("one", 1), request("two", 2)]))?;
    let submit = |name, containers: &[(&str, &str)]| {
        let containers = containers.iter().map(|(name, request)| {
            let claims = json!([{"name": "gpus", "request": request}]);
            json!({"name": name, "image": BASE, "resources": {"claims": claims}})
        });
        let claims = json!([{"name": "gpus", "resourceClaimTemplateName": "three"}]);
        let spec = json!({"resourceClaims": claims, "containers": Vec::from_iter(containers)});
        Pod::submit(cluster, name, spec)
    };
    checks.check("a container that takes two requests counts the GPUs of both", || {
        counts_gpus(&submit("together", &[("all", "")])?, &[("all", "0,1,2")])
    });
    checks.check("containers that take one each count their own", || {
        let pod = submit("apart", &[("one", "one"), ("two", "two")])?;
        counts_gpus(&pod, &[("one", "0"), ("two", "0,1")])
    });
    Ok(())
}

/// Fails unless each container has this CUDA_VISIBLE_DEVICES, and as many nodes of GPUs.
fn counts_gpus(pod: &Pod<'_>, containers: &[(&str, &str)]) -> Result<()> {
    pod.until_running()?;
    containers.iter().try_for_each(|&(name, wanted)| {
        let script = "echo $CUDA_VISIBLE_DEVICES $(ls /dev/nvidia[0-9]* | wc -l)";
        let found = until(|| pod.sh_in(name, script))?;
        same(name, found, format!("{wanted} {}", wanted.split(',').count()))
    })
}

pub fn shared_claim(cluster: &mut Cluster, checks: &mut Checks) -> Result<()> {
    cluster.create_example("shared-claim", |_| {})?;
    let [server, monitor] = ["server", "monitor"].map(|name| Pod::named(cluster, name));
    checks.check("both pods open the GPU, under one lease", || {
        same("GPU", server.holds()?.remove(0).id, monitor.holds()?.remove(0).id)?;
        same("leases", server.node()?.leases()?.len(), 1)
    });
    let (node, lease) = (monitor.node()?, monitor.lease()?);
    checks.check("the lease outlasts the first pod", || {
        server.delete()?;
        monitor.holds()?;
        same("lease", monitor.lease()?.id, lease.id)
    });
    checks.check("the lease ends with the last pod, although the claim stays", || {
        monitor.delete()?;
        node.until_idle()
    });
    Ok(())
}

/// Leaves the first node with an FPGA board in place of its other devices.
pub fn parameters(cluster: &mut Cluster, checks: &mut Checks) -> Result<()> {
    let one = cluster.one();
    one.sh(&format!("sh {FOLDER}/fpga.sh"))?;
    cluster.replace_daemon(one)?;
    let programmed = || one.sh("cat /var/lib/hostler/fpga/programmed");
    checks.check("the image that a claim names is on the board when the pod starts", || {
        let pod = Pod::example(cluster, "fpga-image")?;
        pod.holds()?;
        same("images loaded", programmed()?, "acl0 fft.aocx")?;
        same("variable", pod.sh("echo $FPGA_VISIBLE_DEVICES")?, "aclnalla_pcie0")
    });
    cluster.clear()?;
    checks.check("a pod whose image does not exist does not start, and its events say why", || {
        cluster.create_example("fpga-image", |object| {
            if let Some(image) =
                object.pointer_mut("/spec/spec/devices/config/0/opaque/parameters/image")
            {
                *image = "absent".into();
            }
        })?;
        until(|| {
            let events = cluster.list("/api/v1/namespaces/default/events")?;
            let mut messages = events.iter().filter_map(|event| event["message"].as_str());
            ensure!(messages.any(|it| it.contains("absent")), "no event names the image");
            Ok(())
        })?;
        let phase = Pod::named(cluster, "fpga-image").get()?["status"]["phase"].take();
        same("phase", phase, "Pending")
    });
    Ok(())
}
