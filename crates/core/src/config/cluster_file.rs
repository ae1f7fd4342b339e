//! The file of `apply` and `destroy`: a kubeadm configuration whose `Cluster` document lists hosts.

use std::net::IpAddr;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::Arg;
use super::agent::APPLY_FIELDS;
use super::document::Document;
use super::document::{ApiVersion, Field};
use super::file::{ConfigFile, Kind};
use super::host_files::{self, FileEntry};
use super::node::{self, is_label};
use super::sources::Sources;
use super::{
    CONTROL_PLANE_ROLE, ClusterConfig, HostDefaults, InitConfig, InitFlags, JoinConfig, JoinFlags,
    sources,
};
use crate::codec::{merge, yaml};
use crate::config::hosts::{Labels, Listed, Role, Ssh, Target};
use crate::config::maintenance::BucketFiles;
use crate::config::maintenance::Maintenance;
use crate::kube::Host;
use crate::kube::HostPort;
use crate::kube::{CriSocket, KubernetesVersion};
use crate::{Problem, Secret, problem};

/// The parts of an UpgradeConfiguration that `apply` has hosts read.
const UPGRADE_COMMANDS: [&str; 2] = ["apply", "node"];
const SET_PER_HOST: &str = "cannot be used with apply, which sets it for each host";

#[derive(Clone, Debug)]
pub struct ClusterFile {
    /// At least one is a control plane.
    pub hosts: Vec<Listed>,
    /// For hosts that are no longer listed.
    pub ssh: Ssh,
    pub sources: Sources,
    pub files: Vec<FileEntry>,
    pub install_kubelet: Option<PathBuf>,
    pub maintenance: Maintenance,
    pub bucket_files: BucketFiles,
    /// Only if the file gives one.
    pub version: Option<KubernetesVersion>,
    /// What a new cluster would be made from, except for what depends on its first host.
    pub fresh: InitConfig,
    /// Without the fields that only `apply` reads.
    pub(crate) file: ConfigFile,
}

impl ClusterFile {
    /// Paths start from `dir`. The second result holds warnings for the user.
    pub fn read(mut file: ConfigFile, dir: &Path) -> Result<(Self, Vec<String>), Problem> {
        file.require(&[Kind::Own])?;
        refuse_per_host_fields(&file)?;
        let own = file.document(Kind::Own);
        let root = own.root();
        let ssh = read_ssh(&root.get("ssh"), &Ssh::default(), dir)?;
        let hosts = read_hosts(&root.get("hosts"), &ssh, dir)?;
        let sources = sources::read(&root, dir)?;
        let files = host_files::read(&root.get("files"), &hosts, dir)?;
        let (maintenance, bucket_files) = Maintenance::in_file(&file, dir)?;
        let script = root.get("installKubelet");
        let install_kubelet = script.is_set().then(|| read_path(&script, dir)).transpose()?;
        let version = file.document(Kind::Cluster).root().get("kubernetesVersion").parse()?;

        let members = file.documents.get_mut(&Kind::Own).and_then(|it| it.value.as_object_mut());
        members
            .into_iter()
            .for_each(|it| it.retain(|key, _| !APPLY_FIELDS.contains(&key.as_str())));
        let cluster = file.documents.entry(Kind::Cluster).or_default();
        if cluster.value.is_null() {
            cluster.value = json!({"apiVersion": ApiVersion::V1beta4, "kind": Kind::Cluster});
        }
        let (fresh, warnings) = resolve_as_host(&file, hosts[0].target.address)?;
        if let Some(host) = hosts.iter().find(|it| Some(it.target.address) == fresh.agent.address())
        {
            let field = root.get("floatingAddress").get("address");
            return Err(field.problem(format!("is the address of {}", host.target.name)));
        }
        Ok((
            Self {
                hosts,
                ssh,
                sources,
                files,
                install_kubelet,
                maintenance,
                bucket_files,
                version,
                fresh,
                file,
            },
            warnings,
        ))
    }

    pub fn control_planes(&self) -> impl Iterator<Item = &Listed> {
        self.hosts.iter().filter(|host| host.role == Role::ControlPlane)
    }

    /// Null if the file omits them.
    pub fn kubelet_args(&self, role: Role) -> Value {
        self.entry(role).value["nodeRegistration"]["kubeletExtraArgs"].take()
    }

    pub fn skips(&self, role: Role, phase: &str) -> bool {
        self.entry(role).value["skipPhases"]
            .as_array()
            .is_some_and(|all| all.contains(&phase.into()))
    }

    /// Those that every host of this role joins with.
    pub fn inherited_kubelet_args(&self, role: Role) -> Vec<Arg> {
        let document = self.entry(role);
        node::read_args(&document.root().get("nodeRegistration").get("kubeletExtraArgs"))
            .unwrap_or_default()
    }

