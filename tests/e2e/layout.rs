//! Keeps the layers of `docs/contributors/architecture.md`: which crate may depend on which, and no
//! import cycle among a crate's modules.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;
use syn::visit::{self, Visit};
use syn::{Attribute, ImplItemFn, Item, ItemMacro, ItemMod, ItemUse, UseTree};

/// Each crate under `host/` and those that it may depend on, all without the prefix `hostler-`.
const LAYERS: [(&str, &str); 16] = [
    ("core", ""),
    ("api", "core"),
    ("linux", "core"),
    ("registry", "core"),
    ("sandbox", "core linux"),
    ("sim", "core linux"),
    ("engine", "core linux sandbox sim"),
    ("batch", "core api linux engine"),
    ("cdi", "core api linux engine"),
    ("kubernetes", "core api linux engine cdi"),
    ("dra", "core api linux engine cdi kubernetes"),
    ("containers", "core api linux engine cdi"),
    ("yarn", "core api linux engine cdi"),
    ("slurm", "core api linux engine"),
    ("daemon", "core api linux sandbox sim engine batch cdi kubernetes dra containers yarn slurm"),
    ("hostler", "core api linux registry sandbox sim engine slurm daemon"),
];

#[derive(Deserialize)]
struct Workspace {
    workspace_root: PathBuf,
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    manifest_path: PathBuf,
    dependencies: Vec<Dependency>,
    targets: Vec<Target>,
}

#[derive(Deserialize)]
struct Dependency {
    name: String,
    kind: Option<String>,
    path: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Target {
    kind: Vec<String>,
    src_path: PathBuf,
}

impl Workspace {
    fn read() -> Self {
        let output = Command::new(env!("CARGO"))
            .args(["metadata", "--format-version=1", "--no-deps", "--offline"])
            .current_dir(env!("CARGO_MANIFEST_DIR"))
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    fn packages_in(&self, folder: &str) -> Vec<&Package> {
        let folder = self.workspace_root.join(folder);
        let is_inside = |package: &&Package| package.manifest_path.starts_with(&folder);
        let packages = Vec::from_iter(self.packages.iter().filter(is_inside));
        assert!(!packages.is_empty(), "{} has no crates", folder.display());
        packages
    }
}

/// A path from the crate's root, such as `["bpf", "Access"]`.
type ItemPath = Vec<String>;

/// What a crate's modules define and name, apart from code under `#[cfg(test)]`.
#[derive(Default)]
struct Imports {
    modules: BTreeSet<ItemPath>,
    /// Each item, and each name that a `use` binds. A name that is bound maps to its source.
    names: BTreeMap<ItemPath, Option<ItemPath>>,
    /// Each path, after the module in which it is written. A glob ends in `*`.
    paths: BTreeSet<(ItemPath, ItemPath)>,
    /// The module that is being visited, and the folder that holds its submodules.
    module: ItemPath,
    folder: PathBuf,
}

impl Imports {
    fn of_crate(root: &Path) -> Self {
        let mut imports = Self { folder: root.parent().unwrap().into(), ..Self::default() };
        imports.read_file(root);
        imports
    }

