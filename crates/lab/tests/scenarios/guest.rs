//! A worker with a kernel of its own: cgroup v2, IPVS, modules, swap, a clock, and a real reboot.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::fixtures::{KubeadmConfig, PodNetwork, ProxyMode};
use kubetide_lab::{Host, Lab, wait_for, witness};
use serde_json::{Value, json};

use crate::operator::{assert_has, refused, succeed};
use crate::scenario;

/// Everything takes some twenty times as long under emulation.
const DEADLINE: Duration = Duration::from_mins(15);
/// A load balancer's, which shares the host. kube-proxy deletes it unless it is told not to.
const FOREIGN_SERVICE: &str = "192.0.2.80";

#[test]
#[ignore = "needs the lab"]
fn with_iptables_and_real_swap_and_clock_skew() -> Result<()> {
    scenario("guest-iptables", |lab| {
        let (cp, guest) = &bring_up(lab, ProxyMode::Iptables)?;
        let join = cluster::join_command(Tool::Kubetide, cp)?.join(" ");
        guest.sh("fallocate -l 16M /swap; chmod 600 /swap; mkswap -q /swap; swapon /swap")?;
        refused(guest, &join, &["swap is on"])?;
        guest.sh("swapoff /swap; date -s '+2 hours'")?;
        refused(guest, &join, &["ahead of the API server's", "[ClockSkew]"])?;
        guest.sh("date -s '-2 hours'")?;
        joins_reboots_and_resets(cp, guest, "\nrule -A KUBE-SVC-")
    })
}

#[test]
#[ignore = "needs the lab"]
fn with_nftables() -> Result<()> {
    scenario("guest-nftables", |lab| {
        let (cp, guest) = &bring_up(lab, ProxyMode::Nftables)?;
        joins_reboots_and_resets(cp, guest, "\nnftables table ip kube-proxy")
    })
}

#[test]
#[ignore = "needs the lab"]
fn with_ipvs() -> Result<()> {
    scenario("guest-ipvs", |lab| {
        let (cp, guest) = &bring_up(lab, ProxyMode::Ipvs)?;
        joins_reboots_and_resets(cp, guest, "\nIPVS service 10.96.0.1:443")
    })
}

fn bring_up(lab: &Lab, mode: ProxyMode) -> Result<(Host, Host)> {
    thread::scope(|threads| {
        let guest = threads.spawn(|| lab.guest("g1", 31));
        let cp = lab.host("cp1", 11)?;
        cluster::init(Tool::Kubetide, &cp, &KubeadmConfig::default())?;
        give_the_guest_its_mode(&cp, mode)?;
        cluster::add_pod_network(&cp, &PodNetwork::default())?;
        cluster::start_pods(&cp, "web", &cp, 1)?;
        cp.kubectl(["expose", "deployment", "web", "--port=8080", "--type=NodePort"])?;
        let guest = guest.join().ok().context("the guest's boot panicked")??;
        assert_eq!(guest.sh("stat -fc %T /sys/fs/cgroup")?, "cgroup2fs\n");
        Ok((cp, guest))
    })
}

/// The control plane has this machine's kernel, which may lack IPVS. So each node gets its own file.
fn give_the_guest_its_mode(cp: &Host, mode: ProxyMode) -> Result<()> {
    let shared =
        cp.kubectl(["get", "-nkube-system", "cm/kube-proxy", r"-ojsonpath={.data.config\.conf}"])?;
    let mut own: Value = serde_saphyr::from_str(&shared)?;
    own["mode"] = mode.name().into();
    own["ipvs"]["excludeCIDRs"] = json!([format!("{FOREIGN_SERVICE}/32")]);
    let files = json!({"data": {"cp1.conf": shared, "g1.conf": own.to_string()}});
    cp.kubectl(["patch", "-nkube-system", "cm/kube-proxy", "--patch", &files.to_string()])?;
    let command = [
        "/usr/local/bin/kube-proxy",
        "--config=/var/lib/kube-proxy/$(NODE_NAME).conf",
        "--hostname-override=$(NODE_NAME)",
    ];
    let pod = json!({"containers": [{"name": "kube-proxy", "command": command}]});
    let patch = json!({"spec": {"template": {"spec": pod}}}).to_string();
    cp.kubectl(["patch", "-nkube-system", "ds/kube-proxy", "--patch", &patch]).map(drop)
}

/// `of_the_mode` is what the witness sees only while kube-proxy runs in the mode under test.
fn joins_reboots_and_resets(cp: &Host, guest: &Host, of_the_mode: &str) -> Result<()> {
    succeed(guest, &cluster::join_command(Tool::Kubetide, cp)?.join(" "))?;
    cluster::start_pods(cp, "client", guest, 1)?;
    await_traffic(cp, guest)?;
    guest.reboot()?;
    await_traffic(cp, guest)?;

    let foreign = format!("ipvsadm --save -n | grep -F {FOREIGN_SERVICE}");
    let planted = guest.sh(&format!(
        "ipvsadm -A -t {FOREIGN_SERVICE}:80 -s rr; ipvsadm -a -t {FOREIGN_SERVICE}:80 -r 192.0.2.81 -m
        {foreign}"
    ))?;
    let live = witness::assert_clean(guest).expect_err("a live node is not clean").to_string();
    assert_has(&live, &[of_the_mode, "\ncgroup /sys/fs/cgroup/kubepods.slice"]);
    let (released_before, failed_before) = witness::cni_deletions(guest)?;

    succeed(guest, "kubetide reset --yes")?;
    witness::assert_clean(guest)?;
    assert_eq!(guest.sh("ipvsadm --save -n")?, planted);
    let (released, failed) = witness::cni_deletions(guest)?;
    assert!(released > released_before && failed == failed_before, "the pod was not released");
    assert_has(&succeed(guest, "kubetide reset")?, &["Nothing was changed."]);
    Ok(())
}

/// The guest's pod reaches the control plane's through a Service and the cluster's DNS.
fn await_traffic(cp: &Host, guest: &Host) -> Result<()> {
    // An exec takes the guest many seconds, so it begins only once it can work.
    wait_for("the guest's pod", DEADLINE, || guest.sh("sleep 3; pgrep -x httpd").map(Some))?;
    let fetch = "exec deploy/client -- wget -qO- -T10 http://web.default.svc.cluster.local:8080";
    let page = wait_for("its request", DEADLINE, || cp.kubectl(fetch.split(' ')).map(Some))?;
    assert!(page.starts_with("web-"), "{page}");
    Ok(())
}
