//! Runs a program that only reports, with a deadline.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use hostler_core::span;
use tokio::process::Command;

use super::report::{Checked, skip};
use super::session::Session;
use crate::private_daemon::child;

/// A vendor's own program.
#[derive(Clone)]
pub struct Tool {
    pub name: &'static str,
    pub path: PathBuf,
    timeout: Duration,
}

impl Tool {
    /// The first of `names` that is installed. `folders` are searched after the `PATH`, which
    /// `sudo` may have cut short.
    pub fn find(session: &Session, names: &[&'static str], folders: &str) -> Checked<Self> {
        session.require_real()?;
        let find = |name: &&'static str| {
            let path = which::which(name).or_else(|_| which::which_in(name, Some(folders), "/"));
            Some(Self { name, path: path.ok()?, timeout: session.flags.timeout })
        };
        match names.iter().find_map(find) {
            Some(tool) => Ok(tool),
            None => skip(format!("{} is not installed", names.join(" or "))),
        }
    }

    /// A tool that fails or hangs leaves nothing to compare with, which is no fault of Hostler's.
    pub async fn ask<T>(
        &self,
        arguments: &[&str],
        parse: impl FnOnce(&str) -> anyhow::Result<T>,
    ) -> Checked<T> {
        let shown = format!("`{}`", [&[self.name], arguments].concat().join(" "));
        let mut command = child(&self.path);
        let printed =
            output(&shown, command.args(arguments).env("LC_ALL", "C"), self.timeout).await;
        let parsed = printed.and_then(|text| {
            parse(&text).with_context(|| format!("cannot understand what {shown} printed"))
        });
        parsed.or_else(|error| skip(format!("{error:#}")))
    }
}

/// A tool may print warnings before its JSON.
pub fn json_in<T: serde::de::DeserializeOwned>(printed: &str) -> anyhow::Result<T> {
    let json = printed.split_inclusive('\n').skip_while(|line| !line.starts_with(['{', '[']));
    let json = String::from_iter(json);
    Ok(serde_json::Deserializer::from_str(&json).into_iter().next().context("it has no JSON")??)
}

/// What a command prints, if it succeeds in time. One that does not is killed, and not waited for.
pub async fn output(shown: &str, command: &mut Command, time: Duration) -> anyhow::Result<String> {
    let ran = tokio::time::timeout(time, command.output()).await.ok();
    let ran = ran.with_context(|| format!("{shown} did not end within {}", span(time)))?;
    let ran = ran.with_context(|| format!("cannot run {shown}"))?;
    let [stdout, stderr] =
        [ran.stdout, ran.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
    let message = stderr.lines().chain(stdout.lines()).find(|line| !line.trim().is_empty());
    let message = message.unwrap_or_default();
    ensure!(ran.status.success(), "{shown} failed ({}): {message:.300}", ran.status);
    Ok(stdout)
}
