//! Three control planes and a worker, left to their timers.

use anyhow::{Result, ensure};
use kubetide_lab::maintenance::{self, fill_etcd};
use kubetide_lab::workstation::{ANNOUNCED, APPLY, FILE, Workstation};
use kubetide_lab::{Host, Traffic, cluster};

use super::{QUOTA, assert_takes_writes};
use crate::certificates::{EACH_CERTIFICATE, EXPIRE};
use crate::operator::{assert_has, eventually, refused, run, succeed, together};
use crate::scenario;

const KUBECTL: &str = "kubectl --kubeconfig /etc/kubernetes/admin.conf --request-timeout 5s";
const CURRENT: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";

#[test]
#[ignore = "needs the lab"]
fn a_cluster_outlasts_a_full_etcd_and_a_year_without_power() -> Result<()> {
    scenario("unattended", |lab| {
        let workstation = &Workstation::new(lab)?;
        let ws = &workstation.0;
        let [cp1, cp2, cp3, w1] =
            &lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13), ("w1", 21)])?;
        let (hosts, planes) = (&[cp1, cp2, cp3, w1], &[cp1, cp2, cp3]);
        workstation.trust(hosts)?;
        let file = Workstation::file(hosts, ANNOUNCED, "").replace("  local:\n", QUOTA);
        ws.write(
            FILE,
            file.replace(
                "kind: KubeletConfiguration\n",
                "kind: KubeletConfiguration\nserverTLSBootstrap: true\n",
            ),
            0o600,
        )?;
        succeed(ws, &format!("{APPLY} --yes"))?;

        ask_for_the_api_servers_name(w1)?;
        hosts.iter().try_for_each(|host| maintenance::release_timer(host))?;
        eventually(
            cp1,
            "curl -s --cacert /etc/kubernetes/pki/ca.crt https://198.18.0.21:10250/healthz",
        )?;
        eventually(
            cp1,
            &format!(
                "{KUBECTL} get -nkube-system lease/kubetide-backup -oyaml | grep last-success"
            ),
        )?;
        eventually(
            cp1,
            &format!("{KUBECTL} get node/w1 -oyaml | grep kubetide.dev/kubelet-certificate"),
        )?;
        hosts.iter().try_for_each(|host| maintenance::hold_timer(host))?;
        ensure!(
            !cp1.kubectl(["get", "node/w1", "-oyaml"])?.contains("PRIVATE KEY"),
            "the Node has the kubelet's key"
        );
        assert_has(&succeed(cp2, "kubetide maintain")?, &["the request greedy", "Nothing is due."]);
        let archives =
            planes.iter().map(|host| host.sh("ls /var/backups/kubetide 2>/dev/null || true"));
        assert_eq!(archives.collect::<Result<String>>()?.lines().count(), 1);

        let client = Traffic::writes(lab, cp1)?;
        cluster::make_leader(cp1, planes)?;
        let defrag = run(cp2, "kubetide etcd defrag --all")?;
        let last = defrag.stderr.lines().rfind(|line| line.contains("defragment the etcd member"));
        assert_has(last.unwrap_or_default(), &["member cp1"]);
        defrag.ok()?;
        client.assert_no_write_lost(cp1)?;

        fill_etcd(cp1, false)?;
        run(cp3, "kubetide doctor --fix --yes")?;
        assert_takes_writes_soon(cp1, "after-compaction")?;
        fill_etcd(cp1, true)?;
        refused(ws, &format!("{APPLY} --yes"), &["etcd is full"])?;
        run(ws, &format!("kubetide doctor --fix --yes -f {FILE}"))?;
        assert_takes_writes_soon(cp1, "after-quota")?;
        assert_has(&succeed(cp1, "kubetide etcd members")?, &["cp3", "leader"]);

        expire_everything(planes, w1)?;
        hosts.iter().try_for_each(|host| host.power_off())?;
        together(hosts, Host::boot)?;
        together(hosts, maintenance::release_timer)?;
        for host in planes {
            eventually(host, &format!("{EACH_CERTIFICATE}; each_certificate -checkend 86400"))?;
            eventually(host, r#"curl -sf 127.0.0.1:10281 | grep 'failed{duty="certificates"} 0'"#)?;
        }
        eventually(w1, &format!("openssl x509 -in {CURRENT} -noout -checkend 3600"))?;
        cluster::start_pods(cp1, "later", w1, 1)?;
        cluster::await_pods(cp1, "later", 1).map(drop)
    })
}

/// The floating address has to come back first.
fn assert_takes_writes_soon(host: &Host, name: &str) -> Result<()> {
    eventually(host, &format!("{KUBECTL} get --raw /readyz"))?;
    assert_takes_writes(host, name)
}

fn ask_for_the_api_servers_name(worker: &Host) -> Result<()> {
    worker.sh(r#"request=$(openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout /dev/null \
          -subj /O=system:nodes/CN=system:node:w1 -addext subjectAltName=DNS:w1,DNS:kubernetes.default 2>/dev/null | base64 -w0)
        echo "{apiVersion: certificates.k8s.io/v1, kind: CertificateSigningRequest, metadata: {name: greedy}, spec:
          {request: $request, signerName: kubernetes.io/kubelet-serving, usages: [digital signature, server auth]}}" |
          sed '1i---' | kubectl --kubeconfig /etc/kubernetes/kubelet.conf create --validate=false -f -"#).map(drop)
}

fn expire_everything(planes: &[&Host; 3], worker: &Host) -> Result<()> {
    let cp1 = planes[0];
    cp1.write("/root/w1.pem", worker.read(CURRENT)?, 0o600)?;
    let lapsed = cp1.sh("cd /etc/kubernetes/pki; openssl x509 -in /root/w1.pem -CA ca.crt -CAkey ca.key -not_before 20200101000000Z -not_after 20210101000000Z")?;
    // As its timer would have published it.
    cp1.kubectl([
        "annotate",
        "--overwrite",
        "node/w1",
        &format!("kubetide.dev/kubelet-certificate={lapsed}"),
    ])?;
    worker.write("/root/lapsed.crt", lapsed, 0o600)?;
    worker.sh(&format!(
        "openssl pkey <{CURRENT} | cat /root/lapsed.crt - >/root/new; cat /root/new >{CURRENT}"
    ))?;
    together(planes, |host| {
        let kubelets =
            "{ expired ca <$current; openssl pkey <$current; } >/root/new; cat /root/new >$current";
        host.sh(&format!("{EACH_CERTIFICATE}\n{EXPIRE}\n{kubelets}")).map(drop)
    })
}
