//! What a receiver is told of an event.

use std::time::{Duration, SystemTime};

use hostler_core::{DeviceId, printable, span};
use hostler_engine::store::StoredEvent;
use serde_json::json;

/// A chat shows when a message arrived, so one that is later than this says how old it is.
const LATE: Duration = Duration::from_secs(120);

pub struct Message<'a> {
    pub target: &'a str,
    pub node: &'a str,
    /// The simulated node, if the hardware is not real.
    pub simulation: Option<&'a str>,
    pub event: &'a StoredEvent,
    pub now: SystemTime,
}

impl Message<'_> {
    pub fn text(&self) -> String {
        let simulated = if self.simulation.is_some() { " (simulated)" } else { "" };
        let age = match self.now.duration_since(self.event.time) {
            Ok(age) if age >= LATE => format!(" ({} ago)", span(age)),
            _ => String::new(),
        };
        printable(&format!("{}{simulated}: {}{age}", self.node, self.event.text)).into()
    }

    /// An event may quote a user, who must not be able to call a whole channel or disguise a link.
    /// Slack marks both with angle brackets. A zero-width space breaks Markdown's forms.
    pub fn chat_text(&self) -> String {
        let escaped = self.text().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        escaped.replace('@', "@\u{200b}").replace("](", "]\u{200b}(")
    }

    /// The event has its own object, because chat servers give `type` and other names a meaning.
    pub fn json(&self, text: &str) -> String {
        let Self { node, simulation, event, .. } = self;
        json!({ "text": text, "node": node, "simulation": simulation, "event": event }).to_string()
    }

    pub fn variables(&self) -> [(&'static str, String); 8] {
        let StoredEvent { id, kind, details, devices, lease, .. } = self.event;
        let devices = Vec::from_iter(devices.iter().map(DeviceId::as_str)).join(",");
        [
            ("HOSTLER_TARGET", self.target.into()),
            ("HOSTLER_NODE", self.node.into()),
            ("HOSTLER_EVENT_ID", id.to_string()),
            ("HOSTLER_EVENT_KIND", kind.clone()),
            ("HOSTLER_EVENT_TYPE", details["type"].as_str().unwrap_or_default().into()),
            ("HOSTLER_EVENT_TEXT", self.text()),
            ("HOSTLER_EVENT_DEVICES", devices),
            ("HOSTLER_EVENT_LEASE", lease.map(|id| id.to_string()).unwrap_or_default()),
        ]
    }
}

#[cfg(test)]
mod tests {
    use hostler_core::{Event, EventDetails};

    use super::*;

    #[test]
    fn chat_text_has_no_markup_and_says_when_it_is_late() {
        let note = "<!channel> @all [a](b) & \n".into();
        let event = Event::new("gpu 3", EventDetails::HealthNote { note });
        let event = StoredEvent::new(&event, SystemTime::UNIX_EPOCH);
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(3600);
        let message = Message { target: "a", node: "n1", simulation: None, event: &event, now };
        assert_eq!(
            message.chat_text(),
            "n1: gpu 3: &lt;!channel&gt; @\u{200b}all [a]\u{200b}(b) &amp; \\n (1h ago)"
        );
    }
}
