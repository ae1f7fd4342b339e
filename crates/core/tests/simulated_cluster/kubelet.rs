//! A kubelet, which brings its static pods in line with their manifests some ticks after a change.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use fastrand::Rng;
use kubetide_core::kube::Component;

/// The most ticks that it takes to stop a container, or to start one. It is less than the lock's
/// lifetime: nothing protects the quorum from a slower kubelet whose kubetide has been killed.
pub const MAX_DELAY: u32 = 4;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kubelet {
    pub runs: bool,
    /// Another release is installed, and runs from the next restart on.
    pub has_new_binary: bool,
    pub is_new: bool,
    /// etcd's pod is there, but no container stays up in it.
    pub etcd_crashes: bool,
    pods: [StaticPod; 4],
    last_container: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StaticPod {
    pub manifest: Option<Arc<str>>,
    pub has_sandbox: bool,
    pub container: Option<Container>,
    ticks_left: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    pub id: u32,
    pub manifest: Arc<str>,
    by_new_kubelet: bool,
}

impl Container {
    /// Another release of the kubelet makes another UID of the same manifest.
    pub fn pod_uid(&self) -> String {
        let mut hasher = DefaultHasher::new();
        (&self.manifest, self.by_new_kubelet).hash(&mut hasher);
        hasher.finish().to_string()
    }
}

impl Kubelet {
    pub fn pod(&self, component: Component) -> &StaticPod {
        &self.pods[component as usize]
    }

    pub fn pod_mut(&mut self, component: Component) -> &mut StaticPod {
        &mut self.pods[component as usize]
    }

    pub fn restart(&mut self) {
        (self.runs, self.is_new) = (true, self.has_new_binary);
    }

    /// Whether a container of the manifest runs.
    pub fn is_current(&self, component: Component) -> bool {
        let pod = self.pod(component);
        pod.container.as_ref().is_some_and(|it| {
            Some(&it.manifest) == pod.manifest.as_ref() && it.by_new_kubelet == self.is_new
        })
    }

    /// Whether the time has come to [`Self::sync`] this pod.
    pub fn tick(&mut self, component: Component, random: &mut Rng) -> bool {
        let has_work = self.has_work(component);
        let left = &mut self.pod_mut(component).ticks_left;
        *left = has_work.then(|| left.unwrap_or_else(|| random.u32(1..=MAX_DELAY)) - 1);
        left.take_if(|left| *left == 0).is_some()
    }

    /// Stops an outdated container, or starts a missing one. Returns what it did.
    pub fn sync(&mut self, component: Component) -> &'static str {
        self.last_container += 1;
        let (id, by_new_kubelet, crashes) =
            (self.last_container, self.is_new, self.crashes(component));
        let pod = self.pod_mut(component);
        if pod.container.take().is_some() {
            return "stops";
        }
        pod.has_sandbox = true;
        let manifest = pod.manifest.clone().filter(|_| !crashes);
        pod.container = manifest.map(|manifest| Container { id, manifest, by_new_kubelet });
        "starts"
    }

    pub fn sync_all(&mut self) {
        for component in Component::ALL {
            while self.has_work(component) {
                self.sync(component);
            }
        }
    }

    fn crashes(&self, component: Component) -> bool {
        self.etcd_crashes && component == Component::Etcd
    }

    fn has_work(&self, component: Component) -> bool {
        let pod = self.pod(component);
        let is_stuck = pod.has_sandbox && self.crashes(component);
        self.runs && pod.manifest.is_some() && !is_stuck && !self.is_current(component)
    }
}
