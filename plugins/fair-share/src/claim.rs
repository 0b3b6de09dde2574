//! Where one account stands while its waiters are ranked.

use std::cmp::Ordering;
use std::f64::consts::LN_2;

use hostler_sdk::ordering::{Account, Pool, Situation};

pub struct Claim<'a> {
    situation: &'a Situation,
    account: &'a Account,
    weight: f64,
    /// For each pool, with what its ranked waiters want.
    shares: Vec<f64>,
    is_charged: bool,
    pub standing: f64,
    /// The positions of those that are not ranked yet, the oldest last.
    pub waiters: Vec<usize>,
}

/// A pool without capacity is nobody's share, whatever was once used of it.
fn part(devices: f64, pool: &Pool) -> f64 {
    if pool.capacity > 0.0 { devices / pool.capacity } else { 0.0 }
}

impl<'a> Claim<'a> {
    pub fn new(situation: &'a Situation, account: &'a Account, weight: f64) -> Self {
        let (shares, waiters) = (Vec::new(), Vec::new());
        let mut claim =
            Self { situation, account, weight, shares, is_charged: false, standing: 0.0, waiters };
        let pools = 0..situation.pools.len();
        claim.shares = pools.map(|pool| claim.held(pool) + claim.had(pool)).collect();
        claim.settle();
        claim
    }

    fn held(&self, pool: usize) -> f64 {
        part(self.account.holds[pool], &self.situation.pools[pool])
    }

    /// The part of a pool that, held for ever, would leave the same past use.
    fn had(&self, pool: usize) -> f64 {
        if self.situation.half_life_ms == 0 {
            return 0.0;
        }
        // Of a device that is always held, this many seconds are remembered.
        let memory = self.situation.half_life_ms as f64 / 1000.0 / LN_2;
        part(self.account.used[pool] / memory, &self.situation.pools[pool])
    }

    pub fn charge(&mut self, wants: &[f64]) {
        for ((share, &wanted), pool) in self.shares.iter_mut().zip(wants).zip(&self.situation.pools)
        {
            *share += part(wanted, pool);
        }
        self.is_charged = true;
        self.settle();
    }

    pub fn is_charged(&self) -> bool {
        self.is_charged
    }

    fn settle(&mut self) {
        let dominant = self.shares.iter().copied().fold(0.0, f64::max);
        // Rounded, so that three thirds tie with a whole.
        self.standing = (dominant / self.weight * 1e9).round();
    }

    /// The lower standing goes first, and of equals the one with the older waiter.
    pub fn precedence(&self, other: &Self) -> Ordering {
        let by_age = || self.waiters.last().cmp(&other.waiters.last());
        self.standing.total_cmp(&other.standing).then_with(by_age)
    }

    /// Like `bob holds 25% of nvidia.com/gpu and has had 3% lately`.
    pub fn describe(&self) -> String {
        let user = &self.account.user;
        let pools = (0..self.shares.len()).filter(|&pool| self.shares[pool] > 0.0);
        let Some(pool) = pools.max_by(|&a, &b| self.shares[a].total_cmp(&self.shares[b])) else {
            return [user, " has had nothing lately"].concat();
        };
        let (resource, had) = (&self.situation.pools[pool].resource, percent(self.had(pool)));
        let mut text = if self.held(pool) > 0.0 {
            let held = percent(self.held(pool));
            [user, " holds ", &held, " of ", resource, " and has had ", &had, " lately"].concat()
        } else {
            [user, " has had ", &had, " of ", resource, " lately"].concat()
        };
        if self.weight != 1.0 {
            text += &format!(" at a weight of {}", self.weight);
        }
        text
    }
}

fn percent(part: f64) -> String {
    match (part * 100.0).round() as u32 {
        0 if part > 0.0 => "under 1%".into(),
        whole => whole.to_string() + "%",
    }
}
