//! Steps.

use kubetide_core::Problem;
use kubetide_core::step::RenewalStep;

use super::Executor;
use crate::output::Activity;

pub async fn perform(_: &Executor<'_>, step: &RenewalStep, _: &Activity<'_>) -> Result<(), Problem> {
    match *step {}
}
