//! Certificates, proxies and logins.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use super::relays;
use super::site::{FOLDER, OPEN, PRIVATE, REMOTE, Site, TOKEN_SERVICE, WITH_TOKENS};
use crate::checks::{Checks, same};

const LOGIN: &str = "--username ann --password-file password";

pub fn tls(checks: &mut Checks, site: &Site) -> Result<()> {
    let plugin = format!("oci://{PRIVATE}/site/private:1 {LOGIN}");
    checks.check("a certificate from an unknown authority is refused", || {
        site.refuses(&format!("hostler plugin push plugin.wasm {plugin}"), "--ca-file")
    });
    checks.check("the authority is taken from --ca-file", || {
        site.sh(&format!("hostler plugin push plugin.wasm {plugin} --ca-file ca.crt"))?;
        site.pulls("", &format!("{plugin} --ca-file ca.crt"))
    });
    checks.check("or from the machine's own authorities", || {
        let bundle = "/etc/ssl/certs/ca-certificates.crt";
        site.sh(&format!("mkdir -p /etc/ssl/certs; cp ca.crt {bundle}"))?;
        let pulled = site.pulls("", &plugin);
        site.sh(&format!("rm {bundle}")).and(pulled)
    });
    checks.check("or from Docker's folder for the registry", || {
        site.sh(&format!("install -D ca.crt /etc/docker/certs.d/{PRIVATE}/ca.crt"))?;
        site.pulls("", &plugin)
    });
    checks.check("a certificate for another name is refused", || {
        let other = plugin.replace("127.0.0.1", "localhost");
        site.refuses(
            &format!("hostler plugin inspect {other} --ca-file ca.crt"),
            "not valid for name",
        )
    });
    checks.check(
        "a self-signed certificate is accepted, unless it is marked as an authority",
        || {
            let self_signed = |address: &str, is_authority: &str| {
                let (certificate, key) =
                    (format!("/run/{address}.crt"), format!("/run/{address}.key"));
                site.sh(&format!(
                    "openssl req -x509 -nodes -newkey ed25519 -subj /CN=own -out {certificate} \
                 -keyout {key} -addext subjectAltName=IP:127.0.0.1 \
                 -addext basicConstraints=CA:{is_authority}"
                ))?;
                site.start_registry(
                    address,
                    json!({ "certificate": certificate, "key": key }),
                    json!({}),
                )?;
                anyhow::Ok(format!("oci://{address}/site/private:1 --ca-file {certificate}"))
            };
            site.pulls("", &self_signed("127.0.0.1:5005", "FALSE")?)?;
            let marked = self_signed("127.0.0.1:5006", "TRUE")?;
            site.refuses(
                &format!("hostler plugin inspect {marked}"),
                "needs basicConstraints=CA:FALSE",
            )
        },
    );
    relays::proxy(site, "127.0.0.1:3128", PRIVATE)?;
    relays::proxy(site, "127.0.0.1:3129", OPEN)?;
    let remote = format!("oci://{REMOTE}/site/private:1 {LOGIN} --ca-file ca.crt");
    checks.check("HTTPS_PROXY is used, but not for loopback", || {
        site.pulls("HTTPS_PROXY=http://127.0.0.1:3128", &remote)?;
        site.pulls("HTTPS_PROXY=http://127.0.0.1:3128", &plugin)
    });
    checks.check("a registry that is not on loopback gets no plain HTTP unasked", || {
        let inspect = format!("HTTPS_PROXY=http://127.0.0.1:3129 hostler plugin inspect {remote}");
        site.refuses(&inspect, "does not speak TLS")
    });
    Ok(())
}

