//! minikube itself, with the driver `none`, on a host that has another name.

use anyhow::{Result, ensure};
use kubetide_lab::{DEFAULT_RELEASE, Host, extras};

use super::hosts;
use crate::operator::{eventually, succeed};
use crate::scenario;

const MINIKUBE: &str = "env MINIKUBE_WANTUPDATENOTIFICATION=false minikube";
const FLAGS: &str = "--driver=none --container-runtime=containerd --force-systemd --cni=bridge \
    --preload=false --cache-images=false --install-addons=false";
const LOG: &str = "/root/.minikube/logs/lastStart.txt";

#[test]
#[ignore = "needs the lab"]
fn it_starts_stops_starts_with_changes_and_deletes() -> Result<()> {
    scenario("real-minikube", |lab| {
        let [host] = &hosts(lab, [("laptop", 31)])?;
        prepare(host)?;
        start(host, "")?;
        host.sh("kubectl create configmap marker")?;

        succeed(host, &format!("{MINIKUBE} stop"))?;
        start(host, "--extra-config=apiserver.event-ttl=17m --apiserver-names=added.test")?;
        eventually(
            host,
            "pgrep -f '^kube-apiserver .*--event-ttl=17m' && kubectl get configmap marker",
        )?;

        succeed(host, &format!("{MINIKUBE} stop"))?;
        host.sh("ip address del 198.18.0.31/24 dev eth0; ip address add 198.18.0.32/24 dev eth0
            ip route replace default via 198.18.0.1")?;
        start(host, "")?;
        eventually(
            host,
            "pgrep -f '^kube-apiserver .*=198.18.0.32' && kubectl get configmap marker",
        )?;

        succeed(host, &format!("{MINIKUBE} delete"))?;
        eventually(host, "! pgrep -x 'kubelet|etcd|kube-apiserver'")?;
        host.sh("test ! -e /var/lib/minikube/etcd/member").map(drop)
    })
}

/// minikube finds its binaries in its cache, and installs the kubelet's unit itself.
fn prepare(host: &Host) -> Result<()> {
    extras::install_from_conda(host, "minikube==1.38.1", "minikube")?;
    extras::import_etcd_as(host, "3.6.5-0")?;
    extras::import_etcd_as(host, "3.6.6-0")?;
    host.write("/usr/local/bin/crictl", include_str!("crictl.sh"), 0o755)?;
    host.sh(&format!(
        "cache=/root/.minikube/cache/linux/$(dpkg --print-architecture)/v{DEFAULT_RELEASE}; mkdir -p $cache
        cp -L /usr/bin/kube{{adm,ctl,let}} $cache; rm /usr/bin/kube{{adm,let}}
        systemctl -q disable --now kubelet; rm -r /etc/systemd/system/kubelet.service*; systemctl daemon-reload
        # minikube would turn this off, and the lab's hosts need it.
        sed -i 's/restrict_oom_score_adj = /restrict_oom_score_adj=/' /etc/containerd/config.toml
        # It must load no module into the shared kernel, and its look-ups end on this host.
        ln -sf /usr/bin/true /usr/sbin/modprobe
        echo 1 >/run/ip_forward; mount --bind /run/ip_forward /proc/sys/net/ipv4/ip_forward
        echo 127.0.0.1 dl.k8s.io cdn.dl.k8s.io registry.k8s.io gcr.io storage.googleapis.com github.com \
            api.github.com metadata.google.internal >>/etc/hosts"
    ))
    .map(drop)
}

/// minikube answers a command that fails by trying again, or by wiping the cluster.
fn start(host: &Host, flags: &str) -> Result<()> {
    succeed(
        host,
        &format!("{MINIKUBE} start --kubernetes-version=v{DEFAULT_RELEASE} {FLAGS} {flags}"),
    )?;
    let log = host.read(LOG)?;
    let slow = log.lines().filter(|line| line.contains("Completed:") && line.contains("kubeadm"));
    slow.for_each(|line| println!("{line}"));
    let is_retry = |line: &&str| {
        ["will try again", "will reset cluster", "will try once more"]
            .iter()
            .any(|it| line.contains(it))
    };
    let retries = Vec::from_iter(log.lines().filter(is_retry));
    ensure!(retries.is_empty(), "{retries:#?}");
    Ok(())
}
