//! A network plugin that fails. This asks nothing of the runtime but CRI, so it runs on CRI-O too.

use anyhow::Result;
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::fixtures::{KubeadmConfig, PodNetwork};

use super::{assert_has, reset, run_pods};
use crate::scenario;

#[test]
#[ignore = "needs the lab"]
fn pods_that_the_plugin_did_not_release_are_reported() -> Result<()> {
    scenario("reset-teardown", |lab| {
        let host = &lab.host("cp1", 11)?;
        let extra = "dns: {disabled: true}\n";
        cluster::init(Tool::Kubetide, host, &KubeadmConfig { extra, ..Default::default() })?;
        cluster::add_pod_network(host, &PodNetwork::default())?;
        run_pods(host, host, 2)?;
        let plugin = "#!/bin/sh\n[ \"$CNI_COMMAND\" != DEL ] && exec /opt/cni/bin/bridge\n";
        host.write("/opt/cni/bin/labnet", plugin, 0o755)?;
        assert_has(&reset(host, &["--yes"])?.stderr, &["did not release 2 pods"]);
        Ok(())
    })
}
