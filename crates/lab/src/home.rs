//! Where the lab keeps its files, and the few ways in which it handles them.

use std::env;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::command::checked;

/// A directory of the lab's home, made if it is missing.
pub(crate) fn directory(name: &str) -> Result<PathBuf> {
    let home = env::var_os("KUBETIDE_LAB_HOME").unwrap_or_else(|| "/var/tmp/kubetide-lab".into());
    let directory = Path::new(&home).join(name);
    fs::create_dir_all(&directory)
        .with_context(|| format!("cannot create {}", directory.display()))?;
    // Hosts' disks hold setuid programs and cluster keys.
    fs::set_permissions(&directory, Permissions::from_mode(0o700))?;
    Ok(directory.canonicalize()?)
}

/// The program that `KUBETIDE_BIN` names, if it is set.
pub fn binary_under_test() -> Result<Option<PathBuf>> {
    let Some(path) = env::var_os("KUBETIDE_BIN").map(PathBuf::from) else { return Ok(None) };
    ensure!(path.is_file(), "KUBETIDE_BIN is {}, which is not a file", path.display());
    Ok(Some(path.canonicalize()?))
}

/// The `lab` program, which does the steps that need a process of their own.
pub(crate) fn lab_program() -> Result<PathBuf> {
    let this = env::current_exe()?;
    // Cargo puts programs side by side, and tests one directory further down.
    let mut candidates = this.ancestors().skip(1).take(2).map(|directory| directory.join("lab"));
    candidates.find(|path| path.is_file()).with_context(|| {
        format!("no `lab` program near {}; run `cargo build --workspace`", this.display())
    })
}

pub(crate) fn require_root() -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "the lab needs root: it makes namespaces");
    Ok(())
}

/// Names of labs and hosts become parts of paths, links and unit names.
pub(crate) fn check_name(kind: &str, name: &str, longest: usize) -> Result<()> {
    let plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    ensure!(
        name.len() <= longest && name.starts_with(char::is_alphanumeric) && name.chars().all(plain),
        "{name:?} cannot name a {kind}: use up to {longest} letters, digits, '-' and '_'"
    );
    Ok(())
}

pub(crate) fn open_lock(path: &Path) -> Result<File> {
    let file = File::options().create(true).append(true).open(path);
    file.with_context(|| format!("cannot open {}", path.display()))
}

/// Waits for a lock, which lasts until the file is dropped or its process dies.
pub(crate) fn lock(path: &Path) -> Result<File> {
    let file = open_lock(path)?;
    file.lock().with_context(|| format!("cannot lock {}", path.display()))?;
    Ok(file)
}

pub(crate) fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

pub(crate) fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    create_parent(path)?;
    fs::write(path, contents).with_context(|| format!("cannot write {}", path.display()))
}

pub(crate) fn create_parent(path: &Path) -> Result<()> {
    let Some(parent) = path.parent() else { return Ok(()) };
    fs::create_dir_all(parent).with_context(|| format!("cannot create {}", parent.display()))
}

/// The entries of a directory in order; none if it is gone.
pub(crate) fn entries(directory: &Path) -> Vec<PathBuf> {
    let listing = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths: Vec<_> = listing.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

pub(crate) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Lays one tree over another as hard links. Whoever changes a file there must replace it.
pub(crate) fn link_tree(from: &Path, to: &Path) -> Result<()> {
    checked(Command::new("cp").args(["-alT", "--remove-destination"]).arg(from).arg(to)).map(drop)
}

pub(crate) fn remove_tree(path: &Path) -> Result<()> {
    checked(Command::new("rm").args(["-rf", "--one-file-system", "--"]).arg(path)).map(drop)
}

pub(crate) fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}