    fn read_file(&mut self, path: &Path) {
        let text = fs::read_to_string(path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
        self.visit_file(&syn::parse_file(&text).unwrap());
    }

    /// Records a path as the current module wrote it, and returns it as seen from the root.
    fn add_path(&mut self, written: &[String]) -> ItemPath {
        let mut path = self.module.clone();
        for segment in written {
            match segment.as_str() {
                "crate" => path.clear(),
                "super" => drop(path.pop()),
                "self" => {}
                _ => path.push(segment.clone()),
            }
        }
        // Most paths name local variables or other crates, and cannot be part of a cycle.
        if !path.starts_with(&self.module) || written.last().is_some_and(|it| it == "*") {
            self.paths.insert((self.module.clone(), path.clone()));
        }
        path
    }

    fn add_use(&mut self, prefix: &[String], tree: &UseTree) {
        let (source, name) = match tree {
            UseTree::Path(path) => return self.add_use(&child(prefix, &path.ident), &path.tree),
            UseTree::Group(all) => return all.items.iter().for_each(|it| self.add_use(prefix, it)),
            UseTree::Glob(_) => return drop(self.add_path(&child(prefix, "*"))),
            UseTree::Name(it) => (&it.ident, &it.ident),
            UseTree::Rename(it) => (&it.ident, &it.rename),
        };
        let source = self.add_path(&child(prefix, source));
        self.names.insert(child(&self.module, name), Some(source));
    }

    /// Returns the submodules of `parent` that `path` leads into, following `parent`'s re-exports.
    fn submodules_for(&self, parent: &[String], path: &[String]) -> Vec<&String> {
        let Some([name, ..]) = path.strip_prefix(parent) else { return Vec::new() };
        let item = child(parent, name);
        let provides = |module: &&ItemPath| match self.names.get(&item) {
            _ if self.modules.contains(&item) => **module == item,
            Some(source) => source.as_ref().is_some_and(|source| source.starts_with(module)),
            None if name == "*" => true,
            None => {
                // A module that only imports the item from `parent` does not provide it.
                let source = self.names.get(&child(module, name));
                self.paths.contains(&(parent.to_vec(), child(module, "*")))
                    && source.is_some_and(|source| source.as_ref() != Some(&item))
            }
        };
        let submodules = self.modules.iter().filter(|it| it[..it.len() - 1] == *parent);
        submodules.filter(provides).filter_map(|module| module.last()).collect()
    }

    /// Describes each import that lies on a cycle among the submodules of `parent`.
    fn cycle_edges(&self, parent: &[String]) -> Vec<String> {
        let mut edges = BTreeMap::new();
        for (module, path) in &self.paths {
            let Some([from, ..]) = module.strip_prefix(parent) else { continue };
            for to in self.submodules_for(parent, path).into_iter().filter(|&to| to != from) {
                let example = || format!("{} uses {}", module.join("::"), path.join("::"));
                edges.entry((from, to)).or_insert_with(example);
            }
        }
        let reaches = |start, goal| {
            let (mut seen, mut pending) = (BTreeSet::new(), vec![start]);
            while let Some(module) = pending.pop() {
                let next = edges.keys().filter(|(from, to)| *from == module && seen.insert(*to));
                pending.extend(next.map(|&(_, to)| to));
            }
            seen.contains(goal)
        };
        let cyclic = edges.iter().filter(|((from, to), _)| reaches(*to, *from));
        cyclic.map(|((from, to), example)| format!("{from} -> {to} ({example})")).collect()
    }
}

impl Visit<'_> for Imports {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = match item {
            Item::Const(it) => (&it.attrs, Some(&it.ident)),
            Item::Enum(it) => (&it.attrs, Some(&it.ident)),
            Item::Fn(it) => (&it.attrs, Some(&it.sig.ident)),
            Item::Static(it) => (&it.attrs, Some(&it.ident)),
            Item::Struct(it) => (&it.attrs, Some(&it.ident)),
            Item::Trait(it) => (&it.attrs, Some(&it.ident)),
            Item::Type(it) => (&it.attrs, Some(&it.ident)),
            Item::Impl(it) => (&it.attrs, None),
            Item::Macro(it) => (&it.attrs, None),
            Item::Mod(it) => (&it.attrs, None),
            Item::Use(it) => (&it.attrs, None),
            _ => return,
        };
        if !is_for_tests(attributes) {
            self.names.extend(name.map(|name| (child(&self.module, name), None)));
            visit::visit_item(self, item);
        }
    }

    /// A macro such as `words!` declares the type whose name stands before the braces.
    fn visit_item_macro(&mut self, item: &ItemMacro) {
        let tokens = Vec::from_iter(item.mac.tokens.clone().into_iter().map(|it| it.to_string()));
        let declared = tokens.windows(2).filter(|pair| pair[1].starts_with('{'));
        self.names.extend(declared.map(|pair| (child(&self.module, &pair[0]), None)));
        self.visit_macro(&item.mac);
    }

    fn visit_impl_item_fn(&mut self, method: &ImplItemFn) {
        if !is_for_tests(&method.attrs) {
            visit::visit_impl_item_fn(self, method);
        }
    }

