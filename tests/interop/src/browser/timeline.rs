//! Checks how the page shows bookings, scheduled maintenance and preemption.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::json;

use super::driver::{Browser, ENTER, ESCAPE};
use super::node::Node;
use super::{fits_every_screen, tile};
use crate::checks::{Checks, same};

const CONFIG: &str = "sharing.allow = true\nqueues.urgent.priority = 10\n\
                      preemption = { min-run-time = '0s', grace = '1h' }";
const MARKUP: &str = "<img src=x>";

/// Gives each row's devices, and the uses of its bars.
const ROWS: &str = "all('.track').map((row) => [row.previousSibling.innerText,
    ...[...row.querySelectorAll('.period')].map((it) => it.classList[1])].join(' '))";

/// Draws the node as it would be on the eve of a clock change, with one booking of the two hours
/// that are both called 02:00. Gives the widths of two days, and that of the booking.
const CLOCK_CHANGE: &str = "(async () => {
    const load = (name) => import(new URL(`web/${name}.js`, location.href));
    const [{ Scene }, { timeline }, { patch }] =
        await Promise.all(['scene', 'timeline', 'dom'].map(load));
    const overview = await (await fetch('v1/overview')).json();
    const lease = overview.status.leases.find((it) => it.state === 'booked');
    Object.assign(lease.booking, { start: '2027-10-31T00:00:00Z', end: '2027-10-31T02:00:00Z' });
    Object.assign(overview.status, { leases: [lease], scheduled_maintenance: null });
    overview.time = '2027-10-29T22:00:00Z';
    const box = document.createElement('div');
    patch(box, timeline(new Scene({ overview })));
    const hours = (it, name) => Math.round(parseFloat(it.style.getPropertyValue(name)) * 4.9) / 10;
    return [...box.querySelectorAll('.day, .track .booked')].slice(0, 3)
        .map((it) => `${hours(it, '--from')}+${hours(it, '--length')}`);
})()";

