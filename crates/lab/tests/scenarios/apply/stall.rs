//! Swapping the only control plane, which has pods on it, under a worker.

use anyhow::{Result, ensure};
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::fixtures::{KubeadmConfig, PodNetwork};
use kubetide_lab::workstation::{ANNOUNCED, APPLY, FILE, Workstation};
use kubetide_lab::{Host, witness};

use super::{apply, changes_nothing, destroy};
use crate::floating::routed::{ELASTIC, HOOK, give_hook, start_provider};
use crate::operator::{assert_has, eventually, refused, run, succeed};
use crate::scenario;

#[test]
#[ignore = "needs the lab"]
fn the_only_control_plane_is_swapped_in_both_modes() -> Result<()> {
    scenario("stall", |lab| {
        let workstation = &Workstation::new(lab)?;
        let ws = &workstation.0;
        let [cp1, cp2, w1, w2] = &lab.hosts([("cp1", 11), ("cp2", 12), ("w1", 21), ("w2", 22)])?;
        workstation.trust(&[cp1, cp2, w1, w2])?;
        kubeadms_cluster_is_adopted(workstation, cp1, w1)?;
        swap(workstation, [cp1, cp2, w1], ANNOUNCED)?;
        no_second_cluster_is_started(workstation, [cp1, cp2, w1])?;
        destroy(ws, &[cp2, w1])?;

        start_provider(lab, cp1)?;
        [cp1, cp2].into_iter().try_for_each(give_hook)?;
        let routed =
            &format!("floatingAddress: {{address: {ELASTIC}, mode: routed, hook: {HOOK}}}\n");
        workstation.describe(&[cp1, w2, w1], routed, "")?;
        w2.sh("systemd-run -u squatter socat TCP-LISTEN:10250,fork - 2>&1")?;
        let output = run(ws, &format!("{APPLY} --yes --parallel 1"))?;
        ensure!(output.code == 1, "{output}");
        assert_has(&output.stderr, &["error: w2: join as a worker: port 10250 is in use"]);
        assert_eq!(cluster::nodes(cp1)?, "cp1 w1", "one bad worker does not stop the rest");
        w2.sh("systemctl stop squatter")?;
        apply(ws, "")?;

        workstation.describe(&[cp1, w1], routed, "")?;
        assert_has(&apply(ws, "")?, &["the node w2", "--prune was not given"]);
        swap(workstation, [cp1, cp2, w1], routed)?;
        witness::assert_clean(w2)
    })
}

fn kubeadms_cluster_is_adopted(workstation: &Workstation, cp1: &Host, w1: &Host) -> Result<()> {
    let ws = &workstation.0;
    cluster::init(Tool::Kubeadm, cp1, &KubeadmConfig::default())?;
    cluster::add_pod_network(cp1, &PodNetwork::default())?;
    cluster::join(Tool::Kubeadm, cp1, w1)?;
    let ssh = "kind: Cluster\nssh: {identityFile: key, knownHostsFile: known}\n";
    ws.write(
        FILE,
        succeed(cp1, "kubetide apply --export")?.replacen("kind: Cluster\n", ssh, 1),
        0o600,
    )?;
    let processes = "pgrep -x 'kubelet|etcd|kube-apiserver|kube-proxy'";
    let before = cp1.sh(processes)?;
    apply(ws, "")?;
    changes_nothing(ws)?;
    workstation.describe(&[cp1, w1], "", "")?;
    apply(ws, "")?;
    assert_eq!(cp1.sh(processes)?, before, "adopting a cluster restarts nothing");

    let with = |field: &str| {
        let kind = "kind: KubeletConfiguration\n";
        ws.write(
            FILE,
            Workstation::file(&[cp1, w1], "", "").replace(kind, &format!("{kind}{field}\n")),
            0o600,
        )
    };
    cp1.sh("echo 'podPidsLimit: 4096' >>/var/lib/kubelet/config.yaml")?;
    with("maxPods: -1")?;
    let output = run(ws, &format!("{APPLY} --yes"))?;
    ensure!(output.code == 1, "{output}");
    assert_has(&output.stderr, &["maxPods", "is rolled back"]);
    with("maxPods: 77")?;
    apply(ws, "")?;
    eventually(
        cp1,
        "test \"$(kubectl --kubeconfig /etc/kubernetes/admin.conf get nodes -ojsonpath={..capacity.pods})\" = '77 77'",
    )?;
    cp1.sh("grep -x 'podPidsLimit: 4096' /var/lib/kubelet/config.yaml").map(drop)
}

