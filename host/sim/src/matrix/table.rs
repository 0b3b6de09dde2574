//! One matrix, from its header to its last row.
//!
//! Cells are told apart by their words, not by where they stand. A blank between two GPUs still
//! cannot shift a row unseen: it moves an X off the diagonal, or breaks the symmetry.

use super::words::{Cell, is_list, number_after};
use super::{Matrix, Row};

const MOST_GPUS: usize = 64;
const MOST_NICS: usize = 256;
const NOT_AVAILABLE: &str = "N/A";

#[derive(Clone, Copy, PartialEq)]
enum Affinity {
    Cpus,
    Numa,
    GpuNuma,
}

const TITLES: [(&[&str], Affinity); 3] = [
    (&["CPU", "AFFINITY"], Affinity::Cpus),
    (&["NUMA", "AFFINITY"], Affinity::Numa),
    (&["GPU", "NUMA", "ID"], Affinity::GpuNuma),
];

pub struct Table {
    /// The line of its header.
    pub line: usize,
    gpus: usize,
    nics: Vec<String>,
    affinities: Vec<Affinity>,
    rows: Vec<Row>,
}

fn is_device_name(word: &str) -> bool {
    Cell::parse(word).is_none()
        && word.starts_with(|c: char| c.is_ascii_alphabetic())
        && word.contains(|c: char| c.is_ascii_digit())
}

/// A header's second word names a column, where a row has a cell and a sentence has neither.
pub fn is_header(words: &[String]) -> bool {
    let [first, second, ..] = words else { return words == ["GPU0"] };
    let is_column = match number_after("NV", second) {
        Some(_) => false,
        None => is_device_name(second) || TITLES.iter().any(|(title, _)| title[0] == second),
    };
    number_after("GPU", first).is_some() && is_column && !words.iter().any(|word| word == "X")
}

pub fn is_gpu_row(words: &[String]) -> bool {
    matches!(words, [gpu, cell, ..] if number_after("GPU", gpu).and(Cell::parse(cell)).is_some())
}

fn unknown(word: &str) -> String {
    format!("{word:.20} is not a link word; those are X, NV1 to NV36, PIX, PXB, PHB, NODE and SYS")
}

impl Table {
    pub fn begin(line: usize, mut words: &[String]) -> Result<Self, String> {
        let (nics, affinities, rows) = Default::default();
        let mut table = Self { line, gpus: 0, nics, affinities, rows };
        while let [word, rest @ ..] = words {
            let title = TITLES.iter().find(|(title, _)| words.iter().take(title.len()).eq(*title));
            if let Some((title, affinity)) = title.filter(|(_, a)| !table.affinities.contains(a)) {
                table.affinities.push(*affinity);
                words = &words[title.len()..];
                continue;
            }
            match number_after("GPU", word) {
                _ if !is_device_name(word) || !table.affinities.is_empty() => {
                    return Err(format!("the header has an unknown column, {word:.20}"));
                }
                Some(gpu) if gpu as usize == table.gpus && table.nics.is_empty() => table.gpus += 1,
                Some(gpu) => {
                    return Err(format!(
                        "the column GPU{gpu} is out of place; GPUs come first, counting from GPU0"
                    ));
                }
                None => table.nics.push(word.clone()),
            }
            if table.gpus > MOST_GPUS || table.nics.len() > MOST_NICS {
                return Err(format!("a node has at most {MOST_GPUS} GPUs and {MOST_NICS} NICs"));
            }
            words = rest;
        }
        Ok(table)
    }

    /// Takes a line below the header. Legends, prompts and remarks are passed over.
    pub fn add(&mut self, words: &[String]) -> Result<(), String> {
        let [name, cells @ ..] = words else { return Ok(()) };
        let next = self.rows.len();
        match number_after("GPU", name).map(|gpu| gpu as usize) {
            Some(gpu) if gpu == next && gpu < self.gpus => {
                let row = self.gpu_row(gpu, cells)?;
                self.rows.push(row);
                Ok(())
            }
            Some(_) if !is_gpu_row(words) => Ok(()),
            Some(gpu) if gpu < next => Err(format!("GPU{gpu} has a second row")),
            Some(gpu) if gpu >= self.gpus => Err(format!("GPU{gpu} has a row but no column")),
            Some(_) => Err(format!("the row of GPU{next} is missing above this one")),
            None => match self.nics.iter().position(|nic| nic == name) {
                Some(nic) => self.check_nic_row(nic, cells),
                None => Ok(()),
            },
        }
    }

    pub fn finish(self) -> Result<Matrix, String> {
        let (gpus, next) = (self.gpus, self.rows.len());
        if next < gpus {
            return Err(format!(
                "the header names {gpus} GPUs, but the row of GPU{next} is missing"
            ));
        }
        Ok(Matrix { has_numa_column: self.affinities.contains(&Affinity::Numa), rows: self.rows })
    }