pub fn coming_days(checks: &mut Checks, browser: &Browser, hostler: &Path) -> Result<()> {
    let mut node = Node::new(hostler, CONFIG)?;
    node.start("dgx1-v100")?;
    browser.set_zone("Asia/Tokyo")?;
    browser.open(&node.url())?;
    for flags in ["0,1 --time 9h", "2", "3 --preemptible", "4 --share 0.5 --time 30h"] {
        node.submit(&format!("--device {flags}"))?;
    }
    checks.check("a preemptible job is marked, and there is no timeline without a booking", || {
        browser.reads(&tile(3), "preemptible")?;
        browser.reads("#leases tbody tr:nth-child(3)", "preemptible")?;
        browser.shows("all('#timeline, #bookings').length", 0)
    });

    // Midnight in UTC, between one and two days from now.
    let day = browser.eval("new Date(Date.now() + 2 * 864e5).toISOString().slice(0, 10)")?;
    let midnight = format!("{} 00:00 UTC", day.as_str().context("no day")?);
    node.hostler("reserve --device 0,1,2,3 --for 8h --at", &[&midnight])?;
    node.hostler("reserve --device 4 --share 0.25 --for 9h --at +12h", &[])?;
    node.hostler("reserve --device 5 --for 1m --at +5h", &[])?;
    node.hostler("reserve --device 6 --for 1h --at +10d", &[])?;
    node.hostler("maintenance schedule --at +70h --for 10h --note", &[MARKUP])?;
    checks.check("the timeline has a row for each set of devices with the same future", || {
        let rows = [
            "gpu 0, 1 held maintenance booked",
            "gpu 2 unlimited maintenance contested booked contested",
            "gpu 3 preemptible maintenance booked",
            "gpu 4 held maintenance booked",
            "gpu 5 maintenance booked",
            "gpu 6, 7 maintenance",
        ];
        browser.shows(ROWS, rows)
    });
    checks.check("bookings are listed by their start, and are neither held nor waiting", || {
        let first = "all('#bookings td:first-child').map((it) => it.querySelector('b')?.innerText)";
        browser.shows(first, json!(["7", "6", "5", null, "8"]))?;
        browser.reads(".figures", "4 leases; 4 bookings")?;
        browser.reads("#waiting", "Nobody waits")?;
        browser.shows("all('#leases tbody tr').length", 4)?;
        browser.reads(&tile(5), "free until")?;
        browser.reads("#attention", "may begin late, because lease 2")
    });
    checks.check("times are in the browser's zone, which is named", || {
        browser.reads("#timeline h2", "Asia/Tokyo")?;
        browser.reads("#bookings tr:nth-child(3) [data-column=From]", "09:00 GMT+9")?;
        let below_its_hour = "const { x } = one('.track .booked').getBoundingClientRect();
            const day = all('.day').map((it) => it.getBoundingClientRect()).findLast((it) => it.x < x);
            Math.round(24 * (x - day.x) / day.width)";
        browser.shows(below_its_hour, 9)
    });
    checks.check("a preemptible job ends where its booking begins, and a minute is seen", || {
        let gap = "const [job, , booking] = [...all('.track')[2].querySelectorAll('.period')]
            .map((it) => it.getBoundingClientRect()); Math.abs(booking.left - job.right) < 1";
        browser.shows(gap, true)?;
        browser.shows("one('.period[data-lease=\"7\"]').offsetWidth >= 4", true)
    });
    checks.check("a booked share lies below the share that is held then", || {
        let shares = "[4, 6].map((id) => one(`.period[data-lease='${id}']`).style)
            .map((it) => ['--top', '--share'].map((name) => parseFloat(it.getPropertyValue(name))))";
        browser.shows(shares, json!([[0, 50], [50, 25]]))
    });
    checks.check("a note stays text", || {
        browser.reads("#bookings", MARKUP)?;
        browser.shows("all('main img').length", 0)
    });
    checks.check("the keyboard singles out a booking, in the timeline and among the tiles", || {
        browser.eval("one('#bookings [data-lease=\"7\"]').focus()")?;
        browser.press(ENTER)?;
        browser.shows("all('.track .period:not(.dimmed)').map((it) => it.dataset.lease)", ["7"])?;
        browser.shows("all('.tile:not(.dimmed) h3').map((it) => it.innerText)", ["gpu 5"])?;
        browser.press(ESCAPE)?;
        browser.shows("all('.dimmed').length", 0)
    });

    node.submit_deaf("--device 6 --preemptible")?;
    node.submit("--device 6,7 --queue urgent --time 6h --priority 2")?;
    checks.check("the devices that a waiter has preempted for are kept for it", || {
        browser.reads(&tile(6), "preempted")?;
        browser.reads(&tile(7), "kept for lease 10")?;
        browser.reads("#waiting tbody tr", "preempting")?;
        browser.reads("#waiting [data-column=Position]", "priority 2")?;
        browser.shows(&format!("{ROWS}.at(-1)"), "gpu 7 kept maintenance")?;
        browser.reads("#events", "preempts lease 9")
    });
    fits_every_screen(checks, browser, "timeline");

    browser.set_zone("Europe/Berlin")?;
    checks.check("the day on which the clocks go back is 25 hours wide", || {
        same("start+length", browser.eval(CLOCK_CHANGE)?, json!(["0+24", "24+25", "26+2"]))
    });
    browser.set_zone("")
}

pub fn crowded_and_nameless(checks: &mut Checks, browser: &Browser, hostler: &Path) -> Result<()> {
    let mut node = Node::new(hostler, "plugins.amd.limits.wall-ms = 120000")?;
    node.fit_64_partitions("node", "MI300X")?;
    node.hide_names();
    node.start("node")?;
    for hours in 1..=20 {
        node.ask(1, json!({ "resources": { "gpu": 3 }, "time_ms": hours * 3_600_000 }))?;
    }
    node.hostler("reserve --gpus 64 --for 12h --at +30h", &[])?;
    node.hostler("maintenance schedule --at +6d --note firmware", &[])?;
    node.submit("--gpus 1")?;
    browser.open(&node.url())?;
    checks.check("each lease has a row with its booking, and no name or note is shown", || {
        browser.shows("all('.track:has(.booked):has(.maintenance)').length", 21)?;
        browser.reads("#bookings", "an admin ends it")?;
        browser.shows("one('main').innerHTML.includes('firmware')", false)?;
        browser.shows("[...new Set(all('.track .booked').map((it) => it.textContent))]", ["21"])
    });
    checks.check("a reason to wait and an event are told by their kind", || {
        browser.reads("#waiting [data-column=Why]", "it would run into a booking")?;
        browser.reads("#events", "lease 21 booked")?;
        browser.reads("#events", "maintenance scheduled")
    });
    fits_every_screen(checks, browser, "timeline-crowded");
    Ok(())
}
