//! `kubetide init`.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use kubetide_core::config::{HostDefaults, InitFlags};
use kubetide_core::engine::Failure;
use kubetide_core::kube::token::TokenUsage;
use kubetide_core::kube::{NodeName, paths};
use kubetide_core::plan::Plan;
use kubetide_core::planner::check_phases;
use kubetide_core::planner::init::{self, Init, InitFacts};
use kubetide_core::planner::token::JoinCommand;
use kubetide_core::state::InitSecrets;
use kubetide_drivers::crypto;
use serde_json::json;

use super::input::{self, HostArgs, parse_duration, secret};
use crate::engine::{Mode, Operation};
use crate::execute::Executor;
use crate::observe::this_node::FirstManifests;
use crate::output::{Progress, report};
use crate::{binary_name, observe};

const UNCHECKED: &str = "With wait-control-plane skipped, its health was not checked.";

#[derive(clap::Args)]
pub struct Args {
    /// The address at which this host's API server is reached [default: that of the default route's interface]
    #[arg(long, value_name = "IP")]
    apiserver_advertise_address: Option<IpAddr>,
    /// The API server's port [default: 6443]
    #[arg(long, value_name = "PORT")]
    apiserver_bind_port: Option<u16>,
    /// More names and addresses for the API server's certificate
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    apiserver_cert_extra_sans: Vec<String>,
    /// Where to keep keys and certificates [default: /etc/kubernetes/pki]
    #[arg(long, value_name = "DIR")]
    cert_dir: Option<PathBuf>,
    /// The key that encrypts the uploaded certificates [default: a random one]
    #[arg(long, value_name = "HEX")]
    certificate_key: Option<String>,
    /// The cluster's stable address, which further control planes need
    #[arg(long, value_name = "HOST[:PORT]")]
    control_plane_endpoint: Option<String>,
    /// kubeadm's feature gates
    #[arg(long, value_name = "NAME=BOOL,...")]
    feature_gates: Option<String>,
    /// Where the control plane's images come from [default: registry.k8s.io]
    #[arg(long, value_name = "REPOSITORY")]
    image_repository: Option<String>,
    /// The control plane's version [default: the installed kubelet's]
    #[arg(long, value_name = "VERSION")]
    kubernetes_version: Option<String>,
    /// The Node's name [default: the host's]
    #[arg(long, value_name = "NAME")]
    node_name: Option<NodeName>,
    /// A directory of patches for the manifests, the kubelet's configuration and CoreDNS
    #[arg(long, value_name = "DIR")]
    patches: Option<String>,
    /// The range from which each node is given its pods' addresses
    #[arg(long, value_name = "CIDR")]
    pod_network_cidr: Option<String>,
    /// The range of Services' addresses [default: 10.96.0.0/12]
    #[arg(long, value_name = "CIDR")]
    service_cidr: Option<String>,
    /// The Services' DNS domain [default: cluster.local]
    #[arg(long, value_name = "DOMAIN")]
    service_dns_domain: Option<String>,
    /// Do not print the certificate key
    #[arg(long)]
    pub skip_certificate_key_print: bool,
    /// Do not print the token
    #[arg(long)]
    pub skip_token_print: bool,
    /// The token with which hosts join [default: a random one]
    #[arg(long)]
    token: Option<String>,
    /// How long the token lasts; 0 is for ever [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    token_ttl: Option<Duration>,
    /// Put the CAs into the cluster for two hours, encrypted, for further control planes
    #[arg(long)]
    upload_certs: bool,
    #[command(flatten)]
    agent: super::agent::SettingArgs,
    #[command(flatten)]
    pub host: HostArgs,
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    let (defaults, kubelet_version) = input::host_defaults().await;
    let init = args.resolve(&defaults, progress)?;
    let mode = args.mode(&init);
    let _lock = input::claim_host("init", mode, &init.config.node.ignore_preflight_errors)?;
    let found = FirstManifests::default();
    let observe = async |executor: &Executor<'_>| {
        let mut facts = observe::init::observe(&init, &kubelet_version).await?;
        if !facts.setup.stored.is_finished() {
            facts.setup.existing = found.observe(&init.config.node.cri_socket, executor).await?;
        }
        Ok(facts)
    };
    let operation = Operation {
        rollback: Some(&|facts: &InitFacts| facts.setup.rollback()),
        has_preflight: true,
        ignored_checks: &init.config.node.ignore_preflight_errors,
        timeouts: init.config.timeouts.clone(),
        ..Operation::new(mode, progress)
    };
    let outcome = operation.run(observe, |facts| init::plan(&init, facts)).await?;
    let result = Conclusion::new(&init, &outcome.facts, &args);
    let fields = json!({
        "node": init.config.node.name,
        "joinCommand": result.worker,
        "controlPlaneJoinCommand": result.control_plane,
    });
    let text = if outcome.log.changed { result.text() } else { result.unchanged_text() };
    report::print(&outcome, args.host.output, progress, &text, fields)
}

