//! The campaign's resets and partitions. The fake driver notes each reset and each change of a card,
//! so the checker needs the daemon only for what the daemon claims.

pub mod checker;
pub mod driver;
pub mod evidence;
pub mod operators;
