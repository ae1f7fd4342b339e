//! Fetches the binaries of Kubernetes and CoreDNS.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::command::{DOWNLOAD_DEADLINE, checked, checked_with};
use crate::components::KUBERNETES;
use crate::{home, tools};

const OFFICIAL_COREDNS: &str = "1.12.1";
pub(crate) const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

#[derive(Debug)]
pub(super) enum Source {
    CondaForge,
    Official { kubernetes: String, coredns: String },
}

impl Source {
    pub fn for_this_machine() -> Self {
        if tools::present("micromamba") {
            return Self::CondaForge;
        }
        Self::Official {
            kubernetes: "https://dl.k8s.io/release".into(),
            coredns: "https://github.com/coredns/coredns/releases/download".into(),
        }
    }

    pub fn recipe(&self) -> String {
        format!("{self:?} {KUBERNETES:?} {OFFICIAL_COREDNS}")
    }

    /// Puts each program directly in `out`.
    pub fn fetch(&self, version: &str, out: &Path) -> Result<()> {
        match self {
            Self::CondaForge => from_conda_forge(version, out),
            Self::Official { kubernetes, coredns } => {
                for name in KUBERNETES {
                    let url = format!("{kubernetes}/v{version}/bin/linux/{ARCHITECTURE}/{name}");
                    download_verified(&url, &out.join(name))?;
                    fs::set_permissions(out.join(name), Permissions::from_mode(0o755))?;
                }
                let name = format!("coredns_{OFFICIAL_COREDNS}_linux_{ARCHITECTURE}.tgz");
                let archive = out.join(&name);
                download_verified(&format!("{coredns}/v{OFFICIAL_COREDNS}/{name}"), &archive)?;
                let mut tar = Command::new("tar");
                checked(tar.arg("-C").arg(out).arg("-xzf").arg(&archive).arg("coredns"))?;
                Ok(fs::remove_file(archive)?)
            }
        }
    }
}

fn from_conda_forge(version: &str, out: &Path) -> Result<()> {
    let programs = [&KUBERNETES[..], &["coredns"]].concat();
    conda_programs(&[&format!("kubernetes=={version}"), "coredns"], &programs, out)
}

/// Puts each of the packages' `programs` directly in `out`.
pub(super) fn conda_programs(packages: &[&str], programs: &[&str], out: &Path) -> Result<()> {
    let prefix = out.join("conda");
    let mut create = Command::new("micromamba");
    create.args(["create", "-q", "-y", "--override-channels", "-c", "conda-forge", "-p"]);
    checked_with(create.arg(&prefix).args(packages), b"", DOWNLOAD_DEADLINE)?;
    for name in programs {
        fs::copy(prefix.join("bin").join(name), out.join(name))?;
    }
    home::remove_tree(&prefix)
}

fn download_verified(url: &str, to: &Path) -> Result<()> {
    let published = checked(&mut curl(&format!("{url}.sha256")))?;
    let expected = published.split_whitespace().next().unwrap_or_default();
    checked_with(curl(url).arg("-o").arg(to), b"", DOWNLOAD_DEADLINE)?;
    let actual = home::sha256(fs::read(to)?);
    if actual != expected {
        fs::remove_file(to)?;
    }
    ensure!(actual == expected, "{url} has the checksum {actual}, but {expected:?} is published");
    Ok(())
}

fn curl(url: &str) -> Command {
    let mut curl = Command::new("curl");
    curl.args(["-fsSL", "--retry", "3", "--proto-redir", "=https", "--noproxy", "127.0.0.1", url]);
    curl
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    /// Serves both projects' layouts on loopback. The file named `tampered` has other contents.
    fn serve(tampered: &str) -> Source {
        let scratch = tempfile::tempdir().unwrap();
        home::write(&scratch.path().join("coredns"), "coredns").unwrap();
        let mut tar = Command::new("tar");
        let tgz = tar.args(["-cz", "coredns"]).current_dir(&scratch).output().unwrap().stdout;

        let mut files = HashMap::new();
        let mut publish = |path: String, body: Vec<u8>, after_sum: &str| {
            files.insert(format!("{path}.sha256"), (home::sha256(&body) + after_sum).into_bytes());
            let body = if path.ends_with(tampered) { b"other".to_vec() } else { body };
            files.insert(path, body);
        };
        for name in KUBERNETES {
            publish(format!("/v1.34.3/bin/linux/{ARCHITECTURE}/{name}"), name.into(), "");
        }
        let name = format!("coredns_1.12.1_linux_{ARCHITECTURE}.tgz");
        publish(format!("/v1.12.1/{name}"), tgz, &format!("  {name}\n"));

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let body = files.get(request[0].split(' ').nth(1).unwrap());
                let status = if body.is_some() { 200 } else { 404 };
                write!(stream, "HTTP/1.0 {status} -\r\n\r\n").unwrap();
                stream.write_all(body.map_or(&[], Vec::as_slice)).unwrap();
            }
        });
        Source::Official { kubernetes: url.clone(), coredns: url }
    }

    #[test]
    fn official_downloads_give_every_program() {
        let out = tempfile::tempdir().unwrap();
        serve("nothing").fetch("1.34.3", out.path()).unwrap();
        for name in KUBERNETES.iter().chain(&["coredns"]) {
            assert_eq!(home::read(&out.path().join(name)).unwrap(), *name);
        }
    }

    #[test]
    fn a_bad_checksum_or_a_missing_release_fails() {
        for (tampered, version, message) in [
            ("kubelet", "1.34.3", "kubelet has the checksum"),
            (".tgz", "1.34.3", ".tgz has the checksum"),
            ("nothing", "1.99.0", "404"),
        ] {
            let out = tempfile::tempdir().unwrap();
            let error = serve(tampered).fetch(version, out.path()).unwrap_err();
            assert!(format!("{error:#}").contains(message), "{error:#}");
            assert!(!out.path().join(tampered).exists());
        }
    }
}
