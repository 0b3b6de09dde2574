//! Picks the NICs for devices that are already chosen.

use std::cmp::Reverse;

use crate::{Fabric, Pick, Pool};

/// Each NIC in turn is the one that most shortens the ways from `chosen` to their nearest NIC.
pub fn beside(fabric: &Fabric, pool: &Pool, chosen: &[usize]) -> Pick {
    let mut cards = Vec::from_iter(chosen.iter().map(|&device| fabric.cards()[device]));
    cards.sort_unstable();
    cards.dedup();
    let nearness = |nic: usize| cards.iter().map(move |&card| fabric.route(nic, card).nearness());
    let serve = |served: &mut [u32], nic: usize| {
        served.iter_mut().zip(nearness(nic)).for_each(|(best, near)| *best = near.max(*best));
    };
    let mut served = vec![0; cards.len()];
    pool.fixed.iter().for_each(|nic| serve(&mut served, nic.card));

    let (mut open, mut devices) = (pool.open.clone(), Vec::new());
    for _ in 0..pool.need {
        let best = (0..open.len()).min_by_key(|&at| {
            let (mut gain, mut sum) = (0, 0);
            for (near, &best) in nearness(open[at].card).zip(&served) {
                // Squared, since only the nearest paths let a NIC reach a device's memory directly.
                gain += (near * near).saturating_sub(best * best);
                sum += near;
            }
            (Reverse(gain), fabric.slowness(open[at].card), Reverse(sum), open[at].free)
        });
        let nic = open.remove(best.unwrap_or_default());
        serve(&mut served, nic.card);
        devices.push(nic.device);
    }
    let why = if pool.offered.len() == pool.count() {
        " are the only ones free"
    } else {
        pool.agree(
            " is the nearest to the job's other devices",
            " are the nearest to the job's other devices",
        )
    };
    Pick { devices, why: why.into() }
}
