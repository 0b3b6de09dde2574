//! Pulling and pushing, as the OCI distribution specification describes them.

use serde::Deserialize;
use ureq::http::{HeaderName, Method, StatusCode};

use crate::artifact::{self, Component, MANIFEST_TYPE};
use crate::credentials::Lookup;
use crate::digest::Digest;
use crate::error::{Error, quoted};
use crate::reference::Reference;
use crate::session::Session;
use crate::transport::{Options, Request, Response};

const MAX_MANIFEST: u64 = 4 << 20;
const MAX_TAGS_SHOWN: usize = 10;
/// Images and indexes are asked for too. Otherwise a registry says that they do not exist.
const ACCEPTED: &str = "application/vnd.oci.image.manifest.v1+json, \
    application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.docker.distribution.manifest.list.v2+json";
const BLOB_TYPE: &str = "application/octet-stream";

/// Is told how many bytes of the component have been transferred, and how many it has.
pub type Progress<'a> = &'a dyn Fn(u64, u64);

pub struct Client<'a> {
    pub reference: &'a Reference,
    pub options: &'a Options,
    /// Is called only if the registry asks for a login, and at most once.
    pub credentials: Lookup<'a>,
}

pub struct Pulled {
    pub bytes: Vec<u8>,
    /// The digest of the manifest, which a reference names after its `@`.
    pub digest: Digest,
}

impl Client<'_> {
    /// Downloads a component of at most `limit` bytes into memory, and checks its digest.
    pub fn pull(&self, limit: u64, progress: Progress) -> Result<Pulled, Error> {
        let mut session = Session::open(self.reference, self.options, self.credentials, "pull")?;
        let manifest = self.manifest(&mut session)?;
        let layer = artifact::component_layer(&manifest)?;
        if layer.size > limit {
            return Err(Error::TooLarge { what: "plugin", limit });
        }
        let request = Request::new(Method::GET, session.url(&format!("blobs/{}", layer.digest))?);
        let response = session.send(&request)?.successful()?;
        let bytes = match response.read("plugin", layer.size, &|done| progress(done, layer.size)) {
            Err(Error::TooLarge { .. }) => return Err(Error::Overlong(layer.size)),
            read => read?,
        };
        if (bytes.len() as u64) < layer.size {
            return Err(Error::CutOff { what: "plugin", received: bytes.len() as u64 });
        }
        layer.digest.check("plugin", &bytes)?;
        Ok(Pulled { bytes, digest: Digest::of(&manifest) })
    }

    /// Uploads a component, and returns the digest of its manifest. The tag moves last.
    pub fn push(&self, component: &Component, progress: Progress) -> Result<Digest, Error> {
        let config = component.config()?;
        let manifest = component.manifest(&config);
        let mut session =
            Session::open(self.reference, self.options, self.credentials, "pull,push")?;
        upload(&mut session, &config, &|_| {})?;
        let size = component.bytes.len() as u64;
        upload(&mut session, component.bytes, &|done| progress(done, size))?;
        let put = Request::new(Method::PUT, session.url(&format!("manifests/{}", self.tag()))?);
        let put = Request { media_type: MANIFEST_TYPE, body: &manifest, ..put };
        let (digest, stored) = (Digest::of(&manifest), session.send(&put)?.successful()?);
        if stated_digest(&stored).is_some_and(|stated| stated != digest) {
            return Err(Error::Protocol("it stored another manifest than it was sent".into()));
        }
        Ok(digest)
    }

    fn tag(&self) -> &str {
        self.reference.tag().unwrap_or("latest")
    }

    fn manifest(&self, session: &mut Session) -> Result<Vec<u8>, Error> {
        let wanted = self.reference.digest();
        let name = wanted.map_or_else(|| self.tag().into(), Digest::to_string);
        let get = Request::new(Method::GET, session.url(&format!("manifests/{name}"))?);
        let response = session.send(&Request { media_type: ACCEPTED, ..get })?;
        // Some registries fail, instead of answering 404, when they read a blob as a manifest.
        if matches!(response.status().as_u16(), 400 | 404 | 500)
            && wanted.is_some_and(|digest| has_blob(session, digest).unwrap_or(false))
        {
            return Err(Error::DigestOfFile);
        }
        if response.status() == StatusCode::NOT_FOUND {
            let hint = tags(session).map(|tags| format!("\n  help: {tags}")).unwrap_or_default();
            return Err(Error::NotFound { name, hint });
        }
        let expected = wanted.cloned().or(stated_digest(&response));
        let manifest = response.successful()?.read("manifest", MAX_MANIFEST, &|_| {})?;
        expected.iter().try_for_each(|digest| digest.check("manifest", &manifest))?;
        Ok(manifest)
    }
}

fn stated_digest(response: &Response) -> Option<Digest> {
    let stated = response.headers(HeaderName::from_static("docker-content-digest")).next()?;
    stated.to_owned().try_into().ok()
}

/// Names some of the repository's tags, if the registry lists them.
fn tags(session: &mut Session) -> Option<String> {
    #[derive(Deserialize)]
    struct List {
        tags: Vec<String>,
    }
    let response = session.send(&Request::new(Method::GET, session.url("tags/list").ok()?)).ok()?;
    let list = response.successful().ok()?.read("list of tags", MAX_MANIFEST, &|_| {}).ok()?;
    let mut tags = serde_json::from_slice::<List>(&list).ok()?.tags;
    tags.sort();
    let last = &tags[tags.len().saturating_sub(MAX_TAGS_SHOWN)..];
    (!last.is_empty())
        .then(|| format!("the repository's tags include {}", quoted(&last.join(", "))))
}

fn has_blob(session: &mut Session, digest: &Digest) -> Result<bool, Error> {
    let head = Request::new(Method::HEAD, session.url(&format!("blobs/{digest}"))?);
    Ok(session.send(&head)?.status().is_success())
}

fn upload(session: &mut Session, blob: &[u8], on_sent: &dyn Fn(u64)) -> Result<(), Error> {
    let digest = Digest::of(blob);
    // The answer to HEAD has no body, so a refusal is left to the next request, which says why.
    match has_blob(session, &digest) {
        Ok(true) => return Ok(()),
        Ok(false) | Err(Error::Denied { .. } | Error::NoCredentials { .. }) => {}
        Err(error) => return Err(error),
    }
    let post = Request::new(Method::POST, session.url("blobs/uploads/")?);
    let mut url =
        session.send(&Request { media_type: BLOB_TYPE, ..post })?.successful()?.location()?;
    url.query_pairs_mut().append_pair("digest", &digest.to_string());
    let put = Request { method: Method::PUT, url, media_type: BLOB_TYPE, body: blob, on_sent };
    session.send(&put)?.successful().map(drop)
}
