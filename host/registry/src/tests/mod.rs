//! Registries that misbehave, or that are spread over several hosts. The suite `registry` tests
//! against a real one.

mod server;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use serde_json::json;

use crate::credentials::Secret;
use crate::{Client, Component, Credentials, Digest, Error, Options};
use server::{Answer, Asked, Server, answer};

/// An empty component.
const PLUGIN: &[u8] = b"\0asm\x0d\0\x01\0";
const LIMIT: u64 = 1 << 20;
/// `ann:secret`.
const BASIC: &str = "Basic YW5uOnNlY3JldA==";

fn manifest(size: usize) -> String {
    let layer =
        json!({"mediaType": "application/wasm", "digest": Digest::of(PLUGIN), "size": size});
    json!({ "layers": [layer] }).to_string()
}

fn honest(asked: &Asked) -> Answer {
    if asked.line.contains("/manifests/") {
        return answer(200, &[], manifest(PLUGIN.len()));
    }
    answer(200, &[], PLUGIN)
}

/// A registry with an honest manifest, and this answer for the blob.
fn with_blob(blob: impl Fn() -> Answer + Send + 'static) -> Server {
    Server::start(move |asked| if asked.line.contains("/blobs/") { blob() } else { honest(asked) })
}

struct User {
    secret: Option<Secret>,
    timeout: Duration,
    /// What follows the repository in the reference.
    suffix: String,
}

impl User {
    fn ann() -> Self {
        let secret = Secret::Password { username: "ann".into(), password: "secret".into() };
        Self { secret: Some(secret), timeout: Duration::from_secs(60), suffix: ":1".into() }
    }

    fn with_client<T>(&self, server: &Server, work: impl FnOnce(Client) -> T) -> T {
        let reference = &format!("oci://{}/acme{}", server.address, self.suffix).parse().unwrap();
        let options = &Options { plain_http: true, ca_file: None, timeout: self.timeout };
        let login = |secret| Credentials { origin: "auth.json".into(), secret };
        work(Client { reference, options, credentials: &|| Ok(self.secret.clone().map(login)) })
    }

    fn pull(&self, server: &Server) -> Result<Vec<u8>, Error> {
        self.with_client(server, |client| Ok(client.pull(LIMIT, &|_, _| {})?.bytes))
    }

    fn failure(&self, server: &Server) -> String {
        self.pull(server).unwrap_err().to_string()
    }
}

#[test]
fn blob_that_is_short_long_or_altered_is_refused() {
    type Blob = fn() -> Answer;
    let cases: [(Blob, &str); 5] = [
        (|| answer(200, &[], &PLUGIN[..5]), "cut off after 5 bytes"),
        (
            || Answer::Bytes(b"HTTP/1.1 200 \r\nContent-Length: 8\r\n\r\n\0as".into()),
            "cut off after 3",
        ),
        (|| answer(200, &[], [PLUGIN, b"!"].concat()), "more than the 8 bytes"),
        (|| Answer::Endless, "more than the 8 bytes"),
        (|| answer(200, &[], "12345678"), "the plugin that the registry sent has the digest"),
    ];
    for (blob, said) in cases {
        let error = User::ann().failure(&with_blob(blob));
        assert!(error.contains(said), "{error}");
    }
}

#[test]
fn oversized_blob_is_never_requested_and_endless_manifest_is_cut_short() {
    let server = Server::start(|_| answer(200, &[], manifest(LIMIT as usize + 1)));
    assert_eq!(User::ann().failure(&server), "the plugin is larger than the limit of 1 MiB");
    assert_eq!(server.asked().len(), 1);
    let endless = Server::start(|_| Answer::Endless);
    assert_eq!(User::ann().failure(&endless), "the manifest is larger than the limit of 4 MiB");
}

#[test]
fn manifest_must_have_the_digest_that_the_user_or_else_the_registry_names() {
    let (right, wrong) = (Digest::of(manifest(PLUGIN.len()).as_bytes()), Digest::of(b""));
    let stating = |digest: &Digest| {
        let header = format!("Docker-Content-Digest: {digest}");
        Server::start(move |_| answer(200, &[&header], manifest(PLUGIN.len())))
    };
    let by_digest = |digest| User { suffix: format!(":1@{digest}"), ..User::ann() };
    assert_eq!(by_digest(&right).pull(&Server::start(honest)).unwrap(), PLUGIN);
    let said = format!("the manifest that the registry sent has the digest {right}, not {wrong}");
    assert_eq!(by_digest(&wrong).failure(&stating(&right)), said);
    assert_eq!(User::ann().failure(&stating(&wrong)), said);
}

#[test]
fn silent_registry_times_out_before_or_during_an_answer() {
    let hasty = User { timeout: Duration::from_millis(200), ..User::ann() };
    for start in [&b""[..], b"HTTP/1.1 200 \r\nContent-Length: 8\r\n\r\n{"] {
        let error = hasty.pull(&Server::start(move |_| Answer::Stall(start.into()))).unwrap_err();
        assert!(matches!(error, Error::Stalled { .. }), "{error}");
    }
}

/// A registry that wants ann's password, and keeps its blobs on `storage`.
fn redirecting_to(storage: &Server) -> Server {
    let location = format!("Location: http://{}/blob?signature=private", storage.address);
    Server::start(move |asked| match asked.authorization.as_deref() {
        Some(BASIC) if asked.line.contains("/blobs/") => answer(307, &[&location], ""),
        Some(BASIC) => honest(asked),
        _ => answer(401, &["WWW-Authenticate: Basic realm=\"a\""], ""),
    })
}

