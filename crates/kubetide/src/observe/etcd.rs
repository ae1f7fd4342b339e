//! Looking at etcd.

use std::time::Duration;

use kubetide_core::etcd::Survey;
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
