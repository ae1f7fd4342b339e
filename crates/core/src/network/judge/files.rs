//! Configs, credentials, leases, the result cache and state directories.

use std::collections::BTreeSet;

use super::owners::{Claim, Owners, Ownership, packaged};
use super::{NO_EVIDENCE, Verdicts};
use crate::network::cni::is_config_name;
use crate::network::evidence::Config;
use crate::network::inventory::items;
use crate::network::known::{self, Product};
use crate::network::{Action, CniFile, TEARDOWN_CONFIG_NAME};

const NEXT_CLUSTER: &str =
    "the runtime uses the first config by name, so the next cluster may get this one";

pub fn judge(owners: &Owners, verdicts: &mut Verdicts) {
    configs(owners, verdicts);
    leases(owners, verdicts);
    state(owners, verdicts);
    let entries = (items(&owners.inventory.cache).iter())
        .filter(|entry| owners.was_pod(&entry.attachment.network.name, &entry.attachment.container))
        .map(|entry| (Claim::pods("they name the kubelet's sandboxes"), entry.path.clone()));
    verdicts.remove_grouped(entries.collect(), Action::DeleteCacheEntries);
}

fn configs(owners: &Owners, verdicts: &mut Verdicts) {
    let mut staying = Vec::new();
    let mut kubeconfigs = Vec::new();
    for file in items(&owners.inventory.cni_files) {
        let ownership = Config::of(file).and_then(|config| owners.config(&config));
        let is_backup = known::renamer(file.name()).is_some_and(|(by, _)| !was_here(owners, by));
        match ownership {
            _ if file.name() == TEARDOWN_CONFIG_NAME => {}
            Some(Ownership::Clusters(claim)) if file.package.is_absent() && !is_backup => {
                verdicts.remove(&claim, Action::MoveConfigAside(file.clone()));
                kubeconfigs.extend(kubeconfig(file).map(|path| (path, claim)));
            }
            ownership => staying.push((file, ownership)),
        }
    }

    let needed: BTreeSet<_> = (staying.iter())
        .filter(|(file, _)| is_config_name(&file.path))
        .filter_map(|(file, _)| kubeconfig(file))
        .collect();
    let mut taken: BTreeSet<_> = staying.iter().map(|(file, _)| file.path.clone()).collect();
    let mut credentials = Vec::new();
    for (file, ownership) in staying {
        let path = file.path.display();
        let named = kubeconfigs.iter().find(|(path, _)| **path == file.path);
        let credential = (owners.by_name(|row| row.credentials, file.name()).cloned())
            .or(named.map(|(_, claim)| Ownership::Clusters(claim.clone())));
        if let Some((renamer, _)) =
            known::renamer(file.name()).filter(|(by, _)| was_here(owners, by))
        {
            match why_not_restore(owners, file, renamer) {
                Some(why) => verdicts.doubt(path, why),
                None if !taken.insert(file.original_path()) => {
                    let why = format!("{} renamed it, and its old name is taken", renamer.name);
                    verdicts.doubt(path, why);
                }
                None => {
                    let evidence =
                        format!("{} disabled it, and it is not the cluster's", renamer.name);
                    let claim = Claim { owner: renamer.owner(), evidence };
                    verdicts.remove(&claim, Action::RestoreName(file.clone()));
                }
            }
        } else if let Some(why) = packaged(&file.package) {
            if is_config_name(&file.path) || credential.is_some() {
                verdicts.keep(path, why);
            }
        } else if let Some(credential) = credential {
            match credential {
                Ownership::Retained(why) => {
                    verdicts.doubt(path, format!("it is a credential, but {why}"))
                }
                _ if needed.iter().any(|needed| needed.starts_with(&file.path)) => {
                    verdicts.doubt(path, "it is a credential, but a config that stays names it");
                }
                Ownership::Clusters(claim) => credentials.push((claim, file.path.clone())),
            }
        } else if is_config_name(&file.path) {
            let in_use =
                |name: &String| owners.foreign_attachments().any(|a| a.network.name == *name);
            if let Some(Ownership::Retained(why)) = ownership {
                verdicts.doubt(path, format!("{why}; {NEXT_CLUSTER}"));
            } else if file.network.as_ref().is_some_and(|network| in_use(&network.name)) {
                verdicts.keep(path, "containers that are not the cluster's use it");
            } else if owners.had(|b| &b.cni_files, &path.to_string()) == Some(true) {
                verdicts.keep(path, "it was here before the host joined, and no pod used it");
            } else {
                verdicts.doubt(path, format!("{NO_EVIDENCE}; {NEXT_CLUSTER}"));
            }
        }
    }
    verdicts.remove_grouped(credentials, Action::DeleteCredentials);
}

