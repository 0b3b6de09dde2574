//! The front end as the daemon sees it.

use std::sync::Arc;

use hostler_api::{Problem, Publication};
use hostler_core::Lease;
use hostler_engine::{Engine, Error};
use hostler_kubernetes::{Config, DevicePlugin};

use crate::claims::Claims;
use crate::driver::Driver;
use crate::slices::Publisher;

pub struct Dra {
    driver: Arc<Driver>,
    publisher: Arc<Publisher>,
    claims: Arc<Claims>,
}

impl Dra {
    /// The device plugin is kept from offering devices that the cluster has in slices.
    pub fn new(engine: &Arc<Engine>, device_plugin: &DevicePlugin) -> Result<Self, Error> {
        let driver = Driver::new(engine);
        let publisher = Publisher::new(&driver, device_plugin.has_slices.clone());
        Ok(Self { claims: Claims::new(&driver)?, driver, publisher })
    }

    /// It takes the table `[kubernetes]`, whichever API that names.
    pub fn configure(&self, config: Option<Config>) {
        self.driver.configure(config);
    }

    pub async fn start(&self) {
        self.claims.start().await;
        tokio::spawn(self.publisher.clone().run());
    }

    /// `None` while the front end is off.
    pub fn publication(&self) -> Option<Publication> {
        self.driver.is_on().then(|| self.publisher.publication())
    }

    pub fn problems(&self) -> Vec<Problem> {
        self.publisher.problems().into_iter().chain(self.claims.problems()).collect()
    }

    /// Whether kubelet has a lease's claim, so that the lease will end when its pods do.
    pub fn holds(&self, lease: &Lease) -> bool {
        self.claims.holds(lease)
    }
}