/// kubeadm's callers look for these lines.
pub fn token_lines(secrets: &InitSecrets) -> String {
    let lines =
        secrets.tokens.iter().map(|it| format!("[bootstrap-token] Using token: {}\n", it.expose()));
    lines.collect()
}

/// They take the last of these lines as the key.
pub fn key_lines(secrets: &InitSecrets) -> String {
    format!("[upload-certs] Using certificate key:\n{}\n", secrets.certificate_key.expose())
}

impl Args {
    pub fn resolve(&self, host: &HostDefaults, progress: &Progress) -> Result<Init, Failure> {
        progress.narrate_as_kubeadm(self.host.output);
        let mut config =
            input::init_config(self.host.config.as_deref(), &self.flags()?, host, progress)?;
        input::complete(&mut config.node, &mut config.patches, progress)?;
        check_phases(&config.skip_phases, init::PHASES).map_err(Failure::usage)?;
        if self.certificate_key.is_some() && !self.upload_certs {
            progress.warn("--certificate-key has no effect without --upload-certs");
        }
        let tokens = config.tokens.iter().map(|spec| spec.token.clone());
        let secrets = InitSecrets {
            tokens: tokens.map(|given| given.unwrap_or_else(crypto::new_token)).collect(),
            certificate_key: config
                .certificate_key
                .clone()
                .unwrap_or_else(crypto::new_certificate_key),
            certificates_owner: crypto::new_token(),
        };
        Ok(Init { config, upload_certs: self.upload_certs, secrets })
    }

    pub fn mode(&self, init: &Init) -> Mode {
        Mode::new(self.host.dry_run || init.config.dry_run, true)
    }

    fn flags(&self) -> Result<InitFlags, Failure> {
        Ok(InitFlags {
            apiserver_advertise_address: self.apiserver_advertise_address,
            apiserver_bind_port: self.apiserver_bind_port,
            apiserver_cert_extra_sans: input::without_blanks(&self.apiserver_cert_extra_sans),
            cert_dir: self.cert_dir.clone(),
            certificate_key: secret("--certificate-key", self.certificate_key.as_deref())?,
            control_plane_endpoint: self.control_plane_endpoint.clone(),
            cri_socket: self.host.cri_socket.clone(),
            feature_gates: self.feature_gates.clone(),
            image_repository: self.image_repository.clone(),
            kubernetes_version: self.kubernetes_version.clone(),
            node_name: self.node_name.clone(),
            patches: self.patches.clone(),
            pod_network_cidr: self.pod_network_cidr.clone(),
            service_cidr: self.service_cidr.clone(),
            service_dns_domain: self.service_dns_domain.clone(),
            token: secret("--token", self.token.as_deref())?,
            token_ttl: self.token_ttl,
            agent: self.agent.flags(),
            ignore_preflight_errors: self.host.ignored_checks(),
            skip_phases: self.host.skipped_phases(),
        })
    }
}

