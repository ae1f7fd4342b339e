//! One cluster loses its quorum, and later all of its control planes.

mod archives;
mod damage;
mod from_archive;
mod lost_quorum;
mod split_brain;

use anyhow::{Context, Result, ensure};
use kubetide_lab::Host;
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::fixtures::{CERTIFICATE_KEY, KubeadmConfig, PodNetwork};
use kubetide_lab::floating::ADDRESS;
use serde_json::Value;

use crate::control_planes::join_command;
use crate::operator::{assert_has, succeed, together};
use crate::scenario;

pub const ENCRYPTION_FILE: &str = "/etc/encryption/keys.yaml";
pub const ENCRYPTION: &str = "\
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
- resources: [secrets]
  providers:
  - aescbc: {keys: [{name: lab, secret: MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=}]}
  - identity: {}
";
pub const API_SERVER: &str = "\
apiServer:
  extraArgs: [{name: encryption-provider-config, value: /encryption/keys.yaml}]
  extraVolumes: [{name: keys, hostPath: /etc/encryption, mountPath: /encryption, readOnly: true}]
";
const BUMP: u64 = 1_000_000_000;

#[test]
#[ignore = "needs the lab"]
fn a_cluster_outlives_its_quorum_and_then_its_control_planes() -> Result<()> {
    scenario("recovery", |lab| {
        let [cp1, cp2, cp3, w1] =
            &lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13), ("w1", 21)])?;
        make_cluster(cp2, w1)?;
        // The survivor is one that joined, since etcd's database says less of such a member.
        add_by_kubeadm(cp2, cp1)?;
        add_control_planes(cp2, &[cp3])?;
        cluster::await_pods(cp1, "shop", 2)?;
        let workload = w1.sh("pgrep -x httpd")?;

        lost_quorum::a_host_that_is_cut_off_is_refused(cp3)?;
        lost_quorum::the_survivor_goes_on(cp1, [cp2, cp3])?;
        let [cp4, cp5] = &lab.hosts([("cp4", 14), ("cp5", 15)])?;
        add_control_planes(cp1, &[cp4, cp5])?;
        assert_eq!(cluster::members(cp1)?, "cp1 cp4 cp5");

        archives::check(cp1, &[ENCRYPTION_FILE])?;
        let backup = from_archive::Backup::take(cp1)?;
        [cp1, cp4, cp5].into_iter().try_for_each(Host::remove)?;
        let spare = &lab.host("spare", 31)?;
        backup.is_refused_when_spoilt(spare)?;
        backup.comes_back_on(spare)?;

        // It takes a watch through the floating address for the worker to hear of this pod.
        cluster::start_pods(spare, "later", w1, 1)?;
        cluster::await_pods(spare, "later", 1)?;
        spare.kubectl(["wait", "node/w1", "--for=condition=Ready", "--timeout=4m"])?;
        assert_has(&w1.sh("pgrep -x httpd")?, &Vec::from_iter(workload.lines()));
        backup.comes_back_again_on(spare)?;
        from_archive::other_commands_understand(spare)
    })
}

/// By kubeadm, whose first control plane is then given the agent.
fn make_cluster(first: &Host, worker: &Host) -> Result<()> {
    first.write(ENCRYPTION_FILE, ENCRYPTION, 0o600)?;
    first.sh(&format!("ip address add {ADDRESS}/32 dev eth0"))?;
    let endpoint = format!("{ADDRESS}:6443");
    let config =
        KubeadmConfig { endpoint: Some(&endpoint), extra: API_SERVER, ..Default::default() };
    cluster::init(Tool::Kubeadm, first, &config)?;
    succeed(first, &format!("kubetide agent install --vip {ADDRESS}"))?;
    cluster::add_pod_network(first, &PodNetwork::default())?;
    succeed(worker, &succeed(first, "kubetide token create --print-join-command")?)?;
    cluster::start_pods(first, "shop", worker, 2)?;
    first.kubectl("create secret generic till --from-literal=pin=1234".split(' ')).map(drop)
}

fn add_by_kubeadm(first: &Host, host: &Host) -> Result<()> {
    host.write(ENCRYPTION_FILE, ENCRYPTION, 0o600)?;
    let join = cluster::join_command(Tool::Kubeadm, first)?.join(" ");
    succeed(host, &format!("{join} --control-plane --certificate-key {CERTIFICATE_KEY}"))?;
    succeed(host, "kubetide agent install").map(drop)
}

fn add_control_planes(first: &Host, hosts: &[&Host]) -> Result<()> {
    let join = join_command(first)?;
    together(hosts, |host| {
        host.write(ENCRYPTION_FILE, ENCRYPTION, 0o600)?;
        succeed(host, &join).map(drop)
    })
}

fn revision(host: &Host) -> Result<u64> {
    let reply: Value = serde_json::from_str(&host.etcdctl(["get", "none", "-wjson"])?)?;
    reply["header"]["revision"].as_u64().context("etcdctl printed no revision")
}

/// The cluster has one control plane and its Secret, and nothing of the work is left on that host.
fn assert_whole(host: &Host, old_revision: u64) -> Result<()> {
    cluster::assert_service_has_only_nodes(host)?;
    assert_eq!(cluster::members(host)?, host.name());
    assert_eq!(cluster::nodes(host)?, format!("{} w1", host.name()));
    assert_eq!(host.kubectl(["get", "secret/till", "-ojsonpath={.data.pin}"])?, "MTIzNA==");
    let stored = host.etcdctl(["get", "/registry/secrets/default/till", "-wfields"])?;
    assert_has(&stored, &["k8s:enc:aescbc"]);

    let lead = revision(host)? - old_revision;
    ensure!((BUMP..2 * BUMP).contains(&lead), "the revision has moved by {lead}");
    let stale = host.etcdctl(["get", "none", &format!("--rev={old_revision}")]);
    assert_has(&format!("{stale:?}"), &["has been compacted"]);

    assert_eq!(host.sh("ls -A /var/lib/etcd")?, "member\n");
    let left = "ctr -n k8s.io containers ls -q 'labels.\"kubetide.dev/one-off\"'
        find /var/lib/kubetide -name recovery.json";
    assert_eq!(host.sh(left)?, "");
    Ok(())
}
