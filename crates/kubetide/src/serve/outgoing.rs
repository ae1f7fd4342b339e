//! A backup on its way to the workstation.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kubetide_core::backup::Metadata;
use kubetide_core::engine::Failure;
use kubetide_core::kube::paths;
use kubetide_core::{Problem, Secret, problem};
use kubetide_drivers::archive::Scratch;
use kubetide_drivers::files;

use crate::output::Progress;

const CHUNK: u64 = 2 << 20;

/// Returns its name, and the file, which has no name on this host any more.
pub async fn take(
    program: &Path,
    name: Option<&str>,
    flags: Vec<String>,
    progress: &Progress,
) -> Result<(String, File), Failure> {
    let dir = Path::new(paths::BACKUP_DIR).join(".for-workstation");
    let _scratch = Scratch::new(dir.clone())?;
    let args =
        [vec!["backup".into(), dir.join(name.unwrap_or_default()).display().to_string()], flags]
            .concat();
    super::command::run(program, &args, &Secret::new(""), progress).await?;
    let mut found = files::list(&dir)?.unwrap_or_default();
    found.sort_by_key(|path| path.to_string_lossy().ends_with(Metadata::ENDING));
    let path = found.first().ok_or_else(|| problem!(Changed, "the backup has disappeared"))?;
    let file = File::open(path)
        .map_err(|error| problem!(Io, "cannot read {}: {error}", path.display()))?;
    Ok((path.file_name().unwrap_or_default().display().to_string(), file))
}

pub fn next_chunk(file: &File) -> Result<Secret, Problem> {
    let mut bytes = Vec::new();
    file.take(CHUNK)
        .read_to_end(&mut bytes)
        .map_err(|error| problem!(Io, "cannot read the backup: {error}"))?;
    Ok(Secret::new(BASE64_STANDARD.encode(bytes)))
}
