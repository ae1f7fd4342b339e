//! Users' stories on real hosts. Run them with `cargo xtask test`.

mod apply;
mod beside_kubeadm;
mod certificates;
mod control_planes;
mod day_two;
mod demo;
mod diagnosis;
mod drop_in;
mod floating;
mod guest;
mod killed_setup;
mod lab_itself;
mod local_endpoint;
mod maintain;
mod manual;
mod operator;
mod package;
mod prepare;
mod recovery;
mod reset;
mod runbooks;
mod same_as_kubeadm;
mod soak;
mod upgrade;

use anyhow::Result;
use kubetide_lab::Lab;

/// Runs a story in a new lab. Its test is marked `#[ignore]`, which is how the suite finds it.
fn scenario(name: &str, story: impl FnOnce(&Lab) -> Result<()>) -> Result<()> {
    kubetide_lab::scenario(name, |lab| story(lab).and_then(|()| runbooks::assert_followed(lab)))
}
