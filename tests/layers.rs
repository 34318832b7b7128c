//! The code depends one way: modules in the order of the table on the crate's front page, and files
//! and folders in no cycle.
#![cfg(not(loom))]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{ItemMod, ItemUse, UseTree, Visibility};

/// A path from the crate's root.
type Name = Vec<String>;
type Graph = BTreeMap<Name, BTreeSet<Name>>;

/// Reads a crate. A re-export is no use: it only says where a name comes from.
#[derive(Default)]
struct Reader<'a> {
    folder: Option<&'a Path>,
    module: Name,
    file: Name,
    /// The paths that each file mentions, as far as their module can resolve them.
    mentions: Graph,
    imports: BTreeMap<Name, Name>,
}

impl Reader<'_> {
    fn absolute(&self, path: &[String]) -> Name {
        path.iter().fold(self.module.clone(), |mut name, part| {
            match part.as_str() {
                "crate" => name.clear(),
                "super" => _ = name.pop(),
                "self" => {}
                _ => name.push(part.clone()),
            }
            name
        })
    }

    fn import(&mut self, tree: &UseTree, path: &[String], is_use: bool) {
        let with = |last: &syn::Ident| [path, &[last.to_string()]].concat();
        let (path, alias) = match tree {
            UseTree::Path(part) => return self.import(&part.tree, &with(&part.ident), is_use),
            UseTree::Group(all) => {
                return all.items.iter().for_each(|t| self.import(t, path, is_use));
            }
            UseTree::Name(name) => (with(&name.ident), Some(&name.ident)),
            UseTree::Rename(name) => (with(&name.ident), Some(&name.rename)),
            UseTree::Glob(_) => (path.to_vec(), None),
        };
        let target = self.absolute(&path);
        if let Some(alias) = alias.filter(|alias| *alias != "self") {
            self.imports.insert(self.absolute(&[alias.to_string()]), target.clone());
        }
        if is_use {
            self.mentions.entry(self.file.clone()).or_default().insert(target);
        }
    }

    /// The file that defines `name`, unless another crate does.
    fn file_of(&self, name: &[String], hops: usize) -> Option<Name> {
        let imported =
            (1..=name.len()).find_map(|len| Some((self.imports.get(&name[..len])?, len)));
        if let Some((source, len)) = imported.filter(|_| !self.mentions.contains_key(name)) {
            return self.file_of(&[source, &name[len..]].concat(), hops.checked_sub(1)?);
        }
        let len = (0..=name.len()).rfind(|&len| self.mentions.contains_key(&name[..len]))?;
        let is_foreign = name.get(len).is_some_and(|next| FOREIGN.contains(&next.as_str()));
        (!is_foreign).then(|| name[..len].to_vec())
    }
}

/// The crates whose items a module passes on.
const FOREIGN: [&str; 2] = ["std", "loom"];

impl Visit<'_> for Reader<'_> {
    fn visit_item_mod(&mut self, item: &ItemMod) {
        if item.ident == "tests" {
            return;
        }
        self.module.push(item.ident.to_string());
        if item.content.is_some() {
            visit::visit_item_mod(self, item);
        } else {
            let outer = std::mem::replace(&mut self.file, self.module.clone());
            let path = self.folder.unwrap().join(self.module.join("/"));
            self.read(&if path.join("mod.rs").exists() {
                path.join("mod.rs")
            } else {
                path.with_extension("rs")
            });
            self.file = outer;
        }
        self.module.pop();
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        let is_for_docs = item.attrs.iter().any(|attribute| {
            attribute.parse_args::<syn::Ident>().is_ok_and(|condition| condition == "doc")
        });
        self.import(&item.tree, &[], matches!(item.vis, Visibility::Inherited) && !is_for_docs);
    }

    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        let parts: Name = path.segments.iter().map(|part| part.ident.to_string()).collect();
        // A lone name in lower case is a variable, or a function that is imported or defined here.
        if parts.len() > 1 || parts[0].starts_with(char::is_uppercase) {
            let name = self.absolute(&parts);
            self.mentions.entry(self.file.clone()).or_default().insert(name);
        }
        visit::visit_path(self, path);
    }
}

