//! Taking labs down, also those whose owner has died.
//!
//! A lab's owner holds a lock on the lab's `owner` file, which the kernel releases however the
//! owner ends. A lab whose lock is free and that has no `kept` file is abandoned.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};

use crate::disk::Disk;
use crate::{home, network, power};

pub(crate) const OWNER: &str = "owner";
pub(crate) const KEPT: &str = "kept";

/// Held while a lab is made or taken down, so that a sweep never sees half of either.
pub(crate) fn lock_labs() -> Result<File> {
    home::lock(&home::directory("labs")?.join(".lock"))
}

/// Takes down every abandoned lab. The caller holds [`lock_labs`].
pub(crate) fn sweep() -> Result<()> {
    let labs = home::entries(&home::directory("labs")?);
    for lab in labs.iter().filter(|lab| lab.is_dir() && !lab.join(KEPT).exists()) {
        // Shared, like the reaper's, so that only an owner is in its way.
        if home::open_lock(&lab.join(OWNER))?.try_lock_shared().is_ok() {
            take_down(lab).with_context(|| format!("cannot sweep {}", lab.display()))?;
        }
    }
    Ok(())
}

/// The reaper's whole life: it waits for the lab's owner to end, and sweeps.
pub(crate) fn reap(lab: &Path) -> Result<()> {
    File::open(lab.join(OWNER))?.lock_shared()?;
    let _labs = lock_labs()?;
    sweep()
}

/// The files go last and only on success, because they say what is left to remove.
pub(crate) fn take_down(lab: &Path) -> Result<()> {
    let results: Vec<_> = Disk::all_of(lab).iter().map(power::off).collect();
    network::delete_fabric(lab)?;
    results.into_iter().collect::<Result<()>>()?;
    Disk::all_of(lab).iter().try_for_each(Disk::delete)?;
    home::remove_tree(lab)
}
