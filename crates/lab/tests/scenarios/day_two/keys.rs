//! New CAs and keys for a running cluster.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::maintenance::ETCDCTL;
use kubetide_lab::workstation::{ANNOUNCED, APPLY, FILE, Workstation};
use kubetide_lab::{Host, Traffic, fixtures, witness};

use super::fails;
use crate::operator::{assert_has, eventually, refused, succeed, together};
use crate::scenario;

const KUBECTL: &str = "kubectl --kubeconfig /etc/kubernetes/admin.conf --request-timeout 5s";
const CAS: &str = "cd /etc/kubernetes/pki; cat ca.crt etcd/ca.crt front-proxy-ca.crt";

fn rotate(what: &str) -> String {
    format!("kubetide rotate {what} -f {FILE} --yes")
}

/// A pod that keeps writing as its service account.
fn start_writer(cp1: &Host, node: &Host) -> Result<()> {
    let script = "trap 'exit 0' TERM; while sleep 2; do /loader /kubectl label --overwrite sa/default at=$(date +%s); done";
    let pods = fixtures::busybox_deployment("writer", node.name(), 1);
    let (head, _) = pods.split_once("          command:").context("it has no command")?;
    let kubectl = node.sh("realpath $(command -v kubectl)")?;
    cp1.kubectl(
        "create rolebinding writer --clusterrole edit --serviceaccount default:default".split(' '),
    )?;
    cp1.apply(&format!(
        "{head}          command: [sh, -c, \"{script}\"]\n          volumeMounts: [{{name: kubectl, mountPath: /kubectl}}, {{name: loader, mountPath: /loader}}]\n      \
         volumes: [{{name: kubectl, hostPath: {{path: {}}}}}, {{name: loader, hostPath: {{path: {}}}}}]\n", kubectl.trim(),
node.sh("realpath /lib*/ld-linux* | sed -n 1p")?.trim()
    ))?;
    assert_writer_works(cp1)
}

fn assert_writer_works(cp1: &Host) -> Result<()> {
    let now = cp1.sh("date +%s")?;
    eventually(
        cp1,
        &format!("(($({KUBECTL} get sa/default -ojsonpath={{.metadata.labels.at}}) + 0 > {now}))"),
    )
    .map(drop)
}

fn assert_no_node_was_lost(cp1: &Host) -> Result<()> {
    assert_eq!(
        cp1.kubectl("get events -A --field-selector reason=NodeNotReady -oname".split(' '))?,
        ""
    );
    Ok(())
}

fn restart_pods(cp1: &Host) -> Result<()> {
    cp1.kubectl("delete pods -A -l !tier".split(' '))?;
    assert_writer_works(cp1)
}

/// Kills it once a host has been sent this stage.
fn kill_in(ws: &Host, line: &str, stage: &str) -> Result<()> {
    let mut running = ws.spawn(line.split(' '))?;
    while !running
        .next_line()?
        .with_context(|| format!("it never came to {stage}"))?
        .contains(stage)
    {}
    std::thread::sleep(Duration::from_secs(1));
    running.kill()?;
    running.wait().map(drop)
}

#[test]
#[ignore = "needs the lab"]
fn the_cas_are_replaced_under_load_with_a_kill_in_each_stage() -> Result<()> {
    scenario("rotate", |lab| {
        let workstation = &Workstation::new(lab)?;
        let ws = &workstation.0.with_deadline(Duration::from_mins(20));
        let [cp1, cp2, cp3, w1] =
            &lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13), ("w1", 21)])?;
        workstation.create(&[cp1, cp2, cp3, w1], ANNOUNCED)?;
        start_writer(cp1, w1)?;
        let (old, line) = (cp1.sh(CAS)?, &rotate("ca"));
        cp1.sh("cp /etc/kubernetes/admin.conf /root/leaked.conf")?;
        let client = Traffic::writes(lab, cp1)?;

        kill_in(ws, line, "cp2: trust the new CAs too")?;
        kill_in(ws, line, "cp2: switch to the new CAs")?;
        fails(
            ws,
            line,
            &["started before the new one", "default/writer-", "kube-system/kube-proxy-"],
        )?;
        assert_writer_works(cp1)?;
        client.assert_no_write_lost(cp1)?;
        cp1.etcdctl(["del", "--prefix", "/registry/configmaps/default/write-"])?;

        assert_no_node_was_lost(cp1)?;
        restart_pods(cp1)?;
        w1.cut()?;
        fails(ws, line, &["cannot end before w1 has the new CA"])?;
        w1.heal()?;
        let client = Traffic::writes(lab, cp1)?;
        kill_in(ws, line, "cp2: serve the API")?;
        kill_in(ws, line, "cp2: drop the old CAs")?;
        assert_has(&succeed(ws, line)?, &["--discovery-token-ca-cert-hash sha256:"]);
        assert_writer_works(cp1)?;
        client.assert_no_write_lost(cp1)?;

        for host in [cp1, cp2, cp3] {
            let new = host.sh(CAS)?;
            assert_eq!(
                new.split_inclusive("END CERTIFICATE-----\n")
                    .map(|ca| old.contains(ca))
                    .collect::<Vec<_>>(),
                [false; 3]
            );
        }
        let trusting = "--certificate-authority /etc/kubernetes/pki/ca.crt --embed-certs";
        let leaked = cp1.sh(&format!("export KUBECONFIG=/root/leaked.conf; kubectl config set-cluster kubernetes {trusting}; ! kubectl get nodes 2>&1"))?;
        assert_has(&leaked, &["You must be logged in"]);
        w1.sh("! grep -rs 'PRIVATE KEY' /var/lib/kubetide")?;

        let w2 = &lab.host("w2", 22)?;
        cluster::join(Tool::Kubetide, cp1, w2)?;
        succeed(w2, "kubetide reset --yes")?;
        cp1.kubectl(["delete", "node/w2", "--ignore-not-found"])?;
        cluster::join(Tool::Kubeadm, cp1, w2)?;
        succeed(cp2, "kubeadm certs renew all")?;
        succeed(cp2, "kubetide restart etcd")?;
        succeed(ws, &format!("kubetide restart kube-apiserver -f {FILE}"))?;
        assert_has(&succeed(ws, &format!("{APPLY} --yes"))?, &["Nothing was changed."]);
        Ok(())
    })
}

