//! The kubelet's files follow the cluster's version. They take effect when the kubelet restarts,
//! which comes with the new kubelet.

use std::path::Path;

use serde_json::{Value, json};

use super::Goal;
use crate::codec::patch::Patches;
use crate::codec::{merge, yaml};
use crate::config::{ComponentConfig, ManifestEdits};
use crate::facts::KubeletSettings;
use crate::kube::{HostPort, ObjectRef, paths};
use crate::node::edits;
use crate::plan::{After, Plan};
use crate::render::kubeconfig::Kubeconfig;
use crate::render::kubelet::{self, CRI_SOCKET_ANNOTATION};
use crate::state::SavedFile;
use crate::step::{FileStep, RolloutStep, Step};
use crate::{Problem, problem};

const PHASE: &str = "kubelet-config";
const SOCKET_FIELD: &str = "containerRuntimeEndpoint";

pub fn follow(plan: &mut Plan, after: &After, goal: &Goal) -> Result<(), Problem> {
    let release = goal.cluster.release();
    let mut done = after.clone();
    let mut dropped = Vec::new();
    if !plan.skips(PHASE) {
        // The flag goes last, so that a kubelet that restarts in between still finds its runtime.
        let steps = configuration(goal, &mut plan.warnings)?;
        done = plan.in_sequence(&done, PHASE, steps);
        dropped.extend(release.instance_config.then_some("--container-runtime-endpoint"));
    }
    let is_last = !plan.skips("post-upgrade");
    dropped.extend((is_last && !release.pod_infra_flag).then_some("--pod-infra-container-image"));
    let phase = if is_last { "post-upgrade" } else { PHASE };
    done = plan.in_sequence(&done, phase, without_flags(goal, &dropped));
    done = plan.in_sequence(&done, PHASE, without_annotation(goal));
    plan.in_sequence(&done, "kubeconfig", to_own_api_server(goal).unwrap_or_default());
    Ok(())
}

/// What the next kubelet will start with.
pub(super) fn next_settings(goal: &Goal) -> KubeletSettings {
    let pick = |(_, current, wanted)| if goal.skips(PHASE) { current } else { wanted };
    let document = documents(goal).map(pick).unwrap_or_default();
    KubeletSettings { document, args: goal.facts.kubelet_args.clone() }
}

/// The kubelet's file, what it says, and what it is to say.
fn documents<'a>(goal: &Goal<'a>) -> Result<(&'a SavedFile, Value, Value), Problem> {
    let (facts, path) = (goal.facts, Path::new(paths::KUBELET_CONFIG));
    let named = |problem: Problem| problem.of(path.display());
    let file = facts.node.files.get(path).ok_or_else(|| {
        named(problem!(NotFound, "there is no such file").next(format!("skip the phase {PHASE}")))
    })?;
    let current = ComponentConfig::from_stored(file.contents.expose()).map_err(named)?.document;
    let patches = &goal.upgrade.config.patches.contents;
    let mut wanted = kubelet::for_node(&goal.live.kubelet, &facts.profile, patches)?.document;
    if goal.upgrade.edits == Some(ManifestEdits::Keep) {
        // The file's own values stay, unless a patch says otherwise. Fields that it lacks are added.
        let shared = kubelet::for_node(&goal.live.kubelet, &facts.profile, &Patches::default())?;
        let mut kept = shared.document.as_object().cloned().unwrap_or_default();
        kept.extend(current.as_object().cloned().unwrap_or_default());
        wanted = merge::carry(&shared.document, &wanted, &kept.into());
    }
    // It has to match this host's runtime, and cannot change under running pods.
    if current["cgroupDriver"].is_string() {
        wanted["cgroupDriver"] = current["cgroupDriver"].clone();
    }
    Ok((file, current, wanted))
}

