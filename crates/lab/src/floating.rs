//! Judging a floating address from outside, and the other programs that may hold one.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::process::Child;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use crate::cluster::{self, TIMEOUT};
use crate::{Host, Lab, wait_for};

pub const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 100));
pub const AGENT: &str = "kubetide-agent";

pub fn has(host: &Host, address: IpAddr) -> Result<bool> {
    Ok(host.is_running() && !host.sh(&format!("ip -o address show to {address}"))?.is_empty())
}

/// Waits until exactly one of these hosts has the address.
pub fn holder<'a>(hosts: &[&'a Host], address: IpAddr) -> Result<&'a Host> {
    wait_for(&format!("one holder of {address}"), TIMEOUT, || {
        let holders: Vec<_> =
            hosts.iter().filter(|host| has(host, address).unwrap_or(false)).collect();
        Ok((holders.len() == 1).then(|| *holders[0]))
    })
}

pub fn without<'a>(hosts: &[&'a Host], one: &Host) -> Vec<&'a Host> {
    hosts.iter().copied().filter(|host| host.name() != one.name()).collect()
}

/// Waits until each host's agent could take over.
pub fn await_agents(hosts: &[&Host]) -> Result<()> {
    let probe = "curl -sf --max-time 2 http://127.0.0.1:10280/healthz";
    hosts.iter().try_for_each(|host| {
        cluster::await_api(host)?;
        wait_for(&format!("the agent of {}", host.name()), TIMEOUT, || host.sh(probe).map(Some))
            .map(drop)
    })
}

/// Starts keepalived with the timings of kubeadm's guide to high availability.
pub fn start_keepalived(host: &Host, is_first: bool) -> Result<()> {
    let (state, priority) = if is_first { ("MASTER", 101) } else { ("BACKUP", 100) };
    let config = format!(
        "vrrp_script api {{\n script /etc/keepalived/probe\n user root\n interval 3\n weight -2\n fall 10\n rise 2\n}}\n\
         vrrp_instance api {{\n state {state}\n interface eth0\n virtual_router_id 51\n priority {priority}\n \
         virtual_ipaddress {{\n  {ADDRESS}\n }}\n track_script {{\n  api\n }}\n}}\n"
    );
    let probe =
        "#!/bin/sh\nexec curl -sfk --max-time 2 -o /dev/null https://localhost:6443/healthz\n";
    host.write("/etc/keepalived/probe", probe, 0o755)?;
    host.write("/etc/keepalived/keepalived.conf", config, 0o644)?;
    host.sh("systemctl enable --now keepalived").map(drop)
}

/// Every host's netlink events about one address. One socket gets them all, so their order is the
/// kernel's own.
pub struct AddressLog {
    address: IpAddr,
    monitor: Child,
    file: NamedTempFile,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct History {
    /// How often a host came to have the address.
    pub arrivals: usize,
    /// The events at which one did while another had it.
    pub overlaps: Vec<String>,
}

impl AddressLog {
    /// A host counts from its first event on, which for an agent's address is within a beat.
    pub fn start(lab: &Lab, address: IpAddr) -> Result<Self> {
        let file = NamedTempFile::new()?;
        let mut monitor =
            lab.outside_command(["ip", "-tshort", "-oneline", "monitor", "address", "all-nsid"]);
        let log = Self { address, monitor: monitor.stdout(file.reopen()?).spawn()?, file };
        wait_for("the monitor to listen", TIMEOUT, || {
            lab.outside(["ip", "address", "replace", "127.0.0.2/8", "dev", "lo"])?.ok()?;
            Ok((log.file.as_file().metadata()?.len() > 0).then_some(()))
        })?;
        Ok(log)
    }

    pub fn history(&mut self) -> Result<History> {
        ensure!(self.monitor.try_wait()?.is_none(), "the address monitor has ended");
        read_history(&std::fs::read_to_string(&self.file)?, self.address)
    }

    pub fn assert_one_holder_at_a_time(&mut self, at_least: usize) -> Result<()> {
        let History { arrivals, overlaps } = self.history()?;
        ensure!(overlaps.is_empty(), "two hosts had {}: {overlaps:#?}", self.address);
        ensure!(arrivals >= at_least, "the monitor saw the address arrive only {arrivals} times");
        Ok(())
    }
}

impl Drop for AddressLog {
    fn drop(&mut self) {
        if self.monitor.kill().is_ok() {
            self.monitor.wait().ok();
        }
    }
}

fn read_history(events: &str, address: IpAddr) -> Result<History> {
    let (mut holders, mut history) = (BTreeSet::new(), History::default());
    for event in events.lines().filter(|line| line.contains(&format!(" {address}/"))) {
        let host = event.split_once("[nsid ").and_then(|(_, rest)| rest.split_once(']'));
        let (host, what) = host.with_context(|| format!("an event names no namespace: {event}"))?;
        if what.contains("Deleted") {
            holders.remove(host);
        } else if holders.insert(host) {
            history.arrivals += 1;
            history.overlaps.extend((holders.len() > 1).then(|| event.to_owned()));
        }
    }
    Ok(history)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_arrival_before_the_departure_is_an_overlap() {
        let event =
            |host, verb| format!("[t] [nsid {host}]{verb}2: eth0 inet {ADDRESS}/32 scope global\n");
        let events = [event(1, ""), event(1, ""), event(1, "Deleted "), event(2, ""), event(1, "")];
        let history = read_history(&events.concat(), ADDRESS).unwrap();
        assert_eq!(history, History { arrivals: 3, overlaps: vec![event(1, "").trim().into()] });
    }
}
