//! `kubetide join`.

use std::cell::OnceCell;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use kubetide_core::config::{JoinConfig, JoinFlags};
use kubetide_core::engine::{Failure, refusal};
use kubetide_core::kube::{CaPin, HostPort, KubernetesVersion, NodeName, paths};
use kubetide_core::plan::Plan;
use kubetide_core::planner::join::{self, Join, JoinFacts, Replacement};
use kubetide_core::planner::setup::phase::Phase;
use kubetide_core::step::{EtcdStep, Step};
use kubetide_core::{Fact, Problem, problem};
use kubetide_drivers::crypto;
use serde_json::json;

use super::input::{self, HostArgs, secret};
use crate::engine::{Mode, Operation, Outcome};
use crate::execute::Executor;
use crate::observe::join::Found;
use crate::observe::this_node::FirstManifests;
use crate::output::{Activity, Progress, report};
use crate::{binary_name, observe};

#[derive(clap::Args)]
pub struct Args {
    /// An API server's address
    #[arg(value_name = "HOST:PORT", value_parser = parse_endpoint)]
    api_server_endpoint: Option<HostPort>,
    /// A bootstrap token, used both to find the cluster and to join it
    #[arg(long)]
    token: Option<String>,
    /// A token used only to verify the cluster
    #[arg(long, value_name = "TOKEN")]
    discovery_token: Option<String>,
    /// The hash of the cluster's CA
    #[arg(long, value_name = "sha256:HEX", value_delimiter = ',')]
    discovery_token_ca_cert_hash: Vec<CaPin>,
    /// Trust any cluster that knows the token
    #[arg(long)]
    discovery_token_unsafe_skip_ca_verification: bool,
    /// A kubeconfig that names the cluster: a path or an https:// URL
    #[arg(long, value_name = "FILE")]
    discovery_file: Option<String>,
    /// A token used only for the kubelet's TLS bootstrap
    #[arg(long, value_name = "TOKEN")]
    tls_bootstrap_token: Option<String>,
    /// The Node's name [default: the host's]
    #[arg(long, value_name = "NAME")]
    node_name: Option<NodeName>,
    /// A directory of patches for the manifests and the kubelet's configuration
    #[arg(long, value_name = "DIR")]
    patches: Option<String>,
    /// Join as a control plane. With the cluster's CAs on disk, it needs no token
    #[arg(long)]
    control_plane: bool,
    /// The key that the cluster's CAs were uploaded with
    #[arg(long, value_name = "HEX")]
    certificate_key: Option<String>,
    /// The address at which this host's API server is reached [default: that of the default route's interface]
    #[arg(long, value_name = "IP")]
    apiserver_advertise_address: Option<IpAddr>,
    /// The API server's port [default: 6443]
    #[arg(long, value_name = "PORT")]
    apiserver_bind_port: Option<u16>,
    /// Remove a dead control plane that blocks this join
    #[arg(long)]
    replace_dead: bool,
    /// How long an unreachable control plane must have sent no heartbeat to count as dead
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = input::parse_duration, requires = "replace_dead")]
    dead_for: Duration,
    #[command(flatten)]
    host: HostArgs,
}

/// A printed join command quotes an IPv6 address for the shell, and `$(...)` passes the quotes on.
fn parse_endpoint(text: &str) -> Result<HostPort, Problem> {
    text.trim_matches('\'').parse()
}

