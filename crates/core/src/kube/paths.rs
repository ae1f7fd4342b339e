//! Where kubeadm keeps things on a host.

pub const KUBERNETES_DIR: &str = "/etc/kubernetes";
pub const MANIFESTS_DIR: &str = "/etc/kubernetes/manifests";
pub const TMP_DIR: &str = "/etc/kubernetes/tmp";
pub const DEFAULT_PKI_DIR: &str = "/etc/kubernetes/pki";
pub const DEFAULT_CA_CERT: &str = "/etc/kubernetes/pki/ca.crt";
pub const DEFAULT_CNI_CONFIG_DIR: &str = "/etc/cni/net.d";
pub const DEFAULT_ETCD_DIR: &str = "/var/lib/etcd";

pub const ADMIN_CONF: &str = "/etc/kubernetes/admin.conf";
pub const SUPER_ADMIN_CONF: &str = "/etc/kubernetes/super-admin.conf";
pub const KUBELET_CONF: &str = "/etc/kubernetes/kubelet.conf";
pub const BOOTSTRAP_KUBELET_CONF: &str = "/etc/kubernetes/bootstrap-kubelet.conf";
pub const CONTROLLER_MANAGER_CONF: &str = "/etc/kubernetes/controller-manager.conf";
pub const SCHEDULER_CONF: &str = "/etc/kubernetes/scheduler.conf";
pub const KUBECONFIGS: [&str; 6] = [
    ADMIN_CONF,
    SUPER_ADMIN_CONF,
    KUBELET_CONF,
    BOOTSTRAP_KUBELET_CONF,
    CONTROLLER_MANAGER_CONF,
    SCHEDULER_CONF,
];

pub const KUBELET_DIR: &str = "/var/lib/kubelet";
pub const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";
pub const KUBELET_INSTANCE_CONFIG: &str = "/var/lib/kubelet/instance-config.yaml";
pub const KUBELET_FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";
pub const KUBELET_PKI_DIR: &str = "/var/lib/kubelet/pki";
pub const KUBELET_CLIENT_CERT: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
pub const FLEX_VOLUME_DIR: &str = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec";
pub const BACKUP_DIR: &str = "/var/backups/kubetide";

/// In the certificates directory, where `encryptSecrets` is on.
pub const ENCRYPTION_FILE: &str = "kubetide-encryption.yaml";
/// Likewise, during `rotate ca`.
pub const SIGNER_FILE: &str = "kubetide-signer.crt";

/// The keys and certificates that `init` and `join` write.
const GENERATED: [&str; 10] = [
    "apiserver",
    "apiserver-etcd-client",
    "apiserver-kubelet-client",
    "ca",
    "front-proxy-ca",
    "front-proxy-client",
    "healthcheck-client",
    "peer",
    "sa",
    "server",
];

/// Whether `init` and `join` write a file of this name in the certificates directory.
pub fn is_generated_key(name: &std::path::Path) -> bool {
    let is_key = name.extension().is_some_and(|it| it == "crt" || it == "key" || it == "pub");
    is_key && GENERATED.iter().any(|it| *name.with_extension("") == **it) || name == ENCRYPTION_FILE
}
