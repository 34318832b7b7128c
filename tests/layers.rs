//! The modules depend one way, in the order of the table on the crate's front page.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Each module's row, counted from the top.
fn rows() -> BTreeMap<&'static str, usize> {
    let (_, section) = include_str!("../src/lib.rs").split_once("//! # Layers").unwrap();
    let table = section.lines().filter_map(|line| line.strip_prefix("//! | `"));
    let names = |line: &'static str| line.split('|').next().unwrap().split('`').step_by(2);
    table.enumerate().flat_map(|(row, line)| names(line).map(move |name| (name, row))).collect()
}

fn files(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(folder) => folder.flat_map(|entry| files(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

/// What follows each `crate::` outside comments.
fn used_by(code: &str) -> impl Iterator<Item = &str> {
    let lines = code.lines().map(|line| line.split("//").next().unwrap());
    let paths = lines.flat_map(|line| line.split("crate::").skip(1));
    paths.map(|path| path.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap())
}

#[test]
fn no_module_uses_one_above_it() {
    let (rows, source) = (rows(), Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    let mut faults = Vec::new();
    for file in files(source.clone()) {
        let name = file.strip_prefix(&source).unwrap();
        let module = name.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        if matches!(module, "lib" | "bin") {
            continue;
        }
        let own = rows.get(module).unwrap_or_else(|| panic!("the table lacks `{module}`"));
        for used in used_by(&fs::read_to_string(&file).unwrap()) {
            // A name from the crate's root would hide its module.
            if rows.get(used).is_none_or(|row| row < own) {
                faults.push(format!("{} uses crate::{used}", name.display()));
            }
        }
    }
    assert_eq!(faults, [""; 0]);
}
