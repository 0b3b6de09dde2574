//! What a status says of the future: bookings, scheduled maintenance, and devices that are kept.

use hostler_api::{Booking, Device, Lease, MaintenanceWindow, Status};
use hostler_core::{DeviceId, LeaseState};

use crate::output::some_of;

const LEASES_NAMED: usize = 8;

/// The bookings that have yet to begin.
pub fn bookings(status: &Status) -> impl Iterator<Item = (&Lease, &Booking)> {
    let booked = status.leases.iter().filter(|lease| lease.state == LeaseState::Booked);
    booked.filter_map(|lease| Some((lease, lease.booking.as_ref()?)))
}

/// The waiters that have preempted jobs for a device.
pub fn kept_for<'a>(status: &'a Status, device: &'a Device) -> impl Iterator<Item = &'a Lease> {
    status.leases.iter().filter(|lease| lease.promised.contains(&device.id))
}

/// Whether a lease has devices of the node that it need not give up before its time limit.
pub fn is_firm(lease: &Lease) -> bool {
    matches!(lease.state, LeaseState::Preparing | LeaseState::Active)
        && lease.within.is_none()
        && !lease.preemptible
        && !lease.devices.is_empty()
}

/// A clause that names the leases which may still run when the maintenance begins.
pub fn outlasting(status: &Status, window: &MaintenanceWindow) -> Option<String> {
    let lasts = |it: &&Lease| is_firm(it) && it.ends.is_none_or(|ends| ends > window.start);
    let name = |it: &Lease| format!("lease {} ({})", it.id, it.holder());
    let names = some_of(status.leases.iter().filter(lasts).map(name), LEASES_NAMED);
    (!names.is_empty()).then(|| format!("{names} may still run then"))
}

/// The id stands in for the label of a device that is no longer listed.
pub fn label(status: &Status, id: &DeviceId) -> String {
    let device = status.devices.iter().find(|device| device.id == *id);
    device.map_or_else(|| id.to_string(), |device| device.label.clone())
}
