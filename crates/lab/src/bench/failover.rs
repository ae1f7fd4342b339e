//! How long the floating address answers no request, for a client that asks 50 times a second.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::report;
use crate::cluster::{self, TIMEOUT, Tool};
use crate::fixtures::KubeadmConfig;
use crate::floating::{self, ADDRESS, AGENT, AddressLog, without};
use crate::{Host, Lab, Traffic, wait_for};

/// Longer than the agent's Lease, and than an etcd election.
const AFTERMATH: Duration = Duration::from_secs(6);
const BUSY: Duration = Duration::from_mins(10);

struct Cluster {
    hosts: [Host; 3],
    client: Traffic,
    /// The unit that holds the address.
    keeper: &'static str,
}

pub fn agent(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::new(lab, AGENT)?;
    let mut log = AddressLog::start(lab, ADDRESS)?;
    cluster.troubles_of_the_holder()?;
    report("power off, following in etcd", || cluster.power_off(false, true))?;
    report("agent hung", || {
        cluster.gap("pkill -STOP -x kubetide-agent", "pkill -CONT -x kubetide-agent")
    })?;
    let before = log.history()?.arrivals;
    let mut moves = 0;
    report("another node that leads etcd loses power", || {
        let holder = cluster.holder()?;
        let gap = cluster.power_off(true, false)?;
        moves += usize::from(cluster.holder()?.name() != holder.name());
        Ok(gap)
    })?;
    let history = log.history()?;
    println!(
        "in those, the address moved {moves} times, and lapsed {}",
        history.arrivals - before - moves
    );
    println!("two holders, in all of the above: {} times", history.overlaps.len());
    Ok(())
}

pub fn idle(lab: &Lab) -> Result<()> {
    Cluster::new(lab, AGENT)?.idle_cost()
}

pub fn keepalived(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::new(lab, "keepalived")?;
    cluster.troubles_of_the_holder()?;
    cluster.settle()?;
    cluster.hosts[0].sh("pkill -STOP -x keepalived")?;
    sleep(AFTERMATH);
    let holders = cluster.hosts.iter().filter(|host| floating::has(host, ADDRESS).unwrap_or(false));
    println!("keepalived hung: {} holders", holders.count());
    Ok(())
}

pub fn busy(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::new(lab, AGENT)?;
    let (mut log, since) = (AddressLog::start(lab, ADDRESS)?, Instant::now());
    for host in &cluster.hosts {
        host.sh("for _ in $(seq $(nproc)); do systemd-run sha256sum /dev/zero; done 2>&1")?;
    }
    sleep(BUSY);
    let (gap, rebinds) = (cluster.client.longest_gap(since)?, log.history()?.arrivals - 1);
    println!(
        "{BUSY:?} with every core busy: the address moved or lapsed {rebinds} times; longest gap {gap:.2?}"
    );
    Ok(())
}

impl Cluster {
    fn new(lab: &Lab, keeper: &'static str) -> Result<Self> {
        let hosts = lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13)])?;
        let (endpoint, own) = (format!("{ADDRESS}:6443"), KubeadmConfig::floating(ADDRESS));
        let extra = if keeper == AGENT { &own } else { "" };
        if keeper != AGENT {
            floating::start_keepalived(&hosts[0], true)?;
        }
        cluster::init(
            Tool::Kubetide,
            &hosts[0],
            &KubeadmConfig { endpoint: Some(&endpoint), extra, ..Default::default() },
        )?;
        for host in &hosts[1..] {
            host.sh(&cluster::control_plane_join_command(&hosts[0])?)?;
            if keeper != AGENT {
                floating::start_keepalived(host, false)?;
            }
        }
        Ok(Self { client: Traffic::rapid_reads(lab, &hosts[0])?, hosts, keeper })
    }

    fn troubles_of_the_holder(&mut self) -> Result<()> {
        let keeper = self.keeper;
        report("planned stop", || {
            self.gap(&format!("systemctl stop {keeper}"), &format!("systemctl start {keeper}"))
        })?;
        report("API server hung", || {
            self.gap("pkill -STOP -x kube-apiserver", "pkill -CONT -x kube-apiserver")
        })?;
        report("power off, leading etcd", || self.power_off(true, true))
    }

    fn gap(&mut self, trouble: &str, remedy: &str) -> Result<Duration> {
        let (holder, since) = (self.settle()?, Instant::now());
        holder.sh(trouble)?;
        floating::holder(&without(&self.hosts.each_ref(), &holder), ADDRESS)?;
        let gap = self.client.longest_gap(since)?;
        holder.sh(remedy).map(|_| gap)
    }

    fn power_off(&mut self, leads: bool, holds: bool) -> Result<Duration> {
        let (holder, hosts) = (self.settle()?, self.hosts.each_ref());
        let victim = if holds { &holder } else { without(&hosts, &holder)[0] };
        cluster::make_leader(if leads { victim } else { without(&hosts, victim)[0] }, &hosts)?;
        let since = Instant::now();
        victim.power_off()?;
        sleep(AFTERMATH.saturating_sub(since.elapsed()));
        let gap = self.client.longest_gap(since)?;
        victim.boot().map(|()| gap)
    }

    fn holder(&self) -> Result<Host> {
        floating::holder(&self.hosts.each_ref(), ADDRESS).cloned()
    }

    /// Waits until every host could take over, and gives the holder.
    fn settle(&mut self) -> Result<Host> {
        let hosts = self.hosts.each_ref();
        if self.keeper == AGENT {
            floating::await_agents(&hosts)?;
        } else {
            hosts.into_iter().try_for_each(cluster::await_api)?;
            wait_for("the first host to take the address back", TIMEOUT, || {
                Ok(floating::has(hosts[0], ADDRESS)?.then_some(()))
            })?;
        }
        sleep(Duration::from_secs(2));
        self.client.await_answer()?;
        self.holder()
    }

    fn idle_cost(&mut self) -> Result<()> {
        const WINDOW: Duration = Duration::from_secs(30);
        let holder = self.settle()?;
        let read = |host: &Host, file: &str, field: &str| {
            let script =
                format!("awk '{field}' /proc/$(systemctl show --value -p MainPID {AGENT})/{file}");
            host.sh(&script)?.trim().parse::<f64>().context("not a number")
        };
        let nanoseconds = |host| read(host, "schedstat", "{ print $1 }");
        let before = self.hosts.iter().map(nanoseconds).collect::<Result<Vec<_>>>()?;
        sleep(WINDOW);
        for (host, before) in self.hosts.iter().zip(before) {
            let percent = (nanoseconds(host)? - before) / WINDOW.as_nanos() as f64 * 100.0;
            let megabytes = read(host, "status", "/^VmRSS/ { print $2 }")? * 1024.0 / 1e6;
            let role = if host.name() == holder.name() { "holder" } else { "follower" };
            println!("idle {role}: {megabytes:.1} MB resident, {percent:.2}% of a core");
        }
        Ok(())
    }
}
