//! The facts that `recover` plans from.

use std::path::Path;

use futures::future::join_all;
use kubetide_core::etcd::{EtcdUrl, Member};
use kubetide_core::kube::{Component, paths};
use kubetide_core::planner::recovery::manifest::Manifest;
use kubetide_core::planner::recovery::recover::{RecoverFacts, parked};
use kubetide_core::planner::recovery::{Reachability, Stage, merge_members};
use kubetide_core::{Problem, Secret, problem};
use kubetide_drivers::files;

use super::{etcd_at, probe_members};
use crate::observe::admin::ControlPlane;
use crate::observe::etcd::LONG_TIMEOUT;
use crate::observe::{self, PROBE_TIMEOUT, this_host};

pub async fn observe() -> Result<RecoverFacts, Problem> {
    let here = ControlPlane::here().await?.ok_or_else(|| {
        problem!(WrongRole, "this host is not a control plane")
            .next("run this on one that has survived; if there is none: kubetide restore FILE")
    })?;
    let mut progress = super::progress()?;
    let in_place = files::read_optional(&Component::Etcd.manifest_path())?;
    let is_parked = in_place.is_none();
    let text = match (in_place, &progress) {
        (None, Some(progress)) => files::read_optional(&parked(progress))?,
        (text, _) => text,
    };
    let text = text.ok_or_else(|| {
        problem!(NotFound, "there is no {}", Component::Etcd.manifest_path().display())
            .next("if it was moved away, put it back; an external etcd is fixed with its own tools")
    })?;
    let manifest = Manifest::parse(Component::Etcd, &text)?;
    let data_dir = manifest.etcd_settings()?.data_dir;
    let earlier = progress.iter().flat_map(|it| &it.lost).map(|lost| lost.member.clone());
    let earlier = Vec::from_iter(earlier);
    // With its manifest in place, the old member may have run, and moved on, since the last run.
    let disk = super::disk(&data_dir, None)?;
    progress.take_if(|it| !is_parked && disk.stage(it) != Stage::Placed);

    let (layout, _) = this_host::layout(&observe::stored(&here.ca_file)?.0).await?;
    let socket = layout.socket();
    let mut facts = RecoverFacts {
        local: super::local(&data_dir, &socket, progress).await?,
        node: here.name,
        api: here.address,
        socket,
        endpoint: observe::server_of(Path::new(paths::ADMIN_CONF)),
        manifest: Secret::new(text),
        is_parked,
        own: None,
        committed: None,
        has_quorum: false,
        agent: None,
    };
    match &facts.local.progress {
        Some(progress) if !is_parked => {
            facts.local.recovered_cluster = super::recovered_cluster(progress).await?;
            facts.agent = observe::agent::status().await.ok();
        }
        _ => {
            let pki_dir = here.ca_file.parent().unwrap_or(Path::new(paths::DEFAULT_PKI_DIR));
            add_members(&mut facts, &manifest, earlier, pki_dir).await;
        }
    }
    Ok(facts)
}

/// A member that has been cut off may not know of the latest to join, so every list counts.
async fn add_members(
    facts: &mut RecoverFacts,
    manifest: &Manifest,
    earlier: Vec<Member>,
    pki_dir: &Path,
) {
    let (local, pod) = (&mut facts.local, manifest.read());
    let urls = |flag| Vec::from_iter(EtcdUrl::list(pod.flag(flag).unwrap_or_default()));
    let own_urls = urls("initial-advertise-peer-urls");
    let is_own = |member: &Member| member.peer_urls.iter().any(|url| own_urls.contains(url));
    let mut known = local.disk.member.clone().and_then(|disk| disk.members).unwrap_or_default();
    if local.progress.is_some() {
        merge_members(&mut known, earlier);
    }
    local.others = probe_members(known.iter().filter(|it| !is_own(it)).cloned().collect()).await;

    let own = urls("advertise-client-urls").into_iter().next();
    let own = own.filter(|_| local.running.contains(&Component::Etcd));
    let running =
        local.others.iter().filter(|other| matches!(other.seen, Reachability::Running(_)));
    let hints = running.flat_map(|other| other.member.likely_client_urls()).chain(own.clone());
    let etcd = etcd_at(pki_dir, Vec::from_iter(hints)).await;
    if let Some(etcd) = &etcd
        && let Ok((listed, has_quorum)) = etcd.members(LONG_TIMEOUT).await
    {
        facts.has_quorum = has_quorum;
        merge_members(&mut known, listed);
    }
    facts.own = known.iter().find(|member| is_own(member)).cloned();
    known.retain(|member| !is_own(member));
    let newly_known = known.split_off(local.others.len());
    local.others.iter_mut().zip(known).for_each(|(other, member)| other.member = member);
    local.others.extend(probe_members(newly_known).await);

    let cluster = local.disk.identity().map(|identity| identity.cluster);
    let committed = async |url: Option<EtcdUrl>| {
        let client = etcd.as_ref()?.client(&url?).ok()?;
        let status = tokio::time::timeout(PROBE_TIMEOUT, client.status()).await.ok()?.ok()?;
        (Some(status.identity.cluster) == cluster).then_some(status.committed_index)
    };
    facts.committed = committed(own).await;
    join_all(local.others.iter_mut().map(async |other| {
        if let Reachability::Running(index) = &mut other.seen {
            *index = committed(other.member.likely_client_urls().into_iter().next()).await;
        }
    }))
    .await;
}
