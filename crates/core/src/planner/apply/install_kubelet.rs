//! This host gets another kubelet, by the operator's script.
//!
//! Another release of the kubelet derives other UIDs from the same manifests, and so restarts every
//! static pod. On a control plane that is a restart like any other.

use crate::config::Timeouts;
use crate::kube::KubernetesVersion;
use crate::node::NodeFacts;
use crate::node::restart::Restart;
use crate::plan::{After, Plan};
use crate::render::kubelet;
use crate::step::{KubeletInstall, KubeletStep, RolloutStep, Step};
use crate::{Problem, problem};

const PHASE: &str = "apply";

/// `node` is unset on a host that has yet to join.
pub fn plan(install: &KubeletInstall, node: Option<&NodeFacts>) -> Result<Plan, Problem> {
    let mut plan = Plan::default();
    let mut steps = vec![Step::from(KubeletStep::Install(install.clone()))];
    if let Some(node) = node {
        let health_url = node.text(&node.kubelet_config).and_then(kubelet::health_url_in);
        let limit = Timeouts::default().kubelet_health_check;
        steps.push(RolloutStep::RestartKubelet { health_url, node: None, limit }.into());
    }
    match node.filter(|node| node.api.is_some()) {
        Some(node) => {
            let restart = Restart::new(node, PHASE, format!("install the kubelet {}", install.to));
            restart.around(&mut plan, steps)?;
            restart.finish(&mut plan, None);
        }
        None => drop(plan.in_sequence(&After::START, PHASE, steps)),
    }
    Ok(plan)
}

/// Whether a kubelet that a script has installed may be started. A later patch release may.
pub fn check_installed(has: &KubernetesVersion, to: &KubernetesVersion) -> Result<(), Problem> {
    let is_behind = super::upgrade::is_behind(Some(has), to);
    if (has.major(), has.minor()) == (to.major(), to.minor()) && !is_behind {
        return Ok(());
    }
    Err(problem!(CommandFailed, "installKubelet succeeded, but the kubelet is {has}, not {to}")
        .next("have it install the kubelet of $KUBERNETES_VERSION, then apply again"))
}
