//! How a joining host finds its cluster, and makes sure that it is the right one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use kubetide_core::base::words::list;
use kubetide_core::codec::yaml;
use kubetide_core::config::{
    ClusterConfig, ComponentConfig, DEFAULT_BIND_PORT, Discovery, JoinConfig,
};
use kubetide_core::engine::Failure;
use kubetide_core::health::checks::{self, is_ignored};
use kubetide_core::kube::token::BootstrapToken;
use kubetide_core::kube::{
    ApiAccess, CaPin, HostPort, KUBE_PUBLIC, Kind, ObjectRef, Url, releases,
};
use kubetide_core::planner::join::Discovered;
use kubetide_core::planner::setup::preflight::{CLOCK, RESOLVES};
use kubetide_core::render::certs;
use kubetide_core::render::kubeconfig::{Credential, Kubeconfig};
use kubetide_core::render::objects::{CERTS_SECRET, CLUSTER_INFO, KUBEADM_CONFIG, KUBELET_CONFIG};
use kubetide_core::{Code, Problem, Secret, problem};
use kubetide_drivers::api::Api;
use kubetide_drivers::{crypto, download, files, pki};
use serde_json::Value;

use super::join_etcd::mint_admin;
use super::local_endpoint;
use super::nodes::config_text;
use super::setup::ca_of;
use crate::output::Activity;
use crate::wait::{self, NotYet, because};

const BOOTSTRAP_USER: &str = "tls-bootstrap-token-user";
const NEW_COMMAND: &str = "on a control plane, run: kubetide token create --print-join-command";
const NEW_PLANE_COMMAND: &str =
    "on a control plane, run: kubetide token create --print-join-command --control-plane";
/// A token that was only just created takes a moment to reach every API server.
const TOKEN_SPREAD: Duration = Duration::from_secs(5);

pub struct Discoverer<'a> {
    pub config: &'a JoinConfig,
    pub activity: &'a Activity<'a>,
}

