//! Chooses the proxy for a URL from the usual variables.
//!
//! The HTTP client's own choice ignores the URL's scheme, and its `NO_PROXY` covers neither
//! subdomains nor networks.

use std::net::IpAddr;

use ipnet::IpNet;
use ureq::Proxy;
use url::{Host, Url};

use crate::error::Error;

pub fn is_loopback(url: &Url) -> bool {
    url.host_str() == Some("localhost") || address(url).is_some_and(|it| it.is_loopback())
}

fn address(url: &Url) -> Option<IpAddr> {
    match url.host()? {
        Host::Domain(_) => None,
        Host::Ipv4(address) => Some(address.into()),
        Host::Ipv6(address) => Some(address.into()),
    }
}

pub fn for_url(
    url: &Url,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<Proxy>, Error> {
    let lookup = |name: String| {
        let spellings = [name.to_uppercase(), name];
        let mut set = spellings.into_iter().filter_map(|name| Some((variable(&name)?, name)));
        set.find(|(value, _)| !value.trim().is_empty())
    };
    let (exempt, _) = lookup("no_proxy".into()).unwrap_or_default();
    // Plain HTTP to loopback may carry credentials, so it must not leave the machine.
    if is_loopback(url) || exempt.split([',', ' ']).any(|entry| covers(entry, url)) {
        return Ok(None);
    }
    let chosen = lookup(format!("{}_proxy", url.scheme())).or_else(|| lookup("all_proxy".into()));
    chosen.map(|(value, name)| Proxy::new(value.trim()).or(Err(Error::Proxy(name)))).transpose()
}

fn covers(entry: &str, url: &Url) -> bool {
    if let Ok(network) = entry.parse::<IpNet>().or(entry.parse::<IpAddr>().map(IpNet::from)) {
        return address(url).is_some_and(|address| network.contains(&address));
    }
    let domain = entry.trim_start_matches(['*', '.']).to_ascii_lowercase();
    let host = format!(".{}", url.host_str().unwrap_or_default());
    let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or_default());
    let is_below = |name: &String| !domain.is_empty() && name.ends_with(&format!(".{domain}"));
    entry == "*" || [host, with_port].iter().any(is_below)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(url: &str, variables: &[(&str, &str)]) -> Result<Option<String>, Error> {
        let variable = |name: &str| Some(variables.iter().find(|it| it.0 == name)?.1.to_owned());
        Ok(for_url(&url.parse().unwrap(), variable)?.map(|proxy| proxy.host().into()))
    }

    #[test]
    fn scheme_chooses_the_variable_and_loopback_has_no_proxy() {
        let variables = [("https_proxy", "tls:1"), ("HTTPS_PROXY", ""), ("ALL_PROXY", "all:1")];
        assert_eq!(chosen("https://a.test", &variables).unwrap().unwrap(), "tls");
        assert_eq!(chosen("http://a.test", &variables).unwrap().unwrap(), "all");
        for url in ["http://localhost:5000", "https://127.0.0.2", "http://[::1]"] {
            assert_eq!(chosen(url, &variables).unwrap(), None);
        }
        let error = chosen("https://a.test", &[("HTTPS_PROXY", "ftp://ann:secret@a")]).unwrap_err();
        assert!(error.to_string().starts_with("HTTPS_PROXY does not hold"));
    }

    #[test]
    fn no_proxy_covers_subdomains_ports_and_networks() {
        let exempt = ("no_proxy", "a.test, .b.test,c.test:5000,10.0.0.0/8,fd00::1,");
        for (host, is_direct) in [
            ("a.test", true),
            ("x.a.test", true),
            ("xa.test", false),
            ("x.b.test", true),
            ("c.test:5000", true),
            ("c.test", false),
            ("10.1.2.3", true),
            ("192.0.2.1", false),
            ("[fd00::1]", true),
        ] {
            let proxy = chosen(&format!("https://{host}"), &[exempt, ("HTTPS_PROXY", "p:1")]);
            assert_eq!(proxy.unwrap().is_none(), is_direct, "{host}");
        }
    }
}
