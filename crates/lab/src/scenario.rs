//! A lab for the length of one story.

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::{Lab, home, wait_for};

/// A scenario needs both, and a small one either.
const LANES: [&str; 2] = ["/run/kubetide-lab.lock", "/run/kubetide-lab-2.lock"];
/// Held while waiting for lanes, so that small scenarios cannot keep a large one out.
const QUEUE: &str = "/run/kubetide-lab-queue.lock";

/// Runs a story about kubetide in a new lab. Fails without root or `KUBETIDE_BIN`.
pub fn scenario(name: &str, story: impl FnOnce(&Lab) -> Result<()>) -> Result<()> {
    require_program()?;
    with_lab(name, story)
}

/// The same for a story with few hosts and no address that could move. Two run side by side.
pub fn small_scenario(name: &str, story: impl FnOnce(&Lab) -> Result<()>) -> Result<()> {
    require_program()?;
    // Another run of the tests may be at the same one.
    let _name = home::lock(&home::folder("locks")?.join(name))?;
    let queue = home::lock(Path::new(QUEUE))?;
    let _lane = wait_for("a free lane", Duration::MAX, || {
        let lanes = LANES.into_iter().map(|path| home::open_lock(Path::new(path)));
        Ok(lanes.collect::<Result<Vec<_>>>()?.into_iter().find(|lane| lane.try_lock().is_ok()))
    })?;
    drop(queue);
    run(name, story)
}

/// Waits until it has this machine to itself, and runs `work` in a new lab that it then takes down.
pub fn with_lab<T>(name: &str, work: impl FnOnce(&Lab) -> Result<T>) -> Result<T> {
    home::require_root()?;
    let queue = home::lock(Path::new(QUEUE))?;
    let _lanes = [home::lock(Path::new(LANES[0]))?, home::lock(Path::new(LANES[1]))?];
    drop(queue);
    run(name, work)
}

fn require_program() -> Result<()> {
    home::require_root()?;
    ensure!(
        home::binary_under_test()?.is_some(),
        "KUBETIDE_BIN must name the program under test; `cargo xtask test` sets it"
    );
    Ok(())
}

/// If `work` fails or panics, the hosts' logs are saved first.
fn run<T>(name: &str, work: impl FnOnce(&Lab) -> Result<T>) -> Result<T> {
    let (lab, started) = (Lab::new(name)?, Instant::now());
    let outcome = work(&lab);
    // Past the test harness's capture, so that a slow run shows where its time went.
    writeln!(std::io::stderr(), "lab: {name} took {:.0?}", started.elapsed())?;
    match outcome {
        Ok(value) => lab.finish().map(|()| value),
        Err(error) => Err(error.context(lab.failure_note())),
    }
}
