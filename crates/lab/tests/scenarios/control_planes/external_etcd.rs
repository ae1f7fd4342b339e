//! An etcd that is not the cluster's to manage, on one of its own control planes.

use anyhow::Result;
use kubetide_lab::cluster::{self, CONFIG, TIMEOUT};
use kubetide_lab::fixtures::KubeadmConfig;
use kubetide_lab::wait_for;

use super::{ENDPOINT, join_command, join_together, reset};
use crate::operator::{assert_has, succeed};
use crate::scenario;

const URL: &str = "http://198.18.0.12:2379";

#[test]
#[ignore = "needs the lab"]
fn its_members_and_data_are_never_touched() -> Result<()> {
    scenario("external-etcd", |lab| {
        let [cp1, cp2] = &lab.hosts([("cp1", 11), ("cp2", 12)])?;
        cp2.sh(&format!(
            "systemd-run --unit=store etcd --name=cp2 --data-dir=/var/lib/etcd \
             --listen-client-urls={URL} --advertise-client-urls={URL}"
        ))?;
        let list = format!("etcdctl --endpoints={URL} member list");
        let members = wait_for("etcd", TIMEOUT, || cp2.sh(&list).map(Some))?;

        let config = KubeadmConfig { endpoint: Some(ENDPOINT), ..KubeadmConfig::default() }.yaml();
        let external = format!("  external:\n    endpoints: [\"{URL}\"]\n  # ");
        cp1.write(CONFIG, config.replace("  local:\n  ", &external), 0o600)?;
        let older_etcd = "--ignore-preflight-errors=ExternalEtcdVersion";
        succeed(cp1, &format!("kubeadm init --config {CONFIG} {older_etcd}"))?;
        join_together(&[cp2], &join_command(cp1)?)?;

        let saved = succeed(cp2, "kubetide backup")?;
        assert_has(&saved, &["etcd at revision", "etcd is external"]);

        succeed(cp2, "kubetide remove cp2 --yes")?;
        assert_eq!(cluster::nodes(cp1)?, "cp1");
        reset(cp1, "--destroy-cluster")?;
        assert_eq!(cp2.sh(&list)?, members);
        cp2.sh(&format!(
            "test -s /var/lib/etcd/member/snap/db
            etcdctl --endpoints={URL} get /registry/minions/cp1 --keys-only | grep cp1"
        ))
        .map(drop)
    })
}
