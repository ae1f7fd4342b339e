//! The record and the journal on disk.

use std::path::Path;

use kubetide_core::state::recovery::Recovery;
use kubetide_core::state::upgrade::Attempt;
use kubetide_core::state::{
    self, JOURNAL, Journal, RECORD, RECOVERY, ROLLOUT, Record, Rollout, STATE_DIR, Stored, UPGRADE,
};
use kubetide_core::{Code, Problem, problem};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{delete, files};

/// Without a damaged file, the host is like one that kubeadm set up. [`damaged`] names such files.
pub fn load() -> Result<Stored, Problem> {
    Ok(Stored { record: unless_damaged(read(RECORD))?, journal: unless_damaged(read(JOURNAL))? })
}

pub fn unless_damaged<T>(read: Result<Option<T>, Problem>) -> Result<Option<T>, Problem> {
    match read {
        Err(problem) if problem.code == Code::StateDamaged => Ok(None),
        other => other,
    }
}

pub fn damaged() -> Vec<Problem> {
    let errors = [
        read::<Record>(RECORD).err(),
        read::<Journal>(JOURNAL).err(),
        read::<Rollout>(ROLLOUT).err(),
        read::<Recovery>(RECOVERY).err(),
        read::<Attempt>(UPGRADE).err(),
    ];
    errors.into_iter().flatten().filter(|problem| problem.code == Code::StateDamaged).collect()
}

pub fn update_record(change: impl FnOnce(&mut Record)) -> Result<(), Problem> {
    update(RECORD, change)
}

pub fn update_journal(change: impl FnOnce(&mut Journal)) -> Result<(), Problem> {
    update(JOURNAL, change)
}

/// The journal goes last: without it, a record that is left would be taken for a stale one anyway.
pub fn forget() -> Result<(), Problem> {
    [
        state::maintenance::RECORD,
        state::ROTATION,
        state::MOVE,
        ROLLOUT,
        RECOVERY,
        UPGRADE,
        RECORD,
        JOURNAL,
    ]
    .into_iter()
    .try_for_each(discard)?;
    Ok(delete::remove_if_empty(Path::new(STATE_DIR)).map(drop)?)
}

/// Deletes the temporary files that a killed run left.
pub fn delete_temporary_files() -> Result<(), Problem> {
    let Some(mut journal) = unless_damaged(read::<Journal>(JOURNAL))? else { return Ok(()) };
    if journal.temporary_files.is_empty() {
        return Ok(());
    }
    for path in std::mem::take(&mut journal.temporary_files) {
        delete::remove(&files::draft_of(&path))?;
        delete::remove(&path)?;
    }
    write(JOURNAL, &journal)
}

pub fn read<T: DeserializeOwned>(path: &str) -> Result<Option<T>, Problem> {
    let bytes =
        files::optional(std::fs::read(path)).map_err(files::failed("read", Path::new(path)))?;
    bytes.map(|bytes| state::decode(path, &String::from_utf8_lossy(&bytes))).transpose()
}

pub fn write(path: &str, value: &impl Serialize) -> Result<(), Problem> {
    files::create_dir(Path::new(STATE_DIR), 0o700)?;
    Ok(files::write(Path::new(path), state::encode(value)?, 0o600)?)
}

fn update<T: Serialize + DeserializeOwned>(
    path: &str,
    change: impl FnOnce(&mut T),
) -> Result<(), Problem> {
    let mut value = read(path)?.ok_or_else(|| problem!(Changed, "{path} has disappeared"))?;
    change(&mut value);
    write(path, &value)
}

pub fn discard(path: &str) -> Result<(), Problem> {
    delete::remove(&files::draft_of(Path::new(path)))?;
    Ok(delete::remove(Path::new(path))?)
}
