//! Getting at a backup that is encrypted, or in a bucket.

use std::path::{Path, PathBuf};

use kubetide_core::backup::Entry;
use kubetide_core::backup::{self, Packing};
use kubetide_core::bundle::{Content, Located, Part};
use kubetide_core::config::ClusterFile;
use kubetide_core::config::location::Location;
use kubetide_core::fleet::HostFile;
use kubetide_core::planner::apply::restore::{Restore, shared_entries};
use kubetide_core::state::prepared::Stamp;
use kubetide_core::{Problem, problem};
use kubetide_drivers::archive::Scratch;
use kubetide_drivers::archive::encryption::{self, Identities};
use kubetide_drivers::archive::store::Store;
use kubetide_drivers::{archive, crypto};
use kubetide_drivers::{delete, machine};

use super::Supply;
use crate::execute::in_background;
use crate::observe;
use crate::output::{Activity, Progress};

/// An archive on this machine. Any copy that was made of it goes with this.
pub struct Fetched {
    pub origin: Location,
    pub path: PathBuf,
    /// It matches the checksum that was stored beside it.
    pub is_intact: bool,
    pub is_encrypted: bool,
    _scratch: Option<Scratch>,
}

impl Fetched {
    /// The path of the archive, unless it needs a key that was not given.
    pub fn readable(&self) -> Result<&Path, Problem> {
        if self.is_encrypted {
            return Err(problem!(Usage, "{} is encrypted", self.origin)
                .next("pass a private key as --identity"));
        }
        Ok(&self.path)
    }

    /// Checks it, makes the file's endpoint fit the new hosts, and has the supply send it.
    pub fn for_apply(
        &self,
        file: &mut ClusterFile,
        supply: &mut Supply,
    ) -> Result<Restore, Problem> {
        let path = self.readable()?;
        let spec = observe::recovery::restore::spec_as_taken(path)
            .map_err(|problem| self.explain(problem))?;
        let index = spec.archive.index;
        let read = |(place, entry): (&Path, &Entry)| {
            let mut file = HostFile::new(place.into(), entry.mode, &archive::read(path, entry)?);
            file.owner.clone_from(&entry.owner);
            Ok::<_, Problem>(file)
        };
        let restore = Restore {
            files: shared_entries(&index).map(read).collect::<Result<_, _>>()?,
            index: index.clone(),
        };
        file.leave_endpoint(
            &spec.endpoint,
            &Vec::from_iter(restore.members().filter_map(|it| it.address())),
        );
        let Stamp { size, sha256 } = crypto::measure(path)?;
        supply.checked.get_mut().push(Located {
            part: Part { content: Content::Backup, size, sha256 },
            path: path.into(),
            offset: 0,
        });
        Ok(restore)
    }

    /// Names the archive in place of its copy.
    pub fn explain(&self, problem: Problem) -> Problem {
        Problem {
            summary: problem
                .summary
                .replace(&self.path.display().to_string(), &self.origin.to_string()),
            ..problem
        }
    }
}

/// A directory stands for its newest archive. `command` keeps the copies of two commands apart.
pub async fn fetch(
    place: &Location,
    identity: Option<&Path>,
    command: &str,
    progress: &Progress,
) -> Result<Fetched, Problem> {
    let identities = identity.map(Identities::read).transpose()?;
    let origin = choose(place).await?;
    if let Some(path) = origin.as_local().filter(|path| !encryption::is_encrypted(path)) {
        return Ok(Fetched {
            path: path.into(),
            origin,
            is_intact: false,
            is_encrypted: false,
            _scratch: None,
        });
    }
    let work = async |activity: &Activity<'_>| {
        // Not in /tmp, which is often memory. The fixed name lets the next run reclaim it.
        let scratch =
            Scratch::new(format!("/var/tmp/kubetide-{command}-{}", machine::user_id()).into())?;
        let (download, plain, report) =
            (scratch.encrypted(), scratch.archive(), |so_far: &str| activity.waiting(so_far));
        let (mut path, is_intact) =
            Store::at(&origin.parent())?.fetch(&origin.name(), &download, &report).await?;
        if let Some(identities) = identities.filter(|_| encryption::is_encrypted(&path)) {
            path = in_background(move || {
                encryption::decrypt(&path, &identities, &plain)?;
                Ok(delete::remove(&download).map(|()| plain)?)
            })
            .await?;
        }
        let is_encrypted = encryption::is_encrypted(&path);
        Ok(Fetched {
            origin: origin.clone(),
            path,
            is_intact,
            is_encrypted,
            _scratch: Some(scratch),
        })
    };
    let fetched = progress.step("fetch-backup", "check", format!("read {origin}"), work).await;
    fetched.map_err(|it: Problem| if it.summary.starts_with("it ") { it.of(&origin) } else { it })
}

async fn choose(place: &Location) -> Result<Location, Problem> {
    if !place.as_local().map_or(!Packing::fits(&place.name()), Path::is_dir) {
        return Ok(place.clone());
    }
    let found = Store::at(place)?.list(Packing::fits).await?;
    Ok(place.join(backup::newest(&found).map_err(|problem| problem.of(place))?))
}
