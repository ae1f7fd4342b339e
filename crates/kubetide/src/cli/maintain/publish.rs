//! Making a run's results known: as Events, on the Node, and as metrics.

use std::collections::BTreeMap;
use std::path::Path;

use jiff::Timestamp;
use kubetide_core::Problem;
use kubetide_core::config::maintenance::Duty;
use kubetide_core::health::duties::{self, Metrics};
use kubetide_core::kube::{
    ApiAccess, CERTIFICATE_ANNOTATION, Checksum, FAILURES_ANNOTATION, ObjectRef, paths,
};
use kubetide_core::planner::certs::renew::Renewable;
use kubetide_core::planner::maintain::certificates::{CertificateFacts, SERVING};
use kubetide_core::render::{objects, timer};
use kubetide_core::step::Store;
use kubetide_drivers::api::{Api, ApiError};
use kubetide_drivers::{files, pki};
use serde_json::json;

use super::Round;
use crate::observe::{certs, maintenance};

impl Round<'_> {
    async fn api(&self) -> Result<Api, ApiError> {
        Api::connect(self.admin().unwrap_or(&ApiAccess::file(paths::KUBELET_CONF))).await
    }

    /// The API may be what has failed. Then the metrics and this host's `doctor` still tell.
    pub(super) async fn announce(&self, duty: Duty, problem: &Problem) {
        let event =
            objects::maintenance::failure_event(&self.node, duty, problem, Timestamp::now());
        let _ = async {
            self.api().await?.post(&event.reference().collection_path(), event.value()).await
        }
        .await;
    }

    pub(super) async fn publish(&mut self, duties: &[Duty]) {
        if let Err(problem) = self.write_metrics(duties).await {
            self.progress.warn(&format!("the metrics are out of date: {}", problem.summary));
        }
        let certificate = kubelets_certificate()
            .filter(|_| self.plane.is_none() && duties.contains(&Duty::Certificates));
        let annotations = json!({FAILURES_ANNOTATION: duties::annotation(&self.record), CERTIFICATE_ANNOTATION: certificate});
        // The hour is in it, so that a Node that was made anew gets them too.
        let digest = Checksum::of(format!("{annotations}{}", Timestamp::now().as_second() / 3600))
            .to_string();
        let patch = async {
            self.api()
                .await?
                .patch(
                    &ObjectRef::node(&self.node),
                    &json!({"metadata": {"annotations": annotations}}),
                )
                .await
        };
        if self.record.published != digest && patch.await.is_ok() {
            self.record.published = digest;
        }
    }

    async fn write_metrics(&self, duties: &[Duty]) -> Result<(), Problem> {
        let CertificateFacts { now, inventory, serving, .. } = maintenance::certificates().await?;
        let authorities = inventory
            .authorities
            .iter()
            .filter_map(|(ca, it)| Some((ca.base_name(), &it.known()?.certificate)));
        let leaves =
            Renewable::all().filter_map(|which| Some((which.name, inventory.certificate(which)?)));
        let all = authorities.chain(leaves).chain(serving.as_ref().map(|(_, it)| (SERVING, it)));
        let expiries =
            BTreeMap::from_iter(all.map(|(name, certificate)| (name, certificate.not_after)));
        let metrics = Metrics {
            now,
            record: &self.record,
            duties,
            expiries,
            etcd: maintenance::own_member().await,
        };
        Ok(files::write(Path::new(timer::METRICS), metrics.text(), 0o644)?)
    }
}

/// The kubelet keeps it in one file with its key, which must not go along.
fn kubelets_certificate() -> Option<String> {
    let (pem, _) =
        certs::contents(&Store::Kubeconfig(paths::KUBELET_CONF.into())).ok()?.known()?.clone();
    pki::only_pinned(&pem, &[pki::certificate(&pem).ok()?.pin]).ok()
}
