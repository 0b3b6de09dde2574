//! The words of a pasted matrix.

use std::fmt;

use crate::machine::Level;

const MOST_NVLINKS: u32 = 36;

/// `SOC` is what old drivers call `SYS`. `C2C` joins a GPU to a CPU, so only a NIC's column has it.
const WORDS: [(&str, Cell); 9] = [
    ("X", Cell::Itself),
    ("PSB", Cell::Pcie(Level::Board)),
    ("PIX", Cell::Pcie(Level::Switch)),
    ("PXB", Cell::Pcie(Level::Switches)),
    ("PHB", Cell::Pcie(Level::HostBridge)),
    ("NODE", Cell::Pcie(Level::NumaNode)),
    ("SYS", Cell::Pcie(Level::System)),
    ("SOC", Cell::Pcie(Level::System)),
    ("C2C", Cell::ChipToChip),
];

/// What is left of a colour code's escape byte once a terminal, browser or log has shown it.
const LOST_ESCAPES: [&str; 8] = ["^[", "\\E", "\\033", "\\X1B", "\\U001B", "ESC", "␛", "\u{fffd}"];

/// How the device of a row reaches the device of a column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    Itself,
    NvLinks(u32),
    Pcie(Level),
    ChipToChip,
    NotAvailable,
}

impl Cell {
    /// Not for `N/A`, which is a cell only in some places.
    pub fn parse(word: &str) -> Option<Self> {
        match number_after("NV", word) {
            Some(count) => (1..=MOST_NVLINKS).contains(&count).then_some(Self::NvLinks(count)),
            None => WORDS.iter().find(|(name, _)| *name == word).map(|&(_, cell)| cell),
        }
    }

    pub fn level(self) -> Option<Level> {
        match self {
            Self::Pcie(level) => Some(level),
            _ => None,
        }
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, WORDS.iter().find(|(_, cell)| cell == self)) {
            (Self::NvLinks(count), _) => write!(f, "NV{count}"),
            (_, Some((name, _))) => f.write_str(name),
            (_, None) => f.write_str("N/A"),
        }
    }
}

pub fn number_after(prefix: &str, word: &str) -> Option<u32> {
    let digits = word.strip_prefix(prefix)?;
    digits.bytes().all(|byte| byte.is_ascii_digit()).then(|| digits.parse().ok())?
}

/// Whether it is a list such as `0-19,40-59`.
pub fn is_list(word: &str) -> bool {
    let is_number = |text| number_after("", text).is_some();
    word.split(',').all(|range| range.splitn(2, '-').all(is_number))
}

/// A line's words in capitals, without colours, quoting, or the marks of a Markdown table.
///
/// Tabs say no more than spaces do: `nvidia-smi` pads some columns with extra ones.
pub fn split(line: &str) -> Vec<String> {
    let line = anstream::adapter::strip_str(line).to_string().to_ascii_uppercase();
    let is_gap = |c: char| c.is_whitespace() || "`|\"\u{200b}\u{feff}".contains(c);
    let line = without_lost_colours(&line);
    let line = line.trim_start_matches(|c| is_gap(c) || c == '>' || c == '#');
    line.split(is_gap).filter(|word| !word.is_empty()).map(Into::into).collect()
}

fn without_lost_colours(line: &str) -> String {
    let mut clean = String::new();
    let mut rest = line;
    while let Some((before, after)) = rest.split_once('[') {
        clean += before;
        match after.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';').strip_prefix('M') {
            Some(after) => {
                let kept = LOST_ESCAPES.iter().find_map(|escape| clean.strip_suffix(escape));
                clean.truncate(kept.map_or(clean.len(), str::len));
                rest = after;
            }
            None => {
                clean.push('[');
                rest = after;
            }
        }
    }
    clean + rest
}