pub async fn run(phase: Option<Phase>, args: Args, progress: &Progress) -> Result<(), Failure> {
    progress.narrate_as_kubeadm(args.host.output);
    crypto::seed_in_background();
    let (mut flags, file) = (args.flags()?, args.host.file()?);
    let names_cluster = flags.api_server_endpoint.is_some() || flags.discovery_file.is_some();
    if phase.is_some() && file.is_none() && !names_cluster && Path::new(paths::ADMIN_CONF).exists()
    {
        // An earlier phase has left it.
        flags.discovery_file = Some(paths::ADMIN_CONF.into());
    }
    let (defaults, kubelet_version) = input::host_defaults().await;
    let mut config =
        input::resolved(JoinConfig::resolve(file.as_ref(), &flags, &defaults), progress)?;
    input::complete(&mut config.node, &mut config.patches, progress)?;
    if args.replace_dead && config.control_plane.is_none() {
        let problem = problem!(Usage, "--replace-dead is for joining as a control plane");
        return Err(Failure::usage(problem.next("add --control-plane")));
    }
    input::check_phases(&config.skip_phases, join::PHASES, progress)?;
    if let Some(phase) = phase {
        if config.control_plane.is_none() && !["preflight", "kubelet-start"].contains(&phase.0) {
            progress.warn(&format!("{phase} does nothing: it is for a join with --control-plane"));
        }
        config.skip_phases = join::phases_beside(phase, &config);
    }
    let mode = Mode::new(args.host.dry_run || config.dry_run, true);
    let _lock = input::claim_host("join", mode, &config.node.ignore_preflight_errors)?;

    let replacement = Replacement { allowed: args.replace_dead, dead_for: args.dead_for };
    let join = Join { config, replacement };
    let mut outcome = perform(&join, phase, &kubelet_version, mode, progress).await?;
    if phase.is_none() {
        // A cluster that was still being created may have come to have it since.
        let is_wanted = outcome.facts.cluster.as_ref().is_some_and(|it| it.has_local_endpoint)
            || observe::local_endpoint::is_offered().await;
        super::local_endpoint::follow_setup(
            &mut outcome,
            &join.config.node.name,
            is_wanted,
            &join.config.skip_phases,
            progress,
        )
        .await?;
        super::maintain::follow_setup(&mut outcome, None, &join.config.skip_phases, progress)
            .await?;
    }
    let name = &join.config.node.name;
    let role = if join.config.control_plane.is_some() { " as a control plane" } else { "" };
    let text = if let Some(phase) = phase {
        report::phase_done(phase, &outcome)
    } else if outcome.log.changed {
        format!(
            "\n{name} has joined the cluster{role}.\nIt can run host-network pods now, and all pods once the pod network has started on it."
        )
    } else {
        format!(
            "{name} has already joined this cluster, and its Node is registered. Nothing was changed."
        )
    };
    // kubeadm's callers wait for these words.
    let marker = match (binary_name::is_kubeadm() && phase.is_none(), &join.config.control_plane) {
        (false, _) => "",
        (true, None) => "\nThis node has joined the cluster:\n",
        (true, Some(_)) => {
            "\nThis node has joined the cluster and a new control plane instance was created:\n"
        }
    };
    let text = format!("{marker}{text}");
    report::print(&outcome, args.host.output, progress, &text, json!({"node": name}))
}

impl Args {
    fn flags(&self) -> Result<JoinFlags, Failure> {
        Ok(JoinFlags {
            api_server_endpoint: self.api_server_endpoint.clone(),
            token: secret("--token", self.token.as_deref())?,
            discovery_token: secret("--discovery-token", self.discovery_token.as_deref())?,
            discovery_token_ca_cert_hash: self.discovery_token_ca_cert_hash.clone(),
            discovery_token_unsafe_skip_ca_verification: self
                .discovery_token_unsafe_skip_ca_verification,
            discovery_file: self.discovery_file.clone(),
            tls_bootstrap_token: secret(
                "--tls-bootstrap-token",
                self.tls_bootstrap_token.as_deref(),
            )?,
            cri_socket: self.host.cri_socket.clone(),
            node_name: self.node_name.clone(),
            patches: self.patches.clone(),
            ignore_preflight_errors: self.host.ignored_checks(),
            skip_phases: self.host.skipped_phases(),
            control_plane: self.control_plane,
            certificate_key: secret("--certificate-key", self.certificate_key.as_deref())?,
            apiserver_advertise_address: self.apiserver_advertise_address,
            apiserver_bind_port: self.apiserver_bind_port,
        })
    }
}

/// `phase` is set if it is the only one to run.
async fn perform(
    join: &Join,
    phase: Option<Phase>,
    kubelet_version: &Fact<KubernetesVersion>,
    mode: Mode,
    progress: &Progress,
) -> Result<Outcome<JoinFacts>, Failure> {
    // Discovery is done once for all rounds.
    let found = OnceCell::new();
    let (config, manifests) = (&join.config, FirstManifests::default());
    let observe = async |executor: &Executor<'_>| {
        let observe_host = async |ca_file: &Path| {
            let stored = phase.map(|phase| executor.stored_for(phase));
            observe::setup::host(&config.node, ca_file, stored, kubelet_version.clone()).await
        };
        let found: &Found = match found.get() {
            Some(found) => found,
            None => {
                let host = observe_host(&config.ca_cert_path).await?;
                join::check_host(config, &host).map_err(refusal)?;
                let text = "find the cluster, and check that it is the right one".into();
                let work =
                    async |activity: &Activity<'_>| Found::discover(config, &host, activity).await;
                let discovered = progress.step("discover", "preflight", text, work).await?;
                found.get_or_init(|| discovered)
            }
        };
        let mut host = observe_host(&found.ca_file(config)).await?;
        if !host.stored.is_finished() && !Plan::skipping(&config.skip_phases).skips(join::MANIFESTS)
        {
            host.existing = manifests.observe(&config.node.cri_socket, executor).await?;
        }
        host.has_promoted =
            executor.has_done(|step| matches!(step, Step::Etcd(_, EtcdStep::Promote { .. })));
        found.observe(config, host, executor.lease()).await
    };
    let operation = Operation {
        rollback: Some(&|facts| join::rollback(join, facts)),
        has_preflight: true,
        ignored_checks: &config.node.ignore_preflight_errors,
        timeouts: config.timeouts.clone(),
        keeps_journal: phase.is_none(),
        ..Operation::new(mode, progress)
    };
    operation.run(observe, |facts| join::plan(join, facts)).await
}
