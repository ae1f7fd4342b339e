//! A short soak, and the rounds in which longer ones found a fault.

use anyhow::Result;
use kubetide_lab::soak;

use crate::scenario;

#[test]
#[ignore = "needs the lab"]
fn every_promise_holds_through_a_short_story() -> Result<()> {
    scenario("soak", |lab| soak::run(lab, 3, 1..=3))
}
