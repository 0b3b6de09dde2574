//! The certificate authorities that are trusted for a registry.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use ureq::tls::{Certificate, TlsConfig};

use crate::error::Error;

/// Docker and podman keep a registry's own authorities in a folder that is named after it.
const REGISTRY_FOLDERS: [&str; 2] = ["/etc/containers/certs.d", "/etc/docker/certs.d"];
const MAX_FILE: u64 = 4 << 20;

pub fn config(registry: &str, ca_file: Option<&Path>) -> Result<TlsConfig, Error> {
    // A machine without authorities of its own can still reach a registry that has a private one.
    let mut roots = rustls_native_certs::load_native_certs().certs;
    for file in files_for(registry).chain(ca_file.map(Path::to_owned)) {
        roots.extend(read(&file).map_err(|why| Error::File { path: file, why })?);
    }
    let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned());
    // The other provider, which has post-quantum key exchange, would bring cmake into the build.
    #[allow(deprecated)]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = TlsConfig::builder().root_certs(roots.into());
    Ok(config.unversioned_rustls_crypto_provider(provider).build())
}

fn files_for(registry: &str) -> impl Iterator<Item = PathBuf> {
    let folders = REGISTRY_FOLDERS.map(|folder| fs::read_dir(Path::new(folder).join(registry)));
    let files = folders.into_iter().flatten().flatten().flatten().map(|entry| entry.path());
    files.filter(|file| file.extension().is_some_and(|it| it == "crt"))
}

fn read(file: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let mut pem = Vec::new();
    let read = File::open(file).and_then(|file| file.take(MAX_FILE).read_to_end(&mut pem));
    read.map_err(|error| error.to_string())?;
    let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem);
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err("it does not hold certificates in the PEM format".into()),
    }
}
