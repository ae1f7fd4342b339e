//! One bare host: what goes wrong on the way, and the way back.

use anyhow::{Result, ensure};
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::fixtures::{KubeadmConfig, PodNetwork};
use kubetide_lab::workstation::{APPLY, FILE, Workstation};
use kubetide_lab::{DEFAULT_RELEASE, Host, extras, mirror, witness};

use super::{describe_and_bundle, installed, strip};
use crate::operator::{assert_has, refused, run, succeed};
use crate::scenario;

/// In memory, so that it takes no room on the small disk.
const BUNDLE: &str = "/run/bundle.tar";

#[test]
#[ignore = "needs the lab"]
fn faults_leave_nothing_and_neither_does_uninstall() -> Result<()> {
    scenario("prepare", |lab| {
        let (ws, host) = (&Workstation::new(lab)?.0, &lab.host_with_small_disk("cp1", 11)?);
        mirror::make_bare(host)?;
        mirror::start(ws, &[])?;
        let bare = installed(host)?;
        refused(host, "kubetide init --kubernetes-version v1.34.3", &["kubetide prepare"])?;

        describe_and_bundle(ws, &[host], "", DEFAULT_RELEASE)?;
        let bundle = ws.read_bytes(&format!("/root/{DEFAULT_RELEASE}.tar"))?;
        let prepare = &format!("kubetide prepare --bundle {BUNDLE}");
        let fails = |line: &str, phrases: &[&str]| {
            let output = run(host, line)?;
            ensure!(output.code != 0, "{output}");
            assert_has(&output.stderr, phrases);
            assert_eq!(installed(host)?, bare);
            Ok(())
        };

        let kubelet =
            format!("{}/dl.k8s.io/release/v{DEFAULT_RELEASE}/bin/linux/*/kubelet", mirror::ROOT);
        ws.sh(&format!("truncate -s -1 {kubelet}"))?;
        let download = format!(
            "kubetide prepare --kubernetes-version v{DEFAULT_RELEASE} --mirror {}",
            mirror::URL
        );
        let output = run(host, &download)?;
        assert_has(&output.stderr, &["/kubelet does not have its checksum"]);
        // What was sound stays in the cache, for the next try.
        host.sh("rm -r /var/lib/kubetide/prepare/incoming")?;
        assert_eq!(installed(host)?, bare);

        host.write(BUNDLE, &bundle[..bundle.len() / 2], 0o600)?;
        fails(prepare, &["is cut short"])?;
        host.write(BUNDLE, &bundle, 0o600)?;
        fails(
            &format!("{prepare} --kubernetes-version v1.33.4"),
            &["the bundle is for Kubernetes v1.34.3, not v1.33.4"],
        )?;
        host.sh(&format!("printf x | dd of={BUNDLE} bs=1 seek=4096 conv=notrunc status=none"))?;
        fails(prepare, &["is damaged: containerd"])?;
        host.write(BUNDLE, for_another_architecture(bundle.clone()), 0o600)?;
        fails(prepare, &["this host's architecture is"])?;

        host.write(BUNDLE, &bundle, 0o600)?;
        a_full_disk_leaves_only_whole_files(host, prepare)?;
        witness::kill_after(host, &Vec::from_iter(prepare.split(' ')), "start-runtime")?;
        assert_has(&succeed(host, prepare)?, &["ready to be a node"]);
        assert_has(&succeed(host, prepare)?, &["Nothing was changed."]);

        cluster::init(Tool::Kubetide, host, &KubeadmConfig::default())?;
        cluster::add_pod_network(host, &PodNetwork::default())?;
        cluster::start_pods(host, "shop", host, 1)?;
        cluster::await_pods(host, "shop", 1)?;

        host.sh("echo '# mine' >>/etc/modules-load.d/kubetide.conf")?;
        let printed = succeed(host, "kubetide reset --uninstall --destroy-cluster --yes")?;
        assert_has(&printed, &["/etc/modules-load.d/kubetide.conf"]);
        // The pod network put its plugin there, and prepare did not.
        host.sh("rm /etc/modules-load.d/kubetide.conf /opt/cni/bin/labnet; ! pgrep containerd")?;
        host.sh("rm -r /var/lib/kubetide/set-aside/cni-*")?;
        assert_eq!(installed(host)?, bare);
        Ok(())
    })
}

