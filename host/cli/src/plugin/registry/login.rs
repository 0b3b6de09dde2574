//! Chooses the credentials for a registry: from the flags, or from a saved login.

use std::env;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use clap::Args;
use hostler_registry::credentials::{self, Secret};
use hostler_registry::{Credentials, Error, Reference};
use nix::unistd::{Uid, User};

use crate::output::{print, warning};
use crate::try_open::OWN_EXECUTABLE;

/// The hidden subcommand of `plugin` that prints the saved login of the user who runs it.
pub const WORKER: &str = "login-worker";
const MAX_PASSWORD: u64 = 64 << 10;

#[derive(Args)]
pub struct Login {
    /// Log in as this user, instead of using a login of docker, podman or oras
    #[arg(long, value_name = "NAME", requires = "password_file")]
    username: Option<String>,
    /// The file that holds that user's password or token
    #[arg(long, value_name = "FILE", requires = "username")]
    password_file: Option<PathBuf>,
    /// Look for a login only in this config.json or auth.json [default: $REGISTRY_AUTH_FILE]
    #[arg(long, value_name = "FILE")]
    auth_file: Option<PathBuf>,
}

impl Login {
    pub fn credentials(&self, reference: &Reference) -> Result<Option<Credentials>, Error> {
        if let (Some(username), Some(path)) = (&self.username, &self.password_file) {
            let unusable =
                |why: io::Error| Error::File { path: path.clone(), why: why.to_string() };
            let password = read_password(path).map_err(unusable)?;
            let secret = Secret::Password { username: username.clone(), password };
            return Ok(Some(Credentials { origin: path.display().to_string(), secret }));
        }
        let variable = env::var_os("REGISTRY_AUTH_FILE").filter(|value| !value.is_empty());
        if let Some(path) = self.auth_file.clone().or(variable.map(PathBuf::from)) {
            return credentials::in_file(&path, reference);
        }
        Ok(credentials::of_user(reference)?.or_else(|| of_sudo_user(reference)))
    }
}

fn read_password(path: &Path) -> io::Result<String> {
    let text = io::read_to_string(File::open(path)?.take(MAX_PASSWORD))?;
    match text.trim_start_matches('\u{feff}').trim_end() {
        "" => Err(io::Error::other("it is empty")),
        password => Ok(password.into()),
    }
}

/// `install` needs root, but the login is usually that of the user who typed `sudo`.
///
/// The search runs as that user. Root must not run a helper that the user's file names, and could
/// reach neither the user's keyring nor a home on NFS.
fn of_sudo_user(reference: &Reference) -> Option<Credentials> {
    let uid = Uid::from_raw(env::var("SUDO_UID").ok()?.parse().ok()?);
    if uid.is_root() || !Uid::effective().is_root() {
        return None;
    }
    let user = User::from_uid(uid).ok()??;
    let mut worker = Command::new(OWN_EXECUTABLE);
    worker.args(["plugin", WORKER, &reference.to_string()]).stdin(Stdio::null());
    worker.uid(uid.as_raw()).gid(user.gid.as_raw()).current_dir("/");
    worker.env("HOME", &user.dir).env("USER", &user.name).env("LOGNAME", &user.name);
    worker.env("XDG_RUNTIME_DIR", format!("/run/user/{uid}"));
    let why = match worker.output() {
        Ok(output) if output.status.success() => {
            return serde_json::from_slice(&output.stdout).ok()?;
        }
        Ok(output) => String::from_utf8_lossy(&output.stderr).replacen("error: ", "", 1),
        Err(error) => error.to_string(),
    };
    // A public plugin needs no login, so this is not yet an error.
    warning(&format!("the logins of {} are not used: {}", user.name, why.trim()));
    None
}

pub fn worker(reference: &Reference) -> anyhow::Result<()> {
    print(&serde_json::to_string(&credentials::of_user(reference)?)?)
}
