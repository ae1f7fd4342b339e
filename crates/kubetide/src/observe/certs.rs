//! The certificates on this host's disk.

use std::path::Path;

use kubetide_core::facts::{Pair, PairPaths};
use kubetide_core::kubeconfig::Kubeconfig;
use kubetide_core::planner::renew::{Inventory, Renewable};
use kubetide_core::render::certs::Authority;
use kubetide_core::step::Store;
use kubetide_core::{Fact, Problem, Secret};
use kubetide_drivers::{files, pki};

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
