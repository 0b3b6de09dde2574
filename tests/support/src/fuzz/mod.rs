//! Runs a fuzz target: briefly in `cargo test`, and under libFuzzer in `cargo xtask fuzz`.

#![allow(unexpected_cfgs, reason = "`cargo xtask fuzz` sets `fuzzing`")]

mod edits;
#[cfg(any(fuzzing, clippy))]
mod guided;
#[cfg(feature = "fuzz-plugins")]
mod plugin;

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;

use edits::edit;
#[cfg(feature = "fuzz-plugins")]
pub use plugin::{each_file, each_line, fits};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

pub struct Mutant {
    /// The position of the example that it was made from.
    pub of: usize,
    pub bytes: Vec<u8>,
}

impl Mutant {
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.bytes)
    }

    /// No error can name a later line, whichever ends of lines its reader knows.
    pub fn last_line(&self) -> usize {
        self.bytes.split(|byte| b"\r\n".contains(byte)).count()
    }
}

impl fmt::Debug for Mutant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "b\"{}\", from example {}", self.bytes.escape_ascii(), self.of)
    }
}

/// `read` asserts what must hold of any input, and says whether the parser accepted this one. A
/// test calls this once, as its last statement, because under libFuzzer it ends the process.
#[track_caller]
pub fn run(examples: &[impl AsRef<[u8]>], read: impl Fn(&Mutant) -> bool) {
    run_bytes(&Vec::from_iter(examples.iter().map(AsRef::as_ref)), &read, 256);
}

/// Like [`run`], with fewer inputs in `cargo test`.
#[track_caller]
pub fn run_slow(examples: &[impl AsRef<[u8]>], read: impl Fn(&Mutant) -> bool) {
    run_bytes(&Vec::from_iter(examples.iter().map(AsRef::as_ref)), &read, 32);
}

#[track_caller]
fn run_bytes(examples: &[&[u8]], read: &dyn Fn(&Mutant) -> bool, cases: u32) {
    let thread = std::thread::current();
    let is_named = thread.name().is_some_and(|name| name.contains("fuzzing") || name == "main");
    assert!(is_named, "`cargo xtask fuzz` finds only tests that have `fuzzing` in their path");
    for (of, example) in examples.iter().enumerate() {
        let unchanged = Mutant { of, bytes: example.to_vec() };
        assert!(read(&unchanged), "an example is not valid: {unchanged:?}");
    }
    #[cfg(any(fuzzing, clippy))]
    guided::run(examples, read);

    let mutants = (0..examples.len(), vec(edit(), 1..=4)).prop_map(|(of, edits)| {
        let mut bytes = examples[of].to_vec();
        edits.iter().for_each(|edit| edit.apply(&mut bytes, examples));
        Mutant { of, bytes }
    });
    let rng_seed = RngSeed::Fixed(1);
    let config = Config { cases, rng_seed, failure_persistence: None, ..Config::default() };
    let accepted = Cell::new(0);
    let outcome = TestRunner::new(config).run(&mutants, |mutant| {
        accepted.set(accepted.get() + u32::from(read(&mutant)));
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    println!("{} of {cases} mutants were accepted", accepted.get());
    assert!(accepted.get() > 0, "so nothing was checked of what the parser returns");
}
