//! The control plane to restore: an archive's contents, adapted to this host.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use super::manifest::{EtcdSettings, Manifest};
use crate::agent::Settings;
use crate::backup::{Entry, Etcd, Index, Role};
use crate::config::{
    AgentConfig, AgentFlags, ClusterConfig, ComponentConfig, NodeRegistration, Timeouts,
};
use crate::facts::{Certificate, Damage, PairPaths, StaticPod};
use crate::kube::{CONTROLLERS, Component, CriSocket, Host, HostPort, ImageRef, NodeName, paths};
use crate::planner::agent;
use crate::render::certs::{self, Authority, KubeconfigSpec};
use crate::render::{ControlPlaneNode, HostProfile, manifests};
use crate::{Code, Problem, Secret, problem};

/// An archive that has been read and verified.
#[derive(Clone, Debug)]
pub struct Archive {
    pub path: PathBuf,
    pub index: Index,
    /// Of the entries that [`Archive::wants_text`], by name.
    pub texts: BTreeMap<String, Secret>,
    pub api_certificate: Option<Certificate>,
    pub kubelet_client: Option<Certificate>,
    pub damaged_keys: Damage,
}

impl Archive {
    pub fn wants_text(entry: &Entry) -> bool {
        use Role::{ClusterConfiguration, KubeletConfiguration, Manifest, Settings};
        matches!(entry.role, ClusterConfiguration | KubeletConfiguration | Settings | Manifest)
    }

    fn text(&self, entry: Option<&Entry>) -> Option<&str> {
        self.texts.get(&entry?.name).map(Secret::expose)
    }

    fn document(&self, role: Role) -> Option<&str> {
        self.text(self.index.entry(role))
    }
}

/// What this host is to be called, and where it is.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub name: NodeName,
    pub address: IpAddr,
    pub socket: CriSocket,
}

#[derive(Clone, Debug)]
pub struct RestoreSpec {
    pub archive: Archive,
    /// With the names and the endpoint that this host's certificates and kubeconfigs need.
    pub cluster: ClusterConfig,
    /// Where the cluster's nodes and clients look for the API.
    pub endpoint: HostPort,
    pub node: NodeRegistration,
    pub api: SocketAddr,
    pub kubelet: ComponentConfig,
    pub agent: AgentConfig,
    pub timeouts: Timeouts,
    pub manifests: Vec<Manifest>,
    pub etcd: EtcdSettings,
}

impl RestoreSpec {
    pub fn new(archive: Archive, place: Place, agent: &AgentFlags) -> Result<Self, Problem> {
        let index = &archive.index;
        if let Etcd::External { .. } = index.etcd {
            return Err(problem!(
                Unsupported,
                "its cluster has an external etcd, which kubetide does not run"
            )
            .next("restore that etcd with its own tools; tar unpacks the archive"));
        }
        if place.address.is_ipv4() != index.api.is_ipv4() {
            let summary =
                format!("{} is not of the same IP family as {}", place.address, index.api.ip());
            return Err(
                Problem::new(Code::Usage, summary).next("pass --apiserver-advertise-address")
            );
        }
        let lacks = |what: &str| problem!(InvalidArchive, "it lacks {what}");
        let api = SocketAddr::new(place.address, index.api.port());
        let stored = archive.document(Role::ClusterConfiguration).unwrap_or_default();
        let (mut cluster, _) = ClusterConfig::from_stored(stored, api.port())?;
        let kubelet = archive.document(Role::KubeletConfiguration);
        let kubelet =
            ComponentConfig::from_stored(kubelet.ok_or(lacks("the kubelet's settings"))?)?;
        let settings = archive.document(Role::Settings);
        let settings = settings.map(|text| AgentConfig::from_stored("its settings", text));
        let agent = settings.transpose()?.unwrap_or_default().with(agent)?;

        let node = NodeRegistration {
            image_pull_serial: false,
            ..NodeRegistration::plain(place.name.clone(), place.socket)
        };
        let (timeouts, host) = (Timeouts::default(), HostProfile::default());
        let plane = ControlPlaneNode {
            cluster: &cluster,
            node: &node,
            api,
            timeouts: &timeouts,
            host: &host,
        };
        let mut manifests = Vec::new();
        for component in Component::ALL {
            let text = archive.text(index.file(component.manifest_path()));
            let mut manifest = match text.map(|text| Manifest::parse(component, text)) {
                Some(Ok(manifest)) => manifest,
                // The controllers' say nothing of where the data is, so they can be made again.
                _ if CONTROLLERS.contains(&component) => {
                    let external_ca = index.file(index.pki_dir.join("ca.key")).is_none();
                    Manifest::parse(
                        component,
                        &manifests::control_plane(&plane, component, external_ca).contents,
                    )?
                }
                Some(Err(problem)) => return Err(problem),
                None => return Err(lacks(&format!("the manifest of {component}"))),
            };
            manifest.move_to(index.api.ip(), place.address);
            manifests.push(manifest);
        }
        let mut etcd = manifests[0].etcd_settings()?;
        if place.name != index.node {
            etcd.initial_member.name = place.name.to_string();
        }
        manifests[0].make_sole_member(&etcd.initial_member);

        let endpoint = cluster.endpoint(index.api);
        cluster.certificates_dir = index.pki_dir.clone();
        // A client that was in no group had its binding. One that is in a group works either way.
        cluster.has_kubelet_client_binding =
            Some(archive.kubelet_client.as_ref().is_some_and(|it| it.organizations.is_empty()));
        if let crate::config::Etcd::Local(local) = &mut cluster.etcd {
            local.data_dir = etcd.data_dir.clone();
        }
        // Whatever name clients have used, they may go on using.
        let names = &mut cluster.api_server_cert_sans;
        names.extend(agent.address().map(|address| address.to_string()));
        for old in archive.api_certificate.iter() {
            names
                .extend(old.dns_names.iter().cloned().chain(old.ips.iter().map(IpAddr::to_string)));
        }
        let members = index.snapshot.iter().flat_map(|snapshot| &snapshot.members);
        if members.filter_map(|it| it.address()).any(|address| Host::Ip(address) == endpoint.host) {
            cluster.control_plane_endpoint.take_if(|it| it.host != Host::Ip(api.ip()));
        }

        let spec = Self {
            archive,
            cluster,
            endpoint,
            node,
            api,
            kubelet,
            agent,
            timeouts,
            manifests,
            etcd,
        };
        spec.check_keys().map(|()| spec)
    }

