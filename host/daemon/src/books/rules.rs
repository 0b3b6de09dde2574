//! Taking a new configuration.

use hostler_api::Event;
use hostler_core::EventKind;
use hostler_linux::boot;

use super::Books;
use crate::config::Config;

impl Books {
    pub fn rules(&self) -> &Config {
        &self.rules
    }

    /// No lease is disturbed, and no waiter is served by half of the new rules.
    pub fn reconfigure(&mut self, rules: &Config) {
        self.rules = rules.clone();
        self.ledger.set_queues(rules.queues());
        self.restock();
    }

    pub fn config_event(&mut self, text: String) {
        self.announce(&[Event::new(EventKind::Config, boot::wall_clock(), text)]);
    }
}
