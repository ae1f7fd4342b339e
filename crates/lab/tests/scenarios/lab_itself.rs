//! The lab's own promises, with real kubeadm as the tool.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kubetide_lab::cluster::{self, TIMEOUT, Tool};
use kubetide_lab::fixtures::{self, KubeadmConfig, PodNetwork};
use kubetide_lab::{Host, Lab, Release, wait_for, witness};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::operator::assert_has;
use crate::scenario;

/// The control for the other scenarios: the hosts are what the platform says, and the lab's pod
/// network and witness do show the faults that kubetide is there to end.
#[test]
#[ignore = "needs the lab"]
fn kubeadm_makes_a_working_cluster_and_its_reset_strands_pods() -> Result<()> {
    scenario("kubeadm-cluster", |lab| {
        let [cp1, w1] = &lab.hosts([("cp1", 11), ("w1", 21)])?;
        cluster::init(Tool::Kubeadm, cp1, &KubeadmConfig::default())?;
        cluster::add_pod_network(cp1, &PodNetwork::default())?;
        cluster::join(Tool::Kubeadm, cp1, w1)?;
        cluster::start_pods(cp1, "client", cp1, 1)?;
        cluster::start_pods(cp1, "web", w1, 1)?;
        cp1.kubectl(["expose", "deployment", "web", "--port=8080"])?;

        let fetch = "exec deploy/client -- wget -qO- -T2 http://web.default.svc.cluster.local:8080";
        let page = wait_for("a pod to reach the other node's pod by name", TIMEOUT, || {
            cp1.kubectl(fetch.split(' ')).map(Some)
        })?;
        assert_eq!(cp1.kubectl(["get", "pod", page.trim(), "-ojsonpath={.spec.nodeName}"])?, "w1");
        assert_runs_what_the_platform_names(cp1)?;

        assert_eq!(witness::cni_deletions(w1)?.1, 0);
        cp1.power_off()?;
        // Refused at once, each of kubeadm's tries takes no time.
        w1.sh("iptables -I OUTPUT -p tcp --dport 6443 -j REJECT; kubeadm reset --force 2>&1")?;
        assert_ne!(witness::cni_deletions(w1)?.1, 0, "the plugin works without the API server");
        let left = witness::assert_clean(w1).expect_err("kubeadm has left nothing").to_string();
        assert_has(&left, &["\nlink cni0", "\nrule -A KUBE-", "/networks/labnet/10.244.21."]);
        Ok(())
    })
}

fn assert_runs_what_the_platform_names(host: &Host) -> Result<()> {
    let node = &cluster::items(host, &["nodes"])?[0]["status"]["nodeInfo"];
    let said = |field: &str| node[field].as_str().unwrap_or_default();
    let runtime = said("containerRuntimeVersion").replace("cri-o", "CRI-O").replace("://", " ");
    let runtime = runtime.split(['~', '+']).next().unwrap_or_default();
    let status = host.etcdctl(["endpoint", "status"])?;
    let etcd = status.split(", ").nth(2).context("etcdctl printed no version")?;
    let kubernetes = said("kubeletVersion").trim_start_matches('v');
    let running = format!("Kubernetes {kubernetes}, {runtime}, etcd {etcd}");
    assert_eq!(running, Release::standard()?.to_string());
    Ok(())
}

#[test]
#[ignore = "needs the lab"]
fn a_host_keeps_its_disk_and_can_be_cut_off() -> Result<()> {
    scenario("power-and-network", |lab| {
        let [a, b] = lab.hosts([("a", 2), ("b", 3)])?;
        assert!(lab.host("c", 3).is_err());
        let greet = |host| format!("socat -T2 -u TCP:{host}:22,connect-timeout=2,readbytes=3 -");
        let b_answers = || wait_for("b to answer", TIMEOUT, || a.sh(&greet(b.address())).map(Some));
        assert_eq!(b_answers()?, "SSH");
        b.cut()?;
        assert!(a.sh(&greet(b.address())).is_err());
        b.heal()?;
        b_answers()?;

        let files = ["/etc/lab test/$kept", "/var/lib/kept", "/run/lost"];
        files.iter().try_for_each(|path| b.write(path, "text", 0o600))?;
        fixtures::hung_mount(&b, "/mnt/dead")?;
        assert_eq!(b.run(["timeout", "-sKILL", "1", "ls", "/mnt/dead"])?.code, 137);
        b.power_off()?;
        assert_eq!(b.run(["true"]).unwrap_err().to_string(), "b is not running");
        assert_eq!(b.command(["true"]).output()?.status.code(), Some(125));
        b.boot()?;
        assert_eq!(files.map(|path| b.read(path).is_ok()), [true, true, false]);
        b_answers()?;

        b.remove()?;
        assert!(lab.host("b", 3)?.read(files[1]).is_err());
        assert!(lab.outside(["ip", "-br", "addr"])?.ok()?.contains("198.18.0.1/24"));
        Ok(())
    })
}

#[test]
#[ignore = "needs the lab"]
fn commands_run_on_the_host_and_can_be_killed() -> Result<()> {
    scenario("commands", |lab| {
        let host = lab.host("a", 2)?;
        assert_eq!(host.sh("uname -n; test -x /usr/bin/kubetide")?, "a\n");
        assert_eq!(host.run_with_stdin(["cat"], "in")?.stdout, "in");
        let writable = "test -w /proc/sys/net/ipv4/ip_forward; ! test -w /proc/sys/vm/swappiness";
        host.sh(writable)?;

        let mut running = host.spawn(["sh", "-c", "echo one >&2; exec sleep infinity"])?;
        assert_eq!(running.next_line()?.as_deref(), Some("one"));
        running.kill()?;
        assert_eq!(running.next_line()?, None);
        assert_eq!(running.wait()?.code, 137);

        let hasty = host.with_deadline(Duration::from_secs(1));
        assert!(hasty.run(["sleep", "infinity"]).is_err());
        assert_eq!(host.run(["pgrep", "-x", "sleep"])?.code, 1);
        Ok(())
    })
}

