//! Kubernetes' API server, as far as a DRA driver uses it. It listens on the loopback address.

mod validation;
mod wire;

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Instant;

use serde_json::{Value, json};
use tempfile::TempDir;
pub use validation::Cluster;
use wire::Request;

const TOKEN: &str = "token-of-the-tests";
const SLICES: &str = "/apis/resource.k8s.io/v1/resourceslices";
const CLAIMS: &str = "/apis/resource.k8s.io/v1/namespaces/";
const PODS: &str = "/api/v1/namespaces/";

pub struct ApiServer {
    shared: Arc<Shared>,
    address: SocketAddr,
    folder: TempDir,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mood {
    #[default]
    Well,
    /// It hangs up.
    Away,
    /// It answers nothing until its mood changes.
    Silent,
    /// It refuses every request, and asks for a pause of two seconds.
    Throttling,
    /// The caller has no role.
    Forbidding,
}

#[derive(Default)]
struct State {
    cluster: Cluster,
    mood: Mood,
    slices: BTreeMap<String, Value>,
    /// By the end of the path.
    claims: BTreeMap<String, Value>,
    pods: BTreeMap<String, Value>,
    /// Each change of a slice. The first has version 1.
    events: Vec<Value>,
    /// How many times it has restarted, which breaks each watch.
    restarts: usize,
    /// How many times it has ended the watches in good order.
    timeouts: usize,
    /// The oldest version from which it can still watch.
    compacted: usize,
    /// An admission policy refuses the slices whose pool contains this.
    refused_pool: Option<String>,
    /// An admission policy refuses to delete the slices of this node.
    protected_node: Option<String>,
    requests: Vec<Instant>,
    writes: usize,
    is_stopped: bool,
}

impl ApiServer {
    pub const NODE: &str = "node1";
    pub const OTHER_NODE: &str = "node3";

    /// A current cluster with every feature.
    pub fn start() -> Self {
        Self::start_as(Cluster::default())
    }

    pub fn start_as(cluster: Cluster) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, shared) = (listener.local_addr().unwrap(), Arc::<Shared>::default());
        let server = Self { shared: shared.clone(), address, folder: TempDir::new().unwrap() };
        server.change(|state| state.cluster = cluster);
        let kubeconfig = format!(
            "current-context: test\n\
             contexts: [{{name: test, context: {{cluster: test, user: test}}}}]\n\
             clusters: [{{name: test, cluster: {{server: 'http://{address}'}}}}]\n\
             users: [{{name: test, user: {{token: {TOKEN}}}}}]\n"
        );
        std::fs::write(server.folder.path().join("kubeconfig"), kubeconfig).unwrap();
        thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !shared.lock().is_stopped) {
                let shared = shared.clone();
                thread::spawn(move || shared.serve(stream));
            }
        });
        server
    }

    /// The lines of configuration that lead to it.
    pub fn config(&self) -> String {
        let (file, node) = (self.folder.path().join("kubeconfig"), Self::NODE);
        format!("kubernetes.kubeconfig = {file:?}\nkubernetes.node-name = '{node}'")
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.shared.lock());
        self.shared.changed.notify_all();
    }

    pub fn set_mood(&self, mood: Mood) {
        self.change(|state| state.mood = mood);
    }

    pub fn set_away(&self, is_away: bool) {
        self.set_mood(if is_away { Mood::Away } else { Mood::Well });
    }

    pub fn restart_as(&self, cluster: Cluster) {
        self.change(|state| (state.cluster, state.restarts) = (cluster, state.restarts + 1));
    }

    /// Changes its features while the watches go on, like one of several servers behind a proxy.
    pub fn become_unnoticed(&self, cluster: Cluster) {
        self.change(|state| state.cluster = cluster);
    }

    /// Ends each watch as if its time were up.
    pub fn time_out_watches(&self) {
        self.change(|state| state.timeouts += 1);
    }

    /// Ends each watch, deletes the slices, and forgets how that came about.
    pub fn delete_slices_unseen(&self) {
        self.change(|state| {
            state.delete_all();
            (state.compacted, state.timeouts) = (state.events.len(), state.timeouts + 1);
        });
    }

    pub fn refuse_pool(&self, part_of_name: &str) {
        self.change(|state| state.refused_pool = Some(part_of_name.into()));
    }

    pub fn protect_slices_of(&self, node: &str) {
        self.change(|state| state.protected_node = Some(node.into()));
    }

    pub fn put_pod(&self, pod: Value) {
        let [namespace, name] = ["namespace", "name"].map(|it| text(&pod["metadata"][it]));
        let key = format!("{namespace}/pods/{name}");
        self.change(|state| drop(state.pods.insert(key, pod)));
    }

    pub fn put_claim(&self, claim: Value) {
        let [namespace, name] = ["namespace", "name"].map(|it| text(&claim["metadata"][it]));
        let key = format!("{namespace}/resourceclaims/{name}");
        self.change(|state| drop(state.claims.insert(key, claim)));
    }

    pub fn remove_claim(&self, namespace: &str, name: &str) {
        self.change(|state| {
            drop(state.claims.remove(&format!("{namespace}/resourceclaims/{name}")))
        });
    }

    /// As kubelet does when it starts.
    pub fn delete_slices(&self) {
        self.change(State::delete_all);
    }

    pub fn slices(&self) -> Vec<Value> {
        self.shared.lock().slices.values().cloned().collect()
    }

    /// Each version of a slice that it has ever stored.
    pub fn history(&self) -> Vec<Value> {
        self.shared.lock().events.iter().map(|event| event["object"].clone()).collect()
    }

    /// The devices that the scheduler sees: those of pools that are complete in their newest
    /// generation. Each has its pool's name added as `pool`.
    pub fn devices(&self) -> Vec<Value> {
        let (slices, mut devices) = (self.slices(), Vec::new());
        let pools = || slices.iter().map(|slice| &slice["spec"]["pool"]);
        for spec in slices.iter().map(|slice| &slice["spec"]) {
            let pool = &spec["pool"];
            let is_newer = |it: &Value| {
                it["name"] == pool["name"]
                    && it["generation"].as_i64() > pool["generation"].as_i64()
            };
            if pool["resourceSliceCount"] == pools().filter(|it| *it == pool).count()
                && !pools().any(is_newer)
            {
                for mut device in spec["devices"].as_array().cloned().unwrap_or_default() {
                    device["pool"] = pool["name"].clone();
                    devices.push(device);
                }
            }
        }
        devices
    }

    /// How often it has been asked to change a slice. Dry runs do not count.
    pub fn writes(&self) -> usize {
        self.shared.lock().writes
    }

    /// When each request came.
    pub fn requests(&self) -> Vec<Instant> {
        self.shared.lock().requests.clone()
    }
}

