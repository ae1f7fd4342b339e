//! Hosts as Kubespray leaves them: cleaned by its own reset, and with etcd keys of their own.

use anyhow::{Result, ensure};
use kubetide_lab::Host;
use kubetide_lab::cluster::{self, CONFIG};
use kubetide_lab::fixtures::{CERTIFICATE_KEY, KubeadmConfig};

use super::kubespray::{ETCD, ETCD_SSL, start_etcd};
use super::{NEW_KEY, copy, hosts};
use crate::operator::{run, succeed};
use crate::scenario;

const IGNORED: &str = "--ignore-preflight-errors=ExternalEtcdVersion";

#[test]
#[ignore = "needs the lab"]
fn a_failed_init_is_cleaned_away_and_a_host_outside_etcd_joins() -> Result<()> {
    scenario("sprayed-hosts", |lab| {
        let [cp1, cp2] = &hosts(lab, [("cp1", 11), ("cp2", 12)])?;
        start_etcd(cp1)?;
        fail_and_clean(cp1)?;
        cp1.write(CONFIG, config(""), 0o600)?;
        succeed(cp1, &format!("kubeadm init --config {CONFIG} --upload-certs {IGNORED}"))?;

        // The configuration names the first host's files, which here are links to this host's.
        copy(cp1, cp2, &format!("{ETCD_SSL}/ca*.pem"))?;
        cp2.sh(&format!(
            "cd {ETCD_SSL}
            openssl req -x509 {NEW_KEY} -subj /CN=cp2 -CA ca.pem -CAkey ca-key.pem \
                -addext basicConstraints=CA:FALSE -keyout cp2-key.pem -out cp2.pem
            ln -s cp2.pem node.pem; ln -s cp2-key.pem node-key.pem"
        ))?;
        let join = succeed(
            cp1,
            &format!(
                "kubeadm token create --print-join-command --certificate-key {CERTIFICATE_KEY}"
            ),
        )?;
        let joined = succeed(cp2, &join)?;
        ensure!(joined.contains("a new control plane instance was created"), "{joined}");
        cluster::await_api(cp2)
    })
}

/// Kubespray's reset removes the pods and the directories itself, and never calls kubeadm's.
fn fail_and_clean(host: &Host) -> Result<()> {
    let broken = config("apiServer: {extraArgs: [{name: no-such-flag, value: x}]}\n");
    let impatient = "kind: InitConfiguration\ntimeouts: {controlPlaneComponentHealthCheck: 15s, kubernetesAPICall: 5s}\n";
    host.write(CONFIG, broken.replace("kind: InitConfiguration\n", impatient), 0o600)?;
    let output = run(host, &format!("kubeadm init --config {CONFIG} {IGNORED}"))?;
    ensure!(output.code == 1, "{output}");
    host.sh("test -e /etc/kubernetes/manifests/kube-apiserver.yaml; systemctl stop kubelet
        for id in $(ctr -n k8s.io containers ls -q); do
            ctr -n k8s.io tasks rm -f $id || true; ctr -n k8s.io containers rm $id
        done
        systemctl restart containerd; rm -r /etc/kubernetes /var/lib/kubelet")
        .map(drop)
}

fn config(extra: &str) -> String {
    let files = format!(
        "caFile: {ETCD_SSL}/ca.pem, certFile: {ETCD_SSL}/node.pem, keyFile: {ETCD_SSL}/node-key.pem"
    );
    let external = format!("  external: {{endpoints: ['{ETCD}'], {files}}}\n  # ");
    let config = KubeadmConfig { endpoint: Some("198.18.0.11:6443"), extra, ..Default::default() };
    config.yaml().replace("  local:\n  ", &external)
}