fn swap(workstation: &Workstation, [old, new, worker]: [&Host; 3], own: &str) -> Result<()> {
    // Pods that tolerate everything would come back to a cordoned node.
    old.apply(
        &kubetide_lab::fixtures::busybox_deployment("web", old.name(), 3)
            .replace("operator: Exists", "key: node-role.kubernetes.io/control-plane"),
    )?;
    cluster::await_pods(old, "web", 3)?;
    let bare = format!("--overrides={{\"spec\": {{\"nodeName\": \"{}\"}}}}", old.name());
    old.kubectl([
        "run",
        "bare",
        "--image=lab.local/busybox:1",
        &bare,
        "--command",
        "--",
        "sh",
        "-c",
        "trap exit TERM; sleep inf & wait",
    ])?;
    workstation.describe(&[new, worker], own, "")?;
    refused(
        &workstation.0,
        &format!("{APPLY} --yes --prune"),
        &["no controller would recreate 1 pod"],
    )?;
    apply(&workstation.0, "--prune --delete-unmanaged-pods")?;
    cluster::assert_service_has_only_nodes(new)?;

    assert_eq!(cluster::members(new)?, new.name());
    assert_eq!(cluster::nodes(new)?, format!("{} {}", new.name(), worker.name()));
    let pods = new.kubectl(["get", "pods", "--all-namespaces", "-owide"])?;
    ensure!(!pods.contains("Terminating") && !pods.contains(old.name()), "{pods}");
    witness::assert_clean(old)?;
    cluster::start_pods(new, "after", worker, 1)?;
    cluster::await_pods(new, "after", 1)?;
    changes_nothing(&workstation.0)
}

fn no_second_cluster_is_started(
    workstation: &Workstation,
    [blank, only, worker]: [&Host; 3],
) -> Result<()> {
    let ws = &workstation.0;
    only.cut()?;
    workstation.describe(&[blank, worker], ANNOUNCED, "")?;
    refused(ws, &format!("{APPLY} --yes --prune"), &["the cluster exists", "w1 is in it"])?;
    workstation.describe(&[blank], ANNOUNCED, "")?;
    refused(ws, &format!("{APPLY} --yes --prune"), &["--prune never creates one"])?;
    only.heal()?;
    // As behind a load balancer, the address stays while the API server is stalled.
    only.sh("systemctl stop kubetide-agent; ip address replace 198.18.0.100/32 dev eth0
        pkill -STOP -x kube-apiserver")?;
    refused(ws, &format!("{APPLY} --yes"), &["something accepts connections", "--create"])?;
    only.sh("pkill -CONT -x kube-apiserver || true
        ip address del 198.18.0.100/32 dev eth0; systemctl start kubetide-agent")?;
    cluster::await_api(only)?;
    witness::assert_clean(blank)?;

    cluster::init(Tool::Kubetide, blank, &KubeadmConfig::default())?;
    workstation.describe(&[only, blank, worker], ANNOUNCED, "")?;
    for command in [APPLY, "kubetide destroy -f /root/cluster.yaml"] {
        refused(
            ws,
            &format!("{command} --yes"),
            &["cp1 (198.18.0.11): it belongs to another cluster"],
        )?;
    }
    succeed(blank, "kubetide reset --yes --destroy-cluster").map(drop)
}
