//! Users who book GPUs a few seconds ahead, wait until they can open them, and release them.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use hostler_test_support::programs::output;

use super::evidence::Booking;
use crate::checks::same;
use crate::crash::campaign::pause;
use crate::crash::evidence::{Evidence, Job, Lease, Observation, Outcome, now, time_of};
use crate::crash::patience::{kills_go_on, patiently};
use crate::crash::units::Gpus;
use crate::crash::users::login;
use crate::crash::witness;

/// They have one booking at a time and no job, so whatever they can open is that booking's.
pub const BOOKERS: [&str; 2] = ["dave", "erin"];

pub fn run(user: &str, mut rng: Rng) -> Result<Vec<Booking>> {
    let mut bookings = Vec::new();
    while kills_go_on() {
        pause(&mut rng, 1000);
        bookings.extend(book(user, &mut rng)?);
    }
    Ok(bookings)
}

/// Returns `None` if the booking is refused, as it is while no daemon answers.
fn book(user: &str, rng: &mut Rng) -> Result<Option<Booking>> {
    let (count, seconds) = ([1, 1, 2][rng.usize(..3)], rng.u8(1..=3));
    // It lasts longer than any delay, so that no booking has an excuse for never beginning.
    let reserve = format!("hostler reserve --gpus {count} --at 'in {seconds}s' --for 1h --json");
    let answer = login(user, &reserve).output()?;
    if !answer.status.success() {
        return Ok(None);
    }
    let (acknowledged, lease) = (now(), serde_json::from_slice(&answer.stdout)?);
    let hostler_api::Lease { id, booking, .. } = lease;
    let (name, booked) = (format!("booking-{id}"), booking.context("a lease has no booking")?);
    let (start, in_the_way) = (time_of(booked.start), booked.in_the_way.iter().map(|id| id.0));
    let in_the_way = in_the_way.collect();
    let mut booking =
        Booking { id: id.0, count, acknowledged, start, in_the_way, ..Booking::default() };

    let mut witness = login(user, &format!("harness crash witness {name}")).spawn()?;
    sleep(Duration::from_micros((start - now()).try_into().unwrap_or(0)));
    // The checker names the bookings that have not begun.
    let _ = patiently(|| {
        booking.opened = opened(&name)?;
        booking.beginning().map(drop).context("not yet")
    });
    pause(rng, 300);
    booking.released = now();
    release(user, booking.id)?;
    witness.kill()?;
    witness.wait()?;
    Ok(Some(Booking { opened: opened(&name)?, ..booking }))
}

fn opened(name: &str) -> Result<Vec<Observation<Gpus>>> {
    Ok(witness::observations(name)?.into_iter().filter(|note| !note.what.is_empty()).collect())
}

/// Returns once the lease is gone, and with it the opening in the fence.
fn release(user: &str, id: u64) -> Result<()> {
    patiently(|| {
        if login(user, &format!("hostler release {id}")).output()?.status.success() {
            return Ok(());
        }
        // A daemon may have released it, and died before it could say so.
        let listed = output(&mut login(user, "hostler leases --json"))?;
        let leases: Vec<hostler_api::Lease> = serde_json::from_str(&listed)?;
        same("the released booking is listed", leases.iter().any(|it| it.id.0 == id), false)
    })
}

/// Each booking that was granted as a job, for the rules that hold for every owner of a device.
pub fn as_jobs(bookings: &[Booking], evidence: &Evidence) -> Vec<Job> {
    let as_job = |booking: &Booking| {
        let lease = Lease { id: booking.id, gpus: evidence.grant_of(booking.id)?.gpus.clone() };
        Some(Job {
            name: format!("booking-{}", booking.id),
            share: 1000,
            terms: Default::default(),
            lease: Some(lease),
            first: booking.opened.clone(),
            straggler: Vec::new(),
            signals: Vec::new(),
            stderr: String::new(),
            outcome: Outcome::Ended,
        })
    };
    bookings.iter().filter_map(as_job).collect()
}
