//! The signal with which a job asks to be warned of its end.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{duration, span};

/// The signals from 1 up, as Linux numbers them on x86, Arm, POWER and RISC-V.
const NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];
const USUAL_GRACE: Duration = Duration::from_mins(1);
const LONGEST_GRACE: Duration = Duration::from_hours(24);

/// A signal's name, without `SIG`.
pub(crate) fn name_of(number: u8) -> Option<&'static str> {
    NAMES.get(usize::from(number).wrapping_sub(1)).copied()
}

/// A job gets this signal `grace` before its time limit, and when it is preempted. As text it is
/// like `USR1@2m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(with = "String", inline)]
pub struct WarningSignal {
    pub number: u8,
    pub grace: Duration,
}

impl WarningSignal {
    /// Like `SIGUSR1`.
    pub fn name(self) -> String {
        format!("SIG{}", name_of(self.number).unwrap_or_default())
    }
}

impl FromStr for WarningSignal {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, grace) = match text.split_once('@') {
            Some((name, grace)) => (name, parse_grace(grace.trim())?),
            None => (text, USUAL_GRACE),
        };
        Ok(Self { number: parse_name(name)?, grace })
    }
}

fn parse_name(name: &str) -> Result<u8, String> {
    let upper = name.trim().to_ascii_uppercase();
    // Slurm's `B:` sends the signal to the batch script. Here a script gets it if it handles it.
    let bare = upper.strip_prefix("B:").unwrap_or(&upper);
    let bare = bare.strip_prefix("SIG").unwrap_or(bare);
    let found = (1..).zip(NAMES).find(|&(number, name)| name == bare || bare.parse() == Ok(number));
    match found {
        Some((_, name @ ("KILL" | "STOP"))) => {
            Err(format!("a job cannot handle SIG{name}; choose a signal like USR1"))
        }
        Some((number, _)) => Ok(number),
        None => Err("expected a signal and a time, like USR1@2m".into()),
    }
}

fn parse_grace(text: &str) -> Result<Duration, String> {
    // A bare number is seconds, as in Slurm.
    let grace = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => duration::parse(text).map_err(|why| why.to_string())?,
    };
    if grace < Duration::from_secs(1) || grace > LONGEST_GRACE {
        return Err(format!("the time after the @ must be from 1s to {}", span(LONGEST_GRACE)));
    }
    Ok(Duration::from_secs(grace.as_secs()))
}

impl fmt::Display for WarningSignal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}s", name_of(self.number).unwrap_or_default(), self.grace.as_secs())
    }
}

impl TryFrom<String> for WarningSignal {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<WarningSignal> for String {
    fn from(signal: WarningSignal) -> Self {
        signal.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signal_is_read_in_our_spelling_and_in_slurms() {
        for text in ["USR1@1m", "usr1", "SIGUSR1@60", "B:USR1@60", "10@60s", " USR1 @ 0:01:00 "] {
            assert_eq!(text.parse().map(|it: WarningSignal| it.to_string()), Ok("USR1@60s".into()));
        }
    }

    #[test]
    fn signal_that_could_warn_nobody_is_refused() {
        for text in
            ["", "@1m", "KILL@1m", "19", "0", "USR3", "USR1@", "USR1@0", "USR1@-5", "HUP@2d"]
        {
            assert!(text.parse::<WarningSignal>().is_err(), "{text}");
        }
    }
}
