//! What the daemon's routes and tasks share.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use axum::body::Bytes;
use axum::extract::FromRef;
use hostler_engine::Engine;
use hostler_engine::runtime::lock;
use hostler_engine::stamp::Stamp;

use crate::config::{ActiveConfig, drop_ins};
use crate::front_ends::FrontEnds;
use crate::recent_estimates::Recent;
use crate::usage::LastWeek;
use crate::utilisation::Samples;

/// The latest overview in JSON, and its expiry. With this cache, many viewers cost no more than one.
type CachedOverview = Option<(Bytes, Instant)>;

#[derive(Clone)]
pub struct Daemon {
    pub engine: Arc<Engine>,
    pub front_ends: Arc<FrontEnds>,
    config: Arc<Mutex<ActiveConfig>>,
    pub estimates: Arc<Mutex<Option<Recent>>>,
    /// Held while the estimates are being renewed for waiting clients.
    pub estimating: Arc<tokio::sync::Mutex<()>>,
    pub utilisation: Arc<Mutex<Samples>>,
    pub overview: Arc<Mutex<CachedOverview>>,
    pub last_week: LastWeek,
}

impl Daemon {
    pub fn new(engine: Arc<Engine>, front_ends: FrontEnds, config: ActiveConfig) -> Self {
        Self {
            engine,
            front_ends: Arc::new(front_ends),
            config: Arc::new(Mutex::new(config)),
            estimates: Arc::default(),
            estimating: Arc::default(),
            utilisation: Arc::default(),
            overview: Arc::default(),
            last_week: LastWeek::default(),
        }
    }

    pub fn config(&self) -> MutexGuard<'_, ActiveConfig> {
        lock(&self.config)
    }

    /// The stamp of the configuration's files as they are now.
    pub fn config_stamp(&self) -> Option<Stamp> {
        drop_ins::stamp(&self.engine.paths.config)
    }

    pub fn log_missing_policies(&self) {
        let (missing, files) =
            (self.engine.state().missing_policies(), self.config().files.clone());
        missing.iter().for_each(|why| tracing::warn!("{}", files.locate_warning(why)));
    }
}

/// Lets a route extract only the engine.
impl FromRef<Daemon> for Arc<Engine> {
    fn from_ref(daemon: &Daemon) -> Self {
        daemon.engine.clone()
    }
}
