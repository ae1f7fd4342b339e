//! The files of CNI plugins and pod networks.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use kubetide_core::network::cni::{self, Attachment, Network};
use kubetide_core::network::{CacheEntry, CniFile, Lease, LeaseDir, StateDir, known};
use kubetide_core::{Fact, Problem};

use super::{all, changed};
use crate::files::{self, FileError, failed, optional, parent, sync_dir};
use crate::{delete, packages};

/// libcni's, which containerd, CRI-O and podman share; its older place; and that of Multus, for
/// the networks that it delegates to.
const CACHES: [&str; 3] =
    ["/var/lib/cni/results", "/var/lib/cni/cache/results", "/var/lib/cni/multus/results"];
const LEASES: &str = "/var/lib/cni/networks";
const BPF_ROOT: &str = "/sys/fs/bpf";

pub async fn files_and_dirs(dirs: &[PathBuf]) -> (Fact<Vec<CniFile>>, Fact<Vec<StateDir>>) {
    let (mut configs, directories) = (configs(dirs), state_dirs());
    let names = configs.iter().flatten().flat_map(|file| [file.path.clone(), file.original_path()]);
    let paths: BTreeSet<_> = names.chain(directories.iter().flatten().cloned()).collect();
    let owners = packages::owners(&Vec::from_iter(paths)).await;
    let package = |paths: &[&PathBuf]| {
        let found = owners.as_ref().map(|owners| paths.iter().find_map(|path| owners.get(*path)));
        Fact::from_lookup(found).map(String::clone)
    };
    for file in configs.iter_mut().flatten() {
        file.package = package(&[&file.path, &file.original_path()]);
    }
    let directory = |path| StateDir { package: package(&[&path]), path };
    let directories = directories.map(|paths| paths.into_iter().map(directory).collect());
    (Fact::from_result(configs), Fact::from_result(directories))
}

fn configs(dirs: &[PathBuf]) -> Result<Vec<CniFile>, FileError> {
    let mut seen = BTreeSet::new();
    let mut found = Vec::new();
    for dir in dirs {
        if files::resolve(dir)?.is_some_and(|real| seen.insert(real)) {
            for path in list(dir)? {
                found.push(config(path)?);
            }
        }
    }
    Ok(found)
}

fn config(path: PathBuf) -> Result<CniFile, FileError> {
    let mut file = CniFile { link_target: fs::read_link(&path).ok(), path, ..CniFile::default() };
    if cni::is_config_name(&file.original_path())
        && let Some(content) = read(&file.path)?
    {
        file.digest = Some(cni::digest(&content));
        file.network = Network::parse(&content);
    }
    Ok(file)
}

fn state_dirs() -> Result<Vec<PathBuf>, FileError> {
    let mut found = Vec::new();
    for path in known::POD_NETWORKS.iter().flat_map(|row| row.directories).map(PathBuf::from) {
        // From the listing alone, since the directory may itself be a hung mount.
        if list(parent(&path))?.contains(&path) {
            found.push(path);
        }
    }
    Ok(found)
}

pub fn cache() -> Result<Vec<CacheEntry>, FileError> {
    let mut entries = Vec::new();
    for dir in CACHES {
        for path in list(Path::new(dir))? {
            let attachment =
                read(&path)?.and_then(|content| Attachment::parse(&name(&path), &content));
            entries.extend(attachment.map(|attachment| CacheEntry { path, attachment }));
        }
    }
    Ok(entries)
}

pub fn leases(configs: &[CniFile]) -> Result<Vec<LeaseDir>, FileError> {
    let moved = configs.iter().filter_map(|file| {
        let network = file.network.as_ref()?;
        let path = network.lease_root.as_ref()?.join(&network.name);
        // A name such as `..` must not make some other directory a network's.
        (path.is_absolute() && name(&path) == network.name).then_some(path)
    });
    let paths: BTreeSet<_> = list(Path::new(LEASES))?.into_iter().chain(moved).collect();
    let mut directories = Vec::new();
    for path in paths {
        if fs::symlink_metadata(&path).is_ok_and(|metadata| metadata.is_dir()) {
            let entries = list(&path)?;
            let leases = leases_in(&path)?;
            // `dataDir` may point anywhere, so it must look like host-local's directory.
            let is_host_locals =
                entries.is_empty() || entries.iter().any(|path| is_bookkeeping(path));
            if is_host_locals || !leases.is_empty() {
                directories.push(LeaseDir { network: name(&path), leases, path });
            }
        }
    }
    Ok(directories)
}

