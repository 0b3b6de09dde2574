//! The CDI specs for pods, one for each plugin that has any of Kubernetes' devices.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hostler_api::Problem;
use hostler_cdi::{Draft, POD_DEVICE, SpecSource, by_plugin, device_entries, name_of, qualified};
use hostler_core::DeviceId;
use hostler_engine::Engine;
use hostler_engine::runtime::lock;
use serde_json::{Value, json};

use crate::config::{Config, MANAGER, Pass};

pub struct Specs {
    pub engine: Arc<Engine>,
    pub config: Mutex<Option<Arc<Config>>>,
}

/// The name under which a pod gets one of Kubernetes' devices.
pub fn cdi_name(id: &DeviceId) -> String {
    qualified(POD_DEVICE, &name_of(id))
}

impl SpecSource for Specs {
    const NAME: &'static str = MANAGER.name;
    /// These names take no lease, so a user's own engine must not find them.
    const MODE: u32 = 0o600;

    fn folder(&self) -> Option<PathBuf> {
        lock(&self.config).as_ref().filter(|it| it.pass == Pass::Cdi).map(|it| it.spec_dir.clone())
    }

    async fn device_specs(&self) -> Vec<Draft> {
        let mut drafts = Vec::new();
        // Without CDI these are not written, but tell the operator what pods will lack.
        if lock(&self.config).as_ref().is_none_or(|it| it.pass == Pass::Variables) {
            return drafts;
        }
        let inventory = self.engine.state().ledger().inventory().clone();
        let owned =
            (0..inventory.devices().len()).filter(|&at| inventory.owner(at) == Some(MANAGER));
        for (plugin, devices) in by_plugin(&inventory, owned) {
            let mut entries = device_entries(&self.engine, &devices).await;
            entries.iter_mut().flat_map(|it| &mut it.needs).for_each(|it| it.variables.clear());
            drafts.push(Draft::new(plugin, POD_DEVICE, entries));
        }
        drafts
    }

    fn check_hooks(&self) -> (Vec<Value>, Option<Problem>) {
        (Vec::from_iter(pods_only()), None)
    }
}

/// Keeps Docker and root's podman from the names that only kubelet is to use. It runs in the node's
/// shell, because under the DaemonSet the node has no `hostler`. A node without a shell, like
/// Talos, has no such engine either, and a hook that is missing would fail every pod.
pub fn pods_only() -> Option<Value> {
    let shell = Path::new("/proc/1/root/bin/sh").symlink_metadata();
    let args = ["sh", "-c", include_str!("pods_only.sh")];
    (!shell.is_err_and(|error| error.kind() == ErrorKind::NotFound))
        .then(|| json!({ "hookName": "createRuntime", "path": "/bin/sh", "args": args }))
}
