//! Clusters that kubetide made with `--vip`.

use std::net::IpAddr;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use kubetide_lab::cluster::{self, CONFIG, TIMEOUT, Tool};
use kubetide_lab::fixtures::KubeadmConfig;
use kubetide_lab::floating::{self, ADDRESS, AGENT, AddressLog, await_agents, holder, without};
use kubetide_lab::{Host, Traffic, wait_for};

use crate::control_planes::{assert_no_trace, join_command, join_together, reset};
use crate::operator::{assert_has, eventually, refused, succeed, together};
use crate::scenario;

/// What befalls the holder, and what fixes it.
const TROUBLES: [(&str, &str); 4] = [
    ("systemctl stop kubetide-agent", "systemctl start kubetide-agent"),
    ("pkill -STOP -x kubetide-agent", "pkill -CONT -x kubetide-agent"),
    ("pkill -STOP -x kube-apiserver", "pkill -CONT -x kube-apiserver"),
    // systemd would start it again before its Lease ran out.
    (
        "mv /etc/kubetide/agent.json /root; pkill -KILL -x kubetide-agent",
        "mv /root/agent.json /etc/kubetide; systemctl start kubetide-agent",
    ),
];

#[test]
#[ignore = "needs the lab"]
fn one_live_holder_whatever_happens() -> Result<()> {
    scenario("announce", |lab| {
        let hosts = lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13)])?;
        let hosts @ [cp1, cp2, cp3] = hosts.each_ref();
        let mut log = AddressLog::start(lab, ADDRESS)?;
        cp1.write(CONFIG, KubeadmConfig::default().yaml(), 0o600)?;
        let init = format!("kubetide init --config {CONFIG} --vip");
        refused(cp1, &format!("{init} 198.18.0.12"), &["already has 198.18.0.12"])?;
        refused(
            cp1,
            &format!("{init} 198.19.0.1"),
            &["no interface of this host", "--vip-mode routed"],
        )?;
        assert_has(
            &succeed(cp1, &format!("{init} {ADDRESS}"))?,
            &["kubetide join 198.18.0.100:6443"],
        );
        join_together(&[cp2, cp3], &join_command(cp1)?)?;
        let mut client = Traffic::reads(lab, cp1)?;
        the_agent_has_few_rights_and_renews_them(without(&hosts, holder(&hosts, ADDRESS)?)[0])?;
        the_address_is_no_ones_own_and_comes_back(holder(&hosts, ADDRESS)?, cp1)?;
        an_open_watch_ends_with_the_term(&hosts)?;

        for (trouble, remedy) in TROUBLES {
            moves_and_stays(
                &hosts,
                &mut client,
                |host| host.sh(trouble).map(drop),
                |host| host.sh(remedy).map(drop),
            )?;
        }
        moves_and_stays(&hosts, &mut client, Host::cut, Host::heal)?;
        moves_and_stays(&hosts, &mut client, Host::power_off, Host::boot)?;
        cp1.kubectl(["delete", "lease", "-nkube-system", AGENT])?;
        eventually(
            cp1,
            "kubectl --kubeconfig /etc/kubernetes/admin.conf get lease -nkube-system kubetide-agent | grep _198",
        )?;

        together(&hosts, Host::power_off)?;
        together(&hosts, Host::boot)?;
        client.await_answer()?;
        await_agents(&hosts)?;

        let survivors = a_holder_is_taken_out_of_etcd(&hosts)?;
        let leaving = holder(&survivors, ADDRESS)?;
        let last = without(&survivors, leaving)[0];
        let remove = format!("kubetide remove {} --yes", leaving.name());
        last.sh("systemctl stop kubetide-agent")?;
        refused(last, &remove, &["no other control plane has an agent"])?;
        succeed(last, "kubetide agent install")?;
        succeed(last, &remove)?;
        ensure!(floating::has(last, ADDRESS)?, "remove did not hand the address over");
        reset(leaving, "")?;
        let lease = last.kubectl(["get", "lease", "-nkube-system", AGENT, "-oyaml"])?;
        assert_eq!(lease.matches("\"node\"").count(), 1, "{lease}");
        reset(last, "")?;
        ensure!(!floating::has(last, ADDRESS)?, "reset left the address");
        log.assert_one_holder_at_a_time(10)
    })
}

fn moves_and_stays(
    hosts: &[&Host],
    client: &mut Traffic,
    trouble: impl Fn(&Host) -> Result<()>,
    remedy: impl Fn(&Host) -> Result<()>,
) -> Result<()> {
    let old = holder(hosts, ADDRESS)?;
    trouble(old)?;
    let new = holder(&without(hosts, old), ADDRESS)?;
    client.await_answer()?;
    remedy(old)?;
    await_agents(hosts)?;
    assert_eq!(holder(hosts, ADDRESS)?.name(), new.name(), "the address moved again");
    Ok(())
}

fn the_agent_has_few_rights_and_renews_them(host: &Host) -> Result<()> {
    let kubectl = "kubectl --kubeconfig /etc/kubetide/agent.conf";
    for right in [
        "get secrets",
        "patch nodes",
        "patch lease/kube-scheduler",
        "create sa/kube-proxy --subresource=token",
    ] {
        assert_eq!(
            host.sh(&format!("{kubectl} auth can-i -nkube-system {right} 2>/dev/null || true"))?,
            "no\n"
        );
    }
    let schema = host.kubectl(["get", "flowschema", AGENT, "-ojsonpath={.metadata.uid}"])?;
    assert_has(
        &host.sh(&format!("{kubectl} get lease -nkube-system {AGENT} -v8 2>&1"))?,
        &[&schema],
    );
    host.sh("cp /etc/kubetide/agent.conf /root; systemctl restart kubetide-agent")?;
    eventually(host, "! cmp /etc/kubetide/agent.conf /root/agent.conf")?;
    assert_eq!(host.sh("stat -c %a /etc/kubetide/agent.*")?, "600\n600\n");
    await_agents(&[host])?;
    assert_has(&host.sh("curl -sf 127.0.0.1:10280/metrics")?, &["kubetide_agent_healthy 1"]);
    Ok(())
}

