//! `apply` with a real control plane, and workers that are stand-ins with a real worker's answers.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{large_cluster, report};
use crate::workstation::{APPLY, FILE, Workstation};
use crate::{Host, Lab};

const FILES: &str = "/root/stand-ins";
/// No kubelet stands behind these Nodes, and the controllers would mark every one as dead.
const SETTINGS: &str = "proxy: {disabled: true}\ncontrollerManager: {extraArgs: [{name: controllers, value: 'csrapproving,csrsigning,bootstrapsigner'}]}\n";

pub fn apply(lab: &Lab) -> Result<()> {
    let workstation = Workstation::new(lab)?;
    let (ws, [cp1, w1]) = (&workstation.0, &lab.hosts([("cp1", 11), ("w1", 21)])?);
    let file = Workstation::file(&[cp1, w1], "", SETTINGS)
        .replace("manifests: [dns.yaml, network.yaml]\n", "");
    workstation.trust(&[cp1, w1])?;
    ws.write("/usr/local/bin/ssh", include_str!("../../fixtures/stand-in-ssh"), 0o755)?;
    ws.write(FILE, &file, 0o600)?;
    ws.sh(&format!("mkdir -p {FILES}/joined; {APPLY} --yes"))?;
    keep_answers(ws)?;

    // The real worker is number 0.
    for (from, to) in [(1, 100), (100, 1000)] {
        large_cluster::create_nodes(lab, cp1, from..to)?;
        let hosts = (1..to).map(|n| {
            format!(
                "- {{name: worker-{n:04}, address: {}, role: worker}}\n",
                large_cluster::address(n)
            )
        });
        ws.write(
            FILE,
            file.replace("hosts:\n", &format!("hosts:\n{}", String::from_iter(hosts))),
            0o600,
        )?;
        let joined = run(ws)?;
        println!(
            "{} workers join in {:.1?}, with this progress:\n{}",
            to - from,
            joined.took,
            joined.progress
        );
        let mut peaks = [0; 3];
        report(&format!("nothing to change on {to} workers"), || {
            let run = run(ws)?;
            ensure!(
                !run.progress.contains("[apply]") && !run.progress.contains("steps done"),
                "{}",
                run.progress
            );
            peaks = [0, 1, 2].map(|index| peaks[index].max(run.peaks[index]));
            Ok(run.took)
        })?;
        let [kibibytes, files, children] = peaks;
        println!(
            "  at most {} MB resident, {files} open files and {children} SSH processes",
            kibibytes * 1024 / 1_000_000
        );
    }
    Ok(())
}

struct Run {
    took: Duration,
    /// Of memory, open files and child processes.
    peaks: [u64; 3],
    progress: String,
}

fn run(ws: &Host) -> Result<Run> {
    let script = format!(
        "busybox time -f '%e %M' -o /root/time {APPLY} --yes >/dev/null 2>/root/progress & meter=$! files=0 children=0
        while sleep 0.2; pid=$(pgrep -P $meter); do
            all=(/proc/$pid/fd/*); ((${{#all[@]}} > files)) && files=${{#all[@]}}
            all=($(cat /proc/$pid/task/*/children 2>/dev/null || true)); ((${{#all[@]}} > children)) && children=${{#all[@]}}
        done
        wait $meter || {{ cat /root/progress >&2; exit 1; }}
        echo $(</root/time) $files $children"
    );
    let figures = ws.sh(&script)?;
    let mut figures = figures.split_whitespace();
    let took = Duration::from_secs_f64(figures.next().context("no time")?.parse()?);
    let peaks = figures.map(str::parse).collect::<Result<Vec<u64>, _>>()?;
    Ok(Run {
        took,
        peaks: peaks.try_into().ok().context("no peaks")?,
        progress: ws.read("/root/progress")?,
    })
}

/// One file for each kind of request, before the join and after it.
fn keep_answers(ws: &Host) -> Result<()> {
    let (asked, answered) =
        (ws.read(&format!("{FILES}/asked"))?, ws.read(&format!("{FILES}/answered"))?);
    let [mut asked, mut answered] =
        [&asked, &answered].map(|text| text.lines().filter(|line| !line.is_empty()));
    ensure!(asked.next() == Some("0"), "the worker does not have this kubetide installed");
    ws.write(
        &format!("{FILES}/greeting"),
        Vec::from_iter(answered.by_ref().take(2)).join("\n") + "\n",
        0o600,
    )?;
    let mut stage = "blank";
    for (request, reply) in asked.zip(answered) {
        let kind = request.split('"').nth(1).context("a request has no kind")?;
        ws.write(&format!("{FILES}/{stage}-{kind}"), format!("{reply}\n"), 0o600)?;
        if kind == "Run" {
            stage = "member";
        }
    }
    Ok(())
}