    fn visit_item_mod(&mut self, module: &ItemMod) {
        self.module.push(module.ident.to_string());
        self.folder.push(module.ident.to_string());
        self.modules.insert(self.module.clone());
        let file = self.folder.with_extension("rs");
        match module.content {
            Some(_) => visit::visit_item_mod(self, module),
            None if file.exists() => self.read_file(&file),
            None => self.read_file(&self.folder.join("mod.rs")),
        }
        self.module.pop();
        self.folder.pop();
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_use(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add_path(&Vec::from_iter(path.segments.iter().map(|it| it.ident.to_string())));
        visit::visit_path(self, path);
    }

    /// The arguments of a macro are not parsed, so their text is searched for paths.
    fn visit_macro(&mut self, call: &syn::Macro) {
        let text = call.tokens.to_string().replace(" :: ", "::");
        let words = text.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c));
        for word in words.filter(|word| word.contains("::")) {
            self.add_path(&Vec::from_iter(word.split("::").map(String::from)));
        }
        visit::visit_macro(self, call);
    }
}

fn child(parent: &[String], name: impl ToString) -> ItemPath {
    [parent, &[name.to_string()]].concat()
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let mut conditions = attributes.iter().filter(|it| it.path().is_ident("cfg"));
    conditions.any(|it| it.parse_args::<syn::Ident>().is_ok_and(|name| name == "test"))
}

#[test]
fn no_host_crate_has_an_import_cycle() {
    let mut report = String::new();
    for package in Workspace::read().packages_in("host") {
        for target in package.targets.iter().filter(|it| it.kind == ["lib"] || it.kind == ["bin"]) {
            let imports = Imports::of_crate(&target.src_path);
            let mut edges = imports.cycle_edges(&[]);
            if package.name == "hostler-linux" {
                edges.extend(imports.cycle_edges(&["bpf".into()]));
            }
            report.extend(edges.iter().map(|edge| format!("{}: {edge}\n", package.name)));
        }
    }
    assert!(report.is_empty(), "these imports form cycles:\n{report}");
}

#[test]
fn cycle_is_found_through_re_exports_and_macros_but_not_through_test_code() {
    let edges = |last: &str| {
        let folder = tempfile::tempdir().unwrap();
        let root = "mod a; mod b; mod c; mod outside; pub use a::A as First; pub use c::*;";
        fs::create_dir(folder.path().join("b")).unwrap();
        for (file, text) in [
            ("lib.rs", root),
            ("a.rs", "use crate::{b::inner, Unknown}; pub struct A;"),
            ("b/mod.rs", "pub mod inner;"),
            ("b/inner.rs", "fn f() { println!(\"{}\", super::super::C); }"),
            ("c.rs", &format!("pub struct C; {last}")),
            ("outside.rs", "use crate::a::A;"),
        ] {
            fs::write(folder.path().join(file), text).unwrap();
        }
        Imports::of_crate(&folder.path().join("lib.rs")).cycle_edges(&[])
    };
    let cycle = ["a -> b (a uses b::inner)", "b -> c (b::inner uses C)", "c -> a (c uses First)"];
    assert_eq!(edges("fn f(_: crate::First) {}"), cycle);
    assert_eq!(edges("#[cfg(test)] mod tests { use crate::First; }"), [""; 0]);
    assert_eq!(edges("impl C { #[cfg(test)] fn f(_: crate::First) {} }"), [""; 0]);
}

#[test]
fn host_crates_depend_only_on_the_layers_below_them() {
    for package in Workspace::read().packages_in("host") {
        let name = package.name.trim_start_matches("hostler-");
        let layer = LAYERS.iter().find(|(layer, _)| *layer == name);
        let (_, allowed) = layer.unwrap_or_else(|| panic!("add {name} to LAYERS"));
        for Dependency { name: other, kind, path } in &package.dependencies {
            let is_allowed = allowed.split(' ').any(|it| *other == format!("hostler-{it}"));
            let is_checked = path.is_some() && kind.as_deref() != Some("dev");
            assert!(is_allowed || !is_checked, "{} may not depend on {other}", package.name);
        }
    }
}

#[test]
fn plugins_depend_on_no_host_crate() {
    let workspace = Workspace::read();
    let host = workspace.workspace_root.join("host");
    for package in
        ["plugins", "examples", "tests/plugins"].map(|it| workspace.packages_in(it)).concat()
    {
        for Dependency { name, path, .. } in &package.dependencies {
            let is_host = path.as_ref().is_some_and(|path| path.starts_with(&host));
            assert!(!is_host, "{} may not depend on {name}", package.name);
        }
    }
}
