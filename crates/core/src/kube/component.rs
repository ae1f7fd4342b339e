//! The components of a control plane, and the add-ons.

use std::path::{Path, PathBuf};

use super::paths;
use super::{Kind, ObjectRef};
use crate::codec::text::keywords;

keywords!(Component {
    Etcd = "etcd",
    ApiServer = "kube-apiserver",
    ControllerManager = "kube-controller-manager",
    Scheduler = "kube-scheduler",
});

impl Component {
    pub fn manifest_path(self) -> PathBuf {
        Path::new(paths::MANIFESTS_DIR).join(format!("{self}.yaml"))
    }
}

pub const CONTROLLERS: [Component; 2] = [Component::ControllerManager, Component::Scheduler];

keywords!(
    /// Its name is that of its workload, and of the container in that.
    Addon { KubeProxy = "kube-proxy", CoreDns = "coredns" }
);

impl Addon {
    pub fn workload(self) -> ObjectRef {
        let kind = if self == Self::CoreDns { Kind::Deployment } else { Kind::DaemonSet };
        ObjectRef::system(kind, self.name())
    }
}
