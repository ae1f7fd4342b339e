//! The facts that `init` and `join` plan from.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use kubetide_core::codec::patch::Patches;
use kubetide_core::config::{ClusterConfig, NodeRegistration};
use kubetide_core::facts::{Files, KubeconfigFile, PairPaths};
use kubetide_core::health::arguments::{InputFile, input_files};
use kubetide_core::kube::{Component, KubernetesVersion, paths};
use kubetide_core::planner::setup::{self, SetupFacts};
use kubetide_core::render::kubeconfig::Kubeconfig;
use kubetide_core::render::{ControlPlaneNode, certs, rootless};
use kubetide_core::state::reset::Evidence;
use kubetide_core::state::{Before, Stored};
use kubetide_core::{Fact, Problem};
use kubetide_drivers::api::Api;
use kubetide_drivers::cri::Cri;
use kubetide_drivers::{accounts, files, machine, network, pki, systemd};

use super::{PROBE_TIMEOUT, gather, kubelet_unit, read_files, runtime_with_sandbox_image};

/// What can be seen without knowing the cluster. A single phase brings its own `stored`.
pub async fn host(
    node: &NodeRegistration,
    ca_file: &Path,
    stored: Option<Stored>,
    kubelet_version: Fact<KubernetesVersion>,
) -> Result<SetupFacts, Problem> {
    let (stored, membership) = match stored {
        Some(stored) => (stored, super::membership(ca_file)?),
        None => super::stored(ca_file)?,
    };
    let (mut machine, profile, kubelet, runtime, kubelet_args) = tokio::join!(
        machine::observe(kubelet_version),
        machine::profile(),
        kubelet_unit(),
        runtime_with_sandbox_image(&node.cri_socket),
        systemd::command_line(systemd::KUBELET)
    );
    let mut has_firewalld = false;
    if stored == Stored::default() {
        machine.port_owners = machine::port_owners();
        has_firewalld =
            matches!(systemd::unit("firewalld.service").await, Ok(Some(unit)) if unit.active);
    }
    let kubelet_files =
        [paths::KUBELET_CONFIG, paths::KUBELET_INSTANCE_CONFIG, paths::KUBELET_FLAGS];
    let manifests = Component::ALL.map(Component::manifest_path);
    let named = kubelet_files.into_iter().map(PathBuf::from);
    let mut facts = SetupFacts {
        now: Timestamp::now(),
        files: read_files(named.chain(manifests).chain([ca_file.to_owned()]))?,
        stored,
        membership,
        machine,
        profile,
        kubelet,
        runtime,
        has_agent: super::agent::is_installed()?,
        has_firewalld,
        has_rotated_certificate: setup::rotated_certificate(node).exists(),
        kubelet_args: kubelet_args.unwrap_or_default(),
        ..SetupFacts::default()
    };
    add_kubeconfigs(&mut facts, paths::KUBECONFIGS.map(PathBuf::from))?;
    Ok(facts)
}

pub fn add_kubeconfigs(
    facts: &mut SetupFacts,
    paths: impl IntoIterator<Item = PathBuf>,
) -> Result<(), Problem> {
    for path in paths {
        facts.files.0.extend(read_files([path.clone()])?.0);
        facts.pki.kubeconfigs.insert(path.clone(), kubeconfig(&facts.files, &path));
    }
    Ok(())
}

/// Adds what every node of this cluster has.
pub async fn add_node(facts: &mut SetupFacts, cluster: &ClusterConfig) {
    if facts.is_fresh() {
        let cni_dirs =
            Vec::from_iter(Evidence::cni_config_dirs(&facts.stored, facts.runtime.known()));
        let usual = [
            paths::KUBERNETES_DIR,
            paths::MANIFESTS_DIR,
            paths::DEFAULT_PKI_DIR,
            paths::KUBELET_DIR,
            paths::DEFAULT_ETCD_DIR,
        ];
        let mut all = Vec::from(usual.map(PathBuf::from));
        all.extend(cluster.etcd.local().map(|etcd| etcd.data_dir.clone()));
        all.push(cluster.certificates_dir.clone());
        all.extend(cni_dirs.clone());
        let directories = all.into_iter().filter(|dir| dir.exists()).collect();
        facts.network = network::observe(&cni_dirs).await;
        let files = files::list_deep(&cluster.certificates_dir).into_iter().flatten().collect();
        facts.before = Before { network: facts.network.baseline(), directories, files };
    } else {
        let kubelet = Vec::from_iter(setup::kubelet_health_url(&facts.files));
        facts.healthy.extend(healthy(kubelet).await);
    }
}

