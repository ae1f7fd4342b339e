//! `status` and `doctor` on a cluster that kubeadm made.

use anyhow::{Context, Result, ensure};
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::fixtures::{KubeadmConfig, PodNetwork};
use kubetide_lab::{Host, Lab, binary_under_test, lockstep, witness};
use serde_json::Value;

use super::{
    SWAP_OFF, SWAP_ON, VERIFY, assert_fits, await_health, findings, finds, tells_its_cgroup_driver,
};
use crate::control_planes::{join_command, join_together, stop_static_pod};
use crate::operator::{assert_has, refused, run, succeed, together};
use crate::scenario;

const AUDIT: &str = "apiServer:
  extraArgs:
  - {name: audit-policy-file, value: /var/log/audit/policy}
  - {name: audit-log-path, value: /var/log/audit/log}
  extraVolumes: [{name: audit, hostPath: /var/log/audit, mountPath: /var/log/audit}]
";
const POLICY: &str = "apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules: [{level: Metadata}]";
const STALE_CONFIG: &str = r#"echo '{"cniVersion": "1.0.0", "name": "k8s-pod-network", "plugins": [{"type": "calico"}]}' >/etc/cni/net.d/10-calico.conflist"#;

#[test]
#[ignore = "needs the lab"]
fn it_finds_each_fault_and_fixes_the_safe_ones() -> Result<()> {
    scenario("doctor", |lab| {
        let [cp1, cp2, cp3, w1] =
            &lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13), ("w1", 21)])?;
        together(&[cp1, cp2, cp3, w1], |host| host.write("/var/log/audit/policy", POLICY, 0o644))?;
        cluster::init(
            Tool::Kubeadm,
            cp1,
            &KubeadmConfig {
                endpoint: Some("198.18.0.11:6443"),
                extra: AUDIT,
                ..Default::default()
            },
        )?;
        cluster::add_pod_network(cp1, &PodNetwork::default())?;
        let join = join_command(cp1)?;
        let worker_join = cluster::join_command(Tool::Kubetide, cp1)?.join(" ");
        writes_nothing(cp1, w1, &["kubetide status", "kubetide doctor"], &[&join, &worker_join])?;
        cluster::join(Tool::Kubeadm, cp1, w1)?;
        [cp1, w1].into_iter().try_for_each(await_health)?;
        faults_of_a_worker(w1)?;
        faults_of_a_control_plane(cp1, w1)?;

        join_together(&[cp2], &join)?;
        a_learner_is_left_alone_until_it_is_abandoned(cp1, cp3, &join)?;
        succeed(cp3, &join)?;
        succeed(cp1, "kubetide agent install --vip 198.18.0.100")?;
        for host in [cp2, cp3] {
            fixes(host, "agent-missing")?;
        }
        await_health(cp1)?;
        shows_the_cluster(lab, cp1)?;
        cp2.sh("systemctl stop kubetide-agent")?;
        finds(cp2, "agent-down")?;
        succeed(cp2, "kubetide agent install")?;

        w1.sh("kubeadm reset -f 2>&1")?;
        fixes(w1, "reset-leftovers")?;
        witness::assert_clean(w1)?;
        a_control_plane_loses_its_address(cp1, cp3)?;
        says_whether_the_api_or_etcd_is_down(cp1, cp2)
    })
}

/// Judged by the API server's audit log, and by what `host` has on its disk.
fn writes_nothing(api: &Host, host: &Host, commands: &[&str], dry_runs: &[&str]) -> Result<()> {
    let state = || {
        host.sh("find /etc /opt /var/lib/kubetide /run/kubetide.lock -printf '%p %s %T@\n' 2>/dev/null | sort || true")
    };
    let (before, start) = (state()?, api.read("/var/log/audit/log")?.lines().count());
    commands.iter().try_for_each(|command| run(host, command).map(drop))?;
    dry_runs
        .iter()
        .try_for_each(|command| succeed(host, &format!("{command} --dry-run")).map(drop))?;
    assert_eq!(state()?, before);
    let log = api.read("/var/log/audit/log")?;
    let ours: Vec<_> =
        log.lines().skip(start).filter(|line| line.contains("\"userAgent\":\"kubetide/")).collect();
    ensure!(!ours.is_empty(), "the audit log has no request of kubetide's");
    let is_read = |line: &&str| {
        ["get", "list"].iter().any(|verb| line.contains(&format!("\"verb\":\"{verb}\"")))
    };
    assert_eq!(ours.into_iter().find(|line| !is_read(line)), None);
    Ok(())
}

