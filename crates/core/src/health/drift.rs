//! Arguments that differ between control planes, or from the cluster's stored configuration.
//!
//! Messages name flags and never their values, in which people put credentials.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::base::words::{list, some_of};
use crate::config::{Arg, ClusterConfig, Etcd, HostMount, NodeRegistration, Timeouts};
use crate::facts::{Manifests, StaticPod};
use crate::kube::{Component, CriSocket, NodeName};
use crate::render::{CA_DIR_CANDIDATES, ControlPlaneNode, HostProfile, manifests};
use crate::{Problem, problem};

pub const ENCRYPTION: &str = crate::config::encryption::FLAG;

/// Prefixes of the flags that hold a host's own name or address, depend on which keys it has, or
/// change with etcd's release.
const PER_HOST: [&str; 12] = [
    "advertise-",
    "bind-address",
    "cluster-signing-",
    "data-dir",
    "etcd-servers",
    "experimental-",
    "flex-volume-",
    "initial-",
    "listen-",
    "name",
    "secure-port",
    "watch-progress-",
];
/// Prefixes of the API server's flags that decide where data is, and who may do what.
const CRITICAL: [&str; 13] = [
    "admission-control-config-file",
    "anonymous-auth",
    "api-audiences",
    "audit-policy-file",
    "authentication-",
    "authorization-",
    "disable-admission-plugins",
    "enable-admission-plugins",
    ENCRYPTION,
    "etcd-prefix",
    "oidc-",
    "service-account-",
    "service-cluster-ip-range",
];

pub type ControlPlanes = BTreeMap<NodeName, Manifests>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Flag {
    pub component: Component,
    pub name: String,
}

/// A flag that control planes have in another form than the configuration gives.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ManualEdit {
    pub flag: Flag,
    /// Empty if it was deleted.
    values: Vec<String>,
}

impl std::fmt::Debug for ManualEdit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.flag.fmt(f)
    }
}

impl std::fmt::Display for Flag {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "--{} of {}", self.name, self.component)
    }
}

impl Flag {
    fn is_critical(&self) -> bool {
        self.component == Component::ApiServer
            && CRITICAL.iter().any(|it| self.name.starts_with(it))
    }

    /// Unset for a host that does not run the component.
    fn values(&self, host: &Manifests) -> Option<Vec<String>> {
        let flags = host.get(&self.component)?.container_spec().flags.into_iter();
        Some(flags.filter(|it| it.name == self.name).map(|it| it.value).collect())
    }

    /// The hosts, grouped by what they give it.
    fn groups<'a>(&self, hosts: &'a ControlPlanes) -> BTreeMap<Vec<String>, Vec<&'a NodeName>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (name, host) in hosts {
            self.values(host).into_iter().for_each(|it| groups.entry(it).or_default().push(name));
        }
        groups
    }
}

fn shared_flags<'a>(hosts: impl Iterator<Item = &'a Manifests>) -> BTreeSet<Flag> {
    let of_pod = |(&component, pod): (&Component, &StaticPod)| {
        pod.container_spec().flags.into_iter().map(move |it| Flag { component, name: it.name })
    };
    let is_per_host = |Flag { component, name }: &Flag| {
        PER_HOST.iter().any(|it| name.starts_with(it))
            || *component == Component::Etcd && name == "feature-gates"
    };
    hosts.flatten().flat_map(of_pod).filter(|flag| !is_per_host(flag)).collect()
}

/// What the configuration gives a host that has every optional directory.
fn generated(cluster: &ClusterConfig, name: &NodeName) -> Manifests {
    let node = &NodeRegistration::plain(name.clone(), CriSocket::containerd());
    let ca_dirs = CA_DIR_CANDIDATES.iter().map(Into::into).collect();
    let (host, timeouts) =
        (&HostProfile { ca_dirs, ..HostProfile::default() }, &Timeouts::default());
    let plane =
        ControlPlaneNode { cluster, node, api: (Ipv4Addr::LOCALHOST, 0).into(), timeouts, host };
    let pod = |it| {
        Some((it, StaticPod::parse(&manifests::control_plane(&plane, it, false).contents).ok()?))
    };
    Component::ALL.into_iter().filter_map(pod).collect()
}

/// The critical differences, and then the rest.
pub fn between(hosts: &ControlPlanes) -> [Option<Problem>; 2] {
    let line = |flag: &Flag| {
        let groups = Some(flag.groups(hosts)).filter(|groups| groups.len() > 1)?;
        let describe = |(values, names): (&Vec<_>, &Vec<_>)| {
            format!("{} on {}", if values.is_empty() { "unset" } else { "one value" }, list(names))
        };
        Some(format!("{flag}: {}", Vec::from_iter(groups.iter().map(describe)).join("; ")))
    };
    let (critical, others): (Vec<_>, Vec<_>) =
        shared_flags(hosts.values()).into_iter().partition(Flag::is_critical);
    [
        (
            critical,
            problem!(
                ControlPlanesDiffer,
                "the API servers differ in how they store data or grant access"
            ),
        ),
        (others, problem!(ArgumentsDiffer, "the control planes have different arguments")),
    ]
    .map(|(flags, problem)| {
        let problem = problem.details(flags.iter().filter_map(line));
        let next =
            "unless a change is being rolled out, make them the same in /etc/kubernetes/manifests";
        (!problem.details.is_empty()).then(|| problem.next(next))
    })
}

