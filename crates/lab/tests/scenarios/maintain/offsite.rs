//! Backups in a bucket: what can go wrong, and a new cluster from them.

use anyhow::{Context, Result, ensure};
use kubetide_lab::maintenance::{self, CREDENTIALS, CURL, IDENTITY, S3, assert_alert};
use kubetide_lab::workstation::{ANNOUNCED, APPLY, FILE, Workstation};
use kubetide_lab::{Host, Lab, cluster};
use serde_json::Value;

use crate::operator::{assert_has, eventually, refused, run, succeed};
use crate::recovery::{API_SERVER, ENCRYPTION, ENCRYPTION_FILE};
use crate::scenario;

const MAKE_DUE: [&str; 4] =
    ["delete", "-nkube-system", "lease/kubetide-backup", "--ignore-not-found"];

#[test]
#[ignore = "needs the lab"]
fn a_cluster_whose_hosts_are_all_lost_comes_back_from_its_bucket() -> Result<()> {
    scenario("offsite", |lab| {
        let workstation = &Workstation::new(lab)?;
        let (ws, [cp1, w1]) = (&workstation.0, &lab.hosts([("cp1", 11), ("w1", 21)])?);
        let backup = maintenance::start_bucket(ws)?;
        workstation.trust(&[cp1, w1])?;
        workstation.describe(&[cp1, w1], &format!("{ANNOUNCED}{backup}"), API_SERVER)?;
        cp1.write(ENCRYPTION_FILE, ENCRYPTION, 0o600)?;
        succeed(ws, &format!("{APPLY} --yes"))?;
        cp1.kubectl("create secret generic till --from-literal=pin=1234".split(' '))?;
        cluster::start_pods(cp1, "shop", w1, 1)?;
        ensure!(
            !cp1.kubectl(["get", "cm", "-A", "-oyaml"])?.contains("lab-secret"),
            "the key is in a ConfigMap"
        );

        for _ in 0..3 {
            cp1.kubectl(MAKE_DUE)?;
            succeed(cp1, "kubetide maintain")?;
        }
        let kept = archives(ws)?;
        assert_eq!(kept.len(), 2);
        let url = kept[1].replace("s3://", &format!("http://{S3}/"));
        assert_has(
            &ws.sh(&format!("{CURL} {url} | age -d -i {IDENTITY} | zstd -d | tar t"))?,
            &["etcd/snapshot.db"],
        );
        assert_alert(ws, cp1, "backup", false)?;
        each_fault_is_named_and_alerts(lab, ws, cp1, &backup)?;
        assert_eq!(archives(ws)?, kept);
        cp1.kubectl(MAKE_DUE)?;
        succeed(cp1, "kubetide maintain")?;
        assert_alert(ws, cp1, "backup", false)?;

        succeed(ws, &format!("kubetide backup -f {FILE} /root/own/"))?;
        assert_has(
            &ws.sh(&format!("kubetide backup verify /root/own/*.age -i {IDENTITY}"))?,
            &["can be restored"],
        );
        refused(
            ws,
            &format!("{APPLY} --yes --restore s3://ops/prod -i {IDENTITY}"),
            &["needs blank hosts"],
        )?;
        [cp1, w1].into_iter().try_for_each(Host::remove)?;
        comes_back_elsewhere(lab, workstation, &backup)
    })
}

fn archives(ws: &Host) -> Result<Vec<String>> {
    let listed: Value =
        serde_json::from_str(&succeed(ws, &format!("kubetide backup list -f {FILE} -ojson"))?)?;
    let all = listed["archives"].as_array().context("there is no list")?;
    Ok(all.iter().filter_map(|it| it["file"].as_str().map(String::from)).collect())
}

