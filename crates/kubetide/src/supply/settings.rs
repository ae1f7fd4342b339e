//! Reading the files that the settings for backups name.

use std::path::Path;

use kubetide_core::Problem;
use kubetide_core::config::ClusterFile;
use kubetide_core::config::ConfigFile;
use kubetide_core::config::location::BucketAccess;
use kubetide_core::config::maintenance::{BucketFiles, Maintenance};
use kubetide_drivers::archive::encryption;
use kubetide_drivers::pki;

use super::sources::text_of;

/// The settings of a configuration that was read from `path`.
pub fn in_file(file: &ConfigFile, path: &Path) -> Result<Maintenance, Problem> {
    let (settings, files) = Maintenance::in_file(file, path.parent().unwrap_or(Path::new("")))?;
    complete(settings, &files)
}

pub fn of_cluster_file(file: &ClusterFile) -> Result<Maintenance, Problem> {
    complete(file.maintenance.clone(), &file.bucket_files)
}

fn complete(
    settings: Maintenance,
    BucketFiles { ca, credentials }: &BucketFiles,
) -> Result<Maintenance, Problem> {
    encryption::check(&settings.backup.recipients)
        .map_err(|problem| problem.of("backup.recipients"))?;
    let ca = ca.as_deref().map(|path| {
        let pem = text_of(path)?;
        pki::certificates(&pem).map(|_| pem).map_err(|problem| problem.of(path.display()))
    });
    let key = credentials
        .as_deref()
        .map(|path| text_of(path)?.parse().map_err(|it: Problem| it.of(path.display())));
    Ok(settings.with_access(BucketAccess { ca: ca.transpose()?, key: key.transpose()? }))
}
