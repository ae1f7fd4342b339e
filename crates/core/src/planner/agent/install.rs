//! `agent install`: gives a running control plane its agent, whichever tool made it.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use super::local_endpoint;
use super::{AgentFacts, Installation, PHASE, Server, check, may_confuse_kubelet};
use crate::agent::{SETTINGS, Settings};
use crate::base::words::list;
use crate::config::{AgentConfig, AgentFlags, FloatingMode};
use crate::facts::Node;
use crate::kube::{ApiAccess, Host, HostPort, paths};
use crate::plan::{After, Plan, Task};
use crate::render::objects::agent::config_map_reference;
use crate::render::{RenderedFile, kubelet};
use crate::step::{FileStep, KubeletStep};
use crate::{Problem, Refusal, problem, state};

#[derive(Clone, Debug)]
pub struct InstallFacts {
    pub settings: Settings,
    pub agent: AgentFacts,
    pub admin: ApiAccess,
    pub ca_file: PathBuf,
    pub node: Option<Node>,
    pub server: Server,
    /// What the endpoint's name resolves to.
    pub endpoint_addresses: BTreeSet<IpAddr>,
    /// Of the running kubelet.
    pub kubelet_args: Vec<String>,
    pub kubelet_flags_file: Option<String>,
}

/// The cluster's settings, or else this host's, changed by the flags. A new VIP that is already on
/// `lo` is taken to be routed by a provider.
pub fn choose(flags: &AgentFlags, facts: &AgentFacts) -> Result<AgentConfig, Problem> {
    let own =
        facts.files.get(SETTINGS).and_then(|text| state::decode::<Settings>(SETTINGS, text).ok());
    let shared = Some(facts.cluster.config.clone()).filter(AgentConfig::is_wanted);
    let had_local_endpoint = own.as_ref().is_some_and(|own| own.cluster.local_endpoint);
    // Stored settings that want nothing are from a control plane that has turned it off.
    let is_stored = facts.cluster.objects.contains(&config_map_reference());
    let own = own
        .map(|own| AgentConfig { local_endpoint: had_local_endpoint && !is_stored, ..own.cluster });
    let known = shared.or(own).unwrap_or_default();
    let is_on_lo = |address| {
        facts.environment.permanent_interface(address).is_some_and(|link| link.name == "lo")
    };
    let implied = (known.floating.is_none() && flags.vip.is_some_and(is_on_lo))
        .then_some(FloatingMode::Routed);
    let config =
        known.with(&AgentFlags { vip_mode: flags.vip_mode.or(implied), ..flags.clone() })?;
    if !config.is_wanted() && !had_local_endpoint && flags.local_endpoint != Some(false) {
        return Err(problem!(Usage, "the agent would have nothing to do").next(
            "pass --vip ADDRESS or --local-endpoint; to remove the agent: kubetide agent uninstall",
        ));
    }
    Ok(config)
}

impl InstallFacts {
    /// Set if this run turns the local endpoint off.
    pub fn endpoint_to_return_to(&self) -> Result<Option<&HostPort>, Problem> {
        let ends =
            self.agent.cluster.config.local_endpoint && !self.settings.cluster.local_endpoint;
        ends.then(|| local_endpoint::check_can_end(self.server.endpoint.as_ref())).transpose()
    }
}

pub fn plan(facts: &InstallFacts) -> Result<Plan, Refusal> {
    let mut plan = Plan::default();
    extend(&mut plan, facts)?;
    Ok(plan)
}

pub fn extend(plan: &mut Plan, facts: &InstallFacts) -> Result<(), Problem> {
    let InstallFacts { settings, agent, admin, ca_file, node, server, .. } = facts;
    plan.warnings.extend(check(settings, server, agent)?);
    check_others(plan, facts)?;
    facts.endpoint_to_return_to()?;
    let is_name = matches!(server.endpoint, Some(HostPort { host: Host::Dns(_), .. }));
    let notes = if is_name { &mut plan.warnings } else { &mut plan.advice };
    notes.extend(settings.cluster.address().and_then(|address| unused_address(address, facts)));
    let pinned = pin_kubelet(plan, facts);
    let installation = Installation {
        settings: settings.clone(),
        facts: agent,
        node: node.as_ref(),
        admin,
        ca_file,
    };
    installation.extend(plan, &pinned).map(drop)
}

