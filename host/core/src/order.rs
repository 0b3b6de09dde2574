//! What an ordering policy is shown, and what it may answer.
//!
//! The fields are documented in `wit/ordering.wit`.

use std::sync::Arc;
use std::time::Duration;

use crate::{Facts, Quantities};

/// One user in one queue.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Account {
    pub user: String,
    pub queue: String,
    pub holds: Quantities,
    pub used: Quantities,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Waiter {
    /// A position in the list of accounts.
    pub account: usize,
    pub wants: Arc<Quantities>,
    pub waited: Duration,
    pub fits: bool,
    /// Its time limit.
    pub time: Option<Duration>,
}

/// The waiters of one queue.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Situation {
    /// Oldest first, and at most [`MOST_WAITERS`](Self::MOST_WAITERS).
    pub waiters: Vec<Waiter>,
    pub accounts: Vec<Account>,
    pub capacity: Quantities,
    /// The time after which past use counts for half.
    pub half_life: Duration,
    /// What the ledger knows of the facts that the policy wants, if it wants any.
    pub facts: Option<Facts>,
}

/// Every waiter of a situation exactly once, best first, each with the reason for its place. Only a
/// [`Situation`] makes a ranking, so the ledger can trust it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ranking(Vec<(usize, String)>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadRanking {
    #[error("it ranked waiter {0}, which it was not shown")]
    NotShown(usize),
    #[error("it ranked waiter {0} twice")]
    Twice(usize),
}

impl Situation {
    pub const MOST_WAITERS: usize = 256;
    /// Of one account's equal requests, no more than this many are considered.
    pub const MOST_EQUAL_WAITERS: usize = 4;

    /// Checks a policy's answer. The waiters that it leaves out follow, oldest first.
    pub fn accept(&self, mut turns: Vec<(usize, String)>) -> Result<Ranking, BadRanking> {
        let mut ranked = vec![false; self.waiters.len()];
        for &(waiter, _) in &turns {
            let seen = ranked.get_mut(waiter).ok_or(BadRanking::NotShown(waiter))?;
            if std::mem::replace(seen, true) {
                return Err(BadRanking::Twice(waiter));
            }
        }
        turns.extend((0..ranked.len()).filter(|&at| !ranked[at]).map(|at| (at, String::new())));
        Ok(Ranking(turns))
    }

    /// The order that needs no policy.
    pub fn oldest_first(&self) -> Ranking {
        Ranking((0..self.waiters.len()).map(|at| (at, String::new())).collect())
    }
}

impl Ranking {
    pub fn turns(&self) -> &[(usize, String)] {
        &self.0
    }

    pub fn into_turns(self) -> Vec<(usize, String)> {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranking_names_each_waiter_once_and_the_rest_follow_by_age() {
        let situation = Situation { waiters: vec![Waiter::default(); 4], ..Default::default() };
        let accept = |order: &[usize]| {
            let ranking = situation.accept(order.iter().map(|&at| (at, "".into())).collect())?;
            Ok(Vec::from_iter(ranking.turns().iter().map(|turn| turn.0)))
        };
        assert_eq!(accept(&[2, 0]), Ok(vec![2, 0, 1, 3]));
        assert_eq!(accept(&[4]), Err(BadRanking::NotShown(4)));
        assert_eq!(accept(&[1, 1]), Err(BadRanking::Twice(1)));
    }
}
