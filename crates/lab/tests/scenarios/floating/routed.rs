//! An elastic address, with the lab's bridge as the provider's router.

use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, TcpListener};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kubetide_lab::cluster::{self, TIMEOUT, Tool};
use kubetide_lab::fixtures::KubeadmConfig;
use kubetide_lab::floating::without;
use kubetide_lab::{Host, Lab, Traffic, wait_for};

use crate::control_planes::{join_command, join_together, reset, stop_static_pod};
use crate::operator::{assert_has, eventually, refused, run};
use crate::scenario;

pub const ELASTIC: &str = "198.19.0.100";
const PROVIDER: &str = "198.18.0.1:8000";
pub const HOOK: &str = "/usr/local/bin/vip-hook";

#[test]
#[ignore = "needs the lab"]
fn the_address_is_on_lo_only_while_the_api_server_is_ready() -> Result<()> {
    scenario("routed", |lab| {
        let [cp1, cp2] = &lab.hosts([("cp1", 11), ("cp2", 12)])?;
        start_provider(lab, cp1)?;
        let stanza = format!("auto lo:0\niface lo:0 inet static\n  address {ELASTIC}\n");
        cp1.write("/etc/network/interfaces.d/elastic", stanza, 0o644)?;
        cp1.sh(&format!("ip address add {ELASTIC}/32 dev lo label lo:0"))?;
        let endpoint = format!("{ELASTIC}:6443");
        cluster::init(
            Tool::Kubeadm,
            cp1,
            &KubeadmConfig { endpoint: Some(&endpoint), ..Default::default() },
        )?;

        let install = format!("kubetide agent install --vip {ELASTIC} --vip-hook {HOOK}");
        refused(cp1, &install, &["the hook /usr/local/bin/vip-hook is not an executable"])?;
        [cp1, cp2].into_iter().try_for_each(give_hook)?;
        let output = run(cp1, &install)?;
        assert_has(&output.stderr, &["/etc/network/interfaces.d/elastic would add"]);
        assert_has(&output.ok()?, &["mode routed"]);
        join_together(&[cp2], &join_command(cp1)?)?;
        let is_bound = format!("ip address show dev lo to {ELASTIC} | grep dynamic");
        [cp1, cp2].into_iter().try_for_each(|host| eventually(host, &is_bound).map(drop))?;
        let mut client = Traffic::reads(lab, cp1)?;

        let dying = target(lab, &[cp1, cp2])?;
        let other = without(&[cp1, cp2], dying)[0];
        other.sh("mv /etc/vip-hook.url /root")?;
        stop_static_pod(dying, "kube-apiserver")?;
        eventually(dying, &format!("! ip address | grep {ELASTIC}"))?;
        eventually(other, "journalctl -u kubetide-agent | grep 'warning: the hook.*vip-hook.url'")?;
        other.sh("mv /root/vip-hook.url /etc")?;
        client.await_answer()?;
        assert_eq!(target(lab, &[cp1, cp2])?.name(), other.name());
        assert_eq!(cluster::nodes(dying)?, "cp1 cp2", "its own processes go through the provider");

        dying.sh("mv /root/kube-apiserver.yaml /etc/kubernetes/manifests")?;
        eventually(dying, &is_bound)?;
        reset(other, "")?;
        assert_eq!(target(lab, &[cp1, cp2])?.name(), dying.name());
        client.await_answer()
    })
}

pub fn give_hook(host: &Host) -> Result<()> {
    host.write(HOOK, include_str!("../../../../../docs/examples/vip-hook.sh"), 0o755)?;
    host.write("/etc/vip-hook.url", format!("http://{PROVIDER}"), 0o644)?;
    host.write("/etc/vip-hook.curlrc", "header = \"Authorization: Bearer lab\"\n", 0o600)
}

/// The host that the provider routes the address to.
fn target<'a>(lab: &Lab, hosts: &[&'a Host]) -> Result<&'a Host> {
    let route = lab.outside(["ip", "route", "show", ELASTIC])?.ok()?;
    let is_it = |host: &&Host| route.contains(&format!("via {} ", host.address()));
    hosts.iter().copied().find(is_it).with_context(|| format!("the route is {route}"))
}

/// The bridge is the fabric's only link, so forwarding opens no way out.
pub fn start_provider(lab: &Lab, first: &Host) -> Result<()> {
    let router = "sysctl -q net.ipv4.ip_forward=1 net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.br0.send_redirects=0";
    lab.outside(router.split(' '))?.ok()?;
    lab.on_network(|| {
        for stream in TcpListener::bind(PROVIDER)?.incoming() {
            let mut stream = stream?;
            let head: Vec<_> = BufReader::new(&stream)
                .lines()
                .map_while(|line| line.ok().filter(|line| !line.is_empty()))
                .collect();
            let target = head
                .first()
                .and_then(|line| line.strip_prefix(&format!("PUT /elastic-ips/{ELASTIC}/target/")));
            let target: IpAddr = target
                .and_then(|rest| rest.split(' ').next()?.parse().ok())
                .context("a bad request")?;
            let routed = Command::new("ip")
                .args(["route", "replace", ELASTIC, "via", &target.to_string()])
                .status()?;
            ensure!(routed.success(), "the route was not set");
            stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n")?;
        }
        Ok(())
    })?;
    let assign = format!(
        "curl -sf -XPUT http://{PROVIDER}/elastic-ips/{ELASTIC}/target/{}",
        first.address()
    );
    wait_for("the provider", TIMEOUT, || first.sh(&assign).map(Some)).map(drop)
}
