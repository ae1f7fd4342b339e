//! Steps.

use kubetide_core::Problem;
use kubetide_core::step::UpgradeStep;

use super::Executor;
use crate::output::Activity;

pub async fn perform(_: &Executor<'_>, step: &UpgradeStep, _: &Activity<'_>) -> Result<(), Problem> {
    match *step {}
}
