//! The files of kubetide's own services: the agent, the balancer and the timer.

use std::path::Path;

use kubetide_core::{Problem, problem};
use kubetide_drivers::{delete, files};

use crate::observe::agent::OWN_BINARY;

pub fn copy_program(to: impl AsRef<Path>) -> Result<(), Problem> {
    let program = std::fs::read(OWN_BINARY)
        .map_err(|error| problem!(Io, "cannot read the kubetide binary: {error}"))?;
    Ok(files::write(to.as_ref(), program, 0o755)?)
}

/// In this order, each with the draft that a killed write may have left.
pub fn remove(paths: impl IntoIterator<Item: AsRef<Path>>) -> Result<(), Problem> {
    for path in paths {
        delete::remove(&files::draft_of(path.as_ref()))?;
        delete::remove(path.as_ref())?;
    }
    Ok(())
}

/// Those that `copy_program` has made, once no other service has a copy in them.
pub fn remove_directories_of(copy: &str) -> Result<(), Problem> {
    for directory in Path::new(copy).ancestors().skip(1).take(2) {
        delete::remove_if_empty(directory)?;
    }
    Ok(())
}
