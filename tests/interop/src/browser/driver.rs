//! Headless Chromium, driven over WebDriver.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hostler_test_support::programs::Running;
use hostler_test_support::workspace;
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::client::conn::http1::handshake;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::runtime::Runtime;

use crate::checks::{PATIENCE, eventually, same};

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const ESCAPE: &str = "\u{e00c}";

const FLAGS: [&str; 8] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    // Names under .example stand for the suite's own daemon, and no other name resolves.
    "--host-resolver-rules=MAP *.example 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

pub struct Browser {
    /// The route of the session.
    session: String,
    port: u16,
    runtime: Runtime,
    _driver: Running,
    _profile: TempDir,
}

impl Browser {
    pub fn start() -> Result<Self> {
        let profile = tempfile::tempdir()?;
        let log = profile.path().join("log");
        let mut command = Command::new("chromedriver");
        command.arg("--port=0").stdin(Stdio::null()).stdout(File::create(&log)?);
        let driver = Running(command.spawn().context(
            "cannot run chromedriver\n  help: apt-get install chromium chromium-driver",
        )?);
        let port = eventually(|| {
            let log = fs::read_to_string(&log)?;
            let rest = log.split_once("successfully on port ").map(|(_, rest)| rest);
            Ok(rest.and_then(|it| it.split_once('.')).context("no port is named")?.0.parse()?)
        })?;

        let mut flags = Vec::from(FLAGS.map(String::from));
        flags.push(format!("--user-data-dir={}", profile.path().join("profile").display()));
        if rustix::process::geteuid().is_root() {
            flags.push("--no-sandbox".into());
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut browser =
            Self { session: "/session".into(), port, runtime, _driver: driver, _profile: profile };
        let wishes = json!({
            "goog:chromeOptions": { "args": flags },
            "goog:loggingPrefs": { "browser": "WARNING" },
        });
        let made = browser.post("", json!({ "capabilities": { "alwaysMatch": wishes } }))?;
        browser.session += &format!("/{}", made["sessionId"].as_str().context("no session")?);
        Ok(browser)
    }

    pub fn open(&self, url: &str) -> Result<()> {
        self.post("/url", json!({ "url": url })).map(drop)
    }

    /// Leaves the page, so that it logs no errors when the daemon ends.
    pub fn reset(&self) -> Result<()> {
        self.open("about:blank")?;
        self.complaints()?;
        self.emulate(1440, "light")
    }

    /// The value of a script's last expression. `all(selector)` and `one(selector)` find elements.
    pub fn eval(&self, script: &str) -> Result<Value> {
        let script = format!(
            "const all = (it) => [...document.querySelectorAll(it)], one = (it) => all(it)[0];
             return eval({})",
            json!(script)
        );
        self.post("/execute/sync", json!({ "script": script, "args": [] }))
    }

    /// Waits until a script gives this.
    pub fn shows(&self, script: &str, wanted: impl Into<Value>) -> Result<()> {
        let wanted = wanted.into();
        eventually(|| same(script, &self.eval(script)?, &wanted))
    }

    /// Waits until the first such element shows this text.
    pub fn reads(&self, selector: &str, wanted: &str) -> Result<()> {
        eventually(|| {
            let text = self.eval(&format!("one({})?.innerText", json!(selector)))?;
            let found = text.as_str().is_some_and(|text| text.contains(wanted));
            ensure!(found, "no {wanted:?} in {selector}, which reads {text}");
            Ok(())
        })
    }

    /// Waits until there is such an element, and returns its route.
    fn element(&self, selector: &str) -> Result<String> {
        let wish = json!({ "using": "css selector", "value": selector });
        let found = eventually(|| self.post("/element", wish.clone()))?;
        let id = found.as_object().and_then(|it| it.values().next()?.as_str()).context("no id")?;
        Ok(format!("/element/{id}"))
    }

    pub fn click(&self, selector: &str) -> Result<()> {
        self.post(&(self.element(selector)? + "/click"), json!({})).map(drop)
    }

    /// Types this in place of a field's text.
    pub fn fill(&self, selector: &str, text: &str) -> Result<()> {
        // Control and A select all, the next key lets go of Control, and the last is Backspace.
        let keys = format!("\u{e009}a\u{e000}\u{e003}{text}");
        self.post(&(self.element(selector)? + "/value"), json!({ "text": keys })).map(drop)
    }

    pub fn press(&self, key: &str) -> Result<()> {
        let strokes = ["keyDown", "keyUp"].map(|stroke| json!({ "type": stroke, "value": key }));
        let keyboard = json!({ "type": "key", "id": "keyboard", "actions": strokes });
        self.post("/actions", json!({ "actions": [keyboard] })).map(drop)
    }

    pub fn emulate(&self, width: u32, scheme: &str) -> Result<()> {
        let screen =
            json!({ "width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false });
        self.devtools("Emulation.setDeviceMetricsOverride", screen)?;
        let features = json!([{ "name": "prefers-color-scheme", "value": scheme }]);
        self.devtools("Emulation.setEmulatedMedia", json!({ "features": features })).map(drop)
    }

    /// An empty name gives the browser the machine's zone again.
    pub fn set_zone(&self, name: &str) -> Result<()> {
        self.devtools("Emulation.setTimezoneOverride", json!({ "timezoneId": name })).map(drop)
    }

    /// Saves a screenshot of the whole page in `target/browser`.
    pub fn screenshot(&self, name: &str) -> Result<()> {
        let whole = self.eval(
            "({ x: 0, y: 0, scale: 1, width: innerWidth, height: document.body.scrollHeight })",
        )?;
        let wish = json!({ "captureBeyondViewport": true, "clip": whole });
        let taken = self.devtools("Page.captureScreenshot", wish)?;
        let png = BASE64_STANDARD.decode(taken["data"].as_str().context("no picture")?)?;
        let folder = workspace().join("target/browser");
        fs::create_dir_all(&folder)?;
        Ok(fs::write(folder.join(format!("{name}.png")), png)?)
    }

    /// Returns the console's errors and policy violations since the last call.
    pub fn complaints(&self) -> Result<Value> {
        self.post("/se/log", json!({ "type": "browser" }))
    }

    fn devtools(&self, command: &str, parameters: Value) -> Result<Value> {
        self.post("/goog/cdp/execute", json!({ "cmd": command, "params": parameters }))
    }

    pub fn post(&self, route: &str, body: Value) -> Result<Value> {
        self.call("POST", route, body.to_string())
    }

    fn call(&self, method: &str, route: &str, body: String) -> Result<Value> {
        let request = hyper::Request::builder().method(method).uri(self.session.clone() + route);
        let request = request.header("host", "127.0.0.1").body(Full::<Bytes>::from(body))?;
        let exchange = async {
            let stream = TcpStream::connect(("127.0.0.1", self.port)).await?;
            let (mut sender, connection) = handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            let (head, body) = sender.send_request(request).await?.into_parts();
            let mut answer: Value = serde_json::from_slice(&body.collect().await?.to_bytes())?;
            ensure!(head.status.is_success(), "{route}: {}", answer["value"]["message"]);
            Ok(answer["value"].take())
        };
        self.runtime.block_on(async { tokio::time::timeout(2 * PATIENCE, exchange).await })?
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Chromium would outlive its driver.
        let _ = self.call("DELETE", "", String::new());
    }
}
