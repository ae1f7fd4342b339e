//! The facts that `rotate` plans from, and the new keys that it begins with.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use kubetide_core::config::encryption::{self, EncryptionConfig};
use kubetide_core::config::{ClusterConfig, KeyAlgorithm};
use kubetide_core::facts::KeyState;
use kubetide_core::fleet::rotation::{Authorities, Keys, Rotated, Rotation, Succession};
use kubetide_core::kube::{Component, Kind, paths};
use kubetide_core::planner::certs::renew::{Inventory, Renewable};
use kubetide_core::planner::rotate::host::{self, KeyFacts};
use kubetide_core::planner::rotate::users;
use kubetide_core::render::certs::Authority;
use kubetide_core::step::KeyPolicy;
use kubetide_core::{Problem, problem};
use kubetide_drivers::api::Api;
use kubetide_drivers::etcd::LeaseId;
use kubetide_drivers::files;
use kubetide_drivers::pki::{self, Key};

use super::{
    admin, certs, drift, read_files, static_pods, this_host, this_node, unfinished, with_retries,
};

pub async fn observe(rotation: &Rotation, lease: Option<LeaseId>) -> Result<KeyFacts, Problem> {
    let (_, ca_file) = this_host::identity()
        .await?
        .ok_or_else(|| problem!(WrongRole, "this host is not in a cluster"))?;
    let dir = ca_file.parent().unwrap_or(Path::new("/"));
    let is_ours = |which: &Renewable| {
        let keys = rotation.authorities().and_then(|it| it.all.get(&which.authority));
        let pem = certs::contents(&which.store(dir)).ok().and_then(|it| it.known().cloned());
        keys.zip(pem).is_some_and(|(keys, (pem, _))| {
            pki::is_signed_by(&pem, &keys.old) || pki::is_signed_by(&pem, &keys.new)
        })
    };
    let kubelet_dir = this_host::usual_layout()
        .await?
        .0
        .kubelet_cert_dir
        .unwrap_or(paths::KUBELET_PKI_DIR.into());
    Ok(KeyFacts {
        node: this_node::observe(None, lease).await?,
        record: unfinished::rotation()?,
        leaves: Renewable::all().filter(is_ours).collect(),
        kubeconfigs: read_files(host::kubeconfigs())?,
        kubelet_serving: Some(kubelet_dir.join("kubelet-server-current.pem"))
            .filter(|it| it.exists()),
        ca_file,
    })
}

/// To succeed what this control plane has.
pub async fn new_keys(rotated: Rotated) -> Result<Rotation, Problem> {
    let cluster = certs::cluster_config(paths::ADMIN_CONF.as_ref()).await.ok();
    let inventory = certs::inventory(&certs::directory())?;
    let keys = match rotated {
        Rotated::Ca => Keys::Authorities(authorities(&inventory, cluster.as_ref())?),
        Rotated::ServiceAccountKey => {
            let public =
                named_file("service-account-key-file", &inventory.certificates_dir.join("sa.pub"))?;
            named_file(
                "service-account-signing-key-file",
                &inventory.certificates_dir.join("sa.key"),
            )?;
            let key =
                Key::generate(cluster.map_or(KeyAlgorithm::Rsa2048, |it| it.encryption_algorithm))?;
            Keys::ServiceAccount(succession(&public, key.public_pem(), &key)?)
        }
        Rotated::EncryptionKey => {
            let manifests = static_pods::manifest(Component::ApiServer)
                .map(|pod| (Component::ApiServer, pod))
                .into_iter()
                .collect();
            let (path, text) = drift::named_by(&manifests, encryption::FLAG).ok_or_else(|| {
                problem!(NotFound, "the cluster does not encrypt its Secrets")
                    .next("set encryptSecrets in the file, then: kubetide apply -f FILE")
            })?;
            let old = EncryptionConfig::parse(&text)
                .map_err(|it| it.of(path.display()).next("change its key by hand"))?;
            Keys::Encryption {
                path,
                old,
                key: kubetide_drivers::encryption::new_key(),
                is_first: false,
            }
        }
    };
    Ok(Rotation { started: Timestamp::now(), keys })
}

