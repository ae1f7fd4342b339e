//! The mount table, and unmounting without hanging or reaching outside the directory asked for.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use futures::future::join_all;
use kubetide_core::config::UnmountFlag;
use kubetide_core::facts::mount_table::{Mount, parse};
use kubetide_core::{Problem, problem};
use rustix::fs::{Mode, OFlags, open, syncfs};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount};

use crate::files::{FileError, failed};

/// A healthy unmount writes back dirty pages, which can take a while; a hung one never ends.
const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(5);
const SYNC_TIMEOUT: Duration = Duration::from_mins(2);
/// Each pass takes one level of nesting, or of mounts stacked on one point.
const MAX_PASSES: usize = 64;

pub fn table() -> Result<Vec<Mount>, FileError> {
    let path = Path::new("/proc/thread-self/mountinfo");
    Ok(parse(&fs::read(path).map_err(failed("read", path))?))
}

/// Unmounts everything at or below `paths`, children first. What is busy or hung is detached, so
/// that it is out of the way and its users can go on. Returns the mount points that were detached.
pub async fn unmount_all(
    paths: &[PathBuf],
    flags: &[UnmountFlag],
) -> Result<Vec<PathBuf>, Problem> {
    let flags = flags.iter().fold(UnmountFlags::NOFOLLOW, |all, flag| all | kernel_flag(*flag));
    let table = || table().map_err(|error| problem!(Io, "{error}"));
    let paths = with_aliases(paths, &table()?);
    let remaining = || -> Result<Vec<Mount>, Problem> {
        let is_below = |mount: &Mount| paths.iter().any(|path| mount.point.starts_with(path));
        Ok(table()?.into_iter().filter(is_below).collect())
    };
    let mut detached = Vec::new();
    let mut failure = None;
    for _ in 0..MAX_PASSES {
        let before = remaining()?;
        let Some(first) = before.first() else { return Ok(detached) };
        stop_propagation(&before).await?;
        let next = next_to_unmount(&before);
        let results = join_all(next.iter().map(|mount| unmount_or_detach(mount, flags))).await;
        for (mount, result) in next.iter().zip(results) {
            match result {
                Ok(was_detached) => detached.extend(was_detached.then(|| mount.point.clone())),
                Err(cause) => failure = Some(stuck(&mount.point, cause)),
            }
        }
        if remaining()? == before {
            let cause = io::Error::other("it is still mounted");
            return Err(failure.unwrap_or(stuck(&first.point, cause)));
        }
    }
    let cause = io::Error::other("something keeps mounting there");
    Err(stuck(&paths.first().cloned().unwrap_or_default(), cause))
}

/// Writes out what each mount has cached, which an unmount that has to detach would not wait for.
/// Returns those that failed.
pub async fn sync_all(points: &[PathBuf]) -> Vec<(PathBuf, io::Error)> {
    let sync = async |point: &PathBuf| {
        let (probed, synced) = (point.clone(), point.clone());
        let result = async {
            // One whose server is gone gets no more time than its unmount.
            in_thread(UNMOUNT_TIMEOUT, move || rustix::fs::statfs(&probed).map(drop)).await?;
            // Opening a block volume's device would sync the file system of its node instead.
            let flush =
                move || match open(&synced, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()) {
                    Err(Errno::NOTDIR) => Ok(()),
                    opened => syncfs(opened?),
                };
            in_thread(SYNC_TIMEOUT, flush).await
        };
        result.await.err().map(|error| (point.clone(), error))
    };
    join_all(points.iter().map(sync)).await.into_iter().flatten().collect()
}

/// Where a directory is a shared bind mount, each mount in it has an alias in the original directory. The
/// alias pins the same directory, and is not always unmounted with it: see [`stop_propagation`].
fn with_aliases(paths: &[PathBuf], table: &[Mount]) -> Vec<PathBuf> {
    let aliases = |path: &PathBuf| {
        let directory = path.parent()?;
        let holders = table.iter().filter(|mount| directory.starts_with(&mount.point));
        let holder = holders.max_by_key(|mount| mount.point.components().count())?;
        let (group, inside) =
            (holder.peer_group?, holder.root.join(path.strip_prefix(&holder.point).ok()?));
        let peers = table.iter().filter(move |mount| mount.peer_group == Some(group));
        // A peer that shows this very directory is somebody's own mount of it, not an alias.
        Some(peers.filter_map(move |peer| {
            let below = inside.strip_prefix(&peer.root).ok()?;
            below.components().next().map(|_| peer.point.join(below))
        }))
    };
    paths.iter().cloned().chain(paths.iter().filter_map(aliases).flatten()).collect()
}

