//! Spaces out the calls to the API server.

use std::time::Duration;

use tokio::time::Instant;

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(15);
/// A connection that has lasted this long was a success.
const STEADY: Duration = Duration::from_secs(10);

/// Short enough that a fault is still published within a second.
const ROUND_INTERVAL: Duration = Duration::from_millis(500);
const BURST: u32 = 10;

#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    /// The pause after a failure, which came when a connection had `lasted` so long.
    pub fn after(&mut self, lasted: Duration, retry_after: Option<Duration>) -> Duration {
        self.0 = if lasted < STEADY {
            (2 * self.0).clamp(FIRST_RETRY, LONGEST_RETRY)
        } else {
            FIRST_RETRY
        };
        // The spread keeps a cluster's nodes from returning all at once.
        self.0.mul_f64(1.0 - fastrand::f64() / 2.0).max(retry_after.unwrap_or_default())
    }
}

/// Bounds the rounds of writes whatever causes them, even another writer that undoes them.
#[derive(Default)]
pub struct Budget {
    /// When the rounds so far would have ended, at one for each interval.
    spent_until: Option<Instant>,
}

impl Budget {
    /// When the next round may begin, if not now.
    pub fn wait(&self, now: Instant) -> Option<Instant> {
        let ahead = self.spent_until?.saturating_duration_since(now);
        ahead
            .checked_sub(ROUND_INTERVAL * (BURST - 1))
            .filter(|it| !it.is_zero())
            .map(|it| now + it)
    }

    pub fn spend(&mut self, now: Instant) {
        self.spent_until = Some(self.spent_until.map_or(now, |it| it.max(now)) + ROUND_INTERVAL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_after_a_burst_come_one_to_an_interval() {
        let (mut budget, start) = (Budget::default(), Instant::now());
        let mut now = start;
        for _ in 0..BURST + 4 {
            now = budget.wait(now).unwrap_or(now);
            assert_eq!(budget.wait(now), None);
            budget.spend(now);
        }
        assert_eq!(now - start, 4 * ROUND_INTERVAL);
    }

    #[test]
    fn pauses_grow_to_a_limit_and_are_never_shorter_than_the_server_asks() {
        let mut backoff = Backoff::default();
        let pauses = Vec::from_iter((0..20).map(|_| backoff.after(Duration::ZERO, None)));
        assert!(
            pauses[0] <= FIRST_RETRY && (LONGEST_RETRY / 2..=LONGEST_RETRY).contains(&pauses[19])
        );
        assert!(backoff.after(STEADY, None) <= FIRST_RETRY);
        assert_eq!(backoff.after(STEADY, Some(STEADY)), STEADY);
    }
}
