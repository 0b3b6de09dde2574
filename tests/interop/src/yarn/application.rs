//! The distributed shell as alice submits it, with a probe in each container.

use anyhow::{Context, Result, ensure};
use hostler_api::Lease;
use hostler_core::LeaseState;
use serde_json::Value;

use super::cluster::Cluster;
use super::eventually;
use super::site::{CONTAINER_LOGS, HOME};
use crate::checks::same;
use crate::probe::{Access, Probe};

pub struct Application<'a> {
    cluster: &'a Cluster,
    pub id: String,
}

pub struct Container {
    pub id: String,
    pub lease: Lease,
    pub probe: Probe,
}

impl<'a> Application<'a> {
    /// `resources` are each container's, like `yarn.io/gpu=2`. Returns once it is accepted.
    pub fn submit(
        cluster: &'a Cluster,
        name: &str,
        resources: &str,
        flags: &[&str],
    ) -> Result<Self> {
        // A relaunch finds the last probe's socket.
        let probe = Probe::command("$CONTAINER_ID").join(" ");
        let command = format!("rm -f /tmp/probe-$CONTAINER_ID; exec {probe}");
        Self::run(cluster, name, resources, &command, flags)
    }

    /// Like `submit`, with this command in each container.
    pub fn run(
        cluster: &'a Cluster,
        name: &str,
        resources: &str,
        command: &str,
        flags: &[&str],
    ) -> Result<Self> {
        let pattern = "hadoop-yarn-applications-distributedshell-*.jar";
        let jar = cluster.guest.run(&["find", HOME, "-name", pattern])?;
        let resources = format!("memory-mb=128,vcores=1,{resources}");
        let client = [
            "-DHADOOP_USER_NAME=alice",
            "org.apache.hadoop.yarn.applications.distributedshell.Client",
            // Under YARN's own limits, a JVM needs this much to start in good time.
            "-master_memory=384",
            "-master_vcores=8",
            &format!("-jar={jar}"),
            &format!("-appname={name}"),
            &format!("-shell_command={command}"),
            &format!("-container_resources={}", resources.trim_end_matches(',')),
        ];
        // There is no HDFS, so containers are localised from files that only the client can read.
        cluster.start_java("client", cluster.containers_account(), &[&client, flags].concat())?;
        let id = eventually(|| {
            let named = cluster.applications()?.into_iter().find(|it| it["name"] == name);
            named.and_then(|it| it["id"].as_str().map(String::from)).context("it is not listed")
        })?;
        Ok(Self { cluster, id })
    }

    pub fn report(&self) -> Result<Value> {
        Ok(self.cluster.rest(&format!("apps/{}", self.id), &[])?["app"].take())
    }

    pub fn kill(&self) -> Result<()> {
        self.cluster.kill(&self.id)
    }

    /// Returns the leases with their containers' ids. The master's comes first.
    pub fn leases(&self) -> Result<Vec<(String, Lease)>> {
        let own = self.cluster.leases()?.into_iter().filter_map(|lease| {
            let workload = lease.workload.clone()?;
            (workload.application? == self.id).then_some((workload.container?, lease))
        });
        Ok(own.collect())
    }

    /// The id of one of its containers. The master is number 1.
    pub fn container_id(&self, number: u32) -> String {
        format!("{}_01_{number:06}", self.id.replace("application", "container"))
    }

    /// Waits until this many containers run beside the master, and returns their leases.
    pub fn running<const N: usize>(&self) -> Result<[(String, Lease); N]> {
        eventually(|| {
            let mut leases = self.leases()?;
            leases.retain(|(id, lease)| {
                !id.ends_with("_000001") && lease.state == LeaseState::Active && lease.pid.is_some()
            });
            same("containers", leases.len(), N)?;
            leases.try_into().ok().context("they were counted")
        })
    }

    /// Like `running`, with each container's probe.
    pub fn containers<const N: usize>(&self) -> Result<[Container; N]> {
        let found = self.running::<N>()?.into_iter().map(|(id, lease)| {
            Probe::find(&self.cluster.guest, &id).map(|probe| Container { id, lease, probe })
        });
        found.collect::<Result<Vec<_>>>()?.try_into().ok().context("they were counted")
    }

    /// Waits until its master has logged that a container could not start, for this reason.
    pub fn is_told(&self, why: &str) -> Result<()> {
        let told = self.logs("Hostler cannot start container_")?;
        ensure!(told.contains(why), "{told}");
        Ok(())
    }

    /// Waits until its master has logged these words, and returns the lines that have them.
    pub fn logs(&self, words: &str) -> Result<String> {
        let logs = format!("{CONTAINER_LOGS}/{}", self.id);
        let script = r#"grep -h "$1" "$0"/*_000001/*"#;
        eventually(|| self.cluster.guest.run(&["sh", "-c", script, &logs, words]))
    }
}

impl Container {
    /// Its first process, as the guest numbers it.
    pub fn pid(&self) -> Result<i32> {
        self.lease.pid.context("its lease has no process")
    }

    /// The indexes of its GPUs.
    pub fn gpus(&self, cluster: &Cluster) -> Result<Vec<usize>> {
        let gpus = cluster.gpus()?;
        let own = |at: &usize| self.lease.devices.iter().any(|id| id.as_str() == gpus[*at].0);
        Ok((0..gpus.len()).filter(own).collect())
    }

    /// Tries every GPU's node, and fails unless this many are the container's own.
    pub fn opens_only_its_own(&self, gpus: &[(String, String)], count: usize) -> Result<()> {
        let own = |id: &String| self.lease.devices.iter().any(|own| own.as_str() == id);
        same("its GPUs", gpus.iter().filter(|(id, _)| own(id)).count(), count)?;
        gpus.iter().try_for_each(|(id, node)| {
            self.probe.expect(node, if own(id) { Access::Allowed } else { Access::Denied })
        })
    }

    pub fn variable(&self, cluster: &Cluster, name: &str) -> Result<String> {
        let all = cluster.guest.run(&["cat", &format!("/proc/{}/environ", self.pid()?)])?;
        let value = all.split('\0').find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
        value.map(Into::into).with_context(|| format!("{} has no {name}", self.id))
    }
}
