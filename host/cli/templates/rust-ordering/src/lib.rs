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
    fn order(situation: &Situation) -> Result<Vec<Turn>> {
        // `holds` has one number for each of `situation.pools`.
        let held = |waiter: &Waiter| situation.account_of(waiter).holds.iter().sum();
        Ok(situation.lowest_first("its user holds the fewest devices", held))
    }
}
