//! Steps on the record of an upgrade that is under way.

use kubetide_core::Problem;
use kubetide_core::state::UPGRADE;
use kubetide_core::step::UpgradeStep;
use kubetide_drivers::state;

pub fn perform(step: &UpgradeStep) -> Result<(), Problem> {
    match step {
        UpgradeStep::Begin(attempt) | UpgradeStep::KeepEtcd(attempt) => {
            state::write(UPGRADE, attempt)
        }
        UpgradeStep::End => state::discard(UPGRADE),
    }
}
