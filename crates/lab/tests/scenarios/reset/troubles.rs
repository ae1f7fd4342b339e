//! One cluster, with something odd or broken on each of its hosts.

use std::thread;

use anyhow::{Context, Result};
use kubetide_lab::cluster::{self, TIMEOUT, Tool};
use kubetide_lab::fixtures::{KubeadmConfig, PodNetwork};
use kubetide_lab::{Host, wait_for, witness};

use super::{assert_has, foreign, join, only_copy, reset, run_pods, run_reset, signal};
use crate::scenario;

type Trouble = fn(&Host, &Host) -> Result<()>;

#[test]
#[ignore = "needs the lab"]
fn odd_and_broken_hosts() -> Result<()> {
    scenario("reset-troubles", |lab| {
        let [cp, workers @ ..] = &lab.hosts([
            ("cp1", 11),
            ("w1", 21),
            ("w2", 22),
            ("w3", 23),
            ("w4", 24),
            ("w5", 25),
            ("w6", 26),
            ("w7", 27),
            ("w8", 28),
        ])?;
        cluster::init(Tool::Kubeadm, cp, &KubeadmConfig::default())?;
        cluster::add_pod_network(cp, &PodNetwork::default())?;
        run_pods(cp, cp, 1)?;
        let troubles: [Trouble; 8] = [
            a_moved_root_with_slow_pods_and_another_clients_sandbox,
            a_linked_root_with_a_plugin_that_hangs,
            a_mounted_root_with_a_stopped_runtime_and_no_plugins,
            a_hung_runtime_and_no_config,
            kubeadm_reset_ran_first,
            a_pod_that_is_still_starting,
            a_pod_whose_start_hangs_after_its_plugin,
            a_container_that_is_still_starting,
        ];
        thread::scope(|threads| {
            let start =
                |(worker, trouble): (_, Trouble)| threads.spawn(move || trouble(cp, worker));
            let runs: Vec<_> = workers.iter().zip(troubles).map(start).collect();
            let failures: Vec<_> = (runs.into_iter())
                .filter_map(|run| run.join().expect("an assertion failed").err())
                .collect();
            assert!(failures.is_empty(), "{failures:#?}");
        });
        workers.iter().try_for_each(Host::power_off)?;
        let copy = a_last_control_plane_whose_etcd_is_stopped(cp)?;
        destroying_a_cluster_makes_no_copy(cp, &copy)
    })
}

