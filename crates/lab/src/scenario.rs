//! A lab for the length of one story.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::{Lab, Release, home};

/// Stories share it, and a benchmark holds it alone.
const MACHINE: &str = "/run/kubetide-lab.lock";

/// Runs a story about kubetide in a new lab. Fails without root or `KUBETIDE_BIN`.
pub fn scenario(name: &str, story: impl FnOnce(&Lab) -> Result<()>) -> Result<()> {
    ensure!(
        home::binary_under_test()?.is_some(),
        "KUBETIDE_BIN must name the program under test; `cargo xtask test` sets it"
    );
    println!("lab: the platform has {}", Release::standard()?);
    with_lab(name, story)
}

/// Runs `work` in a new lab, and then takes that down. Other labs may run beside it.
pub fn with_lab<T>(name: &str, work: impl FnOnce(&Lab) -> Result<T>) -> Result<T> {
    home::require_root()?;
    let machine = home::open_lock(Path::new(MACHINE))?;
    machine.lock_shared()?;
    run(name, work)
}

/// The same once it has this machine to itself, for work that is timed.
pub fn with_lab_alone<T>(name: &str, work: impl FnOnce(&Lab) -> Result<T>) -> Result<T> {
    home::require_root()?;
    let _machine = home::lock(Path::new(MACHINE))?;
    run(name, work)
}

/// If `work` fails or panics, the hosts' logs are saved first.
fn run<T>(name: &str, work: impl FnOnce(&Lab) -> Result<T>) -> Result<T> {
    home::check_name("lab", name, 100)?;
    // Another run may be at the same story.
    let _name = home::lock(&home::directory("locks")?.join(name))?;
    let lab = Lab::new(name)?;
    match work(&lab) {
        Ok(value) => lab.finish().map(|()| value),
        Err(error) => Err(error.context(lab.failure_note())),
    }
}
