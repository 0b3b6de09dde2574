//! The campaign's submitted jobs. Each attempt notes its own start, so the checker needs the daemon
//! only for what the daemon claims in the end.

pub mod checker;
pub mod evidence;
pub mod killer;
pub mod users;
pub mod witness;
