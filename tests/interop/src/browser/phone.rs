//! Checks that the page can be read and used on a phone.

use anyhow::Result;
use serde_json::json;

use super::driver::Browser;
use super::node::Node;
use crate::checks::Checks;

pub const WIDTH: u32 = 360;

/// Finds the words that run over two lines, although they are short enough for one.
const BROKEN_WORDS: &str = "(() => {
    const [texts, broken] = [document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), []];
    while (texts.nextNode()) {
        for (const word of texts.currentNode.data.matchAll(/[\\w.:]+/g)) {
            const range = new Range();
            range.setStart(texts.currentNode, word.index);
            range.setEnd(texts.currentNode, word.index + word[0].length);
            const lines = new Set([...range.getClientRects()].map((it) => Math.round(it.top)));
            if (lines.size > 1 && word[0].length < 24) broken.push(word[0]);
        }
    }
    return broken;
})()";

/// Finds what is too small for a finger.
const SMALL_CONTROLS: &str = "all('.tag, .control, a, summary, .tile')
    .filter((it) => it.checkVisibility() && Math.min(it.offsetWidth, it.offsetHeight) < 44)
    .map((it) => it.outerHTML.slice(0, 80))";

pub fn is_usable(browser: &Browser) -> Result<()> {
    browser.shows(BROKEN_WORDS, json!([]))?;
    browser.shows(SMALL_CONTROLS, json!([]))
}

pub fn dialog(checks: &mut Checks, browser: &Browser, node: &Node) {
    let place = "[one('dialog')?.open, location.href]";
    let closed = json!([false, node.url()]);
    checks.check("phone: Close stays in sight at the end of a device's dialog", || {
        browser.emulate(WIDTH, "light")?;
        browser.click("#attention a[data-device]")?;
        browser.reads("dialog[open]", "What to do")?;
        is_usable(browser)?;
        let scrolled = "one('dialog').scrollTo(0, 1e6); one('dialog').scrollTop > 200";
        browser.shows(scrolled, true)?;
        let on_top = "const { x, y } = one('[data-close]').getBoundingClientRect();
            document.elementFromPoint(x + 9, y + 9)?.innerText";
        browser.shows(on_top, "Close")
    });
    checks.check("phone: Back closes the dialog and stays on the page", || {
        browser.post("/back", json!({}))?;
        browser.shows(place, closed.clone())
    });
    checks.check("a device's address opens its dialog, and Close stays on the page", || {
        let address = browser.eval("one('#attention a[data-device]').href")?;
        browser.reset()?;
        browser.open(address.as_str().unwrap_or_default())?;
        browser.reads("dialog[open]", "What to do")?;
        browser.click("[data-close]")?;
        browser.shows(place, closed.clone())
    });
}
