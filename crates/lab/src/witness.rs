//! Judging kubetide from outside, with the host's own programs.

use anyhow::{Result, ensure};

use crate::{Host, lockstep};

/// Prints one line for each thing that a cluster on the lab's pod networks leaves on a host.
const LEFTOVERS: &str = r#"
    containers | sed 's/^/container /'
    ip netns list | sed -En 's/^(cni-)?[0-9a-f]{8}-/namespace &/p'
    ip -br link | awk '$1 ~ /^(veth[0-9a-f]{8}@|cni[0-9]|kube-ipvs0)/ { print "link", $1 }'
    ip route show table all | sed -n '/10\.24[45]\./s/^/route /p'
    find /var/lib/cni -type f \( -name '10.24[45].*' -o -name '*net-*' \) -printf 'CNI state %p\n' 2>/dev/null || true
    for save in iptables-save ip6tables-save; do $save | sed -n '/KUBE-/s/^/rule /p'; done
    nft list tables | sed -n '/kube-proxy/s/^/nftables /p'
    ipset list -name | sed -n '/^KUBE-/s/^/ipset /p'
    if [[ -e /proc/net/ip_vs ]]; then ipvsadm --save -n | awk '$1 == "-A" && $3 ~ /^(10\.96|198\.18)\./ { print "IPVS service", $3 }'; fi
    find /sys/fs/cgroup -maxdepth 2 -name 'kubepods*' -printf 'cgroup %p\n' 2>/dev/null || true
    systemctl list-units --no-legend --plain --state=active 'kubepods*' | awk '{ print "unit", $1 }'
    sed -n '/kubelet/s/^/mount /p' /proc/self/mountinfo
    find /etc/cni/net.d \( -name '10-*net.conflist' -o -name '*kubetide*' \) -printf 'CNI config %p\n'
    find /etc/kubernetes /var/lib/kubelet/ -mindepth 1 ! -type d -printf 'file %p\n' 2>/dev/null || true
    find /var/lib/kubetide -maxdepth 1 -type f -printf 'state %p\n' 2>/dev/null || true
    find /etc/kubetide /opt/kubetide /etc/systemd/system -name '*kubetide*' -printf 'agent %p\n' 2>/dev/null || true
    pgrep -l '^(kubelet|kubetide|kube-|etcd$)' | sed 's/^/process /' || true
"#;

/// Everything that a refusal or a dry run could have changed.
const SNAPSHOT: &str = r#"
    find /etc /opt /var/lib/{kubelet,kubetide,etcd,cni} -xdev -printf '%p %y %m %s %T@\n' 2>/dev/null | sort || true
    ip -br link; ip route; iptables-save | grep -v '^[#:]' || true
    containers | sort
"#;

pub fn assert_clean(host: &Host) -> Result<()> {
    assert_clean_but_for(host, &[])
}

/// For a host on which someone else has put these files.
pub fn assert_clean_but_for(host: &Host, files: &[&str]) -> Result<()> {
    let found = look(host, LEFTOVERS)?;
    let is_ours = |line: &&str| !files.iter().any(|file| line.ends_with(&format!(" {file}")));
    let leftovers = Vec::from_iter(found.lines().filter(is_ours)).join("\n");
    ensure!(leftovers.is_empty(), "{} is not clean:\n{leftovers}", host.name());
    Ok(())
}

/// For a host that is in no cluster, where nothing changes by itself.
pub fn snapshot(host: &Host) -> Result<String> {
    look(host, SNAPSHOT)
}

fn look(host: &Host, script: &str) -> Result<String> {
    host.sh(&format!("containers() {{ {}; }}{script}", host.runtime().list_containers()))
}

/// How many CNI DELs the lab's pod network has logged as (succeeded, failed).
pub fn cni_deletions(host: &Host) -> Result<(usize, usize)> {
    let log = host.read("/var/log/labnet.log")?;
    let with = |outcome| {
        log.lines().filter(|line| line.contains(" DEL ") && line.ends_with(outcome)).count()
    };
    Ok((with("ok"), with("failed")))
}

/// The kinds of the steps that finished, in order and each once, from `--progress=json`.
pub fn finished_kinds(stderr: &str) -> Vec<String> {
    let mut kinds = Vec::new();
    for kind in stderr.lines().filter_map(finished_kind) {
        if !kinds.contains(&kind) {
            kinds.push(kind);
        }
    }
    kinds
}

/// Runs a kubetide command, and sends it SIGKILL as soon as a step of this kind has finished.
/// Fails if there was no such step.
pub fn kill_after(host: &Host, argv: &[impl AsRef<str>], kind: &str) -> Result<()> {
    let mut running = host.spawn(argv.iter().map(AsRef::as_ref).chain(["--progress=json"]))?;
    while let Some(line) = running.next_line()? {
        if finished_kind(&line).as_deref() == Some(kind) {
            running.kill()?;
            return running.wait().map(drop);
        }
    }
    anyhow::bail!("no step of the kind {kind} finished: {}", running.wait()?)
}

fn finished_kind(line: &str) -> Option<String> {
    lockstep::finished(line.as_bytes()).map(|step| step.kind)
}
