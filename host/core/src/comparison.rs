//! A condition on one of a device's attributes, like `compute-capability>=8.0`.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Attributes, Value, printable, size};

const LONGEST: usize = 256;
const QUOTES: &str = "\"'‘’“”";
const EXPECTED: &str = "expected a name, one of = != < <= > >=, and a value, like \
                        'compute-capability>=8.0'; a shell needs the quotes";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Operator {
    Equal,
    Unequal,
    Less,
    AtMost,
    Greater,
    AtLeast,
}

/// The first spelling of each is the one that is shown.
const SPELLINGS: [(&str, Operator); 7] = [
    ("=", Operator::Equal),
    ("==", Operator::Equal),
    ("!=", Operator::Unequal),
    ("<", Operator::Less),
    ("<=", Operator::AtMost),
    (">", Operator::Greater),
    (">=", Operator::AtLeast),
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(with = "String", inline)]
pub struct Comparison {
    name: String,
    operator: Operator,
    value: String,
}

impl Comparison {
    pub(crate) fn holds_for(&self, attributes: &Attributes) -> bool {
        // Plugins leave out a flag that is false.
        let actual = attributes.get(&self.name);
        let (order, is_ordered) = self.compare(actual.unwrap_or(&Value::Flag(false)));
        match (self.operator, order) {
            (Operator::Equal, _) => order == Some(Ordering::Equal),
            (Operator::Unequal, Some(order)) => order.is_ne(),
            // A slip like `display!=yes` must not select the very devices that it was to avoid.
            (Operator::Unequal, None) => matches!(actual, None | Some(Value::Text(_))),
            (Operator::Less, Some(order)) if is_ordered => order.is_lt(),
            (Operator::AtMost, Some(order)) if is_ordered => order.is_le(),
            (Operator::Greater, Some(order)) if is_ordered => order.is_gt(),
            (Operator::AtLeast, Some(order)) if is_ordered => order.is_ge(),
            _ => false,
        }
    }

    /// What a device has for this attribute, worded to follow a count.
    pub(crate) fn found_in(&self, attributes: &Attributes) -> String {
        let name = &self.name;
        match attributes.get(name) {
            None => format!("without the attribute {name}"),
            Some(Value::Flag(it)) => format!("with {name}={it}"),
            Some(Value::Integer(it)) => format!("with {name}={it}"),
            Some(Value::Real(it)) => format!("with {name}={it}"),
            Some(Value::Text(it)) => format!("with {name}={it}"),
        }
    }

    /// How a device's value stands to the wanted one, and whether one can be less than the other.
    fn compare(&self, actual: &Value) -> (Option<Ordering>, bool) {
        let wanted = &*self.value;
        let as_real = |actual: f64| actual.partial_cmp(&wanted.parse().ok()?);
        let as_size = |actual: i64| {
            let (actual, wanted) = (u64::try_from(actual).ok()?, size::parse(wanted).ok()?);
            Some(if size::is_whole(actual, wanted) { Ordering::Equal } else { actual.cmp(&wanted) })
        };
        let as_word = |actual: &str| actual.eq_ignore_ascii_case(wanted).then_some(Ordering::Equal);
        match *actual {
            Value::Flag(flag) => {
                (wanted.to_ascii_lowercase().parse().ok().map(|wanted| flag.cmp(&wanted)), false)
            }
            Value::Integer(number) => {
                let exact = wanted.parse().ok().map(|wanted| number.cmp(&wanted));
                (exact.or_else(|| as_size(number)).or_else(|| as_real(number as f64)), true)
            }
            Value::Real(number) => (as_real(number), true),
            Value::Text(ref text) => match version(text).zip(version(wanted)) {
                Some((actual, wanted)) => (Some(actual.cmp(&wanted)), true),
                None => (as_word(text), false),
            },
        }
    }
}

/// The numbers of a text like `550.54.15`, without zeros at the end.
fn version(text: &str) -> Option<Vec<u64>> {
    let mut numbers: Vec<u64> = text.split('.').map(|it| it.parse().ok()).collect::<Option<_>>()?;
    while numbers.pop_if(|it| *it == 0).is_some() {}
    Some(numbers)
}

