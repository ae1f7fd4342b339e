//! The host's users and groups, and who owns a file.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, lchown};
use std::path::Path;
use std::time::Duration;

use kubetide_core::facts::{Accounts, Owner};

use crate::files::{self, FileError, failed, optional};
use crate::program::{self, ProgramError};

const LIMIT: Duration = Duration::from_secs(30);

/// Only local accounts: a directory service may hang, and has none of ours.
pub fn observe() -> Result<Accounts, FileError> {
    let read = |path: &str| {
        let bytes = optional(fs::read(path)).map_err(failed("read", Path::new(path)))?;
        Ok(numbers(&String::from_utf8_lossy(&bytes.unwrap_or_default())))
    };
    Ok(Accounts { users: read("/etc/passwd")?, groups: read("/etc/group")? })
}

fn numbers(table: &str) -> BTreeMap<String, u32> {
    let entry = |line: &str| {
        let mut fields = line.split(':');
        Some((fields.next()?.to_owned(), fields.nth(1)?.parse().ok()?))
    };
    table.lines().filter_map(entry).collect()
}

pub async fn add_group(name: &str) -> Result<(), ProgramError> {
    run(&["groupadd", "--system", name]).await
}

/// Adds a user that cannot log in, with the group of the same name as its primary group.
pub async fn add_user(name: &str, further_group: Option<&str>) -> Result<(), ProgramError> {
    // kubeadm recognizes the accounts as its own only if the group also lists its user.
    let groups = Vec::from_iter([name].into_iter().chain(further_group)).join(",");
    let options =
        ["--system", "--no-create-home", "--shell=/bin/false", "--gid", name, "--groups", &groups];
    run(&[&["useradd"][..], &options, &[name]].concat()).await
}

pub async fn delete_user(name: &str) -> Result<(), ProgramError> {
    run(&["userdel", name]).await
}

pub async fn delete_group(name: &str) -> Result<(), ProgramError> {
    run(&["groupdel", name]).await
}

async fn run(argv: &[&str]) -> Result<(), ProgramError> {
    program::run(argv, "", LIMIT).await.map(drop)
}

pub fn owner(path: &Path) -> Result<Option<Owner>, FileError> {
    let found = optional(fs::metadata(path)).map_err(failed("stat", path))?;
    Ok(found.map(|it| Owner { user: it.uid(), group: it.gid(), mode: it.mode() & 0o777 }))
}

/// A directory's owner changes after its contents', so it shows that the change is complete.
pub fn give(path: &Path, owner: Owner) -> Result<(), FileError> {
    let top = fs::metadata(path).map_err(failed("stat", path))?;
    if top.is_dir() {
        give_contents(path, top.dev(), owner)?;
    }
    fs::set_permissions(path, Permissions::from_mode(owner.mode))
        .and_then(|()| chown(path, Some(owner.user), Some(owner.group)))
        .map_err(failed("change the owner of", path))
}

/// Follows no symlink, and leaves other file systems alone.
fn give_contents(dir: &Path, device: u64, owner: Owner) -> Result<(), FileError> {
    for path in files::list(dir)?.unwrap_or_default() {
        let entry = fs::symlink_metadata(&path).map_err(failed("stat", &path))?;
        if entry.dev() != device {
            continue;
        }
        if entry.is_dir() {
            give_contents(&path, device, owner)?;
        }
        lchown(&path, Some(owner.user), Some(owner.group))
            .map_err(failed("change the owner of", &path))?;
    }
    Ok(())
}
