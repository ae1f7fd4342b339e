//! The package for Fedora, RHEL and SUSE.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{Job, contents, package_version};
use crate::process::output;

pub fn make(job: &Job) -> Result<PathBuf> {
    let (top, architecture) = (job.work.join("rpm"), job.architecture.name());
    job.contents.install(&top.join("SOURCES"), "usr", &contents::COMMON)?;
    let spec = top.join("kubetide.spec");
    fs::write(&spec, job.template("rpm.spec")?)?;

    let mut rpmbuild = job.tool("rpmbuild");
    for definition in [
        &format!("_topdir {}", top.display()),
        // Or rpm makes a database in the user's home.
        "_dbpath %{_topdir}/database",
        "_buildhost reproducible",
        "use_source_date_epoch_as_buildtime 1",
        "clamp_mtime_to_source_date_epoch 1",
    ] {
        rpmbuild.args(["--define", definition]);
    }
    let target = format!("--target={architecture}-linux");
    output(rpmbuild.args(["-bb", "--quiet", "--nodeps", &target]).arg(spec))?;

    let name = format!("kubetide-{}-1.{architecture}.rpm", package_version());
    let package = job.out.join(&name);
    fs::rename(top.join("RPMS").join(architecture).join(&name), &package)
        .with_context(|| format!("rpmbuild did not make {name}"))?;
    Ok(package)
}
