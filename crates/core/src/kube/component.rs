//! The components of a control plane.

use std::path::{Path, PathBuf};

use super::paths;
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
