//! Taking a new configuration.

use hostler_api::Event;
use hostler_core::EventKind;
use hostler_linux::boot;

use super::Books;
use crate::config::Config;
use crate::plugins::Advisers;

impl Books {
    /// The rules and the policies that they name change together, so that no waiter is served by
    /// half of each. No lease is disturbed.
    pub fn reconfigure(&mut self, rules: &Config, advisers: Advisers) {
        self.rules = rules.clone();
        self.set_advisers(advisers);
    }

    pub fn config_event(&mut self, text: String) {
        let event = Event::new(EventKind::Config, boot::wall_clock(), text);
        drop(self.chronicle(&[event], |_| Ok(())));
    }
}
