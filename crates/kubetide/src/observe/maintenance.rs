//! The facts that `maintain` plans from.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;
use kubetide_core::config::maintenance::Maintenance;
use kubetide_core::etcd::EtcdUrl;
use kubetide_core::facts::{Certificate, Node, PairPaths};
use kubetide_core::health::MemberStats;
use kubetide_core::kube::{
    ApiAccess, CERTIFICATE_ANNOTATION, Component, HostPort, Kind, NodeName, paths, percent_encode,
};
use kubetide_core::planner::maintain::certificates::{CertificateFacts, Published};
use kubetide_core::planner::maintain::clock::Clock;
use kubetide_core::planner::maintain::install::TimerFacts;
use kubetide_core::planner::maintain::serving::{REQUESTS, SIGNER, ServingFacts};
use kubetide_core::render::host::UNIT_DIR;
use kubetide_core::render::objects::maintenance as objects;
use kubetide_core::render::{kubelet, timer};
use kubetide_core::state::maintenance::{MaintenanceRecord, RECORD};
use kubetide_core::{Fact, Problem};
use kubetide_drivers::api::Api;
use kubetide_drivers::etcd::{self, Etcd};
use kubetide_drivers::{files, machine, pki, state, systemd};
use serde_json::Value;

use super::{PROBE_TIMEOUT, admin, agent, certs, static_pods, this_host};

/// Empty for a host that has joined since it was written.
pub fn record() -> Result<MaintenanceRecord, Problem> {
    let kubelet_keys_created = super::kubelet_keys_created();
    let found = state::unless_damaged(state::read::<MaintenanceRecord>(RECORD))?;
    let current = found.filter(|it| it.kubelet_keys_created == kubelet_keys_created);
    Ok(current
        .unwrap_or(MaintenanceRecord { kubelet_keys_created, ..MaintenanceRecord::default() }))
}

/// The cluster's, or as this host last read them. On any other machine they are the defaults.
pub async fn settings() -> Result<Maintenance, Problem> {
    if !machine::is_root() {
        return Ok(Maintenance::default());
    }
    let is_plane = admin::local_api().is_some();
    let credential = Path::new(if is_plane { paths::ADMIN_CONF } else { paths::KUBELET_CONF });
    for access in admin::candidates(credential) {
        let Ok(api) = super::probing_api(&access).await else { continue };
        match stored_settings(&api, is_plane).await {
            Err(problem) if problem.code != kubetide_core::Code::Unsupported => {}
            found => return found,
        }
    }
    Ok(record()?.settings)
}

/// A worker may not read the bucket's key, nor ask for settings that nobody has stored.
pub async fn stored_settings(api: &Api, with_key: bool) -> Result<Maintenance, Problem> {
    let [map, secret] = objects::references();
    let Some(map) = api.get(&map).await? else { return Ok(Maintenance::default()) };
    let secret = if with_key { api.get(&secret).await? } else { None };
    objects::read_settings(&map, &secret.unwrap_or_default())
}

pub async fn timer() -> Result<TimerFacts, Problem> {
    let program = agent::running_program()?;
    Ok(TimerFacts {
        has_current_copy: timer::program(&program) == timer::BINARY_COPY
            && agent::is_copy_of_own(timer::BINARY_COPY),
        files: super::read_files(timer::UNITS.map(|unit| Path::new(UNIT_DIR).join(unit)))?,
        timer: Fact::from_lookup(systemd::unit(timer::TIMER).await),
        program,
    })
}

/// Whether any of it is there.
pub fn has_timer() -> bool {
    let units = timer::UNITS.map(|unit| Path::new(UNIT_DIR).join(unit));
    units
        .into_iter()
        .chain([timer::BINARY_COPY.into()])
        .any(|path| path.exists() || files::draft_of(&path).exists())
}

pub async fn certificates() -> Result<CertificateFacts, Problem> {
    let (layout, layout_facts) = this_host::usual_layout().await?;
    let serving = PairPaths::new(
        layout.kubelet_cert_dir.as_deref().unwrap_or(Path::new(paths::KUBELET_PKI_DIR)),
        "kubelet",
    );
    // The kubelet calls its own HOST@TIME. Any other is the operator's.
    let config = &layout_facts.kubelet_config;
    let is_in_use = config["serverTLSBootstrap"] != true && config["tlsCertFile"].is_null();
    let own = certs::in_file(&serving.certificate)
        .ok()
        .filter(|it| is_in_use && it.common_name.contains('@'));
    Ok(CertificateFacts {
        now: Timestamp::now(),
        inventory: certs::inventory(&certs::directory())?,
        serving: own.map(|certificate| (serving, certificate)),
        validity: None,
        kubelet_health_url: kubelet::health_url_in(&config.to_string()),
    })
}

