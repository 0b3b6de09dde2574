//! Counts a card's XGMI links, in each of the three places where the driver shows them, and works
//! out what they carry.

use hostler_sdk::health::Baselines;
use hostler_sdk::sysfs::Entry;
use hostler_sdk::{Attributes, Device, files};

/// The attribute that holds how many other cards KFD joins a GPU to.
pub const PEERS: &str = "xgmi-peers";

/// Where versions 1.7 and 1.8 of `gpu_metrics` have a field, and its id in version 1.9, which
/// describes its own fields.
struct Place(std::ops::Range<usize>, u64);

/// The lanes of a link, and the gigabits a second of a lane. Each is one figure for all links.
const WIDTH: Place = Place(72..74, 18);
const RATE: Place = Place(74..76, 19);
/// The states of the eight links.
const STATES: Place = Place(264..280, 31);
/// Some drivers give 0 for the width and the rate. These are an MI300's.
const USUAL_WIDTH: u64 = 16;
const USUAL_RATE: u64 = 32;
/// The most lanes seen in this boot.
const WIDEST: &str = "xgmi-widest";
const ACTIVE: [u8; 2] = 1_u16.to_le_bytes();

/// Each count has a name for its baseline. One that cannot be taken now is `None`.
pub type Counts = [(&'static str, Option<u64>); 3];

/// The present state of a card's links.
pub struct Links {
    active: u64,
    width: Option<u64>,
    rate: Option<u64>,
}

impl Links {
    /// This asks the card. `None` if it is in no hive, or its driver does not say.
    pub fn of(device: &Device, card: &Entry) -> Option<Self> {
        if peers(device) == 0 && device.attributes.text("hive").is_none() {
            return None;
        }
        let metrics = files::bytes(&card.file("gpu_metrics")).ok()?;
        let at = |Place(fixed, id)| match metrics.get(2..4)? {
            [1, 7 | 8] => metrics.get(fixed),
            [1, 9] => field(metrics.get(8..)?, id),
            _ => None,
        };
        // The driver fills a field that it does not set with ones.
        let number = |place| {
            let number = u16::from_le_bytes(*at(place)?.first_chunk()?);
            (1..u16::MAX).contains(&number).then_some(number.into())
        };
        let active = at(STATES)?.as_chunks().0.iter().filter(|state| **state == ACTIVE).count();
        Some(Self { active: active as u64, width: number(WIDTH), rate: number(RATE) })
    }

    /// Of all that are active, in bytes a second, one way. The driver lets idle links power down,
    /// and even a busy card's may be idle, so the most lanes of this boot count.
    pub fn bandwidth(&self, kept: &mut Baselines) -> f64 {
        let widest = self.width.max(kept.get(WIDEST));
        if let Some(widest) = widest {
            kept.set(WIDEST, widest);
        }
        let lanes = self.active as f64 * widest.unwrap_or(USUAL_WIDTH) as f64;
        lanes * self.rate.unwrap_or(USUAL_RATE) as f64 * 1e9 / 8.0
    }
}

fn peers(device: &Device) -> u64 {
    device.attributes.integer(PEERS).map_or(0, i64::unsigned_abs)
}

/// Only the count of active links follows the hardware. The driver takes the others when a
/// card joins or leaves the hive.
pub fn counts(device: &Device, card: &Entry, links: Option<&Links>) -> Counts {
    let active = links.map(|links| links.active);
    [("xgmi-active", active), ("xgmi-trained", trained(card)), (PEERS, Some(peers(device)))]
}

/// The file has the number of links to each card of the hive, like `00 02 01 01`.
fn trained(card: &Entry) -> Option<u64> {
    let count = |digits| u8::from_str_radix(digits, 16).ok().map(u64::from);
    card.text("xgmi_num_links")?.split_whitespace().map(count).sum()
}

/// Each field is a word that holds its type, id and length, followed by its values.
fn field(mut fields: &[u8], wanted: u64) -> Option<&[u8]> {
    loop {
        let (word, rest) = fields.split_first_chunk()?;
        let word = u64::from_le_bytes(*word);
        let (kind, id, length) = (word >> 20 & 0xf, word >> 10 & 0x3ff, word & 0x3ff);
        // The types are unsigned and signed in turn, from one byte to eight.
        let (values, rest) = rest.split_at_checked((length << (kind / 2)) as usize)?;
        if id == wanted {
            return Some(values);
        }
        fields = rest;
    }
}
