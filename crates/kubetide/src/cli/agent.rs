//! `kubetide agent`.

use std::net::IpAddr;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use kubetide_core::Problem;
use kubetide_core::agent::Settings;
use kubetide_core::config::DEFAULT_BIND_PORT;
use kubetide_core::config::{AgentFlags, FloatingMode};
use kubetide_core::engine::Failure;
use kubetide_core::kube::Host;
use kubetide_core::kube::HostPort;
use kubetide_core::kube::paths;
use kubetide_core::planner::agent::install::{self, InstallFacts};
use kubetide_core::planner::agent::uninstall;
use kubetide_core::problem;
use serde_json::json;

use super::input::{self, RunArgs, parse_duration};
use super::local_endpoint;
use crate::engine;
use crate::observe;
use crate::observe::{admin, this_host};
use crate::output::{Progress, report};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Install the agent on this node, or change its settings. Omitted flags keep the cluster's values
    Install {
        #[command(flatten)]
        settings: SettingArgs,
        /// Run without holding the VIP, while another tool such as keepalived still manages it
        #[arg(long, conflicts_with = "local_endpoint")]
        standby: bool,
        /// On a worker that has lost touch with the cluster: where a control plane is now; can be repeated
        #[arg(long, value_name = "IP[:PORT]", value_parser = parse_api_server)]
        api_server: Vec<SocketAddr>,
        #[command(flatten)]
        run: RunArgs,
    },
    /// Hand the floating address (VIP) to another control plane, and remove this host's agent
    Uninstall {
        /// Do not ask for confirmation
        #[arg(short, long)]
        yes: bool,
        #[command(flatten)]
        run: RunArgs,
    },
    /// Run the agent; kubetide-agent.service runs this
    Run,
    /// Serve the local endpoint; kubetide-balancer.service runs this
    Balance,
}

#[derive(clap::Args)]
pub struct SettingArgs {
    /// A floating address (VIP): an unused IP that fails over between the control planes
    #[arg(long, value_name = "IP")]
    vip: Option<IpAddr>,
    /// announce, on the hosts' own subnet; or routed, by a provider or BGP [default: announce]
    #[arg(long, value_name = "MODE")]
    vip_mode: Option<FloatingMode>,
    /// The interface on which to announce the VIP [default: the one on its subnet]
    #[arg(long, value_name = "INTERFACE")]
    vip_interface: Option<String>,
    /// An executable that asks the provider to route the VIP to this host
    #[arg(long, value_name = "FILE")]
    vip_hook: Option<String>,
    /// How long a failover takes; raise it if etcd's disk is slow [default: 3.4s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    vip_lease_duration: Option<Duration>,
    /// Have each node reach the API through a balancer on its own loopback
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    local_endpoint: Option<bool>,
    /// Remove a control plane that has been dead this long, where three voters remain [default: 0, never]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    remove_dead_after: Option<Duration>,
}

impl SettingArgs {
    pub fn flags(&self) -> AgentFlags {
        AgentFlags {
            vip: self.vip,
            vip_mode: self.vip_mode,
            vip_interface: self.vip_interface.clone(),
            vip_hook: self.vip_hook.clone().map(PathBuf::from),
            vip_lease_duration: self.vip_lease_duration,
            local_endpoint: self.local_endpoint,
            remove_dead_after: self.remove_dead_after,
        }
    }
}

fn parse_api_server(text: &str) -> Result<SocketAddr, Problem> {
    match HostPort::with_default_port(text, DEFAULT_BIND_PORT)? {
        HostPort { host: Host::Ip(address), port } => Ok(SocketAddr::new(address, port)),
        _ => Err(problem!(Usage, "it is not an IP address")),
    }
}

pub async fn run(command: Command, progress: &Progress) -> Result<(), Failure> {
    match command {
        Command::Run => Ok(crate::agent::run().await?),
        Command::Balance => Ok(crate::agent::balancer::run().await?),
        Command::Install { settings, standby, api_server, run } => {
            let _lock = input::claim_host("agent install", run.mode(true), &[])?;
            match this_host::identity().await?.filter(|_| admin::local_api().is_none() && !standby)
            {
                Some((name, _)) => {
                    local_endpoint::on_worker(&name, &settings.flags(), &api_server, &run, progress)
                        .await
                }
                None if api_server.is_empty() => {
                    install(&settings.flags(), standby, run, progress).await
                }
                None => Err(Failure::usage(
                    problem!(Usage, "--api-server is only for a worker").next("leave it out"),
                )),
            }
        }
        Command::Uninstall { yes, run } => uninstall(yes, run, progress).await,
    }
}

async fn install(
    flags: &AgentFlags,
    standby: bool,
    args: RunArgs,
    progress: &Progress,
) -> Result<(), Failure> {
    let observe = async || {
        let facts = observe::agent::for_install(flags, standby).await?;
        if let Ok(Some(endpoint)) = facts.endpoint_to_return_to() {
            observe::endpoint::check_leads_to_cluster(endpoint, paths::ADMIN_CONF).await?;
        }
        Ok(facts)
    };
    let mut outcome = engine::run_with(observe, install::plan, args.mode(true), progress).await?;
    let Settings { node, cluster, .. } = outcome.facts.settings.clone();
    let is_wanted = (!standby).then_some(cluster.local_endpoint);
    let others = local_endpoint::follow(&mut outcome, &node, is_wanted, &[], progress).await?;
    let InstallFacts { settings, agent, .. } = &outcome.facts;
    let holder = agent.status.as_ref().and_then(|status| status.holder.as_ref());
    let name = &settings.node;
    let state = match (&settings.cluster.floating, holder) {
        _ if settings.standby => format!(
            "The agent on {name} is on standby. To let it hold the VIP, run: kubetide agent install"
        ),
        (Some(floating), Some(holder)) => format!(
            "The agent on {name} runs in the mode {}, and {holder} holds {}.",
            floating.mode, floating.address
        ),
        _ => format!("The agent on {name} runs."),
    };
    let unchanged = if outcome.log.changed { "" } else { "Nothing was changed." };
    let text = format!("{state}\n{}{unchanged}", local_endpoint::conclusion(&others));
    let fields = json!({"node": name, "address": settings.cluster.address(), "holder": holder, "localEndpoint": others.is_wanted, "pendingNodes": Vec::from_iter(others.pending())});
    report::print(&outcome, args.output, progress, &text, fields)
}

async fn uninstall(yes: bool, args: RunArgs, progress: &Progress) -> Result<(), Failure> {
    let _lock = input::claim_host("agent uninstall", args.mode(yes), &[])?;
    let observe = async || Ok(observe::agent::for_uninstall().await?);
    let plan = |facts: &_| Ok(uninstall::check(facts).map(|()| uninstall::plan(facts))?);
    let outcome = engine::run_with(observe, plan, args.mode(yes), progress).await?;
    let conclusion = if outcome.log.changed {
        "The agent is removed from this host."
    } else {
        "This host has no agent. Nothing was changed."
    };
    let text = report::account(&outcome) + conclusion;
    report::print(&outcome, args.output, progress, &text, json!({}))
}
