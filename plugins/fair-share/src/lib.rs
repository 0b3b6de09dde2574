//! Dominant resource fairness, with a memory.
//!
//! An account's share of a pool is the part that it holds, plus the part that it has had lately.
//! Its standing is its largest share, over its weight. The lowest account's oldest waiter goes
//! next, and the account is charged what that wants, so one user's burst takes turns with others.

mod claim;
#[cfg(test)]
mod tests;
mod weights;

use hostler_sdk::ordering::{Ordering, Situation, Turn};
use hostler_sdk::{Result, settings};

use claim::Claim;
use weights::Weights;

hostler_sdk::manifest!(
    r#"
name = "fair-share"
version = "0.1.0"
description = "Starts the requests of those who have had least"
"#
);
hostler_sdk::export_ordering!(FairShare);

pub struct FairShare;

thread_local! {
    // Changed settings come with a new instance.
    static WEIGHTS: Result<Weights> = Weights::new(&settings::all());
}

impl Ordering for FairShare {
    fn order(situation: &Situation) -> Result<Vec<Turn>> {
        WEIGHTS.with(|weights| Ok(rank(situation, weights.as_ref()?)))
    }
}

fn rank(situation: &Situation, weights: &Weights) -> Vec<Turn> {
    let claims = situation.accounts.iter().map(|a| Claim::new(situation, a, weights.of(&a.user)));
    let mut claims = Vec::from_iter(claims);
    for (at, waiter) in situation.waiters.iter().enumerate().rev() {
        claims[waiter.account as usize].waiters.push(at);
    }
    claims.retain(|claim| !claim.waiters.is_empty());

    let mut turns = Vec::with_capacity(situation.waiters.len());
    while let Some(lowest) = (0..claims.len()).min_by(|&a, &b| claims[a].precedence(&claims[b])) {
        // An account's later waiters stand behind its first, whose reason says enough.
        let reason = if claims[lowest].is_charged() {
            String::new()
        } else {
            reason(&claims, lowest, turns.is_empty())
        };
        let claim = &mut claims[lowest];
        if let Some(waiter) = claim.waiters.pop() {
            claim.charge(&situation.waiters[waiter].wants);
            turns.push(Turn { waiter: waiter as u32, reason });
        }
        if claim.waiters.is_empty() {
            claims.swap_remove(lowest);
        }
    }
    turns
}

fn reason(claims: &[Claim], lowest: usize, is_first: bool) -> String {
    if is_first && claims.len() == 1 {
        return "it has waited longest".into();
    }
    let claim = &claims[lowest];
    let equals = claims.iter().filter(|other| other.standing == claim.standing).count();
    let place = match (equals > 1, is_first) {
        (true, _) => ", and has waited longest among equals",
        (false, true) => ", the least of those waiting",
        (false, false) => ", the next least of those waiting",
    };
    claim.describe() + place
}
