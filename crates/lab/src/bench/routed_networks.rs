//! Failover where the control planes share no subnet.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{report, summarise};
use crate::local_endpoint::{Site, assert_never_not_ready, await_renewals};
use crate::{Traffic, bgp, extras};

/// Longer than HAProxy takes to drop a server that hangs, and than a kubelet may be silent.
const HANG: Duration = Duration::from_mins(1);
const POWER_CUT: Duration = Duration::from_secs(15);
const HAPROXY_PORT: u16 = 8443;

/// Each fault hits the server that the worker's balancer uses. HAProxy spreads connections over all
/// three, so its cost shows less as a gap than as requests without an answer.
pub fn local_endpoint(lab: &crate::Lab) -> Result<()> {
    let mut site = Site::create(lab)?;
    start_haproxy(&site)?;
    let mut clients = [("kubetide", site.client(7445)?), ("HAProxy", site.client(HAPROXY_PORT)?)];
    for (fault, is_hang) in [("API server hung", true), ("power off", false)] {
        let mut found = [(Vec::new(), Vec::new()), (Vec::new(), Vec::new())];
        for victim in &site.control_planes {
            site.send_worker_to(victim)?;
            // HAProxy takes a server back after two checks.
            sleep(Duration::from_secs(5));
            let since = Instant::now();
            if is_hang {
                victim.sh("pkill -STOP -x kube-apiserver").map(drop)?
            } else {
                victim.power_off()?
            }
            sleep(if is_hang { HANG } else { POWER_CUT });
            for ((_, client), (gaps, lost)) in clients.iter_mut().zip(&mut found) {
                gaps.push(client.longest_gap(since)?);
                lost.push(client.unanswered(since)?);
            }
            if is_hang {
                victim.sh("pkill -CONT -x kube-apiserver || true").map(drop)?
            } else {
                victim.boot()?
            }
        }
        for ((name, _), (gaps, lost)) in clients.iter().zip(found) {
            summarise(&format!("{name}, {fault}"), gaps);
            println!("  requests without an answer: {lost:?}");
        }
    }
    let [(_, mut client), _] = clients;
    report("the balancer restarts", || {
        let since = Instant::now();
        site.worker.sh("systemctl restart kubetide-balancer; sleep 1")?;
        client.longest_gap(since)
    })?;
    let mut gaps = Vec::new();
    for index in 0..site.control_planes.len() {
        site.send_worker_to(&site.control_planes[index])?;
        let since = Instant::now();
        site.replace(index)?;
        gaps.push(client.longest_gap(since)?);
    }
    summarise("kubetide, replaced", gaps);
    await_renewals(&site.control_planes[0], &[&site.worker])?;
    assert_never_not_ready(&site.control_planes[0])?;
    println!("no Node went NotReady");
    Ok(())
}

/// With the timeouts and the check of kubeadm's guide to high availability.
fn start_haproxy(site: &Site) -> Result<()> {
    let servers = site
        .control_planes
        .iter()
        .map(|host| format!(" server {} {}:6443 check verify none\n", host.name(), host.address()));
    let config = format!(
        "listen api\n bind 127.0.0.1:{HAPROXY_PORT}\n mode tcp\n balance roundrobin\n retries 1\n option redispatch\n \
         timeout connect 5s\n timeout client 35s\n timeout server 35s\n timeout check 10s\n option httpchk\n \
         http-check connect ssl\n http-check send meth GET uri /healthz\n http-check expect status 200\n{}",
        String::from_iter(servers)
    );
    extras::install_with_libraries(&site.worker, "haproxy", "usr/sbin/haproxy")?;
    site.worker.write("/etc/haproxy.cfg", config, 0o644)?;
    site.worker
        .sh("haproxy -c -f /etc/haproxy.cfg; systemd-run haproxy -n 2000 -f /etc/haproxy.cfg 2>&1")
        .map(drop)
}

pub fn bgp(lab: &crate::Lab) -> Result<()> {
    let site = bgp::Site::create(lab)?;
    let mut client = Traffic::rapid_reads(lab, &site.control_planes[0])?;
    report("API server hung", || {
        site.settle()?;
        sleep(Duration::from_secs(2));
        let (hung, since) = (site.target()?, Instant::now());
        hung.sh("pkill -STOP -x kube-apiserver")?;
        site.await_withdrawal(hung)?;
        let gap = client.longest_gap(since)?;
        hung.sh("pkill -CONT -x kube-apiserver").map(|_| gap)
    })
}
