//! Numbers as spreadsheets write them, with either decimal mark.

/// Which decimal marks the numbers of a file have proved it to use.
#[derive(Default)]
pub struct Notation {
    point: bool,
    comma: bool,
}

impl Notation {
    pub fn learn(&mut self, text: &str) {
        if text.contains(['.', ',']) {
            let (point, comma) = (read(text, '.').is_some(), read(text, ',').is_some());
            self.point |= point && !comma;
            self.comma |= comma && !point;
        }
    }

    /// Parses a number. The error completes a sentence after the word "which".
    pub fn number(&self, text: &str) -> Result<f64, String> {
        const FIX: &str =
            "format the column as whole numbers without separators, and save it again";
        // Nearly every cell is like this, and a trace may have millions.
        if let Ok(whole) = text.parse::<u32>()
            && !text.starts_with('+')
        {
            return Ok(whole.into());
        }
        let number = match (read(text, '.'), read(text, ',')) {
            (Some(point), Some(comma)) if point.value != comma.value => {
                match (self.point, self.comma) {
                    (true, false) => point,
                    (false, true) => comma,
                    _ => return Err(format!("could be {} or {}; {FIX}", point.value, comma.value)),
                }
            }
            (point, comma) => point.or(comma).ok_or("is not a number of 0 or more")?,
        };
        if number.rounded {
            return Err(format!("has lost its last digits; in the original, {FIX}"));
        }
        Ok(number.value)
    }
}

struct Number {
    value: f64,
    /// Whether the last digits are missing, as in `1.25E+07`.
    rounded: bool,
}

fn read(text: &str, decimal: char) -> Option<Number> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once(decimal).unwrap_or((mantissa, ""));
    let groups = Vec::from_iter(whole.split([',', '.', '\'', '’', ' ', '\u{a0}', '\u{202f}']));
    if let [first, middle @ .., last] = &groups[..] {
        // India groups by twos above the thousands.
        let regular = middle.iter().all(|group| (2..=3).contains(&group.len())) && last.len() == 3;
        if !regular || !(1..=3).contains(&first.len()) || first.starts_with('0') {
            return None;
        }
    }
    let (whole, exponent) = (groups.concat(), exponent.parse::<i8>().ok()?);
    if !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let value = format!("{whole}.{fraction}e{exponent}").parse().ok()?;
    Some(Number { value, rounded: usize::try_from(exponent).is_ok_and(|e| e > fraction.len()) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_with(other: &str, text: &str) -> Result<f64, String> {
        let mut notation = Notation::default();
        [other, text].into_iter().for_each(|text| notation.learn(text));
        notation.number(text)
    }

    #[test]
    fn every_exact_spelling_is_the_same_number() {
        let grouped = ["12,537,496", "12.537.496,00", "12 537 496", "12'537'496", "1,25,37,496"];
        for text in grouped.into_iter().chain(["12537496.0", "12537496,000", "1.2537496E+07"]) {
            assert_eq!(parse_with("", text), Ok(12_537_496.0), "{text}");
        }
    }

    #[test]
    fn lone_mark_before_three_digits_is_read_as_the_rest_of_the_file_proves() {
        assert_eq!(parse_with("1,000,000", "427,061"), Ok(427_061.0));
        assert_eq!(parse_with("0,5", "427,061"), Ok(427.061));
        assert!(parse_with("7", "427,061").unwrap_err().starts_with("could be 427061 or 427.061"));
    }

    #[test]
    fn rounded_and_malformed_numbers_are_refused() {
        assert!(parse_with("", "1.25E+07").unwrap_err().starts_with("has lost its last digits"));
        for text in ["-1", "inf", ".", "1,2,3", "12 5", "1e999", "###", "01.02.2024", "5%"] {
            assert!(parse_with("", text).is_err(), "{text}");
        }
    }
}
