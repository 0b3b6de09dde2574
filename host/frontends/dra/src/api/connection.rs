//! Finds the API server and the credentials, and gives the client a thread.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use hostler_core::excerpt;
use hostler_engine::files::require_protected_file;
use hostler_engine::runtime::lock;
use hostler_kubernetes::{Config, is_node_name};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde::{Deserialize, Serialize};
use tokio::runtime::{Builder, Handle};

use super::error::Error;

/// Which cluster, and which of its nodes this is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub kubeconfig: Option<PathBuf>,
    pub node: String,
}

impl Endpoint {
    pub fn of(config: &Config) -> Self {
        // kubelet's default is the same.
        let host = || rustix::system::uname().nodename().to_string_lossy().trim().to_lowercase();
        let node = config.node_name.clone().or_else(|| std::env::var("NODE_NAME").ok());
        Self { kubeconfig: config.kubeconfig.clone(), node: node.unwrap_or_else(host) }
    }
}

/// Starts the client's thread at the first call. A kubeconfig's credential program, the files
/// that are read again and TLS handshakes all block, and must not delay a lease.
pub fn runtime() -> Result<Handle, Error> {
    static RUNNING: Mutex<Option<Handle>> = Mutex::new(None);
    let mut running = lock(&RUNNING);
    if let Some(handle) = &*running {
        return Ok(handle.clone());
    }
    let start = || {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        std::thread::Builder::new().name("kubernetes-api".into()).spawn(move || {
            // kube would log each failed try, which the callers report in their own words.
            let _quiet = tracing::dispatcher::set_default(&tracing::Dispatch::none());
            runtime.block_on(std::future::pending::<()>());
        })?;
        std::io::Result::Ok(handle)
    };
    let handle = start().map_err(|why| Error::Setup(format!("cannot start a thread: {why}")))?;
    Ok(running.insert(handle).clone())
}

pub async fn client(Endpoint { kubeconfig, node }: Endpoint) -> Result<kube::Client, Error> {
    if !is_node_name(&node) {
        return Err(Error::Setup(format!(
            "{node:?} is not a node's name; set kubernetes.node-name"
        )));
    }
    let mut config = match &kubeconfig {
        Some(file) => from_file(file).await.map_err(|why| {
            // A parser's further lines quote the file, which has secrets.
            let why = excerpt(why.to_string().lines().next().unwrap_or_default(), 300);
            Error::Setup(format!("cannot use the kubeconfig {}: {why}", file.display()))
        })?,
        None => kube::Config::incluster().map_err(|why| {
            Error::Setup(format!(
                "kubernetes.kubeconfig is not set, and the daemon has no service account ({why})"
            ))
        })?,
    };
    // The callers retry, with what is true by then.
    config.default_retry = false;
    config.try_into().map_err(|why| Error::Setup(format!("cannot use the credentials: {why}")))
}

async fn from_file(file: &Path) -> Result<kube::Config, Box<dyn std::error::Error + Send + Sync>> {
    // It can name a program, which the daemon would run.
    require_protected_file(file)?;
    let kubeconfig = Kubeconfig::read_from(file)?;
    let mut clusters = kubeconfig.clusters.iter().filter_map(|it| it.cluster.as_ref());
    let names_proxy = clusters.any(|it| it.proxy_url.is_some());
    let options = KubeConfigOptions::default();
    let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &options).await?;
    // A proxy in the environment is for the internet.
    if !names_proxy {
        config.proxy_url = None;
    }
    Ok(config)
}
