//! The field `files` of the cluster file.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::cluster_file::read_path;
use super::document::Field;
use super::hosts::{self, Listed, Role};
use crate::Problem;
use crate::kube::{Component, NodeName, paths};

/// A webhook's configuration holds a credential as often as not.
const PRIVATE: u32 = 0o600;

#[derive(Clone, Debug)]
pub struct FileEntry {
    pub source: PathBuf,
    pub path: PathBuf,
    pub mode: u32,
    pub hosts: BTreeSet<NodeName>,
}

pub(super) fn read(list: &Field, hosts: &[Listed], dir: &Path) -> Result<Vec<FileEntry>, Problem> {
    let mut entries = Vec::<FileEntry>::new();
    for field in list.items() {
        let [path, mode, words] = ["path", "mode", "hosts"].map(|name| field.get(name));
        let octal = |text| {
            u32::from_str_radix(text, 8)
                .ok()
                .filter(|it| *it <= 0o777)
                .ok_or_else(|| mode.problem("must be like \"0644\""))
        };
        let chosen =
            if words.is_set() { words.texts() } else { vec![Role::ControlPlane.to_string()] };
        let entry = FileEntry {
            source: read_path(&field.get("source"), dir)?,
            path: path.required_text()?.into(),
            mode: mode.text().map_or(Ok(PRIVATE), octal)?,
            hosts: hosts::select(hosts, &chosen).map_err(|problem| words.locate(problem))?,
        };
        let is_plain = path
            .text_or("")
            .strip_prefix('/')
            .is_some_and(|it| it.split('/').all(|part| !["", ".", ".."].contains(&part)));
        path.ensure(
            is_plain,
            "must be a file's absolute path, such as /etc/kubernetes/audit/policy.yaml",
        )?;
        path.ensure(!is_generated(&entry.path), "is a file that kubetide writes itself")?;
        let is_taken = entries
            .iter()
            .any(|other| other.path == entry.path && !other.hosts.is_disjoint(&entry.hosts));
        path.ensure(!is_taken, "is given twice for one host")?;
        entries.push(entry);
    }
    Ok(entries)
}

fn is_generated(path: &Path) -> bool {
    let in_pki = path
        .strip_prefix(paths::DEFAULT_PKI_DIR)
        .is_ok_and(|it| paths::is_generated_key(it.strip_prefix("etcd").unwrap_or(it)));
    in_pki
        || paths::KUBECONFIGS
            .iter()
            .chain(&[paths::KUBELET_CONFIG, paths::KUBELET_FLAGS])
            .any(|it| path == *it)
        || Component::ALL.iter().any(|it| it.manifest_path() == path)
}