#[test]
#[ignore = "needs the lab"]
fn a_task_that_containerd_reports_as_exited_is_ended() -> Result<()> {
    scenario("lost-task", |lab| {
        let host = &lab.host("cp1", 11)?;
        cluster::init(Tool::Kubetide, host, &KubeadmConfig::default())?;
        let container = host.sh(r#"systemctl stop kubelet
            id=$(ctr -n k8s.io containers list -q 'labels."io.kubernetes.container.name"==kube-scheduler')
            ctr -n k8s.io tasks kill -s KILL $id; echo $id"#)?;
        // It succeeds once CRI has seen the exit and deleted the old task.
        let start = format!("ctr -n k8s.io tasks start --detach --null-io {container}");
        wait_for("a second task", TIMEOUT, || host.sh(&start).map(Some))?;
        host.sh("pgrep -x kube-scheduler")?;
        reset(host, &["--yes", "--destroy-cluster"]).map(drop)
    })
}

fn join_with_pods(tool: Tool, cp: &Host, worker: &Host) -> Result<()> {
    join(tool, cp, worker, &PodNetwork::default())?;
    run_pods(cp, worker, 2).map(drop)
}

/// A pod that notes SIGTERM in `/srv/NAME`, and notes again if it gets `needs` seconds more.
fn slow_pod(name: &str, node: &str, grace: u32, needs: u32) -> String {
    format!(
        r#"apiVersion: v1
kind: Pod
metadata: {{name: {name}}}
spec:
  nodeName: {node}
  terminationGracePeriodSeconds: {grace}
  volumes: [{{name: srv, hostPath: {{path: /srv}}}}]
  containers:
    - name: slow
      image: lab.local/busybox:1
      volumeMounts: [{{name: srv, mountPath: /srv}}]
      command:
        - sh
        - -c
        - trap 'echo told >>/srv/{name}; sleep {needs}; echo done >>/srv/{name}; exit' TERM; true >/srv/{name}; sleep 2147483647 & wait
"#
    )
}

fn a_moved_root_with_slow_pods_and_another_clients_sandbox(cp: &Host, worker: &Host) -> Result<()> {
    worker.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--root-dir=/data\n", 0o644)?;
    for file in ["/data/config.yaml", "/data/pki/shop.key", "/etc/kubernetes/tmp/backup"] {
        worker.write(file, "mine", 0o600)?;
    }
    join(Tool::Kubeadm, cp, worker, &PodNetwork::default())?;
    for (name, grace, needs) in [("patient", 60, 3), ("hasty", 2, 15), ("capped", 600, 60)] {
        cp.apply(&slow_pod(name, worker.name(), grace, needs))?;
    }
    wait_for("the pods", TIMEOUT, || worker.sh("ls /srv/{patient,hasty,capped}").map(Some))?;
    // A kubelet removes sandboxes that it does not know.
    worker.sh("systemctl stop kubelet; grep -q ' /data/pods/' /proc/self/mountinfo")?;
    foreign::run_sandbox(worker, "debugger")?;
    // With neither the API nor these rules, only kube-proxy's configuration has the pod subnet.
    worker.sh("rm /etc/kubernetes/kubelet.conf
        iptables-save -t nat | grep -v -F '! -s 10.244.' | iptables-restore")?;

    let config = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ResetConfiguration\nforce: true\n\
        cleanupTmpDir: true\ncriSocket: unix:///run/containerd/containerd.sock\n";
    worker.write("/root/reset.yaml", config, 0o600)?;
    let output = reset(worker, &["--config=/root/reset.yaml", "--grace-period=20s"])?;
    assert_eq!(worker.read("/srv/patient")?, "told\ndone\n");
    assert_eq!(worker.read("/srv/hasty")?, "told\n");
    assert_eq!(worker.read("/srv/capped")?, "told\n");
    assert_has(&output.stdout, &["sandbox tools/debugger\n      the kubelet did not start it"]);
    assert_eq!(worker.sh("ctr -n k8s.io tasks ls | grep -c RUNNING")?, "1\n");
    let left = worker.sh("find /data -mindepth 1 | sort")?;
    assert_eq!(left, "/data/config.yaml\n/data/pki\n/data/pki/shop.key\n");
    Ok(())
}

fn a_linked_root_with_a_plugin_that_hangs(cp: &Host, worker: &Host) -> Result<()> {
    const STAND_IN: &str = "'/etc/cni/net.d/!kubetide-teardown.conflist'";
    worker.sh("mkdir -p /srv/node; ln -sT /srv/node /var/lib/kubelet")?;
    join_with_pods(Tool::Kubetide, cp, worker)?;
    worker.write("/opt/cni/bin/labnet", "#!/bin/bash\nsleep 86400 &\nwait\n", 0o755)?;
    // This holds the first run at the point where it is to be killed.
    let held =
        format!("#!/bin/bash\n[ ! -e {STAND_IN} ] || sleep 86400\nexec /usr/lib/cni/loopback\n");
    worker.write("/opt/cni/bin/loopback", held, 0o755)?;
    worker.sh(&format!(
        "kubetide reset --yes & until [ -e {STAND_IN} ]; do kill -0 $!; sleep 0.05; done
        kill -KILL $!; wait $! || true
        ln -sf /usr/lib/cni/loopback /opt/cni/bin/loopback
        test -e {STAND_IN}; test ! -e /var/lib/kubelet/config.yaml"
    ))?;

    let refused = worker.run(cluster::join_command(Tool::Kubetide, cp)?)?;
    assert_eq!(refused.code, 3, "{refused}");
    assert_has(&refused.stderr, &["kubetide reset"]);
    worker.sh(&format!("test ! -e {STAND_IN}"))?;

    assert_has(&reset(worker, &["--yes"])?.stderr, &["did not release 2 pods"]);
    assert_eq!(worker.run(["pgrep", "-x", "sleep|labnet"])?.stdout, "");
    assert_eq!(worker.sh("readlink /var/lib/kubelet; ls -A /srv/node")?, "/srv/node\n");
    Ok(())
}

/// The run must fail, and keep all that the pods, which still run, and a second run need.
fn reset_gives_up_on_the_runtime(worker: &Host) -> Result<()> {
    let needed = "grep kubelet/pods /proc/self/mountinfo; ip netns list; ip route
        ls /etc/cni/net.d /etc/kubernetes/kubelet.conf /var/lib/cni/results";
    let before = worker.sh(needed)?;
    let output = run_reset(worker, &["--yes"], "")?;
    assert_eq!(output.code, 1, "{output}");
    assert_has(&output.stderr, &["containerd.sock", "restart the runtime"]);
    assert_eq!(worker.sh(needed)?, before);
    Ok(())
}

fn a_mounted_root_with_a_stopped_runtime_and_no_plugins(cp: &Host, worker: &Host) -> Result<()> {
    worker.sh("mkdir -p /srv/node; mount --mkdir --bind /srv/node /var/lib/kubelet")?;
    join_with_pods(Tool::Kubeadm, cp, worker)?;
    worker.sh("systemctl stop containerd")?;
    // On a busy host, containerd's next start may lose track of such a process by itself.
    worker.sh("pod=$(systemctl list-units --plain --no-legend 'kubepods-*-pod*' | awk 'NR == 1 { print $1 }')
        systemd-run --quiet --slice=$pod --unit=lost sleep infinity")?;
    reset_gives_up_on_the_runtime(worker)?;

    worker.sh("rm /opt/cni/bin/*; systemctl start containerd")?;
    run_reset(worker, &["--yes"], "")?.ok()?;
    // It is still mounted, and so can be unmounted.
    assert_eq!(worker.sh("umount /var/lib/kubelet; find /srv/node /opt/cni/bin -mindepth 1")?, "");
    witness::assert_clean(worker)
}

fn a_hung_runtime_and_no_config(cp: &Host, worker: &Host) -> Result<()> {
    join_with_pods(Tool::Kubetide, cp, worker)?;
    signal(worker, "containerd", "STOP")?;
    reset_gives_up_on_the_runtime(worker)?;

    worker.sh("rm /etc/cni/net.d/*")?;
    signal(worker, "containerd", "CONT")?;
    reset(worker, &["--yes"]).map(drop)
}

fn kubeadm_reset_ran_first(cp: &Host, worker: &Host) -> Result<()> {
    join_with_pods(Tool::Kubetide, cp, worker)?;
    // With a plugin that fails, kubeadm leaves the pods behind, and deletes the kubelet's files.
    worker.write("/opt/cni/bin/labnet", "#!/bin/sh\nexit 1\n", 0o755)?;
    worker.sh("kubeadm reset --force; ip netns list | grep cni-")?;
    a_process_among_the_pods_cgroups_is_not_killed(worker)
}

fn a_process_among_the_pods_cgroups_is_not_killed(worker: &Host) -> Result<()> {
    worker
        .sh("systemd-run --quiet --slice=kubepods-besteffort.slice --unit=other sleep infinity")?;
    let printed = run_reset(worker, &["--yes"], "")?.ok()?;
    assert_has(&printed, &["kubepods-besteffort.slice/other.service", "still holds a process"]);
    worker.sh("systemctl is-active other; systemctl stop other")?;
    reset(worker, &["--yes"]).map(drop)
}

/// The runtime lists a sandbox only once its plugin has answered.
fn a_pod_that_is_still_starting(cp: &Host, worker: &Host) -> Result<()> {
    join_with_pods(Tool::Kubetide, cp, worker)?;
    let plugin = "#!/bin/bash\n[[ $CNI_COMMAND != ADD ]] || sleep 86400\n\
                  [[ $CNI_ARGS != *starting* ]] && exec /opt/cni/bin/bridge\n";
    worker.write("/opt/cni/bin/labnet", plugin, 0o755)?;
    cp.apply(&slow_pod("starting", worker.name(), 1, 0))?;
    wait_for("the plugin's call", TIMEOUT, || worker.sh("pgrep -fx 'sleep 86400'").map(Some))?;
    assert_has(&reset(worker, &["--yes"])?.stderr, &["1 pod that the runtime is still starting"]);
    assert_eq!(worker.run(["pgrep", "-x", "sleep|labnet"])?.stdout, "");
    Ok(())
}

/// Now not even a plugin's process shows that the runtime has begun a sandbox.
fn a_pod_whose_start_hangs_after_its_plugin(cp: &Host, worker: &Host) -> Result<()> {
    let wait = "the runtime is still creating the sandbox";
    reset_while_runc_hangs(cp, worker, "sandbox", wait)
}

fn a_container_that_is_still_starting(cp: &Host, worker: &Host) -> Result<()> {
    reset_while_runc_hangs(cp, worker, "container", "the runtime is still starting a container")
}

/// Holds up the start of a `sandbox` or a `container` until reset has printed `wait`.
fn reset_while_runc_hangs(cp: &Host, worker: &Host, kind: &str, wait: &str) -> Result<()> {
    join_with_pods(Tool::Kubetide, cp, worker)?;
    let runc = format!(
        r#"#!/bin/bash
spec=/run/containerd/io.containerd.runtime.v2.task/k8s.io/${{@: -1}}/config.json
if [[ " $* " = *' start '* ]] && grep -q 'container-type":"{kind}"' "$spec"; then
    touch /run/hangs
    until [[ -e /run/go ]]; do sleep 0.1; done
fi
exec /root/runc "$@"
"#
    );
    worker.sh("cp /usr/sbin/runc /root")?;
    worker.write("/usr/sbin/runc", &runc, 0o755)?;
    cp.apply(&slow_pod(&format!("hanging-{kind}"), worker.name(), 1, 0))?;
    wait_for("runc's call", TIMEOUT, || worker.sh("test -e /run/hangs").map(Some))?;

    let mut reset = worker.spawn(["kubetide", "reset", "--yes"])?;
    let mut next_line = || reset.next_line()?.with_context(|| format!("reset never said: {wait}"));
    while !next_line()?.contains(wait) {}
    worker.sh("touch /run/go")?;
    reset.wait()?.ok()?;
    witness::assert_clean(worker)
}

/// Without the manifest, only the member's files say whose they are and that it had no peers.
fn a_last_control_plane_whose_etcd_is_stopped(cp: &Host) -> Result<String> {
    cp.sh("mv /etc/kubernetes/manifests/etcd.yaml /root")?;
    wait_for("etcd to stop", TIMEOUT, || cp.sh("! pgrep -x etcd").map(Some))?;
    let original = cp.sh("sha256sum </var/lib/etcd/member/snap/db")?;
    assert_has(&reset(cp, &["--yes"])?.stdout, &["it is the last copy"]);
    let copy = only_copy(cp)?;
    assert_eq!(cp.sh(&format!("sha256sum <{copy}/etcd/member/snap/db"))?, original);
    Ok(copy)
}

fn destroying_a_cluster_makes_no_copy(cp: &Host, earlier_copy: &str) -> Result<()> {
    cluster::init(Tool::Kubetide, cp, &KubeadmConfig::default())?;
    reset(cp, &["--yes", "--destroy-cluster"])?;
    assert_eq!(only_copy(cp)?, earlier_copy);
    Ok(())
}
