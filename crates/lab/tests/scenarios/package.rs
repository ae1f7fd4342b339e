//! Installing kubetide from its packages, and removing it.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::fixtures::KubeadmConfig;
use kubetide_lab::{Host, binary_under_test};

use crate::operator::{assert_has, eventually, succeed};
use crate::scenario;

const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 100));
const AGENT_PROCESS: &str = "systemctl show --value --property MainPID kubetide-agent";
/// Below `/usr`: where Debian has a file, and where the others have it.
const DEBIAN_PLACES: [(&str, &str); 2] = [
    ("share/doc/kubetide/copyright", "share/licenses/kubetide/LICENSE"),
    ("share/zsh/vendor-completions/_kubetide", "share/zsh/site-functions/_kubetide"),
];

#[test]
#[ignore = "needs the lab"]
fn a_cluster_outlives_the_package_that_made_it() -> Result<()> {
    scenario("package", |lab| {
        let directory = tempfile::tempdir()?;
        make_packages(directory.path())?;
        let host = lab.host("cp1", 11)?;
        host.sh("rm /usr/bin/kubetide; ! command -v kubetide")?;
        for entry in fs::read_dir(directory.path())? {
            let entry = entry?;
            let place = format!("/root/{}", entry.file_name().display());
            host.write(&place, fs::read(entry.path())?, 0o644)?;
        }
        let checked = host.sh("cd /root; sha256sum --check --strict SHA256SUMS")?;
        assert_has(&checked, &[".deb: OK", ".rpm: OK", ".tar.gz: OK"]);

        host.sh("dpkg --install /root/*.deb")?;
        check_installed(&host)?;
        compare_formats(&host, directory.path())?;

        let extra = &KubeadmConfig::floating(ADDRESS);
        cluster::init(Tool::Kubetide, &host, &KubeadmConfig { extra, ..Default::default() })?;
        succeed(&host, "kubetide maintain")?;
        let agent = host.sh(AGENT_PROCESS)?;
        assert_ne!(agent, "0\n");

        // To dpkg, installing a package again is an upgrade.
        host.sh("dpkg --install /root/*.deb; dpkg --purge kubetide; ! command -v kubetide")?;
        assert_eq!(host.sh("find /usr -name '*kubetide*'")?, "");
        assert_eq!(host.sh(AGENT_PROCESS)?, agent);
        host.sh("systemctl restart kubetide-agent; ls /var/backups/kubetide/*.tar.zst")?;
        let ask = "kubectl --kubeconfig /etc/kubernetes/admin.conf get node cp1";
        eventually(&host, &format!("{ask} --server https://{ADDRESS}:6443")).map(drop)
    })
}

fn make_packages(directory: &Path) -> Result<()> {
    let binary = binary_under_test()?.context("KUBETIDE_BIN is not set")?;
    let mut xtask = Command::new(env!("CARGO"));
    xtask.args(["xtask", "package", "--binary"]).arg(binary).arg("--out").arg(directory);
    println!("{}", here(xtask.current_dir(env!("CARGO_MANIFEST_DIR")))?);
    Ok(())
}

fn check_installed(host: &Host) -> Result<()> {
    assert_eq!(host.sh("dpkg-deb --field /root/*.deb Depends Conflicts Breaks Replaces")?, "");
    let units = host.sh(
        "test -s /usr/share/kubetide/alerts.yaml; systemctl list-units --no-legend 'kubetide*'",
    )?;
    assert_eq!(units, "");

    host.sh("cd /usr/share
        cmp <(kubetide completion bash) bash-completion/completions/kubetide
        cmp <(kubetide completion zsh) zsh/vendor-completions/_kubetide
        cmp <(kubetide completion fish) fish/vendor_completions.d/kubetide.fish")?;
    let page = |name| host.sh(&format!("zcat /usr/share/man/man1/{name}.1.gz"));
    assert_has(&page("kubetide")?, &[r"kubetide\-init(1)", "Exit codes"]);
    assert_has(&page("kubetide-init")?, &[r"\-\-vip"]);
    assert_has(&page("kubetide-init-phase-certs-ca")?, &[r"\-\-cert\-dir"]);
    assert!(page("kubetide-host").is_err(), "a hidden command has a page");
    Ok(())
}

/// Each format has the same files, with the same modes, owners and contents.
fn compare_formats(host: &Host, directory: &Path) -> Result<()> {
    const DESCRIBE: &str =
        r#"while read -r f; do echo "$(stat -c '%A %U' "$f") $(sha256sum "$f")"; done"#;
    let lines = |text: String| BTreeSet::from_iter(text.lines().map(String::from));
    let deb = host.sh(&format!(
        "cd /usr; dpkg --listfiles kubetide | while read -r f; do
            if [[ -f $f ]]; then echo \"${{f#/usr/}}\"; fi
        done | {DESCRIBE}"
    ))?;
    assert_has(&deb, &["-rwxr-xr-x root", " bin/kubetide\n"]);
    let deb = lines(DEBIAN_PLACES.iter().fold(deb, |text, (own, usual)| text.replace(own, usual)));

    let tarball = host.sh(&format!(
        "mkdir /root/unpacked; cd /root/unpacked; tar -xf /root/*.tar.gz --strip-components=1
        find * -type f | {DESCRIBE}"
    ))?;
    assert_eq!(lines(tarball), deb);

    let query = "rpm --dbpath \"$PWD/database\" --query --package *.rpm --queryformat \
        '[%{FILEMODES:perms} %{FILEUSERNAME} %{FILEDIGESTS}  %{FILENAMES}\n]' | grep -v ^d";
    let rpm = here(Command::new("sh").args(["-c", query]).current_dir(directory))?;
    assert_eq!(lines(rpm.replace(" /usr/", " ")), deb);
    Ok(())
}

/// Runs a command on this machine, and returns its standard output.
fn here(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output()?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}
