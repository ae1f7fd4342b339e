//! The story that `cargo xtask demo` tells.

use anyhow::Result;
use kubetide_lab::demo;

use crate::scenario;

#[test]
#[ignore = "needs the lab"]
fn a_cluster_goes_up_works_and_comes_down() -> Result<()> {
    scenario("demo-story", |lab| demo::bring_up(lab)?.take_down())
}
