//! Which of doctor's checks block a restart. The engine runs them before any plan
//! that has one, so no operation can forget them.

use super::arguments::{InputFile, input_files};
use super::{Finding, HostView, host};
use crate::Code;
use crate::codec::yaml;
use crate::facts::{StaticPod, is_shared_key};
use crate::kube::{Component, paths};
use crate::plan::{Plan, Task};
use crate::step::StateStep;
use crate::step::{FileStep, KubeletStep, RecoveryStep, RenewalStep, RolloutStep, Step};

/// No static pod reads these.
const NEVER_LOADED: [&str; 5] =
    ["admin.conf", "super-admin.conf", "kubelet.conf", "etcd/ca.key", "front-proxy-ca.key"];

/// What a plan restarts on this host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Restarts {
    pub static_pods: bool,
    pub kubelet: bool,
}

impl Restarts {
    pub fn of(plan: &Plan) -> Self {
        let mut all = Self::default();
        for task in plan.tasks() {
            match task.step {
                Step::Rollout(
                    RolloutStep::ReplacePod { .. } | RolloutStep::AwaitStaticPods { .. },
                )
                | Step::Recovery(RecoveryStep::StopControlPlane(_) | RecoveryStep::Place(_)) => {
                    all.static_pods = true;
                }
                Step::Kubelet(KubeletStep::Restart)
                | Step::Rollout(RolloutStep::RestartKubelet { .. }) => all.kubelet = true,
                _ => {}
            }
        }
        all
    }

    /// Those that the plan's manifests name, and the ones that run now do not.
    pub fn new_input_files(plan: &Plan, view: &HostView) -> Vec<InputFile> {
        let of_task = |task: &Task| {
            let Step::Rollout(RolloutStep::ReplacePod { permit, manifest, .. }) = &task.step else {
                return None;
            };
            let component = permit.component();
            let old = view.manifests.manifest(component).map(|pod| input_files(component, &pod));
            let mut new = input_files(component, &manifest.pod()?);
            new.retain(|file| old.as_ref().is_none_or(|old| !old.contains(file)));
            Some(new)
        };
        let is_written = |file: &InputFile| {
            plan.tasks().iter().any(|it| matches!(&it.step, Step::File(FileStep::Write { path, .. }) if Some(path) == file.on_host.as_ref()))
        };
        plan.tasks().iter().filter_map(of_task).flatten().filter(|file| !is_written(file)).collect()
    }

    /// What would keep the restarted components from coming back, or from running as planned.
    pub fn obstacles(self, plan: &Plan, mut view: HostView) -> Vec<Finding> {
        let mut issues_certificates = false;
        let config =
            view.kubelet_settings.flag("config").unwrap_or(paths::KUBELET_CONFIG).to_owned();
        // A balancer may share the API server's port, and a phase may be about to change its address.
        view.api = None;
        for task in plan.tasks() {
            match &task.step {
                // The new settings may be the fix.
                Step::File(FileStep::Write { path, contents, .. })
                    if path.as_os_str() == config.as_str() =>
                {
                    view.kubelet_settings.document =
                        yaml::parse(contents.expose()).unwrap_or_default();
                }
                Step::State(StateStep::SaveMove(_)) => issues_certificates = true,
                Step::Pki(_) => {
                    issues_certificates = true;
                    view.damaged_keys.retain(|path, _| is_shared_key(path));
                }
                Step::Renewal(RenewalStep::Sign { store, .. }) => {
                    view.damaged_keys.retain(|path, _| {
                        path.with_extension("") != store.path().with_extension("")
                    });
                }
                // A restore brings its own, and checks those.
                Step::Recovery(RecoveryStep::Extract { .. }) => view.damaged_keys.clear(),
                _ => {}
            }
        }
        view.damaged_keys.retain(|path, _| !NEVER_LOADED.iter().any(|end| path.ends_with(end)));
        view.manifests.0.retain(|_, text| {
            let is_component =
                |pod: StaticPod| Component::ALL.iter().any(|it| it.name() == pod.identity().1);
            StaticPod::parse(text.expose()).is_ok_and(is_component)
        });
        let Self { static_pods, kubelet } = self;
        let bears = |finding: &Finding| match finding.id {
            Code::StaticPodShadowed | Code::CgroupDriver => static_pods || kubelet,
            Code::Swap | Code::CgroupV1 => kubelet,
            Code::RuntimeDown | Code::PortInUse | Code::SandboxImageMissing => static_pods,
            Code::CertificateDamaged | Code::DiskFull => static_pods,
            Code::KubeletDown => static_pods && !kubelet,
            Code::AddressChanged => static_pods && !issues_certificates,
            _ => false,
        };
        // A host that is in no cluster has preflight.
        let findings = view.name.as_ref().map(|_| host::examine(&view));
        findings.into_iter().flatten().filter(bears).collect()
    }
}
