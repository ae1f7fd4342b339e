//! The top-level modules are layers. docs/architecture.md says what each holds.
#![cfg(test)]

use std::fs;
use std::path::{Path, PathBuf};

const LAYERS: [&str; 19] = [
    "base", "codec", "kube", "config", "facts", "etcd", "network", "agent", "state", "render",
    "backup", "bundle", "fleet", "step", "plan", "engine", "node", "health", "planner",
];

fn files_in(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| files_in(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

/// The first name of each path from the crate's root: `a` and `c` in `crate::{a::b, c}`.
fn imports(source: &str) -> impl Iterator<Item = &str> {
    source.split("crate::").skip(1).flat_map(|rest| {
        let paths = match rest.strip_prefix('{') {
            Some(group) => group.split(';').next().unwrap().split(',').collect(),
            None => vec![rest],
        };
        paths.into_iter().filter_map(|path| path.trim().split(|c: char| !c.is_alphabetic()).next())
    })
}

#[test]
fn no_module_imports_a_later_one() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let layer = |name: &str| LAYERS.iter().position(|layer| *layer == name);
    let mut wrong = Vec::new();
    for file in files_in(root.clone()) {
        let path = file.strip_prefix(&root).unwrap().to_str().unwrap();
        let Some(module) = path.strip_suffix(".rs").filter(|it| *it != "lib") else { continue };
        let own = layer(module.split('/').next().unwrap());
        assert!(own.is_some(), "{path} is in no layer");
        let source = fs::read_to_string(&file).unwrap();
        let later = imports(&source).filter(|name| layer(name) > own);
        wrong.extend(later.map(|name| format!("{path} imports {name}")));
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
