//! Slurm's lists of nodes and of files, like `gpu[01-04,07],login` or `/dev/nvidia[0-7]`.

use std::ops::RangeInclusive;

/// More than any cluster has nodes.
const MAX_NAMES: usize = 1 << 17;
const MAX_BRACKETS: usize = 16;
const MAX_DIGITS: usize = 10;
/// A user can make a job's comment look like a list, which must not fill the memory.
const MAX_NAME_BYTES: usize = 255;

/// The numbers of a range in brackets, and the width to which they are padded.
type Range = (RangeInclusive<u32>, usize);

/// `None` if the list is malformed or too long.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let mut names = Vec::new();
    for item in items(list) {
        let (brackets, end) = split(item)?;
        push_all(String::new(), &brackets, end, &mut names)?;
    }
    Some(names)
}

/// Takes no longer for a wide range than for a narrow one. `None` if the list is malformed.
pub fn contains(list: &str, name: &str) -> Option<bool> {
    items(list).try_fold(false, |found, item| {
        let (brackets, end) = split(item)?;
        Some(found || matches(name, &brackets, end))
    })
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    let items = list.split(move |it| {
        is_inside = (is_inside || it == '[') && it != ']';
        it == ',' && !is_inside
    });
    items.filter(|item| !item.is_empty())
}

struct Bracket<'a> {
    before: &'a str,
    ranges: Vec<Range>,
}

/// An item's brackets, and the text after the last.
fn split(mut item: &str) -> Option<(Vec<Bracket<'_>>, &str)> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let numbers = first.parse::<u32>().ok()?..=last.parse().ok()?;
        (!numbers.is_empty() && first.len() <= MAX_DIGITS).then_some((numbers, first.len()))
    };
    let mut brackets = Vec::new();
    while let Some((before, rest)) = item.split_once('[') {
        let (ranges, after) = rest.split_once(']')?;
        let ranges = ranges.split(',').map(range).collect::<Option<_>>()?;
        brackets.push(Bracket { before, ranges });
        item = after;
    }
    (brackets.len() <= MAX_BRACKETS).then_some((brackets, item))
}

fn push_all(start: String, brackets: &[Bracket], end: &str, names: &mut Vec<String>) -> Option<()> {
    let Some((Bracket { before, ranges }, later)) = brackets.split_first() else {
        let fits = names.len() < MAX_NAMES && start.len() + end.len() <= MAX_NAME_BYTES;
        return fits.then(|| names.push(start + end));
    };
    for (numbers, width) in ranges {
        for number in numbers.clone() {
            push_all(format!("{start}{before}{number:0width$}"), later, end, names)?;
        }
    }
    Some(())
}

fn matches(name: &str, brackets: &[Bracket], end: &str) -> bool {
    let Some((Bracket { before, ranges }, later)) = brackets.split_first() else {
        return name == end;
    };
    let Some(rest) = name.strip_prefix(before) else { return false };
    let is_listed = |digits: &str| {
        let Ok(number) = digits.parse() else { return false };
        let mut ranges = ranges.iter().filter(|(numbers, _)| numbers.contains(&number));
        ranges.any(|(_, width)| format!("{number:0width$}") == digits)
    };
    let mut splits = (1..=MAX_DIGITS).filter_map(|count| rest.split_at_checked(count));
    splits.any(|(digits, after)| is_listed(digits) && matches(after, later, end))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_keep_their_order_and_their_leading_zeros() {
        let expanded = |list| expand(list).map(|names| names.join(" "));
        assert_eq!(expanded("n[09-10,3],login").unwrap(), "n09 n10 n3 login");
        assert_eq!(expanded("r[1-2]n[0-1]").unwrap(), "r1n0 r1n1 r2n0 r2n1");
        let long = format!("{}[0-99999]", "n".repeat(1000));
        assert_eq!(expand(&long), None);
        for bad in ["n[1", "n[2-1]", "n[a]", "n[]", "n[0-4000000000]"] {
            assert_eq!(expanded(bad), None, "{bad}");
        }
    }

    #[test]
    fn name_is_found_in_a_list_that_is_too_long_to_expand() {
        let has = |name| contains("login,r[1-12]n[008-4000000000]", name).unwrap();
        assert_eq!(["login", "r12n009", "r1n1234"].map(has), [true; 3]);
        assert_eq!(["r1n9", "r13n009", "r01n009", "r1n009x", "r+1n009"].map(has), [false; 5]);
        assert_eq!(contains("n1,n[2", "n1"), None);
    }
}
