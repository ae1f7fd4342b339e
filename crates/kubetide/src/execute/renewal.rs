//! Steps that renew certificates.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use kubetide_core::config::KeyAlgorithm;
use kubetide_core::facts::KeyState;
use kubetide_core::facts::PairPaths;
use kubetide_core::kube::NodeName;
use kubetide_core::kube::token::BootstrapToken;
use kubetide_core::kube::{ApiAccess, paths, percent_encode};
use kubetide_core::planner::certs::renew::BY_TOKEN;
use kubetide_core::planner::maintain::serving::REQUESTS;
use kubetide_core::render::certs::{CertSpec, NODES_GROUP};
use kubetide_core::render::kubeconfig::Credential;
use kubetide_core::render::objects::maintenance;
use kubetide_core::step::ClusterStep;
use kubetide_core::step::{KeyPolicy, RenewalStep, Store};
use kubetide_core::{Code, Fact, Problem, Secret, problem};
use kubetide_drivers::api::Api;
use kubetide_drivers::files;
use kubetide_drivers::pki::{self, Key};
use serde_json::json;

use super::in_background;
use crate::observe::{certs, discovery, read_kubeconfig};
use crate::output::Activity;
use crate::wait::{self, because};

const HANDSHAKE: Duration = Duration::from_secs(3);
/// A kubelet replaces such a certificate, with a new key, before that.
const OFFER_VALIDITY: Duration = Duration::from_hours(24);

pub async fn perform(step: &RenewalStep, activity: &Activity<'_>) -> Result<(), Problem> {
    match step.clone() {
        RenewalStep::Sign { store, issuer, policy } => {
            in_background(move || sign(&store, &issuer, policy)).await
        }
        RenewalStep::Request { token, limit } => request(token, limit, activity).await,
        RenewalStep::Offer { api, issuer, certificates } => {
            let (signer, _) = super::pki::load(&issuer)?;
            let extend = |(node, old): (NodeName, Option<String>)| {
                let spec = CertSpec::client(&format!("system:node:{node}"), Some(NODES_GROUP));
                Ok::<_, Problem>((
                    node.to_string(),
                    old.map(|old| {
                        signer.sign_key_of(&spec, &old, Timestamp::now(), OFFER_VALIDITY)
                    })
                    .transpose()?,
                ))
            };
            let renewed: BTreeMap<_, _> =
                certificates.into_iter().map(extend).collect::<Result<_, _>>()?;
            let step = ClusterStep::Create {
                what: "",
                objects: maintenance::renewed(json!(renewed)),
                update: true,
            };
            super::cluster::perform(&api, &step, HANDSHAKE, activity).await
        }
        RenewalStep::Install { path, contents } => {
            Ok(pki::write_like(&path, contents.expose(), &path)?)
        }
        RenewalStep::InstallPair { store, public, key } => keep(&store, public, &key, None),
        RenewalStep::Collect { node } => collect(&node).await,
        RenewalStep::AwaitServed { server, certificate, limit } => {
            let wanted = pki::certificate(&files::read(&certificate)?)?;
            let is_served = async || match pki::served_certificate(server, HANDSHAKE).await {
                Some(served) if served == wanted => Ok(()),
                Some(served) => {
                    because(format!("it serves a certificate that expires at {}", served.not_after))
                }
                None => because("it does not answer"),
            };
            let served = wait::until(activity, limit, is_served).await;
            served.map_err(|problem| problem.next("check that its manifest names that file"))
        }
    }
}

fn sign(store: &Store, issuer: &PairPaths, policy: KeyPolicy) -> Result<(), Problem> {
    let ((signer, ca_pem), key) = (super::pki::load(issuer)?, Key::generate(policy.algorithm)?);
    let renewed = signer.renew(&current(store)?, &key, Timestamp::now(), policy.validity)?;
    keep(store, renewed, key.pem(), Some(&ca_pem))
}

