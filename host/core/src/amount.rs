//! Amounts of devices, which need not be whole.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A whole device, in the thousandths that shares are counted in.
pub const WHOLE: u32 = 1000;

/// By resource name. A share of a device is a fraction.
pub type Quantities = BTreeMap<String, f64>;

/// In thousandths of a device, so that shares add up exactly. It is written in devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, JsonSchema)]
#[schemars(with = "f64", description = "A number of devices, to three decimal places.")]
pub struct Amount(pub u64);

/// By class or resource name.
pub type Amounts = BTreeMap<String, Amount>;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0} is no amount of devices: give 0, or a number from 0.001 to a million")]
pub struct InvalidAmount(f64);

impl Amount {
    pub const ONE: Self = Self(WHOLE as u64);

    pub fn of(devices: u32) -> Self {
        Self(u64::from(devices) * Self::ONE.0)
    }

    pub fn devices(self) -> f64 {
        self.0 as f64 / f64::from(WHOLE)
    }

    /// The number of devices, unless it has a fraction.
    pub fn whole(self) -> Option<u32> {
        let devices = u32::try_from(self.0 / Self::ONE.0).ok()?;
        self.0.is_multiple_of(Self::ONE.0).then_some(devices)
    }

    /// `2 GPUs`, `0.5 nic`, `3 amd.com/gpu`.
    pub fn named(self, key: &str) -> String {
        match key {
            "gpu" if self.0 > 0 && self <= Self::ONE => format!("{self} GPU"),
            "gpu" => format!("{self} GPUs"),
            _ => format!("{self} {key}"),
        }
    }
}

impl TryFrom<f64> for Amount {
    type Error = InvalidAmount;

    /// Rounds down, so that three thirds fit on one device.
    fn try_from(devices: f64) -> Result<Self, InvalidAmount> {
        // The small addend is for decimals like 0.29, whose nearest float lies just below.
        (devices == 0.0 || (0.001..=1e6).contains(&devices))
            .then(|| Self((devices * f64::from(WHOLE) + 1e-6) as u64))
            .ok_or(InvalidAmount(devices))
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.devices().fmt(f)
    }
}

impl Serialize for Amount {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self.whole() {
            Some(devices) => to.serialize_u32(devices),
            None => to.serialize_f64(self.devices()),
        }
    }
}

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        f64::deserialize(from)?.try_into().map_err(de::Error::custom)
    }
}

/// How much of its card a part takes, if the card is split on demand. Users decide how many such
/// parts there are, so the parts count towards the amounts of the card's resource and class too.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CardShare {
    pub resource: String,
    pub class: String,
    /// In thousandths of the card, for the whole part.
    pub share: u32,
}

impl CardShare {
    /// The amount of the card that so many thousandths of the part are.
    pub(crate) fn for_part(&self, share: u32) -> Amount {
        Amount(u64::from(self.share) * u64::from(share) / u64::from(WHOLE))
    }
}

/// An amount of each resource, which can also be summed by class.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holdings {
    devices: Vec<Holding>,
    /// What the parts among the devices take of their cards. Only [`Self::of`] counts this.
    cards: Vec<Holding>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Holding {
    resource: String,
    class: String,
    amount: Amount,
}

fn add_to(list: &mut Vec<Holding>, resource: &str, class: &str, amount: Amount) {
    match list.iter_mut().find(|held| held.resource == resource && held.class == class) {
        Some(held) => held.amount.0 += amount.0,
        None => list.push(Holding { resource: resource.into(), class: class.into(), amount }),
    }
}

impl Holdings {
    pub fn add(&mut self, resource: &str, class: &str, amount: Amount) {
        add_to(&mut self.devices, resource, class, amount);
    }

    /// Adds an amount of cards that is held in the form of parts.
    pub(crate) fn add_split(&mut self, resource: &str, class: &str, amount: Amount) {
        add_to(&mut self.cards, resource, class, amount);
    }

    pub fn add_all(&mut self, more: &Self) {
        more.devices.iter().for_each(|it| self.add(&it.resource, &it.class, it.amount));
        more.cards.iter().for_each(|it| self.add_split(&it.resource, &it.class, it.amount));
    }

    /// The amount of a class or a resource.
    pub fn of(&self, key: &str) -> Amount {
        let all = self.devices.iter().chain(&self.cards);
        let covered = all.filter(|held| held.resource == key || held.class == key);
        Amount(covered.map(|held| held.amount.0).sum())
    }

    /// Each resource with its class and its amount.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str, Amount)> {
        self.devices.iter().map(|held| (held.resource.as_str(), held.class.as_str(), held.amount))
    }

    pub fn quantities(&self) -> Quantities {
        let mut quantities = Quantities::new();
        for (resource, _, amount) in self.iter() {
            *quantities.entry(resource.into()).or_default() += amount.devices();
        }
        quantities
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_decimal_of_three_places_is_read_exactly_and_a_finer_one_rounds_down() {
        for thousandths in 0..5000 {
            let typed = format!("{}.{:03}", thousandths / 1000, thousandths % 1000);
            assert_eq!(Amount::try_from(typed.parse::<f64>().unwrap()), Ok(Amount(thousandths)));
        }
        assert_eq!(Amount::try_from(1.0 / 6.0), Ok(Amount(166)));
        for wrong in [-1.0, 0.0004, 1e7, f64::NAN, f64::INFINITY] {
            assert!(Amount::try_from(wrong).is_err(), "{wrong}");
        }
    }
}
