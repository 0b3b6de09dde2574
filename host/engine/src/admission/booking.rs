//! Books devices for a later period.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hostler_core::{
    Applicant, ApplicationKind, Booking, Code, Input, LeaseId, LeaseKind, Refusal, RequestSpec,
    Reservation,
};
use hostler_linux::terminal;

use super::{identify, introduce, require_outside, require_room, spec};
use crate::Engine;
use crate::accounts::Account;
use crate::runtime::off_thread;

/// A request for a booking.
pub struct NewBooking {
    pub spec: RequestSpec,
    /// By the wall clock.
    pub start: SystemTime,
    pub time: Option<Duration>,
    /// If the user has a live lease with this key, that is the answer.
    pub key: Option<String>,
    pub name: Option<String>,
}

/// `socket` is the caller's connection. The caller's terminal gets the booking's notices.
pub async fn book(
    engine: &Engine,
    account: Account,
    socket: Arc<OwnedFd>,
    NewBooking { spec, start, time, key, name }: NewBooking,
) -> Result<LeaseId, Refusal> {
    spec::check_names(name.as_deref(), key.as_deref())?;
    spec::check_reservation(&spec)?;
    let account = introduce(engine, account).await?;
    let request = spec::resolve(engine, &spec).await?;
    if request.resources.values().all(|&count| count == 0) && request.devices.is_empty() {
        return Err(Refusal::new(Code::Invalid, "a booking needs at least one device"));
    }
    let caller = identify(engine, socket).await?;
    let (terminal, caller) = off_thread(move || (terminal::of(caller.process()), caller)).await;
    let mut state = engine.state();
    if let Some(id) = key.as_ref().and_then(|key| state.ledger().keyed(account.user.uid, key)) {
        return Ok(id);
    }
    require_outside(&state, &caller, &account.user, "book devices")?;
    require_room(&state, &account)?;
    let mut lease = spec::draft(&state, &account, &spec, &request, time, None)?;
    let end = start + *lease.terms.time.get_or_insert(Reservation::USUAL_TIME);
    lease.kind = LeaseKind::Reservation(Reservation {
        booking: Some(Booking::new(start, end)),
        terminals: Vec::from_iter(terminal),
        ..Reservation::default()
    });
    (lease.key, lease.terms.name) = (key, name);
    state.judge(&mut lease, Applicant::new(ApplicationKind::Booking, account.admin))?;
    if let (Some(time), Some(booking)) = (lease.terms.time, lease.booking_mut()) {
        booking.end = start + time;
    }
    let id = lease.id;
    state.handle(Input::Book { lease, admin: account.admin }).map(|()| id)
}