/// Those on which the hosts agree. For encryption one host is enough, since it has written Secrets.
pub fn manual_edits(hosts: &ControlPlanes, cluster: &ClusterConfig) -> Vec<ManualEdit> {
    let Some(expected) = hosts.keys().next().map(|any| generated(cluster, any)) else {
        return Vec::new();
    };
    let edit = |flag: Flag| {
        let mut groups = flag.groups(hosts);
        if flag.name == ENCRYPTION && groups.len() > 1 {
            groups.retain(|values, _| !values.is_empty());
        }
        let (values, _) = groups.pop_first().filter(|_| groups.is_empty())?;
        (flag.values(&expected)? != values).then_some(ManualEdit { flag, values })
    };
    shared_flags(hosts.values().chain([&expected])).into_iter().filter_map(edit).collect()
}

/// For the critical edits, which the next control plane would not get.
pub fn unstored(edits: &[ManualEdit]) -> Option<Problem> {
    let critical =
        Vec::from_iter(edits.iter().map(|edit| &edit.flag).filter(|it| it.is_critical()));
    (!critical.is_empty()).then(|| {
        problem!(
            ArgumentsNotStored,
            "the control planes have arguments that the cluster's configuration lacks: {}",
            some_of(critical)
        )
        .detail("a new control plane gets them only if its patches add them")
        .next(STORE)
    })
}

const STORE: &str = "add them to the ConfigMap kube-system/kubeadm-config; or apply the file from: kubetide apply --export";

/// The critical edits that a new control plane with these manifests would lack.
pub fn missed_by<'a>(own: &Manifests, edits: &'a [ManualEdit]) -> Vec<(&'a Flag, Problem)> {
    let is_missed = |ManualEdit { flag, values }: &&ManualEdit| {
        flag.is_critical()
            && !values.is_empty()
            && flag.values(own).is_some_and(|own| own != *values)
    };
    let describe = |ManualEdit { flag, .. }: &'a ManualEdit| {
        let harm = "it could not read encrypted Secrets, and would write new ones in the clear";
        let problem = problem!(
            ArgumentsNotStored,
            "the other control planes have {flag}, and this one would not get it as they have it"
        );
        (flag, problem.details((flag.name == ENCRYPTION).then(|| harm.into())).next(STORE))
    };
    edits.iter().filter(is_missed).map(describe).collect()
}

/// Puts into the configuration the arguments and volumes that every control plane has. Returns what
/// it has done, and what it could not do.
pub fn adopt(cluster: &mut ClusterConfig, hosts: &ControlPlanes) -> Vec<String> {
    let differing = between(hosts).into_iter().flatten().flat_map(|problem| problem.details);
    let mut notes =
        Vec::from_iter(differing.map(|line| format!("the control planes differ in {line}")));
    let Some(expected) = hosts.keys().next().map(|any| generated(cluster, any)) else {
        return notes;
    };
    for ManualEdit { flag, values } in manual_edits(hosts, cluster) {
        if values.is_empty() {
            notes.push(format!("the control planes lack {flag}, which a new one would get"));
        } else if let Some((args, _)) = extras(cluster, flag.component) {
            notes.push(format!(
                "the file has {flag}, which is in the manifests and not yet in kubeadm-config"
            ));
            args.retain(|arg| arg.name != flag.name);
            args.extend(values.into_iter().map(|value| Arg::new(&flag.name, value)));
        }
    }
    for (component, pod) in expected {
        let mounts = |host: &Manifests| Some(host.get(&component)?.container_spec().mounts);
        let (all, known) =
            (Vec::from_iter(hosts.values().filter_map(mounts)), pod.container_spec().mounts);
        let is_added = |mount: &&HostMount| {
            all.iter().all(|own| own.contains(mount))
                && known.iter().all(|it| it.name != mount.name)
        };
        if let Some((_, Some(volumes))) = extras(cluster, component) {
            volumes.extend(all.first().into_iter().flatten().filter(is_added).cloned());
        }
    }
    notes
}

/// etcd has no volumes to configure.
fn extras(
    cluster: &mut ClusterConfig,
    component: Component,
) -> Option<(&mut Vec<Arg>, Option<&mut Vec<HostMount>>)> {
    let extras = match (component, &mut cluster.etcd) {
        (Component::Etcd, Etcd::Local(local)) => return Some((&mut local.extra_args, None)),
        (Component::Etcd, Etcd::External(_)) => return None,
        (Component::ApiServer, _) => &mut cluster.api_server,
        (Component::ControllerManager, _) => &mut cluster.controller_manager,
        (Component::Scheduler, _) => &mut cluster.scheduler,
    };
    Some((&mut extras.extra_args, Some(&mut extras.extra_volumes)))
}

/// `digests` has one for each host that has the file.
pub fn file_differs<'a>(
    what: &str,
    digests: impl Iterator<Item = (String, &'a String)>,
) -> Option<Problem> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    digests.for_each(|(host, digest)| groups.entry(digest).or_default().push(host));
    (groups.len() > 1).then(|| {
        problem!(ControlPlanesDiffer, "the control planes do not have the same {what}")
            .details(groups.values().map(|hosts| format!("one is on {}", list(hosts))))
            .next("give every control plane the same file; one with keys needs all that are in use")
    })
}
