//! Decides which event a target is sent next, and when.
//!
//! A failure seldom says whether the receiver or the event is at fault. So an event is given up
//! only when the receiver, having refused it several times, takes a later one and refuses it again.

use std::time::Duration;

/// How often the oldest event is refused before a later one is tried.
const REFUSALS: u32 = 5;
/// The wait doubles this many times.
const DOUBLINGS: u32 = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    Taken,
    Refused,
    Outage,
}

#[derive(Debug, Default, PartialEq)]
pub struct Progress {
    /// Every event up to this id is done with.
    pub cursor: u64,
    failures: u32,
    refusals: u32,
    /// The later event that was tried last, unless the next trial starts again from the oldest.
    tried: Option<u64>,
    /// A later event that the receiver has taken.
    taken: Option<u64>,
}

/// What follows an attempt to send the oldest event.
#[derive(Debug, PartialEq)]
pub enum Next {
    Continue,
    GiveUp,
    Wait,
    /// Try the first event after this id, and then wait.
    TryAfter(u64),
}

impl Progress {
    pub fn at(cursor: u64) -> Self {
        Self { cursor, ..Self::default() }
    }

    pub fn is_taken(&self, id: u64) -> bool {
        self.taken == Some(id)
    }

    pub fn record_oldest(&mut self, id: u64, answer: Answer) -> Next {
        let taken = self.taken.filter(|&later| later > id);
        if answer == Answer::Taken || (answer == Answer::Refused && taken.is_some()) {
            *self = Self { taken, ..Self::at(id) };
            return if answer == Answer::Taken { Next::Continue } else { Next::GiveUp };
        }
        self.record_failure();
        self.refusals = if answer == Answer::Refused { self.refusals.saturating_add(1) } else { 0 };
        if self.refusals < REFUSALS { Next::Wait } else { Next::TryAfter(self.tried.unwrap_or(id)) }
    }

    /// Takes `None` if there was no later event to try.
    pub fn record_later(&mut self, trial: Option<(u64, Answer)>) {
        match trial {
            Some((id, Answer::Taken)) => (self.taken, self.failures) = (Some(id), 0),
            Some((id, Answer::Refused)) => self.tried = Some(id),
            Some((_, Answer::Outage)) | None => self.tried = None,
        }
    }

    pub fn record_failure(&mut self) {
        self.failures = self.failures.saturating_add(1);
    }

    pub fn delay(&self, first: Duration) -> Duration {
        first * (1 << self.failures.saturating_sub(1).min(DOUBLINGS))
    }
}

#[cfg(test)]
mod tests {
    use super::Answer::*;
    use super::*;

    /// Sends the events 1 to 5, and returns those that were taken and those that were given up.
    /// The receiver gets the number of waits so far, and the event.
    fn send(receiver: impl Fn(u32, u64) -> Answer) -> (Vec<u64>, Vec<u64>) {
        let (mut progress, mut taken, mut given_up) = (Progress::at(0), Vec::new(), Vec::new());
        let mut offer = |waits, id| {
            taken.extend((receiver(waits, id) == Taken).then_some(id));
            receiver(waits, id)
        };
        let mut waits = 0;
        while progress.cursor < 5 && waits < 1000 {
            let id = progress.cursor + 1;
            let answer = if progress.is_taken(id) { Taken } else { offer(waits, id) };
            match progress.record_oldest(id, answer) {
                Next::Continue => {}
                Next::GiveUp => given_up.push(id),
                Next::Wait => waits += 1,
                Next::TryAfter(id) => {
                    progress.record_later((id < 5).then(|| (id + 1, offer(waits, id + 1))));
                    waits += 1;
                }
            }
        }
        (taken, given_up)
    }

    #[test]
    fn receiver_that_fails_for_a_while_gets_every_event_in_order() {
        for failure in [Refused, Outage] {
            for length in 0..50 {
                let sent = send(|waits, _| if waits < length { failure } else { Taken });
                assert_eq!(sent, (vec![1, 2, 3, 4, 5], vec![]));
            }
        }
    }

    #[test]
    fn events_that_are_always_refused_are_given_up_and_the_rest_keep_their_order() {
        let sent = send(|_, id| if [1, 2, 4].contains(&id) { Refused } else { Taken });
        assert_eq!(sent, (vec![3, 5], vec![1, 2, 4]));
    }

    #[test]
    fn refused_event_at_the_start_of_an_outage_costs_no_other() {
        for length in 0..50 {
            let (mut taken, given_up) =
                send(|waits, id| if waits < length || id == 1 { Refused } else { Taken });
            taken.sort_unstable();
            assert_eq!((taken, given_up), (vec![2, 3, 4, 5], vec![1]));
        }
    }

    #[test]
    fn wait_doubles_up_to_a_limit_and_starts_again_after_a_success() {
        let (mut progress, second) = (Progress::at(0), Duration::from_secs(1));
        let waits = [(); 9].map(|()| {
            progress.record_oldest(1, Outage);
            progress.delay(second).as_secs()
        });
        assert_eq!(waits, [1, 2, 4, 8, 16, 32, 64, 64, 64]);
        progress.record_oldest(1, Taken);
        assert_eq!(progress.delay(second), second);
    }
}