    pub fn control_plane<'a>(&'a self, host: &'a HostProfile) -> ControlPlaneNode<'a> {
        let Self { cluster, node, api, timeouts, .. } = self;
        ControlPlaneNode { cluster, node, api: *api, timeouts, host }
    }

    pub fn ca_file(&self) -> PathBuf {
        self.pair(Authority::Cluster.base_name()).certificate
    }

    pub fn agent_settings(&self) -> Option<Settings> {
        agent::settings(&self.node.name, self.api, &self.agent, &[])
    }

    pub fn images(&self) -> Vec<ImageRef> {
        self.manifests.iter().filter_map(|it| it.read().image_ref()).collect()
    }

    /// The kubelet's points at this host, since the endpoint may not work yet.
    pub(super) fn kubeconfigs(&self) -> Vec<KubeconfigSpec> {
        let mut specs = certs::kubeconfigs(&self.control_plane(&HostProfile::default()));
        specs.iter_mut().filter(|it| it.path == Path::new(paths::KUBELET_CONF)).for_each(|spec| {
            spec.server = self.api.into();
        });
        specs
    }

    pub(super) fn can_sign(&self, authority: Authority) -> bool {
        self.archive.index.file(self.pair(authority.base_name()).key).is_some()
    }

    /// The files that are made for this host, whatever the archive has there. Manifests are first.
    pub fn made_here(&self) -> Vec<PathBuf> {
        let leaves = certs::leaves(&self.control_plane(&HostProfile::default())).into_iter();
        let pairs =
            leaves.filter(|it| self.can_sign(it.authority)).map(|it| self.pair(it.base_name));
        let kubeconfigs = self.kubeconfigs().into_iter().map(|spec| spec.path);
        (Component::ALL.map(Component::manifest_path).into_iter())
            .chain(pairs.flat_map(|pair| [pair.certificate, pair.key]))
            .chain(kubeconfigs.filter(|_| self.can_sign(Authority::Cluster)))
            .collect()
    }

    /// The files that are restored unchanged.
    pub fn copied(&self) -> Vec<(&Path, &Entry)> {
        let made = self.made_here();
        let is_wanted = |(path, entry): &(&Path, &Entry)| match entry.role {
            _ if made.iter().any(|own| own == path) => false,
            Role::Pki | Role::Named | Role::Kubeconfig => true,
            Role::KubeletCredential => !self.can_sign(Authority::Cluster),
            Role::Manifest => !self.is_stray_copy(entry),
            _ => false,
        };
        self.archive.index.files().filter(is_wanted).collect()
    }

    /// Such as `etcd.yaml.bak`, which the kubelet might run in place of the real one.
    fn is_stray_copy(&self, entry: &Entry) -> bool {
        let pod = self.archive.text(Some(entry)).and_then(|text| StaticPod::parse(text).ok());
        pod.is_some_and(|pod| {
            self.manifests.iter().any(|it| it.read().identity() == pod.identity())
        })
    }

    fn pair(&self, base_name: &str) -> PairPaths {
        PairPaths::new(&self.cluster.certificates_dir, base_name)
    }

    fn check_keys(&self) -> Result<(), Problem> {
        let index = &self.archive.index;
        let authorities = certs::authorities(&self.cluster);
        let mut needed = (authorities.iter().map(|ca| self.pair(ca.base_name()).certificate))
            .chain(["sa.key", "sa.pub"].map(|name| index.pki_dir.join(name)));
        if let Some(path) = needed.find(|path| index.file(path).is_none()) {
            return Err(problem!(InvalidArchive, "it lacks {}", path.display()));
        }
        let made = self.made_here();
        if let Some((path, why)) =
            self.archive.damaged_keys.iter().find(|(path, _)| !made.contains(path))
        {
            return Err(problem!(InvalidArchive, "its {} cannot be used: {why}", path.display())
                .next("use another archive"));
        }
        let has_moved = self.node.name != index.node || self.api != index.api;
        match authorities.into_iter().find(|ca| has_moved && !self.can_sign(*ca)) {
            Some(ca) => Err(problem!(
                CaKeyMissing,
                "it lacks {}, so no certificate can be made for another host",
                self.pair(ca.base_name()).key.display()
            )
            .next(format!("restore it as {} at {}", index.node, index.api.ip()))),
            None => Ok(()),
        }
    }
}
