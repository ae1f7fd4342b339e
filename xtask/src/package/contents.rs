//! The files of a package, and where they go.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::run;
use crate::workspace::{self, Programs, cargo};

/// The places on which systems disagree.
pub struct Layout {
    pub zsh_completion: &'static str,
    pub licence: &'static str,
}

pub const COMMON: Layout = Layout {
    zsh_completion: "share/zsh/site-functions/_kubetide",
    licence: "share/licenses/kubetide/LICENSE",
};

pub struct Contents {
    binary: PathBuf,
    completions: PathBuf,
    pages: Vec<PathBuf>,
}

impl Contents {
    /// The manual comes from a program of its own, as `binary` may be for another machine.
    pub fn gather(programs: &Programs, binary: &Path, work: &Path) -> Result<Self> {
        let (man, completions) = (work.join("man"), work.join("completions"));
        run(&mut cargo("build --workspace --example manual --locked"))?;
        run(programs.command("examples/manual").args([&man, &completions]))?;
        run(Command::new("gzip").args(["--best", "--no-name", "--recursive"]).arg(&man))?;
        let pages = fs::read_dir(man)?.map(|page| Ok(page?.path())).collect::<Result<_>>()?;
        Ok(Self { binary: binary.into(), completions, pages })
    }

    /// Puts every file below `root/prefix`, and returns their size in bytes.
    pub fn install(&self, root: &Path, prefix: &str, layout: &Layout) -> Result<u64> {
        let source = workspace::root();
        let completion = |name| self.completions.join(name);
        let mut data = vec![
            (source.join("LICENSE"), PathBuf::from(layout.licence)),
            (source.join("packaging/alerts.yaml"), "share/kubetide/alerts.yaml".into()),
            (completion("kubetide.bash"), "share/bash-completion/completions/kubetide".into()),
            (completion("kubetide.fish"), "share/fish/vendor_completions.d/kubetide.fish".into()),
            (completion("_kubetide"), layout.zsh_completion.into()),
        ];

        for page in &self.pages {
            let name = page.file_name().context("a manual page has no name")?;
            data.push((page.clone(), Path::new("share/man/man1").join(name)));
        }

        let prefix = Path::new(prefix);
        let mut size = put(root, &prefix.join("bin/kubetide"), &read(&self.binary)?, 0o755)?;
        for (from, place) in data {
            size += put(root, &prefix.join(place), &read(&from)?, 0o644)?;
        }
        Ok(size)
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Writes a file below `root` and returns its size. The umask decides no mode, nor a directory's.
pub fn put(root: &Path, place: &Path, bytes: &[u8], mode: u32) -> Result<u64> {
    let path = root.join(place);
    let write = || {
        for directory in
            path.ancestors().skip(1).take_while(|directory| directory.starts_with(root))
        {
            fs::create_dir_all(directory)?;
            fs::set_permissions(directory, Permissions::from_mode(0o755))?;
        }
        fs::write(&path, bytes)?;
        fs::set_permissions(&path, Permissions::from_mode(mode))
    };
    write().with_context(|| format!("cannot write {}", path.display()))?;
    Ok(bytes.len() as u64)
}
