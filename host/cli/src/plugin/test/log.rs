//! Collects what the sandbox would write to the daemon's log for one plugin.

use std::fmt::Debug;
use std::sync::mpsc::{Sender, channel};

use serde::Serialize;
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

#[derive(Serialize)]
pub struct Line {
    pub level: String,
    pub message: String,
}

/// Gives what the plugin logged on this thread during `work`. The sandbox's budget bounds it.
pub fn collect<T>(plugin: &str, work: impl FnOnce() -> T) -> (T, Vec<Line>) {
    let (lines, collected) = channel();
    let collector = tracing_subscriber::registry().with(Collector { plugin: plugin.into(), lines });
    let result = tracing::subscriber::with_default(collector, work);
    (result, collected.try_iter().collect())
}

struct Collector {
    plugin: String,
    lines: Sender<Line>,
}

impl<S: Subscriber> Layer<S> for Collector {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut fields = Fields::default();
        event.record(&mut fields);
        if fields.plugin == self.plugin {
            let level = event.metadata().level().as_str().to_lowercase();
            // The receiver outlives the work.
            let _ = self.lines.send(Line { level, message: fields.message });
        }
    }
}

#[derive(Default)]
struct Fields {
    plugin: String,
    message: String,
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        if field.name() == "plugin" {
            self.plugin = value.into();
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        if field.name() == "message" {
            self.message = format!("{value:?}");
        }
    }
}
