//! Starting and stopping.

use std::sync::Arc;

use hostler_core::printable;
use hostler_engine::files::require_protected_file;
use hostler_engine::state_dir::{StateLock, lock_state};
use hostler_engine::{Error, Setup, Tasks, plugins};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::config::{ActiveConfig, Config, Loaded, Options};
use crate::daemon::Daemon;
use crate::front_ends::FrontEnds;
use crate::{http, memory, notify, own_files, reload, socket, utilisation};

/// Serves until SIGTERM or SIGINT. Jobs keep running, and stay confined, however it ends.
pub fn run(options: &Options) -> Result<(), Error> {
    // All input is validated before anything is written.
    let Loaded { config, paths, files, stamp } = Config::load(options)?;
    let (node, settings) = (options.simulated_node()?, config.settings());
    config.check_accounts().map_err(|invalid| files.locate(invalid))?;
    let accounts = settings.accounts()?;
    if node.is_none() {
        settings.check_root().map_err(|invalid| files.locate(invalid))?;
    }
    // The file holds the plugins' grants, so it decides what root runs.
    if paths.config.exists() {
        require_protected_file(&paths.config)?;
    }
    plugins::folder::list(&paths.plugins)?;

    prepare_process();
    let mut lock = lock_state(&paths.state, "stop it, or choose another with --state-dir")?;
    socket::require_unused(&paths.socket)?;
    let tcp = options.listen.or(config.listen).map(http::bind_tcp).transpose()?;
    let must_enforce = node.is_none() && !options.self_test;
    let name = options.simulate.as_ref().map(|name| printable(&name.to_string_lossy()).into());
    let simulated = node.zip(name);
    let (config_stamp, compiler) = (stamp, hostler_engine::hardware::compiler());
    let setup =
        Setup { settings, accounts, paths, config_stamp, simulated, must_enforce, compiler };
    let (engine, tasks) = hostler_engine::open(setup).map_err(|error| match error {
        Error::Setting(invalid) => files.locate(invalid),
        other => other,
    })?;
    let front_ends = FrontEnds::new(&engine)?;
    front_ends.configure(&config);

    let mut fixed = config.fixed();
    fixed.retain(|key, _| !options.overrides(key));
    let status = files.status(fixed, Vec::new());
    let (config, files) = (Arc::new(config), Arc::new(files));
    let config = ActiveConfig { config, files, status, notifier: Arc::default() };
    let daemon = Daemon::new(engine.clone(), front_ends, config);

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|cause| Error::Unusable(format!("cannot start: {cause}")))?;
    let served = runtime.block_on(serve(&daemon, tasks, &mut lock, tcp));
    // A thread that is stuck in the kernel must not keep the daemon from ending.
    runtime.shutdown_background();
    let closed = engine.close_store(&mut lock);
    engine.machine.stop();
    closed.and(served)
}

fn prepare_process() {
    hostler_linux::memory::limit_spare_heap();
    // Users must be able to reach the socket and simulated nodes, and to write to nothing.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    // Each job costs a few descriptors. If this is refused, the old limit stands.
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    // Aborting is safe, since the store has everything. Continuing with half a change is not.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

async fn serve(
    daemon: &Daemon,
    tasks: Tasks,
    lock: &mut StateLock,
    tcp: Option<std::net::TcpListener>,
) -> Result<(), Error> {
    let listen = |kind| {
        signal(kind).map_err(|cause| Error::Unusable(format!("cannot watch signals: {cause}")))
    };
    let (mut terminate, mut interrupt) =
        (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    let (hangup, engine) = (listen(SignalKind::hangup())?, &daemon.engine);

    // This comes first, so that a new target hears of the faults that the first checks find.
    let ActiveConfig { config, notifier, .. } = daemon.config().clone();
    notifier.configure(engine, &config.notify, notify::starting_point(engine, &config.notify)?);
    tasks.start(engine).await;
    tokio::spawn(reload::follow(daemon.clone(), hangup));
    daemon.front_ends.start().await;
    engine.start_granting();
    tokio::spawn(utilisation::run(engine.clone(), daemon.utilisation.clone()));
    tokio::spawn(memory::give_back(daemon.clone()));
    if !engine.is_discovering() {
        daemon.log_missing_policies();
    }

    let path = &engine.paths.socket;
    let (listener, mut socket_file) = socket::bind(path)?;
    http::serve(daemon, listener, tcp).map_err(Error::file("listen on", path))?;
    if let Err(reason) = engine.isolator.version() {
        tracing::warn!("leases are advisory, so nothing keeps a job to its devices: {reason}");
    }
    tracing::info!(
        socket = %path.display(),
        isolation = engine.isolator.version().map_or("advisory".into(), |version| version.to_string()),
        simulation = engine.simulation,
        "ready"
    );
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        error = own_files::watch(daemon, lock, &mut socket_file) => return Err(error),
    }
    engine.state().save_usage();
    tracing::info!(jobs = engine.state().isolation.jobs().count(), "stopping; jobs keep running");
    Ok(())
}
