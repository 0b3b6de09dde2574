//! Compares what two versions of a plugin ask for, and has the operator confirm.

use std::io::{self, Write};

use hostler_sandbox::Source;

use super::permit::Permit;
use crate::output;

pub struct Difference {
    /// The requests and interfaces that the operator has not seen in the old version.
    pub added: Vec<String>,
    dropped: Vec<String>,
}

impl Difference {
    pub fn between(old: &Source, new: &Source, permit: &Permit) -> Self {
        let [before, after] = [old, new].map(|it| it.manifest().capabilities.requests());
        let ungranted = new.manifest().capabilities.ungranted(&permit.grant);
        // The old version may have asked for something without ever being granted it.
        let mut added = Vec::from_iter(after.iter().filter_map(|request| {
            if ungranted.contains(request) {
                return Some(request.clone());
            }
            (!before.contains(request)).then(|| format!("{request}  (the grant covers it already)"))
        }));
        let mut dropped = Vec::from_iter(before.into_iter().filter(|it| !after.contains(it)));
        // An interface needs no grant, but decides when the daemon calls the plugin, and for what.
        let only_in = |one: &Source, other: &Source| {
            let extra = one.exports().iter().filter(|it| !other.exports().contains(it));
            Vec::from_iter(extra.map(|interface| format!("the interface {interface}")))
        };
        added.extend(only_in(new, old));
        if old.is_bundled() && !permit.replace_bundled {
            added.push("to run in place of the bundled plugin".into());
        }
        dropped.extend(only_in(old, new));
        Self { added, dropped }
    }

    pub fn describe(&self, old: &Source) -> String {
        let old = title(old);
        let mut lines = vec![if self.added.is_empty() {
            format!("Compared with {old}, it asks for nothing new.")
        } else {
            format!("Compared with {old}, these requests are new:")
        }];
        lines.extend(self.added.iter().map(|it| format!("  + {it}")));
        if !self.dropped.is_empty() {
            lines.push("It no longer asks for:".into());
            lines.extend(self.dropped.iter().map(|it| format!("  - {it}")));
        }
        output::lines(lines)
    }
}

/// Like `version 1.2`, or `the bundled version`.
pub fn title(source: &Source) -> String {
    if source.is_bundled() {
        "the bundled version".into()
    } else {
        format!("version {}", source.manifest().version)
    }
}

pub fn confirmed(question: &str) -> io::Result<bool> {
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    if io::stdin().read_line(&mut answer)? == 0 {
        io::stderr().write_all(b"\n")?;
    }
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

#[cfg(test)]
mod tests {
    use super::super::permit::tests::{acme, exporting, granting};
    use super::*;

    #[test]
    fn request_is_new_even_if_its_kind_is_not_or_a_broad_entry_covers_it() {
        let old = acme("1", "nvml = true\nread = ['/sys/a']\nrun.x = ['/bin/x', 'show']");
        let new = acme("2", "read = ['/sys/a', '/sys/b']\nrun.x = ['/bin/x', 'erase']");
        let difference = Difference::between(&old, &new, &granting(&["read:/sys/a", "run:x"]));
        let added = ["read:/sys/b", "run:/bin/x erase  (the grant covers it already)"];
        assert_eq!(difference.added, added);
        assert_eq!(difference.dropped, ["nvml", "run:/bin/x show"]);
    }

    #[test]
    fn interface_is_new_although_it_needs_no_grant() {
        let (old, new) = (exporting("health", "1", ""), exporting("recovery", "2", ""));
        let difference = Difference::between(&old, &new, &granting(&[]));
        assert_eq!(difference.added, ["the interface recovery"]);
        assert_eq!(difference.dropped, ["the interface health"]);
    }

    #[test]
    fn request_that_the_old_version_was_never_granted_is_new() {
        let [old, new] = ["1", "2"].map(|version| acme(version, "judge = true"));
        assert_eq!(Difference::between(&old, &new, &granting(&[])).added, ["judge"]);
        assert!(Difference::between(&old, &new, &granting(&["judge"])).added.is_empty());
    }
}
