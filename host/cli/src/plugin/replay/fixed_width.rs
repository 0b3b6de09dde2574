//! Columns that are padded with spaces, with a line of dashes below their heading, as Slurm prints
//! them.

/// The columns' widths in bytes, if this is the line of dashes.
pub fn widths(line: &str) -> Option<Vec<usize>> {
    let rules = Vec::from_iter(line.trim_end().split(' '));
    let is_rule = |rule: &&str| !rule.is_empty() && rule.bytes().all(|byte| byte == b'-');
    (rules.len() > 1 && rules.iter().all(is_rule))
        .then(|| rules.iter().map(|it| it.len()).collect())
}

/// The cells of each line, and where in the text the line begins.
pub fn rows<'a>(text: &'a str, columns: &[usize]) -> impl Iterator<Item = (usize, Vec<&'a str>)> {
    let mut next = 0;
    text.split_inclusive(['\r', '\n']).filter_map(move |line| {
        let at = next;
        next += line.len();
        widths(line).is_none().then(|| (at, cells(line, columns)))
    })
}

/// Slurm cuts text that is too wide, but lets a number or a length of time push the rest of the
/// line to the right. So a cell ends at the first space after its width.
fn cells<'a>(mut line: &'a str, widths: &[usize]) -> Vec<&'a str> {
    let cell = |&width: &usize| {
        let end = (width..line.len()).find(|&at| line.as_bytes()[at] == b' ');
        let (cell, rest) = end.map_or((line, ""), |end| (&line[..end], &line[end + 1..]));
        line = rest;
        cell
    };
    widths.iter().map(cell).collect()
}
