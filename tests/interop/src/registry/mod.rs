//! Pushing plugins to a real registry, and installing them from it, on a private network that has
//! only loopback.

mod access;
mod faults;
mod journey;
mod relays;
mod site;
mod transfers;

use anyhow::Result;

use crate::checks::Checks;
use site::Site;

type Group = fn(&mut Checks, &Site) -> Result<()>;

const NEEDS: &[(&str, &str)] = &[
    ("/usr/bin/openssl", "openssl"),
    ("/usr/bin/script", "bsdutils"),
    ("/usr/sbin/useradd", "passwd"),
    ("/bin/ip", "iproute2"),
    ("/usr/bin/clang", "clang"),
];
const GROUPS: [(&str, Group); 6] = [
    ("pushing and pulling", transfers::run),
    ("TLS and proxies", access::tls),
    ("passwords", access::passwords),
    ("tokens", access::tokens),
    ("downloads that fail", faults::run),
    ("a vendor, and then an operator", journey::run),
];

pub fn run() -> Result<()> {
    crate::require(&[NEEDS, crate::debian::NEEDS].concat())?;
    let site = Site::start()?;
    let mut checks = Checks::default();
    for (title, group) in GROUPS {
        checks.logged_group(title, || site.guest.log(), |checks| group(checks, &site));
    }
    drop(site);
    checks.finish()
}
