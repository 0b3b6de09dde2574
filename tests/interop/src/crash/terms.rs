//! Chooses what a job agrees to, and whether it is urgent.

use fastrand::Rng;

use super::evidence::{SECOND, Terms};

/// A job's terms, and the words that ask for them.
pub struct Choice {
    pub terms: Terms,
    /// For `hostler run` or `hostler submit`.
    pub flags: &'static str,
    /// For the witness.
    pub reaction: String,
}

pub fn ordinary(rng: &mut Rng) -> Choice {
    let (preemptible, flags) = match rng.u8(..10) {
        0..4 => (true, "--preemptible --signal USR1@1s"),
        4 => (true, "--preemptible"),
        // Naming a signal is no consent.
        5 => (false, "--signal USR1@1s"),
        _ => (false, ""),
    };
    // The others ignore their signal, and have to be ended when their grace time is over.
    let saves = rng.u8(..4) > 0;
    let reaction = if saves { format!("--saves-ms {}", rng.u64(..600)) } else { String::new() };
    Choice { terms: Terms { preemptible, limit: None }, flags, reaction }
}

/// A job that may use a booked device until shortly before the booking begins.
pub fn limited() -> Choice {
    let terms = Terms { preemptible: false, limit: Some(2 * SECOND) };
    Choice { terms, flags: "--time 2s", reaction: String::new() }
}

/// A job that may preempt those of all users, or only its own user's.
pub fn urgent(rng: &mut Rng) -> Choice {
    let flags = if rng.u8(..4) > 0 { "--queue urgent" } else { "--priority 5" };
    Choice { terms: Terms::default(), flags, reaction: String::new() }
}