/// Agents that share a Lease must agree on the VIP and its mode.
fn check_others(plan: &mut Plan, facts: &InstallFacts) -> Result<(), Problem> {
    let InstallFacts { settings, agent, .. } = facts;
    let others = agent.cluster.lease.iter().flat_map(|lease| lease.others(&settings.node));
    let others: Vec<_> =
        others.filter(|entry| entry.state.is_candidate()).map(|entry| &entry.node).collect();
    let (old, new) = (&agent.cluster.config, &settings.cluster);
    if others.is_empty() || old == new || settings.standby {
        return Ok(());
    }
    let what = |config: &AgentConfig| {
        config.floating.as_ref().map(|floating| (floating.address, floating.mode))
    };
    if let Some((address, mode)) = what(old).filter(|_| what(old) != what(new)) {
        return Err(problem!(
            Conflict,
            "the agents on {} have {address} in {mode} mode",
            list(others)
        )
        .next("to change either, first run on those: kubetide agent install --standby"));
    }
    plan.advice.push(format!(
        "the agents on {} keep the old settings until you run there: kubetide agent install",
        list(others)
    ));
    Ok(())
}

fn unused_address(address: IpAddr, facts: &InstallFacts) -> Option<String> {
    let set =
        format!("kubetide endpoint set {}", SocketAddr::new(address, facts.settings.api.port()));
    match &facts.server.endpoint {
        _ if facts.endpoint_addresses.contains(&address) => None,
        None => Some(format!("the cluster has no endpoint. To make it this address, run: {set}")),
        Some(endpoint) if matches!(endpoint.host, Host::Dns(_)) => Some(format!(
            "the endpoint's name, {}, does not resolve to {address} here",
            endpoint.host
        )),
        Some(endpoint) => Some(format!(
            "the cluster's endpoint is {endpoint}. To make it this address, run: {set}"
        )),
    }
}

/// Restarting a kubelet leaves its pods running.
fn pin_kubelet(plan: &mut Plan, facts: &InstallFacts) -> After {
    let config = &facts.settings.cluster;
    let has_flag = |text: &str| text.contains("--node-ip");
    let own = facts
        .node
        .iter()
        .flat_map(|node| node.addresses.first())
        .find(|own| Some(**own) != config.address());
    let own = *own.unwrap_or(&facts.settings.api.ip());
    let is_same_family = config.address().is_some_and(|address| address.is_ipv4() == own.is_ipv4());
    if !may_confuse_kubelet(config)
        || !is_same_family
        || facts.kubelet_args.iter().any(|arg| has_flag(arg))
    {
        return After::START;
    }
    let text = facts.kubelet_flags_file.as_deref().unwrap_or_default();
    // kubeadm's drop-in, which reads the file, also passes this flag.
    let is_read = facts.kubelet_args.iter().any(|arg| arg.starts_with("--bootstrap-kubeconfig"));
    let Some(contents) = kubelet::with_node_ip(text, own).filter(|_| is_read) else {
        plan.warnings.push(format!(
            "the kubelet may report the floating address as the Node's IP: give it --node-ip={own}"
        ));
        return After::START;
    };
    let write =
        FileStep::from(RenderedFile { path: paths::KUBELET_FLAGS.into(), mode: 0o644, contents });
    let why =
        format!("--node-ip={own} keeps it from reporting the floating address as the Node's IP");
    let written =
        plan.then(&After::START, (!has_flag(text)).then(|| Task::new(PHASE, write).because(why)));
    plan.then(&written, [Task::new(PHASE, KubeletStep::Restart)])
}
