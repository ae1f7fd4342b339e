//! A lab for the length of one story.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::{Lab, home};

/// Runs a story about kubetide in a new lab. Fails without root or `KUBETIDE_BIN`.
pub fn scenario(name: &str, story: impl FnOnce(&Lab) -> Result<()>) -> Result<()> {
    home::require_root()?;
    ensure!(
        home::binary_under_test()?.is_some(),
        "KUBETIDE_BIN must name the program under test; `cargo xtask test` sets it"
    );
    with_lab(name, story)
}

/// Waits for its turn on this machine, and runs `work` in a new lab that it then takes down.
/// If `work` fails or panics, the hosts' logs are saved first.
pub fn with_lab<T>(name: &str, work: impl FnOnce(&Lab) -> Result<T>) -> Result<T> {
    home::require_root()?;
    let _turn = home::lock(Path::new("/run/kubetide-lab.lock"))?;
    let lab = Lab::new(name)?;
    match work(&lab) {
        Ok(value) => lab.finish().map(|()| value),
        Err(error) => Err(error.context(lab.failure_note())),
    }
}