impl Discoverer<'_> {
    /// Verifies the cluster, and returns a kubeconfig for it with the joining host's credential.
    pub async fn find(&self) -> Result<Kubeconfig, Failure> {
        let found = match &self.config.discovery {
            Discovery::Token { endpoint, token, pins } => {
                self.by_token(endpoint, token, pins).await?
            }
            Discovery::File { path } => self.by_file(path).await?,
            Discovery::OwnCa { endpoint } => {
                return self.by_own_ca(endpoint, &self.config.ca_cert_path);
            }
        };
        let Some(token) = self.config.tls_bootstrap_token.clone() else {
            if found.has_credential() {
                return Ok(found);
            }
            let problem = problem!(Usage, "the discovery file holds no credential");
            return Err(Failure::usage(problem.next("add --tls-bootstrap-token")));
        };
        let ca = found.ca_data().unwrap_or_default();
        let name =
            Some(found.cluster_name()).filter(|name| !name.is_empty()).unwrap_or("kubernetes");
        Ok(Kubeconfig::new(name, found.server(), &ca, BOOTSTRAP_USER, Credential::Token(token)))
    }

    /// The CAs of the cluster that the user means, learned without the token, which may have expired.
    pub async fn pins(&self) -> Result<Vec<CaPin>, Failure> {
        let kubeconfig = match &self.config.discovery {
            Discovery::Token { pins, .. } if !pins.is_empty() => return Ok(pins.clone()),
            Discovery::Token { endpoint, .. } => {
                let api = Api::unverified(&endpoint.url())?;
                let fetch = async || cluster_info(&api).await;
                parse_cluster_info(
                    &wait::until(self.activity, self.config.timeouts.discovery, fetch).await?,
                )?
            }
            Discovery::File { path } => self.by_file(path).await?,
            Discovery::OwnCa { endpoint } => self.by_own_ca(endpoint, &self.config.ca_cert_path)?,
        };
        Ok(pins_of(&kubeconfig)?)
    }

    /// The CA verifies the server, and its key signs an admin's credential.
    pub fn by_own_ca(&self, endpoint: &HostPort, ca_file: &Path) -> Result<Kubeconfig, Failure> {
        let pair = files::read(ca_file)
            .and_then(|ca| Ok((ca, files::read(&ca_file.with_extension("key"))?)));
        let (ca, key) = pair.map_err(|error| {
            let problem = problem!(
                CaKeyMissing,
                "with no token, a control plane needs a copy of the cluster's CA to join: {error}"
            );
            let next = format!("put the shared keys in place; or {NEW_PLANE_COMMAND}");
            Failure::usage(problem.next(next))
        })?;
        mint_admin(endpoint, &ca, &key).map_err(Failure::usage)
    }

    /// The address that the user gave. A control plane keeps to it, since the cluster's endpoint
    /// may be the very host that it replaces.
    pub fn given_endpoint(&self) -> Option<&HostPort> {
        match &self.config.discovery {
            Discovery::Token { endpoint, .. } | Discovery::OwnCa { endpoint } => Some(endpoint),
            Discovery::File { .. } => None,
        }
    }

    /// Reads what a node needs to know of the cluster.
    pub async fn describe(&self, mut bootstrap: Kubeconfig) -> Result<Discovered, Failure> {
        let keeps_to_it = self.config.control_plane.is_some() || bootstrap.uses_local_endpoint();
        if let Some(endpoint) = self.given_endpoint().filter(|_| keeps_to_it) {
            bootstrap = bootstrap.with_server(&endpoint.url());
        }
        let api = Api::connect(&ApiAccess::text(bootstrap.to_yaml())).await?;
        let server = HostPort::from_url(bootstrap.server())?;
        self.check_resolves(&server).await?;
        let mut rejection = Rejection::default();
        let missing =
            |name| because(format!("the cluster has no ConfigMap kube-system/{name} yet"));
        let read = async || {
            self.check_clock(&server).await?;
            let cluster = config_text(&api, KUBEADM_CONFIG, "ClusterConfiguration");
            match tokio::try_join!(cluster, config_text(&api, KUBELET_CONFIG, "kubelet")) {
                Ok((Some(cluster), Some(kubelet))) => Ok((cluster, kubelet)),
                Ok((None, _)) => missing(KUBEADM_CONFIG),
                Ok((_, None)) => missing(KUBELET_CONFIG),
                Err(error) if error.is(401) => rejection.note(),
                Err(error) if error.is_untrusted() => Err(Problem::from(error)
                    .detail("its certificate is not signed by the CA that this host has")
                    .into()),
                Err(error) => Err(error.into()),
            }
        };
        let (documents, servers) =
            tokio::join!(self.wait_for_cluster(read), local_endpoint::servers(&api));
        let (cluster, kubelet) = documents?;
        let port =
            self.config.control_plane.as_ref().map_or(DEFAULT_BIND_PORT, |plane| plane.api.port());
        let (config, mut warnings) =
            ClusterConfig::from_stored(&cluster, port).map_err(Failure::refused)?;
        warnings.extend(
            releases::check_supported(&config.kubernetes_version).map_err(Failure::refused)?,
        );
        Ok(Discovered {
            shared: self.download(&api, &config).await?,
            server,
            has_local_endpoint: matches!(servers, Ok(Some(_))),
            ca_pem: bootstrap.ca_data().unwrap_or_default(),
            pins: pins_of(&bootstrap)?,
            bootstrap: bootstrap.to_yaml(),
            kubelet: ComponentConfig::from_stored(&kubelet).map_err(Failure::refused)?,
            config,
            warnings,
        })
    }

    /// The uploaded keys, decrypted. A host that has them all does not ask, since they are only
    /// there for two hours.
    async fn download(
        &self,
        api: &Api,
        cluster: &ClusterConfig,
    ) -> Result<BTreeMap<PathBuf, Secret>, Failure> {
        let mut wanted = certs::shared_files(cluster);
        wanted.retain(|(_, path)| !path.as_os_str().is_empty());
        let key =
            self.config.control_plane.as_ref().and_then(|plane| plane.certificate_key.as_ref());
        let Some(key) = key.filter(|_| !wanted.iter().all(|(_, path)| path.exists())) else {
            return Ok(BTreeMap::new());
        };
        let reference = ObjectRef::system(Kind::Secret, CERTS_SECRET);
        let secret = self.wait_for_cluster(async || match api.get(&reference).await {
            Ok(Some(secret)) => Ok(secret),
            Err(error) if !error.is(403) => Err(error.into()),
            _ => Err(problem!(
                NotFound,
                "the cluster has no uploaded certificates; they last two hours"
            )
            .next(NEW_PLANE_COMMAND)
            .into()),
        });
        let secret = secret.await?;
        let open = |(name, path): (String, PathBuf)| {
            let sealed = secret["data"][&name].as_str().filter(|sealed| !sealed.is_empty())?;
            let wrong_key = || {
                problem!(CredentialRejected, "the certificate key is not the one that the certificates were last uploaded with").next(NEW_PLANE_COMMAND)
            };
            let text = crypto::open_shared(key, sealed).ok_or_else(wrong_key);
            Some(text.map(|text| (path, Secret::new(text))))
        };
        wanted.into_iter().filter_map(open).collect::<Result<_, _>>().map_err(Failure::refused)
    }

    async fn by_token(
        &self,
        endpoint: &HostPort,
        token: &BootstrapToken,
        pins: &[CaPin],
    ) -> Result<Kubeconfig, Failure> {
        let unverified = Api::unverified(&endpoint.url())?;
        self.check_resolves(endpoint).await?;
        let mut rejection = Rejection::default();
        self.wait_for_cluster(async || {
            self.check_clock(endpoint).await?;
            let info = cluster_info(&unverified).await?;
            let found = parse_cluster_info(&info)?;
            let ca = found.ca_data().unwrap_or_default();
            let trusted = if pins.is_empty() { ca } else { pinned(&ca, pins, endpoint)? };
            let proven = Kubeconfig::new("cluster", &endpoint.url(), &trusted, BOOTSTRAP_USER, Credential::Token(token.clone()));
            let Some(signature) = info[format!("jws-kubeconfig-{}", token.id())].as_str() else {
                // The token is sent only to a server that matches a pin.
                if !pins.is_empty() && is_rejected(&proven).await {
                    return rejection.note();
                }
                // A pin would be proof enough. But the controller manager that signs this also signs
                // the kubelet's certificate, and a kubelet that starts before it backs off for seconds.
                return because(format!("cluster-info has no JWS signature for the token {}; it may be new, expired or unknown", token.id()));
            };
            if !crypto::is_signed_by(token, info["kubeconfig"].as_str().unwrap_or_default(), signature) {
                let summary = format!("the cluster at {endpoint} has a token {}, but with another secret", token.id());
                return Err(Problem::new(Code::CredentialRejected, summary).next(NEW_COMMAND).into());
            }
            if !pins.is_empty() {
                let verified = cluster_info(&Api::trusting(&endpoint.url(), &trusted)?).await?;
                if verified["kubeconfig"] != info["kubeconfig"] {
                    return Err(problem!(Untrusted, "the cluster-info at {endpoint} differs between the unverified and the verified request").into());
                }
            }
            Ok(found)
        })
        .await
    }

    async fn by_file(&self, source: &str) -> Result<Kubeconfig, Failure> {
        let url = source
            .starts_with("https://")
            .then(|| source.parse::<Url>())
            .transpose()
            .map_err(|it| Failure::usage(it.of("the discovery file")))?;
        let bad_input = |problem: Problem| {
            Failure::usage(problem.of(url.as_ref().map_or(source.into(), Url::to_string)))
        };
        let bytes = if let Some(url) = &url {
            let fetch = async || {
                download::small_file(url, yaml::Limits::USUAL.bytes)
                    .await
                    .or_else(|it| because(it.summary))
            };
            self.wait_for_cluster(fetch).await?
        } else {
            files::read_bounded(Path::new(source)).map_err(|error| Failure::usage(error.into()))?
        };
        let text = yaml::text_of(&bytes).map_err(bad_input)?;
        let kubeconfig = Kubeconfig::parse(&text)
            .and_then(|parsed| embed_files(parsed, Path::new(source)))
            .map_err(bad_input)?;
        if kubeconfig.uses_local_endpoint() && !local_endpoint::is_installed() {
            let problem =
                problem!(Usage, "its server is the local endpoint, which only nodes have");
            return Err(bad_input(problem.next("put a control plane's address there")));
        }
        if kubeconfig.ca_data().is_some() {
            return Ok(kubeconfig);
        }
        // This server is verified by the system's CAs, unless the file turns verification off.
        let api = Api::connect(&ApiAccess::text(kubeconfig.to_yaml())).await;
        let api = api.or_else(|_| Api::public(kubeconfig.server()))?;
        let info =
            parse_cluster_info(&self.wait_for_cluster(async || cluster_info(&api).await).await?)?;
        Ok(kubeconfig.with_ca(&info.ca_data().unwrap_or_default()))
    }

    async fn check_resolves(&self, server: &HostPort) -> Result<(), Failure> {
        let problem = checks::resolves(server, &super::resolve(server).await);
        problem
            .map_or(Ok(()), |problem| self.object(RESOLVES, problem, true))
            .map_err(Failure::refused)
    }

    /// Without verifying the server, since a wrong clock is what would make that fail.
    async fn check_clock(&self, server: &HostPort) -> Result<(), Problem> {
        let api = Api::unverified(&server.url())?.within(super::PROBE_TIMEOUT);
        let Some(ahead) = api.clock_ahead().await else { return Ok(()) };
        checks::clock(ahead).map_or(Ok(()), |problem| {
            self.object(CLOCK, problem, ahead.abs() >= checks::FATAL_SKEW)
        })
    }

    fn object(&self, check: &str, problem: Problem, is_fatal: bool) -> Result<(), Problem> {
        let summary = format!("{} [{check}]", problem.summary);
        if is_fatal && !is_ignored(&self.config.node.ignore_preflight_errors, check) {
            return Err(Problem { summary, ..problem });
        }
        self.activity.progress.warn(&summary);
        Ok(())
    }

    /// Hosts boot in any order, so an unreachable cluster is waited for. One that answers and
    /// rejects the request is a refusal.
    async fn wait_for_cluster<T>(
        &self,
        mut attempt: impl AsyncFnMut() -> Result<T, NotYet>,
    ) -> Result<T, Failure> {
        let outcome = wait::until(self.activity, self.config.timeouts.discovery, async || {
            match attempt().await {
                Err(NotYet::Never(problem)) => Ok(Err(problem)),
                other => other.map(Ok),
            }
        });
        let timed_out =
            |problem: Problem| problem.next("fix that, then run the same command again");
        outcome.await.map_err(timed_out)?.map_err(Failure::refused)
    }
}