/// An unmount is repeated under every peer of the parent mount. If that parent is a shared bind
/// mount of someone's directory, unmounting its child would take the original's child too.
async fn stop_propagation(mounts: &[Mount]) -> Result<(), Problem> {
    let is_outermost = |mount: &&Mount| {
        !mounts.iter().any(|other| other.id == mount.parent && other.point != mount.point)
    };
    let has_inner = |mount: &&Mount| {
        mounts.iter().any(|other| other.parent == mount.id && other.point != mount.point)
    };
    for mount in mounts.iter().filter(is_outermost).filter(has_inner) {
        let point = mount.point.clone();
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        if let Err(cause) = in_thread(UNMOUNT_TIMEOUT, move || mount_change(&point, private)).await
        {
            return Err(stuck(&mount.point, cause));
        }
    }
    Ok(())
}

/// The innermost mounts that can be reached by path. One inside a remote file system cannot, as the
/// look-up may hang; it goes when that one is detached. Nor can one that another mount covers.
fn next_to_unmount(mounts: &[Mount]) -> Vec<&Mount> {
    let parent_of = |mount: &Mount| {
        mounts.iter().find(|other| other.id == mount.parent && other.id != mount.id)
    };
    let is_hidden_by = |mount: &Mount, other: &Mount| {
        let mut above = std::iter::successors(parent_of(mount), |mount| parent_of(mount));
        let is_ancestor = above.any(|ancestor| ancestor.id == other.id);
        mount.point != other.point
            && mount.point.starts_with(&other.point)
            && (other.is_remote() || !is_ancestor)
    };
    let nameable: Vec<_> = mounts
        .iter()
        .filter(|mount| !mounts.iter().any(|other| is_hidden_by(mount, other)))
        .collect();
    let is_innermost = |mount: &&Mount| !nameable.iter().any(|other| other.parent == mount.id);
    nameable.iter().copied().filter(is_innermost).collect()
}

/// Says whether it had to be detached.
async fn unmount_or_detach(mount: &Mount, flags: UnmountFlags) -> io::Result<bool> {
    let attempt = async |flags| {
        let point = mount.point.clone();
        in_thread(UNMOUNT_TIMEOUT, move || match unmount(&point, flags) {
            // It was already unmounted by propagation from a peer.
            Err(Errno::INVAL | Errno::NOENT) => Ok(()),
            other => other,
        })
        .await
    };
    let is_mounted =
        || table().map_or(true, |table| table.iter().any(|other| other.id == mount.id));
    if attempt(flags).await.is_ok() && !is_mounted() {
        return Ok(false);
    }
    attempt(UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).await.map(|()| true)
}

/// A plain thread, which unlike tokio's blocking pool is not waited for at exit if it never returns.
async fn in_thread(
    limit: Duration,
    call: impl FnOnce() -> rustix::io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().spawn(move || sender.send(call()))?;
    match tokio::time::timeout(limit, receiver).await {
        Ok(Ok(result)) => Ok(result?),
        _ => Err(io::Error::new(io::ErrorKind::TimedOut, "its file system does not answer")),
    }
}

fn stuck(point: &Path, cause: io::Error) -> Problem {
    problem!(Io, "cannot unmount {}: {cause}", point.display())
}

fn kernel_flag(flag: UnmountFlag) -> UnmountFlags {
    match flag {
        UnmountFlag::Force => UnmountFlags::FORCE,
        UnmountFlag::Detach => UnmountFlags::DETACH,
        UnmountFlag::Expire => UnmountFlags::EXPIRE,
        UnmountFlag::NoFollow => UnmountFlags::NOFOLLOW,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_nameable_mounts_go_first() {
        let mounts = parse(
            b"10 1 0:1 / /k/a\\040b rw shared:1 - tmpfs tmpfs rw\n\
              11 10 0:2 / /k/a\\040b/inner rw - tmpfs tmpfs rw\n\
              12 1 0:3 / /k/nfs rw - nfs4 server:/ rw\n\
              13 12 0:4 / /k/nfs/inner rw - tmpfs tmpfs rw\n\
              14 1 0:5 / /k/cover/hidden rw - tmpfs tmpfs rw\n\
              15 1 0:6 / /k/cover rw - tmpfs tmpfs rw\n\
              16 15 0:7 / /k/cover rw - tmpfs tmpfs rw\n",
        );
        assert_eq!(mounts[0].point, Path::new("/k/a b"));
        let next: Vec<_> = next_to_unmount(&mounts).iter().map(|mount| mount.id).collect();
        assert_eq!(next, [11, 12, 16]);
    }
}
