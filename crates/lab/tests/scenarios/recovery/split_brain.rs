//! Never two clusters behind one address.

use anyhow::{Result, ensure};
use kubetide_lab::Host;
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::fixtures::{KubeadmConfig, PodNetwork};
use kubetide_lab::floating::{self, ADDRESS, AddressLog, History};

use crate::control_planes::{join_command, join_together, reset};
use crate::diagnosis::{await_health, finds};
use crate::operator::{assert_has, eventually, refused, run, succeed};
use crate::scenario;

const HAS_STOPPED: &str = "test -e /etc/kubetide/superseded.json
    test $(systemctl is-active kubelet) = inactive
    ! pgrep -x 'kube-apiserver|kube-scheduler|kube-controller'";

fn make_cluster(first: &Host, others: &[&Host]) -> Result<()> {
    let extra = &KubeadmConfig::floating(ADDRESS);
    cluster::init(Tool::Kubetide, first, &KubeadmConfig { extra, ..Default::default() })?;
    cluster::add_pod_network(first, &PodNetwork::default())?;
    join_together(others, &join_command(first)?)
}

#[test]
#[ignore = "needs the lab"]
fn lost_hosts_that_come_back_stop_serving() -> Result<()> {
    scenario("returning", |lab| {
        let [cp1, cp2, cp3, w1] =
            &lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13), ("w1", 21)])?;
        make_cluster(cp1, &[cp2, cp3])?;
        cluster::join(Tool::Kubetide, cp1, w1)?;
        let lost = [cp2, cp3];
        lost.into_iter().try_for_each(Host::power_off)?;
        succeed(cp1, "kubetide recover --yes --powered-off cp2,cp3")?;
        floating::holder(&[cp1], ADDRESS)?;
        cp1.kubectl(["create", "configmap", "after-recovery"])?;

        let mut log = AddressLog::start(lab, ADDRESS)?;
        lost.into_iter().try_for_each(Host::boot)?;
        for host in lost {
            eventually(host, HAS_STOPPED)?;
            host.sh("ls /var/lib/etcd/member/wal/*.wal /etc/kubernetes/pki/ca.key")?;
        }
        both_sides_name_the_split(cp1, cp2)?;

        // What a host has learned lasts, although the survivor is then out of its reach.
        cp3.power_off()?;
        cp1.sh("iptables -I INPUT -s 198.18.0.13 -j DROP")?;
        cp3.boot()?;
        eventually(cp3, HAS_STOPPED)?;
        cp1.sh("iptables -D INPUT -s 198.18.0.13 -j DROP")?;
        assert_eq!(
            log.history()?,
            History { arrivals: 1, overlaps: Vec::new() },
            "only cp1 has it"
        );

        cluster::start_pods(cp1, "later", w1, 1)?;
        cluster::await_pods(cp1, "later", 1)?;
        lost.into_iter().try_for_each(|host| reset(host, "--abandon-etcd"))?;
        cp2.sh("ls /var/lib/kubetide/set-aside/*/etcd/member")?;
        await_health(cp1)?;
        succeed(cp2, &join_command(cp1)?)?;
        floating::await_agents(&[cp2])?;
        assert_eq!(cluster::members(cp2)?, "cp1 cp2");
        cp2.kubectl(["get", "configmap", "after-recovery"]).map(drop)
    })
}

fn both_sides_name_the_split(survivor: &Host, stale: &Host) -> Result<()> {
    assert_has(&finds(survivor, "split-brain")?, &["198.18.0.12", "reset --abandon-etcd"]);
    let advice = finds(stale, "split-brain")?;
    assert_has(&advice, &["this host is in the old cluster", "198.18.0.11"]);
    ensure!(
        !advice.contains("kubetide remove") && !advice.contains("kubetide recover"),
        "{advice}"
    );
    for host in [survivor, stale] {
        assert_has(&run(host, "kubetide status")?.stdout, &["split brain"]);
    }
    for line in ["recover --yes --powered-off cp1,cp3", "remove cp1 --yes", "backup"] {
        refused(stale, &format!("kubetide {line}"), &["split brain"])?;
    }
    Ok(())
}

#[test]
#[ignore = "needs the lab"]
fn two_recoveries_leave_one_cluster() -> Result<()> {
    scenario("two-recoveries", |lab| {
        let [cp1, cp2] = &lab.hosts([("cp1", 11), ("cp2", 12)])?;
        make_cluster(cp1, &[cp2])?;
        let (survivor, other) = at_once(cp1, cp2)?;
        reset(other, "--abandon-etcd")?;
        succeed(other, &join_command(survivor)?)?;

        // Neither can see that it has been told wrongly that the other is off.
        cp1.cut()?;
        for (host, off) in [(cp1, cp2), (cp2, cp1)] {
            eventually(host, "(kubetide doctor || true) | grep quorum-lost")?;
            succeed(host, &format!("kubetide recover --yes --powered-off {}", off.name()))?;
        }
        cp1.heal()?;
        eventually(cp1, HAS_STOPPED)?;
        assert_eq!(floating::holder(&[cp1, cp2], ADDRESS)?.name(), "cp2");
        finds(cp2, "split-brain").map(drop)
    })
}

/// Both members are stopped, so each run finds the other's ports closed. Returns the winner first.
fn at_once<'a>(one: &'a Host, other: &'a Host) -> Result<(&'a Host, &'a Host)> {
    let stop = "systemctl stop kubelet; pkill -KILL -x 'etcd|kube-apiserver'";
    [one, other].into_iter().try_for_each(|host| host.sh(stop).map(drop))?;
    let advice = run(one, "kubetide recover --yes")?.stderr;
    ensure!(!advice.contains(&format!("--powered-off {}", other.name())), "{advice}");

    let recover = |off: &Host| format!("kubetide recover --yes --powered-off {}", off.name());
    let runs = [one.spawn(recover(other).split(' '))?, other.spawn(recover(one).split(' '))?];
    let [first, second] = runs.map(kubetide_lab::Running::wait);
    let (first, second) = (first?, second?);
    println!("{first}\n{second}");
    match (first.code, second.code) {
        (0, 0) => anyhow::bail!("there are two clusters"),
        (0, _) => Ok((one, other)),
        (_, 0) => Ok((other, one)),
        _ => {
            other.sh(&format!("{stop} || true"))?;
            succeed(one, &recover(other)).map(|_| (one, other))
        }
    }
}