    /// Null if the file has none.
    pub fn registration_of(&self, role: Role) -> Value {
        self.entry(role).value["nodeRegistration"].take()
    }

    /// The document with which a host of this role comes into the cluster.
    fn entry(&self, role: Role) -> Document {
        self.file.document(if role == Role::Worker { Kind::Join } else { Kind::Init })
    }

    /// The runtime's socket, if the file names one.
    pub fn cri_socket(&self, role: Role) -> Option<CriSocket> {
        self.entry(role).value["nodeRegistration"]["criSocket"].as_str()?.parse().ok()
    }

    /// What a new cluster would be, at this version.
    pub fn cluster_at(&self, version: &KubernetesVersion) -> ClusterConfig {
        ClusterConfig { kubernetes_version: version.clone(), ..self.fresh.cluster.clone() }
    }

    /// For a cluster that is restored on other hosts, where its old endpoint leads nowhere.
    pub fn leave_endpoint(&mut self, old: &HostPort, old_members: &[IpAddr]) {
        let Host::Ip(address) = old.host else { return };
        let first = self
            .control_planes()
            .next()
            .map(|host| SocketAddr::new(host.target.address, old.port).into());
        // The local endpoint is only a default, and so no reason to give up one that may still work.
        let is_meant = |it: &HostPort| !it.is_local_endpoint() || old_members.contains(&address);
        let new = self
            .fresh
            .cluster
            .control_plane_endpoint
            .clone()
            .filter(is_meant)
            .or(first.filter(|_| old_members.contains(&address)));
        if let Some(new) = new.filter(|new| new != old) {
            self.file.documents.entry(Kind::Cluster).or_default().value["controlPlaneEndpoint"] =
                json!(new);
        }
    }

    /// Only if the file gives one.
    pub fn bind_port(&self) -> Option<u64> {
        self.file.document(Kind::Init).value["localAPIEndpoint"]["bindPort"].as_u64()
    }

    pub fn upgrades_etcd(&self) -> bool {
        let upgrade = self.file.document(Kind::Upgrade).value;
        UPGRADE_COMMANDS.iter().all(|command| upgrade[command]["etcdUpgrade"] != false)
    }

    /// The file for `upgrade` on a host. Unless the UpgradeConfiguration names other patches, they
    /// are those with which a host of that role joins.
    pub fn for_upgrade(&self, role: Role) -> Secret {
        let patches = &self.entry(role).value["patches"];
        let mut upgrade = self.file.document(Kind::Upgrade).value;
        upgrade["apiVersion"] = ApiVersion::V1beta4.to_string().into();
        upgrade["kind"] = Kind::Upgrade.name().into();
        for command in UPGRADE_COMMANDS {
            if patches.is_object() && upgrade[command]["patches"].is_null() {
                merge::lay_over(&mut upgrade, &json!({command: {"patches": patches}}));
            }
        }
        Secret::new(yaml::to_string(&upgrade))
    }
}

/// Reads kubeadm's documents as the hosts will, so that a fault is reported with its line.
fn resolve_as_host(
    file: &ConfigFile,
    address: IpAddr,
) -> Result<(InitConfig, Vec<String>), Problem> {
    let host =
        HostDefaults { default_address: Some(address), ..HostDefaults::default() }.for_any_host();
    let mut file = file.clone();
    if let Some(join) = file.documents.get_mut(&Kind::Join) {
        join.value["discovery"] = json!({"file": {"kubeConfigPath": "/any"}});
        JoinConfig::resolve(Some(&file), &JoinFlags::default(), &host)?;
        file.documents.remove(&Kind::Join);
    }
    InitConfig::resolve(Some(&file), &InitFlags::default(), &host)
}

fn refuse_per_host_fields(file: &ConfigFile) -> Result<(), Problem> {
    const DRY_RUN: &str = "cannot be used with apply; pass --dry-run";
    let documents = [Kind::Init, Kind::Join, Kind::Upgrade].map(|kind| file.document(kind));
    let [init, join, upgrade] = documents.each_ref().map(|document| document.root());
    let mut fields = vec![
        (
            upgrade.get("apply").get("kubernetesVersion"),
            "cannot be used with apply; set it in the ClusterConfiguration",
        ),
        (init.get("localAPIEndpoint").get("advertiseAddress"), SET_PER_HOST),
        (join.get("discovery"), SET_PER_HOST),
        (
            join.get("controlPlane"),
            "cannot be used with apply; all control planes use InitConfiguration",
        ),
    ];
    for root in [&init, &join] {
        let registration = root.get("nodeRegistration");
        refuse_per_host_args(&registration.get("kubeletExtraArgs"))?;
        fields.push((registration.get("name"), SET_PER_HOST));
        fields.push((root.get("dryRun"), DRY_RUN));
    }
    fields.extend(UPGRADE_COMMANDS.map(|command| (upgrade.get(command).get("dryRun"), DRY_RUN)));
    let given = fields.iter().find(|(field, _)| field.is_set());
    given.map_or(Ok(()), |(field, why)| Err(field.problem(*why)))
}

