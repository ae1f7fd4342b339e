//! Directories that are built once for each recipe.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::home;

/// The directory for `recipe`. It gets its name only when it is whole.
pub(super) fn entry(
    cache: &Path,
    name: &str,
    recipe: &str,
    build: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let key = format!("{name}-{}", &home::sha256(recipe)[..12]);
    let finished = cache.join(&key);
    let _turn = home::lock(&cache.join(format!("{key}.lock")))?;
    if finished.exists() {
        return Ok(finished);
    }
    let prefix = format!("{key}.partial-");
    for old in home::entries(cache).iter().filter(|p| home::file_name(p).starts_with(&prefix)) {
        // A killed build's children may still write there, which is why each try has a new name.
        if let Err(error) = home::remove_tree(old) {
            eprintln!("lab: going on after {error:#}");
        }
    }
    eprintln!("lab: building {}", finished.display());
    let partial = tempfile::Builder::new().prefix(&prefix).tempdir_in(cache)?.keep();
    build(&partial).with_context(|| format!("cannot build {name}"))?;
    fs::rename(&partial, &finished)?;
    Ok(finished)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use anyhow::bail;

    use super::*;

    #[test]
    fn each_recipe_is_built_once_and_a_failed_build_is_not_used() {
        let cache = tempfile::tempdir().unwrap();
        let failed = entry(cache.path(), "x", "one", |out| {
            home::write(&out.join("half"), "")?;
            bail!("interrupted")
        });
        assert!(failed.is_err());

        let builds = AtomicU32::new(0);
        let get = |recipe| {
            let build = |out: &Path| {
                builds.fetch_add(1, Ordering::SeqCst);
                home::write(&out.join("whole"), recipe)
            };
            entry(cache.path(), "x", recipe, build).unwrap()
        };
        std::thread::scope(|threads| {
            for _ in 0..4 {
                threads.spawn(|| get("one"));
            }
        });
        assert_eq!(home::entries(&get("one")), [get("one").join("whole")]);
        assert_eq!(builds.load(Ordering::SeqCst), 1);
        assert_eq!(home::read(&get("two").join("whole")).unwrap(), "two");
        assert!(!format!("{:?}", home::entries(cache.path())).contains("partial"));
    }
}