impl Drop for ApiServer {
    fn drop(&mut self) {
        self.change(|state| (state.is_stopped, state.mood) = (true, Mood::Away));
        // This wakes the listener.
        drop(TcpStream::connect(self.address));
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn serve(&self, mut stream: TcpStream) -> Option<()> {
        let request = Request::read(&stream)?;
        self.lock().requests.push(Instant::now());
        let mut state = self.changed.wait_while(self.lock(), |it| it.mood == Mood::Silent).unwrap();
        let (status, body) = match state.mood {
            Mood::Away | Mood::Silent => return None,
            Mood::Throttling => failure(429, "Too many requests, please try again later."),
            _ if request.token.as_deref() != Some(TOKEN) => failure(401, "Unauthorized"),
            Mood::Forbidding => failure(403, "resourceslices.resource.k8s.io is forbidden"),
            Mood::Well if request.query.contains_key("watch") => {
                drop(state);
                return self.watch(stream, &request);
            }
            Mood::Well => state.answer(request),
        };
        drop(state);
        self.changed.notify_all();
        wire::respond(&mut stream, status, &body)
    }

    fn watch(&self, mut stream: TcpStream, request: &Request) -> Option<()> {
        let (mut sent, restarts): (usize, _) =
            (request.query["resourceVersion"].parse().unwrap(), self.lock().restarts);
        let State { timeouts, compacted, .. } = *self.lock();
        wire::begin_stream(&mut stream)?;
        if sent < compacted {
            let (_, status) = failure(410, "too old resource version");
            return wire::send_event(&mut stream, &json!({"type": "ERROR", "object": status}));
        }
        let is_broken = |it: &State| it.restarts != restarts || it.mood != Mood::Well;
        loop {
            let is_quiet = |it: &mut State| {
                it.events.len() == sent && it.timeouts == timeouts && !is_broken(it)
            };
            let state = self.changed.wait_while(self.lock(), is_quiet).unwrap();
            if is_broken(&state) {
                return None;
            }
            if state.timeouts != timeouts {
                return wire::end_stream(&mut stream);
            }
            let event = state.events[sent].clone();
            drop(state);
            let node = selected_node(request.query.get("fieldSelector"));
            if event["object"]["spec"]["nodeName"].as_str() == node {
                wire::send_event(&mut stream, &event)?;
            }
            sent += 1;
        }
    }
}

impl State {
    fn answer(&mut self, Request { method, path, query, body, .. }: Request) -> (u16, Value) {
        let slice = path.strip_prefix(SLICES).map(|rest| rest.trim_start_matches('/'));
        let is_dry = query.contains_key("dryRun");
        self.writes += usize::from(method != "GET" && !is_dry);
        match (method.as_str(), slice) {
            ("GET", Some("")) => {
                let Some(node) = selected_node(query.get("fieldSelector")) else {
                    return failure(403, "only the node's own slices may be listed");
                };
                let items = self.slices.values().filter(|it| it["spec"]["nodeName"] == node);
                let metadata = json!({"resourceVersion": self.events.len().to_string()});
                (200, json!({"metadata": metadata, "items": Vec::from_iter(items)}))
            }
            ("POST", Some("")) => self.store(body, None, is_dry),
            ("PUT", Some(name)) => match self.slices.get(name) {
                Some(old) => self.store(body, Some(old.clone()), is_dry),
                None => not_found(),
            },
            ("DELETE", Some(name)) if self.is_protected(name) => {
                failure(403, "ValidatingAdmissionPolicy 'own-slices' denied request")
            }
            ("DELETE", Some(name)) => self.delete(name).map_or_else(not_found, |it| (200, it)),
            ("GET", None) if let Some(node) = known_node(path.strip_prefix("/api/v1/nodes/")) => {
                (200, json!({"metadata": {"name": node, "uid": format!("uid-of-{node}")}}))
            }
            ("GET", None) if let Some(key) = path.strip_prefix(PODS) => {
                self.pods.get(key).map_or_else(not_found, |pod| (200, pod.clone()))
            }
            ("GET", None) => {
                let claim = path.strip_prefix(CLAIMS).and_then(|key| self.claims.get(key));
                claim.map_or_else(not_found, |claim| (200, claim.clone()))
            }
            _ => failure(403, "the driver's role does not allow that"),
        }
    }

