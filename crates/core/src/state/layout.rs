//! Where this host keeps its part of the cluster, worked out from what is on it.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::reset::Evidence;
use crate::base::words::list;
use crate::codec::yaml;
use crate::config::ResetConfig;
use crate::etcd::{EtcdAccess, EtcdCredential, EtcdUrl, Identity, Member, MemberStatus};
use crate::facts::{Files, flag_value};
use crate::kube::{Component, CriSocket, paths};
use crate::state::Stored;
use crate::{Problem, problem};

#[derive(Clone, Debug, Default)]
pub struct LayoutFacts {
    /// The static pod manifests and the kubelet's configuration files.
    pub files: Files,
    /// The kubelet's configuration, wherever its `--config` has it.
    pub kubelet_config: serde_json::Value,
    /// The kubelet's command line, as it runs or would run.
    pub kubelet_args: Vec<String>,
    /// The well-known CRI sockets that exist.
    pub sockets: Vec<CriSocket>,
    /// Whether the PKI directory has an API server's certificate.
    pub has_api_certificate: bool,
    /// Whether the PKI directory has the etcd client certificate that only stacked members are given.
    pub has_member_certificate: bool,
    /// Whether systemd runs, or would run, an etcd of its own.
    pub has_etcd_service: bool,
    /// What is in etcd's default data directory.
    pub default_etcd_data: Option<EtcdOnDisk>,
}

