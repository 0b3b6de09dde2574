//! Hands one message to one receiver. Everything here may block.

use std::fs::File;
use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use hostler_core::span;
use hostler_engine::store::StoredEvent;
use hostler_linux::{boot, program};

use super::child::{self, Ended};
use super::message::Message;
use super::target::{Target, Url};

const ENVIRONMENT: [(&str, &str); 2] =
    [("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"), ("LC_ALL", "C")];
/// Webhooks go through curl, which keeps a TLS library out of the daemon's memory.
const CURL: [&str; 3] = ["/usr/bin/curl", "/bin/curl", "/usr/local/bin/curl"];
const MAX_URL_FILE: u64 = 16 << 10;
/// `EX_TEMPFAIL` of sysexits.h.
const TRY_LATER: i32 = 75;

#[derive(Debug, PartialEq)]
pub struct Failure {
    /// Every user may read it, so it quotes neither the URL nor the receiver.
    pub reason: String,
    /// The end of a program's output.
    pub output: String,
    /// Whether any other event would have failed too.
    pub is_outage: bool,
}

impl Failure {
    pub fn outage(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), output: String::new(), is_outage: true }
    }
}

pub enum Receiver {
    Program(PathBuf),
    Webhook { curl: PathBuf, url: Url },
}

impl Receiver {
    /// Checks all that can be checked without sending anything.
    pub fn of(target: &Target) -> Result<Self, Failure> {
        let url = match (&target.program, &target.url_file, &target.url) {
            (Some(program), ..) => return Ok(Self::Program(runnable(program)?)),
            (_, Some(file), _) => read_url(file)?,
            (.., Some(url)) => url.clone(),
            _ => return Err(Failure::outage("it has no url, url-file or program")),
        };
        let Some(curl) = CURL.iter().map(Path::new).find(|path| path.exists()) else {
            return Err(Failure::outage("a webhook needs curl, which is not installed"));
        };
        Ok(Self::Webhook { curl: runnable(curl)?, url })
    }
}

fn runnable(file: &Path) -> Result<PathBuf, Failure> {
    let has_space = file.as_os_str().as_encoded_bytes().contains(&b' ');
    let why = match program::require_protected(file) {
        Err(why @ program::Failure::NotFound) if has_space => {
            format!("{why}; give only the path as `program`, and the rest as `arguments`")
        }
        Err(why) => why.to_string(),
        Ok(()) if rustix::fs::access(file, rustix::fs::Access::EXEC_OK).is_err() => {
            "it is not executable; run `chmod +x` on it".into()
        }
        Ok(()) => return Ok(file.into()),
    };
    Err(Failure::outage(format!("cannot run {}: {why}", file.display())))
}

fn read_url(file: &Path) -> Result<Url, Failure> {
    let read = || -> Result<Url, Box<dyn std::error::Error>> {
        program::require_protected(file)?;
        let mut bytes = Vec::new();
        File::open(file)?.take(MAX_URL_FILE).read_to_end(&mut bytes)?;
        Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned().try_into()?)
    };
    read().map_err(|why| Failure::outage(format!("cannot use {}: {why}", file.display())))
}

pub fn deliver(
    name: &str,
    target: &Target,
    simulation: Option<&str>,
    event: &StoredEvent,
) -> Result<(), Failure> {
    let node = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let message = Message { target: name, node: &node, simulation, event, now: boot::wall_clock() };
    let receiver = Receiver::of(target)?;
    let (Receiver::Program(file) | Receiver::Webhook { curl: file, .. }) = &receiver;
    let mut command = Command::new(file);
    command.env_clear().envs(ENVIRONMENT).envs(&target.environment).current_dir("/");
    let input = if let Receiver::Webhook { url, .. } = &receiver {
        // Every user can read a process's arguments. `--disable` keeps curl from reading a .curlrc.
        command.args(["--disable", "--config", "-"]);
        curl_config(url, &message.json(&message.chat_text()))
    } else {
        command.args(&target.arguments).envs(message.variables());
        message.json(&message.text()) + "\n"
    };
    let Ended { status, output } = child::run(command, &input, target.timeout).map_err(|why| {
        let reason = format!("cannot run {}: {why}", file.display());
        let is_outage = why.kind() != std::io::ErrorKind::ArgumentListTooLong;
        Failure { is_outage, ..Failure::outage(reason) }
    })?;
    let limit = span(target.timeout);
    if let Receiver::Webhook { .. } = receiver {
        let late = || Failure::outage(format!("the webhook did not answer within {limit}"));
        return judge_webhook(status.ok_or_else(late)?.code(), &output);
    }
    let code = status.and_then(|status| status.code());
    let how = match (code, status.and_then(|status| status.signal())) {
        (Some(0), _) => return Ok(()),
        (Some(code), _) => format!("exited with {code}"),
        (_, Some(signal)) => format!("was ended by signal {signal}"),
        _ => format!("had not ended after {limit}, and was killed"),
    };
    let reason = format!("{} {how}", file.display());
    Err(Failure { reason, output, is_outage: code == Some(TRY_LATER) })
}

/// Neither the URL nor the JSON has a line break. curl follows no redirect unless it is told to.
fn curl_config(url: &Url, json: &str) -> String {
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""));
    [
        &format!("url = {}", quoted(url.reveal())),
        &format!("data-raw = {}", quoted(json)),
        r#"header = "Content-Type: application/json""#,
        concat!("user-agent = hostler/", env!("CARGO_PKG_VERSION")),
        "globoff",
        "silent",
        "output = /dev/null",
        r#"write-out = "\n%{http_code}""#,
        "",
    ]
    .join("\n")
}

/// curl's own messages may quote the URL, so only its exit code and the HTTP status are used.
fn judge_webhook(exit_code: Option<i32>, output: &str) -> Result<(), Failure> {
    let status = output.lines().last().and_then(|line| line.parse::<u16>().ok()).unwrap_or(0);
    let reason = match (status, exit_code) {
        (200..300, _) => return Ok(()),
        (300..400, _) => format!("the webhook redirects (HTTP {status}); give the new URL"),
        (400.., _) => format!("the webhook answered with HTTP {status}"),
        (_, Some(3)) => "curl cannot read the webhook's URL".into(),
        (_, Some(5)) => "the proxy's name cannot be resolved".into(),
        (_, Some(6)) => "the webhook's host name cannot be resolved".into(),
        (_, Some(7)) => "cannot connect to the webhook".into(),
        (_, Some(35)) => "the TLS handshake with the webhook failed".into(),
        (_, Some(52 | 55 | 56)) => "the webhook closed the connection without an answer".into(),
        (_, Some(60)) => "the webhook's certificate is not trusted".into(),
        (_, Some(code)) => format!("curl exited with {code}, which `man curl` explains"),
        (_, None) => "curl was ended by a signal".into(),
    };
    let is_outage = match status {
        408 | 429 | 502..=504 => true,
        400.. => false,
        // A server may hang up on one request, and curl may refuse a very long one.
        _ => !matches!(exit_code, Some(2 | 26 | 52 | 55 | 56)),
    };
    Err(Failure { is_outage, ..Failure::outage(reason) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outage_is_told_from_an_answer_that_may_concern_one_event() {
        let is_outage = |code, output| judge_webhook(Some(code), output).unwrap_err().is_outage;
        assert_eq!(judge_webhook(Some(0), "a warning\n204"), Ok(()));
        assert!(is_outage(7, "000") && is_outage(0, "429") && is_outage(0, "503"));
        assert!(is_outage(0, "302"));
        assert!(!is_outage(0, "400") && !is_outage(0, "500") && !is_outage(52, "000"));
    }
}
