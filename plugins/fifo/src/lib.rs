//! Starts requests in the order in which they came.

use hostler_sdk::Result;
use hostler_sdk::ordering::{Ordering, Situation, Turn};

hostler_sdk::manifest!(
    r#"
name = "fifo"
version = "0.1.0"
description = "Starts requests in the order in which they came"
"#
);
hostler_sdk::export_ordering!(Fifo);

pub struct Fifo;

impl Ordering for Fifo {
    fn order(_: &Situation) -> Result<Vec<Turn>> {
        // The host lists the oldest first, and puts those that are left out after it by age.
        Ok(vec![Turn { waiter: 0, reason: "it has waited longest".into() }])
    }
}
