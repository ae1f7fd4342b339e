//! Each duty once, on a single control plane.

use anyhow::{Result, ensure};
use kubetide_lab::Host;
use kubetide_lab::cluster::{self, CONFIG};
use kubetide_lab::fixtures::KubeadmConfig;
use kubetide_lab::maintenance::{self, fill_etcd};

use super::{QUOTA, assert_takes_writes};
use crate::operator::{assert_has, eventually, refused, run, succeed};
use crate::scenario;

const ARCHIVES: &str = "ls /var/backups/kubetide | wc -l";

#[test]
#[ignore = "needs the lab"]
fn it_backs_up_renews_and_ends_nospace() -> Result<()> {
    scenario("maintain", |lab| {
        let host = &lab.host("cp1", 11)?;
        host.write(CONFIG, KubeadmConfig::default().yaml().replace("  local:\n", QUOTA), 0o600)?;
        succeed(host, &format!("kubetide init --config {CONFIG}"))?;
        assert_has(&succeed(host, "kubetide maintain --install")?, &["Nothing was changed."]);
        assert_has(
            &succeed(host, "kubetide maintain --dry-run")?,
            &["save etcd and", "kubetide-scheduled-cp1-"],
        );
        host.sh("test ! -e /var/backups/kubetide")?;

        maintenance::release_timer(host)?;
        eventually(
            host,
            r#"curl -sf 198.18.0.11:10281/metrics | grep 'success_timestamp_seconds{duty="backup"} [1-9]'"#,
        )?;
        maintenance::hold_timer(host)?;
        assert_has(&succeed(host, "kubetide maintain")?, &["Nothing is due."]);
        assert_eq!(host.sh(ARCHIVES)?, "1\n");
        assert_has(&succeed(host, "kubetide backup verify")?, &["can be restored"]);

        the_kubelet_gets_a_new_serving_certificate(host)?;
        encrypts_for_an_ssh_key_and_keeps_owners(host)?;
        comes_out_of_nospace(host)?;

        succeed(host, "kubetide reset --yes --destroy-cluster")?;
        assert_eq!(host.sh("find /etc/systemd /var/lib/kubetide /opt -maxdepth 3 ! -type d -name '*maint*' -o -name 'kubetide-metrics*'; ss -Hltn sport 10281")?, "");
        Ok(())
    })
}

fn the_kubelet_gets_a_new_serving_certificate(host: &Host) -> Result<()> {
    host.sh("cd /var/lib/kubelet/pki; openssl x509 -in kubelet.crt -key kubelet.key -out old.crt \
        -not_before $(date -ud '-300 days' +%Y%m%d000000Z) -not_after $(date -ud '+65 days' +%Y%m%d000000Z); mv old.crt kubelet.crt")?;
    let window = "printf 'apiVersion: kubetide.dev/v1alpha1\nkind: Cluster\nmaintenance: {window: %s}\n' \"$WINDOW\" >/root/own.yaml
        kubetide maintain --install --config /root/own.yaml";
    host.sh(&format!("WINDOW=\"$(date -ud '+3 days' +%a) 02:00-03:00\"; {window}"))?;
    assert_has(&succeed(host, "kubetide maintain")?, &["Nothing is due."]);
    host.sh(&format!("WINDOW=00:00-24:00; {window}"))?;
    succeed(host, "kubetide maintain")?;
    host.sh("{ openssl s_client -connect 198.18.0.11:10250 </dev/null || true; } | openssl x509 -noout -checkend 31000000").map(drop)
}

fn encrypts_for_an_ssh_key_and_keeps_owners(host: &Host) -> Result<()> {
    maintenance::install_stock_tools(host)?;
    host.sh(
        "cd /root; ssh-keygen -qt ed25519 -N '' -f key; chown daemon:adm /etc/kubernetes/pki/sa.pub
        kubetide backup - --recipient \"$(<key.pub)\" >piped",
    )?;
    assert_has(
        &host.sh("age -d -i /root/key /root/piped | zstd -d | tar tv | grep sa.pub")?,
        &["daemon/adm"],
    );
    assert_has(
        &succeed(host, "kubetide backup verify /root/piped --identity /root/key")?,
        &["/root/piped can be restored"],
    );
    let output = run(host, "kubetide restore /root/piped --yes")?;
    ensure!(output.code == 2 && output.stderr.contains("--identity"), "{output}");
    assert_eq!(
        host.sh(&format!(
            "{ARCHIVES}; find /var/tmp /var/backups/kubetide -name '.*' -o -name 'kubetide-*-0'"
        ))?,
        "1\n"
    );
    Ok(())
}

fn comes_out_of_nospace(host: &Host) -> Result<()> {
    fill_etcd(host, false)?;
    assert_has(&succeed(host, "kubetide etcd alarms")?, &["NOSPACE, raised by cp1"]);
    refused(host, "kubetide etcd alarms --disarm", &["still full"])?;
    succeed(host, "kubetide backup /root/full.tar.zst")?;
    host.sh("chown root: /etc/kubernetes/pki/sa.pub; rm /etc/kubernetes/pki/sa.pub")?;
    succeed(host, "kubetide restore /root/full.tar.zst --yes")?;
    assert_takes_writes(host, "after-restore")?;
    assert_eq!(host.sh("stat -c %U:%G /etc/kubernetes/pki/sa.pub")?, "daemon:adm\n");

    fill_etcd(host, true)?;
    assert_has(&run(host, "kubetide doctor --fix --yes")?.stdout, &["is repaired"]);
    assert_takes_writes(host, "after-quota")?;
    assert_has(
        &host.kubectl(["get", "-nkube-system", "cm/kubeadm-config", "-oyaml"])?,
        &["50331648"],
    );
    cluster::await_api(host)
}
