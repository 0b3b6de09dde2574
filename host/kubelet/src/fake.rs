//! kubelet's side of both protocols, for tests. Its calls block, and panic if they cannot be made.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tonic::transport::{Channel, Server};
use tonic::{Request, Response, Status};

use crate::device_plugin::device_plugin_client::DevicePluginClient;
use crate::device_plugin::registration_server::{Registration, RegistrationServer};
use crate::device_plugin::{self as wire, Introduction, Nothing, Questions, Selections};
use crate::pod_resources::pod_resources_lister_server::{
    PodResourcesLister, PodResourcesListerServer,
};
use crate::pod_resources::{Container, Everything, Pod, Pods, Units};
use crate::socket::{self, PLUGINS, POD_RESOURCES, REGISTRATION};
use crate::{Delivery, Holding, Passed, Unit};

/// The real one waits for ever.
const PATIENCE: Duration = Duration::from_secs(120);

/// Dropping it is kubelet's death: its sockets stay behind.
pub struct Kubelet {
    runtime: Handle,
    thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    shared: Shared,
}

impl Drop for Kubelet {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            drop(thread.join());
        }
    }
}

#[derive(Clone)]
struct Shared {
    folder: PathBuf,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    clients: BTreeMap<String, DevicePluginClient<Channel>>,
    units: BTreeMap<String, Vec<Unit>>,
    streams: JoinSet<()>,
    holdings: Vec<Holding>,
    lists: usize,
}

impl Kubelet {
    /// Like the real one, it first removes every plugin's socket.
    pub fn start(folder: &Path, holdings: Vec<Holding>) -> std::io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let state = Arc::new(Mutex::new(State { holdings, ..State::default() }));
        let shared = Shared { folder: folder.into(), state };
        std::fs::create_dir_all(folder.join(PLUGINS))?;
        for entry in std::fs::read_dir(folder.join(PLUGINS))? {
            std::fs::remove_file(entry?.path())?;
        }
        let entered = runtime.enter();
        let listen = |name| {
            let path = folder.join(name);
            std::fs::create_dir_all(path.parent().unwrap_or(folder))?;
            socket::bind(&path).map(socket::incoming)
        };
        let pods = PodResourcesListerServer::new(shared.clone());
        runtime.spawn(Server::builder().serve_with_incoming(pods, listen(POD_RESOURCES)?));
        let registration = RegistrationServer::new(shared.clone());
        runtime.spawn(Server::builder().serve_with_incoming(registration, listen(REGISTRATION)?));
        drop(entered);
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
        let thread = std::thread::spawn(move || runtime.block_on(stopped).unwrap_or_default());
        Ok(Self { runtime: handle, thread: Some((stop, thread)), shared })
    }

    /// Takes on a plugin that serves at this name in the plugins' folder, but does not register.
    pub fn discover(&self, resource: &str, socket_name: &str) -> Result<(), Status> {
        self.runtime.block_on(self.shared.follow(resource.into(), socket_name))
    }

    /// The latest list of each resource whose stream is open.
    pub fn units(&self) -> BTreeMap<String, Vec<Unit>> {
        self.shared.state().units.clone()
    }

    pub fn close_streams(&self) {
        let mut state = self.shared.state();
        state.streams.abort_all();
        state.units.clear();
    }

    pub fn set_holdings(&self, holdings: Vec<Holding>) {
        self.shared.state().holdings = holdings;
    }

    /// How often it has been asked for its pods.
    pub fn lists(&self) -> usize {
        self.shared.state().lists
    }

    /// The call that asks least of a plugin.
    pub fn ask_options(&self, resource: &str) {
        let mut client = self.client(resource);
        let answer = self.runtime.block_on(client.get_device_plugin_options(Nothing {}));
        answer.expect("it answered when it registered");
    }

    pub fn prefer(
        &self,
        resource: &str,
        [available, required]: [&[String]; 2],
        count: i32,
    ) -> Vec<String> {
        let question =
            wire::Question { available: available.into(), required: required.into(), count };
        let mut client = self.client(resource);
        let answer = client.get_preferred_allocation(Questions { containers: vec![question] });
        let answer = self.runtime.block_on(answer).expect("an error would fail the pod");
        answer.into_inner().containers.remove(0).ids
    }

    pub fn allocate(&self, resource: &str, ids: &[String]) -> Result<Delivery, String> {
        let request = Selections { containers: vec![wire::Selection { ids: ids.into() }] };
        let answer = self.runtime.block_on(self.client(resource).allocate(request));
        let answer = answer.map_err(|status| status.message().to_owned())?;
        let wire::Delivery { variables, nodes, mounts, cdi_devices } =
            answer.into_inner().containers.remove(0);
        let node = |it: wire::Node| Passed {
            host: it.host_path,
            container: it.container_path,
            read_only: !it.permissions.contains('w'),
        };
        let mount = |it: wire::Mount| Passed {
            host: it.host_path,
            container: it.container_path,
            read_only: it.read_only,
        };
        Ok(Delivery {
            variables,
            nodes: nodes.into_iter().map(node).collect(),
            mounts: mounts.into_iter().map(mount).collect(),
            cdi_devices: cdi_devices.into_iter().map(|it| it.name).collect(),
        })
    }

    fn client(&self, resource: &str) -> DevicePluginClient<Channel> {
        self.shared.state().clients[resource].clone()
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn follow(&self, resource: String, socket_name: &str) -> tonic::Result<()> {
        let channel = socket::connect(&self.folder.join(PLUGINS).join(socket_name), PATIENCE).await;
        let channel = channel.map_err(|error| Status::unavailable(error.to_string()))?;
        let mut client = DevicePluginClient::new(channel);
        let options = client.get_device_plugin_options(Nothing {}).await?.into_inner();
        if !options.has_preferences {
            return Err(Status::invalid_argument("wrong options"));
        }
        let (mut stream, shared) = (client.list_and_watch(Nothing {}).await?, self.clone());
        let mut state = self.state();
        state.clients.insert(resource.clone(), client);
        state.streams.spawn(async move {
            let unit = |it: wire::Unit| Unit {
                healthy: it.health == "Healthy",
                numa_node: it.place.and_then(|place| place.nodes.first()?.id.try_into().ok()),
                id: it.id,
            };
            while let Ok(Some(listing)) = stream.get_mut().message().await {
                let units = listing.units.into_iter().map(unit).collect();
                shared.state().units.insert(resource.clone(), units);
            }
            shared.state().units.remove(&resource);
        });
        Ok(())
    }
}

#[tonic::async_trait]
impl Registration for Shared {
    async fn register(&self, request: Request<Introduction>) -> tonic::Result<Response<Nothing>> {
        let Introduction { version, socket_name, resource, .. } = request.into_inner();
        if version != "v1beta1" {
            return Err(Status::invalid_argument("wrong version"));
        }
        self.follow(resource, &socket_name).await.map(|()| Response::new(Nothing {}))
    }
}

#[tonic::async_trait]
impl PodResourcesLister for Shared {
    async fn list(&self, _: Request<Everything>) -> tonic::Result<Response<Pods>> {
        let pod = |Holding { namespace, pod, container, resource, ids }| {
            let units = |id| Units { resource: resource.clone(), ids: vec![id] };
            let units = ids.into_iter().map(units).collect();
            Pod { name: pod, namespace, containers: vec![Container { name: container, units }] }
        };
        let mut state = self.state();
        state.lists += 1;
        Ok(Response::new(Pods { pods: state.holdings.iter().cloned().map(pod).collect() }))
    }
}