fn each_fault_is_named_and_alerts(lab: &Lab, ws: &Host, cp1: &Host, backup: &str) -> Result<()> {
    let store = |backup: &str, credentials: &str| {
        cp1.write(
            "/root/own.yaml",
            format!("apiVersion: kubetide.dev/v1alpha1\nkind: Cluster\n{backup}"),
            0o600,
        )?;
        cp1.write(CREDENTIALS, credentials, 0o600)?;
        succeed(cp1, "kubetide maintain --install --config /root/own.yaml")
    };
    let fails = |cause: &str| {
        cp1.kubectl(MAKE_DUE)?;
        let output = run(cp1, "kubetide maintain")?;
        ensure!(output.code == 1 && !output.stderr.contains("-secret"), "{output}");
        assert_has(&output.stderr, &[cause]);
        assert_alert(ws, cp1, "backup", true)
    };
    let key = ws.read(CREDENTIALS)?;
    store(&backup.replace(":8333", ":8334"), &key)?;
    fails("Connection refused")?;
    assert_has(
        &succeed(ws, &format!("kubetide status -f {FILE}"))?,
        &["The duty backup has failed on cp1"],
    );
    assert_has(
        &run(ws, &format!("kubetide doctor -f {FILE}"))?.stdout,
        &["[maintenance-failed]", "Connection refused"],
    );
    assert_has(
        &cp1.kubectl(["get", "events", "--field-selector=reason=MaintenanceFailed"])?,
        &["backup: cannot list"],
    );

    store(backup, &key.replace("lab-secret", "old-secret"))?;
    fails("403 Forbidden")?;
    store(&backup.replace(S3, maintenance::start_cutting_proxy(lab)?), &key)?;
    fails("cannot upload")?;

    store(backup, &key)?;
    cp1.sh("mount -t tmpfs -o size=1m small /var/backups")?;
    fails("free")?;
    cp1.sh("umount /var/backups")?;
    let edit = "export KUBECONFIG=/etc/kubernetes/admin.conf; kubectl get -nkube-system cm/kubetide-maintenance -ojson";
    cp1.sh(&format!("{edit} | sed s/age1/age1q/ | kubectl replace -f -"))?;
    fails("is not a whole key")?;
    succeed(ws, &format!("{APPLY} --yes")).map(drop)
}

fn comes_back_elsewhere(lab: &Lab, workstation: &Workstation, backup: &str) -> Result<()> {
    let ws = &workstation.0;
    let [cp1, cp2, cp3, w1] = &lab.hosts([("cp1", 31), ("cp2", 32), ("cp3", 33), ("w1", 41)])?;
    workstation.trust(&[cp1, cp2, cp3, w1])?;
    workstation.describe(
        &[cp1, cp2, cp3, w1],
        &format!("floatingAddress: {{address: 198.18.0.101}}\n{backup}"),
        API_SERVER,
    )?;
    let restore = format!("{APPLY} --yes --restore s3://ops/prod --identity");
    ws.sh("age-keygen -o /root/other.key 2>&1")?;
    refused(ws, &format!("{restore} /root/other.key"), &["not encrypted for this key"])?;

    let printed = succeed(ws, &format!("{restore} {IDENTITY} --kubeconfig-out /root/admin.conf"))?;
    assert_has(&printed, &["The cluster at 198.18.0.101:6443", "Every node is Ready."]);
    for host in [cp1, cp3] {
        let server = format!("--server=https://{}:6443", host.address());
        assert_eq!(
            host.kubectl([&server, "get", "secret/till", "-ojsonpath={.data.pin}"])?,
            "MTIzNA=="
        );
    }
    assert_eq!(cluster::members(cp1)?, "cp1 cp2 cp3");
    eventually(w1, "pgrep -x httpd")?;
    assert_has(&succeed(ws, &format!("{restore} {IDENTITY}"))?, &["Nothing was changed."]);
    assert_eq!(
        ws.sh("find /var/tmp -name 'kubetide-*'")?
            + &cp1.sh("find /var/lib -maxdepth 3 -path '*kubetide/incoming*'")?,
        ""
    );
    Ok(())
}