    fn gpu_row(&self, gpu: usize, words: &[String]) -> Result<Row, String> {
        let cell = |column: usize| {
            let word = words.get(column).filter(|word| !is_list(word) && *word != NOT_AVAILABLE);
            let word = word.ok_or_else(|| {
                format!(
                    "GPU{gpu} has {column} of its {} links to GPUs; a cell is blank, or the line \
                     was cut or wrapped",
                    self.gpus
                )
            })?;
            let cell = Cell::parse(word).filter(|&cell| cell != Cell::ChipToChip);
            let cell = cell.ok_or_else(|| unknown(word))?;
            if (cell == Cell::Itself) != (column == gpu) {
                return Err(format!(
                    "GPU{gpu} has {word} under GPU{column}, but X belongs under GPU{gpu} and only \
                     there; is a cell missing?"
                ));
            }
            match self.rows.get(column).map(|earlier| earlier.gpus[gpu]) {
                Some(back) if back != cell => Err(format!(
                    "the matrix is not symmetric: GPU{gpu} to GPU{column} is {word}, but \
                     GPU{column} to GPU{gpu} is {back}"
                )),
                _ => Ok(cell),
            }
        };
        let gpus = (0..self.gpus).map(cell).collect::<Result<_, _>>()?;

        let (mut nics, mut words) = (Vec::new(), &words[self.gpus..]);
        while let ([word, rest @ ..], true) = (words, nics.len() < self.nics.len()) {
            nics.push(match Cell::parse(word) {
                Some(cell) => cell,
                None if word == NOT_AVAILABLE && words.len() > self.affinities.len() => {
                    Cell::NotAvailable
                }
                None if word == NOT_AVAILABLE || is_list(word) => break,
                None => return Err(unknown(word)),
            });
            words = rest;
        }
        // With a blank among them, it is not known which cell is which NIC's.
        if nics.len() < self.nics.len() {
            nics.clear();
        }
        let (cpus, numa_node) = self.affinity(gpu, words)?;
        Ok(Row { gpus, nics, cpus, numa_node })
    }

    fn affinity(
        &self,
        gpu: usize,
        words: &[String],
    ) -> Result<(Option<String>, Option<u32>), String> {
        let mut columns = &self.affinities[..];
        let mut words = words;
        if words.len() > columns.len() || words.first().is_some_and(|w| Cell::parse(w).is_some()) {
            return Err(format!("GPU{gpu} has more cells than the header has columns"));
        }
        if let Some(word) = words.iter().find(|word| !is_list(word) && *word != NOT_AVAILABLE) {
            return Err(format!("{word:.20} is not N/A or a list such as 0-19,40-59"));
        }
        // Where cells are blank: the last column is N/A on all but a few machines, and a lone
        // number is a NUMA node rather than a GPU's only CPU.
        if let ([first @ .., Affinity::GpuNuma], [rest @ .., last]) = (columns, words)
            && last == NOT_AVAILABLE
        {
            (columns, words) = (first, rest);
        }
        if let ([Affinity::Cpus, rest @ ..], [first, ..]) = (columns, words)
            && words.len() < columns.len()
            && number_after("", first).is_some()
        {
            columns = rest;
        }
        let under = |title| columns.iter().zip(words).find(|(c, _)| **c == title).map(|(_, w)| w);
        let cpus = under(Affinity::Cpus).filter(|word| is_list(word)).cloned();
        // A GPU that is near several nodes has none of its own, as in sysfs.
        Ok((cpus, under(Affinity::Numa).and_then(|word| number_after("", word))))
    }

    /// A NIC's row repeats its column, so it may be missing, but it may not disagree.
    fn check_nic_row(&self, nic: usize, words: &[String]) -> Result<(), String> {
        if words.first().is_none_or(|word| Cell::parse(word).is_none()) {
            return Ok(());
        }
        if let Some(word) = words.iter().find(|w| Cell::parse(w).is_none() && *w != NOT_AVAILABLE) {
            return Err(unknown(word));
        }
        let has_blanks = words.len() < self.gpus + self.nics.len();
        for (gpu, (row, word)) in self.rows.iter().zip(words).enumerate() {
            if let (false, Some(cell), Some(&back)) =
                (has_blanks, Cell::parse(word), row.nics.get(nic))
                && cell != back
            {
                let name = &self.nics[nic];
                return Err(format!(
                    "the matrix is not symmetric: {name:.20} to GPU{gpu} is {word}, but GPU{gpu} \
                     to {name:.20} is {back}"
                ));
            }
        }
        Ok(())
    }
}