/// Docker's folder for the registry holds its authority by now.
pub fn passwords(checks: &mut Checks, site: &Site) -> Result<()> {
    let plugin = format!("oci://{PRIVATE}/site/private:1");
    let inspect = format!("hostler plugin inspect {plugin}");
    checks.check("without a login, the error says how to log in", || {
        site.refuses(&inspect, "help: log in with")
    });
    checks.check("a wrong password is refused, and its file is named", || {
        let push = format!("hostler plugin push plugin.wasm {plugin}");
        let wrong = format!("echo guess > wrong; {push} --username ann --password-file wrong");
        site.refuses(&wrong, "refused the credentials from wrong: 401 Unauthorized (authentication")
    });
    let login = format!("oras login {PRIVATE} --ca-file ca.crt -u ann --password-stdin < password");
    checks.check("the login that oras saves in Docker's config.json is used", || {
        site.sh(&format!("mkdir -p docker; HOME={FOLDER}/docker {login}"))?;
        site.pulls(&format!("HOME={FOLDER}/docker"), &plugin)
    });
    checks.check("so is podman's auth.json", || {
        site.sh(&format!("{login} --registry-config podman/containers/auth.json"))?;
        site.pulls(&format!("XDG_RUNTIME_DIR={FOLDER}/podman"), &plugin)?;
        site.pulls("REGISTRY_AUTH_FILE=podman/containers/auth.json", &plugin)
    });
    let helper = format!(
        "#!/bin/sh\nid -un > /tmp/helper-$(id -u)\n\
         [ \"$1 $(cat)\" = 'get {PRIVATE}' ] || {{ echo credentials not found in native keychain; exit 1; }}\n\
         echo '{{\"Username\": \"ann\", \"Secret\": \"secret\"}}'\n"
    );
    site.guest.write("/usr/local/bin/docker-credential-site", &helper)?;
    site.sh("chmod 755 /usr/local/bin/docker-credential-site; useradd --create-home operator-1")?;
    site.guest.write("/home/operator-1/.docker/config.json", r#"{"credsStore": "site"}"#)?;
    checks.check("under sudo, the caller's credential helper is asked, as the caller", || {
        site.pulls("SUDO_UID=$(id -u operator-1)", &plugin)?;
        same("the helper's users", site.sh("cat /tmp/helper-*")?, "operator-1")
    });
    Ok(())
}

pub fn tokens(checks: &mut Checks, site: &Site) -> Result<()> {
    let (for_ann, for_anybody) = (token(site, &["pull", "push"])?, token(site, &["pull"])?);
    relays::token_service(site, TOKEN_SERVICE, for_ann, for_anybody)?;
    let plugin = format!("oci://{WITH_TOKENS}/site/public:1");
    let push = format!("hostler plugin push plugin.wasm {plugin}");
    checks.check("a push without a login is refused", || site.refuses(&push, "help: log in with"));
    checks.check("a password gets a token that may push", || {
        site.sh(&format!("{push} {LOGIN}")).map(drop)
    });
    checks.check("anybody gets a token that may pull", || site.pulls("", &plugin));
    checks.check("so does a user whose credential helper has no login for the registry", || {
        site.pulls("HOME=/home/operator-1", &plugin)
    });
    Ok(())
}

/// A JSON web token that allows these actions on `site/public`.
fn token(site: &Site, actions: &[&str]) -> Result<String> {
    let certificate = site.sh("openssl x509 -in ca.crt -outform DER | base64 -w0")?;
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
    let header = json!({ "typ": "JWT", "alg": "RS256", "x5c": [certificate] });
    let access = json!([{ "type": "repository", "name": "site/public", "actions": actions }]);
    let claims = json!({ "iss": "site", "aud": "site", "nbf": now - 60, "exp": now + 3600, "access": access });
    let encode = |part: Value| BASE64_URL_SAFE_NO_PAD.encode(part.to_string());
    let signed = format!("{}.{}", encode(header), encode(claims));
    let sign = "openssl dgst -sha256 -sign ca.key | basenc --base64url -w0 | tr -d =";
    Ok(format!("{signed}.{}", site.sh(&format!("printf %s {signed} | {sign}"))?))
}
