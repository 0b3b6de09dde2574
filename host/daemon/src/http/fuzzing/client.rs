//! Sends a script of requests to the routes. Each line is `METHOD PATH [BODY]`.
//!
//! `$ID` stands for the id in the last answer that had one, `$LEASE` for the newest lease, `$SOON`
//! for the time in an hour, and `$NEW` for a number that no earlier request has had.

use std::cell::Cell;
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::Router;
use axum::body::Body;
use axum::http::{Request, StatusCode};
use hostler_api::{Job, Refusal, Status};
use hostler_test_support::fuzz;
use hostler_test_support::programs::Running;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::node::Node;
use crate::http::connections::Peer;
use crate::http::routes;

const MOST_REQUESTS: usize = 12;
/// A client that is kept waiting, as in a long poll, hangs up after this time.
const PATIENCE: Duration = Duration::from_millis(150);
/// These routes leave the simulated hardware changed for later scripts, or answer with a stream.
const LEFT_OUT: [&str; 3] = ["/simulation", "/reset", "/backup"];

pub struct Client {
    pub node: Node,
    routes: Router,
    peer: Peer,
    /// The only process that a request may name.
    container: Running,
    sent: Cell<u64>,
}

impl Client {
    pub fn new(node: Node) -> Self {
        let (socket, _) = node.runtime.block_on(async { UnixStream::pair() }).unwrap();
        let credentials = socket.peer_cred().unwrap();
        let socket = Arc::new(socket.as_fd().try_clone_to_owned().unwrap());
        // It ends when its input closes, even if this process aborts.
        let container = Running(Command::new("cat").stdin(Stdio::piped()).spawn().unwrap());
        let routes = routes::all(node.daemon.clone());
        Self { node, routes, peer: Peer { credentials, socket }, container, sent: Cell::new(0) }
    }

    /// Every request of an example must succeed.
    #[track_caller]
    pub fn fuzz(&self, examples: &[&str]) {
        fuzz::run_slow(examples, |mutant| {
            let is_example = mutant.bytes == examples[mutant.of].as_bytes();
            self.run(&mutant.text(), is_example)
        });
    }

    /// Returns whether any request succeeded or was kept waiting.
    fn run(&self, script: &str, must_succeed: bool) -> bool {
        let soon = (UNIX_EPOCH.elapsed().unwrap().as_secs() + 3600) * 1000;
        let (mut id, mut succeeded, mut changed) = (0, false, Vec::new());
        let mut submitted = Vec::new();
        for line in script.lines().take(MOST_REQUESTS) {
            let newest = self.node.daemon.engine.state().ledger().leases().map(|it| it.id.0).max();
            let line = line.replace("$ID", &id.to_string()).replace("$SOON", &soon.to_string());
            let line = line.replace("$LEASE", &newest.unwrap_or(0).to_string());
            let line = line.replace("$NEW", &self.sent.replace(self.sent.get() + 1).to_string());
            let Some(request) = self.request(&line) else { continue };
            let (changes, path) = (!request.method().is_safe(), request.uri().path().to_owned());
            let answer = self.send(request, if must_succeed { Duration::MAX } else { PATIENCE });
            match answer {
                Some((status, body)) if status.is_success() => {
                    let body = serde_json::from_slice::<Value>(&body).unwrap_or_default();
                    (id, succeeded) = (body["id"].as_u64().unwrap_or(id), true);
                    submitted.extend((path == "/v1/jobs").then_some(id));
                }
                // An answer to HEAD has no body.
                Some((_, body)) if body.is_empty() => continue,
                Some((status, body)) => {
                    let refusal: Refusal = serde_json::from_slice(&body).unwrap();
                    assert!(!must_succeed && !status.is_server_error(), "{line}: {refusal:?}");
                    continue;
                }
                None => succeeded = true,
            }
            changed.extend(changes.then_some(path));
        }
        if !changed.is_empty() {
            self.check();
            self.undo(&changed, &submitted);
        }
        succeeded
    }

    fn request(&self, line: &str) -> Option<Request<Body>> {
        let (method, rest) = line.split_once(' ')?;
        let (uri, body) = rest.split_once(' ').unwrap_or((rest, ""));
        let body = match serde_json::from_str::<Value>(body) {
            Ok(mut json) if json.get("pid").is_some() => {
                json["pid"] = self.container.0.id().into();
                json.to_string()
            }
            _ => body.into(),
        };
        let request = Request::builder().method(method).uri(uri).extension(self.peer.clone());
        let request = request.body(Body::from(body)).ok()?;
        LEFT_OUT.iter().all(|it| !request.uri().path().contains(it)).then_some(request)
    }

    fn send(&self, request: Request<Body>, patience: Duration) -> Option<(StatusCode, Vec<u8>)> {
        self.node.runtime.block_on(async {
            let answer = TowerToHyperService::new(self.routes.clone()).call(request);
            let (head, body) = timeout(patience, answer).await.ok()?.unwrap().into_parts();
            Some((head.status, axum::body::to_bytes(body, usize::MAX).await.unwrap().into()))
        })
    }

    pub fn ask<T: DeserializeOwned>(&self, line: &str) -> T {
        let (status, body) = self.send(self.request(line).unwrap(), Duration::MAX).unwrap();
        assert!(status.is_success(), "{line}: {}", String::from_utf8_lossy(&body));
        serde_json::from_slice(&body).unwrap()
    }

    /// Whatever one user has asked for, the others can still see the node.
    fn check(&self) {
        self.node.check();
        self.ask::<Status>("GET /v1/status");
        self.ask::<Vec<Job>>("GET /v1/jobs?limit=20");
    }

    fn undo(&self, changed: &[String], submitted: &[u64]) {
        let undo = |line: &str| drop(self.send(self.request(line).unwrap(), Duration::MAX));
        let has = |word| changed.iter().any(|path| path.contains(word));
        if has("jobs") {
            undo(r#"POST /v1/jobs/cancel {"all":true}"#);
            undo(&format!(r#"POST /v1/runners/report {{"closed":{submitted:?}}}"#));
        }
        if has("maintenance") {
            undo("DELETE /v1/maintenance/schedule");
            undo("DELETE /v1/maintenance");
        }
        for path in changed.iter().filter(|path| path.ends_with("/drain")) {
            undo(&format!("DELETE {path}"));
        }
        self.node.end_leases();
    }
}
