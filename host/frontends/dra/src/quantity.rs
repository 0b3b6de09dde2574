//! Kubernetes' quantities, as far as they are whole numbers.

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL: [&str; 6] = ["k", "M", "G", "T", "P", "E"];

/// Writes a number with the largest binary suffix that leaves it exact.
pub fn from_number(number: u64) -> Quantity {
    match (number.trailing_zeros() / 10) as usize {
        power @ 1.. if number > 0 => {
            Quantity(format!("{}{}", number >> (10 * power), BINARY[power - 1]))
        }
        _ => Quantity(number.to_string()),
    }
}

/// Reads each form in which the API server writes a whole number.
pub fn to_number(Quantity(text): &Quantity) -> Option<u64> {
    let (digits, suffix) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let power =
        |suffixes: [&str; 6]| Some(suffixes.iter().position(|it| *it == suffix)? as u32 + 1);
    let factor = match (power(BINARY), power(DECIMAL)) {
        _ if suffix.is_empty() => 1,
        (Some(power), _) => 1024u64.pow(power),
        (_, Some(power)) => 1000u64.pow(power),
        _ => 10u64.checked_pow(suffix.strip_prefix(['e', 'E'])?.parse().ok()?)?,
    };
    digits.parse::<u64>().ok()?.checked_mul(factor)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_numbers_are_read_in_every_form() {
        let read = |text: &str| to_number(&Quantity(text.into()));
        assert_eq!(["1k", "1e3", "1000"].map(read), [Some(1000); 3]);
        assert_eq!(["1E", "32Gi"].map(read), [Some(10u64.pow(18)), Some(32 << 30)]);
        assert_eq!(["", "Gi", "500m", "-1", "99Ei", "1e99"].map(read), [None; 6]);
        for number in [0, 1000, 1024, 5 << 30, u64::MAX] {
            assert_eq!(to_number(&from_number(number)), Some(number));
        }
    }

    #[test]
    fn fuzzing_gives_numbers_that_read_back() {
        hostler_test_support::fuzz::run(&["32Gi", "1k", "5e3", "1000"], |mutant| {
            let Some(number) = to_number(&Quantity(mutant.text().into())) else { return false };
            assert_eq!(to_number(&from_number(number)), Some(number));
            true
        });
    }
}
