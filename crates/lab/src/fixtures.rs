//! Configs, manifests and troubles that scenarios share.

use std::sync::LazyLock;

use anyhow::Result;

use crate::build::BUSYBOX_IMAGE;
use crate::{Host, Release};

/// Whoever has a host has built it, and so has already met any error.
static RELEASE: LazyLock<Release> =
    LazyLock::new(|| Release::standard().unwrap_or_else(|error| panic!("{error:#}")));

/// The bootstrap token of [`KubeadmConfig`].
pub const TOKEN: &str = "abcdef.0123456789abcdef";
/// The certificate key of [`KubeadmConfig`].
pub const CERTIFICATE_KEY: &str =
    "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

/// `etcd.local.imageTag` for lab hosts.
pub fn etcd_tag() -> String {
    RELEASE.system.etcd_tag()
}

/// kube-proxy's `mode`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProxyMode {
    Iptables,
    Nftables,
    /// Only for a guest: this machine's kernel may lack it.
    Ipvs,
}

impl ProxyMode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Iptables => "iptables",
            Self::Nftables => "nftables",
            Self::Ipvs => "ipvs",
        }
    }
}

/// A config for `init` that suits lab hosts.
#[derive(Debug, Clone)]
pub struct KubeadmConfig<'a> {
    pub version: &'a str,
    /// `controlPlaneEndpoint`, such as `198.18.0.11:6443`.
    pub endpoint: Option<&'a str>,
    pub pod_subnet: &'a str,
    /// `None` leaves it to kube-proxy, which takes iptables.
    pub proxy_mode: Option<ProxyMode>,
    /// Follows the ClusterConfiguration, which comes last: more fields, or `---` and a document.
    pub extra: &'a str,
}

impl Default for KubeadmConfig<'_> {
    fn default() -> Self {
        Self {
            version: RELEASE.version(),
            endpoint: None,
            pod_subnet: "10.244.0.0/16",
            proxy_mode: None,
            extra: "",
        }
    }
}

impl KubeadmConfig<'_> {
    /// For `extra`: kubetide's own document, with a floating address.
    pub fn floating(address: std::net::IpAddr) -> String {
        format!(
            "---\napiVersion: kubetide.dev/v1alpha1\nkind: Cluster\nfloatingAddress: {{address: '{address}'}}\n"
        )
    }

    pub fn yaml(&self) -> String {
        let Self { version, endpoint, pod_subnet, proxy_mode, extra } = self;
        let mode = proxy_mode.map(|mode| format!("mode: {}\n", mode.name())).unwrap_or_default();
        let etcd_tag = etcd_tag();
        let endpoint = endpoint.map(|to| format!("controlPlaneEndpoint: \"{to}\"\n"));
        let endpoint = endpoint.unwrap_or_default();
        // The disk is shared and no image can be pulled again, so the kubelet must not free
        // space. The size of the conntrack table belongs to the whole machine.
        format!(
            r#"apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens:
- token: {TOKEN}
certificateKey: {CERTIFICATE_KEY}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
imageGCHighThresholdPercent: 100
evictionHard: {{nodefs.available: "0%", nodefs.inodesFree: "0%", imagefs.available: "0%"}}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: {{maxPerCore: 0}}
{mode}---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v{version}
{endpoint}etcd:
  local:
    imageTag: {etcd_tag}
networking:
  podSubnet: {pod_subnet}
{extra}"#
        )
    }
}

/// A pod network whose plugin, like Calico's, fails without the API server.
/// It routes between hosts 2 to 60, and logs every call to `/var/log/labnet.log`.
#[derive(Debug, Clone)]
pub struct PodNetwork<'a> {
    /// Names the network, its plugin, its DaemonSet and `/etc/cni/net.d/10-NAME.conflist`.
    pub name: &'a str,
    pub bridge: &'a str,
    /// Host N gives its pods `PREFIX.N.0/24`.
    pub prefix: &'a str,
}

impl Default for PodNetwork<'_> {
    fn default() -> Self {
        Self { name: "labnet", bridge: "cni0", prefix: "10.244" }
    }
}

impl PodNetwork<'_> {
    pub fn yaml(&self) -> String {
        include_str!("../fixtures/pod-network.yaml")
            .replace("@NAME@", self.name)
            .replace("@BRIDGE@", self.bridge)
            .replace("@PREFIX@", self.prefix)
    }
}

/// A Corefile that the lab's CoreDNS accepts. Apply it before the pod network, so that CoreDNS
/// starts with it.
pub fn coredns_fix() -> &'static str {
    include_str!("../fixtures/coredns.yaml")
}

/// A Deployment of pods on one node, labelled `app=NAME`. Each serves its own name over HTTP on
/// port 8080, tolerates every taint and exits at once on SIGTERM.
pub fn busybox_deployment(name: &str, node: &str, replicas: u32) -> String {
    let replicas = format!("replicas: {replicas}");
    busybox("Deployment", name, &replicas, &format!("kubernetes.io/hostname: {node}"))
}

/// One such pod on every node.
pub fn busybox_daemon_set(name: &str) -> String {
    busybox("DaemonSet", name, "", "")
}

fn busybox(kind: &str, name: &str, replicas: &str, node_labels: &str) -> String {
    format!(
        r#"apiVersion: apps/v1
kind: {kind}
metadata: {{name: {name}}}
spec:
  {replicas}
  selector: {{matchLabels: {{app: {name}}}}}
  template:
    metadata: {{labels: {{app: {name}}}}}
    spec:
      nodeSelector: {{{node_labels}}}
      tolerations: [{{operator: Exists}}]
      containers:
        - name: busybox
          image: {BUSYBOX_IMAGE}
          command:
            - sh
            - -c
            - trap 'exit 0' TERM; mkdir -p /www; echo $HOSTNAME >/www/index.html; httpd -f -p 8080 -h /www & wait
"#
    )
}

/// Mounts a FUSE file system whose server never answers, as a dead NFS server would not.
pub fn hung_mount(host: &Host, path: &str) -> Result<()> {
    let script = r#"
        mkdir -p -- "$1"
        exec 3<>/dev/fuse
        mount -inc -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0,allow_other hung "$1"
        setsid sleep infinity </dev/null &>/dev/null &"#;
    host.script(script, &[path], b"").map(drop)
}
