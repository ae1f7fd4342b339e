//! Rolling reboots.

use std::time::Duration;

use anyhow::Result;
use kubetide_lab::workstation::{ANNOUNCED, FILE, Workstation};
use kubetide_lab::{Traffic, cluster, reboots, witness};

use super::fails;
use crate::operator::{assert_has, succeed};
use crate::scenario;

const UNFINISHED: [&str; 3] = [
    "get",
    "nodes",
    r"-ojsonpath={..spec.unschedulable}{..annotations.kubetide\.dev/reboot}{..annotations.kubetide\.dev/leaving}",
];

#[test]
#[ignore = "needs the lab"]
fn each_host_is_patched_and_rebooted_once_whatever_interrupts_it() -> Result<()> {
    scenario("reboot", |lab| {
        let workstation = &Workstation::new(lab)?;
        let ws = &workstation.0.with_deadline(Duration::from_mins(20));
        let hosts = lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13), ("w1", 21), ("w2", 22)])?;
        let hosts @ [cp1, cp2, ..] = hosts.each_ref();
        workstation.create(&hosts, ANNOUNCED)?;
        reboots::start_service(cp1)?;
        ws.write("/root/patch", "#!/bin/sh\n[ -e /root/broken ] && echo no space && exit 1\ntouch /run/reboot-required\n", 0o600)?;
        cp2.sh("touch /root/broken")?;
        let (client, line) =
            (Traffic::writes(lab, cp1)?, format!("kubetide reboot -f {FILE} --yes --if-required"));

        let (rebooted, [failed, _]) = reboots::serve(&hosts, || {
            assert_has(&succeed(ws, &line)?, &["Nothing was changed."]);
            let line = &format!("{line} --run /root/patch");
            witness::kill_after(ws, &Vec::from_iter(line.split(' ')), "reboot")?;
            fails(ws, line, &["cp2: run the script", "no space", "stays cordoned"])?;
            cp2.sh("rm /root/broken")?;
            succeed(ws, line).map(drop)
        })?;
        assert_eq!((rebooted.join(" "), failed), ("cp1 cp2 cp3 w1 w2".into(), 0));
        assert_eq!(cp1.kubectl(UNFINISHED)?, "");
        client.assert_no_write_lost(cp1).map(drop)
    })
}

#[test]
#[ignore = "needs the lab"]
fn a_guest_is_rebooted_by_its_own_systemd() -> Result<()> {
    scenario("reboot-guest", |lab| {
        let workstation = &Workstation::new(lab)?;
        let (cp1, guest) = (&lab.host("cp1", 11)?, &lab.guest("w1", 21)?);
        workstation.create(&[cp1, guest], "")?;
        let boot_id = || cp1.kubectl(["get", "node/w1", "-ojsonpath={.status.nodeInfo.bootID}"]);
        let before = boot_id()?;
        succeed(
            &workstation.0.with_deadline(Duration::from_mins(20)),
            &format!("kubetide reboot -f {FILE} --yes --limit w1"),
        )?;
        assert_ne!(boot_id()?, before);
        assert_eq!(
            (cp1.kubectl(UNFINISHED)?, cluster::nodes(cp1)?),
            (String::new(), "cp1 w1".into())
        );
        Ok(())
    })
}
