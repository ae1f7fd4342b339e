//! Whether the shared keys that someone put on a joining host are this cluster's. A wrong CA fails
//! its first handshake, but these two would only show once the host has joined etcd.

use std::path::Path;

use kubetide_core::config::{Arg, ClusterConfig};
use kubetide_core::engine::Failure;
use kubetide_core::kube::ApiAccess;
use kubetide_core::problem;
use kubetide_drivers::api::Api;
use kubetide_drivers::{files, pki};
use serde_json::Value;

use super::nodes::config_text;

const AUTHENTICATION: &str = "extension-apiserver-authentication";

/// Refuses only on evidence from the cluster: what it does not publish proves nothing.
pub async fn check(cluster: &ClusterConfig, admin: &ApiAccess) -> Result<(), Failure> {
    let api = Api::connect(admin).await?;
    let is_default = |flag| Arg::last(&cluster.api_server.extra_args, flag).is_none();
    let dir = &cluster.certificates_dir;

    if is_default("service-account-key-file") && is_default("service-account-signing-key-file") {
        let path = dir.join("sa.key");
        let key = pki::Key::parse(&files::read(&path)?).map_err(|error| wrong(&path, error))?;
        if signing_key_ids(&api).await.is_some_and(|ids| !ids.contains(&key.key_id())) {
            return Err(wrong(&path, "the API servers would not accept the tokens that it signs"));
        }
    }
    if is_default("requestheader-client-ca-file") {
        let path = dir.join("front-proxy-ca.crt");
        let own = pki::pins(&files::read(&path)?).map_err(|error| wrong(&path, error))?;
        let published = config_text(&api, AUTHENTICATION, "requestheader-client-ca-file").await;
        let published = published.ok().flatten().and_then(|pem| pki::pins(&pem).ok());
        if published.is_some_and(|pins| !own.iter().any(|pin| pins.contains(pin))) {
            return Err(wrong(&path, "the API servers trust another CA"));
        }
    }
    Ok(())
}

pub(super) async fn signing_key_ids(api: &Api) -> Option<Vec<String>> {
    let set: Value = serde_json::from_str(&api.text("/openid/v1/jwks").await.ok()?).ok()?;
    set["keys"].as_array()?.iter().map(|key| Some(key["kid"].as_str()?.to_owned())).collect()
}

fn wrong(path: &Path, reason: impl std::fmt::Display) -> Failure {
    let problem = problem!(Untrusted, "{} is not this cluster's: {reason}", path.display());
    Failure::refused(problem.next("copy it again from one of the cluster's control planes"))
}