#[test]
#[ignore = "needs the lab"]
fn a_failed_scenario_saves_the_logs_of_a_host_that_is_off() -> Result<()> {
    let failure = scenario("fails-on-purpose", |lab| {
        let host = lab.host("a", 2)?;
        host.write("/var/log/pods/web/0.log", "served", 0o644)?;
        host.sh("systemctl start systemd-journal-flush; logger last-words; journalctl --sync")?;
        host.power_off()?;
        bail!("on purpose")
    });
    let failure = failure.unwrap_err();
    assert_eq!(failure.root_cause().to_string(), "on purpose", "{failure:#}");
    let note = failure.to_string();
    let logs = Path::new(note.split_once("logs are in ").context(note.clone())?.1);
    let journal = fs::read_to_string(logs.join("a/journal.log"))?;
    assert!(journal.contains("last-words"), "{journal}");
    assert_eq!(fs::read_to_string(logs.join("a/pods/web/0.log"))?, "served");
    assert_eq!(traces("fails-on-purpose")?, [""; 0]);

    let name = format!("panics-{}", std::process::id());
    let story = |lab: &Lab| panic!("on purpose, with {}", lab.host("a", 2)?.name());
    assert!(std::panic::catch_unwind(|| scenario(&name, story)).is_err());
    let mut saved = fs::read_dir(logs.join(".."))?.flatten().map(|entry| entry.path());
    let after_panic = saved.find(|path| path.to_string_lossy().contains(&format!("/{name}-")));
    let after_panic = after_panic.context("no logs after a panic")?;
    assert!(after_panic.join("a/journal.log").exists());
    assert_eq!(traces(&name)?, [""; 0]);
    ensure!(Command::new("rm").arg("-r").arg(after_panic).arg(logs).status()?.success());
    Ok(())
}

#[test]
#[ignore = "needs the lab"]
fn an_owner_that_dies_leaves_nothing() -> Result<()> {
    for (name, signal, reaper_dies_too) in [
        ("owner-killed", Signal::KILL, false),
        ("owner-interrupted", Signal::INT, false),
        ("reaper-killed", Signal::KILL, true),
    ] {
        let name = &format!("{name}-{}", std::process::id());
        let mut owner = Command::new(env!("CARGO_BIN_EXE_lab"))
            .args(["--name", name, "with", "a:2", "--", "sh", "-c", "echo up; exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0)
            .spawn()?;
        let stdout = owner.stdout.take().context("no stdout")?;
        assert_eq!(BufReader::new(stdout).lines().next().transpose()?.as_deref(), Some("up"));
        let before = traces(name)?.join("\n");
        for kind in ["namespace", "process", "cgroup", "mount"] {
            assert!(before.contains(&format!("{kind} /")), "no {kind} in {before}");
        }

        if reaper_dies_too {
            kill_process(reaper_of(name)?, Signal::KILL)?;
        }
        kill_process_group(Pid::from_child(&owner), signal)?;
        owner.wait()?;
        if reaper_dies_too {
            drop(Lab::new(&format!("next-{}", std::process::id()))?);
        }
        wait_for("the lab to go", TIMEOUT, || {
            let left = traces(name)?;
            ensure!(left.is_empty(), "{left:#?}");
            Ok(Lab::open(name)?.is_none().then_some(()))
        })?;
    }
    Ok(())
}

fn processes_whose(file: &str, matches: impl Fn(&str) -> bool) -> Result<Vec<PathBuf>> {
    let all = fs::read_dir("/proc")?.flatten().map(|entry| entry.path());
    Ok(all.filter(|path| fs::read_to_string(path.join(file)).is_ok_and(|t| matches(&t))).collect())
}

fn reaper_of(lab: &str) -> Result<Pid> {
    let is_reaper = |line: &str| line.contains("\0reap\0") && line.ends_with(&format!("/{lab}\0"));
    let path = processes_whose("cmdline", is_reaper)?.pop().context("no reaper")?;
    Pid::from_raw(path.strip_prefix("/proc")?.to_string_lossy().parse()?).context("no pid")
}

/// What this machine has of a lab, found without the lab's own records.
fn traces(lab: &str) -> Result<Vec<String>> {
    let id = format!("kubetide-{lab}-");
    let mut found = Vec::new();
    for (kind, directory) in [("namespace", "/run/netns"), ("cgroup", "/sys/fs/cgroup")] {
        let mut find = Command::new("find");
        let paths = find.args([directory, "-name", &format!("{id}*"), "-prune"]).output()?.stdout;
        found.extend(String::from_utf8(paths)?.lines().map(|path| format!("{kind} {path}")));
    }
    let own_dir = format!("/labs/{lab}/");
    for (kind, file, text) in
        [("process", "cgroup", &id), ("mount", "mountinfo", &id), ("mount", "mountinfo", &own_dir)]
    {
        let holders = processes_whose(file, |contents| contents.contains(text))?;
        found.extend(holders.iter().map(|path| format!("{kind} {}", path.display())));
    }
    Ok(found)
}
