//! Reads what each link between a device and its root port carries, for placement.
//!
//! An idle card lowers the speed of its link, and some cards lower the width too. Only the host
//! knows whether a card is idle, so for such a link it is also told what to expect under load.

use hostler_sdk::health::{Baselines, Report};
use hostler_sdk::pci::Function;

use crate::link::{IDLE_SPEED, WIDTH, is_width, speed};
use crate::path::Path;

/// The host knows the readings of this many links.
const MOST_LINKS: usize = 4;
/// AMD's vendor ids. Its GPUs have the first, and the switch on a Vega 10 card has the second.
const ATI: u16 = 0x1002;
const AMD: u16 = 0x1022;

/// `widths` are those of the path's functions, from the device upwards.
pub fn measure(path: &Path, widths: &[Option<u8>], kept: &mut Baselines, report: &mut Report) {
    let functions = Vec::from_iter(path.functions());
    // Whether the link is on the card or leads to it, so that the card sets its speed.
    let mut is_the_cards = true;
    let links = functions.chunks(2).zip(widths.iter().step_by(2));
    for (level, (ends, &lanes)) in links.take(MOST_LINKS).enumerate() {
        let above = if level == 0 { String::new() } else { format!("-above-{level}") };
        let may_save_power = std::mem::take(&mut is_the_cards);
        let Some((lanes, now)) = lanes.zip(speed(ends[0], "current_link_speed")) else { continue };
        if may_save_power {
            let most = ends.iter().filter_map(|end| speed(end, "max_link_speed")).reduce(f32::min);
            let most = most.unwrap_or(now).max(now);
            // AMD's and Intel's cards contain a switch, so the link in the slot is the next one.
            // Intel's show a fixed single lane at the lowest speed for the link inside.
            let is_placeholder = level == 0 && lanes == 1 && most <= 2.5 && widest(ends) == Some(1);
            is_the_cards = is_placeholder || level == 0 && has_own_switch(&functions);
            if is_placeholder {
                continue;
            }
            // The width of a link that is idle counts only if it was seen at work too.
            let key = format!("working-lanes{above}");
            if (now > IDLE_SPEED || now == most) && kept.get(&key) != Some(lanes.into()) {
                // The card may have woken between the readings of its width and of its speed.
                let again = ends[0].entry().parse(WIDTH).filter(is_width);
                kept.set(&key, lanes.max(again.unwrap_or(lanes)).into());
            }
            let seen = kept.get(&key).and_then(|lanes| u8::try_from(lanes).ok());
            let working = seen.or_else(|| widest(ends)).unwrap_or(lanes).max(lanes);
            report.measure(&format!("pcie-peak-bandwidth{above}"), Some(carried(working, most)));
        }
        report.measure(&format!("pcie-bandwidth{above}"), Some(carried(lanes, now)));
    }
}

/// A switch on the card is made by the card's vendor.
fn has_own_switch(functions: &[&Function]) -> bool {
    let [own, _, switch, ..] = functions else { return false };
    own.vendor()
        .zip(switch.vendor())
        .is_some_and(|(own, switch)| own == switch || (own, switch) == (ATI, AMD))
}

/// The most lanes that both ends have.
fn widest(ends: &[&Function]) -> Option<u8> {
    ends.iter().filter_map(|end| end.entry().parse("max_link_width").filter(is_width)).min()
}

/// In bytes a second, one way, after the encoding that each speed uses.
fn carried(lanes: u8, gigatransfers: f32) -> f64 {
    let encoding = match gigatransfers {
        ..8.0 => 8.0 / 10.0,
        8.0..64.0 => 128.0 / 130.0,
        _ => 1.0,
    };
    (f64::from(lanes) * f64::from(gigatransfers) * 1e9 * encoding / 8.0).round()
}
