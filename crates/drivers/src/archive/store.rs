//! Archives where they are kept, with their metadata: in a directory, or in a bucket.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use futures::{StreamExt, TryStreamExt, stream};
use kubetide_core::backup::{Listing, Metadata, Packing};
use kubetide_core::config::location::Location;
use kubetide_core::state::prepared::Stamp;
use kubetide_core::{Fact, Problem, problem, state};

use super::tar_reader::{corrupt, truncated};
use super::write::{PRIVATE, create_private};
use crate::bucket::Client;
use crate::download::Report;
use crate::files::{self, failed};
use crate::{crypto, delete, mounts};

const AT_ONCE: usize = 8;

pub struct Store {
    dir: PathBuf,
    bucket: Option<Client>,
}

/// Whether the place is on another machine.
pub fn is_remote(place: &Location) -> bool {
    let Some(path) = place.as_local() else { return true };
    let path = path.ancestors().find_map(|it| it.canonicalize().ok()).unwrap_or_default();
    let table = mounts::table().unwrap_or_default();
    let above = table.iter().filter(|mount| path.starts_with(&mount.point));
    above
        .max_by_key(|mount| mount.point.components().count())
        .is_some_and(|mount| mount.is_remote())
}

impl Store {
    pub fn at(dir: &Location) -> Result<Self, Problem> {
        Ok(Self {
            dir: dir.path.clone(),
            bucket: dir.bucket.as_deref().map(Client::new).transpose()?,
        })
    }

    /// Of the files with these names.
    pub async fn sizes(
        &self,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<BTreeMap<String, u64>, Problem> {
        let mut found = match &self.bucket {
            Some(bucket) => bucket.list(&self.dir).await?,
            None => {
                let entry = |path: PathBuf| {
                    let name = path.file_name()?.to_string_lossy().into_owned();
                    is_wanted(&name)
                        .then(|| (name, path.symlink_metadata().map_or(0, |it| it.len())))
                };
                files::list(&self.dir)?.into_iter().flatten().filter_map(entry).collect()
            }
        };
        found.retain(|name, _| is_wanted(name));
        Ok(found)
    }

    pub async fn list(&self, is_wanted: impl Fn(&str) -> bool) -> Result<Listing, Problem> {
        let describe = async |(name, size): (String, u64)| {
            let metadata = match self.metadata(&name).await? {
                Fact::Known(Metadata { stored: Some(stored), .. }) if stored.size != size => {
                    Fact::Unknown(format!("it has {size} bytes, and had {}", stored.size))
                }
                other => other,
            };
            Ok((name, metadata))
        };
        stream::iter(self.sizes(is_wanted).await?)
            .map(describe)
            .buffered(AT_ONCE)
            .try_collect()
            .await
    }

    pub async fn describe(&self, name: &str) -> Result<Fact<Metadata>, Problem> {
        Ok(self.list(|it| it == name).await?.remove(name).unwrap_or(Fact::Absent))
    }

    fn has_metadata_beside(&self, name: &str) -> bool {
        self.bucket.is_some() || Packing::of(name).is_encrypted
    }

    fn beside(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}{}", Metadata::ENDING))
    }

    /// Only a bucket that cannot be asked is an error.
    async fn metadata(&self, name: &str) -> Result<Fact<Metadata>, Problem> {
        let (path, beside) = (self.dir.join(name), self.beside(name));
        let text = match &self.bucket {
            None if path.is_symlink() => return Ok(Fact::Unknown("it is a symlink".into())),
            None if !self.has_metadata_beside(name) => {
                let named = format!("{}: ", path.display());
                let index = super::read_index(&path)
                    .map_err(|it| it.summary.trim_start_matches(&named).to_owned());
                return Ok(Fact::from_result(index).map(|index| Metadata::of(&index)));
            }
            None => files::read(&beside).ok(),
            Some(bucket) => {
                let mut bytes = Vec::new();
                match bucket.download(&beside, &mut bytes, &|_| ()).await {
                    Err(problem) if problem.code == kubetide_core::Code::NotFound => None,
                    other => other.map(|_| String::from_utf8(bytes).ok())?,
                }
            }
        };
        let metadata = text.and_then(|text| state::decode(name, &text).ok());
        Ok(metadata.map_or_else(
            || Fact::Unknown(format!("its {} file is missing or damaged", Metadata::ENDING)),
            Fact::Known,
        ))
    }

    /// `file` has been verified.
    pub async fn put(
        &self,
        file: &Path,
        name: &str,
        mut metadata: Metadata,
        report: Report<'_>,
    ) -> Result<(), Problem> {
        let (path, beside) = (self.dir.join(name), self.beside(name));
        metadata.stored =
            self.has_metadata_beside(name).then(|| crypto::measure(file)).transpose()?;
        let Some(bucket) = &self.bucket else {
            if file.starts_with(&self.dir) {
                fs::rename(file, &path).map_err(failed("write", &path))?;
            } else {
                let (draft, mut source) = (
                    files::Draft::new(&path)?,
                    fs::File::open(file).map_err(failed("read", file))?,
                );
                io::copy(&mut source, &mut draft.file()).map_err(failed("write", &path))?;
                draft.commit(PRIVATE)?;
            }
            return Ok(match metadata.stored {
                Some(_) => files::write(&beside, state::encode(&metadata)?, PRIVATE),
                None => files::sync_dir(&self.dir),
            }?);
        };
        bucket.upload(file, &path, report).await?;
        let found = bucket.download(&path, io::sink(), report).await;
        if found.as_ref().ok() != metadata.stored.as_ref() {
            // Without its metadata it counts for nothing, even if it cannot be deleted.
            let _ = bucket.delete(&path).await;
        }
        let found = found?;
        if let Some(sent) = metadata.stored.as_ref().filter(|sent| **sent != found) {
            return Err(problem!(
                ChecksumMismatch,
                "the bucket returns other bytes than were uploaded"
            )
            .detail(format!("{} bytes went up, and {} came back", sent.size, found.size))
            .next("check the server, and any proxy in front of it"));
        }
        bucket.put(&beside, state::encode(&metadata)?).await
    }

    /// Returns the archive's path on this machine, which for a bucket's is `spare`, and whether it
    /// had a checksum to be compared with.
    pub async fn fetch(
        &self,
        name: &str,
        spare: &Path,
        report: Report<'_>,
    ) -> Result<(PathBuf, bool), Problem> {
        let path = self.dir.join(name);
        let expected = self.metadata(name).await?.known().and_then(|it| it.stored.clone());
        let (path, found) = match &self.bucket {
            Some(bucket) => {
                let file = create_private(spare).map_err(failed("write", spare))?;
                (spare.to_owned(), Some(bucket.download(&path, file, report).await?))
            }
            None => (path.clone(), expected.as_ref().map(|_| crypto::measure(&path)).transpose()?),
        };
        match expected.zip(found) {
            Some((Stamp { size, .. }, found)) if found.size < size => Err(truncated()),
            Some((expected, found)) if found != expected => {
                Err(corrupt("it does not match its SHA-256"))
            }
            compared => Ok((path, compared.is_some())),
        }
    }

    pub async fn delete(&self, name: &str) -> Result<(), Problem> {
        let beside = self.has_metadata_beside(name).then(|| self.beside(name));
        for path in [self.dir.join(name)].iter().chain(&beside) {
            match &self.bucket {
                Some(bucket) => bucket.delete(path).await?,
                None => delete::remove(path)?,
            }
        }
        Ok(())
    }
}
