//! The facts that `prepare` and `reset --uninstall` plan from.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use kubetide_core::config::DEFAULT_BIND_PORT;
use kubetide_core::facts::KubeletSettings;
use kubetide_core::fleet::{Preparation, Stage};
use kubetide_core::kube::programs::Program;
use kubetide_core::kube::{ApiAccess, CriSocket, KubernetesVersion, paths};
use kubetide_core::planner::prepare::uninstall::UninstallFacts;
use kubetide_core::planner::prepare::{self, CRI_O, FileState, PrepareFacts};
use kubetide_core::render::host;
use kubetide_core::state::prepared::Prepared;
use kubetide_core::step::{PrepareStep, Step};
use kubetide_core::{Fact, Problem};
use kubetide_drivers::cri::{Cri, containerd};
use kubetide_drivers::{crypto, files, install, kernel, machine, program, systemd};

use super::{nodes, this_host};

/// A larger file is a binary. Reading them all would slow down every `apply`.
const TEXT_LIMIT: u64 = 1 << 20;

pub async fn observe(order: &Preparation, done: &[Step]) -> Result<PrepareFacts, Problem> {
    let mut facts = installation(install::record()?, order.socket.clone(), done).await?;
    add_files(&mut facts, prepare::paths_of_interest(order, &install::bin_dir()), TEXT_LIMIT)?;
    let (stored, marks) = super::usual_stored()?;
    let (layout, kubelet_version) =
        tokio::join!(this_host::layout_facts(&stored), machine::kubelet_version());
    let (layout, ipv6_uplinks) = (layout?, kernel::ipv6_uplinks());
    if let Some(socket) = facts.socket.as_ref().filter(|_| facts.runtime.is_known()) {
        let cri = Cri::new(socket)?;
        if !order.images.is_empty() && !facts.owns(Program::Containerd) {
            facts.runtime = super::runtime_with_sandbox_image(socket).await;
        }
        let sandbox = facts.runtime.known().and_then(|it| it.sandbox_image.as_ref());
        for name in order.images.iter().map(|image| &image.name).chain(sandbox) {
            facts.images.extend(cri.image(name).await?.map(|found| (name.clone(), found)));
        }
    }
    let sysctl = |name: String| kernel::sysctl(&name).map(|value| (name, value));
    Ok(PrepareFacts {
        is_member: Stage::of(&stored, &marks).has_joined(),
        is_runtime_outdated: is_runtime_outdated(&facts),
        kubelet_version,
        kubelet: KubeletSettings { document: layout.kubelet_config, args: layout.kubelet_args },
        missing_modules: host::MODULES
            .into_iter()
            .filter(|name| !kernel::has_module(name))
            .collect(),
        sysctls: prepare::sysctl_names(&ipv6_uplinks).into_iter().filter_map(sysctl).collect(),
        proxy_env: machine::proxy_variables(),
        ipv6_uplinks,
        is_swap_on: kernel::is_swap_on(),
        has_swap_in_fstab: kernel::has_swap_in_fstab(),
        ..facts
    })
}

/// `record` is as it was when the run began, since the run deletes it.
pub async fn for_uninstall(
    record: Option<Prepared>,
    done: &[Step],
) -> Result<UninstallFacts, Problem> {
    let mut host = installation(record, None, done).await?;
    add_files(&mut host, Vec::new(), u64::MAX)?;
    Ok(UninstallFacts {
        host,
        other_namespaces: Fact::from_result(
            containerd::other_namespaces(&CriSocket::containerd()).await,
        ),
        has_runtime_data: Path::new(host::CONTAINERD_DATA).exists(),
    })
}

/// Whether this host is a control plane, and what its cluster stores as its version.
pub async fn as_node() -> Result<Option<(bool, Option<KubernetesVersion>)>, Problem> {
    let (stored, marks) = super::usual_stored()?;
    if !Stage::of(&stored, &marks).has_joined() {
        return Ok(None);
    }
    let version = async {
        let map = nodes::kubeadm_config(
            &super::probing_api(&ApiAccess::file(paths::KUBELET_CONF)).await.ok()?,
        )
        .await
        .ok()?;
        Some(nodes::cluster_config(&map, DEFAULT_BIND_PORT).ok()?.kubernetes_version)
    };
    Ok(Some((marks.has_manifests, version.await)))
}

