//! Replacing a certificate together with its key, so that the two match at every moment. Each file
//! keeps its owner and mode, since a process that is not root may have to read it.

use std::fs;
use std::os::unix::fs::{chown, symlink};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use kubetide_core::Secret;
use kubetide_core::facts::PairPaths;

use crate::files::{self, Draft, FileError, failed, optional, parent, sync_dir};
use crate::{accounts, delete};

const PRIVATE: u32 = 0o600;
const CURRENT: &str = "-current.pem";

/// No system call renames two files at once. So for a moment both names are symlinks through a
/// third, which is switched from the old pair to the new.
pub fn replace_pair(files: &PairPaths, certificate: &str, key: &Secret) -> Result<(), FileError> {
    moves(files, certificate, key.expose()).iter().try_for_each(Move::make)
}

/// For one file that holds both. The kubelet rotates its own only while `NAME-current.pem` is a
/// symlink to a dated file, so that layout is kept.
pub fn replace_combined(path: &Path, contents: &Secret, now: Timestamp) -> Result<(), FileError> {
    let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(CURRENT));
    let Some(stem) = stem else { return write_like(path, contents.expose(), path) };
    let dated = path.with_file_name(format!("{stem}-{}.pem", now.strftime("%Y-%m-%d-%H-%M-%S")));
    write_like(&dated, contents.expose(), path)?;
    link(path, &dated)
}

/// Writes `path` atomically, with the owner and mode of `model`; privately if there is none.
pub fn write_like(path: &Path, contents: &str, model: &Path) -> Result<(), FileError> {
    let owner = accounts::owner(model)?;
    let mut draft = Draft::new(path)?;
    draft.append(contents.as_bytes())?;
    chown(files::draft_of(path), owner.map(|it| it.user), owner.map(|it| it.group))
        .map_err(failed("keep the owner of", path))?;
    draft.commit(owner.map_or(PRIVATE, |owner| owner.mode))
}

/// One atomic change.
enum Move<'a> {
    /// Onto itself, it turns a symlink into a regular file.
    Copy {
        from: &'a Path,
        to: PathBuf,
    },
    Write {
        path: PathBuf,
        contents: &'a str,
        model: &'a Path,
    },
    Link {
        path: PathBuf,
        target: PathBuf,
    },
    Delete(PathBuf),
}

fn moves<'a>(files: &'a PairPaths, certificate: &'a str, key: &'a str) -> Vec<Move<'a>> {
    let name = files.certificate.file_name().unwrap_or_default();
    let stage = files.certificate.with_file_name(format!(".{}.kubetide-pair", name.display()));
    let both = [(&files.certificate, "crt", certificate), (&files.key, "key", key)];
    let settle = || {
        let copies = both.map(|(path, ..)| Move::Copy { from: path, to: path.clone() });
        copies.into_iter().chain([Move::Delete(stage.clone())])
    };
    let switch_to = |side: &str| Move::Link { path: stage.join("now"), target: side.into() };
    // After a kill, the two may still be symlinks into it.
    let mut moves = if stage.exists() { Vec::from_iter(settle()) } else { Vec::new() };
    for (path, name, contents) in both {
        moves.push(Move::Copy { from: path, to: stage.join("old").join(name) });
        moves.push(Move::Write { path: stage.join("new").join(name), contents, model: path });
    }
    moves.push(switch_to("old"));
    moves.extend(both.map(|(path, name, _)| Move::Link {
        path: path.clone(),
        target: stage.join("now").join(name),
    }));
    moves.push(switch_to("new"));
    moves.extend(settle());
    moves
}

impl Move<'_> {
    fn make(&self) -> Result<(), FileError> {
        match self {
            Self::Copy { from, to } => {
                files::read_optional(from)?.map_or(Ok(()), |text| write_like(to, &text, from))
            }
            Self::Write { path, contents, model } => write_like(path, contents, model),
            Self::Link { path, target } => link(path, target),
            Self::Delete(path) => delete::remove(path),
        }
    }
}

/// Relative where it can be, so that it also holds in a container that mounts the directory elsewhere.
fn link(path: &Path, target: &Path) -> Result<(), FileError> {
    let (draft, target) =
        (files::draft_of(path), target.strip_prefix(parent(path)).unwrap_or(target));
    optional(fs::remove_file(&draft))
        .and_then(|_| symlink(target, &draft))
        .and_then(|()| fs::rename(&draft, path))
        .map_err(failed("link", path))?;
    sync_dir(parent(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pair_matches_wherever_two_runs_are_killed_and_a_third_clears_up() {
        let contents = |files: &PairPaths| {
            [&files.certificate, &files.key].map(|path| files::read(path).unwrap())
        };
        for killed_after in 0..=11 {
            let dir = tempfile::tempdir().unwrap();
            let files = PairPaths::new(dir.path(), "server");
            files::write(&files.certificate, "first", 0o644).unwrap();
            files::write(&files.key, "first", 0o640).unwrap();
            for next in ["second", "third"] {
                for step in moves(&files, next, next).iter().take(killed_after) {
                    step.make().unwrap();
                    let [certificate, key] = contents(&files);
                    assert_eq!(certificate, key);
                }
            }
            replace_pair(&files, "certificate", &Secret::new("key")).unwrap();
            assert_eq!(contents(&files), ["certificate", "key"]);
            let left = files::list(dir.path()).unwrap().unwrap();
            let modes = left.iter().map(|path| accounts::owner(path).unwrap().unwrap().mode);
            assert_eq!(Vec::from_iter(modes), [0o644, 0o640]);
            assert!(!left.iter().any(|path| path.is_symlink()));
        }
    }

    #[test]
    fn the_kubelets_file_stays_a_link_to_a_dated_one() {
        let dir = tempfile::tempdir().unwrap();
        let current = dir.path().join("kubelet-client-current.pem");
        replace_combined(&current, &Secret::new("both"), Timestamp::UNIX_EPOCH).unwrap();
        let target = fs::read_link(&current).unwrap();
        assert_eq!(target, Path::new("kubelet-client-1970-01-01-00-00-00.pem"));
        assert_eq!(accounts::owner(&current).unwrap().unwrap().mode, PRIVATE);
    }
}