/// When the cluster first rejected the credential.
#[derive(Default)]
struct Rejection(Option<Instant>);

impl Rejection {
    fn note<T>(&mut self) -> Result<T, NotYet> {
        if self.0.get_or_insert_with(Instant::now).elapsed() < TOKEN_SPREAD {
            return because("the cluster does not accept the token");
        }
        Err(problem!(
            CredentialRejected,
            "the cluster does not accept the token: it has expired, or never was one of its tokens"
        )
        .next(NEW_COMMAND)
        .into())
    }
}

async fn is_rejected(kubeconfig: &Kubeconfig) -> bool {
    let asked =
        async { Api::connect(&ApiAccess::text(kubeconfig.to_yaml())).await?.text("/api").await };
    asked.await.is_err_and(|error| error.is(401))
}

/// Of the certificates offered, only those that a pin names are trusted to verify the server. Any
/// impostor can put the real CA's certificate beside its own.
fn pinned(ca_pem: &str, pins: &[CaPin], endpoint: &HostPort) -> Result<String, Problem> {
    let offered = pki::pins(ca_pem)?;
    if offered.iter().any(|pin| pins.contains(pin)) {
        return pki::only_pinned(ca_pem, pins);
    }
    Err(problem!(Untrusted, "the cluster at {endpoint} is not the one that the CA pin names")
        .detail(format!("its CA is {}", list(offered)))
        .detail(format!("you gave  {}", list(pins)))
        .next(NEW_COMMAND))
}

