//! The control plane's static pods on this host: their manifests, and the containers that run.

use kubetide_core::facts::{Container, StaticPod};
use kubetide_core::kube::{Component, PARKED_LABEL};
use kubetide_core::node::RunningPod;
use kubetide_drivers::cri::{Cri, CriError};
use kubetide_drivers::files;

pub struct RunningComponent {
    pub component: Component,
    pub container: Container,
    pub pod: RunningPod,
}

pub async fn running(cri: &Cri) -> Result<Vec<RunningComponent>, CriError> {
    let (containers, pods) = tokio::try_join!(cri.containers(), cri.sandboxes())?;
    let describe = |container: Container| {
        let component = Component::ALL.into_iter().find(|it| it.name() == container.name)?;
        let pod =
            pods.iter().find(|pod| pod.id == container.sandbox && pod.is_static(component))?;
        let is_stand_in = pod.labels.contains_key(PARKED_LABEL);
        let pod =
            RunningPod { container: container.id.clone(), uid: pod.uid()?.clone(), is_stand_in };
        Some(RunningComponent { component, container, pod })
    };
    Ok(containers.into_iter().filter(|it| it.running).filter_map(describe).collect())
}

/// `None` if it is missing or damaged.
pub fn manifest(component: Component) -> Option<StaticPod> {
    StaticPod::parse(&files::read(&component.manifest_path()).ok()?).ok()
}
