//! Requests to one repository: logs in when asked to, and follows redirects.

use std::cell::OnceCell;

use ureq::http::{Method, StatusCode};
use url::Url;

use crate::auth::{self, Challenge, Login};
use crate::credentials::{Credentials, Lookup};
use crate::error::Error;
use crate::proxy::is_loopback;
use crate::reference::Reference;
use crate::transport::{Options, Request, Response, Transport};

const MAX_REDIRECTS: usize = 10;

pub struct Session<'a> {
    transport: Transport,
    registry: &'a str,
    /// The repository's folder in the API.
    base: Url,
    scope: String,
    lookup: Lookup<'a>,
    credentials: OnceCell<Option<Credentials>>,
    authorization: Option<String>,
}

impl<'a> Session<'a> {
    /// `actions` is what a token is asked for, such as `pull,push`.
    pub fn open(
        reference: &'a Reference,
        options: &Options,
        lookup: Lookup<'a>,
        actions: &str,
    ) -> Result<Self, Error> {
        let transport = Transport::new(reference, options)?;
        let mut base = reference.url(options.plain_http);
        // A registry on this machine rarely has a certificate, and needs none.
        if !options.plain_http && is_loopback(&base) {
            match transport.send(&Request::new(Method::GET, join(&base, "/v2/")?), None) {
                Err(Error::NoTls(_)) => base = reference.url(true),
                probed => drop(probed?),
            }
        }
        Ok(Self {
            transport,
            registry: reference.registry(),
            base,
            scope: format!("repository:{}:{actions}", reference.repository()),
            lookup,
            credentials: OnceCell::new(),
            authorization: None,
        })
    }

    pub fn url(&self, path: &str) -> Result<Url, Error> {
        join(&self.base, path)
    }

    pub fn send(&mut self, request: &Request) -> Result<Response, Error> {
        let mut response = self.follow(request)?;
        // This also replaces a token that has expired.
        if response.status() == StatusCode::UNAUTHORIZED && self.is_registry(&response.url) {
            match self.log_in(response)? {
                Login::Authorized(authorization) => self.authorization = Some(authorization),
                Login::Refused(refusal) => return Err(self.denied(*refusal)),
            }
            response = self.follow(request)?;
        }
        if matches!(response.status().as_u16(), 401 | 403) && self.is_registry(&response.url) {
            return Err(self.denied(response));
        }
        Ok(response)
    }

    /// Only the registry's own scheme, host and port get its credentials, or may ask for them.
    fn is_registry(&self, url: &Url) -> bool {
        url.origin() == self.base.origin()
    }

    fn follow(&self, request: &Request) -> Result<Response, Error> {
        let mut request = request.clone();
        for _ in 0..=MAX_REDIRECTS {
            let authorization =
                if self.is_registry(&request.url) { self.authorization.as_deref() } else { None };
            let response = self.transport.send(&request, authorization)?;
            match response.status().as_u16() {
                307 | 308 => request.url = response.location()?,
                301..=303 if request.is_read() => request.url = response.location()?,
                _ => return Ok(response),
            }
        }
        Err(Error::Protocol(format!("it redirects more than {MAX_REDIRECTS} times")))
    }

    fn log_in(&self, response: Response) -> Result<Login, Error> {
        if self.credentials.get().is_none() {
            let found = (self.lookup)()?;
            self.credentials.get_or_init(|| found);
        }
        let secret = self.credentials().map(|credentials| &credentials.secret);
        match (Challenge::of(&response), auth::basic(secret)) {
            (Some(Challenge::Bearer(service)), _) => {
                auth::fetch_token(&self.transport, service, &self.scope, secret)
            }
            (Some(Challenge::Basic), Some(basic)) => Ok(Login::Authorized(basic)),
            _ => Ok(Login::Refused(response.into())),
        }
    }

    fn credentials(&self) -> Option<&Credentials> {
        self.credentials.get()?.as_ref()
    }

    fn denied(&self, response: Response) -> Error {
        let (registry, said) = (self.registry.into(), response.complaint());
        match self.credentials() {
            Some(credentials) => {
                Error::Denied { registry, origin: credentials.origin.clone(), said }
            }
            None => Error::NoCredentials { registry, said },
        }
    }
}

fn join(base: &Url, path: &str) -> Result<Url, Error> {
    base.join(path).map_err(|error| Error::Reference(error.to_string()))
}
