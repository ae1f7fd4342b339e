//! What it costs to start from bare hosts.

use std::time::Instant;

use anyhow::{Context, Result};

use super::{runs, summarise};
use crate::workstation::{ANNOUNCED, APPLY, FILE, Workstation};
use crate::{Host, Lab, mirror};

const BUNDLE: &str = "/root/bundle.tar";

/// Until `apply` has seen three control planes and a worker Ready. The kinds of host take turns.
pub fn bare_beside_prepared(lab: &Lab) -> Result<()> {
    let workstation = Workstation::new(lab)?;
    let ws = &workstation.0;
    mirror::start(ws, &[])?;
    let (mut bare, mut prepared) = (Vec::new(), Vec::new());
    for is_bare in (0..runs()?).flat_map(|_| [true, false]) {
        let hosts = lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13), ("w1", 21)])?;
        let hosts = hosts.each_ref();
        workstation.trust(&hosts)?;
        if is_bare {
            hosts.into_iter().try_for_each(mirror::make_bare)?;
            workstation.describe(
                &hosts,
                &format!("{ANNOUNCED}{}bundle: {BUNDLE}\n", mirror::SOURCES),
                "",
            )?;
            ws.sh(&format!("test -e {BUNDLE} || kubetide bundle create -f {FILE} {BUNDLE}; sync"))?;
        } else {
            workstation.describe(&hosts, ANNOUNCED, "")?;
        }
        let started = Instant::now();
        ws.sh(&format!("{APPLY} --yes | grep 'Every node is Ready'"))?;
        println!("  {}: {:.1?}", if is_bare { "bare" } else { "prepared" }, started.elapsed());
        if is_bare { &mut bare } else { &mut prepared }.push(started.elapsed());
        hosts.into_iter().try_for_each(Host::remove)?;
    }
    let (bare, prepared) =
        (summarise("bare hosts to Ready", bare), summarise("prepared hosts to Ready", prepared));
    println!("bare hosts take {:.2} times as long", bare.div_duration_f64(prepared));
    Ok(())
}

/// The same commands with and without one more image, which has a layer of 1 GB.
pub fn memory(lab: &Lab) -> Result<()> {
    let workstation = Workstation::new(lab)?;
    let ws = &workstation.0;
    ws.sh(LARGE_IMAGE)?;
    mirror::start(ws, &[])?;
    for more in ["", "images: [lab.local/large:1]\n"] {
        let host = &lab.host("cp1", 11)?;
        mirror::make_bare(host)?;
        workstation.trust(&[host])?;
        workstation.describe(
            &[host],
            &format!("{}{more}bundle: {BUNDLE}\n", mirror::SOURCES),
            "",
        )?;
        let [create] = peaks([ws], &format!("kubetide bundle create -f {FILE} {BUNDLE}"))?;
        let [apply, serve] = peaks([ws, host], &format!("{APPLY} --yes"))?;
        let size = ws.sh(&format!("du -m {BUNDLE} | cut -f1"))?;
        println!(
            "a bundle of {} MB: bundle create {create} MB, apply {apply} MB, on the host {serve} MB",
            size.trim()
        );
        host.remove()?;
    }
    Ok(())
}

const LARGE_IMAGE: &str = r#"cd "$(mktemp -dp /var/tmp)"; head -c 1G /dev/urandom >data; tar -cf layer.tar data
    printf '{"architecture": "%s", "os": "linux", "rootfs": {"type": "layers", "diff_ids": ["sha256:%.64s"]}}' \
        "$(dpkg --print-architecture)" "$(openssl dgst -sha256 -r layer.tar)" >config.json
    echo '[{"Config": "config.json", "RepoTags": ["lab.local/large:1"], "Layers": ["layer.tar"]}]' >manifest.json
    systemctl start containerd
    tar -c layer.tar config.json manifest.json | ctr -n k8s.io images import --local --no-unpack -; rm ./*"#;

/// Runs a command on the first host, and gives the highest peak of any kubetide on each, in MB.
pub(super) fn peaks<const N: usize>(hosts: [&Host; N], command: &str) -> Result<[u64; N]> {
    const WATCH: &str = "exec >/run/peaks 2>/dev/null; while sleep 0.2; do for pid in $(pgrep -f '^[^ ]*kubetide '); do grep VmHWM /proc/$pid/status; done; done";
    let watches =
        hosts.iter().map(|host| host.spawn(["bash", "-c", WATCH])).collect::<Result<Vec<_>>>()?;
    hosts[0].sh(command)?;
    drop(watches);
    let mut peaks = [0; N];
    for (peak, host) in peaks.iter_mut().zip(hosts) {
        let seen = host.read("/run/peaks")?;
        let kilobytes = seen.split_whitespace().filter_map(|word| word.parse::<u64>().ok()).max();
        *peak = kilobytes.with_context(|| format!("no kubetide ran on {}", host.name()))? / 1000;
    }
    Ok(peaks)
}
