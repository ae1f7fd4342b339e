//! The facts that `restore` plans from.

use std::path::Path;

use kubetide_core::backup::Index;
use kubetide_core::config::AgentFlags;
use kubetide_core::etcd::{EtcdUrl, Member};
use kubetide_core::kube::{ApiAccess, Component, CriSocket, KubernetesVersion, paths};
use kubetide_core::planner::recovery::restore::{self, RestoreFacts};
use kubetide_core::planner::recovery::spec::{Archive, Place, RestoreSpec};
use kubetide_core::planner::recovery::{Other, Reachability, Stage, merge_members};
use kubetide_core::state::recovery::Recovery;
use kubetide_core::state::{Intent, Journal, Stored};
use kubetide_core::{Code, Fact, Problem, Secret};
use kubetide_drivers::api::Api;
use kubetide_drivers::cri::Cri;
use kubetide_drivers::{archive, crypto, files, pki};

use super::{etcd_at, probe_members};
use crate::observe::etcd::LONG_TIMEOUT;
use crate::observe::{self, PROBE_TIMEOUT, agent, setup, this_host};

/// Checks every byte of it.
pub fn read(path: &Path) -> Result<Archive, Problem> {
    let index = archive::inspect(path)?;
    let mut texts = std::collections::BTreeMap::new();
    for entry in index.entries.iter().filter(|entry| Archive::wants_text(entry)) {
        let text = String::from_utf8_lossy(&archive::read(path, entry)?).into_owned();
        texts.insert(entry.name.clone(), Secret::new(text));
    }
    let certificate = |name: &str| {
        let pem = index.file(index.pki_dir.join(name)).map(|entry| archive::read_text(path, entry));
        Ok::<_, Problem>(pem.transpose()?.and_then(|pem| pki::certificate(&pem).ok()))
    };
    let (api_certificate, kubelet_client) =
        (certificate("apiserver.crt")?, certificate("apiserver-kubelet-client.crt")?);
    let text = |file: &Path| {
        Some(String::from_utf8_lossy(&archive::read(path, index.file(file)?).ok()?).into_owned())
    };
    let damaged_keys = observe::certs::damage::in_pki(&index.pki_dir, text);
    Ok(Archive {
        path: path.to_owned(),
        index,
        texts,
        api_certificate,
        kubelet_client,
        damaged_keys,
    })
}

/// For the host where it was taken.
pub fn spec_as_taken(path: &Path) -> Result<RestoreSpec, Problem> {
    let archive = read(path)?;
    let place = Place {
        name: archive.index.node.clone(),
        address: archive.index.api.ip(),
        socket: CriSocket::containerd(),
    };
    RestoreSpec::new(archive, place, &AgentFlags::default())
}

/// Makes every check that `restore` would make of it there.
pub fn check_restorable(path: &Path) -> Result<Index, Problem> {
    let restorable = match spec_as_taken(path) {
        // Such an etcd is restored with its own tools.
        Err(problem) if problem.code == Code::Unsupported => archive::read_index(path),
        other => other.map(|spec| spec.archive.index),
    };
    restorable.map_err(|problem| {
        Problem { next: None, ..problem }.of("the archive could not be restored")
    })
}