/// The ConfigMap's data.
async fn cluster_info(api: &Api) -> Result<Value, NotYet> {
    match api.get(&ObjectRef::namespaced(Kind::ConfigMap, KUBE_PUBLIC, CLUSTER_INFO)).await {
        Ok(Some(map)) => Ok(map["data"].clone()),
        Ok(None) => because("the cluster has no cluster-info yet"),
        Err(error) if error.is(401) => Err(problem!(ApiRejected, "the API server takes no anonymous requests, so cluster-info cannot be read")
            .detail(error.to_string())
            .next("join with --discovery-file and a kubeconfig that has the cluster's CA, and give the token as --tls-bootstrap-token")
            .into()),
        Err(error) if error.is(403) => because("anonymous users may not read cluster-info; if that is meant, join with --discovery-file"),
        Err(error) => Err(error.into()),
    }
}

fn parse_cluster_info(data: &Value) -> Result<Kubeconfig, Problem> {
    Kubeconfig::parse(data["kubeconfig"].as_str().unwrap_or_default()).map_err(|problem| {
        Problem::new(problem.code, problem.summary).of("the cluster's cluster-info cannot be read")
    })
}

fn pins_of(kubeconfig: &Kubeconfig) -> Result<Vec<CaPin>, Problem> {
    pki::pins(&kubeconfig.ca_data().unwrap_or_default())
        .map_err(|problem| problem.of("the cluster's CA"))
}

/// The kubelet's copy of a kubeconfig lives in another directory, and must not depend on these files.
pub fn embed_files(mut kubeconfig: Kubeconfig, path: &Path) -> Result<Kubeconfig, Problem> {
    let read =
        |file: Option<&Path>| file.map(|file| files::read(&path.with_file_name(file))).transpose();
    if kubeconfig.client_cert_file().is_some() || kubeconfig.client_key_file().is_some() {
        let cert_pem = read(kubeconfig.client_cert_file())?
            .or(kubeconfig.client_cert_data())
            .unwrap_or_default();
        let key =
            read(kubeconfig.client_key_file())?.map(Secret::new).or(kubeconfig.client_key_data());
        let key_pem =
            key.ok_or_else(|| problem!(InvalidFile, "its client certificate has no key"))?;
        kubeconfig = kubeconfig.with_credential(Credential::Certificate { cert_pem, key_pem });
    }
    Ok(match ca_of(&kubeconfig, path)? {
        Some(ca) => kubeconfig.with_ca(&ca),
        None => kubeconfig,
    })
}
