//! A daemon in this process, with its store and its plugins, on a simulated node.
//!
//! The jobs' process is the test itself, so the steps that would end it are answered here, and not
//! run. Leases are advisory, and all the daemon's paths are in a temporary folder.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hostler_core::{Availability, Input, Lease, LeaseId, Outcome, Step, WHOLE};
use hostler_engine::store::Store;
use hostler_engine::{Engine, Setup};
use hostler_sandbox::Compiler;
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::config::{ActiveConfig, Config, Loaded, Options};
use crate::daemon::Daemon;
use crate::front_ends::FrontEnds;

const SETTINGS: &str = r#"state-dir = "state"
plugin-dir = "plugins"
socket = "hostler.sock"
isolation.mode = "advisory"
fence.mode = "off"
"#;

pub struct Node {
    pub runtime: Runtime,
    pub daemon: Daemon,
    store: Store,
    folder: TempDir,
}

impl Node {
    /// A path in `config` is relative to [`Self::path`].
    pub fn start(config: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        // This is where the end-to-end tests keep the compiled plugins.
        let program = std::env::current_exe().unwrap();
        let cache = program.ancestors().nth(3).unwrap().join("tmp/plugin-cache");
        let file = folder.path().join("hostler.toml");
        fs::write(&file, format!("cache-dir = {cache:?}\n{SETTINGS}{config}")).unwrap();
        let simulate = Some("dgx1-v100".into());
        let options = Options { config: Some(file), simulate, ..Options::default() };
        let Loaded { config, paths, files, stamp } = Config::load(&options).unwrap();
        assert!(paths.state.starts_with(folder.path()));
        fs::create_dir(&paths.state).unwrap();

        let settings = config.settings();
        let setup = Setup {
            accounts: settings.accounts().unwrap(),
            settings,
            paths,
            config_stamp: stamp,
            simulated: options.simulated_node().unwrap().map(|node| (node, "test".into())),
            must_enforce: false,
            compiler: Compiler::InProcess,
        };
        let (engine, mut tasks) = hostler_engine::open(setup).unwrap();
        let front_ends = FrontEnds::new(&engine).unwrap();
        front_ends.configure(&config);
        let status = files.status(config.fixed(), Vec::new());
        let (config, files) = (Arc::new(config), Arc::new(files));
        let config = ActiveConfig { config, files, status, notifier: Arc::default() };
        let daemon = Daemon::new(engine.clone(), front_ends, config);

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.spawn(answer_steps(engine.clone(), tasks.take_steps()));
        runtime.block_on(async {
            tasks.start(&engine).await;
            daemon.front_ends.start().await;
            engine.start_granting();
        });
        let store = Store::connect(&engine.paths.state).unwrap();
        let node = Self { runtime, daemon, store, folder };
        node.wait_until_free();
        node
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Runs the daemon's tasks until the condition holds.
    pub fn wait_until(&self, what: &str, holds: impl Fn() -> bool) {
        let wait = async {
            while !holds() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        let waited = async { tokio::time::timeout(Duration::from_secs(300), wait).await };
        assert!(self.runtime.block_on(waited).is_ok(), "it never happened that {what}");
    }

    /// Asserts that no device is leased beyond its whole, and that a restart would find each lease.
    pub fn check(&self) {
        let state = self.daemon.engine.state();
        let mut shares = BTreeMap::new();
        let outer = state.ledger().holding().filter(|lease| lease.within.is_none());
        for held in outer.flat_map(Lease::devices) {
            *shares.entry(&held.id).or_insert(0) += held.share;
        }
        assert!(shares.values().all(|&share| share <= WHOLE), "{shares:?}");

        let stored = self.store.live_leases().unwrap();
        for lease in state.ledger().leases() {
            let stored = stored.iter().find(|it| it.id == lease.id).expect("a lease is not stored");
            assert_eq!((&stored.request, &stored.user), (&lease.request, &lease.user));
            assert_eq!((stored.devices(), stored.outcome), (lease.devices(), lease.outcome));
        }
    }

    /// Asserts that every lease can be ended, and that every device is then ready again.
    pub fn end_leases(&self) {
        let engine = &self.daemon.engine;
        let ids = Vec::from_iter(engine.state().ledger().leases().map(|lease| lease.id));
        for id in ids.into_iter().rev() {
            // It may have ended with another.
            drop(engine.state().handle(Input::End(id, Outcome::Released, None)));
        }
        self.wait_until_free();
    }

    fn wait_until_free(&self) {
        self.wait_until("all devices were free and ready", || {
            let state = self.daemon.engine.state();
            let (ledger, count) = (state.ledger(), state.ledger().inventory().devices().len());
            let is_ready = |at| *ledger.availability(at) == Availability::Ready;
            count > 0 && (0..count).all(is_ready) && ledger.leases().next().is_none()
        });
    }
}

async fn answer_steps(engine: Arc<Engine>, mut steps: UnboundedReceiver<(LeaseId, Step)>) {
    while let Some((id, step)) = steps.recv().await {
        match step {
            Step::Watch => {}
            Step::Prepare => drop(engine.state().handle(Input::Prepared(id, Ok(())))),
            _ => drop(engine.state().handle(Input::Finished(id, step))),
        }
    }
}