/// The index is at the end, and the two names are of one length.
fn for_another_architecture(mut bundle: Vec<u8>) -> Vec<u8> {
    let [own, other] =
        if cfg!(target_arch = "x86_64") { [b"amd64", b"arm64"] } else { [b"arm64", b"amd64"] };
    let name = kubetide_core::bundle::INDEX.as_bytes();
    let index =
        bundle.windows(name.len()).rposition(|window| window == name).expect("it has an index");
    let first = bundle[index..]
        .windows(own.len())
        .position(|window| window == own)
        .expect("the index names one");
    bundle[index + first..][..other.len()].copy_from_slice(other);
    bundle
}

fn a_full_disk_leaves_only_whole_files(host: &Host, prepare: &str) -> Result<()> {
    host.sh("fallocate -l 40M /root/room")?;
    host.fill_disk()?;
    host.sh("rm /root/room")?;
    let output = run(host, prepare)?;
    ensure!(output.code == 1, "{output}");
    assert_has(&output.stderr, &["No space left on device"]);
    host.free_disk()?;
    host.sh("for file in $(find /usr/local/bin -type f); do $file --version || $file version --client; done")?;
    assert_eq!(host.sh("find /usr/local/bin /opt -name '.*'")?, "");
    Ok(())
}

/// With a mirror in the internet's place, and so with no bundle.
#[test]
#[ignore = "needs the lab"]
fn apply_downloads_programs_a_url_and_a_chart_behind_a_sudo_password() -> Result<()> {
    scenario("prepare-online", |lab| {
        let workstation = &Workstation::new(lab)?;
        let (ws, host) = (&workstation.0, &lab.host("cp1", 11)?);
        strip(workstation, &[host])?;
        mirror::start(ws, &[])?;
        host.sh("useradd -m ops; echo ops:open-sesame | chpasswd; cp -r /root/.ssh /home/ops; chown -R ops /home/ops/.ssh
            echo 'ops ALL=(ALL) ALL' >/etc/sudoers.d/ops")?;

        let (url, root) = (mirror::URL, mirror::ROOT);
        extras::install_from_conda(ws, "kubernetes-helm", "helm")?;
        let sha256 = ws.sh(&format!(
            "cd {root}; cp /root/network.yaml .; mkdir -p /root/greeter/templates
            echo '{{apiVersion: v2, name: greeter, version: 1.0.0}}' >/root/greeter/Chart.yaml
            printf 'apiVersion: v1\\nkind: ConfigMap\\nmetadata:\\n  name: greeter\\ndata:\\n  word: {{{{ .Values.word }}}}\\n' >/root/greeter/templates/map.yaml
            helm package /root/greeter >/dev/null; helm repo index . --url {url}
            sha256sum network.yaml | head -c 64"
        ))?;
        let entries = format!(
            "{{url: '{url}/network.yaml', sha256: '{sha256}'}}, \
             {{chart: greeter, repo: '{url}', version: 1.0.0, namespace: hello, values: {{word: ahoy}}}}"
        );
        let file =
            Workstation::file(&[host], mirror::SOURCES, "").replace("ssh: {", "ssh: {user: ops, ");

        ws.write(FILE, file.replace(", network.yaml", ""), 0o600)?;
        refused(ws, &format!("{APPLY} --yes"), &["--ask-sudo-password"])?;
        // The password is read from a terminal.
        let typing = |password: &str, flags: &str| {
            let line = format!("{APPLY} --ask-sudo-password --progress=plain {flags}");
            let output =
                ws.run_with_stdin(["script", "-qec", &line, "/dev/null"], format!("{password}\n"))?;
            println!("{output}");
            anyhow::Ok(output)
        };
        assert_has(&typing("open-barley", "--yes")?.stdout, &["cp1", "password"]);
        assert_has(
            &typing("open-sesame", "--dry-run")?.ok()?,
            &["nothing in manifests is a pod network"],
        );

        ws.write(FILE, file.replace("network.yaml", &entries), 0o600)?;
        assert_has(&typing("open-sesame", "--yes")?.ok()?, &["Every node is Ready."]);
        assert_eq!(
            host.kubectl(["-nhello", "get", "cm/greeter", "-ojsonpath={.data.word}"])?,
            "ahoy"
        );
        ensure!(
            !host.sh("journalctl --no-pager")?.contains("open-sesame"),
            "the password is in the journal"
        );
        Ok(())
    })
}
