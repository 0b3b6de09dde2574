//! Checks what the page shows about a node.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::json;

use super::driver::{Browser, ESCAPE};
use super::node::Node;
use super::{KINDS, fits_every_screen, tile};
use crate::checks::{Checks, same};

/// This is short enough for a process name, and has no slash so that it can be a file name.
const MARKUP: &str = "<img src=x>";

pub fn busy_node(checks: &mut Checks, browser: &Browser, hostler: &Path) -> Result<()> {
    let mut node = Node::new(hostler, "sharing.allow = true\nidle.window = '3s'")?;
    node.start("dgx1-v100")?;
    browser.open(&node.url())?;
    checks.check("an empty node is free, and marked as simulated and advisory", || {
        browser.reads(".figures", "0 of 8")?;
        browser.reads(&tile(0), "free")?;
        browser.reads(".marks", "simulated: dgx1-v100")?;
        browser.reads(".marks", "advisory")
    });
    checks.check("the cube mesh has 8 single and 8 double links, across two NUMA nodes", || {
        let widths = "all('.picture .wire').map((it) => it.getAttribute('stroke-width')).sort()";
        browser.shows(widths, [["1.75"; 8], ["3.5"; 8]].concat())?;
        let frames = "all('.frame-title, .hub').map((it) => it.textContent)";
        browser.shows(frames, ["NUMA node 0", "NUMA node 1"])
    });

    let pid = node.submit("--device 0 --device 1")?;
    node.hostler(&format!("sim use 0 --pid {pid} --utilisation 60% --memory 8GiB"), &[])?;
    checks.check("a job appears with its use, without a reload", || {
        browser.reads(&tile(0), "60%")?;
        browser.reads(&tile(0), "8 GiB of 32 GiB")?;
        browser.reads("#leases tbody tr", "gpu 0, 1")?;
        browser.reads("#leases [data-column=Use]", "30%")?;
        let chart = format!("one('{} .chart').ariaLabel.split('peak ')[1]", tile(0));
        browser.shows(&chart, "60%")
    });
    checks.check("the picture names its holder, and colours the link between its two", || {
        browser.shows(
            "all('.picture .device.held text + text:not(.sign)').map((it) => it.textContent[0])",
            ["1"; 2],
        )?;
        browser.shows("all('.picture .wire.held').length", 1)
    });
    node.ask(1, json!({ "devices": ["2"], "share": 0.25 }))?;
    node.ask(1, json!({ "devices": ["2"], "share": 0.5 }))?;
    checks.check("a shared device shows each share", || {
        browser.shows(
            &format!("all('{} .tag small').map((it) => it.innerText)", tile(2)),
            ["25%", "50%"],
        )?;
        browser.reads(&tile(2), "75% leased")
    });
    node.submit("--device 3")?;
    checks.check("a lease that does nothing is idle, and one that works is not", || {
        browser.reads(&tile(3), "idle")?;
        browser.reads("#attention", "holds gpu 3, under 5% utilisation")?;
        browser.shows(&format!("one('{}').innerText.includes('idle')", tile(0)), false)
    });
    node.submit("--gpus 6")?;
    checks.check("a waiter says what it wants and why it waits", || {
        browser.reads("#waiting [data-column=Wants]", "6 GPUs")?;
        browser.reads("#waiting [data-column=Why]", "held by lease 1")?;
        browser.reads("#queues [data-column=Held]", "3.75 of 8 gpu")
    });
    checks.check("a fault is told in words, by a sign in the picture, and as an event", || {
        node.hostler("sim fault 7 lost", &[])?;
        browser.reads(&tile(7), "unhealthy")?;
        browser.reads("#attention li", "gpu 7")?;
        browser.shows("all('.picture .bad .sign').map((it) => it.textContent)", ["✕"])?;
        browser.reads("#events", "gpu 7 is unhealthy")?;
        browser.click("#events option[value=health]")?;
        browser.shows(KINDS, ["health"])
    });
    checks.check("an unknown reading is a dash and a gap in the history, not zero", || {
        browser.reads(&format!("{} .load", tile(7)), "–")?;
        let line = format!("one('{} .line').getBBox()", tile(7));
        browser.shows(&format!("{line}.x + {line}.width < 599"), true)?;
        node.hostler("sim fault 7 clear", &[])?;
        browser
            .shows(&format!("one('{} .line').getAttribute('d').split('M').length - 1", tile(7)), 2)
    });
    let pid = node.unleased_process(&format!("{MARKUP}\u{202e}"))?;
    checks.check("a process without a lease is named, as text", || {
        node.hostler(&format!("sim use 5 --pid {pid}"), &[])?;
        browser.reads(&tile(5), "occupied")?;
        browser.reads("#attention", &format!("process {pid} ({MARKUP}\\u{{202e}}, "))
    });
    checks.check("a drain shows its note, as text", || {
        node.hostler("drain 6 --note", &[MARKUP])?;
        browser.reads(&tile(6), "drained")?;
        browser.reads(&tile(6), MARKUP)?;
        browser.shows("all('img').length", 0)
    });
    checks.check("only what was measured under a lease has that lease's colour", || {
        let line = |at: usize, whose: &str| format!("one('{} .{whose} .line')", tile(at));
        let samples = format!("{}.getAttribute('d').split('L').length - 1", line(7, "others"));
        let before = browser.eval(&samples)?;
        // The waiter holds gpu 7 back.
        node.hostler("release 5", &[])?;
        node.ask(1, json!({ "devices": ["7"] }))?;
        node.submit("--gpus 6")?;
        browser.shows(&format!("all('{} .tag').length", tile(7)), 1)?;
        browser.shows(&format!("{before} > 0 && {samples} >= {before}"), true)?;
        browser.shows(&format!("{}.getBBox().width > 0", line(0, "own")), true)?;
        let colour = format!("getComputedStyle(one('{} .tag b')).backgroundColor", tile(0));
        let has_colour =
            |whose| format!("getComputedStyle({}).stroke === {colour}", line(0, whose));
        browser.shows(&format!("[{}, {}]", has_colour("own"), has_colour("others")), [true, false])
    });
    fits_every_screen(checks, browser, "at-work");
    Ok(())
}

