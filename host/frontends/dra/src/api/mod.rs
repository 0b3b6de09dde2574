//! The calls to Kubernetes' API server. Each is tried once, and has a deadline.

mod connection;
mod error;
pub mod pod;
mod watch;

use std::time::Duration;

pub use connection::Endpoint;
pub use error::Error;
use http_body_util::{BodyExt, Limited};
use hyper::header::{ACCEPT, CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use hyper::{Method, Request, Response};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceSlice};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ListMeta, ObjectMeta};
use kube::client::Body;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::runtime::Handle;
use tokio::time::timeout;
pub use watch::{Change, Watch};

use crate::names::DRIVER;

const GROUP: &str = "/apis/resource.k8s.io/v1";
const DEADLINE: Duration = Duration::from_secs(10);
/// Far more than a node's slices take together.
const LARGEST_ANSWER: usize = 32 << 20;

pub struct Api {
    pub node: String,
    client: kube::Client,
    /// Of the thread on which the client runs.
    runtime: Handle,
}

#[derive(Deserialize)]
pub struct SliceList {
    pub metadata: ListMeta,
    #[serde(default)]
    pub items: Vec<ResourceSlice>,
}

impl Api {
    pub async fn connect(endpoint: &Endpoint) -> Result<Self, Error> {
        let runtime = connection::runtime()?;
        let client = on(&runtime, connection::client(endpoint.clone())).await?;
        Ok(Self { node: endpoint.node.clone(), client, runtime })
    }

    pub async fn claim(&self, namespace: &str, name: &str) -> Result<ResourceClaim, Error> {
        self.call(Method::GET, &path_of(GROUP, namespace, "resourceclaims", name)?, None).await
    }

    pub async fn pod(&self, namespace: &str, name: &str) -> Result<pod::Pod, Error> {
        self.call(Method::GET, &path_of("/api/v1", namespace, "pods", name)?, None).await
    }

    pub async fn node_uid(&self) -> Result<String, Error> {
        #[derive(Deserialize)]
        struct Node {
            metadata: ObjectMeta,
        }
        match self.call::<Node>(Method::GET, &format!("/api/v1/nodes/{}", self.node), None).await {
            Err(error) if error.is_not_found() => Err(Error::NoNode(self.node.clone())),
            node => Ok(node?.metadata.uid.unwrap_or_default()),
        }
    }

    /// Lists this driver's slices on this node.
    pub async fn slices(&self) -> Result<SliceList, Error> {
        self.call(Method::GET, &self.own_slices(), None).await
    }

    /// Follows those slices from a version on. The server ends the watch after some minutes.
    pub async fn watch(&self, version: &str) -> Result<Watch, Error> {
        // The spread keeps a cluster's nodes from returning all at once.
        let seconds = fastrand::u64(300..600);
        let version = serde_urlencoded::to_string([("resourceVersion", version)]);
        let path = format!(
            "{}&watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}&{}",
            self.own_slices(),
            version.unwrap_or_default()
        );
        let response =
            on(&self.runtime, send(self.client.clone(), Method::GET, path, None)).await?;
        Ok(Watch::new(response.into_body(), Duration::from_secs(seconds) + DEADLINE))
    }

    /// Creates a slice, or replaces the version that it names. Returns what the server has stored.
    pub async fn write(&self, slice: &ResourceSlice) -> Result<ResourceSlice, Error> {
        let ObjectMeta { name, resource_version, .. } = &slice.metadata;
        let (method, path) = match (name, resource_version) {
            (Some(name), Some(_)) => (Method::PUT, format!("{GROUP}/resourceslices/{name}")),
            _ => (Method::POST, format!("{GROUP}/resourceslices")),
        };
        self.call(method, &path, Some(slice)).await
    }

    /// Returns what the server would store of a new slice, and stores nothing.
    pub async fn dry_run(&self, slice: &ResourceSlice) -> Result<ResourceSlice, Error> {
        self.call(Method::POST, &format!("{GROUP}/resourceslices?dryRun=All"), Some(slice)).await
    }

    pub async fn delete(&self, name: &str) -> Result<(), Error> {
        let path = format!("{GROUP}/resourceslices/{name}");
        match self.call::<IgnoredAny>(Method::DELETE, &path, None).await {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }

    fn own_slices(&self) -> String {
        let node = &self.node;
        format!(
            "{GROUP}/resourceslices?fieldSelector=spec.nodeName%3D{node}%2Cspec.driver%3D{DRIVER}"
        )
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        slice: Option<&ResourceSlice>,
    ) -> Result<T, Error> {
        let body = slice.map(serde_json::to_vec).transpose().map_err(Error::malformed)?;
        let response = send(self.client.clone(), method, path.into(), body);
        let answer = on(&self.runtime, async { read(response.await?).await }).await?;
        serde_json::from_slice(&answer).map_err(Error::malformed)
    }
}

fn path_of(group: &str, namespace: &str, kind: &str, name: &str) -> Result<String, Error> {
    match [namespace, name].iter().find(|it| !hostler_kubernetes::is_node_name(it)) {
        Some(bad) => Err(Error::Malformed(format!("{bad:?} is not the name of an object"))),
        None => Ok(format!("{group}/namespaces/{namespace}/{kind}/{name}")),
    }
}

/// Runs `work` on the client's thread, until the deadline at most.
async fn on<T: Send + 'static>(
    runtime: &Handle,
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    // Dropping the set cancels the work, so a write that was given up is not sent later.
    let mut task = tokio::task::JoinSet::new();
    task.spawn_on(work, runtime);
    match timeout(DEADLINE, task.join_next()).await {
        Ok(Some(Ok(result))) => result,
        _ => Err(Error::Unreachable(format!("no answer came in {}s", DEADLINE.as_secs()))),
    }
}

async fn send(
    client: kube::Client,
    method: Method,
    path: String,
    body: Option<Vec<u8>>,
) -> Result<Response<Body>, Error> {
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header(ACCEPT, "application/json")
        .header(CONTENT_TYPE, "application/json")
        .header(USER_AGENT, concat!("hostler/", env!("CARGO_PKG_VERSION")))
        .body(body.map_or_else(Body::empty, Body::from))
        .map_err(Error::malformed)?;
    let response = client.send(request).await.map_err(|error| Error::unreachable(&error))?;
    if response.status().is_success() {
        return Ok(response);
    }
    let seconds = response.headers().get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
    let status = response.status().as_u16();
    Err(Error::refused(status, &read(response).await?, seconds.map(Duration::from_secs)))
}

async fn read(response: Response<Body>) -> Result<Vec<u8>, Error> {
    let body = Limited::new(response.into_body(), LARGEST_ANSWER).collect().await;
    Ok(body.map_err(|error| Error::unreachable(&*error))?.to_bytes().into())
}
