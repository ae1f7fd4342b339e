//! The certificates on this host's disk.

pub mod damage;
pub mod running;

use std::path::{Path, PathBuf};

use futures::future::select_ok;
use kubetide_core::config::ClusterConfig;
use kubetide_core::facts::{Certificate, Pair, PairPaths};
use kubetide_core::kube::{Component, paths};
use kubetide_core::planner::certs::renew::{Inventory, Renewable};
use kubetide_core::render::certs::Authority;
use kubetide_core::render::kubeconfig::Kubeconfig;
use kubetide_core::step::Store;
use kubetide_core::{Fact, Problem, Secret};
use kubetide_drivers::{files, pki};

use super::{admin, discovery, nodes, read_kubeconfig, static_pods};

/// The directory that this host's API server reads, or else the usual one.
pub fn directory() -> PathBuf {
    let mounted = static_pods::manifest(Component::ApiServer)
        .and_then(|pod| pod.host_path("k8s-certs").map(PathBuf::from));
    mounted.unwrap_or(paths::DEFAULT_PKI_DIR.into())
}

/// One short try, at this host's API server and at the kubeconfig's: both may well be down.
pub async fn cluster_config(kubeconfig: &Path) -> Result<ClusterConfig, Problem> {
    let candidates = admin::candidates(kubeconfig);
    Ok(select_ok(candidates.iter().map(|access| Box::pin(nodes::probe_config(access)))).await?.0)
}

/// The first certificate in a file.
pub(super) fn in_file(path: &Path) -> Result<Certificate, Problem> {
    pki::certificate(&files::read(path)?).map_err(|problem| problem.of(path.display()))
}

/// The client certificate that a kubeconfig embeds or names.
pub(super) fn in_kubeconfig(path: &Path) -> Result<Option<Certificate>, Problem> {
    let pem = discovery::embed_files(read_kubeconfig(path)?, path)?.client_cert_data();
    pem.as_deref().map(pki::certificate).transpose()
}

pub fn inventory(certificates_dir: &Path) -> Result<Inventory, Problem> {
    let mut found = Inventory { certificates_dir: certificates_dir.into(), ..Inventory::default() };
    for authority in [Authority::Cluster, Authority::FrontProxy, Authority::Etcd] {
        let files = found.files_of(authority);
        let ca_pem = files::read_optional(&files.certificate)?.unwrap_or_default();
        found.authorities.insert(authority, pair(&Store::Files(files), None)?);
        for which in Renewable::all().filter(|which| which.authority == authority) {
            found.leaves.insert(which, pair(&which.store(certificates_dir), Some(&ca_pem))?);
        }
    }
    Ok(found)
}

fn pair(store: &Store, issuer_pem: Option<&str>) -> Result<Fact<Pair>, Problem> {
    Ok(contents(store)?.and_then(|(pem, key)| {
        Fact::from_result(pki::observe_pair(&pem, key.as_ref().map(Secret::expose), issuer_pem))
    }))
}

/// The certificate, and its key if that is there.
pub fn contents(store: &Store) -> Result<Fact<(String, Option<Secret>)>, Problem> {
    let (pem, key) = match store {
        Store::Files(PairPaths { certificate, key }) => {
            (files::read_optional(certificate)?, files::read_optional(key)?.map(Secret::new))
        }
        Store::Kubeconfig(path) => {
            let kubeconfig = match files::read_optional(path)?.as_deref().map(Kubeconfig::parse) {
                None => return Ok(Fact::Absent),
                Some(Err(problem)) => return Ok(Fact::Unknown(problem.summary)),
                Some(Ok(kubeconfig)) => kubeconfig,
            };
            if let Some(files) = kubeconfig.client_files(path) {
                return contents(&Store::Files(files));
            }
            (kubeconfig.client_cert_data(), kubeconfig.client_key_data())
        }
    };
    Ok(pem.map_or(Fact::Absent, |pem| Fact::Known((pem, key))))
}