pub fn switched(checks: &mut Checks, browser: &Browser, hostler: &Path) -> Result<()> {
    let mut node = Node::new(hostler, "")?;
    node.start("dgx2-v100")?;
    node.ask(2, json!({ "resources": { "gpu": 4 } }))?;
    browser.open(&node.url())?;
    checks.check("120 pairs are one hub with 16 spokes", || {
        browser.shows("all('.hub').map((it) => it.textContent)", ["nvswitch"])?;
        browser.shows("all('.picture .wire').length", 16)?;
        browser.reads(".legend", "nvswitch ×6")
    });
    checks.check("two leases have two colours", || {
        let strokes = "all('.picture .held rect').map((it) => getComputedStyle(it).stroke)";
        browser.shows(&format!("new Set({strokes}).size"), 2)
    });
    fits_every_screen(checks, browser, "switched");
    Ok(())
}

pub fn crowded(checks: &mut Checks, browser: &Browser, hostler: &Path) -> Result<()> {
    let marked = |what: &str| format!("{what}{MARKUP}");
    let (model, label) = (marked("model"), marked("label"));
    let config = format!("labels.rack = {label:?}\nplugins.amd.limits.wall-ms = 120000");
    let mut node = Node::new(hostler, &config)?;
    node.fit_64_partitions(&marked("node"), &model)?;
    node.write(&format!("plugins/{}.wasm", marked("file")), "no component")?;
    node.start(&marked("node"))?;
    node.ask(12, json!({ "resources": { "gpu": 5 } }))?;
    node.ask(2000, json!({ "resources": { "gpu": 8 }, "wait": true }))?;
    browser.open(&node.url())?;
    checks.check("partitions sit in their cards, in the tiles and in the picture", || {
        browser.shows("all('.card').map((it) => it.querySelectorAll('.tile').length)", [8; 8])?;
        browser.shows(
            "all('.shell').map((it) => it.parentNode.querySelectorAll('.device').length)",
            [8; 8],
        )?;
        browser.reads(".card:last-child .load", "98%")
    });
    checks.check("a full mesh of cards is one hub", || {
        browser.shows("all('.hub').map((it) => it.textContent)", ["xgmi, all to all"])?;
        browser.shows("all('.picture .wire').length", 8)
    });
    checks.check("the first 100 waiters are sent, and the rest counted", || {
        browser.reads("#waiting h2", "the first 100 of 2,000")?;
        let positions = "all('#waiting [data-column=Position]').map((it) => Number(it.innerText))";
        browser.shows(positions, Vec::from_iter(1..=100))?;
        let size =
            browser.eval("fetch('v1/overview').then((it) => it.text()).then((it) => it.length)")?;
        ensure!(size.as_u64().is_some_and(|size| size < 200_000), "an overview has {size} bytes");
        Ok(())
    });
    checks.check("a search finds a waiter far past the 100th, and its answer is bounded", || {
        let shown =
            "all('#waiting .tag b, #waiting [data-column=Position]').map((it) => it.innerText)";
        browser.fill("#waiting input", "1912")?;
        browser.shows(shown, ["1912", "1900"])?;
        browser.fill("#waiting input", "8 gpus DEFAULT")?;
        browser.reads("#waiting h2", "the first 100 of 2,000 found")?;
        browser.fill("#waiting input", MARKUP)?;
        browser.reads("#waiting .empty", "No waiter matches.")?;
        browser.fill("#waiting input", "")?;
        browser.shows("one('#waiting h2 small').innerText", "the first 100 of 2,000")
    });
    checks.check("markup from every source is shown as it was written", || {
        node.hostler("maintenance begin --note", &[&marked("note")])?;
        node.configure(&format!("{config}\n{:?} = 1", marked("key")))?;
        browser.reads(".card .model", &model)?;
        browser.reads(".marks", &label)?;
        browser.reads(".marks", &marked("node"))?;
        browser.reads("#plugins", &marked("file"))?;
        browser.reads("#attention", &marked("note"))?;
        browser.reads("#attention", &marked("key"))?;
        browser.reads("#waiting [data-column=Why]", &marked("note"))?;
        browser.reads("#events", &marked("key"))?;
        browser.click("#attention [data-events=config]")?;
        browser.shows(KINDS, ["config"])?;
        browser.shows("one('#events select').value", "config")?;
        browser.click(".tile .plain")?;
        browser.reads("dialog", &model)?;
        browser.reads("dialog", &label)?;
        browser.press(ESCAPE)?;
        same("images", browser.eval("all('img').length")?, 0)
    });
    node.hostler("maintenance end", &[])?;
    browser.shows("one('.marks').innerText.includes('maintenance')", false)?;
    fits_every_screen(checks, browser, "crowded");
    Ok(())
}
