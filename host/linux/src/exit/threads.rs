//! Works out a process's exit status from the events of its threads.
//!
//! Each thread has a status of its own. One that leaves early has 0, even the main thread, and
//! those that end with the process have the process's. Their events come in any order, and may come
//! after the process has been reaped. So success is certain only once every thread is accounted for.

use std::collections::BTreeSet;

use hostler_core::Exit;

use super::connector::Event;
use super::{ExitStatus, decode};

#[derive(Debug)]
pub struct Threads {
    pid: i32,
    running: BTreeSet<i32>,
    /// The latest status that was not 0.
    failure: Option<Exit>,
    /// The process may have ended unheard.
    missed: bool,
    /// A new process has the pid.
    replaced: bool,
}

impl Threads {
    pub fn new(pid: i32, running: BTreeSet<i32>) -> Self {
        Self { pid, missed: running.is_empty(), running, failure: None, replaced: false }
    }

    /// Starts again from the threads that run now, after events were lost.
    pub fn recount(&mut self, running: BTreeSet<i32>) {
        let was_over = self.running.is_empty() || self.replaced;
        if !was_over || !running.is_empty() {
            (self.missed, self.running) = (running.is_empty(), running);
        }
    }

    pub fn record(&mut self, event: Event) {
        match event {
            _ if self.replaced => {}
            Event::Started { thread } if thread == self.pid => self.replaced = true,
            Event::Started { thread } => _ = self.running.insert(thread),
            // Whichever thread called exec has taken the main thread's number, and is the only one.
            Event::Exec => self.running = BTreeSet::from([self.pid]),
            Event::Ended { thread, status } => {
                self.running.remove(&thread);
                if status != 0 {
                    self.failure = Some(decode(status));
                }
            }
        }
    }

    /// For a process that has ended.
    pub fn status(&self, may_wait: bool) -> ExitStatus {
        let is_complete = self.running.is_empty();
        match self.failure {
            _ if may_wait && !is_complete => ExitStatus::Pending,
            Some(failure) => ExitStatus::Known(failure),
            None if is_complete && !self.missed => ExitStatus::Known(Exit::SUCCESS),
            None => ExitStatus::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use ExitStatus::*;

    use super::*;

    const MAIN: i32 = 10;
    const OTHER: Event = Event::Started { thread: 11 };

    fn ended(thread: i32, code: i32) -> Event {
        Event::Ended { thread, status: code << 8 }
    }

    fn after(events: &[Event]) -> Threads {
        let mut threads = Threads::new(MAIN, [MAIN].into());
        events.iter().for_each(|&event| threads.record(event));
        threads
    }

    #[test]
    fn thread_that_left_with_zero_hides_no_failure_in_any_order() {
        for (early, last) in [(MAIN, 11), (11, MAIN)] {
            let waiting = after(&[OTHER, ended(early, 0)]);
            assert_eq!([waiting.status(true), waiting.status(false)], [Pending, Unknown]);
            for [a, b] in [[ended(early, 0), ended(last, 3)], [ended(last, 3), ended(early, 0)]] {
                assert_eq!(after(&[OTHER, a, b]).status(true), Known(Exit::Code(3)));
            }
            let clean = after(&[OTHER, ended(early, 0), ended(last, 0)]);
            assert_eq!(clean.status(true), Known(Exit::SUCCESS));
        }
    }

    #[test]
    fn thread_that_calls_exec_becomes_the_main_thread() {
        let mut threads = after(&[OTHER, ended(MAIN, 0), Event::Exec]);
        assert_eq!(threads.status(true), Pending);
        threads.record(ended(MAIN, 0));
        assert_eq!(threads.status(true), Known(Exit::SUCCESS));
    }

    #[test]
    fn next_process_with_the_pid_is_not_mistaken_for_it() {
        let next = Event::Started { thread: MAIN };
        assert_eq!(after(&[next, ended(MAIN, 0)]).status(false), Unknown);
        let threads = after(&[ended(MAIN, 0), next, ended(MAIN, 3)]);
        assert_eq!(threads.status(true), Known(Exit::SUCCESS));
    }

    #[test]
    fn lost_events_cost_the_status_only_of_a_process_that_ended_meanwhile() {
        let mut survivor = after(&[OTHER]);
        survivor.recount([MAIN].into());
        survivor.record(ended(MAIN, 0));
        assert_eq!(survivor.status(true), Known(Exit::SUCCESS));
        survivor.recount([].into());
        assert_eq!(survivor.status(true), Known(Exit::SUCCESS));

        let mut gone = after(&[OTHER, ended(11, 0)]);
        gone.recount([].into());
        assert_eq!(gone.status(true), Unknown);
        assert_eq!(Threads::new(MAIN, [].into()).status(true), Unknown);
    }
}