/// For `apply`, where the file turns encryption on.
pub fn first_encryption(path: PathBuf) -> Rotation {
    let keys = Keys::Encryption {
        path,
        old: EncryptionConfig::without_key(),
        key: kubetide_drivers::encryption::new_key(),
        is_first: true,
    };
    Rotation { started: Timestamp::now(), keys }
}

fn authorities(
    inventory: &Inventory,
    cluster: Option<&ClusterConfig>,
) -> Result<Authorities, Problem> {
    named_file("client-ca-file", &inventory.files_of(Authority::Cluster).certificate)?;
    let etcd = static_pods::manifest(Component::Etcd).map(|_| Authority::Etcd);
    let (mut all, mut expiry) = (BTreeMap::new(), Timestamp::MAX);
    for authority in [Authority::Cluster, Authority::FrontProxy].into_iter().chain(etcd) {
        let path = inventory.files_of(authority).certificate;
        let Some(old) = inventory
            .authority(authority)
            .known()
            .filter(|it| it.key == KeyState::Matches)
            .map(|it| &it.certificate)
        else {
            return Err(problem!(
                CaKeyMissing,
                "{} has no key here, so it is someone else's to replace",
                path.display()
            ));
        };
        let like = KeyPolicy::like(old);
        let key = Key::generate(cluster.map_or(like.algorithm, |it| it.encryption_algorithm))?;
        let validity = cluster.map_or(like.validity, |it| it.ca_certificate_validity);
        all.insert(
            authority,
            succession(
                &path,
                pki::self_signed(authority.common_name(), &key, Timestamp::now(), validity)?,
                &key,
            )?,
        );
        expiry =
            if authority == Authority::FrontProxy { expiry } else { expiry.min(old.not_after) };
    }
    let like = inventory.certificate(Renewable::API_SERVER).map(KeyPolicy::like);
    let KeyPolicy { algorithm, validity } = cluster
        .map(KeyPolicy::of)
        .or(like)
        .ok_or_else(|| problem!(CertificateDamaged, "apiserver.crt cannot be read"))?;
    let pin = |pem| Ok::<_, Problem>(pki::certificate(pem)?.pin);
    Ok(Authorities {
        old_pin: pin(&all[&Authority::Cluster].old)?,
        new_pin: pin(&all[&Authority::Cluster].new)?,
        expiry,
        algorithm,
        validity,
        all,
    })
}

/// Whatever else the file had would be dropped with the old key.
fn succession(path: &Path, new: String, key: &Key) -> Result<Succession, Problem> {
    let old = files::read(path)?;
    if old.matches("-----BEGIN").count() != 1 {
        return Err(problem!(
            Unsupported,
            "{} holds more than one certificate or key",
            path.display()
        )
        .next("leave only the one that is in use, on every node"));
    }
    Ok(Succession { old, new, new_key: Some(key.pem().clone()) })
}

/// Refuses an API server that reads another file than the one that is replaced.
fn named_file(flag: &str, usual: &Path) -> Result<PathBuf, Problem> {
    match static_pods::manifest(Component::ApiServer)
        .is_some_and(|pod| pod.flag(flag).is_some_and(|it| usual == it))
    {
        true => Ok(usual.into()),
        false => Err(problem!(Unsupported, "the API server's --{flag} is not {}", usual.display())
            .next("replace that key by hand")),
    }
}

/// The pods and Secrets that may still need the old key.
pub async fn old_users(rotated: Rotated, switched: Timestamp) -> Result<Vec<String>, Problem> {
    let (api, now) =
        (Api::connect(&admin::access(paths::ADMIN_CONF.as_ref()).await?).await?, Timestamp::now());
    let (pods, secrets) = (Kind::Pod.collection_path(None), Kind::Secret.collection_path(None));
    let mut found = with_retries(async || {
        api.list_as(&pods, |pod| users::old_pod(pod, rotated, switched, now)).await
    })
    .await?;
    if rotated == Rotated::ServiceAccountKey {
        let tokens = format!("{secrets}?fieldSelector=type%3Dkubernetes.io/service-account-token");
        found.extend(
            with_retries(async || api.list_as(&tokens, |it| users::old_token(it, switched)).await)
                .await?,
        );
    }
    Ok(found)
}
