//! Putting files on this host as `prepare`'s own, and its record of them.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use flate2::read::GzDecoder;
use kubetide_core::Problem;
use kubetide_core::bundle::Located;
use kubetide_core::kube::programs::Build;
use kubetide_core::problem;
use kubetide_core::state::prepared::{DIR, Prepared, RECORD, Stamp};

use crate::files::{self, Draft, FileError, failed};
use crate::{bundle, crypto, state};

/// Programs are unpacked on several threads.
static UPDATES: Mutex<()> = Mutex::new(());

pub fn record() -> Result<Option<Prepared>, Problem> {
    state::read(RECORD)
}

pub fn update(change: impl FnOnce(&mut Prepared)) -> Result<(), Problem> {
    let _turn = UPDATES.lock().unwrap_or_else(PoisonError::into_inner);
    let mut record = record()?.unwrap_or_default();
    change(&mut record);
    state::write(RECORD, &record)
}

pub fn forget() -> Result<(), Problem> {
    crate::delete::remove(Path::new(DIR))?;
    Ok(crate::delete::remove_if_empty(files::parent(Path::new(DIR))).map(drop)?)
}

/// Records those of these directories, and of their parents, that are about to be made.
pub fn claim_dirs<'a>(dirs: impl IntoIterator<Item = &'a Path>) -> Result<(), Problem> {
    let missing = Vec::from_iter(
        dirs.into_iter().flat_map(Path::ancestors).filter(|dir| !dir.exists()).map(PathBuf::from),
    );
    if missing.is_empty() { Ok(()) } else { update(|record| record.directories.extend(missing)) }
}

/// Some systems keep all of `/usr` read-only.
pub fn bin_dir() -> PathBuf {
    let [usual, other] = ["/usr/local/bin", "/opt/bin"].map(Path::new);
    if crate::machine::is_read_only(usual) { other } else { usual }.into()
}

struct Staged {
    path: PathBuf,
    draft: Draft,
    stamp: Stamp,
}

fn stage(path: PathBuf, contents: impl Read) -> Result<Staged, FileError> {
    let draft = Draft::new(&path)?;
    let stamp = crypto::copy_measured(contents, draft.file())
        .and_then(|stamp| draft.file().sync_all().map(|()| stamp));
    Ok(Staged { stamp: stamp.map_err(failed("write", &path))?, path, draft })
}

pub fn write(path: &Path, contents: &str, mode: u32) -> Result<(), Problem> {
    claim_dirs(path.parent())?;
    let Staged { draft, stamp, .. } = stage(path.into(), contents.as_bytes())?;
    update(|record| record.claim(path, stamp))?;
    Ok(draft.commit(mode)?)
}

/// No file gets its name before all are on the disk. One that is someone else's stays.
pub fn program(
    Build { program, version, .. }: &Build,
    from: &Located,
    dir: &Path,
) -> Result<(), Problem> {
    claim_dirs([dir])?;
    let before = record()?.unwrap_or_default();
    let is_free = |path: &Path| {
        fs::symlink_metadata(path).ok().is_none_or(|it| before.owns(path, it.len(), None))
    };
    let mut staged = Vec::new();
    let mut add = |name: &str, contents: &mut dyn Read| {
        if program.includes(name) && is_free(&dir.join(name)) {
            staged.push(stage(dir.join(name), contents)?);
        }
        Ok::<_, FileError>(())
    };
    if program.is_archive() {
        let mut archive = tar::Archive::new(GzDecoder::new(bundle::read(from)?));
        for entry in archive.entries().map_err(failed("unpack", &from.path))? {
            let mut entry = entry.map_err(failed("unpack", &from.path))?;
            let is_executable = entry.header().entry_type().is_file()
                && entry.header().mode().is_ok_and(|mode| mode & 0o100 != 0);
            // By its name alone, so that no entry can lead out of the directory.
            let name =
                entry.path().ok().and_then(|path| Some(path.file_name()?.to_str()?.to_owned()));
            name.filter(|_| is_executable).map_or(Ok(()), |name| add(&name, &mut entry))?;
        }
    } else {
        add(program.binary(), &mut bundle::read(from)?)?;
    }
    let main = dir.join(program.binary());
    if !staged.iter().any(|file| file.path == main) {
        return Err(match is_free(&main) {
            true => problem!(InvalidArchive, "the download has no {}", program.binary()),
            false => problem!(
                Conflict,
                "{} is in the way, and kubetide did not put it there",
                main.display()
            )
            .next("move it away, then run the same command again"),
        });
    }
    update(|record| {
        record.programs.insert(*program, None);
        staged.iter().for_each(|file| record.claim(&file.path, file.stamp.clone()));
    })?;
    staged.into_iter().try_for_each(|file| file.draft.commit(0o755))?;
    update(|record| drop(record.programs.insert(*program, Some(version.clone()))))
}
