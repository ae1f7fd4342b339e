//! `kubetide init`.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use kubetide_core::config::ConfigFile;
use kubetide_core::config::InitConfig;
use kubetide_core::config::{HostDefaults, InitFlags};
use kubetide_core::engine::Failure;
use kubetide_core::kube::NodeName;
use kubetide_core::planner::init::{self, Init, InitFacts};
use kubetide_core::planner::token::JoinCommand;
use kubetide_core::state::InitSecrets;
use kubetide_drivers::crypto;
use serde_json::json;

use super::init_result::Conclusion;
use super::input::{self, HostArgs, parse_duration, secret};
use crate::engine::{Mode, Operation};
use crate::execute::Executor;
use crate::observe;
use crate::observe::this_node::FirstManifests;
use crate::output::{Progress, report};
use crate::supply;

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
    progress.narrate_as_kubeadm(args.host.output);
    crypto::seed_in_background();
    let (defaults, kubelet_version) = input::host_defaults().await;
    // Read once, since it may be a pipe.
    let file = args.host.file()?;
    let init = args.resolve_from(file.as_ref(), &defaults, progress)?;
    let settings = file
        .as_ref()
        .zip(args.host.config.as_deref())
        .map(|(file, path)| supply::settings::in_file(file, path));
    let settings = settings.transpose().map_err(Failure::usage)?;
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
    let mut outcome = operation.run(observe, |facts| init::plan(&init, facts)).await?;
    let InitConfig { node, agent, skip_phases, .. } = &init.config;
    super::local_endpoint::follow_setup(
        &mut outcome,
        &node.name,
        agent.local_endpoint,
        skip_phases,
        progress,
    )
    .await?;
    super::maintain::follow_setup(&mut outcome, settings, &init.config.skip_phases, progress)
        .await?;
    let result = Conclusion::new(&init, &outcome.facts, &args);
    let fields = json!({
    "node": init.config.node.name,
    "joinCommand": result.command.as_ref().map(JoinCommand::for_worker),
    "controlPlaneJoinCommand": result.control_plane_command(),
    });
    let text = result.text(outcome.log.changed);
    report::print(&outcome, args.host.output, progress, &text, fields)
}

impl Args {
    pub fn resolve(&self, host: &HostDefaults, progress: &Progress) -> Result<Init, Failure> {
        self.resolve_from(self.host.file()?.as_ref(), host, progress)
    }

    fn resolve_from(
        &self,
        file: Option<&ConfigFile>,
        host: &HostDefaults,
        progress: &Progress,
    ) -> Result<Init, Failure> {
        let mut config =
            input::resolved(InitConfig::resolve(file, &self.flags()?, host), progress)?;
        input::complete(&mut config.node, &mut config.patches, progress)?;
        input::check_phases(&config.skip_phases, init::PHASES, progress)?;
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
