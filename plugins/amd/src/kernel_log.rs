//! Reads what `amdgpu` writes to the kernel log.

pub enum Event<'a> {
    RingTimeout(&'a str),
    ResetBegan,
    ResetResuming,
    MemoryLost,
    ResetDone,
    ResetFailed,
    Uncorrectable,
    DriverLoaded,
}

/// What a line says about the card at this address. One without an address is about no card.
pub fn event<'a>(line: &'a str, address: &str) -> Option<Event<'a>> {
    if line.contains("Initialized amdgpu ") && line.contains(&format!(" for {address} ")) {
        return Some(Event::DriverLoaded);
    }
    let (_, message) = line.split_once(&format!("amdgpu {address}: "))?;
    let message = message.strip_prefix("amdgpu: ").unwrap_or(message);
    if let Some((ring, rest)) = message.strip_prefix("ring ").and_then(|rest| rest.split_once(' '))
    {
        return rest.starts_with("timeout").then_some(Event::RingTimeout(ring));
    }
    if let Some((_, outcome)) =
        message.strip_prefix("GPU reset(").and_then(|rest| rest.split_once(") "))
    {
        let failed = outcome.starts_with("failed").then_some(Event::ResetFailed);
        return outcome.starts_with("succeeded").then_some(Event::ResetDone).or(failed);
    }
    let phrases = [
        ("GPU reset begin", Event::ResetBegan),
        ("GPU reset succeeded, trying to resume", Event::ResetResuming),
        ("VRAM is lost", Event::MemoryLost),
    ];
    let known = phrases.into_iter().find(|(phrase, _)| message.starts_with(phrase));
    known.map(|(_, event)| event).or(is_uncorrectable(message).then_some(Event::Uncorrectable))
}

/// The driver also reports how many it found, and that may be none.
fn is_uncorrectable(message: &str) -> bool {
    let Some((before, _)) = message.split_once("uncorrectable hardware error") else {
        return false;
    };
    !before.split_whitespace().rev().take(2).any(|word| word == "0" || word == "no")
}
