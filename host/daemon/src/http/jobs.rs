//! The routes of jobs.

use super::table::Table;

pub fn routes(table: Table) -> Table {
    table
}
