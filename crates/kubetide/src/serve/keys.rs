//! What follows a rotated key inside the cluster.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use kubetide_core::Problem;
use kubetide_core::config::encryption::EncryptionConfig;
use kubetide_core::fleet::rotation::Rotated;
use kubetide_core::kube::{ApiAccess, KUBE_PUBLIC, Kind, ObjectRef};
use kubetide_core::render::kubeconfig::Kubeconfig;
use kubetide_core::render::objects::{CERTS_SECRET, CLUSTER_INFO};
use kubetide_core::step::ClusterStep;
use kubetide_drivers::api::Api;
use kubetide_drivers::files;
use serde_json::{Value, json};

use crate::execute::tolerate;
use crate::observe::{certs, with_retries};
use crate::output::{Activity, Progress};
use crate::wait::{self, NotYet};

const PARALLEL: usize = 8;
const CALL_LIMIT: Duration = Duration::from_mins(1);

pub async fn publish(
    access: &ApiAccess,
    rotated: Rotated,
    is_final: bool,
) -> Result<Vec<ClusterStep>, Problem> {
    let mut steps = vec![ClusterStep::Delete {
        what: "the uploaded keys",
        objects: vec![ObjectRef::system(Kind::Secret, CERTS_SECRET)],
    }];
    if rotated != Rotated::Ca {
        return Ok(steps);
    }
    let (api, info) = (
        Api::connect(access).await?,
        ObjectRef::namespaced(Kind::ConfigMap, KUBE_PUBLIC, CLUSTER_INFO),
    );
    let [ca, front_proxy] =
        ["ca.crt", "front-proxy-ca.crt"].map(|name| files::read(&certs::directory().join(name)));
    let (ca, map, mut patches) =
        (ca?, with_retries(async || api.get(&info).await).await?.unwrap_or_default(), Vec::new());
    if let Some(Ok(kubeconfig)) = map["data"]["kubeconfig"].as_str().map(Kubeconfig::parse) {
        patches.push((
            info,
            json!({"data": {"kubeconfig": kubeconfig.with_ca(&ca).to_yaml().expose()}}),
        ));
    }
    // The API servers only ever add to this, and aggregated APIs accept the clients of whatever it has.
    let trusted =
        json!({"data": {"client-ca-file": ca, "requestheader-client-ca-file": front_proxy?}});
    patches.extend(is_final.then(|| {
        (ObjectRef::system(Kind::ConfigMap, "extension-apiserver-authentication"), trusted)
    }));
    steps.push(ClusterStep::Patch { what: "publish the CAs".into(), patches });
    Ok(steps)
}

/// An API server writes even an unchanged object if that is under another key than its first.
pub async fn rewrite(
    access: &ApiAccess,
    config: &EncryptionConfig,
    progress: &Progress,
) -> Result<(), Problem> {
    let api = Api::connect(access).await?;
    for kind in config.kinds() {
        let reference = |object: &Value| {
            Some(ObjectRef::namespaced(
                kind,
                object["metadata"]["namespace"].as_str()?,
                object["metadata"]["name"].as_str()?,
            ))
        };
        let all = with_retries(async || api.list_as(&kind.collection_path(None), reference).await)
            .await?;
        let work = async |activity: &Activity<'_>| {
            let write = async |object: &ObjectRef| {
                let attempt = async || {
                    tolerate(&[404], api.patch(object, &json!({})).await).map_err(NotYet::from)
                };
                wait::until(activity, CALL_LIMIT, attempt)
                    .await
                    .map_err(|problem| problem.of(object))
            };
            stream::iter(&all).map(write).buffer_unordered(PARALLEL).try_collect::<()>().await
        };
        progress.step("rewrite", "rotate", format!("write {} of them", all.len()), work).await?;
    }
    Ok(())
}
