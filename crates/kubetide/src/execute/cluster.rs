//! Steps that go through the Kubernetes API. Each can be repeated, so each is retried whole.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use kubetide_core::base::words::some_of;
use kubetide_core::kube::token::{
    BootstrapToken, CertificateKey, ListedToken, TokenLifetime, TokenSpec,
};
use kubetide_core::kube::{ApiAccess, Component, Kind, NodeName, Object, ObjectRef};
use kubetide_core::render::objects;
use kubetide_core::step::{ClusterStep, NodeMarks};
use kubetide_core::{Problem, problem};
use kubetide_drivers::api::{Api, ApiError};
use kubetide_drivers::{crypto, files};
use serde_json::{Value, json};

use super::api_endpoints;
use super::host::{read_pod_log, with_log};
use super::node::{PARALLEL, patch_if_there};
use crate::observe::endpoint::answers_as;
use crate::observe::nodes;
use crate::output::Activity;
use crate::wait::{self, NotYet, because};

const UPLOAD_LIFETIME: Duration = Duration::from_hours(2);

pub async fn perform(
    access: &ApiAccess,
    step: &ClusterStep,
    call_timeout: Duration,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    let api = Api::connect(access).await?;
    match step {
        ClusterStep::AwaitReady { limit } => {
            let ready =
                wait::until(activity, *limit, async || Ok(api.text("/readyz").await.map(drop)?));
            ready.await.map_err(|problem| problem.next(read_pod_log(Component::ApiServer.name())))
        }
        ClusterStep::AwaitNode { name, since, limit } => {
            let reported = async || has_reported(&api, name, *since).await;
            with_log("kubelet", wait::until(activity, *limit, reported).await).await
        }
        ClusterStep::AwaitAddress { name, address } => {
            let shows = async || match nodes::get(&api, name).await? {
                Some(node) if node.addresses.contains(address) => Ok(()),
                node => because(format!(
                    "it shows {}",
                    some_of(node.iter().flat_map(|it| &it.addresses))
                )),
            };
            let next = "if the cluster's endpoint has moved too, first run here: kubetide endpoint set ADDRESS";
            wait::until(activity, 2 * call_timeout, shows)
                .await
                .map_err(|problem| problem.next(next))
        }
        ClusterStep::MarkNode { name, marks } => {
            wait::until(activity, call_timeout, async || mark(&api, name, marks).await).await
        }
        ClusterStep::Create { objects, update, .. } => {
            let attempt = async || {
                Ok(try_join_all(objects.iter().map(|object| create(&api, object, *update))).await?)
            };
            wait::until(activity, call_timeout, attempt).await.map(drop)
        }
        ClusterStep::Patch { patches, .. } => {
            let patch = async |(object, patch): &(ObjectRef, Value)| {
                patch_if_there(&api, object, patch.clone()).await
            };
            wait::until(activity, call_timeout, async || {
                stream::iter(patches).map(patch).buffered(PARALLEL).try_collect().await
            })
            .await
        }
        ClusterStep::PatchAt { path, patch, .. } => {
            wait::until(activity, call_timeout, async || match api.patch_at(path, patch).await {
                // Another host was first, which the next observation shows.
                Err(error) if error.is(404) || error.is(409) => Ok(()),
                other => Ok(other.map(drop)?),
            })
            .await
        }
        ClusterStep::Delete { objects, .. } => {
            let attempt = async || {
                Ok(try_join_all(objects.iter().map(|object| api.delete(object, None))).await?)
            };
            wait::until(activity, call_timeout, attempt).await.map(drop)
        }
        ClusterStep::RemoveEndpoints(removal) => {
            api_endpoints::remove(access, removal, activity).await;
            Ok(())
        }
        ClusterStep::AwaitName { name } => {
            // It watches the file, and reads it again every minute in any case.
            let limit = Duration::from_secs(90);
            wait::until(activity, limit, async || Ok(answers_as(access, name).await?)).await
        }
        ClusterStep::CreateTokens { tokens, update } => {
            let each =
                || tokens.iter().map(|(token, spec)| create_token(&api, token, spec, *update));
            let attempt = async || try_join_all(each()).await;
            wait::until(activity, call_timeout, attempt).await.map(drop)
        }
        ClusterStep::DeleteToken { id } => {
            let secret = ObjectRef::system(Kind::Secret, id.secret_name());
            wait::until(activity, call_timeout, async || Ok(api.delete(&secret, None).await?)).await
        }
        ClusterStep::UploadCertificates { files, key, owner } => {
            let sealed = seal(files, key)?;
            wait::until(activity, call_timeout, async || upload(&api, &sealed, owner).await).await
        }
    }
}

