//! What is caught before the first change, and what ends a wait early.

use anyhow::{Context, Result, ensure};
use kubetide_lab::cluster::{self, CONFIG};
use kubetide_lab::demo::worker_join_command;
use kubetide_lab::fixtures::{KubeadmConfig, PodNetwork};
use kubetide_lab::{Host, witness};

use super::{SWAP_OFF, SWAP_ON, VERIFY, await_health, finds, tells_its_cgroup_driver};
use crate::operator::{assert_has, eventually, refused, run, succeed};
use crate::scenario;

const INIT: &str = "kubetide init --config /root/kubeadm.yaml";
const KUBELET_FIELDS: &str = "kind: KubeletConfiguration\n";

/// A script that makes a fault, one that takes it away, and what kubetide must say.
type Fault = (String, String, &'static [&'static str]);

fn edit(file: &str, script: &str, then: &str, phrases: &'static [&'static str]) -> Fault {
    (
        format!("cp {file} /root/before; sed -i '{script}' {file}; {then}"),
        format!("cp /root/before {file}; {then}"),
        phrases,
    )
}

fn in_containerd(script: &str, phrases: &'static [&'static str]) -> Fault {
    edit(
        "/etc/containerd/config.toml",
        script,
        "systemctl reset-failed; systemctl restart containerd",
        phrases,
    )
}

fn kubelet_of(version: &str, phrases: &'static [&'static str]) -> Fault {
    let (path, script) = ("/usr/bin/kubelet", format!("#!/bin/sh\necho Kubernetes {version}"));
    (
        format!("mv {path} /root/kubelet; echo '{script}' >{path}; chmod +x {path}"),
        format!("mv /root/kubelet {path}"),
        phrases,
    )
}

fn faults_of_any_host() -> Vec<Fault> {
    let listener = "systemd-run -u squatter socat TCP-LISTEN:10250 - 2>&1; until ss -ltn | grep -q 10250; do sleep 0.1; done";
    vec![
        in_containerd(
            "1a disabled_plugins = [\"io.containerd.grpc.v1.cri\"]",
            &["CRI plugin", "disabled_plugins"],
        ),
        in_containerd("s/pause:3.10.1/pause:0.0/", &["pull registry.k8s.io/pause:0.0"]),
        (SWAP_ON.into(), SWAP_OFF.into(), &["swap is on", "[Swap]"]),
        kubelet_of("v1.35.0", &["cgroup v1", "the kubelet is v1.35.0, and the cluster v1.34.3"]),
        (
            listener.into(),
            "systemctl stop squatter".into(),
            &["port 10250 is in use, by socat (process "],
        ),
        (
            "sysctl -q net.ipv4.ip_forward=0".into(),
            "sysctl -q net.ipv4.ip_forward=1".into(),
            &["net.ipv4.ip_forward is off"],
        ),
    ]
}

