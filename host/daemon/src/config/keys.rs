//! Lists the configuration's keys by probing serde, so that a new field needs no entry here.

use serde::de::value::{MapDeserializer, StrDeserializer};
use serde::de::{self, Deserialize, Deserializer, IntoDeserializer, Visitor};

use super::Config;

/// Stands for a name that the operator chooses, as in `plugins.NAME.grant`.
pub(super) const NAME: &str = "NAME";

/// What is expected at a path. It is an error type because the probe can return only an error.
#[derive(Debug, thiserror::Error)]
#[error("{self:?}")]
pub(super) enum Shape {
    Table(&'static [&'static str]),
    /// A table with any keys.
    Map,
    Value,
}

impl de::Error for Shape {
    fn custom<T>(_: T) -> Self {
        Self::Value
    }
}

pub(super) fn shape(path: &[&str]) -> Shape {
    Config::deserialize(Probe(path)).err().unwrap_or(Shape::Value)
}

/// Lists every key. A map of plain values counts as one key.
pub(super) fn all() -> Vec<Vec<&'static str>> {
    below(Vec::new())
}

fn below(path: Vec<&'static str>) -> Vec<Vec<&'static str>> {
    let inner = |name| below([&path[..], &[name]].concat());
    match shape(&path) {
        Shape::Table(names) => names.iter().copied().flat_map(inner).collect(),
        Shape::Map => match inner(NAME) {
            keys if keys.iter().any(|key| key.len() > path.len() + 1) => keys,
            _ => vec![path],
        },
        Shape::Value => vec![path],
    }
}

/// Suggests the known keys that are most similar to an unknown one.
pub(super) fn suggestion(table: &[&str], unknown: &str, known: &[&str]) -> String {
    const MIN_SIMILARITY: f64 = 0.8;
    /// A key that more tables have says nothing about which of them was meant.
    const MAX_SUGGESTIONS: usize = 2;
    if let (["queues", _], "devices" | "gpus") = (table, unknown) {
        return "a queue has amounts, not particular devices; write `maximum = { gpu = 4 }` or \
                `guaranteed = { gpu = 4 }`"
            .into();
    }
    let normalize = |name: &str| name.to_lowercase().replace(['-', '_', ' '], "");
    // No key is longer, and comparing costs the product of the lengths.
    let wanted: String = normalize(unknown).chars().take(64).collect();
    let similarity = |name: &str| strsim::jaro_winkler(&wanted, &normalize(name));

    let keys = all();
    let mut others = Vec::from_iter(keys.iter().flat_map(|key| (1..=key.len()).map(|n| &key[..n])));
    others.sort_unstable();
    others.dedup();
    // In a tie, the key in this table wins.
    let here = known.iter().map(|name| (similarity(name) + 0.01, [table, &[name]].concat()));
    let elsewhere = others.into_iter().filter(|key| key.last() != Some(&NAME)).map(|key| {
        let last = key.last().map_or(0.0, |name| similarity(name));
        let exact = last == 1.0 || normalize(&key.join(".")) == wanted;
        (if exact { 1.0 } else { last - 0.1 }, key.to_vec())
    });
    let candidates = Vec::from_iter(here.chain(elsewhere));
    let best = candidates.iter().map(|(similarity, _)| *similarity).fold(MIN_SIMILARITY, f64::max);
    let spell = |(_, key): &(f64, Vec<&str>)| match (key.split_last(), shape(key)) {
        (Some((name, parent)), _) if parent == table => format!("`{name}`"),
        (_, Shape::Table(_)) => format!("[{}]", key.join(".")),
        (Some((name, [])), _) => format!("`{name}`, above the first [table]"),
        (Some((name, parent)), _) => format!("`{name}` in [{}]", parent.join(".")),
        (None, _) => String::new(),
    };
    let nearest = Vec::from_iter(candidates.iter().filter(|(to, _)| *to == best).map(spell));
    if nearest.is_empty() || nearest.len() > MAX_SUGGESTIONS {
        format!("the keys here are {}", hostler_core::and_list(known))
    } else {
        format!("did you mean {}?", nearest.join(" or "))
    }
}

/// A deserializer that follows one path, and reports which type is requested at its end.
struct Probe<'a>(&'a [&'a str]);

impl Probe<'_> {
    fn enter<'de, V: Visitor<'de>>(self, visitor: V, shape: Shape) -> Result<V::Value, Shape> {
        let Some((name, rest)) = self.0.split_first() else { return Err(shape) };
        let entry = (StrDeserializer::new(name), Probe(rest));
        visitor.visit_map(MapDeserializer::new([entry].into_iter()))
    }
}

impl IntoDeserializer<'_, Shape> for Probe<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Shape;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Shape> {
        Err(Shape::Value)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Shape> {
        self.enter(visitor, Shape::Table(fields))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Shape> {
        self.enter(visitor, Shape::Map)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Shape> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Shape> {
        visitor.visit_newtype_struct(self)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit
        unit_struct seq tuple tuple_struct enum identifier ignored_any
    }
}
