//! Slurm's lists of nodes and of files, like `gpu[01-04,07],login` or `/dev/nvidia[0-7]`.

/// More than any cluster has nodes.
const MAX_NAMES: usize = 1 << 17;
const MAX_BRACKETS: usize = 16;
/// A user can make a job's comment look like a list, which must not fill the memory.
const MAX_NAME_BYTES: usize = 255;

/// `None` if the list is malformed or too long.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let mut is_inside = false;
    let items = list.split(|it| {
        is_inside = (is_inside || it == '[') && it != ']';
        it == ',' && !is_inside
    });
    let mut names = Vec::new();
    for item in items.filter(|item| !item.is_empty()) {
        if item.matches('[').count() > MAX_BRACKETS {
            return None;
        }
        push_all(item, &mut names)?;
    }
    Some(names)
}

fn push_all(item: &str, names: &mut Vec<String>) -> Option<()> {
    let Some((start, rest)) = item.split_once('[') else {
        names.push(item.into());
        return (names.len() <= MAX_NAMES && item.len() <= MAX_NAME_BYTES).then_some(());
    };
    let (ranges, end) = rest.split_once(']')?;
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (numbers, width) = (first.parse::<u32>().ok()?..=last.parse().ok()?, first.len());
        if numbers.is_empty() || width > 10 {
            return None;
        }
        for number in numbers {
            push_all(&format!("{start}{number:0width$}{end}"), names)?;
        }
    }
    Some(())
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
}
