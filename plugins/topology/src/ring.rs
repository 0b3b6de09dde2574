//! The slowest hop of the best ring through a set of devices.

use crate::fabric::{Fabric, Speed, speed_of};

/// Larger sets get a good ring, not the best.
const EXACT_UP_TO: usize = 16;
/// For one attempt at a ring, so that a set that has none cannot use up every step.
const STEPS_AN_ATTEMPT: usize = 4096;

pub struct Rings<'a> {
    fabric: &'a Fabric,
    /// Finding a ring can take exponential time. Without steps, each device goes to its nearest.
    steps: usize,
    /// Whether a ring may have been missed for lack of steps.
    pub gave_up: bool,
}

impl<'a> Rings<'a> {
    pub fn new(fabric: &'a Fabric, steps: usize) -> Self {
        Self { fabric, steps, gave_up: false }
    }

    /// `None` if it is below `floor`, which is found out much sooner.
    pub fn slowest_hop(&mut self, set: &[usize], floor: Speed) -> Option<Speed> {
        let speed = |a: usize, b: usize| speed_of(self.fabric.weights(a)[b]);
        let slowest = match *set {
            [] | [_] => 0,
            [a, b] => speed(a, b),
            [a, b, c] => speed(a, b).min(speed(b, c)).min(speed(a, c)),
            _ if set.len() > EXACT_UP_TO => self.by_nearest(set),
            _ => self.exactly(set, floor)?,
        };
        (slowest >= floor).then_some(slowest)
    }

    fn exactly(&mut self, set: &[usize], floor: Speed) -> Option<Speed> {
        let mut level = self.ceiling(set, floor)?;
        if self.steps == 0 {
            self.gave_up = true;
            return Some(self.by_nearest(set));
        }
        // Most sets fail here, and are spared the levels above.
        if level > floor {
            self.attempt(set, floor).ok()?;
        }
        loop {
            match self.attempt(set, level) {
                Ok(()) => return Some(level),
                Err(next_level) if next_level >= floor => level = next_level,
                Err(_) => return None,
            }
        }
    }

    /// Looks for a ring with no hop below `level`. The error is the next speed below that.
    fn attempt(&mut self, set: &[usize], level: Speed) -> Result<(), Speed> {
        let (mut neighbours, mut next_level) = ([0_u32; EXACT_UP_TO], 0);
        for (i, &a) in set.iter().enumerate() {
            let weights = self.fabric.weights(a);
            for (j, &b) in set[..i].iter().enumerate() {
                let speed = speed_of(weights[b]);
                if speed >= level {
                    neighbours[i] |= 1 << j;
                    neighbours[j] |= 1 << i;
                } else {
                    next_level = next_level.max(speed);
                }
            }
        }
        // With no hop too slow, any order is a ring.
        if next_level == 0 {
            return Ok(());
        }
        let allowed = self.steps.min(STEPS_AN_ATTEMPT);
        let (others, mut left) = ((1 << set.len()) - 2, allowed);
        let found = connected(&neighbours, others) && closes(&neighbours, 0, others, &mut left);
        self.steps = self.steps.saturating_sub(allowed - left + set.len());
        self.gave_up |= !found && left == 0;
        if found { Ok(()) } else { Err(next_level) }
    }

    /// Each device has two neighbours in a ring, so no ring beats anyone's second-best link.
    fn ceiling(&self, set: &[usize], floor: Speed) -> Option<Speed> {
        let mut ceiling = Speed::MAX;
        for &a in set {
            let weights = self.fabric.weights(a);
            let (mut best, mut second) = (0, 0);
            for &b in set {
                second = second.max(weights[b].min(best));
                best = best.max(weights[b]);
            }
            ceiling = ceiling.min(speed_of(second));
            if ceiling < floor {
                return None;
            }
        }
        Some(ceiling)
    }

    fn by_nearest(&self, set: &[usize]) -> Speed {
        let (mut at, mut left, mut slowest) = (set[0], set[1..].to_vec(), u32::MAX);
        while !left.is_empty() {
            let weights = self.fabric.weights(at);
            let (mut nearest, mut weight) = (0, 0);
            for (i, &device) in left.iter().enumerate() {
                if weights[device] > weight {
                    (nearest, weight) = (i, weights[device]);
                }
            }
            slowest = slowest.min(weight);
            at = left.remove(nearest);
        }
        speed_of(slowest.min(self.fabric.weights(at)[set[0]]))
    }
}

/// Whether the members of `others` reach each other without member 0, as they do in a ring.
fn connected(neighbours: &[u32], others: u32) -> bool {
    let (mut reached, mut fresh) = (0b10_u32, 0b10_u32);
    while fresh != 0 {
        let found = neighbours[fresh.trailing_zeros() as usize] & others & !reached;
        fresh = fresh & (fresh - 1) | found;
        reached |= found;
    }
    reached == others
}

/// Whether a path from `at` can pass every member of `left`, and return to member 0.
fn closes(neighbours: &[u32], at: usize, left: u32, steps: &mut usize) -> bool {
    if left == 0 {
        return neighbours[at] & 1 != 0;
    }
    let mut onward = if neighbours[0] & left == 0 { 0 } else { neighbours[at] & left };
    while onward != 0 && *steps > 0 {
        *steps -= 1;
        let next = onward.trailing_zeros();
        if closes(neighbours, next as usize, left & !(1 << next), steps) {
            return true;
        }
        onward &= onward - 1;
    }
    false
}
