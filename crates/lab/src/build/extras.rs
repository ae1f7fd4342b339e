//! Programs and images that only some scenarios need. Each is fetched when it is first asked for.

use std::fs;
use std::path::PathBuf;

use anyhow::Context;
use anyhow::{Result, ensure};

use super::debian;
use super::rootfs;
use super::{Release, cache, download, images};
use crate::{Host, home, tools};

/// Drops or renames the two flags that a manifest for etcd 3.6 has, and 3.5 lacks.
const AS_ETCD_3_6: &str = r#"#!/bin/sh
for flag; do
  shift
  case $flag in
    --feature-gates=*) ;;
    --watch-progress*) set -- "$@" "--experimental-${flag#--}" ;;
    *) set -- "$@" "$flag" ;;
  esac
done
exec /usr/bin/etcd "$@"
"#;

/// Puts a program from a package of conda-forge's into the host's `/usr/local/bin`.
pub fn install_from_conda(host: &Host, package: &str, program: &str) -> Result<()> {
    let directory = cache::entry(&home::directory("cache")?, program, package, |out| {
        ensure!(
            tools::present("micromamba"),
            "{program} comes from conda-forge: install micromamba"
        );
        download::conda_programs(&["--no-deps", package], &[program], out)
    })?;
    host.write(&format!("/usr/local/bin/{program}"), fs::read(directory.join(program))?, 0o755)
}

/// Puts a program from a package of Debian's, such as `usr/bin/docker-registry`, at that path on the host.
pub fn install_from_debian(host: &Host, package: &str, program: &str) -> Result<()> {
    host.write(&format!("/{program}"), fs::read(from_debian(package)?.1.join(program))?, 0o755)
}

/// The same with the libraries that the host lacks.
pub fn install_with_libraries(host: &Host, package: &str, program: &str) -> Result<()> {
    let libraries = home::entries(&from_debian(package)?.1.join(libraries()));
    for library in libraries.iter().filter(|path| path.is_file()) {
        host.write(
            &format!("/{}/{}", self::libraries(), home::file_name(library)),
            fs::read(library)?,
            0o644,
        )?;
    }
    install_from_debian(host, package, program)
}

/// The words that run such a program on this machine, whatever libraries that has.
pub fn command_from_debian(package: &str, program: &str) -> Result<Vec<String>> {
    let (base, directory) = from_debian(package)?;
    let [own, added] = [&base, &directory].map(|root| root.join(libraries()));
    let loader =
        home::entries(&own).into_iter().find(|path| home::file_name(path).starts_with("ld-linux"));
    let loader = loader.context("the hosts' system has no loader")?.display().to_string();
    let path = format!("{}:{}", own.display(), added.display());
    Ok(vec![loader, "--library-path".into(), path, directory.join(program).display().to_string()])
}

fn libraries() -> String {
    format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH)
}

/// The hosts' system, and what the package adds to it.
fn from_debian(package: &str) -> Result<(PathBuf, PathBuf)> {
    let cache = home::directory("cache")?;
    let base = rootfs::entry(&cache)?.join("root");
    let directory = cache::entry(&cache, package, &format!("{base:?}"), |out| {
        debian::unpack(&base, rootfs::SUITE, &[package], out)
    })?;
    Ok((base, directory))
}

/// Gives the host the lab's etcd under `tag`, for a caller whose configuration cannot name another.
pub fn import_etcd_as(host: &Host, tag: &str) -> Result<()> {
    host.runtime().import(host, &etcd_as(&host.spec.release, tag)?)
}

fn etcd_as(release: &Release, tag: &str) -> Result<PathBuf> {
    let root = &release.system.root;
    let recipe = format!("{root:?} {tag} {AS_ETCD_3_6}");
    let directory = cache::entry(&home::directory("cache")?, "etcd-retagged", &recipe, |out| {
        let mut files = images::with_libraries(root, &["/usr/bin/etcd".into()])?;
        if release.system.versions.etcd.starts_with("3.5.") {
            home::write(&out.join("wrapper"), AS_ETCD_3_6)?;
            files.insert("/bin/sh".into(), root.join("usr/bin/busybox"));
            files.insert("/usr/local/bin/etcd".into(), out.join("wrapper"));
        }
        images::pack(&out.join("etcd.tar"), &[&format!("registry.k8s.io/etcd:{tag}")], &files, &[])
    })?;
    Ok(directory.join("etcd.tar"))
}
