//! How the page behaves while it is open.

use std::path::Path;

use anyhow::{Result, ensure};
use rustix::process::Signal;
use serde_json::json;

use super::driver::{Browser, ENTER, ESCAPE, TAB};
use super::node::Node;
use super::{KINDS, tile};
use crate::checks::{Checks, eventually, same};

fn opened(browser: &Browser, hostler: &Path, config: &str) -> Result<Node> {
    let mut node = Node::new(hostler, config)?;
    node.start("dgx1-v100")?;
    node.ask(1, json!({ "devices": ["0", "1"] }))?;
    browser.open(&node.url())?;
    browser.reads(".figures", "2 of 8")?;
    Ok(node)
}

pub fn reader(checks: &mut Checks, browser: &Browser, hostler: &Path) -> Result<()> {
    let node = opened(browser, hostler, "")?;
    let focused = "document.activeElement.innerText";
    checks.check("the keyboard opens a device's details, and comes back to it", || {
        browser.press(TAB)?;
        browser.press(TAB)?;
        browser.shows(focused, "gpu 0")?;
        browser.press(ENTER)?;
        browser.reads("dialog[open]", "nvlink ×2")?;
        browser.screenshot("details")?;
        browser.press(ESCAPE)?;
        browser.shows(&format!("[one('dialog').open, {focused}]"), json!([false, "gpu 0"]))
    });
    checks.check("the keyboard singles out a lease", || {
        browser.press(TAB)?;
        browser.press(ENTER)?;
        browser.shows("all('.tile.dimmed, .device.dimmed').length", 12)?;
        browser.press(ESCAPE)?;
        browser.shows("all('.dimmed').length", 0)
    });
    checks.check("an update keeps the focus, the selection and what is scrolled to", || {
        node.ask(30, json!({ "devices": ["0"], "wait": true }))?;
        browser.shows("all('#waiting tbody tr').length", 30)?;
        let place = "[document.activeElement === kept, String(getSelection()), kept.innerText,
            Math.abs(kept.getBoundingClientRect().top - level) < kept.offsetHeight / 2]";
        let before = browser.eval(&format!(
            "window.kept = one('#waiting [data-lease=\"20\"]');
             one('#waiting').scrollIntoView();
             kept.focus();
             window.level = kept.getBoundingClientRect().top;
             getSelection().selectAllChildren(kept.closest('tr').querySelector('[data-column=Queue]'));
             {place}"
        ))?;
        same("the selection", &before[1], "default")?;
        node.hostler("release 2", &[])?;
        node.hostler("drain 5", &[])?;
        browser.shows("all('#waiting tbody tr').length", 29)?;
        browser.reads(&tile(5), "drained")?;
        same("the reader's place", browser.eval(place)?, before)
    });
    let asked = "performance.getEntriesByType('resource').length";
    let is_silent = |standing: &str| {
        let age = |least: u32| {
            let text = "one('#standing').textContent";
            browser.shows(&format!("{text}.match(/{standing}, (\\d+)s/)?.[1] >= {least}"), true)
        };
        age(7)?;
        browser.eval("performance.clearResourceTimings()")?;
        age(12)?;
        same("requests", browser.eval(asked)?, 0)
    };
    checks.check("a paused page asks nothing, and says how old it is", || {
        browser.click("[data-pause]")?;
        is_silent("paused")
    });
    checks.check("a paused page filters its events, and stays as it was", || {
        node.hostler("drain 4 --note later", &[])?;
        browser.click("#events option[value=operator]")?;
        browser.shows(&format!("{asked} > 0"), true)?;
        browser.shows(KINDS, ["operator"])?;
        browser.reads("#events", "gpu 5")?;
        same("the page moved on", browser.eval("one('main').innerText.includes('later')")?, false)?;
        browser.click("[data-pause]")?;
        browser.reads("#events", "later")?;
        browser.reads("#standing", "live")
    });
    checks.check("a hidden page asks nothing, and catches up when it is shown", || {
        browser.post("/window/minimize", json!({}))?;
        browser.shows("document.hidden", true)?;
        node.hostler("drain 6", &[])?;
        is_silent("waiting")?;
        browser.post("/window/maximize", json!({}))?;
        browser.reads(&tile(6), "drained")
    });
    Ok(())
}

pub fn loss(checks: &mut Checks, browser: &Browser, hostler: &Path) -> Result<()> {
    let mut node = opened(browser, hostler, "")?;
    let recovered = "[one('#lost').innerText, one('#standing').innerText]";
    checks.check("a daemon that hangs is lost, until it answers again", || {
        node.signal(Signal::STOP)?;
        let told = browser.reads("#lost", "Lost the daemon: it has not answered");
        node.signal(Signal::CONT)?;
        told.and_then(|()| browser.shows(recovered, ["", "live"]))
    });
    node.kill();
    checks.check("a dead daemon is lost, and what is left on the page gives its age", || {
        browser.reads("#lost", "Lost the daemon: it cannot be reached")?;
        browser.shows("one('#lost').innerText.match(/It is (\\d+)s old/)?.[1] >= 5", true)?;
        browser.shows("document.title.startsWith('(lost)')", true)?;
        browser.screenshot("lost")?;
        browser.reads(".figures", "2 of 8")
    });
    checks.check("without the daemon, the filter holds for the events that the page has", || {
        browser.click("#events option[value=lease]")?;
        browser.shows(KINDS, ["lease"])?;
        browser.click("#events option[value=config]")?;
        browser.reads("#events .empty", "There is none.")
    });
    checks.check("a page that is lost and paused does not claim to try again", || {
        browser.reads("#lost", "Trying again.")?;
        browser.click("[data-pause]")?;
        browser.reads("#lost", "press Resume to try again")?;
        same("the claim", browser.eval("one('#lost').innerText.includes('Trying')")?, false)?;
        browser.click("[data-pause]")?;
        browser.reads("#lost", "Trying again.")
    });
    node.start("dgx1-v100")?;
    checks.check("the page finds the next daemon by itself", || {
        node.ask(1, json!({ "devices": ["4"] }))?;
        browser.reads(".figures", "3 of 8")?;
        browser.shows(recovered, ["", "live"])
    });
    Ok(())
}

pub fn other_sites(checks: &mut Checks, browser: &Browser, hostler: &Path) -> Result<()> {
    let node = opened(browser, hostler, "")?;
    let named = node.url().replace("127.0.0.1", "gpu1.lab.example");
    checks.check("the policy lets no script write markup, or fetch from elsewhere", || {
        let written = browser.eval("one('main').innerHTML = '<b>'");
        ensure!(written.is_err_and(|it| it.to_string().contains("TrustedHTML")), "it was written");
        let fetch = format!("fetch('{named}', {{ mode: 'no-cors' }})");
        browser.shows(&format!("{fetch}.then(() => 'fetched', () => 'refused')"), "refused")
    });
    checks.check("a name that points at the node is refused until it is listed", || {
        browser.open(&format!("{named}v1/leases"))?;
        browser.reads("body", "listen-names")?;
        node.configure("listen-names = ['*.lab.example']")?;
        eventually(|| {
            browser.open(&named)?;
            same("the page is there", browser.eval("all('main').length")?, 1)
        })?;
        browser.reads(".figures", "2 of 8")
    });
    Ok(())
}