pub async fn clock() -> Result<Clock, Problem> {
    let servers: Vec<HostPort> = match admin::local_api() {
        None => super::server_of(paths::KUBELET_CONF.as_ref()).into_iter().collect(),
        Some(own) => {
            let member = this_host::member().await?;
            let on_disk =
                member.as_ref().and_then(|it| etcd::read_data_dir(it.data_dir.as_ref()?).ok()?);
            let members = on_disk.into_iter().flat_map(|disk| disk.members).flatten();
            let others =
                members.filter_map(|it| it.address()).filter(|address| *address != own.ip());
            others.map(|address| SocketAddr::new(address, own.port()).into()).collect()
        }
    };
    let ask = async |server: &HostPort| {
        Api::unverified(&server.url()).ok()?.within(PROBE_TIMEOUT).clock_ahead().await
    };
    let (ahead, is_synchronized) =
        tokio::join!(super::gather(servers.iter().map(ask)), machine::is_clock_synchronized());
    Ok(Clock { now: Timestamp::now(), boot: machine::boot(), is_synchronized, ahead })
}

/// What workers have published, and what has been signed for them.
pub async fn workers(
    api: &Api,
    ca_file: &Path,
) -> Result<(Vec<Published>, BTreeMap<NodeName, Certificate>), Problem> {
    let ca = files::read(ca_file)?;
    let published = |node: Node| {
        let pem = node.annotations.get(CERTIFICATE_ANNOTATION).filter(|_| !node.ready)?.clone();
        Some(Published {
            pair: pki::observe_pair(&pem, None, Some(&ca)).ok()?,
            node: node.name,
            pem,
        })
    };
    let map = api.get(&objects::renewed_reference()).await?.unwrap_or_default();
    let offered = |(node, pem): (&String, &Value)| {
        Some((node.parse().ok()?, pki::certificate(pem.as_str()?).ok()?))
    };
    let offered = map["data"].as_object().into_iter().flatten().filter_map(offered).collect();
    Ok((nodes(api).await?.into_iter().filter_map(published).collect(), offered))
}

pub async fn serving_requests(access: &ApiAccess) -> Result<ServingFacts, Problem> {
    let api = Api::connect(access).await?;
    let mut requests = api
        .list(&format!(
            "{REQUESTS}?fieldSelector={}",
            percent_encode(&format!("spec.signerName={SIGNER}"))
        ))
        .await?;
    requests.retain(|it| it["status"]["conditions"].as_array().is_none_or(Vec::is_empty));
    let asked = |object: &Value| {
        pki::asked_in(&BASE64_STANDARD.decode(object["spec"]["request"].as_str()?).ok()?)
    };
    if requests.is_empty() {
        return Ok(ServingFacts::default());
    }
    let names = |service: Value| {
        let [name, namespace] =
            ["name", "namespace"].map(|key| service["metadata"][key].as_str().unwrap_or_default());
        [name.to_owned(), format!("{name}.{namespace}")]
    };
    Ok(ServingFacts {
        nodes: nodes(&api).await?,
        service_subnets: super::nodes::probe_config(access).await?.networking.service_subnets,
        service_names: api
            .list(&Kind::Service.collection_path(None))
            .await?
            .into_iter()
            .flat_map(names)
            .collect(),
        pending: requests
            .into_iter()
            .map(|object| (asked(&object), object))
            .map(|(asked, object)| (object, asked))
            .collect(),
        api_certificate: certs::in_file(&certs::directory().join("apiserver.crt")).ok(),
    })
}

async fn nodes(api: &Api) -> Result<Vec<Node>, Problem> {
    Ok(api.list_as(&Kind::Node.collection_path(None), Node::from_object).await?)
}

/// This host's etcd member and its quota, if it has one that answers.
pub async fn own_member() -> Option<(MemberStats, u64)> {
    let (member, pod) = (this_host::member().await.ok()??, static_pods::manifest(Component::Etcd)?);
    let etcd = Etcd::new(&member.access(None, None)).await.ok()?.within(PROBE_TIMEOUT);
    let status = etcd
        .client(&EtcdUrl::list(pod.flag("advertise-client-urls")?).next()?)
        .ok()?
        .status()
        .await
        .ok()?;
    Some((status.into(), super::etcd::quota_in(Some(&pod))))
}
