//! The certificates that can be renewed, and those of them that a host has.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::facts::{Certificate, KeyState, Pair, PairPaths};
use crate::kube::{Component, paths};
use crate::render::certs::Authority;
use crate::step::{KeyPolicy, RenewalStep, Step, Store};
use crate::{Code, Fact, Problem};

/// A certificate that `certs renew` knows by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Renewable {
    pub name: &'static str,
    /// In kubeadm's words, since scripts look for them in its output.
    pub purpose: &'static str,
    pub authority: Authority,
    /// The static pod that runs with it.
    pub user: Option<Component>,
    /// Its place in the certificates directory. A kubeconfig has none.
    base_name: Option<&'static str>,
}

const fn kubeconfig(
    name: &'static str,
    user: Option<Component>,
    purpose: &'static str,
) -> Renewable {
    Renewable { name, purpose, authority: Authority::Cluster, user, base_name: None }
}

const fn of_api(name: &'static str, authority: Authority, purpose: &'static str) -> Renewable {
    Renewable { name, purpose, authority, user: Some(Component::ApiServer), base_name: Some(name) }
}

const fn of_etcd(name: &'static str, base_name: &'static str, purpose: &'static str) -> Renewable {
    let (authority, user) = (Authority::Etcd, Some(Component::Etcd));
    Renewable { name, purpose, authority, user, base_name: Some(base_name) }
}

impl Renewable {
    pub const API_SERVER: Self =
        of_api("apiserver", Authority::Cluster, "certificate for serving the Kubernetes API");
    pub const ETCD_PEER: Self = of_etcd(
        "etcd-peer",
        "etcd/peer",
        "certificate for etcd nodes to communicate with each other",
    );
    pub const ETCD_SERVER: Self =
        of_etcd("etcd-server", "etcd/server", "certificate for serving etcd");
    pub const KUBELET: Self = kubeconfig(
        "kubelet.conf",
        None,
        "certificate for the kubelet to connect to the API server",
    );

    /// Those that kubeadm renews, in its order.
    pub const KUBEADMS: [Self; 11] = [
        kubeconfig(
            "admin.conf",
            None,
            "certificate embedded in the kubeconfig file for the admin to use and for kubeadm itself",
        ),
        Self::API_SERVER,
        of_api(
            "apiserver-etcd-client",
            Authority::Etcd,
            "certificate the apiserver uses to access etcd",
        ),
        of_api(
            "apiserver-kubelet-client",
            Authority::Cluster,
            "certificate for the API server to connect to kubelet",
        ),
        kubeconfig(
            "controller-manager.conf",
            Some(Component::ControllerManager),
            "certificate embedded in the kubeconfig file for the controller manager to use",
        ),
        of_etcd(
            "etcd-healthcheck-client",
            "etcd/healthcheck-client",
            "certificate for liveness probes to healthcheck etcd",
        ),
        Self::ETCD_PEER,
        Self::ETCD_SERVER,
        of_api(
            "front-proxy-client",
            Authority::FrontProxy,
            "certificate for the front proxy client",
        ),
        kubeconfig(
            "scheduler.conf",
            Some(Component::Scheduler),
            "certificate embedded in the kubeconfig file for the scheduler manager to use",
        ),
        kubeconfig(
            "super-admin.conf",
            None,
            "certificate embedded in the kubeconfig file for the super-admin",
        ),
    ];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::KUBEADMS.into_iter().chain([Self::KUBELET])
    }

    pub fn store(self, certificates_dir: &Path) -> Store {
        match self.base_name {
            Some(name) => Store::Files(PairPaths::new(certificates_dir, name)),
            None => Store::Kubeconfig(Path::new(paths::KUBERNETES_DIR).join(self.name)),
        }
    }
}

/// What is on a host's disk. A file that is there but cannot be understood is `Unknown`.
#[derive(Clone, Debug, Default)]
pub struct Inventory {
    pub certificates_dir: PathBuf,
    pub authorities: BTreeMap<Authority, Fact<Pair>>,
    pub leaves: BTreeMap<Renewable, Fact<Pair>>,
}

/// Whether a certificate can be renewed on this host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Renewability<'a> {
    Fit {
        leaf: &'a Pair,
        ca: &'a Certificate,
    },
    Missing,
    /// Its CA's key is not here.
    External,
    Unfit(Problem),
}

impl Inventory {
    pub fn authority(&self, authority: Authority) -> &Fact<Pair> {
        self.authorities.get(&authority).unwrap_or(&Fact::Absent)
    }

    pub fn leaf(&self, which: Renewable) -> &Fact<Pair> {
        self.leaves.get(&which).unwrap_or(&Fact::Absent)
    }

    pub fn certificate(&self, which: Renewable) -> Option<&Certificate> {
        self.leaf(which).known().map(|pair| &pair.certificate)
    }

    pub fn files_of(&self, authority: Authority) -> PairPaths {
        PairPaths::new(&self.certificates_dir, authority.base_name())
    }

    pub fn path_of(&self, which: Renewable) -> PathBuf {
        which.store(&self.certificates_dir).path().to_owned()
    }

    pub fn is_external(&self, authority: Authority) -> bool {
        self.authority(authority).known().is_some_and(|ca| ca.key == KeyState::Missing)
    }

    pub fn standing(&self, which: Renewable) -> Renewability<'_> {
        let issuer = self.files_of(which.authority);
        let unfit = |path: &Path, reason: &str| {
            let problem = Problem::new(Code::InvalidFile, reason).of(path.display());
            Renewability::Unfit(
                problem.next("restore it from a backup, or renew the others by name"),
            )
        };
        match (self.leaf(which), self.authority(which.authority)) {
            (Fact::Absent, _) => Renewability::Missing,
            (Fact::Unknown(reason), _) => unfit(&self.path_of(which), reason),
            // A worker may keep its CA's certificate anywhere.
            (_, Fact::Absent) if which == Renewable::KUBELET => Renewability::External,
            (_, Fact::Absent) => unfit(&issuer.certificate, "there is no such file"),
            (_, Fact::Unknown(reason)) => unfit(&issuer.certificate, reason),
            (Fact::Known(leaf), Fact::Known(ca)) => match &ca.key {
                KeyState::Matches => Renewability::Fit { leaf, ca: &ca.certificate },
                KeyState::Missing => Renewability::External,
                KeyState::Unusable(reason) => unfit(&issuer.key, reason),
            },
        }
    }

    pub(super) fn sign(&self, which: Renewable, policy: KeyPolicy) -> Step {
        let (store, issuer) = (which.store(&self.certificates_dir), self.files_of(which.authority));
        RenewalStep::Sign { store, issuer, policy }.into()
    }
}

/// Renews what a static pod uses, or with `None` the admins' kubeconfigs, and restarts nothing.
/// Nobody asked for this by name, so what another CA has signed is left alone too.
pub fn for_upgrade(inventory: &Inventory, user: Option<Component>, policy: KeyPolicy) -> Vec<Step> {
    let is_ours = |which: &Renewable| matches!(inventory.standing(*which), Renewability::Fit { leaf, .. } if leaf.chains);
    let used = Renewable::KUBEADMS.into_iter().filter(|which| which.user == user);
    used.filter(is_ours).map(|which| inventory.sign(which, policy)).collect()
}
