//! Steps that take a Node out of the cluster.

use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use kubetide_core::agent::lease::State;
use kubetide_core::agent::lease::{self, Lease};
use kubetide_core::base::words::{count, some_of};
use kubetide_core::codec::yaml;
use kubetide_core::facts::Pod;
use kubetide_core::kube::{
    ApiAccess, CORDONED_ANNOTATION, Kind, LEAVING_ANNOTATION, MEMBER_ANNOTATION, NodeName,
    ObjectRef,
};
use kubetide_core::render::objects::KUBEADM_CONFIG;
use kubetide_core::step::NodeStep;
use kubetide_core::{Code, Problem};
use kubetide_drivers::api::{Api, ApiError};
use serde_json::{Value, json};

use crate::observe::local_endpoint;
use crate::observe::{agent, nodes};
use crate::output::Activity;
use crate::wait::{self, NotYet, because};

/// Requests at a time, so that a full node does not open hundreds of connections.
pub const PARALLEL: usize = 16;
/// An agent that runs answers within a second.
const AGENT_REPLY: Duration = Duration::from_secs(10);
/// An election takes 15 s or more, and the new leader seconds to fill its caches.
const CONTROLLERS_RETURN: Duration = Duration::from_mins(1);
const UNSCHEDULABLE_TAINT: &str = "node.kubernetes.io/unschedulable";

pub async fn perform(
    access: &ApiAccess,
    name: &NodeName,
    step: &NodeStep,
    call_timeout: Duration,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    let api = Api::connect(access).await?;
    let node = ObjectRef::node(name);
    let cordon = |on: Option<bool>| json!({"metadata": {"annotations": {CORDONED_ANNOTATION: on.map(|_| "true")}}, "spec": {"unschedulable": on}});
    let annotation = |key: &str, value: Value| json!({"metadata": {"annotations": {key: value}}});
    let leaving = |on: Option<&str>| annotation(LEAVING_ANNOTATION, json!(on));
    let started = Instant::now();
    let attempt = async || match step {
        NodeStep::ReleaseVip => patch_if_there(&api, &node, leaving(Some("true"))).await,
        NodeStep::AllowVip => patch_if_there(&api, &node, leaving(None)).await,
        NodeStep::AwaitHandOver => {
            has_handed_over(&api, name, started.elapsed() < AGENT_REPLY, activity).await
        }
        NodeStep::DeleteAgentEntry => {
            patch_if_there(&api, &Lease::reference(), lease::entry_patch(name, None)).await
        }
        NodeStep::Cordon => patch_if_there(&api, &node, cordon(Some(true))).await,
        NodeStep::Uncordon => patch_if_there(&api, &node, cordon(None)).await,
        NodeStep::NoteMember(id) => {
            patch_if_there(&api, &node, annotation(MEMBER_ANNOTATION, json!(id))).await
        }
        NodeStep::Drain { pods, ignore_budgets, volumes_staying, .. } => {
            evict(&api, name, pods, *ignore_budgets).await?;
            match nodes::get(&api, name).await?.map(|node| node.attached_volumes) {
                Some(volumes) if volumes.len() > *volumes_staying => {
                    because(format!("still attached: {}", some_of(volumes)))
                }
                _ => Ok(()),
            }
        }
        NodeStep::DeleteStatusEntry => delete_status_entry(&api, name).await,
        NodeStep::Delete => Ok(api.delete(&node, None).await?),
        NodeStep::DeleteLeftovers => delete_lease_and_pods(&api, name).await,
    };
    match step {
        NodeStep::Drain { limit, pods, .. } => {
            if !pods.is_empty() {
                await_controllers(&api, name, CONTROLLERS_RETURN.min(*limit), activity).await;
            }
            let next =
                "unblock those pods, or pass a longer --timeout or --ignore-disruption-budgets";
            wait::until(activity, *limit, attempt).await.map_err(|problem| match problem.code {
                Code::Timeout => Problem { code: Code::DrainBlocked, ..problem }.next(next),
                _ => problem,
            })
        }
        _ => wait::until(activity, call_timeout, attempt).await,
    }
}

pub async fn patch_if_there(api: &Api, object: &ObjectRef, patch: Value) -> Result<(), NotYet> {
    Ok(tolerate(&[404], api.patch(object, &patch).await)?)
}

/// A rejection with one of these statuses counts as success.
pub fn tolerate<T>(statuses: &[u16], answer: Result<T, ApiError>) -> Result<(), ApiError> {
    match answer {
        Err(error) if !statuses.iter().any(|status| error.is(*status)) => Err(error),
        _ => Ok(()),
    }
}

async fn has_handed_over(
    api: &Api,
    node: &NodeName,
    may_reply: bool,
    activity: &Activity<'_>,
) -> Result<(), NotYet> {
    let lease = agent::lease(api).await?.unwrap_or_default();
    if lease.serving_node().is_none_or(|holder| holder == node) {
        return because("no other agent has taken over");
    }
    let aside = lease.entry(node).filter(|entry| entry.state == State::Aside && may_reply);
    if let Some(entry) = aside
        && local_endpoint::servers(api).await?.is_some_and(|it| it.serving.contains(&entry.api))
    {
        return because("the nodes' balancers have not been told");
    }
    if lease.entry(node).is_some_and(|entry| entry.state.is_candidate()) {
        if may_reply {
            return because("its agent has not answered");
        }
        activity
            .progress
            .warn(&format!("the agent on {node} does not answer; another agent holds the VIP"));
    }
    Ok(())
}

