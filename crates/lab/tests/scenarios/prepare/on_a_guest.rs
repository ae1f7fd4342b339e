//! What only a kernel of its own can show: modules, swap, cgroup v2 and a reboot.

use std::time::Duration;

use anyhow::Result;
use kubetide_lab::workstation::{APPLY, Workstation};
use kubetide_lab::{DEFAULT_RELEASE, cluster, mirror, wait_for};

use super::{describe_and_bundle, strip};
use crate::operator::{assert_has, succeed};
use crate::scenario;

const DEADLINE: Duration = Duration::from_mins(20);

const KERNEL: &str = "lsmod | grep -c -e ^br_netfilter -e ^overlay || true; sysctl -n net.ipv4.ip_forward; swapon --noheadings | wc -l";

#[test]
#[ignore = "needs the lab"]
fn a_bare_guest_becomes_a_node_and_stays_one_over_a_reboot() -> Result<()> {
    scenario("prepare-guest", |lab| {
        let workstation = &Workstation::new(lab)?;
        let ws = &workstation.0.with_deadline(DEADLINE);
        let (cp, guest) = (&lab.host("cp1", 11)?, &lab.guest("g1", 31)?);
        strip(workstation, &[cp, guest])?;
        guest.sh("fallocate -l 16M /swap; chmod 600 /swap; mkswap -q /swap
            echo '/swap none swap sw 0 0' >>/etc/fstab; swapon -a")?;
        assert_eq!(guest.sh("stat -fc %T /sys/fs/cgroup")?, "cgroup2fs\n");
        assert_eq!(guest.sh(KERNEL)?, "0\n0\n1\n");

        mirror::start(ws, &[])?;
        describe_and_bundle(ws, &[cp, guest], "", DEFAULT_RELEASE)?;
        mirror::stop(ws)?;
        assert_has(&succeed(ws, &format!("{APPLY} --yes"))?, &["Every node is Ready."]);
        assert_eq!(guest.sh(KERNEL)?, "2\n1\n0\n");

        guest.reboot()?;
        assert_eq!(guest.sh(KERNEL)?, "2\n1\n0\n");
        let boot = guest.read("/proc/sys/kernel/random/boot_id")?;
        let state = r#"-ojsonpath={.status.nodeInfo.bootID} {.status.conditions[?(@.type=="Ready")].status}"#;
        wait_for("the guest to be Ready again", DEADLINE, || {
            Ok((cp.kubectl(["get", "node/g1", state])? == format!("{} True", boot.trim()))
                .then_some(()))
        })?;
        cluster::start_pods(cp, "web", guest, 1)?;
        let address = cluster::await_pods(cp, "web", 1)?.remove(0);
        wait_for("the guest's pod to answer", DEADLINE, || {
            cp.sh(&format!("curl -sfm5 {address}:8080")).map(Some)
        })
        .map(drop)
    })
}
