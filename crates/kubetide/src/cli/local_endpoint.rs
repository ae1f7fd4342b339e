//! The local endpoint's part of `agent install`, which `init`, `join` and `restore` also end with.

use std::cell::Cell;
use std::net::SocketAddr;

use kubetide_core::agent::balancer::ApiServers;
use kubetide_core::config::AgentFlags;
use kubetide_core::engine::Failure;
use kubetide_core::kube::{LOCAL_ENDPOINT, NodeName, paths};
use kubetide_core::planner::agent::PHASE;
use kubetide_core::planner::agent::local_endpoint::{
    BalancerFacts, LocalEndpointFacts, plan, plan_rescue,
};
use kubetide_core::problem;
use serde_json::json;

use super::input::RunArgs;
use crate::engine::{self, Mode, Outcome};
use crate::observe::endpoint::check_leads_to_cluster;
use crate::observe::local_endpoint::{balancer, forecast, is_installed, observe, saved_servers};
use crate::output::{Progress, report};

pub async fn follow_setup<Facts>(
    outcome: &mut Outcome<Facts>,
    name: &NodeName,
    is_wanted: bool,
    skipped: &[String],
    progress: &Progress,
) -> Result<(), Failure> {
    // Without a kubelet there is no credential to check the servers with.
    if !is_wanted || skipped.iter().any(|phase| phase == "kubelet-start") {
        return Ok(());
    }
    if skipped.iter().any(|phase| phase == PHASE) {
        progress.warn("this node has no local endpoint, so its kube-proxy may not reach the API until you run: kubetide agent install");
        return Ok(());
    }
    if !outcome.dry_run || outcome.plan.is_empty() {
        return follow(outcome, name, None, &[], progress).await.map(drop);
    }
    outcome.absorb(
        engine::run_with(async || Ok(forecast(name).await?), plan, Mode::DryRun, progress).await?,
    );
    Ok(())
}

pub async fn follow<Facts>(
    outcome: &mut Outcome<Facts>,
    name: &NodeName,
    is_wanted: Option<bool>,
    hints: &[SocketAddr],
    progress: &Progress,
) -> Result<LocalEndpointFacts, Failure> {
    let observe = async || Ok(observe(name, is_wanted, hints).await?);
    let followed =
        engine::run_with(observe, plan, Mode::new(outcome.dry_run, true), progress).await;
    let Outcome { facts, plan, log, dry_run } =
        followed.map_err(|failure| failure.after_changes(outcome.log.changed))?;
    outcome.absorb(Outcome { facts: (), plan, log, dry_run });
    Ok(facts)
}

/// A worker has only the balancer, and only if the cluster has the local endpoint.
pub async fn on_worker(
    name: &NodeName,
    flags: &AgentFlags,
    hints: &[SocketAddr],
    args: &RunArgs,
    progress: &Progress,
) -> Result<(), Failure> {
    let refuse = |text: &str| {
        Failure::refused(
            problem!(WrongRole, "this host is not a control plane, {text}")
                .next("run this on the control planes first"),
        )
    };
    if *flags != (AgentFlags { local_endpoint: flags.local_endpoint, ..AgentFlags::default() }) {
        return Err(refuse("and takes only --local-endpoint and --api-server"));
    }
    let mut rescued = None;
    if !hints.is_empty() {
        let servers =
            ApiServers { serving: hints.to_vec(), leaving: saved_servers().in_order(None, 0) };
        // After a restore elsewhere, the servers that answer may be those of the old cluster.
        let is_elsewhere = Cell::new(!hints.iter().any(|it| servers.leaving.contains(it)));
        let observe = async || {
            let facts = balancer().await?;
            Ok(BalancerFacts { answers: !is_elsewhere.take() && facts.answers, ..facts })
        };
        let plan = |it: &_| plan_rescue(it, &servers);
        rescued = Some(engine::run_with(observe, plan, args.mode(true), progress).await?);
    }
    let observe = async || {
        let facts = observe(name, None, hints).await.map_err(Failure::refused)?;
        match (flags.local_endpoint, facts.is_wanted) {
            (Some(false), true) => Err(refuse("and the cluster still has the local endpoint")),
            (Some(true), false) => Err(refuse("and the cluster has no local endpoint")),
            (_, false) if facts.balancer.is_installed => {
                let endpoint = facts.other_endpoint().map_err(Failure::refused)?;
                check_leads_to_cluster(&endpoint, paths::KUBELET_CONF).await.map(|()| facts)
            }
            _ => Ok(facts),
        }
    };
    let changed = rescued.as_ref().is_some_and(|it| it.log.changed);
    let mut outcome = engine::run_with(observe, plan, args.mode(true), progress)
        .await
        .map_err(|it| it.after_changes(changed))?;
    rescued.into_iter().filter(|it| !it.dry_run).for_each(|it| outcome.absorb(it));
    let unchanged = if outcome.log.changed { "" } else { "Nothing was changed." };
    let text = match outcome.facts.is_wanted {
        true => format!("{}{unchanged}", conclusion(&outcome.facts)),
        false => {
            format!("The cluster has no local endpoint, so {name} needs no agent.\n{unchanged}")
        }
    };
    report::print(
        &outcome,
        args.output,
        progress,
        &text,
        json!({"node": name, "localEndpoint": outcome.facts.is_wanted}),
    )
}

/// For a control plane that has moved.
pub fn advice_for_workers(own: SocketAddr) -> String {
    match is_installed() {
        true => format!(
            "If no control plane has kept its address, run on each worker: kubetide agent install --api-server {own}\n"
        ),
        false => String::new(),
    }
}

pub fn conclusion(facts: &LocalEndpointFacts) -> String {
    let pending = Vec::from_iter(facts.pending());
    if !facts.is_wanted {
        return report::items(
            "These nodes still use the local endpoint. On each, run: kubetide agent install",
            &pending,
        );
    }
    let heading = "These nodes do not yet. On each, and then here again for kube-proxy, run: kubetide agent install";
    format!(
        "{} reaches the API at {LOCAL_ENDPOINT}.\n{}",
        facts.name,
        report::items(heading, &pending)
    )
}
