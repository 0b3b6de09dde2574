//! Which links are slower than they claim. `speeds` works that out.

use std::collections::BTreeMap;

/// The bandwidth between two devices, by their positions, in megabytes a second in one direction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Measurement {
    pub a: usize,
    pub b: usize,
    pub bandwidth: u32,
}

/// A card whose own links are slow, or a pair that was measured to be.
#[derive(Clone, Debug, PartialEq)]
pub struct SlowLink {
    pub devices: Vec<usize>,
    pub percent: u8,
    pub reason: String,
}

/// Percentages are from 1 to 99. What is not listed runs at full speed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Speeds {
    /// The slowest first.
    pub slow: Vec<SlowLink>,
    /// The measurements that count, one for each pair of cards.
    pub measured: Vec<Measurement>,
    /// Why each of the others does not.
    pub ignored: Vec<String>,
    /// Of each card's way to the host's memory.
    pub(crate) to_host: BTreeMap<usize, u8>,
    /// Of the fastest way between two cards, the lower position first.
    pub(crate) pairs: BTreeMap<(usize, usize), u8>,
}
