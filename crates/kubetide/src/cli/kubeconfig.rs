//! `kubetide kubeconfig`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Subcommand;
use kubetide_core::config::InitFlags;
use kubetide_core::engine::Failure;
use kubetide_core::facts::PairPaths;
use kubetide_core::kube::HostPort;
use kubetide_core::kube::paths;
use kubetide_core::render::certs::{Authority, CertSpec};
use kubetide_core::render::kubeconfig::{Credential, Kubeconfig};
use kubetide_core::step::KeyPolicy;
use kubetide_core::{Problem, Secret};
use kubetide_drivers::files;

use super::input::{self, parse_duration};
use crate::output::{self, Progress};
use crate::{execute, observe};

#[derive(Subcommand)]
pub enum Command {
    /// Print a kubeconfig for one more user, signed by this host's CA
    User(UserArgs),
}

#[derive(clap::Args)]
pub struct UserArgs {
    /// The user's name
    #[arg(long, value_name = "NAME")]
    client_name: String,
    /// A kubeadm configuration file [default: the usual CA, and the server of admin.conf]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The user's groups
    #[arg(long, value_name = "GROUPS", value_delimiter = ',')]
    org: Vec<String>,
    /// A bearer token to put in, in place of a certificate
    #[arg(long)]
    token: Option<String>,
    /// How long the certificate lasts [default: the configuration's, a year]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    validity_period: Option<Duration>,
}

pub async fn run(Command::User(args): Command, progress: &Progress) -> Result<(), Failure> {
    let admins = observe::read_kubeconfig(Path::new(paths::ADMIN_CONF))
        .ok()
        .filter(|_| args.config.is_none());
    let known_server =
        admins.and_then(|it| HostPort::from_url(observe::admin::for_outside(it).server()).ok());
    let host = input::host_defaults().await.0.with_any_version().with_any_runtime();
    let resolve = |host: &_| {
        input::init_config(args.config.as_deref(), &InitFlags::default(), host, progress)
    };
    // The host's address counts only if nothing else names the server.
    let mut config = resolve(&host.clone().with_any_address())?;
    if known_server.is_none()
        && config.cluster.control_plane_endpoint.as_ref().is_none_or(HostPort::is_local_endpoint)
    {
        config = resolve(&host)?;
    }
    let cluster = &config.cluster;
    let server = known_server.unwrap_or_else(|| cluster.outside_endpoint(config.api));
    let ca = PairPaths::new(&cluster.certificates_dir, Authority::Cluster.base_name());
    let (credential, ca_pem) = match args.token {
        Some(token) => {
            if !args.org.is_empty() || args.validity_period.is_some() {
                progress.warn("--org and --validity-period have no effect with --token");
            }
            files::read(&ca.certificate)
                .map(|pem| (Credential::Bearer(Secret::new(token)), pem))
                .map_err(Problem::from)
        }
        None => {
            let organizations = input::without_blanks(&args.org);
            let spec = CertSpec { organizations, ..CertSpec::client(&args.client_name, None) };
            let validity = args.validity_period.unwrap_or(cluster.certificate_validity);
            execute::issue_credential(&spec, &ca, KeyPolicy { validity, ..KeyPolicy::of(cluster) })
        }
    }
    .map_err(|problem| Failure::refused(problem.next("run this as root on a control plane")))?;
    let (name, user) = (&cluster.cluster_name, &args.client_name);
    let kubeconfig = Kubeconfig::new(name, &server.url(), &ca_pem, user, credential);
    output::print_data(kubeconfig.to_yaml().expose())
}
