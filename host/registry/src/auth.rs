//! Answers a registry's challenge with a password, or with a token from the service that it names.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http_auth::{ChallengeParser, ChallengeRef};
use serde_json::Value;
use ureq::http::{Method, header};
use url::{Url, form_urlencoded};

use crate::credentials::Secret;
use crate::error::Error;
use crate::transport::{Request, Response, Transport};

const MAX_TOKEN_ANSWER: u64 = 1 << 20;

pub enum Challenge {
    Basic,
    Bearer(TokenService),
}

pub struct TokenService {
    realm: Url,
    service: Option<String>,
    /// What the registry says that the request needs.
    scope: Option<String>,
}

/// How an attempt to log in ended.
pub enum Login {
    /// The value of the header `Authorization`.
    Authorized(String),
    Refused(Box<Response>),
}

impl Challenge {
    /// The best challenge of a response. A token is preferred, because it needs no account.
    pub fn of(response: &Response) -> Option<Self> {
        let headers = response.headers(header::WWW_AUTHENTICATE);
        let offered = Vec::from_iter(headers.flat_map(ChallengeParser::new).flatten());
        let find = |scheme| offered.iter().find(|it| it.scheme.eq_ignore_ascii_case(scheme));
        let bearer = find("bearer").and_then(|challenge| {
            let realm = response.url.join(&parameter(challenge, "realm")?).ok()?;
            let (service, scope) = (parameter(challenge, "service"), parameter(challenge, "scope"));
            Some(Self::Bearer(TokenService { realm, service, scope }))
        });
        bearer.or(find("basic").map(|_| Self::Basic))
    }
}

fn parameter(challenge: &ChallengeRef, name: &str) -> Option<String> {
    let (_, value) = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
    Some(value.to_unescaped())
}

pub fn basic(secret: Option<&Secret>) -> Option<String> {
    let Secret::Password { username, password } = secret? else { return None };
    Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{password}"))))
}

/// A redirect is not followed, so the secret goes only to the service that the registry named.
pub fn fetch_token(
    transport: &Transport,
    TokenService { mut realm, service, scope }: TokenService,
    wanted: &str,
    secret: Option<&Secret>,
) -> Result<Login, Error> {
    let service = service.iter().map(|service| ("service", service));
    let mut scopes = Vec::from_iter(scope.iter().flat_map(|scope| scope.split(' ')));
    if !scopes.contains(&wanted) {
        scopes.push(wanted);
    }
    let response = if let Some(Secret::IdentityToken(token)) = secret {
        let grant =
            [("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", "hostler")];
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.extend_pairs(service).append_pair("scope", &scopes.join(" "));
        let form = form.extend_pairs(grant).finish();
        let media_type = "application/x-www-form-urlencoded";
        let post = Request::new(Method::POST, realm);
        transport.send(&Request { media_type, body: form.as_bytes(), ..post }, None)?
    } else {
        let scopes = scopes.iter().map(|scope| ("scope", scope));
        realm.query_pairs_mut().extend_pairs(service).extend_pairs(scopes);
        transport.send(&Request::new(Method::GET, realm), basic(secret).as_deref())?
    };
    if matches!(response.status().as_u16(), 400 | 401 | 403) {
        return Ok(Login::Refused(response.into()));
    }
    let answer = response.successful()?.read("token", MAX_TOKEN_ANSWER, &|_| {})?;
    let answer = serde_json::from_slice::<Value>(&answer).unwrap_or_default();
    let mut tokens = ["token", "access_token"].into_iter().filter_map(|key| answer[key].as_str());
    match tokens.find(|token| !token.is_empty()) {
        Some(token) => Ok(Login::Authorized(format!("Bearer {token}"))),
        None => Err(Error::Protocol("its token service gave no token".into())),
    }
}
