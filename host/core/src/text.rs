//! Sentences for people.

use std::borrow::Cow;
use std::fmt::Display;
use std::time::Duration;

/// Escapes what could move a terminal's cursor, break a line or reorder what is shown.
pub fn printable(text: &str) -> Cow<'_, str> {
    fn steers(c: char) -> bool {
        c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    }
    if !text.contains(steers) {
        return Cow::Borrowed(text);
    }
    let mut shown = String::new();
    for c in text.chars() {
        if steers(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    Cow::Owned(shown)
}

/// `a`, `a and b`, `a, b and c`.
pub fn and_list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    match items.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => items.concat(),
    }
}

/// Reads `60%` as 0.6. `None` without the sign, or outside 0 to 100.
pub fn percentage(text: &str) -> Option<f64> {
    let percent: f64 = text.trim().strip_suffix('%')?.trim_end().parse().ok()?;
    (0.0..=100.0).contains(&percent).then(|| percent / 100.0)
}

/// Like `10.0 GiB`.
pub fn bytes(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

/// The two largest units, like `3h 12m`, and none below a second unless it is that short.
pub fn span(time: Duration) -> String {
    let millis = if time.as_secs() > 0 { 0 } else { time.subsec_millis() };
    let exact = humantime::format_duration(Duration::new(time.as_secs(), millis * 1_000_000));
    Vec::from_iter(exact.to_string().split(' ').take(2)).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_shown_and_letters_are_kept() {
        assert_eq!(printable("é\x1b[2J\n\u{202e}"), r"é\u{1b}[2J\n\u{202e}");
    }

    #[test]
    fn lists_read_as_english() {
        assert_eq!(and_list([1]), "1");
        assert_eq!(and_list([1, 2]), "1 and 2");
        assert_eq!(and_list([1, 2, 3]), "1, 2 and 3");
    }
}
