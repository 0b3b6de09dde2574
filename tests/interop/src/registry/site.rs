//! Several of Debian's registries that share one store, and the tools to use them.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::{net, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hostler_test_support::programs::output;
use hostler_test_support::workspace;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::{Value, json};

use crate::checks::{eventually, same};
use crate::debian;
use crate::guest::Guest;

/// Plain HTTP, and no login.
pub const OPEN: &str = "127.0.0.1:5000";
/// TLS from the authority in `ca.crt`, and a password.
pub const PRIVATE: &str = "127.0.0.1:5001";
/// Plain HTTP, and tokens from `TOKEN_SERVICE` that are signed with `ca.key`.
pub const WITH_TOKENS: &str = "127.0.0.1:5002";
pub const TOKEN_SERVICE: &str = "127.0.0.1:5003";
/// A name in the certificate of `PRIVATE` that only the suite's proxy knows.
pub const REMOTE: &str = "registry.test";
/// Commands run here. It holds `plugin.wasm`, which is the bundled plugin `fifo`.
pub const FOLDER: &str = "/home/site";
pub const STORE: &str = "/var/lib/registry";
/// The user `ann`, with the password `secret`.
const HTPASSWD: &str = "ann:$2b$04$QmFqnxUyC7OlVV7v4rs0luX9SxIm86PXOSyXPfqtpa2mGrWnx4ABq";
const ORAS_VERSION: &str = "1.2";

pub struct Site {
    pub guest: Guest,
}

impl Site {
    pub fn start() -> Result<Self> {
        let registry = debian::unpack("docker-registry/bookworm")?.join("usr/bin/docker-registry");
        let site = Self { guest: Guest::new(&crate::hostler()?)? };
        let guest = &site.guest;
        guest.install(&registry, "docker-registry")?;
        guest.install(&fetch_oras()?, "oras")?;
        guest.install(&workspace().join("plugins/dist/fifo.wasm"), "plugin.wasm")?;
        guest.hide(&["/root", "/etc/docker", "/etc/containers"])?;
        guest.boot_idle()?;
        guest.run(&["ip", "link", "set", "lo", "up"])?;
        guest.write(&format!("{FOLDER}/htpasswd"), HTPASSWD)?;
        site.sh(&format!(
            "mv /usr/local/bin/plugin.wasm .
             echo secret > password
             new='openssl req -x509 -nodes -days 1 -newkey ec -pkeyopt ec_paramgen_curve:P-256'
             openssl req -x509 -nodes -days 1 -newkey rsa:2048 -subj /CN=ca -keyout ca.key -out ca.crt
             $new -subj /CN=registry -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \
                 -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:{REMOTE}"
        ))?;
        let file = |name| format!("{FOLDER}/{name}");
        let tls = json!({ "certificate": file("tls.crt"), "key": file("tls.key") });
        let password = json!({ "htpasswd": { "realm": "site", "path": file("htpasswd") } });
        let token = json!({ "token": {
            "realm": format!("http://{TOKEN_SERVICE}/token"),
            "service": "site",
            "issuer": "site",
            "rootcertbundle": file("ca.crt"),
        }});
        site.start_registry(OPEN, json!({}), json!({}))?;
        site.start_registry(PRIVATE, tls, password)?;
        site.start_registry(WITH_TOKENS, json!({}), token)?;
        Ok(site)
    }

    pub fn start_registry(&self, address: &str, tls: Value, auth: Value) -> Result<()> {
        let config = json!({
            "version": "0.1",
            "log": { "level": "error", "accesslog": { "disabled": true } },
            "storage": { "filesystem": { "rootdirectory": STORE } },
            "http": { "addr": address, "tls": tls },
            "auth": auth,
        });
        let path = format!("/run/{address}.yml");
        self.guest.write(&path, &config.to_string())?;
        self.guest.spawn(&format!("docker-registry serve {path}"))?;
        eventually(|| self.on_network(|| net::TcpStream::connect(address))).map(drop)
    }

    /// Runs `work` on a thread in the private network. The threads that it starts stay there.
    pub fn on_network<T: Send>(
        &self,
        work: impl FnOnce() -> std::io::Result<T> + Send,
    ) -> Result<T> {
        let network = File::open(self.guest.path("/proc/1/ns/net"))?;
        let enter = || {
            move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
            work()
        };
        Ok(thread::scope(|scope| scope.spawn(enter).join())
            .map_err(|_| anyhow!("it panicked"))??)
    }

    /// Runs a script as root, and stops at its first failure.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.guest.sh(&format!("set -e; export HOME=/root; cd {FOLDER}; {script}"))
    }

    /// Checks that a script fails, and says `why`.
    pub fn refuses(&self, script: &str, why: &str) -> Result<()> {
        let said = self.sh(&format!("if ({script}) 2>&1; then echo ' SUCCEEDED'; fi"))?;
        if said.ends_with("SUCCEEDED") {
            bail!("it succeeded: {said}");
        }
        ensure!(said.contains(why), "it said: {said}");
        Ok(())
    }

    pub fn sha256(&self, file: &str) -> Result<String> {
        self.sh(&format!("sha256sum {file} | cut -c -64"))
    }

    /// Checks that `inspect` downloads `plugin.wasm`. `before` goes in front of the command.
    pub fn pulls(&self, before: &str, arguments: &str) -> Result<()> {
        let shown = self.sh(&format!("{before} hostler plugin inspect --json {arguments}"))?;
        let shown: Value = serde_json::from_str(&shown)?;
        same("the file's digest", &shown["digest"], self.sha256("plugin.wasm")?.as_str())
    }
}

fn fetch_oras() -> Result<PathBuf> {
    let prefix = workspace().join(format!("target/conda/oras-{ORAS_VERSION}"));
    let oras = prefix.join("bin/oras");
    if !oras.exists() {
        let micromamba = which::which("micromamba")
            .context("cannot find micromamba, which fetches oras from conda-forge")?;
        let mut create = Command::new(micromamba);
        create.args(["create", "--yes", "--override-channels", "--channel=conda-forge"]);
        output(create.arg(format!("oras={ORAS_VERSION}")).arg("--prefix").arg(prefix))?;
    }
    Ok(oras)
}
