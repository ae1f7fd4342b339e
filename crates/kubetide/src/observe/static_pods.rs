//! The control plane's static pods on this host: their manifests, and the containers that run.

use kubetide_core::facts::Container;
use kubetide_core::render::manifests::{Component, StaticPod};
use kubetide_core::step::PARKED_LABEL;
use kubetide_drivers::cri::{Cri, CriError};
use kubetide_drivers::files;

pub struct Running {
    pub container: Container,
    /// Its pod's UID.
    pub pod: String,
    pub is_stand_in: bool,
}

pub async fn running(cri: &Cri, component: Component) -> Result<Vec<Running>, CriError> {
    let (containers, pods) = tokio::try_join!(cri.containers(), cri.sandboxes())?;
    let with_uid = |container: Container| {
        let pod =
            pods.iter().find(|pod| pod.id == container.sandbox && pod.is_static(component))?;
        let is_stand_in = pod.labels.contains_key(PARKED_LABEL);
        Some(Running { container, pod: pod.uid()?.clone(), is_stand_in })
    };
    let own = containers.into_iter().filter(|it| it.running && it.name == component.name());
    Ok(own.filter_map(with_uid).collect())
}

/// `None` if it is missing or damaged.
pub fn manifest(component: Component) -> Option<StaticPod> {
    StaticPod::parse(&files::read(&component.manifest_path()).ok()?).ok()
}