/// What a member's data directory says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdOnDisk {
    pub identity: Option<Identity>,
    pub members: Option<Vec<Member>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Layout {
    pub cri_socket: Option<CriSocket>,
    /// The kubelet's root, and the usual directory, which holds its configuration in any case.
    pub kubelet_dirs: BTreeSet<PathBuf>,
    pub kubelet_cert_dir: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cgroup_root: Option<PathBuf>,
    /// The cluster's own first. The order never changes, since it names the set-aside copies.
    pub pki_dirs: Vec<PathBuf>,
    pub etcd: LocalEtcd,
    pub pod_subnets: Vec<IpNet>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum LocalEtcd {
    #[default]
    None,
    Stacked(StackedEtcd),
    /// A static pod that no API server here uses, as on the hosts of an external etcd cluster.
    Standalone,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StackedEtcd {
    /// Unset when nothing proves which directory is this member's.
    pub data_dir: Option<PathBuf>,
    /// The directory above `etcd/ca.crt`.
    pub pki_dir: PathBuf,
    pub peer_urls: Vec<EtcdUrl>,
    /// This member's client URLs, and those of the peers that it first joined.
    pub hints: BTreeSet<EtcdUrl>,
}

impl StackedEtcd {
    pub fn access(
        &self,
        on_disk: Option<&EtcdOnDisk>,
        status: Option<&MemberStatus>,
    ) -> EtcdAccess {
        let members = on_disk.iter().flat_map(|disk| disk.members.iter().flatten());
        // Until 3.5.20, etcd's database has only the peer URLs of a member.
        let last_known = members.flat_map(|member| {
            member.client_urls.iter().cloned().chain(member.address().map(EtcdUrl::client))
        });
        let listed_now = status.map(MemberStatus::client_urls).unwrap_or_default();
        EtcdAccess {
            credential: EtcdCredential::of_member(&self.pki_dir),
            hints: self.hints.iter().cloned().chain(last_known).chain(listed_now).collect(),
        }
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.peer_urls.iter().find_map(EtcdUrl::address)
    }
}

impl LayoutFacts {
    pub fn files_of_interest() -> Vec<PathBuf> {
        let manifests = Component::ALL.map(|component| component.manifest_path());
        let kubelet = [paths::KUBELET_INSTANCE_CONFIG, paths::KUBELET_CONFIG].map(PathBuf::from);
        manifests.into_iter().chain(kubelet).collect()
    }

    /// The directory that this host's cluster keeps its certificates in.
    pub fn pki_dir(&self, stored: &Stored) -> PathBuf {
        let api = self.files.manifest(Component::ApiServer);
        let from_api = api.as_ref().and_then(|api| api.host_path("k8s-certs")).map(PathBuf::from);
        // A worker's `caCertPath` may lie in a directory of other people's certificates.
        let ca_file = stored.record.as_ref().map(|record| &record.ca_file);
        let from_record = ca_file.filter(|file| file.ends_with("ca.crt")).and_then(|f| f.parent());
        from_record.map(Path::to_owned).or(from_api).unwrap_or(paths::DEFAULT_PKI_DIR.into())
    }

    pub fn kubelet_config_file(&self) -> &Path {
        Path::new(self.kubelet_flag("config").unwrap_or(paths::KUBELET_CONFIG))
    }

    fn kubelet_flag(&self, name: &str) -> Option<&str> {
        flag_value(&self.kubelet_args, name)
    }

    /// Another runtime would list none of the pods, and they would lose their files while running.
    fn check_socket(&self, config: &ResetConfig) -> Result<(), Problem> {
        match (&config.cri_socket, self.kubelets_socket()) {
            (Some(named), Some(own))
                if !named.is_same(&own)
                    && self.sockets.iter().any(|socket| socket.is_same(&own)) =>
            {
                Err(problem!(Usage, "the kubelet uses the runtime at {own}, not {named}")
                    .next("leave out --cri-socket, or the configuration's criSocket"))
            }
            _ => Ok(()),
        }
    }

    fn kubelets_socket(&self) -> Option<CriSocket> {
        let configured = |path| {
            let document = yaml::parse(self.files.get(path)?).ok()?;
            document["containerRuntimeEndpoint"].as_str()?.parse().ok()
        };
        let flag =
            self.kubelet_flag("container-runtime-endpoint").and_then(|text| text.parse().ok());
        flag.or_else(|| configured(paths::KUBELET_CONFIG))
            .or_else(|| configured(paths::KUBELET_INSTANCE_CONFIG))
    }
}

impl Layout {
    pub fn locate(
        config: &ResetConfig,
        stored: &Stored,
        facts: &LayoutFacts,
    ) -> Result<Self, Problem> {
        let mut layout =
            Evidence::saved(stored).map(|saved| saved.layout.clone()).unwrap_or_default();
        let record = stored.record.as_ref();

        facts.check_socket(config)?;
        // The saved one comes last, so that a mistyped flag does not outlast its run.
        let named = config.cri_socket.clone().or(facts.kubelets_socket()).or(layout.cri_socket);
        layout.cri_socket = match named.or(record.map(|record| record.cri_socket.clone())) {
            Some(socket) => Some(socket),
            None if facts.sockets.len() > 1 => {
                return Err(problem!(
                    Usage,
                    "this host has several runtimes: {}",
                    list(&facts.sockets)
                )
                .next("set containerRuntimeEndpoint in the kubelet's configuration; for a reset: kubetide reset --cri-socket SOCKET"));
            }
            None => facts.sockets.first().cloned(),
        };

        let absolute =
            |name| facts.kubelet_flag(name).map(PathBuf::from).filter(|dir| dir.is_absolute());
        layout
            .kubelet_dirs
            .extend(absolute("root-dir").into_iter().chain([paths::KUBELET_DIR.into()]));
        layout.kubelet_cert_dir = layout.kubelet_cert_dir.or(absolute("cert-dir"));
        let cgroup_root =
            facts.kubelet_flag("cgroup-root").or(facts.kubelet_config["cgroupRoot"].as_str());
        layout.cgroup_root = layout.cgroup_root.or(cgroup_root.map(PathBuf::from));
        let pki_dirs = [facts.pki_dir(stored), paths::DEFAULT_PKI_DIR.into()];
        for dir in pki_dirs.into_iter().chain(config.certificates_dir.clone()) {
            if !layout.pki_dirs.contains(&dir) {
                layout.pki_dirs.push(dir);
            }
        }

        if layout.etcd == LocalEtcd::None {
            layout.etcd = local_etcd(stored, facts);
        }
        if layout.pod_subnets.is_empty() {
            let manager = facts.files.manifest(Component::ControllerManager);
            let flag =
                manager.as_ref().and_then(|pod| pod.flag("cluster-cidr")).unwrap_or_default();
            layout.pod_subnets = flag.split(',').filter_map(|subnet| subnet.parse().ok()).collect();
            layout.pod_subnets.extend(record.iter().flat_map(|record| record.pod_subnets.clone()));
        }
        Ok(layout)
    }

    /// Where nothing names a runtime, it is containerd, as in kubeadm.
    pub fn socket(&self) -> CriSocket {
        self.cri_socket.clone().unwrap_or_else(CriSocket::containerd)
    }

    pub fn stacked_etcd(&self) -> Option<&StackedEtcd> {
        match &self.etcd {
            LocalEtcd::Stacked(stacked) => Some(stacked),
            LocalEtcd::None | LocalEtcd::Standalone => None,
        }
    }
}

fn local_etcd(stored: &Stored, facts: &LayoutFacts) -> LocalEtcd {
    let pki_dir = facts.pki_dir(stored);
    let recorded = stored.record.as_ref().and_then(|record| record.etcd_data_dir.clone());
    let api = facts.files.manifest(Component::ApiServer);
    let servers: Option<Vec<_>> = api
        .as_ref()
        .and_then(|api| api.flag("etcd-servers"))
        .map(|urls| EtcdUrl::list(urls).collect());
    let is_loopback = |url: &EtcdUrl| url.address().is_some_and(|address| address.is_loopback());

    if let Some(etcd) = facts.files.manifest(Component::Etcd) {
        let urls = |flag| EtcdUrl::list(etcd.flag(flag).unwrap_or_default()).collect::<Vec<_>>();
        let own = urls("advertise-client-urls");
        let serves_this_api = servers.map_or(facts.has_api_certificate, |servers| {
            servers.iter().any(|url| is_loopback(url) || own.contains(url))
        });
        if recorded.is_none() && !serves_this_api {
            return LocalEtcd::Standalone;
        }
        let peers = urls("initial-cluster").into_iter().filter_map(|entry| {
            EtcdUrl(entry.0.split_once('=')?.1.to_owned()).address().map(EtcdUrl::client)
        });
        return LocalEtcd::Stacked(StackedEtcd {
            data_dir: etcd.host_path("etcd-data").map(PathBuf::from).or(recorded),
            pki_dir,
            peer_urls: urls("initial-advertise-peer-urls"),
            hints: peers.chain(own).collect(),
        });
    }

    // The manifest is gone or damaged, which is how etcd is usually stopped.
    let uses_own_member = servers.is_some_and(|servers| servers.iter().all(is_loopback))
        && facts.has_member_certificate
        && !facts.has_etcd_service;
    if recorded.is_none() && !uses_own_member {
        return LocalEtcd::None;
    }
    let advertised = api.as_ref().and_then(|api| api.flag("advertise-address")?.parse().ok());
    let address = advertised.or(stored.record.as_ref().and_then(|record| record.address));
    let peer_urls: Vec<_> = address.map(EtcdUrl::peer).into_iter().collect();
    let is_this_members = |disk: &EtcdOnDisk| {
        let is_own = |member: &Member| disk.identity.is_some_and(|own| own.member == member.id);
        disk.members.iter().flatten().any(|member| is_own(member) && member.peer_urls == peer_urls)
    };
    let default = facts.default_etcd_data.as_ref().filter(|disk| is_this_members(disk));
    LocalEtcd::Stacked(StackedEtcd {
        data_dir: recorded.or(default.map(|_| paths::DEFAULT_ETCD_DIR.into())),
        pki_dir,
        hints: address.map(EtcdUrl::client).into_iter().collect(),
        peer_urls,
    })
}