fn each_is_refused(host: &Host, command: &str, faults: Vec<Fault>) -> Result<()> {
    let has_cgroup_v1 = host.sh("test -d /sys/fs/cgroup/memory").is_ok();
    for (plant, undo, phrases) in faults {
        host.sh(&plant)?;
        let before = witness::snapshot(host)?;
        refused(
            host,
            command,
            &Vec::from_iter(
                phrases.iter().copied().filter(|it| has_cgroup_v1 || *it != "cgroup v1"),
            ),
        )?;
        assert_eq!(witness::snapshot(host)?, before);
        host.sh(&undo)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs the lab"]
fn faults_are_named_before_any_change_or_at_once() -> Result<()> {
    scenario("preflight", |lab| {
        let [cp1, w1] = &lab.hosts([("cp1", 11), ("w1", 21)])?;
        let quota = "  local:\n    extraArgs: [{name: quota-backend-bytes, value: '16000000'}]\n";
        let config = KubeadmConfig::default().yaml().replace("  local:\n", quota);
        cp1.write(CONFIG, &config, 0o600)?;
        let mut faults = faults_of_any_host();
        faults.extend([
            edit(
                CONFIG,
                "s,10.244.0.0/16,10.100.0.0/16,",
                "",
                &["10.100.0.0/16 overlaps the Service subnet"],
            ),
            edit(
                CONFIG,
                "$a controlPlaneEndpoint: api.lab.test",
                "",
                &["api.lab.test, does not resolve"],
            ),
        ]);
        let other_driver = edit(
            CONFIG,
            "/kind: Kubelet/a cgroupDriver: cgroupfs",
            "",
            &["cgroup driver is cgroupfs, and containerd's is systemd"],
        );
        if tells_its_cgroup_driver(cp1) {
            let (plant, undo, _) = other_driver;
            cp1.sh(&format!("{plant}\n{INIT} --dry-run\n{undo}"))?;
        } else {
            faults.push(other_driver);
        }
        each_is_refused(cp1, INIT, faults)?;
        refused(
            cp1,
            &format!("env https_proxy=http://127.0.0.1:1 {INIT}"),
            &["NO_PROXY", "[HTTPProxy]"],
        )?;
        what_may_be_harmless_only_warns(cp1, &config)?;
        a_hopeless_wait_ends_at_once(cp1, &config)?;

        cp1.write(CONFIG, &config, 0o600)?;
        cp1.sh("hostname CP1; mkdir -p /var/lib/etcd/lost+found")?;
        let join = worker_join_command(&succeed(cp1, INIT)?)?.join(" ");
        eventually(cp1, "kubetide status | grep host-network")?;
        finds(cp1, "cni-config-missing node-not-ready")?;
        cluster::add_pod_network(cp1, &PodNetwork::default())?;
        each_is_refused(w1, &join, faults_of_any_host())?;
        the_cluster_is_not_as_the_join_needs_it(cp1, w1, &join)?;
        a_join_waits_for_its_cluster_and_adopts_the_driver(cp1, w1, &join)?;

        [cp1, w1].into_iter().try_for_each(await_health)?;
        assert_has(&succeed(cp1, "kubetide doctor")?, &["No problem was found"]);
        assert_has(&succeed(cp1, VERIFY)?, &["Everything works."]);
        verify_names_what_is_broken(cp1, w1)?;
        a_slow_member_is_not_called_dead(cp1)?;
        a_full_database_is_found(cp1)
    })
}

fn what_may_be_harmless_only_warns(host: &Host, config: &str) -> Result<()> {
    let other = "/etc/cni/net.d/10-other.conflist";
    host.sh(&format!("{SWAP_ON}; echo '{{\"name\": \"other\"}}' >{other}; ip route add 10.244.9.0/24 via 198.18.0.1"))?;
    let output = run(
        host,
        &format!(
            "env HTTPS_PROXY=http://127.0.0.1:1 NO_PROXY=198.18.0.11 {INIT} --dry-run --ignore-preflight-errors=swap"
        ),
    )?;
    assert_has(
        &output.stderr,
        &["warning: swap is on", other, "overlaps this host's network 10.244.9.0/24", "NO_PROXY"],
    );
    output.ok()?;
    host.write(
        CONFIG,
        config.replace(KUBELET_FIELDS, &format!("{KUBELET_FIELDS}failSwapOn: false\n")),
        0o600,
    )?;
    succeed(host, &format!("{INIT} --dry-run"))?;
    host.sh(&format!("{SWAP_OFF}; rm {other}; ip route del 10.244.9.0/24")).map(drop)
}

fn a_hopeless_wait_ends_at_once(host: &Host, config: &str) -> Result<()> {
    let argument = "[{name: no-such-flag, value: x}]";
    let for_kubelet =
        format!("kind: InitConfiguration\nnodeRegistration: {{kubeletExtraArgs: {argument}}}\n");
    for (text, program, id) in [
        (
            format!("{config}apiServer: {{extraArgs: {argument}}}\n"),
            "kube-apiserver has exited",
            "component-crashing",
        ),
        (
            config.replace("kind: InitConfiguration\n", &for_kubelet),
            "the kubelet is not running",
            "kubelet-down",
        ),
    ] {
        host.write(CONFIG, text, 0o600)?;
        let output = run(host, INIT)?;
        ensure!(output.code == 1 && !output.stderr.contains("gave up after"), "{output}");
        assert_has(&output.stderr, &[program, "unknown flag: --no-such-flag"]);
        finds(host, &format!("{id} unfinished"))?;
        succeed(host, "kubetide reset -f --destroy-cluster")?;
    }
    Ok(())
}

fn the_cluster_is_not_as_the_join_needs_it(cp1: &Host, w1: &Host, join: &str) -> Result<()> {
    cp1.kubectl(["wait", "node/cp1", "--for=condition=Ready", "--timeout=4m"])?;
    // A host cannot set the clock that they all share, so a server tells it another time.
    cp1.write("/root/reply", "#!/bin/sh\nread -r _\nprintf 'HTTP/1.1 200 OK\\r\\nDate: Sat, 01 Jan 2000 00:00:00 GMT\\r\\nContent-Length: 0\\r\\n\\r\\n'\n", 0o755)?;
    let keys =
        "cert=/etc/kubernetes/pki/apiserver.crt,key=/etc/kubernetes/pki/apiserver.key,verify=0";
    cp1.sh(&format!("systemd-run socat OPENSSL-LISTEN:7443,fork,{keys} EXEC:/root/reply 2>&1"))?;
    let before = witness::snapshot(w1)?;
    refused(w1, &join.replace(":6443", ":7443"), &["s ahead of the API server's", "[ClockSkew]"])?;
    refused(w1, &join.replace("198.18.0.11", "api.lab.test"), &["does not resolve"])?;
    refused(w1, &format!("{join} --node-name cp1"), &["already has a Ready Node named cp1"])?;
    // A short --ttl could run out on a busy machine before `token create` has checked its work.
    cp1.sh(r#"export KUBECONFIG=/etc/kubernetes/admin.conf
        kubetide token create oldold.0123456789abcdef
        kubectl patch -nkube-system secret/bootstrap-token-oldold -p '{"stringData": {"expiration": "2020-01-01T00:00:00Z"}}'"#)?;
    let info =
        "kubectl --kubeconfig /etc/kubernetes/admin.conf get -nkube-public cm/cluster-info -oyaml";
    eventually(cp1, &format!("info=$({info}); [[ $info != *oldold* ]]"))?;
    refused(w1, &join.replace("abcdef.", "oldold."), &["it has expired"])?;
    refused(
        w1,
        &format!("{join} --control-plane"),
        &["no controlPlaneEndpoint", "kubetide endpoint set"],
    )?;
    assert_eq!(witness::snapshot(w1)?, before);
    Ok(())
}

fn a_join_waits_for_its_cluster_and_adopts_the_driver(
    cp1: &Host,
    w1: &Host,
    join: &str,
) -> Result<()> {
    w1.sh(&in_containerd("s/SystemdCgroup = true/SystemdCgroup = false/", &[]).0)?;
    let rule = "INPUT -s 198.18.0.21 -j REJECT";
    cp1.sh(&format!("iptables -I {rule}"))?;
    let mut joining = w1.spawn(join.split(' '))?;
    while !joining.next_line()?.context("it did not wait")?.contains("does not answer") {}
    cp1.sh(&format!("iptables -D {rule}"))?;
    let output = joining.wait()?;
    let is_adopted = output.stderr.contains("containerd uses the cgroup driver cgroupfs");
    assert_eq!(is_adopted, !tells_its_cgroup_driver(w1), "{output}");
    output.ok().map(drop)
}

fn verify_names_what_is_broken(cp1: &Host, w1: &Host) -> Result<()> {
    w1.sh("iptables -I FORWARD -i eth0 -p tcp --dport 8080 -j REJECT")?;
    let output = run(cp1, &format!("{VERIFY} --timeout 10s"))?;
    ensure!(output.code == 1, "{output}");
    assert_has(&output.stdout, &["cp1, pod-to-pod: gave up", "calling the pod on w1"]);
    ensure!(!cp1.kubectl(["get", "namespaces"])?.contains("verify"), "its namespace is left");
    Ok(())
}

/// The only member answers nothing for longer than doctor's first try lasts.
fn a_slow_member_is_not_called_dead(cp1: &Host) -> Result<()> {
    let printed = cp1.sh("pkill -STOP -x etcd; (sleep 6; pkill -CONT -x etcd) &
        kubetide doctor || (($? == 4)); wait")?;
    ensure!(!printed.is_empty(), "doctor says nothing");
    for wrong in ["[dead-voter]", "[quorum-lost]", "kubetide remove", "kubetide recover"] {
        ensure!(!printed.contains(wrong), "doctor says {wrong}:\n{printed}");
    }
    await_health(cp1)
}

fn a_full_database_is_found(cp1: &Host) -> Result<()> {
    let etcdctl =
        "etcdctl --endpoints=https://127.0.0.1:2379 --cacert=ca.crt --cert=peer.crt --key=peer.key";
    eventually(
        cp1,
        &format!(
            "cd /etc/kubernetes/pki/etcd; while head -c 1M /dev/zero | {etcdctl} put ballast; do :; done; {etcdctl} alarm list | grep NOSPACE"
        ),
    )?;
    assert_has(&finds(cp1, "etcd-alarm etcd-near-quota")?, &["NOSPACE", "of 16 MB"]);
    assert_has(&run(cp1, "kubetide status")?.stdout, &["etcd has an alarm", "NOSPACE"]);
    Ok(())
}
