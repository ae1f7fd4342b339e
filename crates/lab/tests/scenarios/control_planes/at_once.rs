//! Every host at the same moment, as Ansible does it.

use anyhow::Result;
use kubetide_lab::Host;
use kubetide_lab::cluster::{self, Tool};

use super::{first_control_plane, join_together, reset, stop_static_pod};
use crate::operator::{refused, together};
use crate::scenario;

const COPIES: &str = "ls -d /var/lib/kubetide/set-aside/cluster-*/etcd 2>/dev/null || true";

#[test]
#[ignore = "needs the lab"]
fn joins_and_resets_take_turns() -> Result<()> {
    scenario("at-once", |lab| {
        let hosts = lab.hosts([("cp1", 11), ("cp2", 12), ("cp3", 13), ("w1", 21), ("w2", 22)])?;
        let hosts @ [cp1, cp2, cp3, ..] = hosts.each_ref();
        let copies = || hosts.map(|host| host.sh(COPIES)).into_iter().collect::<Result<String>>();

        bring_up(hosts)?;
        together(&hosts, |host| reset(host, ""))?;
        let last_copy = copies()?;
        assert_eq!(last_copy.lines().count(), 1, "only the last member keeps the data");

        bring_up(hosts)?;
        together(&[cp2, cp3], |host| stop_static_pod(host, "etcd"))?;
        refused(cp1, "kubetide reset -f", &["etcd has no quorum", "--destroy-cluster"])?;
        together(&hosts, |host| reset(host, "--destroy-cluster --grace-period 2"))?;
        assert_eq!(copies()?, last_copy);
        Ok(())
    })
}

fn bring_up([cp1, cp2, cp3, w1, w2]: [&Host; 5]) -> Result<()> {
    let join = first_control_plane(Tool::Kubetide, cp1)?;
    join_together(&[cp2, cp3], &join)?;
    together(&[w1, w2], |worker| cluster::join(Tool::Kubetide, cp1, worker))?;
    assert_eq!(cluster::members(cp1)?, "cp1 cp2 cp3");
    assert_eq!(cluster::nodes(cp1)?, "cp1 cp2 cp3 w1 w2");
    cluster::start_pods(cp1, "web", w1, 2)?;
    cluster::await_pods(cp1, "web", 2).map(drop)
}