fn fixes(host: &Host, ids: &str) -> Result<()> {
    assert_has(&finds(host, ids)?, &["doctor --fix can do this"]);
    refused(host, "kubetide doctor --fix", &["The plan:", "not confirmed"])?;
    ensure!([0, 4].contains(&run(host, "kubetide doctor --fix --yes")?.code), "it failed");
    let again: Value =
        serde_json::from_str(&host.run("kubetide doctor --fix --yes -ojson".split(' '))?.stdout)?;
    ensure!(
        again["changed"] == false && !again.to_string().contains("\"fixable\":true"),
        "{again:#}"
    );
    Ok(())
}

fn certificate_until(path: &str, end: &str) -> String {
    format!(
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=x -not_before 20000101000000Z -not_after {end} -out {path} -keyout /root/key 2>&1"
    )
}

fn faults_of_a_worker(w1: &Host) -> Result<()> {
    let current = "/var/lib/kubelet/pki/kubelet-client-current.pem";
    let expire =
        format!("mv {current} /root/current; {}", certificate_until(current, "20010101000000Z"));
    let faults = [
        (SWAP_ON, SWAP_OFF, "swap"),
        ("sysctl -q net.ipv4.ip_forward=0", "sysctl -q net.ipv4.ip_forward=1", "forwarding-off"),
        (
            "systemctl -q disable kubelet",
            "ln -s ../kubelet.service /etc/systemd/system/multi-user.target.wants; systemctl daemon-reload",
            "kubelet-disabled",
        ),
        (
            "mv /opt/cni/bin/labnet /usr/lib/cni",
            "mv /usr/lib/cni/labnet /opt/cni/bin",
            "cni-plugin-missing",
        ),
        (
            "ip address add 198.18.0.11/32 dev lo",
            "ip address del 198.18.0.11/32 dev lo",
            "address-without-api",
        ),
        (
            "ip address add 10.100.0.1/24 dev eth0",
            "ip address del 10.100.0.1/24 dev eth0",
            "subnet-overlap",
        ),
        (&expire, &format!("mv /root/current {current}"), "certificate-expired"),
        (
            "sed -i s/r:.systemd/r:\\ cgroupfs/ /var/lib/kubelet/config.yaml",
            "sed -i s/cgroupfs/systemd/ /var/lib/kubelet/config.yaml",
            "cgroup-driver",
        ),
        (
            "sed -i s/198.18.0.11/api.lab.test/ /etc/kubernetes/kubelet.conf",
            "sed -i s/api.lab.test/198.18.0.11/ /etc/kubernetes/kubelet.conf",
            "endpoint-unresolved",
        ),
        (
            "systemctl stop kubelet; systemd-run -u squatter socat TCP-LISTEN:10250 - 2>&1",
            "systemctl stop squatter; systemctl start kubelet",
            "kubelet-down port-in-use",
        ),
        ("systemctl stop containerd", "systemctl restart containerd kubelet", "runtime-down"),
    ];
    for (plant, undo, ids) in faults {
        w1.sh(plant)?;
        if ids == "cgroup-driver" && tells_its_cgroup_driver(w1) {
            ensure!(!findings(w1)?.contains(&ids.into()), "it warns of a setting that is ignored");
        } else {
            finds(w1, ids)?;
        }
        w1.sh(undo)?;
    }
    w1.sh("mv /etc/kubernetes/kubelet.conf /root")?;
    ensure!(!findings(w1)?.contains(&"reset-leftovers".into()), "it would reset a running node");
    w1.sh("mv /root/kubelet.conf /etc/kubernetes")?;
    w1.sh(STALE_CONFIG)?;
    fixes(w1, "cni-config-shadowed")?;
    w1.sh("ls /var/lib/kubetide/set-aside/doctor-*/net.d/10-calico.conflist")?;
    await_health(w1)
}

fn faults_of_a_control_plane(cp1: &Host, w1: &Host) -> Result<()> {
    let certificate = "/etc/kubernetes/pki/front-proxy-client.crt";
    cp1.sh(&format!(
        "mv {certificate} /root/good.crt; {}",
        certificate_until(certificate, "$(date -ud +9days +%Y%m%d%H%M%SZ)")
    ))?;
    cp1.apply("{apiVersion: v1, kind: Node, metadata: {name: cp9, labels: {node-role.kubernetes.io/control-plane: ''}}, status: {nodeInfo: {kubeletVersion: v1.29.0}}}")?;
    finds(cp1, "certificate-expiring node-without-member node-not-ready version-skew")?;
    cp1.sh(&format!("mv /root/good.crt {certificate}"))?;
    cp1.sh("sed '/client-key-data/d; s/client-certificate-data.*/token: stale/' /etc/kubernetes/admin.conf >/root/stale")?;
    let printed = run(cp1, "kubetide doctor --kubeconfig /root/stale")?.stdout;
    ensure!(
        printed.contains("[credential-rejected]") && !printed.contains("[api-down]"),
        "{printed}"
    );
    cp1.kubectl(["delete", "node", "cp9"])?;

    let status = "{\"data\": {\"ClusterStatus\": \"apiEndpoints: {cp1: {bindPort: 6443}, old: {bindPort: 6443}}\"}}";
    cp1.kubectl(["patch", "-nkube-system", "cm/kubeadm-config", "--patch", status])?;
    let dry_runs = [
        "kubetide reset",
        &format!("kubetide remove {} --delete-unmanaged-pods", w1.name()),
        "kubetide token create --print-join-command --control-plane",
        "kubetide agent install --vip 198.18.0.100",
        "kubetide agent uninstall",
        "kubetide endpoint set 198.18.0.11",
        VERIFY,
    ];
    writes_nothing(cp1, cp1, &[], &dry_runs)?;
    cp1.sh("cp /etc/kubernetes/manifests/kube-scheduler.yaml{,.bak}")?;
    let reads = ["kubetide status", "kubetide doctor", "kubetide doctor --fix --dry-run"];
    writes_nothing(cp1, cp1, &reads, &[])?;
    refused(cp1, "kubetide agent install --vip 198.18.0.100", &["[static-pod-shadowed]"])?;
    fixes(cp1, "stale-cluster-status static-pod-shadowed")?;
    await_health(cp1)
}

