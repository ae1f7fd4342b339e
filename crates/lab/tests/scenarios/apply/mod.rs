//! Whole clusters from one file.

mod drift;
mod jump_host;
mod life;
mod stall;
mod upgrade;

use anyhow::{Context, Result, ensure};
use kubetide_lab::workstation::APPLY;
use kubetide_lab::{Host, witness};

use crate::operator::{assert_has, succeed};

fn apply(workstation: &Host, flags: &str) -> Result<String> {
    succeed(workstation, &format!("{APPLY} --yes {flags}"))
}

fn changes_nothing(workstation: &Host) -> Result<()> {
    // With no answer to give, a plan that had anything in it would be refused.
    assert_has(&succeed(workstation, APPLY)?, &["Nothing was changed."]);
    Ok(())
}

fn destroy(workstation: &Host, hosts: &[&Host]) -> Result<()> {
    succeed(workstation, "kubetide destroy -f /root/cluster.yaml --yes")?;
    for host in hosts {
        witness::assert_clean(host)?;
        let data = host.sh("find /var/lib -path '*/member/snap' -o -name ca.key")?;
        ensure!(data.is_empty(), "{} keeps {data}", host.name());
    }
    Ok(())
}

/// Starts `apply --prune`, and does `harm` once its progress has a line with all of these phrases.
fn interrupt(
    workstation: &Host,
    phrases: &[&str],
    harm: impl FnOnce(&kubetide_lab::Running) -> Result<()>,
) -> Result<()> {
    let mut running = workstation.spawn(format!("{APPLY} --prune --yes").split(' '))?;
    loop {
        let line = running.next_line()?.with_context(|| format!("it never said {phrases:?}"))?;
        println!("{line}");
        if phrases.iter().all(|phrase| line.contains(phrase)) {
            break;
        }
    }
    harm(&running)?;
    let output = running.wait()?;
    println!("interrupted: {}", output.stderr.rsplit_once("error:").unwrap_or_default().1);
    ensure!(output.code != 0, "it was not interrupted: {output}");
    Ok(())
}