async fn installation(
    record: Option<Prepared>,
    socket: Option<CriSocket>,
    done: &[Step],
) -> Result<PrepareFacts, Problem> {
    let own_step = |step: &Step| {
        if let Step::Prepare(step) = step { Some::<PrepareStep>(step.clone()) } else { None }
    };
    let mut facts = PrepareFacts {
        has_record: record.is_some(),
        record: record.unwrap_or_default(),
        architecture: machine::architecture(),
        bin_dir: install::bin_dir(),
        foreign_namespaces: containerd::busy_namespaces()?,
        done: done.iter().filter_map(own_step).collect(),
        ..PrepareFacts::default()
    };
    for name in [host::CONTAINERD, CRI_O, host::KUBELET] {
        facts.units.extend(systemd::unit(name).await?.map(|unit| (name, unit)));
    }
    // Docker's containerd has a socket too, beside that of the runtime which the kubelet uses.
    for socket in socket.map_or_else(machine::cri_sockets, |named| vec![named]) {
        let described = async { Cri::new(&socket)?.describe().await }.await;
        if facts.socket.is_none() || described.is_ok() && !facts.runtime.is_known() {
            facts.is_cri_disabled = described.as_ref().is_err_and(|error| error.is_not_cri());
            (facts.socket, facts.runtime) = (Some(socket), Fact::from_result(described));
        }
    }
    facts.found = programs(&facts).await;
    Ok(facts)
}

async fn programs(facts: &PrepareFacts) -> BTreeMap<Program, PathBuf> {
    let kubelet = systemd::binary(host::KUBELET)
        .await
        .map(PathBuf::from)
        .filter(|it| it.ends_with("kubelet") && it.is_file());
    let find = |program: Program| {
        let own_place = facts.dir_of(program).join(program.binary());
        let found = match program {
            Program::CniPlugins => {
                let searched = facts.runtime.known().into_iter().flat_map(|it| &it.cni_plugin_dirs);
                searched
                    .map(|dir| dir.join(program.binary()))
                    .chain([own_place.clone()])
                    .find(|path| path.is_file())
            }
            Program::Kubelet if kubelet.is_some() => kubelet.clone(),
            _ => program::find(program.binary()),
        }?;
        // Some systems link sbin to bin.
        let is_own = found.canonicalize().ok() == own_place.canonicalize().ok();
        Some((program, if is_own { own_place } else { found }))
    };
    Program::ALL.into_iter().filter_map(find).collect()
}

/// Those of `paths` and of the record. One up to `limit` is judged by its checksum.
fn add_files(facts: &mut PrepareFacts, paths: Vec<PathBuf>, limit: u64) -> Result<(), Problem> {
    for path in paths.into_iter().chain(facts.record.files.keys().cloned()) {
        let Ok(found) = path.symlink_metadata() else { continue };
        let sha256 = (path.is_file() && found.len() <= limit)
            .then(|| crypto::measure(&path))
            .transpose()?
            .map(|it| it.sha256);
        let is_ours = found.is_file() && facts.record.owns(&path, found.len(), sha256.as_ref());
        facts.files.insert(path, FileState { is_ours, sha256 });
    }
    Ok(())
}

/// containerd makes its socket as it starts. A time in the future says nothing.
fn is_runtime_outdated(facts: &PrepareFacts) -> bool {
    let modified = |path: &Path| files::modified(path).ok().flatten();
    let Some(started) = modified(CriSocket::containerd().path()) else { return false };
    let read_once = [
        facts.bin_dir.join(Program::Containerd.binary()),
        host::CONTAINERD_CONFIG.into(),
        host::CREDENTIALS.into(),
        host::PROXY.into(),
    ];
    let ours =
        read_once.iter().filter(|path| facts.files.get(*path).is_some_and(|file| file.is_ours));
    ours.filter_map(|path| modified(path))
        .any(|changed| started < changed && changed <= Timestamp::now())
}
