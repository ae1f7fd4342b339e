//! Hosts that come back on other addresses.

use anyhow::Result;
use kubetide_lab::maintenance::ETCDCTL;
use kubetide_lab::workstation::{ANNOUNCED, APPLY, FILE, Workstation};
use kubetide_lab::{Host, cluster};

use crate::operator::{assert_has, refused, run, succeed};
use crate::scenario;

/// On the host, and in the cluster file.
fn renumber(ws: &Host, host: &Host, from: u8, to: u8) -> Result<()> {
    host.renumber([198, 18, 0, from].into(), [198, 18, 0, to].into())?;
    ws.sh(&format!(r"sed -i 's/198.18.0.{from}\b/198.18.0.{to}/' {FILE} /root/known")).map(drop)
}

fn assert_is_whole(cp1: &Host, addresses: &str) -> Result<()> {
    cp1.kubectl(["get", "configmap/kept"])?;
    assert_eq!(
        cp1.kubectl(["get", "nodes", "-ojsonpath={..status.addresses[0].address}"])?,
        addresses
    );
    // The controllers work, if a pod is made and scheduled.
    cp1.kubectl("delete pods -nkube-system -lk8s-app=kube-proxy".split(' '))?;
    cp1.kubectl("rollout status -nkube-system daemonset/kube-proxy --timeout=3m".split(' '))
        .map(drop)
}

#[test]
#[ignore = "needs the lab"]
fn a_single_control_plane_and_its_worker_move() -> Result<()> {
    scenario("move", |lab| {
        let workstation = &Workstation::new(lab)?;
        let (ws, [cp1, w1]) = (&workstation.0, &lab.hosts([("cp1", 11), ("w1", 21)])?);
        workstation.create(&[cp1, w1], "")?;
        cp1.kubectl(["create", "configmap", "kept"])?;
        renumber(ws, cp1, 11, 31)?;
        renumber(ws, w1, 21, 41)?;
        assert_has(
            &run(cp1, "kubetide doctor")?.stdout,
            &["[address-changed]", "kubetide address set"],
        );
        refused(cp1, "kubetide address set 198.18.0.32", &["not an address of this host"])?;
        assert_has(
            &succeed(cp1, "kubetide address set 198.18.0.31")?,
            &["cp1 is at 198.18.0.31.", "endpoint set 198.18.0.31:6443 w1"],
        );
        assert_has(&succeed(cp1, "kubetide address set 198.18.0.31")?, &["Nothing was changed."]);
        succeed(ws, &format!("{APPLY} --yes"))?;
        assert_is_whole(cp1, "198.18.0.31 198.18.0.41")?;
        assert_has(&cp1.etcdctl(["member", "list"])?, &["https://198.18.0.31:2380"]);
        refused(w1, "kubetide restart etcd", &["does not run etcd"])
    })
}

#[test]
#[ignore = "needs the lab"]
fn three_control_planes_move_one_alone_and_then_all_at_once() -> Result<()> {
    scenario("moves", |lab| {
        let workstation = &Workstation::new(lab)?;
        let (ws, [cp1, cp2, cp3]) =
            (&workstation.0, &lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13)])?);
        workstation.create(&[cp1, cp2, cp3], ANNOUNCED)?;
        cp1.kubectl(["create", "configmap", "kept"])?;
        let ids = || cp1.sh(&format!("{} member list | cut -d, -f1", ETCDCTL));
        let before = ids()?;

        renumber(ws, cp2, 12, 22)?;
        succeed(cp2, "kubetide address set 198.18.0.22")?;
        assert_is_whole(cp1, "198.18.0.11 198.18.0.22 198.18.0.13")?;

        for (host, from, to) in [(cp1, 11, 31), (cp2, 22, 32), (cp3, 13, 33)] {
            renumber(ws, host, from, to)?;
        }
        succeed(ws, &format!("{APPLY} --yes"))?;
        assert_is_whole(cp1, "198.18.0.31 198.18.0.32 198.18.0.33")?;
        assert_eq!((ids()?, cluster::members(cp1)?), (before, "cp1 cp2 cp3".into()));
        assert_eq!(cp1.sh("ip -o address show lo | grep -c 198.18 || true")?, "0\n");
        Ok(())
    })
}
