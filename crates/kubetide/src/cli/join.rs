//! `kubetide join`.

use std::cell::OnceCell;
use std::path::Path;

use kubetide_core::config::{JoinConfig, JoinFlags, Timeouts};
use kubetide_core::kubeconfig::Kubeconfig;
use kubetide_core::names::{CaPin, HostPort, NodeName};
use kubetide_core::plan::Plan;
use kubetide_core::planner::join::{self, Discovered, JoinFacts};
use kubetide_core::planner::setup::SetupFacts;
use kubetide_core::planner::{Refusal, check_phases};
use kubetide_core::step::ApiAccess;
use kubetide_core::version::KubernetesVersion;
use kubetide_core::{Fact, Problem, paths};
use serde_json::json;

use super::input::{self, HostArgs, secret};
use crate::engine::{self, Mode, Operation};
use crate::execute::Executor;
use crate::failure::{Failure, refusal};
use crate::observe::discovery::{Seeker, embed_files};
use crate::observe::{self};
use crate::output::{Activity, Progress, report};

#[derive(clap::Args)]
pub struct Args {
    /// An API server's address
    #[arg(value_name = "HOST:PORT")]
    api_server_endpoint: Option<HostPort>,
    /// A bootstrap token, used both to find the cluster and to join it
    #[arg(long)]
    token: Option<String>,
    /// A token that only proves the cluster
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
    /// A token that only lets the kubelet ask for its certificate
    #[arg(long, value_name = "TOKEN")]
    tls_bootstrap_token: Option<String>,
    /// The Node's name [default: the host's]
    #[arg(long, value_name = "NAME")]
    node_name: Option<NodeName>,
    #[command(flatten)]
    host: HostArgs,
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    let (flags, file) = (args.flags()?, args.host.file()?);
    let (defaults, kubelet_version) = input::host_defaults().await;
    let config = input::resolved(JoinConfig::resolve(file.as_ref(), &flags, &defaults), progress)?;
    if config.control_plane.is_some() {
        return Err(Failure::usage(Problem::new(
            "joining as a control plane is not supported yet",
        )));
    }
    check_phases(&config.skip_phases, join::PHASES).map_err(Failure::usage)?;
    let mode = if args.host.dry_run || config.dry_run { Mode::DryRun } else { Mode::Go };
    let _lock = input::claim_host("join", mode, &config.node.ignore_preflight_errors)?;

    let operation = Join { config, kubelet_version, found: OnceCell::new() };
    let outcome = engine::run(&operation, mode, progress).await?;

    let name = &operation.config.node.name;
    let text = if outcome.log.changed {
        format!(
            "\n{name} has joined the cluster. It can run host-network pods now, and all pods once the\npod network has started on it."
        )
    } else {
        format!(
            "{name} has already joined this cluster, and its Node is registered. Nothing was changed."
        )
    };
    Ok(report::print(&outcome, args.host.output, progress, &text, json!({"node": name}))?)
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
            ignore_preflight_errors: self.host.ignored_checks(),
            skip_phases: self.host.skipped_phases(),
            ..JoinFlags::default()
        })
    }
}

struct Join {
    config: JoinConfig,
    kubelet_version: Fact<KubernetesVersion>,
    /// Discovery is done once for all rounds.
    found: OnceCell<Found>,
}

#[derive(Clone)]
struct Found {
    pins: Vec<CaPin>,
    cluster: Option<Discovered>,
}

impl Operation for Join {
    type Facts = JoinFacts;

    async fn observe(&self, executor: &Executor<'_>) -> Result<JoinFacts, Failure> {
        let config = &self.config;
        let mut setup =
            observe::setup::host(&config.node, &config.ca_cert_path, self.kubelet_version.clone())
                .await?;
        join::check_host(config, &setup).map_err(refusal)?;
        let Found { pins, cluster } = match self.found.get() {
            Some(found) => found.clone(),
            None => {
                let text = "find the cluster, and check that it is the right one".into();
                let work = async |activity: &Activity<'_>| self.discover(&setup, activity).await;
                let found = executor.progress.step("discover", "preflight", text, work).await?;
                self.found.get_or_init(|| found).clone()
            }
        };
        let access = match &cluster {
            Some(cluster) if !has_own_credential(&setup) => {
                ApiAccess::text(cluster.bootstrap.clone())
            }
            _ => ApiAccess::file(paths::KUBELET_CONF),
        };
        setup.node = observe::node(&access, &config.node.name).await;
        if let Some(cluster) = &cluster {
            observe::setup::add_node(&mut setup, &cluster.config, &cluster.kubelet).await;
        }
        Ok(JoinFacts { setup, cluster, pins })
    }

    fn plan(&self, facts: &JoinFacts) -> Result<Plan, Refusal> {
        join::plan(&self.config, facts)
    }

    fn timeouts(&self) -> Timeouts {
        self.config.timeouts.clone()
    }
}

impl Join {
    /// Once the kubelet has its certificate, the token is not needed, and may have expired.
    async fn discover(
        &self,
        facts: &SetupFacts,
        activity: &Activity<'_>,
    ) -> Result<Found, Failure> {
        let seeker = Seeker { config: &self.config, activity };
        if !has_own_credential(facts) {
            let cluster = seeker.describe(seeker.find().await?).await?;
            return Ok(Found { pins: cluster.pins.clone(), cluster: Some(cluster) });
        }
        let pins = seeker.pins().await?;
        if facts.stored.is_finished() || !facts.membership.ca.iter().any(|pin| pins.contains(pin)) {
            return Ok(Found { pins, cluster: None });
        }
        let own = Kubeconfig::parse(facts.files.get(paths::KUBELET_CONF).unwrap_or_default())?;
        let cluster = seeker.describe(embed_files(own, Path::new(paths::KUBELET_CONF))?).await?;
        Ok(Found { pins, cluster: Some(cluster) })
    }
}

/// The kubelet writes its kubeconfig first, and gets the certificate that it names afterwards.
fn has_own_credential(facts: &SetupFacts) -> bool {
    let kubeconfig =
        facts.files.get(paths::KUBELET_CONF).and_then(|text| Kubeconfig::parse(text).ok());
    let is_issued = kubeconfig.is_some_and(|own| own.client_cert_file().is_none_or(Path::exists));
    facts.stored.is_finished() || !facts.is_fresh() && is_issued
}
