//! Each node's own balancer.

use anyhow::Result;
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::fixtures::{KubeadmConfig, PodNetwork};
use kubetide_lab::local_endpoint::{SETTING, Site, assert_never_not_ready, await_renewals, in_use};
use kubetide_lab::workstation::{ANNOUNCED, APPLY, FILE, Workstation};
use kubetide_lab::{Host, witness};

use crate::operator::{assert_has, eventually, refused, run, succeed};
use crate::scenario;

const LOCAL: &str = "127.0.0.1:7445";

/// Where the running kubelet and kube-proxy are connected.
fn assert_clients_use(host: &Host, server: &str) -> Result<()> {
    ["kubelet", "kube-proxy"].into_iter().try_for_each(|program| {
        eventually(host, &format!("ss -Htnp state established dst {server} | grep '\"{program}\"'"))
            .map(drop)
    })
}

#[test]
#[ignore = "needs the lab"]
fn nodes_on_four_subnets_outlive_each_control_plane() -> Result<()> {
    scenario("local-endpoint", |lab| {
        let mut site = Site::create(lab)?;
        let (ws, w1, [cp1, cp2, cp3]) =
            (&site.workstation.0.clone(), &site.worker.clone(), &site.control_planes.clone());
        assert_has(
            &succeed(ws, &format!("{APPLY} --yes --kubeconfig-out /root/admin.conf"))?,
            &["Nothing was changed."],
        );
        ws.sh("kubectl --kubeconfig /root/admin.conf get nodes")?;
        assert_has(&cluster::control_plane_join_command(cp2)?, &["198.18.2.221:6443"]);
        assert_has(&cp2.sh("kubetide kubeconfig user --client-name ops")?, &["198.18.2.221:6443"]);
        [cp1, w1].into_iter().try_for_each(|host| assert_clients_use(host, LOCAL))?;
        refused(
            cp1,
            "kubetide agent install --local-endpoint=false",
            &["no endpoint but the local one"],
        )?;

        // Its own kubelet has to find another server too, and comes back.
        site.send_worker_to(cp2)?;
        cp2.sh("pkill -STOP -x kube-apiserver")?;
        await_renewals(cp1, &[cp2, w1])?;
        cp2.sh("pkill -CONT -x kube-apiserver")?;
        eventually(
            cp2,
            "journalctl -u kubetide-balancer -o cat | grep ^using | tail -1 | grep 198.18.2.221",
        )?;

        site.send_worker_to(cp3)?;
        succeed(cp3, "kubetide restart kube-apiserver")?;
        assert_has(
            &w1.sh("journalctl -u kubetide-balancer -o cat | grep ^using | tail -1")?,
            &["is leaving"],
        );

        // A dead agent is still in the roster.
        cp3.sh("pkill -STOP -x kubetide-agent || pkill -STOP -f 'kubetide agent ru[n]'")?;
        eventually(
            cp1,
            "(kubetide doctor || true) | grep 'cp3 has no agent that could take over'",
        )?;
        w1.sh("systemctl kill -s STOP kubetide-balancer")?;
        await_renewals(cp1, &[w1])?;
        assert_never_not_ready(cp1)?;

        // The worker was joined through cp1, and boots without it.
        cp1.power_off()?;
        w1.power_off()?;
        w1.boot()?;
        await_renewals(cp2, &[w1])?;
        assert_ne!(in_use(w1)?, cp1.address().to_string());
        site.replace(0)?;
        eventually(
            w1,
            "f=/var/lib/kubetide-balancer/api-servers.json; grep 198.18.1.212 $f && ! grep 198.18.1.211 $f",
        )?;

        // It has been off while every control plane moved.
        w1.sh("echo '{\"serving\": [\"198.18.1.219:6443\"], \"leaving\": []}' >/var/lib/kubetide-balancer/api-servers.json; systemctl restart kubetide-balancer")?;
        assert_has(
            &run(w1, "kubetide doctor")?.stdout,
            &["no API server answers at this node's local endpoint"],
        );
        succeed(w1, "kubetide agent install --api-server 198.18.2.221")?;
        await_renewals(cp2, &[w1])?;
        succeed(w1, "kubetide reset --yes")?;
        witness::assert_clean(w1)?;

        // A server without a quorum would only keep cp2's kubelet from starting etcd.
        cp3.power_off()?;
        cp2.sh("systemctl stop kubelet; pkill -KILL -x 'etcd|kube-apiserver'")?;
        let answer = format!("(curl -sSkm 5 https://{LOCAL}/version 2>&1 || true)");
        eventually(cp2, &format!("{answer} | grep 'alert internal error'"))?;
        cp2.sh("systemctl start kubelet")?;
        await_renewals(cp2, &[cp2])
    })
}

