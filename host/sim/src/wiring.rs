//! Infers a machine from a matrix, which shows one path for each pair and no switches.

use std::collections::BTreeSet;

use crate::built_in::{FIRST_NVSWITCH, THIRD_NVSWITCH, UNNAMED};
use crate::machine::{Card, Fabric, Level, Machine, square};
use crate::matrix::{Cell, Matrix, Row};

/// The most NVLinks that a GPU without a switch has had.
const MOST_DIRECT_LINKS: u32 = 18;

pub fn machine(matrix: &Matrix) -> Machine {
    let card = |(minor, (row, numa_node)): (u32, (&Row, _))| Card {
        model: UNNAMED,
        minor,
        numa_node,
        cpus: row.cpus.clone(),
    };
    let cards: Vec<_> = (0..).zip(matrix.rows.iter().zip(numa_nodes(matrix))).map(card).collect();
    Machine {
        identity: identity(matrix),
        levels: levels(matrix, &cards),
        fabric: fabric(matrix),
        cards,
    }
}

/// Depends on what the matrix says, not on how it was pasted or where it is kept.
fn identity(matrix: &Matrix) -> String {
    let row = |row: &Row| {
        let cells: Vec<_> = row.gpus.iter().chain(&row.nics).map(Cell::to_string).collect();
        format!("{} {}\n", cells.join(" "), row.cpus.as_deref().unwrap_or_default())
    };
    matrix.rows.iter().map(row).collect()
}

/// Old drivers print no NUMA column, but different lists of CPUs mean different nodes.
fn numa_nodes(matrix: &Matrix) -> Vec<Option<u32>> {
    fn key(row: &Row) -> Option<(u32, &str)> {
        let cpus = row.cpus.as_deref()?;
        Some((cpus.split(['-', ',']).next()?.parse().ok()?, cpus))
    }
    let lists: BTreeSet<_> = matrix.rows.iter().filter_map(key).collect();
    let node = |row: &Row| {
        if matrix.has_numa_column || lists.len() < 2 {
            return row.numa_node;
        }
        (0..).zip(&lists).find(|&(_, &list)| Some(list) == key(row)).map(|(node, _)| node)
    };
    matrix.rows.iter().map(node).collect()
}

/// An NVLink hides a pair's PCIe path. Two GPUs that are both near a third device, often a NIC, are
/// taken to be as near each other.
fn levels(matrix: &Matrix, cards: &[Card]) -> Vec<Vec<Level>> {
    let rows = &matrix.rows;
    let mut near = square(rows.len(), |a, b| {
        let nics = rows[a].nics.iter().zip(&rows[b].nics);
        let through_nics = nics.filter_map(|(x, y)| Some(x.level()?.max(y.level()?)));
        through_nics.chain(rows[a].gpus[b].level()).min().unwrap_or(Level::System)
    });
    for via in 0..rows.len() {
        near = square(rows.len(), |a, b| near[a][b].min(near[a][via].max(near[via][b])));
    }
    square(rows.len(), |a, b| {
        let same_node = cards[a].numa_node.is_some() && cards[a].numa_node == cards[b].numa_node;
        let farthest = if same_node { Level::NumaNode } else { Level::System };
        rows[a].gpus[b].level().unwrap_or(near[a][b].min(farthest))
    })
}

/// Behind NVSwitches every pair shows the smaller of its two GPUs' link counts, so a row adds up to
/// more links than a GPU has. Anything else is wired directly, which can show any counts.
fn fabric(matrix: &Matrix) -> Fabric {
    let count = matrix.rows.len();
    let counts = square(count, |a, b| match matrix.rows[a].gpus[b] {
        Cell::NvLinks(count) => count,
        _ => 0,
    });
    let links: Vec<u32> = counts.iter().map(|row| row.iter().copied().max().unwrap_or(0)).collect();
    let switched = square(count, |a, b| if a == b { 0 } else { links[a].min(links[b]) });
    if counts != switched || counts.iter().all(|row| row.iter().sum::<u32>() <= MOST_DIRECT_LINKS) {
        return Fabric::Direct(counts);
    }
    let (switches_per_board, device_id) = if links.iter().any(|&links| links > 12) {
        (4, THIRD_NVSWITCH)
    } else {
        (6, FIRST_NVSWITCH)
    };
    Fabric::Switched { links, boards: 1, switches_per_board, device_id }
}
