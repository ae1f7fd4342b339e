//! A volume whose server is a pod on the same host, as with Longhorn, Rook or a FUSE driver.

use anyhow::Result;
use kubetide_lab::cluster::{self, Tool};
use kubetide_lab::fixtures::{KubeadmConfig, PodNetwork};

use super::reset;
use crate::operator::eventually;
use crate::scenario;

const DRIVER_FILE: &str = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec/lab~served/served";
const DRIVER: &str = r#"#!/bin/sh -e
case $1 in
init) ;;
mount) mountpoint -q /srv/export; mount --bind /srv/export "$2" ;;
unmount) umount "$2" ;;
*) echo '{"status": "Not supported"}'; exit 1 ;;
esac
echo '{"status": "Success", "capabilities": {"attach": false, "selinuxRelabel": false}}'
"#;
/// The server ends at once on SIGTERM, and the client needs it for three seconds more.
const PODS: &str = "apiVersion: v1
kind: Pod
metadata: {name: server}
spec:
  nodeName: cp1
  hostPID: true
  containers:
  - name: server
    image: lab.local/busybox:1
    securityContext: {privileged: true}
    command: [sh, -c, exec -a nsenter /bin/sh -t 1 -m -- /usr/bin/bindfs -f /srv/data /srv/export]
---
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  nodeName: cp1
  volumes: [{name: data, flexVolume: {driver: lab/served}}]
  containers:
  - name: client
    image: lab.local/busybox:1
    volumeMounts: [{name: data, mountPath: /data}]
    command:
    - sh
    - -c
    - trap 'sleep 3; echo last >>/data/log; exit' TERM; echo first >/data/log; sleep inf & wait
";

#[test]
#[ignore = "needs the lab"]
fn a_volume_that_a_pod_serves_gets_its_last_write() -> Result<()> {
    scenario("reset-volumes", |lab| {
        let host = &lab.host("cp1", 11)?;
        host.write(DRIVER_FILE, DRIVER, 0o755)?;
        host.sh("mkdir -p /srv/data /srv/export")?;
        let extra = "dns: {disabled: true}\n";
        cluster::init(Tool::Kubetide, host, &KubeadmConfig { extra, ..Default::default() })?;
        cluster::add_pod_network(host, &PodNetwork::default())?;
        eventually(host, "kubectl --kubeconfig /etc/kubernetes/admin.conf get sa/default")?;
        host.apply(PODS)?;
        eventually(host, "grep first /srv/data/log")?;

        let output = reset(host, &["--yes"])?;
        assert_eq!(host.read("/srv/data/log")?, "first\nlast\n");
        assert!(!output.stderr.contains("detached"), "{output}");
        Ok(())
    })
}
