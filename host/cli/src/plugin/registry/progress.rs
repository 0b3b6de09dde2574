//! The progress bar of a transfer.

use std::cell::OnceCell;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const TEMPLATE: &str = "{msg} [{wide_bar}] {bytes} of {total_bytes}, {bytes_per_sec}";

/// It is drawn only if stderr is a terminal, and is erased when it is dropped.
pub struct Bar {
    verb: &'static str,
    drawn: OnceCell<ProgressBar>,
}

impl Bar {
    pub fn new(verb: &'static str) -> Self {
        Self { verb, drawn: OnceCell::new() }
    }

    pub fn show(&self, done: u64, size: u64) {
        let start = || {
            let style =
                ProgressStyle::with_template(TEMPLATE).unwrap_or(ProgressStyle::default_bar());
            let bar = ProgressBar::new(size).with_style(style.progress_chars("=> "));
            bar.with_message(self.verb).with_finish(ProgressFinish::AndClear)
        };
        self.drawn.get_or_init(start).set_position(done);
    }
}