/// Returns the object as the cluster has it.
async fn create(api: &Api, object: &Object, update: bool) -> Result<Value, ApiError> {
    let reference = object.reference();
    match api.post(&reference.collection_path(), object.value()).await {
        // An existing Service is rejected for its cluster IP before its name is checked.
        Err(error) if error.is(409) || error.is(422) => match api.get(&reference).await? {
            Some(_) if update => api.patch(&reference, object.value()).await,
            Some(existing) => Ok(existing),
            None => Err(error),
        },
        other => other,
    }
}

async fn create_token(
    api: &Api,
    token: &BootstrapToken,
    spec: &TokenSpec,
    update: bool,
) -> Result<Value, NotYet> {
    let secret = create(api, &objects::token_secret(token, spec, Timestamp::now()), update).await?;
    if ListedToken::from_secret(&secret).is_ok_and(|stored| stored.token == *token) {
        return Ok(secret);
    }
    Err(problem!(Conflict, "another token has the ID {}", token.id()).into())
}

async fn has_reported(api: &Api, name: &NodeName, since: Timestamp) -> Result<(), NotYet> {
    match nodes::get(api, name).await? {
        Some(node) if node.has_reported_since(since) => Ok(()),
        Some(_) => because("a Node has that name, but this kubelet has not reported to it"),
        None => because("the kubelet has not created it"),
    }
}

async fn mark(api: &Api, name: &NodeName, marks: &NodeMarks) -> Result<(), NotYet> {
    let reference = ObjectRef::node(name);
    let Some(node) = api.get(&reference).await? else { return because("the Node does not exist") };
    let mut patch = json!({"metadata": {"labels": marks.labels, "annotations": marks.annotations}});
    if !marks.taints.is_empty() || !marks.removed_taints.is_empty() {
        let mut taints = node["spec"]["taints"].as_array().cloned().unwrap_or_default();
        for taint in marks.removed_taints.iter().chain(&marks.taints).map(|taint| json!(taint)) {
            taints
                .retain(|other| other["key"] != taint["key"] || other["effect"] != taint["effect"]);
        }
        taints.extend(marks.taints.iter().map(|taint| json!(taint)));
        // The list is replaced whole, so the patch must fail if a controller got there first.
        patch["metadata"]["resourceVersion"] = node["metadata"]["resourceVersion"].clone();
        patch["spec"] = json!({"taints": taints});
    }
    Ok(api.patch(&reference, &patch).await.map(drop)?)
}

/// A file that is not there is uploaded as an empty value, which a download skips.
fn seal(
    files: &[(String, PathBuf)],
    key: &CertificateKey,
) -> Result<BTreeMap<String, Vec<u8>>, Problem> {
    let seal_one = |(name, path): &(String, PathBuf)| {
        let sealed = match files::read_optional(path)? {
            Some(text) => crypto::seal(key, text.as_bytes()),
            None => Some(Vec::new()),
        };
        let failed = || problem!(Internal, "cannot encrypt {}", path.display());
        Ok((name.clone(), sealed.ok_or_else(failed)?))
    };
    files.iter().map(seal_one).collect()
}

async fn upload(
    api: &Api,
    sealed: &BTreeMap<String, Vec<u8>>,
    owner: &BootstrapToken,
) -> Result<(), NotYet> {
    let spec = TokenSpec {
        token: None,
        description: Some("Its expiry deletes the Secret kubeadm-certs".into()),
        lifetime: TokenLifetime::Ttl(UPLOAD_LIFETIME),
        usages: Vec::new(),
        groups: Vec::new(),
    };
    let stored = create_token(api, owner, &spec, true).await?;
    let uid = stored["metadata"]["uid"].as_str().unwrap_or_default();
    Ok(create(api, &objects::certs_secret(sealed, owner.id(), uid), true).await.map(drop)?)
}
