//! Packs real binaries as image archives, under the names that kubeadm asks for.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::json;

use super::download::ARCHITECTURE;
use super::system::System;
use crate::command::{DEADLINE, capture, checked, checked_with};
use crate::home;

pub(crate) const BUSYBOX_IMAGE: &str = "lab.local/busybox:1";
/// The one that the hosts' runtime is set to use.
const SANDBOX_IMAGE: &str = "registry.k8s.io/pause:3.10.1";
const APPLETS: &str = "sh sleep httpd wget nslookup cat cp echo ls mkdir rm true";
/// kubeadm's upgrade check runs `/pause -v` and waits for it to exit.
const PAUSE: &str =
    "#include <unistd.h>\nint main(int argc, char **argv) { while (argc == 1) pause(); }\n";

/// Several control planes share two cores, so Go collects less often, and spins no second thread.
const GO_SETTINGS: [&str; 2] = ["GOGC=300", "GOMAXPROCS=1"];
/// Its start is what most waits are for, and it can use every core.
const API_SERVER: &str = "/usr/local/bin/kube-apiserver";

/// Paths in an image, and the files on this machine that fill them.
pub(super) type Files = BTreeMap<String, PathBuf>;

pub(super) fn pack_all(system: &System, binaries: &Path, version: &str, out: &Path) -> Result<()> {
    let rootfs = &system.root;
    let mut list = Command::new(binaries.join("kubeadm"));
    let asked = checked(list.args(["config", "images", "list", "--kubernetes-version", version]))?;
    let tag = |name: &str| {
        let found = asked.lines().find(|image| image.contains(&format!("/{name}:")));
        found.with_context(|| format!("kubeadm {version} lists no {name} image"))
    };
    let archive = |name: &str| out.join(format!("{name}.tar"));

    let libc = with_libraries(rootfs, &["/usr/bin/getent".into()])?;
    let mut netfilter = with_libraries(rootfs, &netfilter_programs(rootfs))?;
    // ipset looks protocols up by name.
    netfilter.insert("/etc/protocols".into(), rootfs.join("etc/protocols"));
    for name in ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy"] {
        let mut files = if name == "kube-proxy" { netfilter.clone() } else { libc.clone() };
        files.insert(format!("/usr/local/bin/{name}"), binaries.join(name));
        pack(&archive(name), &[tag(name)?], &files, &[])?;
    }

    let etcd = ["etcd", "etcdctl", "etcdutl"].map(|name| format!("/usr/bin/{name}"));
    let etcd_image = format!("registry.k8s.io/etcd:{}", system.etcd_tag());
    pack(&archive("etcd"), &[&etcd_image], &with_libraries(rootfs, &etcd)?, &[])?;

    let coredns = Files::from([("/coredns".into(), binaries.join("coredns"))]);
    pack(&archive("coredns"), &[tag("coredns")?], &coredns, &["/coredns"])?;

    let applets = APPLETS.split(' ').map(|a| (format!("/bin/{a}"), rootfs.join("usr/bin/busybox")));
    pack(&archive("busybox"), &[BUSYBOX_IMAGE], &applets.collect(), &[])?;

    let scratch = tempfile::tempdir()?;
    let pause = scratch.path().join("pause");
    let mut cc = Command::new("cc");
    cc.args(["-static", "-Os", "-xc", "-", "-o"]).arg(&pause);
    checked_with(&mut cc, PAUSE.as_bytes(), DEADLINE)?;
    let tags = Vec::from_iter(BTreeSet::from([tag("pause")?, SANDBOX_IMAGE]));
    pack(&archive("pause"), &tags, &Files::from([("/pause".into(), pause)]), &["/pause"])
}

fn netfilter_programs(rootfs: &Path) -> Vec<String> {
    let mut programs =
        Vec::from(["nft", "conntrack", "ipset"].map(|name| format!("/usr/sbin/{name}")));
    for family in ["iptables", "ip6tables"] {
        programs.extend(["", "-save", "-restore"].map(|verb| format!("/usr/sbin/{family}{verb}")));
    }
    let directory = format!("usr/lib/{}-linux-gnu/xtables", std::env::consts::ARCH);
    let extensions = home::entries(&rootfs.join(&directory));
    programs
        .extend(extensions.iter().map(|path| format!("/{directory}/{}", home::file_name(path))));
    programs
}

/// Programs of the root file system, and the shared libraries that they load.
pub(super) fn with_libraries(rootfs: &Path, programs: &[String]) -> Result<Files> {
    let mut ldd = Command::new("chroot");
    // ldd fails on a static program, and still lists the others.
    let (listing, _) = capture(ldd.arg(rootfs).arg("/usr/bin/ldd").args(programs), b"", DEADLINE)?;
    let lines = listing.stdout.lines();
    let libraries = lines.filter_map(|line| line.split_once(" (0x")?.0.split_whitespace().last());
    let libraries = libraries.filter(|name| name.starts_with('/'));
    let names: BTreeSet<_> = libraries.chain(programs.iter().map(String::as_str)).collect();
    let real = checked(Command::new("chroot").arg(rootfs).arg("/usr/bin/realpath").args(&names))?;
    let sources = real.lines().map(|path| rootfs.join(path.trim_start_matches('/')));
    Ok(names.into_iter().map(String::from).zip(sources).collect())
}

pub(super) fn pack(to: &Path, tags: &[&str], files: &Files, entrypoint: &[&str]) -> Result<()> {
    let mut layer = tar::Builder::new(Vec::new());
    for (name, source) in files {
        let data = fs::read(source).with_context(|| format!("cannot read {}", source.display()))?;
        append(&mut layer, name, &data)?;
    }
    let layer = layer.into_inner()?;
    let mut archive = tar::Builder::new(File::create(to)?);
    append(&mut archive, "layer.tar", &layer)?;
    // sha256sum is many times faster than an unoptimised build of sha2.
    let sum = checked_with(&mut Command::new("sha256sum"), &layer, DEADLINE)?;
    let digest = sum.split(' ').next().unwrap_or_default();
    let [collector, one_thread] = GO_SETTINGS;
    let mut environment = vec!["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin", collector];
    environment.extend((!files.contains_key(API_SERVER)).then_some(one_thread));
    let config = json!({
        "architecture": ARCHITECTURE,
        "os": "linux",
        "config": {"Env": environment, "Entrypoint": entrypoint},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{digest}")]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": tags, "Layers": ["layer.tar"]}]);
    append(&mut archive, "config.json", config.to_string().as_bytes())?;
    append(&mut archive, "manifest.json", manifest.to_string().as_bytes())?;
    Ok(archive.finish()?)
}

fn append(archive: &mut tar::Builder<impl Write>, name: &str, data: &[u8]) -> Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(data.len() as u64);
    header.set_mode(0o755);
    Ok(archive.append_data(&mut header, name.trim_start_matches('/'), data)?)
}
