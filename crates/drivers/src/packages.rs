//! Which package owns a file, by the dpkg and rpm databases.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kubetide_core::{Problem, problem};

use crate::files::{self, FileError, failed, optional, parent};
use crate::program::{self, ProgramError};

const DPKG_LISTS: &str = "/var/lib/dpkg/info";
const RPM_DATABASES: [&str; 3] = ["/usr/lib/sysimage/rpm", "/var/lib/rpm", "/usr/share/rpm"];
const RPM_FILES: [&str; 3] = ["rpmdb.sqlite", "Packages", "Packages.db"];
/// A query waits for a running transaction's lock.
const RPM_LIMIT: Duration = Duration::from_secs(30);

/// The package of each path that has one. A path need not exist, and may lie in a directory that its
/// package knows by another name.
pub async fn owners(paths: &[PathBuf]) -> Result<BTreeMap<PathBuf, String>, Problem> {
    let mut owners = from_dpkg(paths)?;
    // rpm creates a database where it finds none, so it is only asked about one that exists.
    let database = (RPM_DATABASES.iter())
        .find(|dir| RPM_FILES.iter().any(|file| Path::new(dir).join(file).exists()));
    if let Some(database) = database {
        for path in paths {
            if !owners.contains_key(path) {
                owners.extend(from_rpm(database, path).await?.map(|name| (path.clone(), name)));
            }
        }
    }
    Ok(owners)
}

/// Reads the lists directly: `dpkg-query --search` would take a file's name for a pattern.
fn from_dpkg(paths: &[PathBuf]) -> Result<BTreeMap<PathBuf, String>, FileError> {
    let mut owners = BTreeMap::new();
    if paths.is_empty() {
        return Ok(owners);
    }
    let names: Vec<_> =
        paths.iter().map(|path| path.file_name().unwrap_or_default().as_bytes()).collect();
    for list in files::list(Path::new(DPKG_LISTS))?.unwrap_or_default() {
        if list.extension().is_none_or(|extension| extension != "list") {
            continue;
        }
        let content = optional(fs::read(&list)).map_err(failed("read", &list))?.unwrap_or_default();
        for line in String::from_utf8_lossy(&content).lines() {
            let name = line.rsplit('/').next().unwrap_or_default().as_bytes();
            for (path, _) in paths.iter().zip(&names).filter(|(_, wanted)| **wanted == name) {
                if in_same_dir(path, Path::new(line)) {
                    let stem = list.file_stem().unwrap_or_default().to_string_lossy();
                    let package = stem.split(':').next().unwrap_or_default();
                    owners.insert(path.clone(), package.to_owned());
                }
            }
        }
    }
    Ok(owners)
}

fn in_same_dir(one: &Path, other: &Path) -> bool {
    let real = |path| fs::canonicalize(parent(path)).ok();
    one == other || real(one).is_some_and(|directory| Some(directory) == real(other))
}

async fn from_rpm(database: &str, path: &Path) -> Result<Option<String>, Problem> {
    let path = path.to_string_lossy();
    let argv = ["rpm", "--dbpath", database, "--queryformat", "%{NAME}\\n", "-qf", "--", &path];
    match program::run(&argv, "", RPM_LIMIT).await {
        Ok(names) => Ok(names.lines().next().map(str::to_owned)),
        // With a broken database it also says "not owned", after an error of its own.
        Err(ProgramError::Failed { stdout, message, .. })
            if (stdout.contains("is not owned") && !message.contains("error"))
                || message == format!("error: file {path}: No such file or directory") =>
        {
            Ok(None)
        }
        Err(error) => Err(problem!(CommandFailed, "cannot ask the rpm database: {error}")),
    }
}
