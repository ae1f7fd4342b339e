//! `init` and `join`, killed after every kind of step and then run again.

use std::thread;

use anyhow::{Context, Result, ensure};
use kubetide_lab::cluster::{self, CONFIG};
use kubetide_lab::demo::worker_join_command;
use kubetide_lab::fixtures::{CERTIFICATE_KEY, KubeadmConfig, TOKEN};
use kubetide_lab::{Host, Lab, lockstep, witness};

use crate::scenario;

const INIT: [&str; 5] = ["kubetide", "init", "--config", CONFIG, "--upload-certs"];
const PROGRESS: &str = "--progress=json";
/// Hosts side by side, since much of each run is waiting.
const LANES: u8 = 3;

#[test]
#[ignore = "needs the lab"]
fn init_is_finished_by_a_second_run() -> Result<()> {
    scenario("killed-init", |lab| {
        let (first, worker) = (control_plane(lab, "cp", 10)?, lab.host("w", 20)?);
        let whole = first.run(INIT.into_iter().chain([PROGRESS]))?;
        let kinds = witness::finished_kinds(&whole.stderr);
        whole.ok()?;
        first.remove()?;

        share_out(&kinds, |lane, kinds| {
            let host = control_plane(lab, &format!("cp{lane}"), 10 + lane)?;
            kill_after_each(&host, &INIT, kinds)?;
            let printed = host.run(INIT)?.ok()?;
            assert_whole(&host)?;
            // A kill may land once the work is done, and then the second run names this command.
            let join = worker_join_command(&printed).or_else(|error| {
                ensure!(printed.contains("kubetide token create --print-join-command"), error);
                worker_join_command(&host.sh("kubetide token create --print-join-command")?)
            })?;
            // This proves the pin and the token's signature, and reads the cluster with the token.
            worker.run(join.iter().map(String::as_str).chain(["--dry-run"]))?.ok()?;
            host.remove()
        })
    })
}

#[test]
#[ignore = "needs the lab"]
fn join_is_finished_by_a_second_run() -> Result<()> {
    scenario("killed-join", |lab| {
        let (cp, first) = (control_plane(lab, "cp", 10)?, lab.host("w", 20)?);
        witness::kill_after(&cp, &INIT, "create-token")?;
        let join = worker_join_command(&cp.run(INIT)?.ok()?)?;
        let whole = first.run(join.iter().map(String::as_str).chain([PROGRESS]))?;
        let kinds = witness::finished_kinds(&whole.stderr);
        whole.ok()?;
        first.remove()?;

        share_out(&kinds, |lane, kinds| {
            let host = lab.host(&format!("w{lane}"), 20 + lane)?;
            let name = format!("w{lane}-{}", kinds.len());
            let join = join.iter().map(String::as_str).chain(["--node-name", &name]);
            let join = Vec::from_iter(join);
            kill_after_each(&host, &join, kinds)?;
            host.run(&join)?.ok()?;
            cp.kubectl(["get", "node", &name])?;
            host.sh(
                "systemctl is-active kubelet; test ! -e /etc/kubernetes/bootstrap-kubelet.conf",
            )?;
            assert_nothing_half_done(&host)?;
            host.remove()
        })
    })
}

/// Its config leaves the secrets to chance, so that the two runs must agree on them.
fn control_plane(lab: &Lab, name: &str, number: u8) -> Result<Host> {
    let host = lab.host(name, number)?;
    let config = KubeadmConfig::default().yaml();
    let config = config.replace(&format!("token: {TOKEN}"), "ttl: 1h");
    host.write(CONFIG, config.replace(&format!("certificateKey: {CERTIFICATE_KEY}\n"), ""), 0o600)?;
    Ok(host)
}

/// Deals the kinds out to the lanes. Each repeats `test`, which strikes some off, until it has none.
fn share_out(
    kinds: &[String],
    test: impl Fn(u8, &mut Vec<&str>) -> Result<()> + Sync,
) -> Result<()> {
    ensure!(kinds.iter().any(|kind| kind == "start-kubelet"), "a whole run had only {kinds:?}");
    let work = |lane: u8| {
        let share = kinds.iter().skip(usize::from(lane - 1)).step_by(LANES.into());
        let mut share = Vec::from_iter(share.map(String::as_str));
        while !share.is_empty() {
            let before = share.clone();
            test(lane, &mut share).with_context(|| format!("with kills among {before:?}"))?;
            ensure!(share != before, "no step of these kinds finished: {share:?}");
        }
        Ok(())
    };
    thread::scope(|scope| {
        let lanes: Vec<_> = (1..=LANES).map(|lane| scope.spawn(move || work(lane))).collect();
        lanes.into_iter().try_for_each(|lane| lane.join().ok().context("a lane panicked")?)
    })
}

/// Kills one run after another, since a host for each kind would take minutes. A kind stays in
/// the list if its step ran beside one that was killed, so that no later run has it.
fn kill_after_each(host: &Host, argv: &[&str], kinds: &mut Vec<&str>) -> Result<()> {
    while !kinds.is_empty()
        && let Some(step) = lockstep::kill_after(host, argv, |step| kinds.contains(&&*step.kind))?
    {
        println!("{}: killed after {}", host.name(), step.kind);
        kinds.retain(|kind| *kind != step.kind);
    }
    Ok(())
}

fn assert_whole(host: &Host) -> Result<()> {
    let objects = "deployment/coredns daemonset/kube-proxy configmap/kubeadm-config \
                   configmap/kubelet-config secret/kubeadm-certs";
    host.kubectl(["get", "-nkube-system"].into_iter().chain(objects.split_whitespace()))?;
    let marked = cluster::items(host, &["nodes", "-lnode-role.kubernetes.io/control-plane"])?;
    ensure!(marked.len() == 1, "the Node has no role");
    let selector = "--field-selector=type=bootstrap.kubernetes.io/token";
    let tokens = cluster::items(host, &["secrets", "-nkube-system", selector])?.len();
    ensure!(tokens == 2, "{tokens} tokens, not one to join with and one that owns the upload");
    assert_nothing_half_done(host)
}

fn assert_nothing_half_done(host: &Host) -> Result<()> {
    let kubeconfig = host.read("/etc/kubernetes/kubelet.conf")?;
    ensure!(kubeconfig.contains("kubelet-client-current.pem"), "nothing renews kubelet.conf");
    let left = host
        .sh("find /etc/kubernetes /var/lib/kube{let,tide} -name '*-draft' -o -name journal.json")?;
    ensure!(left.is_empty(), "left behind: {left}");
    Ok(())
}
