//! A host whose containerd is Docker's.

use anyhow::Result;
use kubetide_lab::mirror;
use kubetide_lab::workstation::Workstation;

use super::installed;
use crate::operator::{assert_has, refused, succeed};
use crate::scenario;

const CONFIG: &str = "/etc/containerd/config.toml";

#[test]
#[ignore = "needs the lab"]
fn its_container_runs_on_whether_it_is_refused_or_prepared() -> Result<()> {
    scenario("prepare-docker", |lab| {
        let (ws, host) = (&Workstation::new(lab)?.0, &lab.host("h1", 21)?);
        mirror::start(ws, &[])?;
        let fitting = host.read(CONFIG)?;
        host.sh(&format!(
            r#"systemctl disable --now kubelet 2>&1
            rm -r /usr/bin/kube{{let,ctl,adm}} /etc/systemd/system/kubelet.service*
            echo 'disabled_plugins = ["cri"]' >{CONFIG}
            systemctl daemon-reload; systemctl restart containerd
            ctr -n k8s.io images export - lab.local/busybox:1 | ctr -n moby images import -
            ctr -n moby run --detach --null-io lab.local/busybox:1 shop sleep 86400"#
        ))?;
        let processes =
            || host.sh("ctr -n moby tasks ls | grep RUNNING; systemctl show -P MainPID containerd");
        let prepare =
            &format!("kubetide prepare --kubernetes-version v1.34.3 --mirror {}", mirror::URL);

        let before = (processes()?, installed(host)?);
        refused(
            host,
            prepare,
            &["CRI plugin disabled", "containers of moby", "systemctl restart containerd"],
        )?;
        assert_eq!((processes()?, installed(host)?), before);

        host.write(CONFIG, &fitting, 0o644)?;
        host.sh("systemctl restart containerd")?;
        let before = processes()?;
        assert_has(&succeed(host, prepare)?, &["ready to be a node", "/usr/bin/containerd"]);
        assert_has(&host.sh("kubelet --version")?, &["v1.34.3"]);

        succeed(host, "kubetide reset --uninstall --yes")?;
        host.sh("test ! -e /usr/local/bin/kubelet; test -e /opt/cni/bin/bridge")?;
        assert_eq!((processes()?, host.read(CONFIG)?), (before, fitting));
        Ok(())
    })
}