/// Adds what only a control plane has.
pub async fn add_control_plane(
    facts: &mut SetupFacts,
    node: &ControlPlaneNode<'_>,
) -> Result<(), Problem> {
    add_keys(facts, node)?;
    if let Some(etcd) = node.cluster.etcd.local() {
        let entries = files::list(&etcd.data_dir)?;
        facts.has_etcd_dir = entries.is_some();
        facts.etcd_dir_in_use =
            entries.iter().flatten().any(|entry| !entry.ends_with("lost+found"));
    }
    if node.cluster.is_rootless() {
        facts.accounts = accounts::observe()?;
        let owners = |component| rootless::owners(node.cluster, component, &facts.accounts);
        for (path, _) in Component::ALL.into_iter().flat_map(owners) {
            facts.owners.extend(accounts::owner(&path)?.map(|owner| (path, owner)));
        }
    }
    if !facts.is_fresh() {
        facts.healthy.extend(healthy(setup::controller_health_urls(&facts.files, node)).await);
    }
    Ok(())
}

/// For preflight, so only before the first change.
pub fn add_arguments(facts: &mut SetupFacts, node: &ControlPlaneNode<'_>, patches: &Patches) {
    if facts.is_fresh() {
        facts.planned = setup::preview(node, &facts.accounts, patches);
        let needed = facts.planned.iter().flat_map(|(component, pod)| input_files(*component, pod));
        facts.missing_files = needed.filter(is_missing).collect();
    }
}

pub fn is_missing(file: &InputFile) -> bool {
    file.on_host.as_ref().is_none_or(|path| !path.exists())
}

pub fn add_keys(facts: &mut SetupFacts, node: &ControlPlaneNode<'_>) -> Result<(), Problem> {
    let dir = &node.cluster.certificates_dir;
    let authorities = certs::authorities(node.cluster).into_iter().map(|ca| (ca.base_name(), None));
    let leaves = certs::leaves(node).into_iter().map(|leaf| (leaf.base_name, Some(leaf.authority)));
    for (name, issuer) in authorities.chain(leaves) {
        let paths = PairPaths::new(dir, name);
        let read = |name| files::read_optional(&PairPaths::new(dir, name).certificate);
        let issuer_pem =
            issuer.map(|ca| read(ca.base_name())).transpose()?.map(Option::unwrap_or_default);
        let key = files::read_optional(&paths.key)?;
        let pair =
            read(name)?.map(|pem| pki::observe_pair(&pem, key.as_deref(), issuer_pem.as_deref()));
        facts.pki.pairs.insert(paths, Fact::from_lookup(pair.transpose()));
    }
    let shared = certs::shared_files(node.cluster).into_iter().map(|(_, path)| path);
    facts.files.0.extend(read_files(shared)?.0);
    Ok(())
}

pub async fn add_images(
    facts: &mut SetupFacts,
    cluster: &ClusterConfig,
    node: &NodeRegistration,
    is_control_plane: bool,
) -> Result<(), Problem> {
    if facts.is_fresh() && facts.runtime.is_known() {
        let cri = Cri::new(&node.cri_socket)?;
        for image in setup::needed_images(cluster, &facts.runtime, is_control_plane) {
            if cri.has_image(&image).await? {
                facts.images.insert(image);
            }
        }
    }
    Ok(())
}

async fn healthy(endpoints: Vec<(&'static str, String)>) -> BTreeSet<&'static str> {
    let check = async |(component, url): (&'static str, String)| {
        Api::unverified(&url).ok()?.within(PROBE_TIMEOUT).text(&url).await.ok().map(|_| component)
    };
    gather(endpoints.into_iter().map(check)).await
}

fn kubeconfig(found: &Files, path: &Path) -> Fact<KubeconfigFile> {
    let describe = |text| {
        let parsed = Kubeconfig::parse(text)?;
        let ca = ca_of(&parsed, path)?.unwrap_or_default();
        Ok::<_, Problem>(KubeconfigFile {
            ca_pins: pki::pins(&ca)?,
            embeds_certificate: parsed.client_cert_data().is_some(),
        })
    };
    Fact::from_lookup(found.get(path).map(describe).transpose())
}

/// A kubeconfig's CA, embedded or in the file that it names.
pub fn ca_of(kubeconfig: &Kubeconfig, path: &Path) -> Result<Option<String>, Problem> {
    match (kubeconfig.ca_data(), kubeconfig.ca_file()) {
        (None, Some(file)) => Ok(Some(files::read(&path.with_file_name(file))?)),
        (embedded, _) => Ok(embedded),
    }
}