fn leases_in(directory: &Path) -> Result<Vec<Lease>, FileError> {
    let mut leases = Vec::new();
    for path in list(directory)? {
        if let Ok(address) = name(&path).parse()
            && let Some(content) = read(&path)?
        {
            let text = String::from_utf8_lossy(&content);
            let container = text.lines().next().unwrap_or_default().trim().to_owned();
            leases.push(Lease { path, address, container });
        }
    }
    Ok(leases)
}

fn is_bookkeeping(path: &Path) -> bool {
    name(path) == "lock" || name(path).starts_with("last_reserved_ip")
}

pub fn bpf_pins() -> Result<Vec<String>, FileError> {
    let root = Path::new(BPF_ROOT);
    let pins = list(root)?.into_iter().chain(list(&root.join("tc/globals"))?);
    Ok(pins.filter_map(|pin| Some(pin.strip_prefix(root).ok()?.display().to_string())).collect())
}

pub fn delete_leases(directory: &Path, planned: &[Lease], whole: bool) -> Result<(), Problem> {
    // host-local holds this lock while it hands out an address. A hung plugin must not hang reset,
    // so a busy lock is an error, and the next run tries again.
    let lock_path = directory.join("lock");
    let lock = optional(File::open(&lock_path)).map_err(failed("open", &lock_path))?;
    if let Some(lock) = &lock {
        lock.try_lock().map_err(failed("lock", &lock_path))?;
    }
    let (ours, others): (Vec<_>, Vec<_>) =
        leases_in(directory)?.into_iter().partition(|lease| planned.contains(lease));
    all(ours.iter().map(|lease| Ok(delete::remove(&lease.path)?)))?;
    if whole {
        if !others.is_empty() {
            return Err(changed(directory.display()));
        }
        for path in list(directory)?.iter().filter(|path| is_bookkeeping(path)) {
            delete::remove(path)?;
        }
        delete::remove_if_empty(directory)?;
    }
    Ok(())
}

pub fn move_aside(file: &CniFile, aside: &Path) -> Result<(), Problem> {
    if !is_still_there(file)? {
        return Ok(());
    }
    files::create_dir(aside, 0o700)?;
    let first = aside.join(file.path.strip_prefix("/").unwrap_or(&file.path));
    // A CNI agent may write its config again, so an earlier copy with other content is kept.
    let mut target = first.clone();
    let mut number = 0;
    while files::exists(&target)? && read(&target)?.map(|c| cni::digest(&c)) != file.digest {
        number += 1;
        target = first.with_added_extension(number.to_string());
    }
    Ok(delete::move_aside(&file.path, &target)?)
}

pub fn restore_name(file: &CniFile) -> Result<(), Problem> {
    if !is_still_there(file)? {
        return Ok(());
    }
    let original = file.original_path();
    if files::exists(&original)? {
        return Err(changed(original.display()));
    }
    fs::rename(&file.path, &original).map_err(failed("rename", &file.path))?;
    Ok(sync_dir(parent(&original))?)
}

fn is_still_there(planned: &CniFile) -> Result<bool, Problem> {
    if !files::exists(&planned.path)? {
        return Ok(false);
    }
    let now = config(planned.path.clone())?;
    if (&now.digest, &now.link_target) != (&planned.digest, &planned.link_target) {
        return Err(changed(planned.path.display()));
    }
    Ok(true)
}

/// A regular file's content. Anything else, such as a pipe that would block, counts as absent.
fn read(path: &Path) -> Result<Option<Vec<u8>>, FileError> {
    match optional(fs::metadata(path)).map_err(failed("stat", path))? {
        Some(metadata) if metadata.is_file() => {
            optional(fs::read(path)).map_err(failed("read", path))
        }
        _ => Ok(None),
    }
}

fn list(dir: &Path) -> Result<Vec<PathBuf>, FileError> {
    Ok(files::list(dir)?.unwrap_or_default())
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
