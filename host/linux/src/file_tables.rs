//! Tells which processes share their table of descriptors, as `clone` allows with `CLONE_FILES`.

use std::cmp::Ordering;
use std::collections::BTreeSet;

/// Each process that ends during the sorting can cost one more round.
const ROUNDS: usize = 8;

/// Those of the processes that are known to share their table with none of the others.
pub(crate) fn unshared(pids: BTreeSet<i32>) -> BTreeSet<i32> {
    unique(pids, compare)
}

/// Sorts the items to find the equal ones. An item may change or vanish meanwhile, so the order
/// counts only once a whole pass has confirmed it.
fn unique(items: BTreeSet<i32>, compare: impl Fn(i32, i32) -> Option<Ordering>) -> BTreeSet<i32> {
    let (mut sorted, mut unsorted) = (Vec::new(), items);
    for _ in 0..ROUNDS {
        for item in unsorted.into_iter().filter(|&item| compare(item, item).is_some()) {
            let place = sorted.partition_point(|&it| compare(it, item) == Some(Ordering::Less));
            sorted.insert(place, item);
        }
        let mut equal = BTreeSet::new();
        unsorted = BTreeSet::new();
        for pair in sorted.windows(2) {
            match compare(pair[0], pair[1]) {
                Some(Ordering::Less) => {}
                Some(Ordering::Equal) => equal.extend(pair.iter().copied()),
                Some(Ordering::Greater) | None => unsorted.extend(pair.iter().copied()),
            }
        }
        if unsorted.is_empty() {
            return sorted.into_iter().filter(|item| !equal.contains(item)).collect();
        }
        sorted.retain(|item| !unsorted.contains(item));
    }
    BTreeSet::new()
}

/// `None` if either process has gone or may not be inspected, or the kernel has no `kcmp`.
#[allow(unsafe_code)]
fn compare(one: i32, other: i32) -> Option<Ordering> {
    const KCMP_FILES: libc::c_long = 2;
    let [one, other, unused] = [one, other, 0].map(libc::c_long::from);
    // SAFETY: it takes no pointers.
    match unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_FILES, unused, unused) } {
        0 => Some(Ordering::Equal),
        1 => Some(Ordering::Less),
        2 => Some(Ordering::Greater),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn sharers_are_found_whenever_another_process_ends() {
        // 1 and 6 share a table. Process 3 loses its table at some moment, and is then reaped.
        for ends_at in 0..60 {
            let calls = Cell::new(0);
            let table = |pid: i32| match (pid, calls.get() - ends_at) {
                (3, 5..) => None,
                (3, 0..) => Some(0),
                _ => Some([10, 20, 30, 40, 50, 10, 60][pid as usize - 1]),
            };
            let mut found = unique((1..=7).collect(), |one, other| {
                calls.set(calls.get() + 1);
                Some(table(one)?.cmp(&table(other)?))
            });
            found.remove(&3);
            assert_eq!(found, BTreeSet::from([2, 4, 5, 7]), "it ended at call {ends_at}");
        }
    }

    #[test]
    fn nothing_is_known_where_nothing_can_be_compared() {
        assert_eq!(unique([1].into(), |_, _| None), BTreeSet::new());
    }
}