/// What `init` prints at the end.
struct Conclusion<'a> {
    init: &'a Init,
    worker: Option<String>,
    control_plane: Option<String>,
    /// Only under the name `kubeadm`.
    secret_lines: String,
}

impl<'a> Conclusion<'a> {
    fn new(init: &'a Init, facts: &InitFacts, args: &Args) -> Self {
        let config = &init.config;
        let skipped = Plan::skipping(&config.skip_phases);
        // Without a journal, this run's secrets were never put to use.
        let journal = facts.setup.stored.journal.as_ref();
        let secrets = journal.map(|journal| init.secrets_in_force(Some(journal)));
        let command = secrets
            .filter(|_| !skipped.skips("show-join-command") && !skipped.skips("bootstrap-token"))
            .and_then(|secrets| {
                let mut tokens = secrets.tokens.iter().zip(&config.tokens);
                let (token, _) = tokens.find(|(_, spec)| {
                    TokenUsage::ALL.iter().all(|usage| spec.usages.contains(usage))
                })?;
                Some(JoinCommand {
                    endpoint: config.cluster.endpoint(config.api),
                    token: (!args.skip_token_print).then(|| token.clone()),
                    pins: facts.setup.membership.ca.clone(),
                })
            });
        let key = secrets
            .map(|secrets| &secrets.certificate_key)
            .filter(|_| !args.skip_certificate_key_print);
        let is_uploaded = init.upload_certs && !skipped.skips("upload-certs");
        let control_plane =
            command.as_ref().filter(|_| is_uploaded).map(|command| command.for_control_plane(key));
        let shown = secrets.filter(|_| binary_name::is_kubeadm());
        let key_lines = shown.filter(|_| is_uploaded && key.is_some()).map(key_lines);
        let has_tokens = !args.skip_token_print && !skipped.skips("bootstrap-token");
        let secret_lines =
            key_lines.into_iter().chain(shown.filter(|_| has_tokens).map(token_lines)).collect();
        let worker = command.map(|command| command.for_worker());
        Self { init, worker, control_plane, secret_lines }
    }

    fn text(&self) -> String {
        let config = &self.init.config;
        let (name, version) = (&config.node.name, &config.cluster.kubernetes_version);
        let endpoint = config.cluster.endpoint(config.api);
        let mut text = if self.has_checked_control_plane() {
            let dns = if config.cluster.dns.disabled { "" } else { " and CoreDNS is Pending" };
            format!(
                "\nThe cluster is up: Kubernetes {version} at {endpoint}.\n\n\
                 {name} can run host-network pods now, and all pods once a pod network is applied.\n\
                 Until then the Node is NotReady{dns}, which is normal.\n\n  \
                 export KUBECONFIG={}\n  kubectl apply -f <your pod network>.yaml\n",
                paths::ADMIN_CONF,
            )
        } else {
            format!("\nThe phases that were not skipped are done on {name}. {UNCHECKED}\n")
        };
        if let Some(command) = &self.control_plane {
            text += &match config.cluster.control_plane_endpoint {
                Some(_) => format!(
                    "\nTo add a control plane within two hours, run on it as root:\n\n  {command}\n"
                ),
                None => format!(
                    "\nOnce the cluster has a controlPlaneEndpoint, control planes join with:\n\n  {command}\n"
                ),
            };
        }
        if let Some(command) = &self.worker {
            text += &format!("\nTo add a worker, run on it as root:\n\n  {command}\n");
        }
        self.secret_lines.clone() + &text
    }

    fn unchanged_text(&self) -> String {
        let name = &self.init.config.node.name;
        let health =
            if self.has_checked_control_plane() { "Its API server is ready." } else { UNCHECKED };
        format!(
            "{name} is already the control plane of this cluster. {health}\n\
             Nothing was changed. For a join command, run: kubetide token create --print-join-command"
        )
    }

    fn has_checked_control_plane(&self) -> bool {
        !Plan::skipping(&self.init.config.skip_phases).skips("wait-control-plane")
    }
}
