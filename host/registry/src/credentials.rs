//! The credentials that `docker login`, `podman login` and `oras login` save.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::iter::successors;
use std::path::{Path, PathBuf};

use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Error, quoted};
use crate::reference::Reference;

const MAX_FILE: u64 = 4 << 20;
/// The name under which Docker saves a login to Docker Hub.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";
/// By the helpers' protocol, this output is how a helper says that it has no entry.
const HELPER_HAS_NONE: &str = "credentials not found";

pub type Lookup<'a> = &'a dyn Fn() -> Result<Option<Credentials>, Error>;

/// It has no `Debug`, so that it cannot end up in a message.
#[derive(Clone, Serialize, Deserialize)]
pub struct Credentials {
    /// Where they were found, to name if the registry refuses them.
    pub origin: String,
    pub secret: Secret,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Secret {
    Password {
        username: String,
        password: String,
    },
    /// An OAuth refresh token.
    IdentityToken(String),
}

/// Searches the files of this process's user, in podman's order.
pub fn of_user(reference: &Reference) -> Result<Option<Credentials>, Error> {
    for path in usual_files(|name| std::env::var_os(name)) {
        // A folder that cannot be entered is another user's, left in the environment by `su`.
        if path.exists()
            && let Some(found) = in_file(&path, reference)?
        {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

fn usual_files(variable: impl Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
    let folder = |name| Some(PathBuf::from(variable(name).filter(|value| !value.is_empty())?));
    let at_home = |name| Some(folder("HOME")?.join(name));
    let runtime = match folder("XDG_RUNTIME_DIR") {
        Some(runtime) => runtime.join("containers/auth.json"),
        None => format!("/run/containers/{}/auth.json", rustix::process::getuid().as_raw()).into(),
    };
    let podman = folder("XDG_CONFIG_HOME").or(at_home(".config"));
    let docker = folder("DOCKER_CONFIG").or(at_home(".docker"));
    let saved =
        [podman.map(|it| it.join("containers/auth.json")), docker.map(|it| it.join("config.json"))];
    [runtime].into_iter().chain(saved.into_iter().flatten()).collect()
}

/// Reads one file, and runs the credential helper that it names.
pub fn in_file(path: &Path, reference: &Reference) -> Result<Option<Credentials>, Error> {
    let unusable = |why: String| Error::File { path: path.into(), why };
    let text = read(path).map_err(|error| unusable(error.to_string()))?;
    let text = text.trim_start_matches('\u{feff}');
    if text.trim().is_empty() {
        return Ok(None);
    }
    let mut config = serde_json::from_str::<Value>(text).map_err(|it| unusable(it.to_string()))?;
    drop_empty_fields(&mut config);
    let (text, key) = (config.to_string(), key_for(&config, reference));
    let secret = match docker_credential::get_credential_from_reader(text.as_bytes(), &key) {
        Ok(DockerCredential::IdentityToken(token)) => Secret::IdentityToken(token),
        Ok(DockerCredential::UsernamePassword(_, password)) if password.is_empty() => {
            return Ok(None);
        }
        Ok(DockerCredential::UsernamePassword(username, password)) => {
            Secret::Password { username, password }
        }
        Err(Failure::NoCredentialConfigured) => return Ok(None),
        Err(Failure::HelperFailure { stdout, .. }) if stdout.contains(HELPER_HAS_NONE) => {
            return Ok(None);
        }
        Err(Failure::HelperFailure { helper, stdout, stderr }) => {
            return Err(unusable(quoted(&format!(
                "{helper} failed: {} {}",
                stdout.trim(),
                stderr
            ))));
        }
        Err(Failure::HelperCommunicationError) => {
            let helper = config["credHelpers"][&key].as_str().or(config["credsStore"].as_str());
            let helper = quoted(helper.unwrap_or_default());
            return Err(unusable(format!("cannot run docker-credential-{helper}; is it in PATH?")));
        }
        Err(failure) => return Err(unusable(failure.to_string().to_lowercase())),
    };
    Ok(Some(Credentials { origin: path.display().to_string(), secret }))
}

fn read(path: &Path) -> io::Result<String> {
    io::read_to_string(File::open(path)?.take(MAX_FILE))
}

/// Docker takes an empty string for an absent field.
fn drop_empty_fields(value: &mut Value) {
    if let Some(fields) = value.as_object_mut() {
        fields.retain(|_, field| *field != "");
        fields.values_mut().for_each(drop_empty_fields);
    }
}

/// podman can save a login for a part of a registry, and the longest such name wins.
fn key_for(config: &Value, reference: &Reference) -> String {
    let registry = reference.registry();
    let full = format!("{registry}/{}", reference.repository());
    let mut names = successors(Some(full.as_str()), |name| Some(name.rsplit_once('/')?.0));
    match names.find(|name| config["auths"].get(name).is_some()) {
        Some(name) => name.into(),
        None if reference.is_docker_hub() => DOCKER_HUB_KEY.into(),
        None => registry.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn user_for(reference: &str, config: &str) -> Result<Option<String>, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config).unwrap();
        let found =
            in_file(file.path(), &reference.parse().unwrap()).map_err(|it| it.to_string())?;
        Ok(found.map(|credentials| match credentials.secret {
            Secret::Password { username, .. } => username,
            Secret::IdentityToken(token) => token,
        }))
    }

    #[test]
    fn login_is_used_only_for_its_own_registry_and_namespace() {
        let config = r#"{"credsStore": "", "auths": {
            "a.test": {"auth": "YW5uOnB3", "identitytoken": ""},
            "a.test/acme": {"username": "bob", "password": "pw"},
            "https://b.test:5000/v2/": {"auth": "YW5uOnB3", "identitytoken": "refresh"},
            "c.test": {},
            "https://index.docker.io/v1/": {"auth": "YW5uOnB3"}}}"#;
        for (reference, user) in [
            ("oci://a.test/acme-2/plugin", Some("ann")),
            ("oci://a.test/acme/plugin", Some("bob")),
            ("oci://a.test:5000/acme", None),
            ("oci://b.test:5000/acme", Some("refresh")),
            ("oci://c.test/acme", None),
            ("oci://docker.io/acme/plugin", Some("ann")),
        ] {
            assert_eq!(user_for(reference, config).unwrap().as_deref(), user, "{reference}");
        }
    }

    #[test]
    fn broken_file_and_missing_helper_are_explained() {
        let find = |config| user_for("oci://a.test/acme", config);
        assert_eq!(find("\u{feff}{}\r\n"), Ok(None));
        assert!(find("{\n\"auths\": }").unwrap_err().contains("line 2"));
        let missing = find(r#"{"credHelpers": {"a.test": "hostler-absent"}}"#).unwrap_err();
        assert!(missing.contains("cannot run docker-credential-hostler-absent"), "{missing}");
    }

    #[test]
    fn variables_move_the_usual_files() {
        let variables = [("HOME", "/h"), ("XDG_RUNTIME_DIR", "/r"), ("DOCKER_CONFIG", "/d")];
        let files = usual_files(|name| Some(variables.iter().find(|it| it.0 == name)?.1.into()));
        let wanted =
            ["/r/containers/auth.json", "/h/.config/containers/auth.json", "/d/config.json"];
        assert_eq!(files, wanted.map(PathBuf::from));
    }
}
