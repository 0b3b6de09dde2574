//! One HTTP request at a time, with every limit on its time and size, and no redirects.

use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Duration;

use rustls::CertificateError;
use serde_json::Value;
use ureq::http::{self, HeaderName, Method, StatusCode, header};
use ureq::{Agent, Body, SendBody, Timeout};
use url::Url;

use crate::error::{Error, quoted};
use crate::reference::Reference;
use crate::{proxy, tls};

/// Ends a transfer that never stalls, but only trickles.
const MAX_REQUEST_TIME: Duration = Duration::from_secs(30 * 60);
const MAX_ERROR_BODY: u64 = 64 << 10;
const CHUNK: usize = 64 << 10;

pub struct Options {
    /// Speak HTTP without TLS, and send credentials over it.
    pub plain_http: bool,
    /// Authorities to trust besides the machine's own.
    pub ca_file: Option<PathBuf>,
    /// How long a server may be silent.
    pub timeout: Duration,
}

#[derive(Clone)]
pub struct Request<'a> {
    pub method: Method,
    pub url: Url,
    /// The type of the body or, if there is no body, the types that are accepted.
    pub media_type: &'a str,
    pub body: &'a [u8],
    /// Is told how many bytes of the body have been sent.
    pub on_sent: &'a dyn Fn(u64),
}

impl Request<'_> {
    pub fn new(method: Method, url: Url) -> Self {
        Self { method, url, media_type: "*/*", body: &[], on_sent: &|_| {} }
    }

    pub fn is_read(&self) -> bool {
        self.method == Method::GET || self.method == Method::HEAD
    }
}

pub struct Transport {
    agent: Agent,
    timeout: Duration,
    plain_http: bool,
    registry_is_local: bool,
}

impl Transport {
    pub fn new(reference: &Reference, options: &Options) -> Result<Self, Error> {
        let timeout = Some(options.timeout);
        let config = Agent::config_builder()
            .user_agent(concat!("hostler/", env!("CARGO_PKG_VERSION")))
            .tls_config(tls::config(reference.registry(), options.ca_file.as_deref())?)
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_read(timeout)
            .timeout_per_write(timeout)
            .timeout_global(Some(MAX_REQUEST_TIME));
        Ok(Self {
            agent: config.build().new_agent(),
            timeout: options.timeout,
            plain_http: options.plain_http,
            registry_is_local: proxy::is_loopback(&reference.url(false)),
        })
    }

    /// Every URL passes through here, also those that a registry names.
    fn check(&self, url: &Url) -> Result<(), Error> {
        let stays_local = self.registry_is_local && proxy::is_loopback(url);
        match url.scheme() {
            "https" => Ok(()),
            "http" if self.plain_http || stays_local => Ok(()),
            "http" => Err(Error::Downgrade(server(url))),
            other => Err(Error::Protocol(format!("it points to a {} URL", quoted(other)))),
        }
    }

    pub fn send(&self, request: &Request, authorization: Option<&str>) -> Result<Response, Error> {
        let url = &request.url;
        self.check(url)?;
        let proxy = proxy::for_url(url, |name| std::env::var(name).ok())?;
        let server = match &proxy {
            Some(proxy) => format!("{} (through the proxy {})", server(url), proxy.host()),
            None => server(url),
        };
        let mut head = http::Request::builder().method(&request.method).uri(url.as_str());
        if let Some(authorization) = authorization {
            head = head.header(header::AUTHORIZATION, authorization);
        }
        if request.is_read() {
            head = head.header(header::ACCEPT, request.media_type);
        } else {
            head = head.header(header::CONTENT_TYPE, request.media_type);
            head = head.header(header::CONTENT_LENGTH, request.body.len());
        }
        let head = head.body(()).map_err(|error| Error::Protocol(quoted(&error.to_string())))?;
        let head = self.agent.configure_request(head).proxy(proxy).build();
        let answered = if request.is_read() {
            self.agent.run(head)
        } else {
            let mut upload = Upload { request, sent: 0 };
            let body = SendBody::from_reader(&mut upload);
            self.agent.run(head.map(|()| body))
        };
        match answered {
            Ok(http) => Ok(Response { http, url: url.clone(), server, timeout: self.timeout }),
            Err(error) => Err(explain(error, server, self.timeout)),
        }
    }
}

struct Upload<'a> {
    request: &'a Request<'a>,
    sent: usize,
}

impl Read for Upload<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (&self.request.body[self.sent..]).read(buffer)?;
        self.sent += count;
        (self.request.on_sent)(self.sent as u64);
        Ok(count)
    }
}

