//! What may happen to a node.

use proptest::prelude::*;
use proptest::sample::Index;

use super::super::*;

#[derive(Clone, Debug)]
pub struct Ask {
    pub kind: LeaseKind,
    pub gpus: u32,
    pub share: Option<u64>,
    pub minutes: Option<u64>,
    pub within: Option<Index>,
    pub urgent: bool,
    pub preemptible: bool,
}

#[derive(Clone, Debug)]
pub enum Action {
    Ask(Box<Ask>),
    /// The times are in minutes.
    Book {
        gpus: u32,
        ahead: u64,
        lasts: u64,
    },
    Attach(Index),
    End(Index),
    Exit(Index),
    Extend(Index),
    /// With one bit for each GPU.
    GiveBack(Index, u8),
    Finish(Index),
    /// In seconds.
    Pass(u64),
    /// One bit for each GPU.
    Faults(u8),
    StoreFails(bool),
    /// One bit for each of the next writes.
    WritesFail(u8),
    KernelFails(bool),
    /// The daemon dies after this many more effects. The next one may too, as it takes over.
    Crash {
        after: u32,
        again: Option<u32>,
    },
}

fn ask() -> impl Strategy<Value = Ask> {
    let kind = prop::sample::select(vec![JOB, JOB, JOB, NO_JOB, reservation(), external()]);
    let share = prop::option::weighted(0.2, prop::sample::select(&[250, 500, 700][..]));
    let within = prop::option::weighted(0.2, any::<Index>());
    let terms = (prop::option::of(1..5u64), any::<bool>(), prop::bool::weighted(0.7));
    (kind, 1..=GPUS, share, within, terms).prop_map(|(kind, gpus, share, within, terms)| {
        let (minutes, urgent, preemptible) = terms;
        Ask { kind, gpus, share, minutes, within, urgent, preemptible }
    })
}

pub fn action() -> impl Strategy<Value = Action> {
    let crash = (0..8u32, prop::option::weighted(0.3, 0..8u32));
    let book = (1..=GPUS, 1..4u64, 1..4u64);
    prop_oneof![
        8 => ask().prop_map(|ask| Action::Ask(Box::new(ask))),
        1 => book.prop_map(|(gpus, ahead, lasts)| Action::Book { gpus, ahead, lasts }),
        2 => any::<Index>().prop_map(Action::Attach),
        4 => any::<Index>().prop_map(Action::End),
        2 => any::<Index>().prop_map(Action::Exit),
        1 => any::<Index>().prop_map(Action::Extend),
        3 => (any::<Index>(), any::<u8>()).prop_map(|(index, set)| Action::GiveBack(index, set)),
        16 => any::<Index>().prop_map(Action::Finish),
        3 => (1..90u64).prop_map(Action::Pass),
        1 => (any::<u8>(), any::<u8>()).prop_map(|(a, b)| Action::Faults(a & b)),
        2 => prop::bool::weighted(0.3).prop_map(Action::StoreFails),
        2 => any::<u8>().prop_map(Action::WritesFail),
        1 => prop::bool::weighted(0.3).prop_map(Action::KernelFails),
        5 => crash.prop_map(|(after, again)| Action::Crash { after, again }),
    ]
}
