//! Taking API servers out of the `kubernetes` Service.

use std::time::Duration;

use kubetide_core::base::words::some_of;
use kubetide_core::etcd::EtcdAccess;
use kubetide_core::facts::StaticPod;
use kubetide_core::kube::{ApiAccess, Component};
use kubetide_core::step::api_endpoints::EndpointRemoval;
use kubetide_core::{Problem, problem};
use kubetide_drivers::api::Api;
use kubetide_drivers::etcd::Etcd;

use crate::observe::{nodes, static_pods};
use crate::output::Activity;
use crate::wait::{self, NotYet, because};

/// For the keys, and again for the objects. It outlasts an election; by twice this time the
/// entries have nearly expired anyway.
const LIMIT: Duration = Duration::from_secs(10);

/// The keys go first, or the next API server to reconcile would list the addresses again.
pub async fn remove(access: &ApiAccess, removal: &EndpointRemoval, activity: &Activity<'_>) {
    let keys = match &removal.etcd {
        Some(etcd) => retry(activity, async || delete_keys(access, etcd, removal).await).await,
        None => Ok(()),
    };
    let objects = retry(activity, async || patch_objects(access, removal).await).await;
    if let Err(problem) = objects.and(keys) {
        activity.progress.warn(&format!(
            "the kubernetes Service may list {} for another half minute: {}. To see what it \
             lists: kubectl get endpointslice kubernetes",
            some_of(&removal.addresses),
            problem.summary
        ));
    }
}

async fn retry(
    activity: &Activity<'_>,
    attempt: impl AsyncFnMut() -> Result<(), NotYet>,
) -> Result<(), Problem> {
    // The wait's own limit comes first, since it knows the reason.
    let attempts = wait::until(activity, LIMIT - Duration::from_secs(2), attempt);
    let timed_out = |_| Err(problem!(Timeout, "no answer within {LIMIT:.0?}"));
    tokio::time::timeout(LIMIT, attempts).await.unwrap_or_else(timed_out)
}

async fn delete_keys(
    api: &ApiAccess,
    etcd: &EtcdAccess,
    removal: &EndpointRemoval,
) -> Result<(), NotYet> {
    let pods = nodes::mirror_pods(&Api::connect(api).await?, Component::ApiServer).await?;
    let mut servers = Vec::from_iter(pods.into_iter().map(StaticPod::from_mirror));
    if servers.is_empty() {
        servers.extend(static_pods::manifest(Component::ApiServer));
    }
    let (member, _) = Etcd::new(etcd).await?.confirmed_members(LIMIT / 2).await?;
    for key in removal.lease_keys(&servers) {
        member.delete(&key).await?;
    }
    Ok(())
}

/// Done once a read finds nothing to patch, since a reconciliation may have been under way.
async fn patch_objects(access: &ApiAccess, removal: &EndpointRemoval) -> Result<(), NotYet> {
    let (api, mut was_listed) = (Api::connect(access).await?, false);
    for reference in EndpointRemoval::objects() {
        let object = api.get(&reference).await?;
        if let Some(patch) = object.and_then(|object| removal.patch(reference.kind, &object)) {
            api.patch(&reference, &patch).await?;
            was_listed = true;
        }
    }
    if was_listed { because("it was still listed") } else { Ok(()) }
}