pub struct Response {
    http: http::Response<Body>,
    pub url: Url,
    server: String,
    timeout: Duration,
}

impl Response {
    pub fn status(&self) -> StatusCode {
        self.http.status()
    }

    pub fn headers(&self, name: HeaderName) -> impl Iterator<Item = &str> {
        self.http.headers().get_all(name).into_iter().filter_map(|value| value.to_str().ok())
    }

    pub fn location(&self) -> Result<Url, Error> {
        let location = self.headers(header::LOCATION).find_map(|it| self.url.join(it).ok());
        location.ok_or_else(|| Error::Protocol(format!("{} has no location", self.status())))
    }

    /// Reads the body, and stops as soon as it is known to be longer than `limit`.
    pub fn read(
        self,
        what: &'static str,
        limit: u64,
        on_received: &dyn Fn(u64),
    ) -> Result<Vec<u8>, Error> {
        let body = self.http.into_body();
        if body.content_length().is_some_and(|length| length > limit) {
            return Err(Error::TooLarge { what, limit });
        }
        let mut reader = body.into_reader();
        let (mut bytes, mut chunk) = (Vec::new(), vec![0; CHUNK]);
        loop {
            let received = bytes.len() as u64;
            on_received(received);
            match reader.read(&mut chunk).map_err(ureq::Error::from) {
                Ok(0) => return Ok(bytes),
                Ok(count) if received + count as u64 > limit => {
                    return Err(Error::TooLarge { what, limit });
                }
                Ok(count) => bytes.extend_from_slice(&chunk[..count]),
                Err(ureq::Error::Io(_)) => return Err(Error::CutOff { what, received }),
                Err(error) => return Err(explain(error, self.server, self.timeout)),
            }
        }
    }

    /// The status, and the reason that the body gives.
    pub fn complaint(self) -> String {
        let status = self.status();
        let body = self.read("error", MAX_ERROR_BODY, &|_| {}).unwrap_or_default();
        let body = serde_json::from_slice::<Value>(&body).unwrap_or_default();
        let reasons = [&body["errors"][0]["message"], &body["details"], &body["error"]];
        match reasons.into_iter().find_map(Value::as_str) {
            Some(reason) => format!("{status} ({})", quoted(reason)),
            None => status.to_string(),
        }
    }

    pub fn successful(self) -> Result<Self, Error> {
        if self.status().is_success() {
            return Ok(self);
        }
        Err(Error::Refused { server: self.server.clone(), said: self.complaint() })
    }
}

fn server(url: &Url) -> String {
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    quoted(&format!("{}{port}", url.host_str().unwrap_or_default()))
}

fn explain(error: ureq::Error, server: String, timeout: Duration) -> Error {
    let tls = match &error {
        ureq::Error::Rustls(tls) => Some(tls),
        ureq::Error::Io(io) => io.get_ref().and_then(|inner| inner.downcast_ref()),
        _ => None,
    };
    match (&error, tls) {
        (_, Some(rustls::Error::InvalidMessage(_))) => Error::NoTls(server),
        (_, Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer))) => {
            Error::UnknownAuthority(server)
        }
        (_, Some(rustls::Error::InvalidCertificate(CertificateError::Other(why)))) => {
            Error::MalformedCertificate { server, why: quoted(&why.to_string()) }
        }
        (ureq::Error::Timeout(Timeout::Global), _) => {
            Error::TooSlow { server, limit: MAX_REQUEST_TIME }
        }
        (ureq::Error::Timeout(_), _) => Error::Stalled { server, timeout },
        (ureq::Error::Io(io), _) => Error::Unreachable { server, why: quoted(&io.to_string()) },
        _ => Error::Unreachable { server, why: quoted(&error.to_string()) },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_needs_the_flag_unless_it_stays_on_this_machine() {
        for (registry, plain_http, url, is_allowed) in [
            ("a.test", false, "https://b.test", true),
            ("a.test", false, "http://a.test", false),
            ("a.test", false, "http://127.0.0.1", false),
            ("a.test", true, "http://b.test", true),
            ("a.test", true, "file:///a", false),
            ("localhost:5000", false, "http://127.0.0.1:5001", true),
            ("localhost:5000", false, "http://localhost.test", false),
        ] {
            let reference = format!("oci://{registry}/acme").parse().unwrap();
            let options = Options { plain_http, ca_file: None, timeout: Duration::from_secs(1) };
            let checked =
                Transport::new(&reference, &options).unwrap().check(&url.parse().unwrap());
            assert_eq!(checked.is_ok(), is_allowed, "{url} for {registry}");
        }
    }
}