impl Reader<'_> {
    fn read(&mut self, file: &Path) {
        self.mentions.entry(self.file.clone()).or_default();
        self.visit_file(&syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap());
    }
}

/// The files that each file of a crate uses.
fn uses(root: &Path) -> Graph {
    let mut reader = Reader { folder: root.parent(), ..Reader::default() };
    reader.read(root);
    let of_file = |(file, names): (&Name, &BTreeSet<Name>)| {
        let used = names.iter().filter_map(|name| reader.file_of(name, 10));
        (file.clone(), used.filter(|used| used != file).collect())
    };
    reader.mentions.iter().map(of_file).collect()
}

fn uses_of(root: &str) -> Graph {
    uses(&Path::new(env!("CARGO_MANIFEST_DIR")).join(root))
}

/// The edges that lie on a cycle, between files or between the folders of some depth.
fn cycles(files: &Graph) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for depth in 1..=files.keys().map(Vec::len).max().unwrap() {
        let cut = |name: &Name| name[..depth.min(name.len())].to_vec();
        let mut graph = Graph::new();
        for (file, used) in files {
            graph
                .entry(cut(file))
                .or_default()
                .extend(used.iter().map(cut).filter(|u| *u != cut(file)));
        }
        let reaches = |from: &Name, to: &Name| {
            let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
            while let Some(name) = next.pop() {
                next.extend(graph[name].iter().filter(|&used| seen.insert(used)));
            }
            seen.contains(to)
        };
        for (from, used) in &graph {
            let back = used.iter().filter(|to| reaches(to, from));
            found.extend(back.map(|to| format!("{} -> {}", from.join("/"), to.join("/"))));
        }
    }
    found
}

#[test]
fn no_module_uses_one_above_it_or_beside_it() {
    let (_, section) = include_str!("../src/lib.rs").split_once("//! # Layers").unwrap();
    let table = section.lines().filter_map(|line| line.strip_prefix("//! | `"));
    let names = |line: &'static str| line.split('|').next().unwrap().split('`').step_by(2);
    let rows: BTreeMap<&str, usize> = table
        .enumerate()
        .flat_map(|(row, line)| names(line).map(move |name| (name, row)))
        .collect();
    let row =
        |file: &Name| *rows.get(&*file[0]).unwrap_or_else(|| panic!("the table lacks {file:?}"));

    let mut faults = Vec::new();
    for (file, used) in uses_of("src/lib.rs").iter().filter(|(file, _)| !file.is_empty()) {
        let is_fault =
            |used: &&Name| used.is_empty() || used[0] != file[0] && row(used) <= row(file);
        faults.extend(used.iter().filter(is_fault).map(|used| format!("{file:?} uses {used:?}")));
    }
    assert_eq!(faults, [""; 0]);
}

#[test]
fn no_files_or_folders_use_each_other() {
    for root in ["src/lib.rs", "src/bin/stratapool/main.rs", "bindings/c/src/lib.rs"] {
        assert_eq!(cycles(&uses_of(root)), BTreeSet::new(), "{root}");
    }
}

#[test]
fn a_cycle_through_a_re_export_or_between_folders_is_found() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("a")).unwrap();
    for (file, code) in [
        ("lib.rs", "mod a; mod b;"),
        ("a/mod.rs", "mod x; mod y; mod z; pub use x::X; pub use y::Y; pub use z::Z;"),
        ("a/x.rs", "pub struct X(Box<super::Y>);"),
        ("a/y.rs", "use super::{X as Other}; pub struct Y(Other, crate::b::B);"),
        ("a/z.rs", "pub struct Z;"),
        ("b.rs", "use crate::a::Z; pub struct B(Z);"),
    ] {
        fs::write(folder.path().join(file), code).unwrap();
    }
    let found = cycles(&uses(&folder.path().join("lib.rs")));
    assert_eq!(Vec::from_iter(found), ["a -> b", "a/x -> a/y", "a/y -> a/x", "b -> a"]);
}
