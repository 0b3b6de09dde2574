//! Progress bars. Each is drawn only if stderr is a terminal, and is erased when it is dropped.

use std::cell::OnceCell;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const TICK: Duration = Duration::from_millis(200);

/// A bar that appears once the size of the transfer is known.
pub struct Transfer {
    verb: &'static str,
    drawn: OnceCell<ProgressBar>,
}

impl Transfer {
    pub fn new(verb: &'static str) -> Self {
        Self { verb, drawn: OnceCell::new() }
    }

    pub fn show(&self, done: u64, size: u64) {
        let template = "{msg} [{wide_bar}] {bytes} of {total_bytes}, {bytes_per_sec}";
        self.drawn.get_or_init(|| bar(self.verb, size, template)).set_position(done);
    }
}

pub fn percent(message: &'static str, steps: u64) -> ProgressBar {
    bar(message, steps, "{msg} [{wide_bar}] {percent}%, about {eta} left")
}

/// For work of unknown length.
pub fn spinner(message: &'static str) -> ProgressBar {
    let spinner = bar(message, 0, "{msg} {spinner}");
    spinner.enable_steady_tick(TICK);
    spinner
}

fn bar(message: &'static str, length: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
    let bar = ProgressBar::new(length).with_style(style.progress_chars("=> ").tick_chars("|/-\\ "));
    bar.with_message(message).with_finish(ProgressFinish::AndClear)
}
