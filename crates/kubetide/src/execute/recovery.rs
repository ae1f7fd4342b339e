//! Steps.

use kubetide_core::Problem;
use kubetide_core::step::RecoveryStep;

use super::Executor;
use crate::output::Activity;

pub async fn perform(
    _: &Executor<'_>,
    step: &RecoveryStep,
    _: &Activity<'_>,
) -> Result<(), Problem> {
    match *step {}
}
