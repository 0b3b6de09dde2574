//! Why a push or a pull failed.

use std::path::PathBuf;
use std::time::Duration;

use hostler_core::excerpt;
use humantime::format_duration;

const MAX_QUOTED: usize = 300;

/// Text that came from a registry has been through [`quoted`]. A `server` is a host and a port,
/// never a URL, because the query of a URL may hold a secret.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}\n  help: write oci://REGISTRY/REPOSITORY:TAG, or @sha256:DIGEST in place of :TAG")]
    Reference(String),
    #[error("cannot use {}: {why}", path.display())]
    File { path: PathBuf, why: String },
    #[error("{0} does not hold the URL of a proxy, such as http://proxy.example.com:3128")]
    Proxy(String),
    #[error("cannot reach {server}: {why}")]
    Unreachable { server: String, why: String },
    #[error("{0} does not speak TLS\n  help: if you trust the network, pass --plain-http")]
    NoTls(String),
    #[error(
        "the certificate of {0} is from an authority that this machine does not trust\n  \
         help: pass the authority's certificate with --ca-file"
    )]
    UnknownAuthority(String),
    #[error(
        "the certificate of {server} is malformed: {why}\n  \
         help: a server's certificate, even a self-signed one, needs basicConstraints=CA:FALSE"
    )]
    MalformedCertificate { server: String, why: String },
    #[error(
        "the registry points to {0} without TLS\n  \
         help: if you trust the network, pass --plain-http"
    )]
    Downgrade(String),
    #[error(
        "{server} was silent for {}\n  help: try again, or pass a longer --timeout",
        format_duration(*timeout)
    )]
    Stalled { server: String, timeout: Duration },
    #[error("{server} did not finish one request in {}", format_duration(*limit))]
    TooSlow { server: String, limit: Duration },
    #[error(
        "{registry} wants a login for this, or has no such repository: {said}\n  \
         help: log in with docker, podman or oras, or pass --username and --password-file"
    )]
    NoCredentials { registry: String, said: String },
    #[error("{registry} refused the credentials from {origin}: {said}")]
    Denied { registry: String, origin: String, said: String },
    #[error("{server} answered {said}")]
    Refused { server: String, said: String },
    #[error("the repository has nothing named {name}{hint}")]
    NotFound { name: String, hint: String },
    #[error(
        "that is the digest of a file, but a reference takes the digest of a manifest\n  \
         help: name a tag instead, and give this digest to `plugin install --sha256`"
    )]
    DigestOfFile,
    #[error("the registry's answer makes no sense: {0}")]
    Protocol(String),
    #[error("it is not a WebAssembly component: {0}")]
    NotAComponent(String),
    #[error("the {what} is larger than the limit of {} MiB", limit >> 20)]
    TooLarge { what: &'static str, limit: u64 },
    #[error("the registry sent more than the {0} bytes that its manifest gives as the size")]
    Overlong(u64),
    #[error("the download of the {what} was cut off after {received} bytes\n  help: try again")]
    CutOff { what: &'static str, received: u64 },
    #[error("the {what} that the registry sent has the digest {found}, not {expected}")]
    WrongDigest { what: &'static str, found: String, expected: String },
}

/// Makes somebody else's text short, one line long and safe on a terminal.
pub fn quoted(text: &str) -> String {
    excerpt(text.trim(), MAX_QUOTED)
}
