//! Serves all of the driver's services on one socket, where kubelet finds it by itself.

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use hostler_core::printable;
use hostler_engine::runtime::lock;
use hostler_kubernetes::kubelet::{Error, Instance, bind, incoming};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tonic::body::Body;
use tonic::codegen::{BoxFuture, BoxStream, Service, http};
use tonic::{Request, Response, Status};

use super::authority::Connection;
use super::protocol::dra::dra_plugin_server::{self, DraPlugin, DraPluginServer};
use super::protocol::dra::{Batch, PreparedBatch, Unprepared, UnpreparedBatch};
use super::protocol::health::dra_resource_health_server::{
    self, DraResourceHealth, DraResourceHealthServer,
};
use super::protocol::health::{Everything, Report};
use super::protocol::registration::registration_server::{Registration, RegistrationServer};
use super::protocol::registration::{Introduction, Nothing, Verdict};
use super::protocol::{Call, ClaimName, DRA_SERVICE, HEALTH_SERVICE, PLUGIN_KIND, REGISTRY};
use crate::names::DRIVER;

/// kubelet looks at new sockets once a second.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(5);

/// Dropping it removes the socket, upon which kubelet forgets the driver.
pub struct Server {
    path: PathBuf,
    instance: Instance,
    since: Instant,
    services: Services,
    _task: JoinSet<Result<(), tonic::transport::Error>>,
}

#[derive(Clone)]
struct Services {
    calls: mpsc::Sender<Call>,
    /// kubelet's last answer to the driver's introduction.
    verdict: Arc<Mutex<Option<Verdict>>>,
}

impl Server {
    /// `folder` is kubelet's.
    pub fn listen(folder: &Path, calls: mpsc::Sender<Call>) -> Result<Self, Error> {
        let path = socket_in(folder);
        let open = || -> io::Result<_> {
            let listener = bind(&path)?;
            fs::set_permissions(&path, Permissions::from_mode(0o600))?;
            Ok((listener, Instance::at(&path)?))
        };
        let (listener, instance) =
            open().map_err(|cause| Error::new("listen on", &path, &cause))?;
        let (services, mut task) = (Services { calls, verdict: Arc::default() }, JoinSet::new());
        let server = tonic::transport::Server::builder();
        let connections = incoming(listener).map_ok(Connection::new);
        task.spawn(server.serve_with_incoming(services.clone(), connections));
        Ok(Self { path, instance, since: Instant::now(), services, _task: task })
    }

    /// Whether a kubelet with this folder would find the socket.
    pub fn is_in(&self, folder: &Path) -> bool {
        self.path == socket_in(folder) && self.is_in_place()
    }

    fn is_in_place(&self) -> bool {
        Instance::at(&self.path).is_ok_and(|found| found == self.instance)
    }

    /// Why kubelet does not know the driver, although it should by now.
    pub fn problem(&self) -> Option<String> {
        match &*lock(&self.services.verdict) {
            Some(Verdict { registered: true, .. }) => None,
            Some(Verdict { error, .. }) => {
                Some(format!("kubelet has refused the driver: {}", printable(error)))
            }
            None => (self.since.elapsed() >= REGISTRATION_TIMEOUT)
                .then(|| format!("kubelet has not called {}", self.path.display())),
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.is_in_place() {
            // The next server replaces a socket that is left.
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn socket_in(folder: &Path) -> PathBuf {
    folder.join(REGISTRY).join(format!("{DRIVER}-reg.sock"))
}

impl Services {
    async fn send(&self, call: Call) -> tonic::Result<()> {
        self.calls.send(call).await.map_err(|_| stopping())
    }
}

fn stopping() -> Status {
    Status::unavailable("the daemon is stopping")
}

fn names(batch: Request<Batch>) -> Vec<ClaimName> {
    batch.into_inner().claims.into_iter().map(ClaimName::from).collect()
}

/// Passes each request to the service that its path names.
impl Service<http::Request<Body>> for Services {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        match request.uri().path().split('/').nth(1) {
            Some(dra_plugin_server::SERVICE_NAME) => {
                DraPluginServer::new(self.clone()).call(request)
            }
            Some(dra_resource_health_server::SERVICE_NAME) => {
                DraResourceHealthServer::new(self.clone()).call(request)
            }
            _ => RegistrationServer::new(self.clone()).call(request),
        }
    }
}

#[tonic::async_trait]
impl Registration for Services {
    async fn get_info(&self, _: Request<Nothing>) -> tonic::Result<Response<Introduction>> {
        Ok(Response::new(Introduction {
            kind: PLUGIN_KIND.into(),
            name: DRIVER.into(),
            endpoint: String::new(),
            services: vec![DRA_SERVICE.into(), HEALTH_SERVICE.into()],
        }))
    }

    async fn notify_registration_status(
        &self,
        verdict: Request<Verdict>,
    ) -> tonic::Result<Response<Nothing>> {
        if verdict.get_ref().registered {
            tracing::info!("kubelet has registered the DRA driver");
        }
        *lock(&self.verdict) = Some(verdict.into_inner());
        Ok(Response::new(Nothing {}))
    }
}

#[tonic::async_trait]
impl DraPlugin for Services {
    async fn node_prepare_resources(
        &self,
        batch: Request<Batch>,
    ) -> tonic::Result<Response<PreparedBatch>> {
        let (claims, (reply, results)) = (names(batch), oneshot::channel());
        self.send(Call::Prepare { claims: claims.clone(), reply }).await?;
        let results = claims.into_iter().zip(results.await.map_err(|_| stopping())?);
        let claims = results.map(|(claim, result)| (claim.uid, result.into())).collect();
        Ok(Response::new(PreparedBatch { claims }))
    }

    async fn node_unprepare_resources(
        &self,
        batch: Request<Batch>,
    ) -> tonic::Result<Response<UnpreparedBatch>> {
        let (claims, (reply, done)) = (names(batch), oneshot::channel());
        self.send(Call::Unprepare { claims: claims.clone(), reply }).await?;
        done.await.map_err(|_| stopping())?;
        let claims = claims.into_iter().map(|claim| (claim.uid, Unprepared::default())).collect();
        Ok(Response::new(UnpreparedBatch { claims }))
    }
}

#[tonic::async_trait]
impl DraResourceHealth for Services {
    type NodeWatchResourcesStream = BoxStream<Report>;

    async fn node_watch_resources(
        &self,
        _: Request<Everything>,
    ) -> tonic::Result<Response<BoxStream<Report>>> {
        let (sender, mut reports) = mpsc::channel(1);
        self.send(Call::WatchHealth(sender)).await?;
        let stream = futures_util::stream::poll_fn(move |context| {
            reports.poll_recv(context).map(|devices| {
                Some(Ok(Report { findings: devices?.into_iter().map(Into::into).collect() }))
            })
        });
        Ok(Response::new(Box::pin(stream)))
    }
}
