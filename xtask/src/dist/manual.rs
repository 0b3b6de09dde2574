//! Copies the manual, and the files that it names, so that its links work outside a checkout.
//!
//! The copy has the contents of `docs/` at its top, and the other files beside them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// These are copied whole, because commands in the manual name their files too.
const FOLDERS: [&str; 3] = ["docs", "examples", "wit"];
/// What building or running an example leaves behind.
const LEFT_OUT: [&str; 3] = ["build", "target", "__pycache__"];

pub fn copy(checkout: &Path, to: &Path) -> Result<()> {
    let (mut pending, mut seen) = (Vec::from(FOLDERS.map(PathBuf::from)), BTreeSet::new());
    while let Some(path) = pending.pop() {
        let (source, copy) = (checkout.join(&path), to.join(packed(&path)));
        if !seen.insert(path.clone()) {
            continue;
        }
        if source.is_dir() {
            for entry in fs::read_dir(&source)? {
                let name = entry?.file_name().to_string_lossy().into_owned();
                if !name.starts_with('.') && !LEFT_OUT.contains(&&*name) {
                    pending.push(path.join(name));
                }
            }
            continue;
        }
        ensure!(!copy.exists(), "the package has another file in place of {}", path.display());
        fs::create_dir_all(copy.parent().unwrap_or(to))?;
        if path.extension().is_some_and(|it| it == "md") {
            let text = fs::read_to_string(&source)?;
            fs::write(copy, relinked(checkout, &path, &text, &mut pending))?;
        } else {
            fs::copy(&source, copy).with_context(|| format!("cannot copy {}", path.display()))?;
        }
    }
    Ok(())
}

fn packed(path: &Path) -> &Path {
    path.strip_prefix("docs").unwrap_or(path)
}

/// Rewrites the links that lead into or out of `docs/`, and adds each link's file to `linked`.
fn relinked(checkout: &Path, page: &Path, text: &str, linked: &mut Vec<PathBuf>) -> String {
    let mut parts = text.split("](");
    let mut rewritten = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (link, rest) = part.split_at(part.find([')', '#']).unwrap_or(0));
        let mut link = link.to_owned();
        if let Some(file) = destination(page, &link).filter(|it| checkout.join(it).exists()) {
            if page.starts_with("docs") != file.starts_with("docs") {
                let up = "../".repeat(packed(page).components().count() - 1);
                link = format!("{up}{}", packed(&file).display());
            }
            linked.push(file);
        }
        rewritten.extend(["](", &link, rest]);
    }
    rewritten
}

/// Returns the path in the checkout to which a page's link leads, unless it is an anchor alone.
fn destination(page: &Path, link: &str) -> Option<PathBuf> {
    let mut path = page.parent()?.to_owned();
    for step in Path::new(link).components() {
        match step {
            Component::Normal(name) => path.push(name),
            Component::ParentDir if path.pop() => {}
            Component::CurDir => {}
            _ => return None,
        }
    }
    (!link.is_empty() && path != Path::new("")).then_some(path)
}

#[cfg(test)]
mod tests {
    use hostler_test_support::workspace;

    use super::*;

    #[test]
    fn copy_has_the_examples_and_every_link_leads_to_a_file_in_it() {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().canonicalize().unwrap().join("doc/hostler");
        copy(workspace(), &top).unwrap();
        for file in ["examples/jupyter/gpu/kernel.json", "wit/types.wit", "reference/api.md"] {
            assert!(top.join(file).is_file(), "{file}");
        }
        let (mut pending, mut links) = (vec![top.clone()], 0);
        while let Some(path) = pending.pop() {
            if path.is_dir() {
                pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
            } else if path.extension().is_some_and(|it| it == "md") {
                for part in fs::read_to_string(&path).unwrap().split("](").skip(1) {
                    let link = part.split([')', '#']).next().unwrap();
                    let file = path.parent().unwrap().join(link).canonicalize();
                    let is_inside = file.is_ok_and(|file| file.starts_with(&top));
                    assert!(is_inside || link.contains("://"), "{}: {link}", path.display());
                    links += 1;
                }
            }
        }
        assert!(links > 100);
    }
}
