//! What a joining host needs: the cluster's address and CA, and for a control plane its keys.

use std::path::{Path, PathBuf};

use kubetide_core::config::DEFAULT_BIND_PORT;
use kubetide_core::kube::token::{BootstrapToken, CertificateKey, ListedToken};
use kubetide_core::kube::{ApiAccess, HostPort, Kind, ObjectRef};
use kubetide_core::planner::join::check_has_endpoint;
use kubetide_core::planner::token::JoinCommand;
use kubetide_core::render::certs;
use kubetide_core::render::objects::{self, CERTS_SECRET};
use kubetide_core::step::ClusterStep;
use kubetide_core::{Problem, problem};
use kubetide_drivers::api::Api;
use kubetide_drivers::{crypto, files, pki};

use super::setup::ca_of;
use super::{admin, nodes};

pub struct CertificateUpload {
    pub key: CertificateKey,
    /// Certificates are there under another key, which will then stop working.
    pub invalidates_earlier_key: bool,
    owner: BootstrapToken,
    files: Vec<(String, PathBuf)>,
}

impl CertificateUpload {
    /// An upload that is there keeps its owner, and with it the key that was derived for it.
    pub async fn observe(
        access: &ApiAccess,
        kubeconfig: &Path,
        key: Option<CertificateKey>,
    ) -> Result<Self, Problem> {
        let api = Api::connect(access).await?;
        let map = nodes::kubeadm_config(&api).await?;
        let cluster = nodes::cluster_config(&map, DEFAULT_BIND_PORT)?;
        check_has_endpoint(&cluster)?;
        let dir = &cluster.certificates_dir;
        let ca_key = files::read(&dir.join("ca.key"))
            .ok()
            .filter(|_| admin::trusts(kubeconfig, &dir.join("ca.crt")));
        let ca_key = ca_key.ok_or_else(|| {
            problem!(
                CaKeyMissing,
                "this cluster's CA and its key cannot be read in {}",
                dir.display()
            )
            .next("run this as root on one of its control planes")
        })?;

        let uploaded =
            api.get(&ObjectRef::system(Kind::Secret, CERTS_SECRET)).await?.unwrap_or_default();
        let owner = match uploaded["metadata"]["ownerReferences"][0]["name"].as_str() {
            Some(name) => api.get(&ObjectRef::system(Kind::Secret, name)).await?,
            None => None,
        };
        let owner = owner
            .and_then(|secret| ListedToken::from_secret(&secret).ok())
            .filter(|listed| listed.usages.is_empty());
        let owner = owner.map_or_else(crypto::new_token, |listed| listed.token);
        let key = key.unwrap_or_else(|| crypto::derived_certificate_key(&ca_key, owner.id()));
        let invalidates_earlier_key = uploaded["data"]["ca.crt"]
            .as_str()
            .is_some_and(|sealed| crypto::open_shared(&key, sealed).is_none());
        Ok(Self { key, invalidates_earlier_key, owner, files: certs::shared_files(&cluster) })
    }

    pub fn steps(self) -> Vec<ClusterStep> {
        vec![
            ClusterStep::Create {
                what: "the rule that shares the CAs",
                objects: objects::certs_rbac(),
                update: false,
            },
            ClusterStep::UploadCertificates { files: self.files, key: self.key, owner: self.owner },
        ]
    }
}

pub fn join_command(path: &Path, token: &BootstrapToken) -> Result<JoinCommand, Problem> {
    let kubeconfig = admin::for_outside(super::read_kubeconfig(path)?);
    let ca = ca_of(&kubeconfig, path)?
        .ok_or_else(|| problem!(InvalidFile, "{} names no CA to pin", path.display()))?;
    Ok(JoinCommand {
        endpoint: HostPort::from_url(kubeconfig.server())?,
        token: Some(token.clone()),
        pins: pki::pins(&ca)?,
    })
}
