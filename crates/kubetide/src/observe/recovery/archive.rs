//! The facts that `restore` plans from.

use std::path::Path;

use kubetide_core::etcd::{EtcdUrl, Member};
use kubetide_core::planner::recovery::blueprint::{Archive, Blueprint};
use kubetide_core::planner::recovery::restore::{self, RestoreFacts};
use kubetide_core::planner::recovery::{Other, Sighting, Stage, merge_members};
use kubetide_core::render::manifests::Component;
use kubetide_core::state::recovery::Recovery;
use kubetide_core::state::{Intent, Journal, Stored};
use kubetide_core::step::ApiAccess;
use kubetide_core::version::KubernetesVersion;
use kubetide_core::{Fact, Problem, Secret, paths};
use kubetide_drivers::api::Api;
use kubetide_drivers::cri::Cri;
use kubetide_drivers::{archive, crypto, files, pki};

use super::{QUORUM_PATIENCE, etcd_at, look_at};
use crate::observe::{self, GLANCE, agent, setup, this_host};

/// Checks every byte of it.
pub fn read(path: &Path) -> Result<Archive, Problem> {
    let index = archive::inspect(path)?;
    let mut texts = std::collections::BTreeMap::new();
    for entry in index.entries.iter().filter(|entry| Archive::wants_text(entry)) {
        let text = String::from_utf8_lossy(&archive::read(path, entry)?).into_owned();
        texts.insert(entry.name.clone(), Secret::new(text));
    }
    let served = index.file(index.pki_dir.join("apiserver.crt"));
    let served = served.map(|entry| archive::read_text(path, entry)).transpose()?;
    let api_certificate = served.and_then(|pem| pki::certificates(&pem).ok()?.into_iter().next());
    Ok(Archive { path: path.to_owned(), index, texts, api_certificate })
}

pub async fn observe(
    blueprint: &Blueprint,
    kubelet_version: &Fact<KubernetesVersion>,
) -> Result<RestoreFacts, Problem> {
    let Blueprint { node, cluster, etcd, .. } = blueprint;
    let (earlier, disk) = (super::progress()?, super::disk(&etcd.data_dir, None)?);
    let progress = (earlier.clone())
        .filter(|it| restore::continues(blueprint, it) && disk.stage(it) != Stage::Unmade);
    let site = super::site(&etcd.data_dir, &node.cri_socket, progress).await?;

    // What `init` would read from its journal: that the work has begun, and when.
    let journal = site.progress.as_ref().map(|it| Journal::new(it.started, Intent::Join));
    let (ca_file, stored) = (blueprint.ca_file(), Stored { record: None, journal });
    let mut host = setup::host(node, &ca_file, Some(stored), kubelet_version.clone()).await?;
    let profile = host.profile.clone();
    setup::add_node(&mut host, cluster).await;
    setup::add_control_plane(&mut host, &blueprint.control_plane(&profile)).await?;
    let mut facts = RestoreFacts { site, setup: host, ..RestoreFacts::default() };
    add_files(&mut facts, blueprint)?;
    if facts.site.stage() == Stage::Unmade {
        facts.own_name = this_host::identity().await?.map(|(name, _)| name);
        facts.is_half_set_up = observe::stored(&ca_file)?.0.journal.is_some();
        let cri = Cri::new(&node.cri_socket)?;
        for image in blueprint.images() {
            if !cri.has_image(&image).await? {
                facts.missing_images.push(image);
            }
        }
    }

    let admin = ApiAccess::file(paths::ADMIN_CONF).at(blueprint.api);
    match facts.site.progress.as_ref().filter(|_| restore::is_live(&facts)) {
        Some(progress) => facts.site.revived = super::revived(progress).await?,
        None => {
            (facts.site.others, facts.is_served_elsewhere) = tokio::join!(
                others(blueprint, &facts, earlier.as_ref()),
                is_served_elsewhere(blueprint, &facts)
            );
        }
    }
    let mut api = None;
    if facts.site.revived.is_some() {
        facts.setup.node = observe::node(&admin, &node.name).await;
        api = Some(Api::connect(&admin).await?);
    }
    if let Some(settings) = blueprint.agent_settings() {
        facts.agent = agent::for_setup(&settings, api.as_ref(), facts.setup.is_fresh()).await?;
    }
    Ok(facts)
}

fn add_files(facts: &mut RestoreFacts, blueprint: &Blueprint) -> Result<(), Problem> {
    for path in restore::paths_of_interest(blueprint) {
        if files::exists(&path)? {
            let is_same = blueprint.archive.index.file(&path).is_some_and(|entry| {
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
    blueprint: &Blueprint,
    facts: &RestoreFacts,
    earlier: Option<&Recovery>,
) -> Vec<Other> {
    let (site, index) = (&facts.site, &blueprint.archive.index);
    let mut known = index.snapshot.clone().map(|snapshot| snapshot.members).unwrap_or_default();
    let lost = earlier.iter().flat_map(|it| &it.lost).map(|lost| lost.member.clone());
    merge_members(&mut known, lost.collect());
    let on_disk = site.disk.member.clone().and_then(|disk| disk.members);
    merge_members(&mut known, on_disk.unwrap_or_default());
    // Only a running member knows the names of all.
    if known.iter().any(|member| member.name.is_empty())
        && site.running.contains(&Component::Etcd)
        && let Some(etcd) = etcd_at(&index.pki_dir, [EtcdUrl::client(blueprint.api.ip())]).await
        && let Ok((listed, _)) = etcd.members(QUORUM_PATIENCE).await
    {
        merge_members(&mut known, listed);
    }
    let is_here = |member: &Member| {
        member.address().is_some_and(|address| facts.setup.machine.has_address(address))
            || member.peer_urls == blueprint.etcd.founder.peer_urls
    };
    let (here, elsewhere): (Vec<_>, _) = known.into_iter().partition(is_here);
    let here = here.into_iter().map(|member| Other { member, seen: Sighting::Replaced });
    here.chain(look_at(elsewhere).await).collect()
}

/// While this host's own API server runs, an answer may be its own.
async fn is_served_elsewhere(blueprint: &Blueprint, facts: &RestoreFacts) -> bool {
    let ask = async {
        let Archive { path, index, .. } = &blueprint.archive;
        let ca = archive::read_text(path, index.file(blueprint.ca_file())?).ok()?;
        let api = Api::trusting(&blueprint.endpoint.url(), &ca).ok()?.within(GLANCE);
        Some(api.text("/readyz").await.map_or_else(|it| it.is(401) || it.is(403), |_| true))
    };
    !facts.site.running.contains(&Component::ApiServer) && ask.await == Some(true)
}
