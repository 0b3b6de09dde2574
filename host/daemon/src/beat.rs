//! One beat for the tasks that look at something again and again.
//!
//! Waking costs an idle daemon more than looking does, so they wake together.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

const BEAT_MS: u64 = 330;
/// Three beats, less time for the work between two rests.
pub const NEARLY_A_SECOND: Duration = Duration::from_millis(900);
static FIRST: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Ends on the first beat that is at least `least` away.
pub fn rest(least: Duration) -> Sleep {
    sleep_until(*FIRST + on_the_beat(FIRST.elapsed() + least))
}

fn on_the_beat(time: Duration) -> Duration {
    Duration::from_millis((time.as_millis() as u64 + 1).next_multiple_of(BEAT_MS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rests_that_end_near_each_other_end_together_and_never_early() {
        let ends = [660_500, 901_000, 989_999, 990_001]
            .map(|micros| on_the_beat(Duration::from_micros(micros)).as_millis());
        assert_eq!(ends, [990, 990, 990, 1320]);
    }
}
