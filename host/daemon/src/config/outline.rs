//! The line on which a file sets each key.

use std::collections::BTreeMap;

use hostler_sandbox::too_deep_at;
use toml::de::{DeTable, DeValue};

/// A table, a list or a plain value.
#[derive(Clone, Debug, Default)]
pub struct Outline {
    pub line: usize,
    /// The keys of a table, or the strings of a list.
    inner: BTreeMap<String, Outline>,
}

impl Outline {
    pub fn of(text: &str) -> Self {
        if too_deep_at(text).is_some() {
            return Self::default();
        }
        let line_ends = Vec::from_iter(text.match_indices('\n').map(|(at, _)| at));
        let document = DeValue::Table(DeTable::parse_recoverable(text).0.into_inner());
        Self::of_value(&document, 0, &line_ends)
    }

    fn of_value(value: &DeValue<'_>, start: usize, line_ends: &[usize]) -> Self {
        let outline =
            |it: &toml::Spanned<DeValue>| Self::of_value(it.get_ref(), it.span().start, line_ends);
        let inner = match value {
            DeValue::Table(table) => {
                table.iter().map(|(name, it)| (name.get_ref().to_string(), outline(it))).collect()
            }
            // In reverse, so that the first of two equal strings is kept.
            DeValue::Array(items) => (items.iter().rev())
                .filter_map(|it| Some((it.get_ref().as_str()?.into(), outline(it))))
                .collect(),
            _ => BTreeMap::new(),
        };
        Self { line: line_ends.partition_point(|&end| end < start) + 1, inner }
    }

    /// Follows `key` as far as the file has it. Returns how many of its parts were found, and the
    /// last of those.
    pub fn follow(&self, key: &[&str]) -> (usize, &Self) {
        let mut found = self;
        for (depth, name) in key.iter().enumerate() {
            let Some(inner) = found.inner.get(*name) else { return (depth, found) };
            found = inner;
        }
        (key.len(), found)
    }

    pub fn line_of(&self, key: &[&str]) -> Option<usize> {
        let (depth, found) = self.follow(key);
        (depth == key.len()).then_some(found.line)
    }
}
