//! Looking at etcd.

use std::time::Duration;

use kubetide_core::etcd::Survey;
use kubetide_core::kubeconfig::{Credential, Kubeconfig};
use kubetide_core::step::ApiAccess;
use kubetide_core::version::KubernetesVersion;
use kubetide_core::{Problem, Secret};
use kubetide_drivers::api::Api;
use kubetide_drivers::etcd::{Etcd, EtcdError, LeaseId};

/// A dead member makes a survey take this long, so it is short.
pub(super) const BRISK: Duration = Duration::from_millis(1500);
/// Before a refusal, a slow member gets longer than an election takes.
const PATIENT: Duration = Duration::from_secs(4);

/// A brisk survey, or a patient one if that is not enough to go on with.
pub async fn survey_until(
    etcd: &Etcd,
    lease: Option<LeaseId>,
    is_enough: impl Fn(&Survey) -> bool,
) -> Result<Survey, EtcdError> {
    match etcd.survey(BRISK, lease).await {
        Ok(survey) if survey.confirmed && is_enough(&survey) => Ok(survey),
        _ => etcd.survey(PATIENT, lease).await,
    }
}

/// What one member says.
pub struct Versions {
    pub server: KubernetesVersion,
    /// The one that all members have agreed on, once they have.
    pub cluster: Option<KubernetesVersion>,
}

pub async fn versions(
    url: &str,
    ca: &str,
    certificate: &str,
    key_pem: Secret,
) -> Result<Versions, Problem> {
    let credential = Credential::Certificate { cert_pem: certificate.into(), key_pem };
    let kubeconfig = Kubeconfig::new("etcd", url, ca, "client", credential);
    let api = Api::connect(&ApiAccess::text(kubeconfig.to_yaml())).await?.within(super::GLANCE);
    let reply = api.get_at("/version").await?.unwrap_or_default();
    let version = |field: &str| reply[field].as_str().unwrap_or_default().parse();
    Ok(Versions { server: version("etcdserver")?, cluster: version("etcdcluster").ok() })
}
