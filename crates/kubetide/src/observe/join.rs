//! The facts that `join` plans from.

use std::path::{Path, PathBuf};

use kubetide_core::config::JoinConfig;
use kubetide_core::engine::Failure;
use kubetide_core::health::drift::manual_edits;
use kubetide_core::kube::{ApiAccess, CaPin, Component, paths};
use kubetide_core::planner::join::{self, Discovered, JoinFacts, MembershipFacts};
use kubetide_core::planner::setup::SetupFacts;
use kubetide_core::render::certs;
use kubetide_core::render::kubeconfig::Kubeconfig;
use kubetide_drivers::api::Api;
use kubetide_drivers::etcd::LeaseId;

use super::discovery::{Discoverer, embed_files};
use super::join_etcd::Credentials;
use super::{drift, read_files, setup};
use crate::output::Activity;

/// What discovery yields.
pub struct Found {
    pins: Vec<CaPin>,
    cluster: Option<Discovered>,
    /// For a control plane.
    credentials: Option<Credentials>,
}

impl Found {
    /// A host that has got far enough no longer needs the token, which may have expired.
    pub async fn discover(
        config: &JoinConfig,
        host: &SetupFacts,
        activity: &Activity<'_>,
    ) -> Result<Self, Failure> {
        let discoverer = Discoverer { config, activity };
        let own = own_kubeconfig(&discoverer, host)?;
        let mut pins = None;
        if own.is_some() || host.stored.is_finished() {
            let asked = discoverer.pins().await?;
            if host.stored.is_finished()
                || !host.membership.ca.iter().any(|pin| asked.contains(pin))
            {
                return Ok(Self { pins: asked, cluster: None, credentials: None });
            }
            pins = Some(asked);
        }
        let kubeconfig = if let Some(own) = own { own } else { discoverer.find().await? };
        let mut cluster = discoverer.describe(kubeconfig).await?;
        let mut credentials = None;
        if config.control_plane.is_some() {
            let paths = certs::shared_files(&cluster.config).into_iter().map(|(_, path)| path);
            join::check_has_endpoint(&cluster.config).map_err(Failure::refused)?;
            join::check_shared_files(&cluster.config, &read_files(paths)?, &cluster.shared)
                .map_err(Failure::refused)?;
            let made = Credentials::new(&cluster).map_err(Failure::refused)?;
            if cluster.shared.is_empty() {
                super::shared_keys::check(&cluster.config, &made.admin).await?;
            }
            made.follow_cluster(&mut cluster).await?;
            credentials = Some(made);
        }
        let pins = pins.unwrap_or_else(|| cluster.pins.clone());
        Ok(Self { pins, cluster: Some(cluster), credentials })
    }

    pub fn ca_file(&self, config: &JoinConfig) -> PathBuf {
        self.cluster
            .as_ref()
            .map_or(config.ca_cert_path.clone(), |cluster| join::ca_file(config, &cluster.config))
    }

    pub async fn observe(
        &self,
        config: &JoinConfig,
        host: SetupFacts,
        lease: Option<LeaseId>,
    ) -> Result<JoinFacts, Failure> {
        let mut facts = JoinFacts {
            setup: host,
            cluster: self.cluster.clone(),
            pins: self.pins.clone(),
            etcd: None,
            agent: Default::default(),
        };
        let access = match (&self.cluster, &self.credentials) {
            (Some(cluster), _) if facts.setup.is_fresh() => {
                ApiAccess::text(cluster.bootstrap.clone())
            }
            (_, Some(credentials)) => credentials.admin.clone(),
            (Some(cluster), None) if kubelets_own(&facts.setup).is_none() => {
                ApiAccess::text(cluster.bootstrap.clone())
            }
            _ => ApiAccess::file(paths::KUBELET_CONF),
        };
        facts.setup.node = super::node(&access, &config.node.name).await;
        let Some(cluster) = &self.cluster else { return Ok(facts) };
        setup::add_node(&mut facts.setup, &cluster.config).await;
        let is_control_plane = config.control_plane.is_some();
        setup::add_images(&mut facts.setup, &cluster.config, &config.node, is_control_plane)
            .await?;

        let host = facts.setup.profile.clone();
        let plane = join::plane(config, &cluster.config, &host);
        let Some((plane, credentials)) = plane.zip(self.credentials.as_ref()) else {
            return Ok(facts);
        };
        setup::add_control_plane(&mut facts.setup, &plane).await?;
        setup::add_arguments(&mut facts.setup, &plane, &config.patches.contents);
        let is_resuming = !facts.setup.is_fresh();
        if is_resuming
            && super::ready_api(&ApiAccess::file(paths::ADMIN_CONF).at(plane.api)).await.is_ok()
        {
            facts.setup.healthy.insert(Component::ApiServer.name());
        }
        // The planner refuses a host with another cluster's CA, whose credentials would only fail here.
        let own_ca = &facts.setup.membership.ca;
        let is_same_cluster = own_ca.is_empty() || own_ca.iter().any(|pin| self.pins.contains(pin));
        if is_same_cluster {
            let api = Api::connect(&credentials.admin).await?;
            if let Some(settings) = join::agent_settings(config, &super::agent::config(&api).await?)
            {
                facts.agent = super::agent::for_setup(&settings, Some(&api), !is_resuming).await?;
            }
        }
        if let Some(local) = cluster.config.etcd.local().filter(|_| is_same_cluster) {
            let etcd =
                credentials.observe(cluster, local, &config.node.cri_socket, is_resuming, lease);
            facts.etcd = Some(etcd.await?);
        }
        if is_same_cluster && !is_resuming {
            let (api, own) = (Api::connect(&credentials.admin).await?, &mut facts.setup);
            own.manual_edits = manual_edits(&drift::control_planes(&api).await?, &cluster.config);
            let has_quorum =
                |etcd: &&MembershipFacts| etcd.status.known().is_some_and(|it| it.confirmed);
            let etcd = match &facts.etcd {
                None => drift::external_etcd(&own.planned),
                stacked => stacked.as_ref().filter(has_quorum).map(|it| it.access.clone()),
            };
            if let Some(etcd) = etcd {
                own.wrong_encryption_keys =
                    drift::wrong_encryption_keys(&own.planned, &api, &etcd).await?;
            }
        }
        Ok(facts)
    }
}

/// A credential that an unfinished join has already put on this host.
fn own_kubeconfig(
    discoverer: &Discoverer,
    host: &SetupFacts,
) -> Result<Option<Kubeconfig>, Failure> {
    let Some(record) = host.stored.record.as_ref().filter(|_| !host.stored.is_finished()) else {
        return Ok(None);
    };
    if discoverer.config.control_plane.is_none() {
        return Ok(kubelets_own(host));
    }
    // A control plane's kubelet talks to an API server that may not be up yet.
    let has_ca = record.ca_file.exists() && record.ca_file.with_extension("key").exists();
    let endpoint = discoverer.given_endpoint().filter(|_| has_ca);
    endpoint.map(|endpoint| discoverer.by_own_ca(endpoint, &record.ca_file)).transpose()
}

/// The kubelet writes its kubeconfig first, and gets the certificate that it names afterwards.
fn kubelets_own(host: &SetupFacts) -> Option<Kubeconfig> {
    let path = Path::new(paths::KUBELET_CONF);
    embed_files(Kubeconfig::parse(host.files.get(path)?).ok()?, path).ok()
}
