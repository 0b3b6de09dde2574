//! Opens the store, takes over what an earlier daemon left, and starts the engine's tasks.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use hostler_core::{LeaseId, Step};
use hostler_sandbox::{Compiler, Sandbox};
use tokio::sync::{mpsc, oneshot, watch};

use crate::accounts::Accounts;
use crate::device_events::DeviceEventLog;
use crate::hardware::Machine;
use crate::isolation::{FenceManager, recovery};
use crate::plugins::{self, DiscoveryWorkers, PluginHistory, PluginValidator, Report};
use crate::settings::{Paths, Settings};
use crate::stamp::Stamp;
use crate::store::Store;
use crate::{
    Engine, Error, InvalidSetting, NodeState, clock, lease_folders, maintenance, steps, tasks,
};

/// How long the first answer waits for the first discovery, so that it is not an empty list.
const FIRST_DISCOVERY_TIMEOUT: Duration = Duration::from_secs(2);

/// What the engine starts from. The caller holds the state folder's lock.
pub struct Setup {
    pub settings: Settings,
    pub accounts: Accounts,
    pub paths: Paths,
    /// The configuration file's stamp, taken before the file was read.
    pub config_stamp: Option<Stamp>,
    /// The simulated node and its name, if the hardware is not real.
    pub simulated: Option<(hostler_sim::Node, String)>,
    /// Whether root must refuse to start where the kernel cannot keep jobs to their devices.
    pub must_enforce: bool,
    pub compiler: Compiler,
}

/// The inputs of the background tasks, which can start only once there is a runtime.
pub struct Tasks {
    validator: PluginValidator,
    history: PluginHistory,
    reports: mpsc::Receiver<Report>,
    steps: mpsc::UnboundedReceiver<(LeaseId, Step)>,
}

pub fn open(setup: Setup) -> Result<(Arc<Engine>, Tasks), Error> {
    let Setup { settings, accounts, paths, config_stamp, simulated, must_enforce, compiler } =
        setup;
    let settings = Arc::new(settings);
    let (node, name) = simulated.unzip();
    let store = Store::open(&paths.state, node.is_some())?;
    let sandbox = Sandbox::new(&paths.cache, compiler);
    let sandbox = sandbox.map_err(|error| Error::Unusable(error.to_string()))?;
    let simulation = node.map(|node| node.build(&paths.state.join("sim"))).transpose()?;
    let unenforceable = simulation.as_ref().and_then(|simulation| simulation.unenforceable());
    let isolator =
        Arc::new(recovery::isolator(&settings, must_enforce, &store.token()?, unenforceable)?);
    isolator.probe_exit_sources();

    let rebooted = recovery::close_earlier_boots(&store)?;
    recovery::skip_lost_ids(&store, &paths.socket)?;
    clock::start(store.start_clock(clock::wall_origin())?);
    clock::measure_steps();
    let disk = store.disk()?;
    let jobs = recovery::jobs(&store, &isolator, &paths.socket)?;
    let (step_tx, steps) = mpsc::unbounded_channel();
    let state =
        NodeState::restore(store, settings.clone(), isolator.clone(), jobs, &rebooted, step_tx)?;
    let fence =
        FenceManager::new(simulation.is_some(), isolator.clone(), Store::connect(&paths.state)?);
    fence.follow(&settings).map_err(|error| InvalidSetting::at(&["fence", "mode"], error))?;

    let machine =
        simulation.map_or_else(|| Machine::real(&settings), |it| Machine::Simulated(Arc::new(it)));
    let in_maintenance = state.ledger().maintenance().is_some();
    machine.suspend_driver(in_maintenance);
    let (device_events, log) = (Arc::new(DeviceEventLog::default()), machine.kernel_log());
    device_events.follow(log.clone()).map_err(Error::file("follow", &log))?;
    let listener = device_events.clone();
    machine.on_driver_event(move |event| listener.driver_event(event));

    let (folder, fallbacks) = (paths.plugins.clone(), paths.state.join(plugins::FALLBACK_FOLDER));
    let validator = PluginValidator { sandbox, hardware: machine.hardware(), folder, fallbacks };
    let history = PluginHistory::restore(&state.journal)?;
    let settings = watch::Sender::new(settings);
    let (discovery, reports) =
        DiscoveryWorkers::new(machine.hardware(), settings.subscribe(), in_maintenance);
    let engine = Engine {
        paths,
        simulation: name,
        machine,
        device_events,
        isolator,
        fence,
        settings,
        config_stamp: watch::Sender::new(config_stamp),
        accounts: Mutex::new(Arc::new(accounts)),
        registry: Mutex::default(),
        discovery: Mutex::new(discovery),
        undiscovered: watch::Sender::new(0),
        started: watch::Sender::new(false),
        checkers: Mutex::default(),
        changing_maintenance: tokio::sync::Mutex::default(),
        programs: Default::default(),
        holder_search: Default::default(),
        disk: Mutex::new(disk),
        synced: tokio::sync::Mutex::default(),
        state: Mutex::new(state),
    };
    let engine = Arc::new(engine);
    let listener = Arc::downgrade(&engine);
    validator.sandbox.on_action(move |event| {
        if let Some(engine) = listener.upgrade() {
            engine.state().journal.announce(&[event]);
        }
    });
    Ok((engine, Tasks { validator, history, reports, steps }))
}

