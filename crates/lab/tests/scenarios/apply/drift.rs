//! A cluster that was edited by hand is adopted, and then given files that would break it.

use anyhow::{Result, ensure};
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::fixtures::{KubeadmConfig, PodNetwork};
use kubetide_lab::workstation::{APPLY, FILE, Workstation};
use kubetide_lab::{Host, witness};

use super::{apply, changes_nothing};
use crate::control_planes::join_command;
use crate::diagnosis::finds;
use crate::operator::{assert_has, eventually, refused, run, succeed};
use crate::recovery::{ENCRYPTION, ENCRYPTION_FILE};
use crate::scenario;

const ENCRYPT: &str = r"sed -e '/^    - kube-apiserver$/a\    - --encryption-provider-config=/encryption/keys.yaml' \
    -e '/^    volumeMounts:/a\    - {name: keys, mountPath: /encryption, readOnly: true}' \
    -e '/^  volumes:/a\  - {name: keys, hostPath: {path: /etc/encryption}}' \
    /etc/kubernetes/manifests/kube-apiserver.yaml >/root/edited
    mv /root/edited /etc/kubernetes/manifests/kube-apiserver.yaml; pkill -KILL -x kube-apiserver";
const KUBECTL: &str = "kubectl --kubeconfig /etc/kubernetes/admin.conf";

#[test]
#[ignore = "needs the lab"]
fn a_flag_that_was_added_by_hand_reaches_the_next_control_plane() -> Result<()> {
    scenario("drift", |lab| {
        let workstation = &Workstation::new(lab)?;
        let ws = &workstation.0;
        let [cp1, cp2] = &lab.hosts([("cp1", 11), ("cp2", 12)])?;
        workstation.trust(&[cp1, cp2])?;
        let config = KubeadmConfig { endpoint: Some("198.18.0.11:6443"), ..Default::default() };
        cluster::init(Tool::Kubeadm, cp1, &config)?;
        cluster::add_pod_network(cp1, &PodNetwork::default())?;
        cp1.write(ENCRYPTION_FILE, ENCRYPTION, 0o600)?;
        cp1.sh(ENCRYPT)?;
        eventually(
            cp1,
            &format!("{KUBECTL} get pods -nkube-system -oyaml | grep -e --encryption-"),
        )?;

        assert_has(&finds(cp1, "arguments-not-stored")?, &["--encryption-provider-config"]);
        let join = join_command(cp1)?;
        refused(cp2, &join, &["would write new ones in the clear", "[Encryption]"])?;

        let ssh = "kind: Cluster\nssh: {identityFile: key, knownHostsFile: known}\n";
        let exported = succeed(cp1, "kubetide apply --export")?.replacen("kind: Cluster\n", ssh, 1);
        ws.write(FILE, &exported, 0o600)?;
        apply(ws, "")?;
        changes_nothing(ws)?;
        a_server_that_rejects_kubelets_is_rolled_back(ws, cp1, &exported)?;

        let grown = "hosts:\n- {name: cp2, address: 198.18.0.12, role: control-plane}\n";
        let grown = exported.replacen("hosts:\n", grown, 1);
        ws.write(FILE, &grown, 0o600)?;
        only_the_same_keys_join(ws, cp2, &join)?;
        cp2.kubectl("--server=https://198.18.0.12:6443 create secret generic till".split(' '))?;
        let stored = cp2.etcdctl(["get", "/registry/secrets/default/till", "-wfields"])?;
        assert_has(&stored, &["k8s:enc:aescbc"]);

        cp2.write(ENCRYPTION_FILE, other_keys(), 0o600)?;
        fails_either_way(ws, 1, "do not have the same encryption configuration")?;
        cp2.write(ENCRYPTION_FILE, ENCRYPTION, 0o600)?;
        let taints = "---\n{apiVersion: kubeadm.k8s.io/v1beta4, kind: InitConfiguration, \
            nodeRegistration: {taints: [{key: gpu, effect: NoSchedule}]}}\n";
        ws.write(FILE, grown + taints, 0o600)?;
        fails_either_way(ws, 3, "the Node lacks the taint gpu")
    })
}

fn other_keys() -> String {
    ENCRYPTION.replace("secret: MDEy", "secret: OTk5")
}

fn fails_either_way(workstation: &Host, code: i32, phrase: &str) -> Result<()> {
    for flag in ["--dry-run", "--yes"] {
        let output = run(workstation, &format!("{APPLY} {flag}"))?;
        ensure!(output.code == code, "{output}");
        assert_has(&output.stderr, &[phrase]);
    }
    Ok(())
}

fn a_server_that_rejects_kubelets_is_rolled_back(ws: &Host, cp1: &Host, good: &str) -> Result<()> {
    let with = |name: &str, value: &str| {
        let first = "- name: encryption-provider-config\n";
        ws.write(
            FILE,
            good.replace(first, &format!("- {{name: {name}, value: {value}}}\n  {first}")),
            0o600,
        )
    };
    let server = cp1.sh("pgrep -x kube-apiserver")?;
    with("audit-policy-file", "/encryption/none.yaml")?;
    fails_either_way(ws, 3, "needs /etc/encryption/none.yaml, which this host lacks")?;
    assert_eq!(cp1.sh("pgrep -x kube-apiserver")?, server);

    with("authorization-mode", "RBAC")?;
    let output = run(ws, &format!("{APPLY} --yes"))?;
    ensure!(output.code == 1, "{output}");
    assert_has(&output.stderr, &["the kubelet cannot work", "rolled back"]);
    cp1.sh("pgrep -ax kube-apiserver | grep -e --authorization-mode=Node,RBAC")?;
    ws.write(FILE, good, 0o600)?;
    apply(ws, "")?;
    cp1.kubectl(["wait", "node/cp1", "--for=condition=Ready", "--timeout=4m"]).map(drop)
}

fn only_the_same_keys_join(workstation: &Host, host: &Host, join: &str) -> Result<()> {
    let line = &format!("{APPLY} --yes");
    refused(workstation, line, &["needs /etc/encryption/keys.yaml, which this host lacks"])?;
    host.write(ENCRYPTION_FILE, other_keys(), 0o600)?;
    let phrases = &["does not have the encryption keys of the other control planes"];
    refused(workstation, line, phrases)?;
    refused(host, join, phrases)?;
    witness::assert_clean(host)?;
    host.write(ENCRYPTION_FILE, ENCRYPTION, 0o600)?;
    apply(workstation, "").map(drop)
}
