//! Which of kubeadm's keys and certificates cannot be used, on this host or in an archive.

use std::path::Path;

use kubetide_core::facts::{Damage, KeyState, PairPaths};
use kubetide_core::planner::certs::renew::Renewable;
use kubetide_core::render::certs::Authority;
use kubetide_core::step::Store;
use kubetide_core::{Fact, Secret};
use kubetide_drivers::pki;

/// With the kubeconfigs.
pub fn on_host(pki_dir: &Path) -> Damage {
    let read = |path: &Path| Some(String::from_utf8_lossy(&std::fs::read(path).ok()?).into_owned());
    let mut damage = in_pki(pki_dir, read);
    let stores = Renewable::all().map(|which| which.store(pki_dir));
    for store in stores.filter(|store| matches!(store, Store::Kubeconfig(_))) {
        let fault = match super::contents(&store) {
            Ok(Fact::Known((pem, key))) => {
                match pki::observe_pair(&pem, key.as_ref().map(Secret::expose), None)
                    .map(|it| it.key)
                {
                    Ok(KeyState::Unusable(why)) => Some(why),
                    pair => pair.err().map(|problem| problem.summary),
                }
            }
            Ok(contents) => contents.why_unknown().map(String::from),
            Err(problem) => Some(problem.summary),
        };
        damage.extend(fault.map(|why| (store.path().to_owned(), why)));
    }
    damage
}

/// A CA without its key is external, and no damage.
pub fn in_pki(dir: &Path, read: impl Fn(&Path) -> Option<String>) -> Damage {
    let authorities = [Authority::Cluster, Authority::FrontProxy, Authority::Etcd];
    let authorities = authorities.map(|it| PairPaths::new(dir, it.base_name()));
    let leaves = Renewable::all().filter_map(|which| match which.store(dir) {
        Store::Files(files) => Some(files),
        Store::Kubeconfig(_) => None,
    });
    let mut damage = Damage::new();
    for files in leaves.chain(authorities.clone()) {
        let Some(pem) = read(&files.certificate) else { continue };
        match pki::observe_pair(&pem, read(&files.key).as_deref(), None).map(|pair| pair.key) {
            Err(problem) => damage.insert(files.certificate, problem.summary),
            Ok(KeyState::Unusable(why)) => damage.insert(files.key, why),
            Ok(KeyState::Missing) if !authorities.contains(&files) => {
                damage.insert(files.key, "it is missing".into())
            }
            Ok(KeyState::Missing | KeyState::Matches) => None,
        };
    }
    let (private, public) = (dir.join("sa.key"), dir.join("sa.pub"));
    let fault = read(&private).and_then(|text| pki::Key::parse(&text).err());
    damage.extend(fault.map(|problem| (private, problem.summary)));
    let is_damaged = read(&public).is_some_and(|text| !pki::has_pem(&text));
    damage.extend(is_damaged.then(|| (public, "it holds no key that can be read".into())));
    damage
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use kubetide_core::config::KeyAlgorithm;

    use super::*;

    #[test]
    fn a_file_that_is_cut_short_or_swapped_is_named() {
        let [key, other] = [(); 2].map(|()| pki::Key::generate(KeyAlgorithm::EcdsaP256).unwrap());
        let year = std::time::Duration::from_hours(8760);
        let certificate = pki::self_signed("ca", &key, jiff::Timestamp::now(), year).unwrap();
        let (pem, public) = (key.pem().expose(), key.public_pem());
        let whole = BTreeMap::from([
            ("ca.crt", certificate.as_str()),
            ("ca.key", pem),
            ("etcd/ca.crt", &certificate),
            ("etcd/server.crt", &certificate),
            ("etcd/server.key", pem),
            ("sa.key", pem),
            ("sa.pub", &public),
        ]);
        let damaged = |name, text| {
            let mut files = whole.clone();
            files.insert(name, text);
            let read = |path: &Path| Some((*files.get(path.to_str()?)?).to_owned());
            Vec::from_iter(in_pki(Path::new(""), read).into_keys())
        };
        assert!(damaged("ca.key", pem).is_empty());
        for (name, text) in &whole {
            assert_eq!(damaged(name, &text[..100]), [Path::new(name)]);
        }
        assert_eq!(damaged("ca.key", other.pem().expose()), [Path::new("ca.key")]);
    }
}
