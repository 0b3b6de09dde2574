//! The campaign's bookings. A process of the booking's user notes when the fence opens for it.

pub mod checker;
pub mod evidence;
pub mod users;
