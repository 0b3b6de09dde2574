//! The web page in a real browser, against real daemons on simulated nodes.

mod content;
mod driver;
mod figures;
mod interaction;
mod node;
mod phone;
mod timeline;

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::checks::{Checks, same};
use driver::Browser;

type Group = fn(&mut Checks, &Browser, &Path) -> Result<()>;

const GROUPS: [(&str, Group); 9] = [
    ("a node at work", content::busy_node),
    ("a mixed node, and its faults", figures::mixed_node),
    ("a switch fabric", content::switched),
    ("64 partitions, 2,000 waiters, and markup in every text", content::crowded),
    ("the coming days", timeline::coming_days),
    ("the coming days of 64 partitions, without names", timeline::crowded_and_nameless),
    ("a reader", interaction::reader),
    ("losing the daemon", interaction::loss),
    ("other sites", interaction::other_sites),
];

/// Gives the kinds of the events that are listed.
const KINDS: &str = "[...new Set(all('#events [data-column=Kind]').map((it) => it.innerText))]";

pub fn run() -> Result<()> {
    let (hostler, browser) = (crate::hostler()?, Browser::start()?);
    let mut checks = Checks::default();
    for (title, group) in GROUPS {
        browser.reset()?;
        checks.group(title, |checks| group(checks, &browser, &hostler));
    }
    drop(browser);
    println!("# screenshots are in target/browser");
    checks.finish()
}

/// Selects the tile of a whole device.
fn tile(index: usize) -> String {
    format!(".tiles > :nth-child({})", index + 1)
}

/// What must hold of every page, whatever it shows.
fn fits_every_screen(checks: &mut Checks, browser: &Browser, name: &str) {
    for (screen, width, scheme) in
        [("phone", phone::WIDTH, "light"), ("dark", 1440, "dark"), ("light", 1440, "light")]
    {
        checks.check(&format!("{screen}: nothing sticks out, and the colours follow"), || {
            browser.emulate(width, scheme)?;
            browser.screenshot(&format!("{name}-{screen}"))?;
            let overfull =
                "all('html, .tile, .rows, .tracks').filter((it) => it.scrollWidth > it.clientWidth)
                .map((it) => it.outerHTML.slice(0, 80))";
            browser.shows(overfull, json!([]))?;
            if width == phone::WIDTH {
                phone::is_usable(browser)?;
            }
            let red = "getComputedStyle(one('html')).backgroundColor.match(/\\d+/)[0]";
            browser.shows(&format!("{red} < 128 ? 'dark' : 'light'"), scheme)
        });
    }
    checks.check("the console has no error, and the policy refused nothing", || {
        same("the console", browser.complaints()?, json!([]))
    });
}
