//! Reads the two forms of an array: a list of indexes, and a file with a job on each line.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, bail};
use hostler_api::{LARGEST_SUBMISSION, MOST_JOBS_PER_USER};

/// Leaves room for the escapes and the other fields of a submission.
const LARGEST_FILE: usize = LARGEST_SUBMISSION / 2;

#[derive(Clone, Debug, PartialEq)]
pub struct Indexes {
    pub indexes: BTreeSet<u32>,
    pub max_running: Option<u32>,
}

/// Reads Slurm's form, like `0-99`, `1,3,10-20:2` or `0-99%4`.
pub fn parse_indexes(text: &str) -> Result<Indexes, String> {
    let number = |text: &str| {
        let expected = "expected indexes like 0-99, 1,3,5 or 0-99:10, and %4 to run 4 at a time";
        text.trim().parse::<u32>().or(Err(expected))
    };
    let (list, most) = text.split_once('%').map_or((text, None), |(list, most)| (list, Some(most)));
    let max_running = most.map(number).transpose()?;
    if max_running == Some(0) {
        return Err("%0 would let no job run; leave it out for no limit".into());
    }
    let (mut indexes, mut listed) = (BTreeSet::new(), 0);
    for part in list.split(',') {
        let (range, step) = part.split_once(':').unwrap_or((part, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last, step) = (number(first)?, number(last)?, number(step)?);
        if first > last || step == 0 {
            return Err(format!("{} has no index; write a range like 0-99", part.trim()));
        }
        let range = (first..=last).step_by(step as usize).take(MOST_JOBS_PER_USER + 1);
        indexes.extend(range.inspect(|_| listed += 1));
        // Ranges may overlap, but repeating a long one many times would take minutes.
        if indexes.len() > MOST_JOBS_PER_USER || listed > 2 * MOST_JOBS_PER_USER {
            return Err(format!("an array has at most {MOST_JOBS_PER_USER} jobs"));
        }
    }
    Ok(Indexes { indexes, max_running })
}

/// Returns each job's line by its number. `-` is the standard input.
pub fn read_lines(file: &Path) -> anyhow::Result<BTreeMap<u32, String>> {
    let read = || {
        let source: Box<dyn Read> =
            if file == "-" { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
        let mut bytes = Vec::new();
        source.take(LARGEST_FILE as u64 + 1).read_to_end(&mut bytes)?;
        parse_lines(&bytes)
    };
    read().with_context(|| format!("cannot read the jobs in {}", file.display()))
}

fn parse_lines(bytes: &[u8]) -> anyhow::Result<BTreeMap<u32, String>> {
    if bytes.len() > LARGEST_FILE {
        bail!("it is larger than {} MiB", LARGEST_FILE >> 20);
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed || text.contains('\0') {
        bail!("it is not UTF-8 text; save it as UTF-8");
    }
    let text = text.replace("\r\n", "\n");
    let (mut jobs, mut continued) = (BTreeMap::<u32, String>::new(), None);
    for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
        if line.trim().is_empty() || continued.is_none() && line.trim_start().starts_with('#') {
            continued = None;
            continue;
        }
        let first = continued.take().unwrap_or(number);
        let mut line = if first == number { line.trim() } else { line.trim_end() };
        if (line.len() - line.trim_end_matches('\\').len()) % 2 == 1 {
            (line, continued) = (&line[..line.len() - 1], Some(first));
        }
        *jobs.entry(first).or_default() += line;
    }
    match jobs.len() {
        0 => bail!("it has only blank lines and comments"),
        count if count > MOST_JOBS_PER_USER => {
            bail!("it has {count} jobs, and an array has at most {MOST_JOBS_PER_USER}")
        }
        _ => Ok(jobs),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indexes_are_read_as_slurm_reads_them() {
        let expected = Indexes { indexes: [1, 3, 10, 14, 18].into(), max_running: Some(4) };
        assert_eq!(parse_indexes("3, 1,10-20:4,3%4"), Ok(expected));
        for bad in ["", "9-1", "1-5:0", "1-5%0", "-3", "a", "1,,2", "0-4294967295"] {
            assert!(parse_indexes(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn file_gives_the_same_jobs_however_it_was_saved() {
        let text = "# rates\n--lr 1 é\n\n  --lr 2 \\\n --seed 3  \n--dir a\\\\\n";
        let jobs = [(2, "--lr 1 é"), (4, "--lr 2  --seed 3"), (6, r"--dir a\\")];
        let jobs = BTreeMap::from(jobs.map(|(number, line)| (number, line.to_owned())));
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let wide = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in
            [text.as_bytes(), windows.as_bytes(), &wide, text.replace('\n', "\r").as_bytes()]
        {
            assert_eq!(parse_lines(bytes).unwrap(), jobs);
        }
        assert!(parse_lines(b"caf\xe9").unwrap_err().to_string().contains("UTF-8"));
    }

    #[test]
    fn fuzzing_gives_indexes_that_one_user_may_have() {
        hostler_test_support::fuzz::run(&["0-99%4", "1,3,10-20:2", "7"], |mutant| {
            let Ok(array) = parse_indexes(&mutant.text()) else { return false };
            assert!((1..=MOST_JOBS_PER_USER).contains(&array.indexes.len()));
            assert_ne!(array.max_running, Some(0));
            true
        });
    }

    #[test]
    fn fuzzing_gives_each_job_one_line_and_a_number_that_is_in_the_file() {
        let files = ["# runs\r\ntrain --lr 1 \\\r\n  --seed 2\r\n\r\neval \\\\\n", "\u{feff}a\rb"];
        hostler_test_support::fuzz::run(&files, |mutant| {
            let Ok(jobs) = parse_lines(&mutant.bytes) else { return false };
            for (&number, line) in &jobs {
                assert!(number as usize <= mutant.last_line());
                assert!(!line.contains(['\n', '\r', '\0']), "{line:?}");
            }
            true
        });
    }

    #[test]
    fn long_range_may_be_given_twice_but_not_without_end() {
        assert_eq!(parse_indexes("0-49999,0-49999").unwrap().indexes.len(), 50_000);
        assert!(parse_indexes(&["0-49999"; 10_000].join(",")).unwrap_err().contains("at most"));
    }
}
