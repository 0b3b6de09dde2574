//! The weight of each card's links to the cards that are free.

use hostler_fabric::Fabric;

/// It is kept between requests. Few cards change from one to the next, so a request need not look
/// at every pair.
pub struct LinkWeights {
    is_free: Vec<bool>,
    sums: Vec<u64>,
}

impl LinkWeights {
    /// No card is free yet.
    pub fn new(fabric: &Fabric) -> Self {
        Self { is_free: vec![false; fabric.card_count()], sums: vec![0; fabric.card_count()] }
    }

    /// Returns each card's weight, now that exactly these cards are free.
    pub fn update(&mut self, fabric: &Fabric, is_free: impl Fn(usize) -> bool) -> &[u64] {
        for (card, was_free) in self.is_free.iter_mut().enumerate() {
            if *was_free == is_free(card) {
                continue;
            }
            *was_free = !*was_free;
            for (sum, route) in self.sums.iter_mut().zip(fabric.routes(card)) {
                // Squared, so that breaking one fast link costs more than breaking two slow ones.
                let weight = u64::from(route.speed) << 4 | u64::from(route.nearness());
                *sum = if *was_free { *sum + weight * weight } else { *sum - weight * weight };
            }
        }
        &self.sums
    }
}
