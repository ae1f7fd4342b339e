//! The tarball, whose one directory is laid out like `/usr/local`.

use std::path::PathBuf;

use anyhow::Result;

use super::{Job, VERSION, contents};
use crate::process::run;

pub fn make(job: &Job) -> Result<PathBuf> {
    let name = format!("kubetide-{VERSION}-linux-{}", job.architecture.name());
    job.contents.install(&job.work.join("tar"), &name, &contents::COMMON)?;
    let package = job.out.join(format!("{name}.tar.gz"));
    run(job
        .tool("tar")
        .args(["--create", "--format=gnu", "--sort=name", "--owner=root:0", "--group=root:0"])
        .args([&format!("--mtime=@{}", job.time), "--use-compress-program=gzip --no-name"])
        .arg("--file")
        .arg(&package)
        .args(["--directory=tar", &name]))?;
    Ok(package)
}