fn refuse_per_host_args(args: &Field) -> Result<(), Problem> {
    let is_per_host = |name: &str| ["hostname-override", "node-ip"].contains(&name);
    match node::read_args(args)?.iter().find(|arg| is_per_host(&arg.name)) {
        Some(arg) => Err(args.problem(format!("{} {SET_PER_HOST}", arg.name))),
        None => Ok(()),
    }
}

fn read_hosts(list: &Field, ssh: &Ssh, dir: &Path) -> Result<Vec<Listed>, Problem> {
    let mut hosts: Vec<Listed> = Vec::new();
    for field in list.items() {
        let (name, address) = (field.get("name"), field.get("address"));
        let target = Target {
            name: name.required()?,
            address: address.read(parse_address)?.ok_or_else(|| address.problem("is required"))?,
            ssh: read_ssh(&field.get("ssh"), ssh, dir)?,
        };
        if hosts.iter().any(|other| other.target.name == target.name) {
            return Err(name.problem(format!("two hosts are named {}", target.name)));
        }
        if let Some(other) = hosts.iter().find(|other| other.target.address == target.address) {
            let other = &other.target.name;
            return Err(
                address.problem(format!("{} is also the address of {other}", target.address))
            );
        }
        let (role, labels) = (field.get("role").required()?, read_labels(&field.get("labels"))?);
        let taints =
            field.get("taints").items().iter().map(node::read_taint).collect::<Result<_, _>>()?;
        let kubelet_args = node::read_kubelet_args(&field.get("kubeletExtraArgs"))?;
        refuse_per_host_args(&field.get("kubeletExtraArgs"))?;
        hosts.push(Listed { target, role, labels, taints, kubelet_args });
    }
    let has_control_plane = hosts.iter().any(|host| host.role == Role::ControlPlane);
    list.ensure(has_control_plane, "needs a host with the role control-plane")?;
    Ok(hosts)
}

fn parse_address(text: &str) -> Result<IpAddr, Problem> {
    let address = text.parse::<IpAddr>().map_err(|_| {
        problem!(InvalidConfig, "{text:?} is not an IP address")
            .next("give the node's own address; to reach it by another, use ssh's configuration")
    })?;
    if address.is_loopback() || address.is_unspecified() || address.is_multicast() {
        return Err(problem!(InvalidConfig, "other nodes cannot reach {address}"));
    }
    Ok(address.to_canonical())
}

fn read_labels(field: &Field) -> Result<Labels, Problem> {
    let label = |(key, field): (&str, Field)| {
        let value = field.value.as_str();
        field.ensure(key != CONTROL_PLANE_ROLE, "follows from the host's role")?;
        if !is_label(key, value.unwrap_or_default()) {
            return Err(field
                .problem("is not a valid label")
                .detail("a key and a value have up to 63 letters, digits, '-', '_' and '.'"));
        }
        Ok((key.to_owned(), value.map(str::to_owned)))
    };
    field.entries().into_iter().map(label).collect()
}

fn read_ssh(field: &Field, default: &Ssh, dir: &Path) -> Result<Ssh, Problem> {
    let path = |name| {
        field.get(name).read(|text| {
            let path = if text.starts_with("~/") { text.into() } else { dir.join(text) };
            let is_special = |c: char| c.is_control() || "\"\\$".contains(c);
            if path.to_string_lossy().contains(is_special) {
                return Err(problem!(InvalidConfig, "ssh cannot be given the path {path:?}"));
            }
            Ok(path)
        })
    };
    let port = field.get("port");
    let number = |number| {
        let valid = u16::try_from(number).ok().filter(|port| *port > 0);
        valid.ok_or_else(|| port.problem("must be from 1 to 65535"))
    };
    let default = default.clone();
    Ok(Ssh {
        user: field.get("user").parse()?.or(default.user),
        port: port.value.as_i64().map(number).transpose()?.or(default.port),
        identity_file: path("identityFile")?.or(default.identity_file),
        known_hosts_file: path("knownHostsFile")?.or(default.known_hosts_file),
    })
}

pub(super) fn read_path(field: &Field, dir: &Path) -> Result<PathBuf, Problem> {
    let path = field.required_text()?;
    field.ensure(!path.contains("://"), "must be a file; download it first")?;
    Ok(dir.join(path))
}