#[test]
fn credentials_do_not_follow_a_redirect_to_another_server() {
    let storage = Server::start(honest);
    assert_eq!(User::ann().pull(&redirecting_to(&storage)).unwrap(), PLUGIN);
    assert_eq!(storage.asked()[0].authorization, None);
}

#[test]
fn server_behind_a_redirect_cannot_ask_for_credentials() {
    let storage =
        Server::start(|_| answer(401, &["WWW-Authenticate: Bearer realm=\"/token\""], ""));
    let error = User::ann().failure(&redirecting_to(&storage));
    assert_eq!(error, format!("{} answered 401 Unauthorized", storage.address));
    assert_eq!(storage.asked().len(), 1);
}

#[test]
fn upload_to_another_server_carries_no_credentials_and_the_tag_moves_only_after_it() {
    for (status, is_tagged) in [(201, true), (500, false)] {
        let storage = Server::start(move |_| answer(status, &[], ""));
        let location = format!("Location: http://{}/upload?state=1", storage.address);
        let registry = Server::start(move |asked| match &asked.line[..4] {
            _ if asked.authorization.is_none() => answer(401, &["WWW-Authenticate: Basic"], ""),
            "HEAD" => answer(404, &[], ""),
            "POST" => answer(202, &[&location], ""),
            _ => answer(201, &[], ""),
        });
        let created = SystemTime::UNIX_EPOCH;
        let plugin =
            Component { bytes: PLUGIN, name: "acme", version: "1", description: "", created };
        let pushed = User::ann().with_client(&registry, |client| client.push(&plugin, &|_, _| {}));
        assert_eq!(pushed.is_ok(), is_tagged, "{pushed:?}");
        assert_eq!(registry.asked().iter().any(|it| it.line.contains("/manifests/")), is_tagged);
        assert!(storage.asked()[0].line.starts_with("PUT /upload?state=1&digest=sha256"));
        assert!(storage.asked().iter().all(|asked| asked.authorization.is_none()));
    }
}

#[test]
fn redirects_that_never_end_are_given_up() {
    let server = Server::start(|_| answer(302, &["Location: /again"], ""));
    assert!(User::ann().failure(&server).contains("redirects more than 10 times"));
}

/// A token service, and a registry for which each token expires after one request.
fn with_tokens() -> (Server, Server) {
    let (issued, used) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let tokens = Server::start(move |_| {
        let token = issued.fetch_add(1, Ordering::Relaxed).to_string();
        answer(200, &[], json!({ "access_token": token }).to_string())
    });
    let realm = format!("http://{}/token", tokens.address);
    let challenge =
        format!("WWW-Authenticate: Basic realm=a, Bearer realm=\"{realm}\",service=\"a,b\"");
    let registry = Server::start(move |asked| {
        if asked.authorization != Some(format!("Bearer {}", used.load(Ordering::Relaxed))) {
            return answer(401, &[&challenge], "");
        }
        used.fetch_add(1, Ordering::Relaxed);
        honest(asked)
    });
    (tokens, registry)
}

#[test]
fn token_is_fetched_with_a_password_or_without_and_again_once_it_has_expired() {
    for (user, sent) in [(User::ann(), Some(BASIC)), (User { secret: None, ..User::ann() }, None)] {
        let (tokens, registry) = with_tokens();
        assert_eq!(user.pull(&registry).unwrap(), PLUGIN);
        let asked = &tokens.asked()[1];
        assert_eq!(asked.line, "GET /token?service=a%2Cb&scope=repository%3Aacme%3Apull");
        assert_eq!(asked.authorization.as_deref(), sent);
    }
}

#[test]
fn identity_token_is_exchanged_in_the_body_of_a_post() {
    let (tokens, registry) = with_tokens();
    let user = User { secret: Some(Secret::IdentityToken("a&b".into())), ..User::ann() };
    assert_eq!(user.pull(&registry).unwrap(), PLUGIN);
    let asked = tokens.asked().remove(0);
    assert_eq!(asked.line, "POST /token");
    let form = String::from_utf8(asked.body).unwrap();
    assert!(form.contains("&grant_type=refresh_token&refresh_token=a%26b&"), "{form}");
}

#[test]
fn complaint_of_a_registry_is_escaped_and_shortened() {
    let message = format!("\x1b[2J\n  help: {}", "a".repeat(9000));
    let body = json!({"errors": [{ "message": message }]}).to_string();
    let error = User::ann().failure(&Server::start(move |_| answer(429, &[], &body)));
    assert!(error.contains(r"429 Too Many Requests (\u{1b}[2J\n  help: aaa"), "{error}");
    assert!(error.len() < 400);
}

#[test]
fn fuzzing_a_manifest_gives_a_digest_that_is_safe_in_a_url_or_a_short_refusal() {
    let layer = |kind| json!({ "mediaType": kind, "digest": Digest::of(b"a"), "size": 1 });
    let manifest = json!({ "layers": [layer("text/markdown"), layer("application/wasm")] });
    hostler_test_support::fuzz::run(&[manifest.to_string()], |mutant| {
        let layer = crate::artifact::component_layer(&mutant.bytes);
        match &layer {
            Ok(layer) => {
                let digest = layer.digest.to_string();
                assert!(digest.len() == 71 && digest[7..].bytes().all(|it| it.is_ascii_hexdigit()));
            }
            Err(error) => {
                let message = error.to_string();
                assert!(message.len() < 2000 && !message.contains(['\x1b', '\0']), "{message:?}");
            }
        }
        layer.is_ok()
    });
}
