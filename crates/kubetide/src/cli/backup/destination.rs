//! What the argument of `backup` stands for.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use kubetide_core::backup::Packing;
use kubetide_core::config::location::Location;
use kubetide_core::config::maintenance::BackupSettings;
use kubetide_core::planner::backup::Destination;
use kubetide_core::{Problem, problem};
use kubetide_drivers::files;

/// For a command that reads archives. Without an argument it is where the backups go.
pub fn locate(typed: Option<&Path>, settings: &BackupSettings) -> Result<Location, Problem> {
    let Some(typed) = typed else { return Ok(settings.directory()) };
    let place = typed.to_string_lossy().parse::<Location>().map_err(|it| it.of("the URL"))?;
    if place.bucket.is_some() {
        return Ok(place.served_by(&settings.server));
    }
    if looks_remote(typed) && !typed.exists() {
        let problem = problem!(
            Usage,
            "{} looks like a place on another machine, and the only such place is s3://BUCKET/PATH",
            typed.display()
        );
        return Err(problem.next(
            "copy the archive, or mount that place; if a local name is meant, start it with ./",
        ));
    }
    let path = std::path::absolute(typed)
        .map_err(|error| problem!(Io, "cannot find {}: {error}", typed.display()))?;
    Ok(Location::local(PathBuf::from_iter(path.components())))
}

pub fn choose(
    typed: Option<&Path>,
    keep: Option<NonZeroUsize>,
    settings: &BackupSettings,
) -> Result<Destination, Problem> {
    let mut place = locate(typed, settings)?;
    let is_dir = typed.is_none_or(|it| it.as_os_str().as_encoded_bytes().ends_with(b"/"))
        || place.as_local().map_or(!Packing::fits(&place.name()), Path::is_dir);
    if place.bucket.is_none() {
        place.path = resolve(&place.path, is_dir)?;
    }
    match keep {
        _ if is_dir => Ok(Destination::Directory { dir: place, keep }),
        None => Ok(Destination::File(place)),
        Some(_) => Err(problem!(Usage, "--keep needs a directory, and {place} is not one")
            .next("name a directory; with a trailing /, it is created if it is missing")),
    }
}

/// Follows the symlinks in its directories.
fn resolve(path: &Path, is_dir: bool) -> Result<PathBuf, Problem> {
    let mut directories = path.ancestors().skip(usize::from(!is_dir));
    if let Some(other) = directories.find(|it| it.exists() && !it.is_dir()) {
        return Err(problem!(Usage, "{} is not a directory", other.display()));
    }
    let resolved = |dir: &Path| Ok::<_, Problem>(files::resolve(dir)?.unwrap_or(dir.to_owned()));
    match path.parent().zip(path.file_name()).filter(|_| !is_dir) {
        Some((dir, name)) => Ok(resolved(dir)?.join(name)),
        None => resolved(path),
    }
}

/// A URL, or scp's `host:path`. A plain file's name may have a colon too, as in a time.
fn looks_remote(file: &Path) -> bool {
    let text = file.to_string_lossy();
    let (first, is_dir) = text.split_once('/').map_or((&*text, false), |(first, _)| (first, true));
    first
        .split_once(':')
        .is_some_and(|(host, rest)| is_dir || rest.is_empty() || host.contains('@'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn destination(typed: impl AsRef<Path>, keep: usize) -> Result<Destination, Problem> {
        choose(Some(typed.as_ref()), NonZeroUsize::new(keep), &BackupSettings::default())
    }

    #[test]
    fn a_dir_is_one_that_exists_or_ends_in_a_slash() {
        let top = tempfile::tempdir().unwrap();
        let top = top.path().canonicalize().unwrap();
        std::fs::write(top.join("note"), "").unwrap();
        let of = |name, keep| destination(top.join(name), keep);
        let directory =
            |name| Ok(Destination::Directory { dir: Location::local(top.join(name)), keep: None });
        assert_eq!((of(".", 0), of("new/", 0)), (directory(""), directory("new")));
        assert_eq!(of("new", 0), Ok(Destination::File(Location::local(top.join("new")))));
        assert!(of("new", 2).unwrap_err().summary.starts_with("--keep needs a directory"));
        for name in ["note/", "note/a.tar"] {
            assert!(of(name, 0).unwrap_err().summary.ends_with("/note is not a directory"));
        }
    }

    #[test]
    fn a_place_on_another_machine_is_not_made_a_local_directory() {
        for remote in [
            "gs://bucket/k8s/",
            "https://h/a.tar",
            "me@nas:/backups",
            "nas:b/",
            "me@nas:a.tar",
            "nas:",
        ] {
            assert!(
                destination(remote, 0).unwrap_err().summary.contains("another machine"),
                "{remote}"
            );
        }
        for local in ["at-12:00.tar", "./nas:/b/", "/mnt/a:b/"] {
            assert!(destination(local, 0).is_ok(), "{local}");
        }
        assert!(matches!(destination("s3://ops/k8s", 2), Ok(Destination::Directory { .. })));
    }
}