#[test]
#[ignore = "needs the lab"]
fn a_running_cluster_of_kubeadm_gets_it_and_gives_it_up() -> Result<()> {
    scenario("local-endpoint-later", |lab| {
        let workstation = Workstation::new(lab)?;
        let (ws, [cp1, w1]) = (&workstation.0, &lab.hosts([("cp1", 11), ("w1", 21)])?);
        cluster::init(
            Tool::Kubeadm,
            cp1,
            &KubeadmConfig { endpoint: Some("198.18.0.11:6443"), ..Default::default() },
        )?;
        cluster::add_pod_network(cp1, &PodNetwork::default())?;
        cluster::join(Tool::Kubeadm, cp1, w1)?;

        refused(
            w1,
            "kubetide agent install --local-endpoint",
            &["the cluster has no local endpoint"],
        )?;
        assert_has(
            &succeed(cp1, "kubetide agent install --local-endpoint")?,
            &["cp1 reaches the API at 127.0.0.1:7445", "w1"],
        );
        assert!(
            !cp1.kubectl(["get", "-nkube-system", "configmap/kube-proxy", "-oyaml"])?
                .contains(LOCAL),
            "w1 would lose its Services"
        );
        succeed(w1, "kubetide agent install")?;
        w1.sh("rm /var/lib/kubetide-balancer/api-servers.json")?;
        cp1.kubectl([
            "patch",
            "-nkube-system",
            "configmap/kubetide-api-servers",
            "-p",
            r#"{"data": {"leaving": "198.18.0.99:6443"}}"#,
        ])?;
        eventually(w1, "grep 198.18.0.11:6443 /var/lib/kubetide-balancer/api-servers.json")?;
        refused(w1, "kubetide agent uninstall --yes", &["--local-endpoint=false"])?;

        // The rest by the file, beside a floating address.
        workstation.trust(&[cp1, w1])?;
        workstation.describe(
            &[cp1, w1],
            &format!("{SETTING}{ANNOUNCED}"),
            "controlPlaneEndpoint: 198.18.0.100:6443\n",
        )?;
        succeed(ws, &format!("{APPLY} --yes"))?;
        assert_clients_use(w1, LOCAL)?;
        assert_has(&cp1.read("/etc/kubernetes/admin.conf")?, &["198.18.0.100:6443"]);

        workstation.describe(&[cp1, w1], ANNOUNCED, "controlPlaneEndpoint: 198.18.0.100:6443\n")?;
        succeed(ws, &format!("{APPLY} --yes"))?;
        assert_clients_use(w1, "198.18.0.100:6443")?;
        w1.sh("! ls -d /var/lib/kubetide-balancer /etc/systemd/system/kubetide-balancer.* 2>/dev/null | grep .")?;
        assert_never_not_ready(cp1)
    })
}

#[test]
#[ignore = "needs the lab"]
fn as_the_only_endpoint_it_outlasts_a_new_ca_and_a_restore_elsewhere() -> Result<()> {
    scenario("local-endpoint-only", |lab| {
        let workstation = Workstation::new(lab)?;
        let (ws, [cp1, cp2, w1]) =
            (&workstation.0, &lab.hosts([("cp1", 11), ("cp2", 12), ("w1", 21)])?);
        refused(
            cp1,
            "kubetide init --local-endpoint --skip-phases=agent",
            &["nothing would serve the local endpoint"],
        )?;
        workstation.create(&[cp1, w1], SETTING)?;
        assert_has(
            &cp1.kubectl(["get", "-nkube-system", "configmap/kube-proxy", "-oyaml"])?,
            &["tls-server-name: kubernetes"],
        );
        cp2.write("/root/found.conf", cp1.read("/etc/kubernetes/admin.conf")?, 0o600)?;
        let joined = run(cp2, "kubetide join --discovery-file /root/found.conf")?;
        assert_has(&joined.stderr, &["which only nodes have"]);

        succeed(ws, &format!("kubetide rotate ca -f {FILE} --yes --ignore-old-pods"))?;
        await_renewals(cp1, &[cp1, w1])?;

        succeed(cp1, "kubetide backup /root/all.tar.zst")?;
        cp2.write("/root/all.tar.zst", cp1.read_bytes("/root/all.tar.zst")?, 0o600)?;
        cp1.power_off()?;
        assert_has(
            &succeed(cp2, "kubetide restore /root/all.tar.zst --yes --powered-off cp1")?,
            &["kubetide agent install --api-server 198.18.0.12"],
        );
        // The old cluster comes back first, and the worker finds it.
        cp1.boot()?;
        eventually(w1, &format!("curl -sfk https://{LOCAL}/readyz"))?;
        succeed(w1, "kubetide agent install --api-server 198.18.0.12")?;
        assert_eq!(in_use(w1)?, "198.18.0.12");
        await_renewals(cp2, &[cp2, w1])
    })
}
