//! Checks the page's figures and advice on a crowded node whose devices then fail.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::driver::Browser;
use super::node::Node;
use super::{fits_every_screen, phone, tile};
use crate::checks::{Checks, same};

const FREE: &str = ".figures > :nth-child(2) dd";
const USE: &str = ".figures > :nth-child(3) dd";
const WAITING: &str = ".figures > :nth-child(4) dd";

/// The node has four NVIDIA GPUs, two AMD GPUs and a NIC, in that order.
pub fn mixed_node(checks: &mut Checks, browser: &Browser, hostler: &Path) -> Result<()> {
    let mut node = Node::new(hostler, "queues.urgent.guaranteed = { gpu = 2 }")?;
    node.start("mixed")?;
    let pid = node.submit("--device nvidia.com/gpu:0,nvidia.com/gpu:1 --name finetune_llama")?;
    node.hostler(&format!("sim use nvidia.com/gpu:0 --pid {pid} --utilisation 60%"), &[])?;
    node.submit("--device nvidia.com/gpu:2 --time 1h")?;
    node.submit("--device amd.com/gpu:0,amd.com/gpu:1")?;
    node.submit("--device nvidia.com/gpu:2,nvidia.com/gpu:3")?;
    browser.open(&node.url())?;
    at_work(checks, browser);

    node.submit("--device nvidia.com/gpu:2,amd.com/gpu:0 --queue urgent")?;
    node.hostler("sim fault nvidia.com/gpu:1 lost", &[])?;
    node.hostler("sim fault amd.com/gpu:1 lost", &[])?;
    node.hostler("drain nvidia.com/gpu:0", &[])?;
    after_faults(checks, browser, &node);
    fits_every_screen(checks, browser, "mixed");
    phone::dialog(checks, browser, &node);

    node.queue_array("sweep", 10_000, false)?;
    node.queue_array("later", 20, true)?;
    node.hostler("maintenance begin", &[])?;
    sweeps(checks, browser);
    checks.check("maintenance measures nothing, and so shows no use", || {
        browser.reads(".marks", "in maintenance")?;
        let uses = format!("all('#leases [data-column=Use], {USE} b').map((it) => it.innerText)");
        same("the uses", browser.eval(&uses)?, json!(["–", "–", "–", "–"]))
    });
    Ok(())
}

fn at_work(checks: &mut Checks, browser: &Browser) {
    checks.check("a job is named in its lease and on its devices", || {
        browser.reads("#leases [data-column=Job]", "finetune_llama")?;
        browser.reads(&tile(1), "finetune_llama")?;
        browser.reads("#waiting [data-column=Job]", "sleep")
    });
    checks.check("a waiter names its devices by their labels, and says when it may start", || {
        browser.reads("#waiting [data-column=Wants]", "nvidia.com/gpu:2 and nvidia.com/gpu:3")?;
        browser.reads("#events", "waits for nvidia.com/gpu:2 and nvidia.com/gpu:3")?;
        let minutes = "one('#waiting [data-column=Starts]').innerText.match(/in about (59m|1h)/)";
        browser.shows(&format!("{minutes} !== null"), true)
    });
    checks.check("neither a NIC nor a GPU that is kept for a waiter counts as free", || {
        browser.reads(&tile(3), "kept for lease 4")?;
        browser.reads(&tile(6), "free")?;
        browser.shows("one('.picture').textContent.includes('kept for 4')", true)?;
        browser.shows(&format!("one('{FREE} b').innerText"), "0")?;
        browser.reads(FREE, "1 kept for waiters; 1 free NIC not counted")
    });
    checks.check("the week's usage has a row for each user and resource", || {
        let user = browser.eval("one('#leases .tag span').innerText")?;
        let rows = "all('#usage tbody tr').map((row) =>
            [0, 1, 2, 5].map((at) => row.cells[at].innerText.trim()))";
        let row = |resource, leases| json!([user, resource, "under 0.1", leases]);
        browser.shows(rows, [row("amd.com/gpu", "1"), row("nvidia.com/gpu", "2")])
    });
    checks.check("a lease's use is the mean of its devices", || {
        browser.shows("one('#leases [data-column=Use] .meter')?.innerText", "30%")
    });
}

fn sweeps(checks: &mut Checks, browser: &Browser) {
    let jobs = "all('#waiting [data-column=Job]').map((it) => it.innerText)";
    let [sweep, later] = ["sweep\n10,000 jobs waiting", "later\n20 jobs held"];
    checks.check("a sweep is one row, and its jobs count as waiting or held", || {
        browser.shows(jobs, ["sleep", "sleep", sweep, later])?;
        browser.reads(WAITING, "10,002")?;
        browser.reads(WAITING, "20 more jobs held")
    });
    checks.check("a sweep is found by its name, and by the id of one of its jobs", || {
        browser.fill("#waiting input", "late")?;
        browser.shows(jobs, [later])?;
        browser.fill("#waiting input", "5000")?;
        browser.shows(jobs, [sweep])
    });
}

fn after_faults(checks: &mut Checks, browser: &Browser, node: &Node) {
    checks.check("use does not rise when an idle GPU of a lease dies", || {
        browser.reads("#leases [data-column=Use]", "≥ 30%")?;
        browser.reads("#leases [data-column=Use]", "1 device not measured")?;
        // One of the five held GPUs is at 60%, as before the faults.
        browser.reads(USE, "≥ 12%")
    });
    checks.check("a queue never holds more than all, although its devices are out of use", || {
        browser.reads(&tile(0), "drained")?;
        browser.reads("#queues tr:last-child [data-column=Held]", "5 of 6 gpu")
    });
    checks.check("the longest wait is given, although a later request goes first", || {
        browser.shows("all('#waiting .tag b').map((it) => it.innerText)", ["5", "4"])?;
        let waits = "all('#waiting [data-column=Waited]').map((it) => it.innerText)";
        let longest = format!("one('{WAITING}').innerText.split('the longest for ')[1]");
        browser.shows(&format!("{waits}.map((it) => it === {longest})"), [false, true])
    });
    checks.check("a waiter behind a job without a time limit says why it has no estimate", || {
        browser.reads("#waiting [data-column=Starts]", "not known")?;
        browser.reads("#waiting [data-column=Starts]", "lease 3")
    });
    checks.check("each device's alert leads to the doctor's advice and to its events", || {
        for (at, event) in [(1, "is unhealthy"), (5, "is unhealthy"), (0, "drained")] {
            let tile = tile(at);
            let id = browser.eval(&format!("one('{tile}').dataset.device"))?;
            let label = browser.eval(&format!("one('{tile} h3').innerText"))?;
            let label = label.as_str().unwrap_or_default();
            browser.click(&format!("#attention a[data-device={id}]"))?;
            browser.reads("dialog[open] h2", label)?;
            browser.reads("dialog .history", event)?;
            let advice = node.doctors_advice(label)?.replace('`', "");
            browser.reads("dialog .advice", &advice)?;
            browser.click("[data-close]")?;
            browser.shows("[one('dialog').open, location.hash]", json!([false, ""]))?;
        }
        Ok(())
    });
}