impl FromStr for Comparison {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.len() > LONGEST || printable(text) != text {
            return Err(format!("a comparison is one line of up to {LONGEST} bytes"));
        }
        let is_sign = |c: char| "=!<>".contains(c);
        let (name, rest) = text.split_at(text.find(is_sign).ok_or(EXPECTED)?);
        let value = rest.trim_start_matches(is_sign);
        let signs = &rest[..rest.len() - value.len()];
        let (_, operator) = *SPELLINGS.iter().find(|it| it.0 == signs).ok_or(EXPECTED)?;
        let value = value.trim_matches(|c: char| c.is_whitespace() || QUOTES.contains(c));
        let (name, value) = (name.trim().to_ascii_lowercase(), value.to_owned());
        let is_word = name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.".contains(&it));
        if name.is_empty() || !is_word || value.is_empty() {
            return Err(EXPECTED.into());
        }
        let is_number = value.parse::<f64>().is_ok_and(f64::is_finite)
            || size::parse(&value).is_ok()
            || version(&value).is_some();
        if !is_number && !matches!(operator, Operator::Equal | Operator::Unequal) {
            return Err(format!("{signs} needs a number, a size or a version, not {value:?}"));
        }
        // As one text it would differ from every device's, and so exclude none.
        if operator == Operator::Unequal && value.contains(',') {
            return Err("!= takes one value, not a list; give a comparison for each".into());
        }
        Ok(Self { name, operator, value })
    }
}

impl TryFrom<String> for Comparison {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Comparison> for String {
    fn from(comparison: Comparison) -> Self {
        // A space keeps a value that begins with a sign apart from the operator.
        let Comparison { name, operator, value } = &comparison;
        let signs = SPELLINGS.iter().find(|it| it.1 == *operator).map_or("", |it| it.0);
        let space = if value.starts_with(['=', '!', '<', '>']) { " " } else { "" };
        format!("{name}{signs}{space}{value}")
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from(self.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holds(text: &str) -> bool {
        let attributes = Attributes::from([
            ("capability".into(), Value::Text("10.0".into())),
            ("arch".into(), Value::Text("gfx90a".into())),
            ("memory".into(), Value::Integer(81_559 << 20)),
            ("clock".into(), Value::Real(1.5)),
            ("ecc".into(), Value::Flag(true)),
        ]);
        text.parse::<Comparison>().unwrap().holds_for(&attributes)
    }

    #[test]
    fn value_is_compared_as_what_the_attribute_is() {
        for text in [
            "capability>8.6",
            "capability=10",
            " Capability == 10.0 ",
            "capability<10.0.1",
            "arch=GFX90A",
            "arch!=gfx942",
            "memory>=80G",
            "memory<81G",
            "memory>8.5e10",
            "clock<=1.5",
            "ecc=true",
            "ecc=true\r\n",
        ] {
            assert!(holds(text), "{text}");
        }
        for text in ["capability<9.0", "arch>1", "memory>80G", "clock!=1.50", "ecc=false", "ecc>0"]
        {
            assert!(!holds(text), "{text}");
        }
    }

    #[test]
    fn missing_attribute_is_false_and_unequal_to_anything_else() {
        assert!(holds("display=false") && holds("display!=true") && holds("rack!=a3"));
        assert!(!holds("display=true") && !holds("rack<3") && !holds("rack>=0"));
    }

    #[test]
    fn slip_in_an_exclusion_does_not_select_what_it_was_to_exclude() {
        for text in ["ecc!=yes", "ecc!=1", "ecc!=TRUE", "memory!=big", "arch!='gfx90a'"] {
            assert!(!holds(text), "{text}");
        }
        assert!(holds("ecc!=false") && holds("arch=\"gfx90a\"") && holds("memory!=40G"));
        assert!("arch!=gfx90a,gfx942".parse::<Comparison>().is_err());
    }

    #[test]
    fn text_that_is_no_comparison_is_refused() {
        for text in ["", "memory", "=1", "memory=", "a=>1", "a<>1", "a b=1", "a>b", "a>nan", "a=\n"]
        {
            assert!(text.parse::<Comparison>().is_err(), "{text}");
        }
    }

    #[test]
    fn comparison_reads_back_as_it_is_written() {
        for text in ["a==1", "a >= 2G", "a= =b", "a!=b=c"] {
            let comparison: Comparison = text.parse().unwrap();
            assert_eq!(comparison.to_string().parse(), Ok(comparison));
        }
    }
}
