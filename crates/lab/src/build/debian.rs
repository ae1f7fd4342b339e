//! Packages of any Debian suite, unpacked and never installed: this machine's apt state stays as it is.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::command::{DOWNLOAD_DEADLINE, checked, checked_with};
use crate::home;

/// Unpacks `packages` into `out`, with those of their dependencies that `base` lacks. `base` is the
/// hosts' Debian system, which also gives the mirror and the keys.
pub(super) fn unpack(base: &Path, suite: &str, packages: &[&str], out: &Path) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let state = scratch.path();
    for directory in ["lists/partial", "archives/partial", "none"] {
        fs::create_dir_all(state.join(directory))?;
    }
    let sources = home::read(&base.join("etc/apt/sources.list"))?;
    let mirror = sources.split_whitespace().nth(1).context("debootstrap named no mirror")?;
    let keyring = base.join("usr/share/keyrings/debian-archive-keyring.gpg");
    let source = format!("deb [signed-by={}] {mirror} {suite} main\n", keyring.display());
    home::write(&state.join("sources.list"), source)?;
    fs::copy(base.join("var/lib/dpkg/status"), state.join("status"))?;

    let apt = |verb: &str, arguments: &[&str]| {
        let mut apt = Command::new("apt-get");
        for (option, name) in [
            ("Etc::SourceList", "sources.list"),
            ("Etc::SourceParts", "none"),
            ("Etc::PreferencesParts", "none"),
            ("State", ""),
            ("State::Lists", "lists"),
            ("State::Status", "status"),
            ("Cache", ""),
        ] {
            apt.arg(format!("-oDir::{option}={}", state.join(name).display()));
        }
        // apt's own user cannot enter the lab's home.
        apt.args([
            "-oAPT::Sandbox::User=root",
            "-oAcquire::Languages=none",
            "-oAcquire::Retries=3",
        ]);
        checked_with(apt.args(["-qq", verb]).args(arguments), b"", DOWNLOAD_DEADLINE)
    };
    apt("update", &["--error-on=any"])?;
    apt("install", &[&["--yes", "--download-only", "--no-install-recommends"], packages].concat())?;

    fs::create_dir_all(out)?;
    let archives = home::entries(&state.join("archives"));
    for archive in archives.iter().filter(|path| path.extension().is_some_and(|it| it == "deb")) {
        // tar replaces a file and never writes into it, so `out` may be made of hard links.
        let script = r#"dpkg-deb --fsys-tarfile "$1" | tar -x --keep-directory-symlink -C "$2""#;
        checked(
            Command::new("bash").args(["-o", "pipefail", "-c", script, "-"]).arg(archive).arg(out),
        )?;
    }
    Ok(())
}