#[test]
#[ignore = "needs the lab"]
fn an_expired_ca_is_replaced() -> Result<()> {
    scenario("expired-ca", |lab| {
        let workstation = &Workstation::new(lab)?;
        let [cp1, cp2, cp3, w1] =
            &lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13), ("w1", 21)])?;
        let (ws, hosts) = (&workstation.0, &[cp1, cp2, cp3, w1]);
        workstation.create(hosts, ANNOUNCED)?;
        for name in ["ca", "etcd/ca"] {
            let path = format!("/etc/kubernetes/pki/{name}");
            let expired = cp1.sh(&format!("openssl x509 -in {path}.crt -key {path}.key -not_before 20100101000000Z -not_after 20200101000000Z"))?;
            hosts[..3]
                .iter()
                .try_for_each(|host| host.write(&format!("{path}.crt"), &expired, 0o644))?;
        }
        w1.write("/etc/kubernetes/pki/ca.crt", cp1.read("/etc/kubernetes/pki/ca.crt")?, 0o644)?;
        together(hosts, |host| {
            host.sh(r#"sed -i "s|\(certificate-authority-data:\).*|\1 $(base64 -w0 /etc/kubernetes/pki/ca.crt)|" /etc/kubernetes/*.conf"#)?;
            host.power_off()
        })?;
        together(hosts, Host::boot)?;
        refused(cp1, "kubetide certs renew all", &["expired", "kubetide rotate ca"])?;

        succeed(ws, &rotate("ca"))?;
        cp1.kubectl("delete pods -A -l !tier --wait=false".split(' '))?;
        cluster::start_pods(cp1, "later", w1, 1)?;
        cluster::await_pods(cp1, "later", 1)?;
        succeed(ws, &format!("kubetide certs renew all --restart -f {FILE}")).map(drop)
    })
}

#[test]
#[ignore = "needs the lab"]
fn secrets_are_encrypted_and_their_key_and_the_tokens_are_replaced() -> Result<()> {
    scenario("encrypt", |lab| {
        let workstation = &Workstation::new(lab)?;
        let (ws, [cp1, cp2]) = (&workstation.0, &lab.hosts([("cp1", 11), ("cp2", 12)])?);
        workstation.create(&[cp1], ANNOUNCED)?;
        cp1.kubectl("create secret generic till --from-literal=pin=open-sesame".split(' '))?;
        refused(ws, &rotate("encryption-key"), &["does not encrypt"])?;
        let keys = || {
            let values = format!("{} get --prefix /registry/secrets/ --print-value-only", ETCDCTL);
            cp1.sh(&format!(
                "{values} | grep -aoE 'open-sesame|k8s:enc:secretbox:v1:[^:]+|^k8s.$' | sort -u"
            ))
        };
        assert_has(&keys()?, &["open-sesame"]);

        workstation.trust(&[cp2])?;
        workstation.describe(&[cp1], &format!("{ANNOUNCED}encryptSecrets: true\n"), "")?;
        witness::kill_after(
            ws,
            &Vec::from_iter(format!("{APPLY} --yes").split(' ')),
            "reconfigure",
        )?;
        succeed(ws, &format!("{APPLY} --yes"))?;
        let first = keys()?;
        ensure!(first.starts_with("k8s:enc:") && first.lines().count() == 1, "{first}");
        succeed(cp1, "kubetide backup /root/before.tar.zst")?;

        // The file leaves the field out, and a new control plane still gets the key.
        workstation.describe(&[cp1, cp2], ANNOUNCED, "")?;
        succeed(ws, &format!("{APPLY} --yes"))?;
        succeed(ws, &rotate("encryption-key"))?;
        let second = keys()?;
        ensure!(second != first && second.lines().count() == 1, "{second}");
        let pin = |host: &Host| {
            host.kubectl([
                &format!("--server=https://{}:6443", host.address()),
                "get",
                "secret/till",
                "-ojsonpath={.data.pin}",
            ])
        };
        assert_eq!(pin(cp2)?, "b3Blbi1zZXNhbWU=");

        start_writer(cp1, cp1)?;
        let token = cp1.kubectl(["create", "token", "default"])?;
        fails(ws, &rotate("service-account-key"), &["default/writer-"])?;
        restart_pods(cp1)?;
        succeed(ws, &rotate("service-account-key"))?;
        assert_writer_works(cp1)?;
        assert_has(
            &cp1.sh(&format!(
                "curl -sk -H 'Authorization: Bearer {}' https://198.18.0.100:6443/api",
                token.trim()
            ))?,
            &["Unauthorized"],
        );

        assert_no_node_was_lost(cp1)?;
        cp2.power_off()?;
        succeed(cp1, "kubetide restore /root/before.tar.zst --yes --powered-off cp2")?;
        assert_eq!(pin(cp1)?, "b3Blbi1zZXNhbWU=");
        Ok(())
    })
}