pub async fn observe(
    spec: &RestoreSpec,
    kubelet_version: &Fact<KubernetesVersion>,
) -> Result<RestoreFacts, Problem> {
    let RestoreSpec { node, cluster, etcd, .. } = spec;
    let (earlier, disk) = (super::progress()?, super::disk(&etcd.data_dir, None)?);
    let progress = (earlier.clone())
        .filter(|it| restore::continues(spec, it) && disk.stage(it) != Stage::Unmade);
    let local = super::local(&etcd.data_dir, &node.cri_socket, progress).await?;

    // What `init` would read from its journal: that the work has begun, and when.
    let journal = local.progress.as_ref().map(|it| Journal::new(it.started, Intent::Join));
    let (ca_file, stored) = (spec.ca_file(), Stored { record: None, journal });
    let mut host = setup::host(node, &ca_file, Some(stored), kubelet_version.clone()).await?;
    let profile = host.profile.clone();
    setup::add_node(&mut host, cluster).await;
    setup::add_control_plane(&mut host, &spec.control_plane(&profile)).await?;
    let mut facts = RestoreFacts { local, setup: host, ..RestoreFacts::default() };
    add_files(&mut facts, spec)?;
    if facts.local.stage() == Stage::Unmade {
        facts.own_name = this_host::identity().await?.map(|(name, _)| name);
        facts.is_half_set_up = observe::stored(&ca_file)?.0.journal.is_some();
        let cri = Cri::new(&node.cri_socket)?;
        for image in spec.images() {
            if !cri.has_image(&image).await? {
                facts.missing_images.push(image);
            }
        }
    }

    let admin = ApiAccess::file(paths::ADMIN_CONF).at(spec.api);
    match facts.local.progress.as_ref().filter(|_| restore::is_live(&facts)) {
        Some(progress) => {
            facts.local.recovered_cluster = super::recovered_cluster(progress).await?
        }
        None => {
            (facts.local.others, facts.is_served_elsewhere) = tokio::join!(
                others(spec, &facts, earlier.as_ref()),
                is_served_elsewhere(spec, &facts)
            );
        }
    }
    let mut api = None;
    if facts.local.recovered_cluster.is_some() {
        facts.setup.node = observe::node(&admin, &node.name).await;
        api = Some(Api::connect(&admin).await?);
    }
    if let Some(settings) = spec.agent_settings() {
        facts.agent = agent::for_setup(&settings, api.as_ref(), facts.setup.is_fresh()).await?;
    }
    Ok(facts)
}

fn add_files(facts: &mut RestoreFacts, spec: &RestoreSpec) -> Result<(), Problem> {
    for path in restore::paths_of_interest(spec) {
        if files::exists(&path)? {
            let is_same = spec.archive.index.file(&path).is_some_and(|entry| {
                path.metadata().is_ok_and(|it| it.is_file() && it.len() == entry.size)
                    && std::fs::read(&path)
                        .is_ok_and(|bytes| crypto::sha256(&bytes) == entry.sha256)
            });
            facts.present.insert(path, is_same);
        }
    }
    Ok(())
}

/// The archive's members, and those that this host has known since.
async fn others(
    spec: &RestoreSpec,
    facts: &RestoreFacts,
    earlier: Option<&Recovery>,
) -> Vec<Other> {
    let (local, index) = (&facts.local, &spec.archive.index);
    let mut known = index.snapshot.clone().map(|snapshot| snapshot.members).unwrap_or_default();
    let lost = earlier.iter().flat_map(|it| &it.lost).map(|lost| lost.member.clone());
    merge_members(&mut known, lost.collect());
    let on_disk = local.disk.member.clone().and_then(|disk| disk.members);
    merge_members(&mut known, on_disk.unwrap_or_default());
    // Only a running member knows the names of all.
    if known.iter().any(|member| member.name.is_empty())
        && local.running.contains(&Component::Etcd)
        && let Some(etcd) = etcd_at(&index.pki_dir, [EtcdUrl::client(spec.api.ip())]).await
        && let Ok((listed, _)) = etcd.members(LONG_TIMEOUT).await
    {
        merge_members(&mut known, listed);
    }
    let is_here = |member: &Member| {
        member.address().is_some_and(|address| facts.setup.machine.has_address(address))
            || member.peer_urls == spec.etcd.initial_member.peer_urls
    };
    let (here, elsewhere): (Vec<_>, _) = known.into_iter().partition(is_here);
    let here = here.into_iter().map(|member| Other { member, seen: Reachability::Replaced });
    here.chain(probe_members(elsewhere).await).collect()
}

/// While this host's own API server runs, an answer may be its own.
async fn is_served_elsewhere(spec: &RestoreSpec, facts: &RestoreFacts) -> bool {
    let ask = async {
        let Archive { path, index, .. } = &spec.archive;
        let ca = archive::read_text(path, index.file(spec.ca_file())?).ok()?;
        let api = Api::trusting(&spec.endpoint.url(), &ca).ok()?.within(PROBE_TIMEOUT);
        Some(api.text("/readyz").await.map_or_else(|it| it.is(401) || it.is(403), |_| true))
    };
    !facts.local.running.contains(&Component::ApiServer) && ask.await == Some(true)
}