async fn request(
    token: BootstrapToken,
    limit: Duration,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    let path = Path::new(paths::KUBELET_CONF);
    let (store, key) = (Store::Kubeconfig(path.into()), Key::generate(KeyAlgorithm::EcdsaP256)?);
    let user = pki::certificate(&current(&store)?)?.common_name;
    let pem = pki::request(&CertSpec::client(&user, Some(NODES_GROUP)), &key)?;
    let object = json!({
        "metadata": {"generateName": "node-csr-"},
        "spec": {
            "request": BASE64_STANDARD.encode(pem),
            "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
            "usages": ["digital signature", "client auth"],
        },
    });
    let as_joiner = read_kubeconfig(path)?.with_credential(Credential::Token(token));
    let access = ApiAccess::text(discovery::embed_files(as_joiner, path)?.to_yaml());
    let api = Api::connect(&access).await?;
    let create = async || match api.post(REQUESTS, &object).await {
        Err(error) if error.is(401) => {
            Err(problem!(CredentialRejected, "the cluster does not know the token")
                .next("on a control plane, make one: kubetide token create")
                .into())
        }
        created => Ok(created?),
    };
    let created = wait::until(activity, limit, create).await?;
    let name = created["metadata"]["name"].as_str().unwrap_or_default();
    let url = format!("{REQUESTS}/{}", percent_encode(name));
    let signed = wait::until(activity, limit, async || {
        let status = &api.get_at(&url).await?.unwrap_or_default()["status"];
        let decode = |text| String::from_utf8(BASE64_STANDARD.decode(text).ok()?).ok();
        match status["certificate"].as_str().and_then(decode) {
            Some(pem) => Ok(pem),
            None => because(format!("the cluster has not signed the request {name}")),
        }
    });
    let next = "check that the controller manager runs and has the CA's key: kubectl get csr";
    let pem = signed.await.map_err(|problem| problem.next(next))?;
    keep(&store, pem, key.pem(), None)
}

async fn collect(node: &NodeName) -> Result<(), Problem> {
    let path = Path::new(paths::KUBELET_CONF);
    let (store, kubeconfig) =
        (Store::Kubeconfig(path.into()), discovery::embed_files(read_kubeconfig(path)?, path)?);
    let (ca, key) = (kubeconfig.ca_data().unwrap_or_default(), kubeconfig.client_key_data());
    let fetched = async {
        let access = ApiAccess::text(kubeconfig.clone().anonymous().to_yaml());
        Api::connect(&access).await?.get(&maintenance::renewed_reference()).await
    }
    .await;
    let fits = |pem: &&str| {
        let pair = pki::observe_pair(pem, key.as_ref().map(Secret::expose), Some(&ca));
        pair.is_ok_and(|it| {
            it.chains && it.key == KeyState::Matches && it.certificate.not_after > Timestamp::now()
        })
    };
    let offered = fetched
        .as_ref()
        .ok()
        .and_then(|map| map.as_ref()?["data"][node.as_str()].as_str())
        .filter(fits);
    let Some((pem, key)) = offered.zip(key.as_ref()) else {
        return Err(problem!(
            CertificateExpired,
            "it has expired, and no control plane has signed another yet"
        )
        .details(fetched.err().filter(|error| !error.is(403)).map(|error| error.to_string()))
        .next(format!("wait for their timers; or {BY_TOKEN}")));
    };
    keep(&store, pem.into(), &pki::only_keys(key), None)
}

fn current(store: &Store) -> Result<String, Problem> {
    match certs::contents(store)? {
        Fact::Known((pem, _)) => Ok(pem),
        Fact::Absent => Err(problem!(Changed, "its certificate has disappeared")),
        Fact::Unknown(reason) => Err(Problem::new(Code::InvalidFile, reason)),
    }
}

/// A kubeconfig that embeds a CA takes `ca_pem` in its place, which may have been extended.
fn keep(store: &Store, pem: String, key: &Secret, ca_pem: Option<&str>) -> Result<(), Problem> {
    let path = match store {
        Store::Files(files) if files.certificate == files.key => {
            let both = Secret::new(pem + key.expose());
            return Ok(pki::replace_combined(&files.key, &both, Timestamp::now())?);
        }
        Store::Files(files) => return Ok(pki::replace_pair(files, &pem, key)?),
        Store::Kubeconfig(path) => path,
    };
    let old = read_kubeconfig(path)?;
    let mut new = match ca_pem.filter(|_| old.ca_data().is_some()) {
        Some(ca_pem) => old.clone().with_ca(ca_pem),
        None => old.clone(),
    };
    match old.client_files(path) {
        Some(files) => keep(&Store::Files(files), pem, key, None)?,
        None => {
            new = new
                .with_credential(Credential::Certificate { cert_pem: pem, key_pem: key.clone() });
        }
    }
    if new != old {
        pki::write_like(path, new.to_yaml().expose(), path)?;
    }
    Ok(())
}