    fn store(&mut self, mut slice: Value, old: Option<Value>, is_dry: bool) -> (u16, Value) {
        let name = text(&slice["metadata"]["name"]).to_owned();
        let version = |slice: &Value| slice["metadata"]["resourceVersion"].clone();
        if self
            .slices
            .get(&name)
            .is_some_and(|stored| old.is_none() || version(stored) != version(&slice))
        {
            return failure(409, "the object exists already, or has been modified");
        }
        self.cluster.normalise(&mut slice["spec"]);
        if let Err(why) = self.cluster.validate(&slice, old.as_ref()) {
            return failure(
                422,
                &format!("ResourceSlice.resource.k8s.io {name:?} is invalid: {why}"),
            );
        }
        if self
            .refused_pool
            .as_ref()
            .is_some_and(|it| text(&slice["spec"]["pool"]["name"]).contains(it))
        {
            return failure(422, "ValidatingAdmissionPolicy 'site' denied request");
        }
        if !is_dry {
            slice = self.record(if old.is_some() { "MODIFIED" } else { "ADDED" }, slice);
            self.slices.insert(name, slice.clone());
        }
        (if old.is_some() { 200 } else { 201 }, slice)
    }

    fn is_protected(&self, name: &str) -> bool {
        let node = self.slices.get(name).map(|slice| text(&slice["spec"]["nodeName"]));
        node.is_some() && node == self.protected_node.as_deref()
    }

    fn delete(&mut self, name: &str) -> Option<Value> {
        let slice = self.slices.remove(name)?;
        Some(self.record("DELETED", slice))
    }

    fn delete_all(&mut self) {
        for name in Vec::from_iter(self.slices.keys().cloned()) {
            self.delete(&name);
        }
    }

    fn record(&mut self, kind: &str, mut slice: Value) -> Value {
        slice["metadata"]["resourceVersion"] = (self.events.len() + 1).to_string().into();
        self.events.push(json!({"type": kind, "object": slice}));
        slice
    }
}

fn known_node(name: Option<&str>) -> Option<&'static str> {
    [ApiServer::NODE, ApiServer::OTHER_NODE].into_iter().find(|it| name == Some(it))
}

fn selected_node(selector: Option<&String>) -> Option<&'static str> {
    known_node(selector?.strip_prefix("spec.nodeName=")?.strip_suffix(",spec.driver=hostler"))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn not_found() -> (u16, Value) {
    failure(404, "not found")
}

fn failure(code: u16, message: &str) -> (u16, Value) {
    (
        code,
        json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "message": message, "code": code}),
    )
}
