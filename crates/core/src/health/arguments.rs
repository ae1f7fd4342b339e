//! Arguments with which a component could not start on this host.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use crate::etcd::EtcdUrl;
use crate::facts::{Machine, Manifests, StaticPod};
use crate::kube::{Component, paths};
use crate::{Problem, problem};

/// Suffixes of the flags that name a file to read.
const INPUTS: [&str; 5] = ["-file", "config", "-certificate", "-authority", "-key"];

/// A file that a component reads as it starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InputFile {
    component: Component,
    flag: String,
    in_pod: PathBuf,
    /// Unset if no volume leads there.
    pub on_host: Option<PathBuf>,
}

pub fn input_files(component: Component, pod: &StaticPod) -> Vec<InputFile> {
    let container = pod.container_spec();
    let is_input =
        |name: &str| INPUTS.iter().any(|it| name.ends_with(it)) && !name.starts_with("log");
    let pki_dirs =
        [pod.host_path("k8s-certs"), pod.host_path("etcd-certs")].map(|it| it.map(PathBuf::from));
    let is_in_pki = |path: &Path| {
        pki_dirs
            .iter()
            .flatten()
            .any(|dir| [dir, &dir.join("etcd")].iter().any(|it| path.parent() == Some(it)))
    };
    let is_generated = |path: &Path| {
        is_in_pki(path)
            && path.file_name().is_some_and(|name| paths::is_generated_key(name.as_ref()))
            || paths::KUBECONFIGS.iter().any(|it| path == *it)
    };
    let named =
        container.flags.iter().filter(|flag| is_input(&flag.name) && !flag.value.contains(','));
    let named = named.map(|flag| (flag.name.clone(), PathBuf::from(&flag.value)));
    let due = named.filter(|(_, path)| path.is_absolute() && !is_generated(path));
    due.map(|(flag, in_pod)| InputFile {
        component,
        flag,
        on_host: container.on_host(&in_pod),
        in_pod,
    })
    .collect()
}

/// Whether putting a file at `path` would end this problem.
pub fn is_for_lack_of(problem: &Problem, path: &Path) -> bool {
    problem.code == crate::Code::MissingFile
        && problem.summary.contains(&format!(" needs {}, ", path.display()))
}

impl InputFile {
    pub fn as_missing(&self) -> Problem {
        let Self { component, flag, in_pod, on_host } = self;
        match on_host {
            Some(path) => problem!(
                MissingFile,
                "--{flag} of {component} needs {}, which this host lacks",
                path.display()
            )
            .next("put the file there, or correct the argument"),
            None => problem!(
                MissingFile,
                "--{flag} of {component} names {}, which its pod would not see",
                in_pod.display()
            )
            .next("add the file's directory to the component's extraVolumes"),
        }
    }
}

/// For each flag among these that has another host's address. `own` may be translated on the way.
fn foreign(
    manifests: &Manifests,
    flags: &[&str],
    machine: &Machine,
    own: Option<IpAddr>,
) -> Vec<Problem> {
    let is_foreign = |address: &IpAddr| {
        !(address.is_loopback() || address.is_unspecified() || Some(*address) == own)
            && machine.addresses.is_known()
            && !machine.has_address(*address)
    };
    let check = |component: &Component, pod: &StaticPod, flag: &str| {
        let mut addresses =
            EtcdUrl::list(pod.flag(flag)?).filter_map(|it| it.address().or(it.0.parse().ok()));
        let problem = problem!(
            InvalidConfig,
            "--{flag} of {component} has {}, which is not this host's address",
            addresses.find(is_foreign)?
        );
        Some(problem.next("take it out of the cluster's configuration, or give this host its own value with a patch"))
    };
    let of_pod =
        |(component, pod)| flags.iter().filter_map(move |flag| check(component, pod, flag));
    manifests.iter().flat_map(of_pod).collect()
}

/// Preflight has a check of its own for the advertise address, which is `api`.
pub fn cannot_listen(manifests: &Manifests, machine: &Machine, api: IpAddr) -> Vec<Problem> {
    let flags = ["bind-address", "listen-client-urls", "listen-metrics-urls", "listen-peer-urls"];
    foreign(manifests, &flags, machine, Some(api))
}

/// What the cluster's configuration says of its first control plane, and would say of this one too.
pub fn cannot_join(manifests: &Manifests, machine: &Machine, api: IpAddr) -> Vec<Problem> {
    let flags = ["advertise-address", "advertise-client-urls", "initial-advertise-peer-urls"];
    let mut problems = foreign(manifests, &flags, machine, Some(api));
    let etcd = manifests.get(&Component::Etcd);
    let own = etcd.and_then(|pod| Some((pod.flag("name")?, pod.flag("initial-cluster")?)));
    if own.is_some_and(|(name, members)| members != format!("{name}={}", EtcdUrl::peer(api))) {
        let problem = problem!(
            InvalidConfig,
            "etcd's --name or --initial-cluster is fixed, so no other member can join"
        );
        problems.push(problem.next(
            "take both out of etcd.local.extraArgs in the ConfigMap kube-system/kubeadm-config",
        ));
    }
    problems
}
