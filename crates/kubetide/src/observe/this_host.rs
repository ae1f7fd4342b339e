//! This host's node name and file layout, whichever tool set it up.

use std::path::{Path, PathBuf};

use kubetide_core::Problem;
use kubetide_core::codec::yaml;
use kubetide_core::config::ResetConfig;
use kubetide_core::kube::{NodeName, paths};
use kubetide_core::state::Stored;
use kubetide_core::state::layout::{Layout, LayoutFacts, StackedEtcd};
use kubetide_core::state::reset::Evidence;
use kubetide_drivers::etcd;
use kubetide_drivers::{files, machine, systemd};

use super::{certs, read_files};

/// The name under which this host is a node, and the file that holds its cluster's CA.
pub async fn identity() -> Result<Option<(NodeName, PathBuf)>, Problem> {
    let (stored, _) = super::usual_stored()?;
    if let Some(record) = stored.record {
        return Ok(Some((record.node, record.ca_file)));
    }
    // A reset deletes the kubelet's certificate before it is done.
    let assumed = || Evidence::saved(&stored).and_then(|_| machine::hostname().parse().ok());
    let Some(name) = kubelets_name().or_else(assumed) else { return Ok(None) };
    Ok(Some((name, layout_facts(&stored).await?.pki_dir(&stored).join("ca.crt"))))
}

/// Its Node's name, or else the one that a kubelet would give it.
pub async fn name() -> Result<NodeName, Problem> {
    identity().await?.map_or_else(|| machine::hostname().parse(), |(name, _)| Ok(name))
}

pub(super) fn kubelets_name() -> Option<NodeName> {
    let user = certs::in_kubeconfig(Path::new(paths::KUBELET_CONF)).ok()??.common_name;
    user.strip_prefix("system:node:")?.parse().ok()
}

pub async fn layout(stored: &Stored) -> Result<(Layout, LayoutFacts), Problem> {
    let layout_facts = layout_facts(stored).await?;
    Ok((Layout::locate(&ResetConfig::default(), stored, &layout_facts)?, layout_facts))
}

/// For a caller that knows of no other place for the CA than the usual one.
pub async fn usual_layout() -> Result<(Layout, LayoutFacts), Problem> {
    layout(&super::usual_stored()?.0).await
}

/// This host's stacked etcd member, if it has one.
pub async fn member() -> Result<Option<StackedEtcd>, Problem> {
    let (stored, _) = super::usual_stored()?;
    let layout_facts = LayoutFacts { sockets: Vec::new(), ..layout_facts(&stored).await? };
    Ok(Layout::locate(&ResetConfig::default(), &stored, &layout_facts)?.stacked_etcd().cloned())
}

pub(super) async fn layout_facts(stored: &Stored) -> Result<LayoutFacts, Problem> {
    let (kubelet_args, etcd_service) =
        tokio::join!(systemd::command_line(systemd::KUBELET), systemd::unit("etcd.service"));
    let has_etcd_service = etcd_service?.is_some_and(|unit| unit.active || unit.enabled);
    Ok(LayoutFacts { has_etcd_service, ..read_layout_facts(stored, kubelet_args?)? })
}

pub(super) fn read_layout_facts(
    stored: &Stored,
    kubelet_args: Vec<String>,
) -> Result<LayoutFacts, Problem> {
    let mut layout_facts = LayoutFacts {
        files: read_files(LayoutFacts::files_of_interest())?,
        kubelet_args,
        sockets: machine::cri_sockets(),
        default_etcd_data: etcd::read_data_dir(Path::new(paths::DEFAULT_ETCD_DIR))?,
        ..LayoutFacts::default()
    };
    let config = files::read(layout_facts.kubelet_config_file()).ok();
    layout_facts.kubelet_config =
        config.and_then(|text| yaml::parse(&text).ok()).unwrap_or_default();
    let pki_dir = layout_facts.pki_dir(stored);
    layout_facts.has_api_certificate = files::exists(&pki_dir.join("apiserver.crt"))?;
    layout_facts.has_member_certificate =
        files::exists(&pki_dir.join("etcd/healthcheck-client.crt"))?;
    Ok(layout_facts)
}