fn a_learner_is_left_alone_until_it_is_abandoned(
    cp1: &Host,
    host: &Host,
    join: &str,
) -> Result<()> {
    lockstep::kill_after(host, &Vec::from_iter(join.split(' ')), |step| {
        let has_learner = step.kind == "add-learner";
        if has_learner {
            // The join stands still, and still has its lock.
            let printed =
                run(cp1, "kubetide doctor").map(|output| output.stdout).unwrap_or_default();
            assert!(
                printed.contains("[membership-changing]") && !printed.contains("abandoned"),
                "{printed}"
            );
        }
        has_learner
    })?
    .context("no learner")?;
    fixes(cp1, "abandoned-learner even-voters")?;
    assert_eq!(cluster::members(cp1)?, "cp1 cp2");
    Ok(())
}

fn shows_the_cluster(lab: &Lab, cp1: &Host) -> Result<()> {
    let printed = succeed(cp1, "kubetide status")?;
    assert_fits(&printed);
    assert_has(&printed, &["leader", "yes", "364d", "3 of 3 ready", "the endpoint is the address"]);
    assert_has(
        &cp1.sh("head -1 <(kubetide status --watch -ojson 2>&1); pkill -f '^kubetide status'")?,
        &["\"survives\":0"],
    );

    let kubeconfig = tempfile::NamedTempFile::new()?;
    std::fs::write(&kubeconfig, cp1.read("/etc/kubernetes/admin.conf")?)?;
    let program = binary_under_test()?.context("no program is under test")?;
    let output = lab.outside([
        program.as_os_str(),
        "status".as_ref(),
        "--kubeconfig".as_ref(),
        kubeconfig.path().as_os_str(),
    ])?;
    assert_has(&output.ok()?, &["3 of 3 voters healthy"]);
    Ok(())
}

fn a_control_plane_loses_its_address(cp1: &Host, cp3: &Host) -> Result<()> {
    cp3.sh("ip address del 198.18.0.13/24 dev eth0; ip address add 198.18.0.33/24 dev eth0")?;
    finds(cp3, "address-changed")?;
    cp3.power_off()?;
    assert_has(&finds(cp1, "dead-voter")?, &["kubetide remove cp3"]);
    assert_has(&succeed(cp1, "kubetide status")?, &["voter down", "2 of 3 voters"]);
    run(cp1, "kubetide doctor --fix --yes")?;
    assert_eq!(cluster::members(cp1)?, "cp1 cp2 cp3", "its Node still exists");
    cp1.kubectl(["delete", "node", "cp3"])?;
    fixes(cp1, "member-without-node")?;
    assert_eq!(cluster::members(cp1)?, "cp1 cp2");
    Ok(())
}

fn says_whether_the_api_or_etcd_is_down(cp1: &Host, cp2: &Host) -> Result<()> {
    stop_static_pod(cp1, "kube-apiserver")?;
    finds(cp1, "api-down endpoint-down")?;
    cp2.sh("pkill -STOP -x kube-apiserver")?;
    assert_has(&succeed(cp1, "kubetide status")?, &["The API is down", "etcd has its quorum"]);
    assert_has(
        &finds(cp1, "api-down")?,
        &["although etcd has its quorum", "could not check Nodes"],
    );
    ensure!(!findings(cp1)?.contains(&"quorum-lost".into()), "it blames etcd");

    cp2.sh("pkill -CONT -x kube-apiserver")?;
    cp1.power_off()?;
    assert_has(&succeed(cp2, "kubetide status")?, &["etcd has lost its quorum: 1 of 2 voters"]);
    assert_has(&finds(cp2, "quorum-lost")?, &["because etcd has no quorum"]);
    Ok(())
}
