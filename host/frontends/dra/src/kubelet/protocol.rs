//! The messages of kubelet's protocols: the generated types, and those that this crate works with.

use std::time::SystemTime;

use hostler_core::Condition;
use tokio::sync::{mpsc, oneshot};

pub mod registration {
    tonic::include_proto!("pluginregistration");
}

pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

pub mod health {
    tonic::include_proto!("v1alpha1");
}

pub const PLUGIN_KIND: &str = "DRAPlugin";
pub const DRA_SERVICE: &str = "v1.DRAPlugin";
pub const HEALTH_SERVICE: &str = "v1alpha1.DRAResourceHealth";
/// The folder in which kubelet looks for plugins' sockets.
pub const REGISTRY: &str = "plugins_registry";

/// All that kubelet says about a claim.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClaimName {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PreparedDevice {
    pub request: String,
    pub pool: String,
    pub name: String,
    pub cdi_name: String,
    pub share_id: Option<String>,
}

/// After an error, kubelet shows the message in the pod's events and tries again later.
pub type Prepared = Result<Vec<PreparedDevice>, String>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceHealth {
    pub pool: String,
    pub name: String,
    pub condition: Condition,
    pub message: String,
}

/// A call from kubelet. The reply's channel closes if kubelet gives up.
pub enum Call {
    /// The reply has one result for each claim, in their order.
    Prepare {
        claims: Vec<ClaimName>,
        reply: oneshot::Sender<Vec<Prepared>>,
    },
    Unprepare {
        claims: Vec<ClaimName>,
        reply: oneshot::Sender<()>,
    },
    WatchHealth(mpsc::Sender<Vec<DeviceHealth>>),
}

impl From<dra::Claim> for ClaimName {
    fn from(dra::Claim { namespace, uid, name }: dra::Claim) -> Self {
        Self { namespace, name, uid }
    }
}

impl From<Prepared> for dra::Prepared {
    fn from(prepared: Prepared) -> Self {
        let device = |it: PreparedDevice| dra::Device {
            requests: vec![it.request],
            pool: it.pool,
            name: it.name,
            cdi_names: vec![it.cdi_name],
            share_id: it.share_id,
        };
        match prepared {
            Ok(all) => {
                Self { devices: all.into_iter().map(device).collect(), error: String::new() }
            }
            Err(error) => Self { devices: Vec::new(), error },
        }
    }
}

impl From<DeviceHealth> for health::Finding {
    fn from(DeviceHealth { pool, name, condition, message }: DeviceHealth) -> Self {
        let condition = match condition {
            // kubelet knows nothing in between, and a degraded device still works.
            Condition::Healthy | Condition::Degraded => health::Condition::Healthy,
            Condition::Unknown => health::Condition::Unknown,
            Condition::Unhealthy => health::Condition::Unhealthy,
        };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            device: Some(health::Subject { pool, name }),
            condition: condition.into(),
            unix_seconds: now.as_secs().cast_signed(),
            message,
        }
    }
}
