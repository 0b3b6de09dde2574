//! Matches lines of the kernel's log.
//!
//! Any user can get text of their choice into some kernel lines, such as the file name in a
//! segfault's. So match from the start of a line, as these functions do, and never with `contains`.

/// The message of a line like `acme 0000:3b:00.0: message`, if it is from this driver and address.
pub fn message<'a>(line: &'a str, driver: &str, address: &str) -> Option<&'a str> {
    line.strip_prefix(driver)?.strip_prefix(' ')?.strip_prefix(address)?.strip_prefix(": ")
}

/// Whether a text starts as a pattern does. One `*` in the pattern stands for any text.
pub fn starts_like(text: &str, pattern: &str) -> bool {
    let (start, later) = pattern.split_once('*').unwrap_or((pattern, ""));
    text.strip_prefix(start).is_some_and(|rest| rest.contains(later))
}

/// What a table has for the first pattern that a message [starts like](starts_like).
pub fn lookup<T: Copy>(message: &str, table: &[(&str, T)]) -> Option<T> {
    table.iter().find(|(pattern, _)| starts_like(message, pattern)).map(|&(_, meaning)| meaning)
}

/// What a message says about its device, with a sentence for the operator. The methods of
/// [`Check`](crate::health::Check) with the same names describe the effects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sign {
    Event(&'static str),
    Degraded(&'static str),
    Unhealthy(&'static str),
    NeedsReset(&'static str),
    NeedsRepair(&'static str),
    /// The driver has brought the device up afresh, which counts as a reset.
    Restarted,
}
