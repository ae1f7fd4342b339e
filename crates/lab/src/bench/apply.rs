//! A whole cluster from one file.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::report;
use crate::workstation::{ANNOUNCED, APPLY, Workstation};
use crate::{Host, Lab, Traffic};

pub fn create_and_replace(lab: &Lab) -> Result<()> {
    let workstation = Workstation::new(lab)?;
    let [cp1, cp2, cp3, w1, w2] =
        &lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13), ("w1", 21), ("w2", 22)])?;
    let [cp4, cp5, cp6] = &lab.hosts([("cp4", 14), ("cp5", 15), ("cp6", 16)])?;
    workstation.trust(&[cp1, cp2, cp3, cp4, cp5, cp6, w1, w2])?;
    let apply = |hosts: &[&Host]| -> Result<Duration> {
        workstation.describe(hosts, ANNOUNCED, "")?;
        let started = Instant::now();
        workstation.0.sh(&format!("{APPLY} --prune --yes"))?;
        Ok(started.elapsed())
    };
    let mut sets = [[cp1, cp2, cp3, w1, w2], [cp4, cp5, cp6, w1, w2]];
    println!("three control planes and two workers: {:.1?} (one run)", apply(&sets[0])?);
    report("an apply that changes nothing", || apply(&sets[0]))?;

    let mut client = Traffic::writes(lab, cp1)?;
    report("longest gap while all three are replaced", || {
        let started = Instant::now();
        sets.reverse();
        println!("replaced in {:.1?}", apply(&sets[0])?);
        client.longest_gap(started)
    })?;
    println!("{} acknowledged writes, none lost", client.assert_no_write_lost(sets[0][0])?);
    Ok(())
}
