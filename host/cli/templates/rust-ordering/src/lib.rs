//! Lets the user who holds the fewest devices go next.

use hostler_sdk::Result;
use hostler_sdk::ordering::{Ordering, Situation, Turn, Waiter};

#[cfg(test)]
mod tests;

hostler_sdk::manifest!(
    r#"
name = "acme"
version = "0.1.0"
"#
);
hostler_sdk::export_ordering!(Policy);

struct Policy;

impl Ordering for Policy {
    fn next(situation: &Situation) -> Result<Turn> {
        let holds = |waiter: &Waiter| &situation.accounts[waiter.account as usize].holds;
        let held = |waiter| holds(waiter).iter().map(|amount| amount.quantity).sum::<f64>();
        // The oldest come first, and the first of equals wins.
        let least = (0..).zip(&situation.waiters).min_by(|a, b| held(a.1).total_cmp(&held(b.1)));
        let (waiter, _) = least.ok_or("nobody waits")?;
        Ok(Turn { waiter, reason: "its user holds the fewest devices".into() })
    }
}
