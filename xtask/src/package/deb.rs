//! The package for Debian and Ubuntu.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::contents::{Layout, put};
use super::{Job, package_version};
use crate::process::output;

const DEBIAN: Layout = Layout {
    zsh_completion: "share/zsh/vendor-completions/_kubetide",
    licence: "share/doc/kubetide/copyright",
};

pub fn make(job: &Job) -> Result<PathBuf> {
    let (root, architecture) = (job.work.join("deb"), job.architecture.debian_name());
    let size = job.contents.install(&root, "usr", &DEBIAN)?;
    let control = (job.template("deb.control")?.replace("@ARCHITECTURE@", architecture))
        .replace("@KIBIBYTES@", &size.div_ceil(1024).to_string());
    put(&root, Path::new("DEBIAN/control"), control.as_bytes(), 0o644)?;

    let package = job.out.join(format!("kubetide_{}-1_{architecture}.deb", package_version()));
    // Ubuntu's dpkg would choose zstd, which older ones cannot read.
    let options = ["--root-owner-group", "-Zgzip", "-z6", "--build"];
    output(job.tool("dpkg-deb").args(options).args([&root, &package]))?;
    Ok(package)
}