fn configuration(goal: &Goal, warnings: &mut Vec<String>) -> Result<Vec<Step>, Problem> {
    let (facts, path) = (goal.facts, Path::new(paths::KUBELET_CONFIG));
    let (file, current, mut wanted) = documents(goal)?;
    let mut steps = Vec::new();
    if goal.cluster.release().instance_config {
        let instance =
            facts.node.text(paths::KUBELET_INSTANCE_CONFIG).and_then(|it| yaml::parse(it).ok());
        let recorded = instance.map(|it| it[SOCKET_FIELD].clone());
        let recorded = recorded.filter(|socket| socket.is_string() && socket != "");
        wanted[SOCKET_FIELD] = recorded.clone().unwrap_or(json!(facts.node.socket));
        if recorded.is_none() {
            let text = format!("{SOCKET_FIELD}: {}\n", wanted[SOCKET_FIELD]);
            steps.push(rewritten(paths::KUBELET_INSTANCE_CONFIG, file, text));
        }
    }
    if edits::is_same(&current, &wanted) {
        return Ok(steps);
    }
    let (copy, keep) = edits::keep_copy(edits::KUBELET_COPIES, goal.upgrade.started, path, file);
    warnings.extend(edits::lost_fields(&current, &wanted, &copy));
    steps.extend([keep, rewritten(path, file, yaml::to_string(&wanted))]);
    Ok(steps)
}

fn rewritten(path: impl AsRef<Path>, like: &SavedFile, text: String) -> Step {
    FileStep::write(path.as_ref(), &like.with_text(text)).into()
}

/// Neither flag's value can hold a space or a quote, so the rest of the text is left as it is.
fn without_flags(goal: &Goal, flags: &[&str]) -> Option<Step> {
    let file = goal.facts.node.files.get(Path::new(paths::KUBELET_FLAGS))?;
    let mut text = file.contents.expose().to_owned();
    for flag in flags {
        while let Some(start) = text.find(&format!("{flag}=")) {
            let length = text[start..].find([' ', '"', '\n']).unwrap_or(text.len() - start);
            let (head, tail) = (&text[..start], &text[start + length..]);
            text = match head.strip_suffix(' ') {
                Some(head) => format!("{head}{tail}"),
                None => format!("{head}{}", tail.trim_start_matches(' ')),
            };
        }
    }
    (text != file.contents.expose()).then(|| rewritten(paths::KUBELET_FLAGS, file, text))
}

fn without_annotation(goal: &Goal) -> Option<Step> {
    let name = &goal.facts.node.name;
    let node = goal.live.nodes.iter().find(|node| node.name == *name)?;
    let is_stale = goal.cluster.release().instance_config
        && node.annotations.contains_key(CRI_SOCKET_ANNOTATION);
    let patch = json!({"metadata": {"annotations": {CRI_SOCKET_ANNOTATION: null}}});
    let what = format!("remove the CRI socket annotation from the Node {name}");
    is_stale.then(|| goal.live.api.patch(what, ObjectRef::node(name), patch))
}

/// A control plane's kubelet is upgraded with it, and must not talk to an older API server.
fn to_own_api_server(goal: &Goal) -> Option<Vec<Step>> {
    let own =
        HostPort::from(goal.facts.node.api.filter(|_| goal.cluster.release().kubelet_local_mode)?);
    let file = goal.facts.node.files.get(Path::new(paths::KUBELET_CONF))?;
    let kubeconfig = Kubeconfig::parse(file.contents.expose()).ok()?;
    let server = HostPort::from_url(kubeconfig.server()).ok()?;
    // The balancer prefers this host's own server.
    if server == own
        || server.is_local_endpoint()
        || goal.cluster.control_plane_endpoint != Some(server)
    {
        return None;
    }
    let contents = kubeconfig.with_server(&own.url()).to_yaml();
    let restart = RolloutStep::RestartKubelet {
        health_url: kubelet::health_url(&goal.live.kubelet),
        node: None,
        limit: goal.upgrade.config.timeouts.kubelet_health_check,
    };
    let file = SavedFile { mode: file.mode, contents };
    Some(vec![FileStep::write(paths::KUBELET_CONF, &file).into(), restart.into()])
}