fn the_address_is_no_ones_own_and_comes_back(holder: &Host, admin: &Host) -> Result<()> {
    let is_back = format!("ip address show to {ADDRESS} | grep dynamic");
    holder.sh(&format!("ip address del {ADDRESS}/32 dev eth0"))?;
    eventually(holder, &is_back)?;
    // As networkd does it, which puts the floating address first on the link.
    let own = holder.address();
    holder.sh(&format!(
        "ip link set eth0 down; ip -4 address flush eth0; ip link set eth0 up; ip address add 198.18.0.99/24 dev eth0
        ip address add {own}/24 dev eth0; sysctl -q net.ipv4.conf.eth0.promote_secondaries=1; sleep 1
        ip address del 198.18.0.99/24 dev eth0; ip route replace default via 198.18.0.1
        systemctl restart kubelet"
    ))?;
    for destination in ["198.18.0.2", "198.19.0.2"] {
        assert_has(&holder.sh(&format!("ip route get {destination}"))?, &[&format!("src {own} ")]);
    }
    assert_has(&eventually(holder, "pgrep -ax kubelet")?, &[&format!("--node-ip={own} ")]);
    let nodes =
        eventually(admin, "kubectl --kubeconfig /etc/kubernetes/admin.conf get nodes -owide")?;
    let known = nodes + &admin.etcdctl(["member", "list"])?;
    ensure!(!known.contains(&ADDRESS.to_string()), "{known}");
    Ok(())
}

/// Without a reset from the old holder, a client notices only after its own half minute of silence.
fn an_open_watch_ends_with_the_term(hosts: &[&Host]) -> Result<()> {
    await_agents(hosts)?;
    let old = holder(hosts, ADDRESS)?;
    let watcher = without(hosts, old)[0];
    let mut watch = watcher.spawn(
        "kubectl --kubeconfig /etc/kubernetes/admin.conf get namespaces -w -v6".split(' '),
    )?;
    while watch.next_line()?.is_some_and(|line| !line.contains("watch=true")) {}
    let connections = format!("ss -Htnp state established dst {ADDRESS} | grep -c kubectl || true");
    assert_eq!(watcher.sh(&connections)?, "1\n");
    old.sh("systemctl restart kubetide-agent")?;
    assert_eq!(watcher.sh(&connections)?, "0\n");
    watch.wait()?;
    await_agents(hosts)
}

fn a_holder_is_taken_out_of_etcd<'a>(hosts: &[&'a Host]) -> Result<Vec<&'a Host>> {
    let old = holder(hosts, ADDRESS)?;
    let (survivors, id) = (without(hosts, old), cluster::member_id(old)?);
    wait_for("etcd to allow it", TIMEOUT, || {
        survivors[0].etcdctl(["member", "remove", &id]).map(Some)
    })?;
    let new = holder(&survivors, ADDRESS)?;
    succeed(new, &format!("kubetide remove {} --yes", old.name()))?;
    assert_no_trace(new, old.name())?;
    reset(old, "")?;
    Ok(survivors)
}

#[test]
#[ignore = "needs the lab"]
fn over_ipv6_the_holder_removes_a_dead_control_plane() -> Result<()> {
    scenario("remove-dead-after", |lab| {
        let address: IpAddr = "fd00:18::100".parse()?;
        let hosts = lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13), ("cp4", 14)])?;
        let hosts = hosts.each_ref();
        let mut log = AddressLog::start(lab, address)?;
        let extra = &(KubeadmConfig::floating(address) + "removeDeadAfter: 15s\n");
        cluster::init(Tool::Kubetide, hosts[0], &KubeadmConfig { extra, ..Default::default() })?;
        join_together(&hosts[1..], &join_command(hosts[0])?)?;
        let mut client = Traffic::reads(lab, hosts[0])?;

        let dead = holder(&hosts, address)?;
        assert_has(&dead.sh("ip route get fd00:18::2")?, &[&format!("src {} ", dead.address_v6())]);
        dead.power_off()?;
        client.await_answer()?;
        let three = without(&hosts, dead);
        // An etcd election or a busy machine may move the address once more, so it is the event
        // that tells which holder has acted.
        let events = "kubectl --kubeconfig /etc/kubernetes/admin.conf get events --no-headers \
            --field-selector=reason=DeadControlPlaneRemoved \
            -ocustom-columns=:.involvedObject.kind,:.involvedObject.name,:.source.host | grep .";
        let event = eventually(three[0], events)?;
        let ["Node", removed, actor] = Vec::from_iter(event.split_whitespace())[..] else {
            bail!("not one removal of a Node: {event}")
        };
        assert_eq!(removed, dead.name());
        let new = &lab.find(actor)?;
        let journal = new.sh("journalctl -u kubetide-agent")?;
        let before_removal = journal.split("and is being removed").next().unwrap_or_default();
        assert_has(before_removal, &["state: holding"]);
        assert_no_trace(new, dead.name())?;
        new.sh("etcdutl snapshot status /var/lib/kubetide/etcd-snapshot.db")?;

        let members = cluster::members(new)?;
        without(&three, new)[0].power_off()?;
        // Nothing is to happen, so there is nothing to wait for: this is twice removeDeadAfter.
        sleep(Duration::from_secs(30));
        assert_eq!(cluster::members(new)?, members, "two voters would be no safer than three");
        client.await_answer()?;
        log.assert_one_holder_at_a_time(2)
    })
}
