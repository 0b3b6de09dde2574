//! References such as `oci://registry.example.com/acme/plugin:1.2.0`.

use std::fmt;
use std::str::FromStr;

use url::Url;

use crate::digest::Digest;
use crate::error::{Error, quoted};

pub const SCHEME: &str = "oci://";
const DOCKER_HUB: [&str; 3] = ["docker.io", "index.docker.io", "registry-1.docker.io"];
const MAX_TAG: usize = 128;
const MAX_REPOSITORY: usize = 255;

/// The first part is always the registry. There is no default registry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    registry: String,
    repository: String,
    tag: Option<String>,
    digest: Option<Digest>,
    url: Url,
}

impl Reference {
    /// The host, with its port if one was given.
    pub fn registry(&self) -> &str {
        &self.registry
    }

    pub fn repository(&self) -> &str {
        &self.repository
    }

    pub fn tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    pub fn digest(&self) -> Option<&Digest> {
        self.digest.as_ref()
    }

    pub fn with_tag(self, tag: &str) -> Result<Self, Error> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
        let is_valid = (1..=MAX_TAG).contains(&tag.len())
            && tag.chars().all(is_allowed)
            && !tag.starts_with(['.', '-']);
        if !is_valid {
            let rule = format!("1 to {MAX_TAG} letters, digits and `_.-`, and no `.` or `-` first");
            return Err(Error::Reference(format!(
                "`{}` is not a tag, which has {rule}",
                quoted(tag)
            )));
        }
        Ok(Self { tag: Some(tag.into()), ..self })
    }

    pub fn with_digest(self, digest: Digest) -> Self {
        Self { digest: Some(digest), ..self }
    }

    pub(crate) fn is_docker_hub(&self) -> bool {
        DOCKER_HUB.contains(&self.registry.as_str())
    }

    /// The repository's folder in the registry's API, over HTTPS or plain HTTP.
    pub(crate) fn url(&self, plain_http: bool) -> Url {
        // Parsing drops a port that is the scheme's default, so the URL is made anew.
        let plain = Url::parse(&format!("http://{}{}", self.registry, self.url.path()));
        match plain {
            Ok(plain) if plain_http => plain,
            _ => self.url.clone(),
        }
    }
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |why: &str| Error::Reference(why.into());
        let rest = text.trim().strip_prefix(SCHEME);
        let rest = rest.ok_or_else(|| invalid("a reference starts with oci://"))?;
        let (registry, rest) = rest.split_once('/').unwrap_or((rest, ""));
        if registry.contains('@') && !rest.is_empty() {
            return Err(invalid("a reference cannot hold a user's name or a password"));
        }
        let (rest, digest) = split_off(rest, '@');
        let (repository, tag) = split_off(rest, ':');
        if repository.is_empty() {
            return Err(invalid("a reference names both a registry and a repository"));
        }
        if repository.len() > MAX_REPOSITORY || !repository.split('/').all(is_path_part) {
            return Err(invalid(&format!(
                "`{}` is not a repository, which has lower-case letters and digits, joined by `._-/`",
                quoted(repository)
            )));
        }
        let registry = registry.to_ascii_lowercase();
        let host = if DOCKER_HUB.contains(&registry.as_str()) { DOCKER_HUB[2] } else { &registry };
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-:[]".contains(c);
        let url = match Url::parse(&format!("https://{host}/v2/{repository}/")) {
            Ok(url) if !host.is_empty() && host.chars().all(is_allowed) => url,
            _ => return Err(invalid(&format!("`{}` is not a host and port", quoted(&registry)))),
        };
        let digest = digest.map(|it| Digest::try_from(it.to_owned())).transpose();
        let digest = digest.map_err(Error::Reference)?;
        let untagged = Self { registry, repository: repository.into(), tag: None, digest, url };
        match tag {
            Some(tag) => untagged.with_tag(tag),
            None => Ok(untagged),
        }
    }
}

fn split_off(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator).map_or((text, None), |(before, after)| (before, Some(after)))
}

fn is_path_part(part: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator = |run: &str| matches!(run, "." | "_" | "__") || run.chars().all(|c| c == '-');
    part.starts_with(is_plain) && part.ends_with(is_plain) && part.split(is_plain).all(is_separator)
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SCHEME}{}/{}", self.registry, self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

#[cfg(test)]
mod tests {
    use hostler_test_support::fuzz;

    use super::*;

    fn url(text: &str, plain_http: bool) -> String {
        text.parse::<Reference>().unwrap().url(plain_http).into()
    }

    #[test]
    fn reference_is_shown_as_it_was_written() {
        let digest = Digest::of(b"");
        for text in [
            "oci://localhost:5000/acme".to_owned(),
            "oci://[::1]:5000/a/b__c/d--e.f:1.2.0_build-3".into(),
            format!("oci://registry.example.com/acme@{digest}"),
            format!("oci://registry.example.com/acme:v1@{digest}"),
        ] {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn first_part_is_the_registry_even_without_a_dot() {
        assert_eq!(url("oci://acme/plugin:1", false), "https://acme/v2/plugin/");
        assert_eq!(url("oci://acme:443/plugin", true), "http://acme:443/v2/plugin/");
        assert_eq!(url("oci://docker.io/a/b", false), "https://registry-1.docker.io/v2/a/b/");
    }

    #[test]
    fn fuzzing_finds_no_reference_that_leaves_its_repository_or_reads_back_differently() {
        let pinned = format!("oci://[::1]:5000/acme:1.0@{}", Digest::of(b""));
        fuzz::run(&["oci://registry.example.com/acme/plugin", &pinned], |mutant| {
            let Ok(reference) = mutant.text().parse::<Reference>() else { return false };
            assert_eq!(reference.url(true).path(), format!("/v2/{}/", reference.repository));
            assert_eq!(reference.to_string().parse::<Reference>().unwrap(), reference);
            true
        });
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, said) in [
            ("localhost/acme:1", "starts with oci://"),
            ("oci://acme:1.0", "both a registry and a repository"),
            ("oci:///v2/acme", "is not a host"),
            ("oci://local?host/acme", "is not a host"),
            ("oci://localhost:port/acme", "is not a host"),
            ("oci://ann:secret@localhost/acme", "cannot hold a user's name or a password"),
            ("oci://localhost/Acme", "is not a repository"),
            ("oci://localhost/a/../b", "is not a repository"),
            ("oci://localhost/acme/", "is not a repository"),
            ("oci://localhost/acme:", "is not a tag"),
            ("oci://localhost/acme:1/../2", "is not a tag"),
            ("oci://localhost/acme@sha256:9f2c", "64 hex digits"),
        ] {
            let error = text.parse::<Reference>().unwrap_err().to_string();
            assert!(error.contains(said) && !error.contains("secret"), "{text}: {error}");
        }
    }
}
