//! What the publisher and the claims share: the configuration and the API client.

use std::sync::{Arc, Mutex};

use hostler_engine::Engine;
use hostler_engine::runtime::lock;
use hostler_kubernetes::Config;
use tokio::sync::watch;

use crate::api::{self, Api, Endpoint};

pub struct Driver {
    pub engine: Arc<Engine>,
    config: watch::Sender<Option<Arc<Config>>>,
    client: Mutex<Option<(Endpoint, Arc<Api>)>>,
}

impl Driver {
    pub fn new(engine: &Arc<Engine>) -> Arc<Self> {
        let (config, client) = (watch::Sender::new(None), Mutex::new(None));
        Arc::new(Self { engine: engine.clone(), config, client })
    }

    pub fn configure(&self, config: Option<Config>) {
        if self.config().as_deref() != config.as_ref() {
            self.config.send_replace(config.map(Arc::new));
        }
    }

    /// The table `[kubernetes]`, whichever API it names.
    pub fn config(&self) -> Option<Arc<Config>> {
        self.config.borrow().clone()
    }

    pub fn config_changes(&self) -> watch::Receiver<Option<Arc<Config>>> {
        self.config.subscribe()
    }

    pub fn is_on(&self) -> bool {
        self.config().is_some_and(|it| it.api == hostler_kubernetes::Api::Dra)
    }

    /// The client for the configured cluster. Nothing is set up before the first call.
    pub async fn api(&self) -> Result<Arc<Api>, api::Error> {
        let unconfigured = || api::Error::Setup("the configuration has no [kubernetes]".into());
        let endpoint = Endpoint::of(&*self.config().ok_or_else(unconfigured)?);
        let known = lock(&self.client).clone().filter(|(known, _)| *known == endpoint);
        match known {
            Some((_, api)) => Ok(api),
            None => self.connect(&endpoint).await,
        }
    }

    /// Makes a new client, with the credentials as they are now.
    pub async fn connect(&self, endpoint: &Endpoint) -> Result<Arc<Api>, api::Error> {
        let api = Arc::new(Api::connect(endpoint).await?);
        *lock(&self.client) = Some((endpoint.clone(), api.clone()));
        Ok(api)
    }
}