impl Tasks {
    /// Leaves the slow steps to the caller, so that a test can run an engine that ends no process.
    pub fn take_steps(&mut self) -> mpsc::UnboundedReceiver<(LeaseId, Step)> {
        std::mem::replace(&mut self.steps, mpsc::unbounded_channel().1)
    }

    /// Returns after the first health check, or a timeout. No device is granted before
    /// [`Engine::start_granting`], so a front end can first record what its manager has running.
    pub async fn start(self, engine: &Arc<Engine>) {
        let (loaded, bundled_loaded) = oneshot::channel();
        let Self { validator, history, reports, steps } = self;
        crate::resets::resume(engine);
        tokio::spawn(tasks::plugin_reloader::run(engine.clone(), validator, history, loaded));
        tokio::spawn(tasks::receive_findings(engine.clone(), reports));
        tokio::spawn(steps::run_all(engine.clone(), steps));
        tokio::spawn(steps::clean_shared(engine.clone()));
        tokio::spawn(tasks::upkeep::run_deadlines(engine.clone()));
        tokio::spawn(tasks::upkeep::checkpoint_store(engine.clone()));
        tokio::spawn(tasks::upkeep::follow_clock(engine.clone()));
        tokio::spawn(maintenance::follow_schedule(engine.clone()));
        tokio::spawn(crate::resets::follow(engine.clone()));
        tokio::spawn(tasks::upkeep::save_usage(engine.clone()));
        tokio::spawn(tasks::history::prune(engine.clone()));
        tokio::spawn(tasks::stopped_waiters::follow(engine.clone()));
        tokio::spawn(tasks::job_inspection::follow(engine.clone()));
        tokio::spawn(tasks::read_ahead::follow(engine.clone()));
        tokio::spawn(tasks::fence::follow_cgroups(engine.clone()));
        tokio::spawn(tasks::fence::follow_users(engine.clone()));
        tokio::spawn(tasks::fence::follow_displays(engine.clone()));
        tokio::spawn(crate::memory_caps::follow(engine.clone()));
        tokio::spawn(lease_folders::sweep(engine.clone()));
        // The reloader never ends, so this fails only if the daemon does.
        let _ = bundled_loaded.await;
        tokio::spawn(crate::partitioning::run(engine.clone()));
        tokio::spawn(tasks::hotplug::follow(engine.clone()));
        if tokio::time::timeout(FIRST_DISCOVERY_TIMEOUT, engine.discovered()).await.is_err() {
            tracing::info!("a plugin is still looking for devices");
        }
        engine.check_now(FIRST_DISCOVERY_TIMEOUT).await;
    }
}