fn kubeconfig(file: &CniFile) -> Option<&std::path::PathBuf> {
    file.network.as_ref()?.kubeconfig.as_ref()
}

/// Anyone may end a name in `.bak` or `.old`, but only Cilium uses its suffix.
fn was_here(owners: &Owners, renamer: &Product) -> bool {
    renamer.rename_suffix == Some(known::CILIUM_SUFFIX)
        || owners.descriptions().any(|(network, _)| renamer.matches_config(network))
}

fn why_not_restore(owners: &Owners, file: &CniFile, renamer: &Product) -> Option<String> {
    if let Some((_, Ownership::Retained(why))) = owners.products().find(|(row, _)| *row == renamer)
    {
        return Some(format!("{} may have renamed it, but {why}", renamer.name));
    }
    let had = |path: &std::path::Path| owners.had(|b| &b.cni_files, &path.display().to_string());
    let is_certain = renamer.rename_suffix == Some(known::CILIUM_SUFFIX)
        || (had(&file.original_path()) == Some(true) && had(&file.path) == Some(false));
    (!is_certain).then(|| format!("{} may have disabled it, or an operator may have", renamer.name))
}

fn leases(owners: &Owners, verdicts: &mut Verdicts) {
    for directory in items(&owners.inventory.leases) {
        let claim = owners.network_claim(&directory.network);
        let (leases, others): (Vec<_>, Vec<_>) = (directory.leases.iter().cloned())
            .partition(|lease| claim.is_some() || owners.is_pod(&lease.container));
        if claim.is_some() || !leases.is_empty() {
            let pods = Claim::pods("the kubelet's sandboxes hold them");
            let (directory, whole) = (directory.path.clone(), claim.is_some());
            verdicts
                .remove(claim.unwrap_or(&pods), Action::DeleteLeases { directory, leases, whole });
        }
        if !others.is_empty() {
            let what = format!("other address leases in {}", directory.path.display());
            verdicts.keep(what, "they are not held by the cluster's pods");
        }
    }
}

fn state(owners: &Owners, verdicts: &mut Verdicts) {
    let mut directories = Vec::new();
    for directory in items(&owners.inventory.state_dirs) {
        let path = directory.path.display().to_string();
        match (packaged(&directory.package), owners.by_name(|row| row.directories, &path)) {
            (Some(why), _) => verdicts.keep(path, why),
            (None, Some(Ownership::Retained(why))) => verdicts.doubt(path, why),
            (None, Some(Ownership::Clusters(claim))) => {
                directories.push((claim.clone(), directory.path.clone()))
            }
            (None, None) => {}
        }
    }
    verdicts.remove_grouped(directories, Action::DeleteDirs);

    // Unpinning a map that an attached program jumps through makes it drop the host's own traffic.
    for (row, _) in owners.claimed_products() {
        if items(&owners.inventory.bpf_pins).iter().any(|pin| known::any_matches(row.bpf_pins, pin))
        {
            let name = row.name;
            verdicts
                .needs_reboot
                .push(format!("{name}'s BPF programs and maps stay loaded until a reboot"));
        }
    }
}