/// While the controller manager has no leader, as after a control plane's restart, Services keep
/// sending to evicted pods and nothing replaces them. The taint that it adds to a cordoned Node shows
/// that it is at work. That controller can be turned off, so the drain goes on without it in the end.
async fn await_controllers(api: &Api, name: &NodeName, limit: Duration, activity: &Activity<'_>) {
    let is_tainted = async || match nodes::get(api, name).await?.filter(|it| it.unschedulable) {
        Some(node) if !node.taints.iter().any(|it| it.key == UNSCHEDULABLE_TAINT) => {
            because("the controller manager has not noticed the cordon")
        }
        _ => Ok(()),
    };
    if let Err(problem) = wait::until(activity, limit, is_tainted).await {
        activity.progress.warn(&format!("evicted pods may not be replaced: {}", problem.summary));
    }
}

/// Retries the eviction of each of `pods` that still exists, and succeeds once none does.
async fn evict(
    api: &Api,
    node: &NodeName,
    pods: &[Pod],
    ignore_budgets: bool,
) -> Result<(), NotYet> {
    let mut left = nodes::pod_objects(api, node).await?;
    left.retain(|(_, pod)| pods.iter().any(|planned| planned.uid == pod.uid));
    let unasked =
        left.iter().filter(|(object, _)| object["metadata"]["deletionTimestamp"].is_null());
    let ask = async |(_, pod): &(Value, Pod)| {
        let (reference, options) = (reference(pod), json!({"preconditions": {"uid": pod.uid}}));
        let answer = if ignore_budgets {
            api.delete(&reference, Some(&options)).await
        } else {
            let metadata = json!({"namespace": pod.namespace, "name": pod.name});
            let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata, "deleteOptions": options});
            api.post(&format!("{}/eviction", reference.url_path()), &eviction).await.map(drop)
        };
        match answer {
            Err(ApiError::Rejected { status, message, retry_after, .. }) if status == 429 => Ok(
                Some(NotYet::Later(format!("{pod}: {message}"), retry_after.unwrap_or_default())),
            ),
            other => unless_replaced(other).map(|()| None),
        }
    };
    let refusals: Vec<_> = stream::iter(unasked).map(ask).buffered(PARALLEL).try_collect().await?;
    match refusals.into_iter().flatten().next() {
        Some(refusal) => Err(refusal),
        None if left.is_empty() => Ok(()),
        None => because(format!(
            "{} still terminating: {}",
            count(left.len(), "pod"),
            some_of(left.iter().map(|(_, pod)| pod))
        )),
    }
}

async fn delete_lease_and_pods(api: &Api, node: &NodeName) -> Result<(), NotYet> {
    api.delete(&nodes::lease(node), None).await?;
    let pods = nodes::pod_objects(api, node).await?;
    let delete = async |(_, pod): &(Value, Pod)| {
        let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid}});
        unless_replaced(api.delete(&reference(pod), Some(&options)).await)
    };
    Ok(stream::iter(&pods).map(delete).buffered(PARALLEL).try_collect().await?)
}

/// Returns them as they were. The DaemonSet replaces them.
pub async fn delete_proxy_pods(api: &Api, node: &NodeName) -> Result<Vec<Value>, ApiError> {
    let pods = nodes::proxy_pods(api, node).await?;
    for name in pods.iter().filter_map(|pod| pod["metadata"]["name"].as_str()) {
        api.delete(&ObjectRef::system(Kind::Pod, name), None).await?;
    }
    Ok(pods)
}

/// A pod that is gone, or whose name another has taken, needs nothing more.
fn unless_replaced(answer: Result<(), ApiError>) -> Result<(), ApiError> {
    tolerate(&[404, 409], answer)
}

fn reference(pod: &Pod) -> ObjectRef {
    ObjectRef::namespaced(Kind::Pod, &pod.namespace, &pod.name)
}

async fn delete_status_entry(api: &Api, node: &NodeName) -> Result<(), NotYet> {
    let reference = ObjectRef::system(Kind::ConfigMap, KUBEADM_CONFIG);
    let Some(map) = api.get(&reference).await? else { return Ok(()) };
    let mut status = nodes::document(&map, "ClusterStatus");
    let entries = status.get_mut("apiEndpoints").and_then(Value::as_object_mut);
    if entries.and_then(|entries| entries.remove(node.as_str())).is_none() {
        return Ok(());
    }
    let unchanged_since = json!({"resourceVersion": map["metadata"]["resourceVersion"]});
    let data = json!({"ClusterStatus": yaml::to_string(&status)});
    patch_if_there(api, &reference, json!({"metadata": unchanged_since, "data": data})).await
}
