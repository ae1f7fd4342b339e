//! The files that make an operating system fit to be a node.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use serde_json::Value;

use super::RenderedFile;
use crate::config::sources::Registry;
use crate::kube::programs::CNI_PLUGIN_DIR;
use crate::kube::{ImageRef, Url, paths};

pub const CONTAINERD: &str = "containerd.service";
pub const KUBELET: &str = "kubelet.service";
pub const MODULES: [&str; 2] = ["br_netfilter", "overlay"];

pub const UNIT_DIR: &str = "/etc/systemd/system";
pub const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";
pub const CREDENTIALS: &str = "/etc/containerd/conf.d/kubetide-registries.toml";
pub const PROXY: &str = "/etc/containerd/proxy.env";
pub const REGISTRY_DIR: &str = "/etc/containerd/certs.d";
pub const CONTAINERD_DATA: &str = "/var/lib/containerd";
/// containerd makes these as it starts.
pub const CONTAINERD_DIRS: [&str; 4] =
    [CONTAINERD_DATA, paths::DEFAULT_CNI_CONFIG_DIR, "/opt/containerd/bin", "/opt/containerd/lib"];
pub const SYSCTLS: &str = "/etc/sysctl.d/99-z-kubetide.conf";

const HEADER: &str = "# Written by kubetide prepare, which leaves it alone once it is edited.\n";

fn file(path: impl AsRef<Path>, text: &str) -> RenderedFile {
    RenderedFile { path: path.as_ref().into(), mode: 0o644, contents: format!("{HEADER}{text}") }
}

fn unit(name: &str, text: &str) -> RenderedFile {
    file(Path::new(UNIT_DIR).join(name), text)
}

/// JSON's strings are TOML's too.
fn quoted(text: impl ToString) -> Value {
    text.to_string().into()
}

/// `KillMode` lets containers outlive a restart of the daemon.
pub fn containerd(bin_dir: &Path, sandbox_image: &ImageRef) -> [RenderedFile; 2] {
    let (bin_dir, sandbox_image) = (bin_dir.display(), quoted(sandbox_image));
    let service = format!(
        "[Unit]\nDescription=containerd\nAfter=network.target\n\n\
         [Service]\nType=notify\nExecStart={bin_dir}/containerd\n\
         Environment=PATH={bin_dir}:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin\n\
         EnvironmentFile=-{PROXY}\n\
         Delegate=yes\nKillMode=process\nRestart=always\nRestartSec=5\n\
         LimitNOFILE=1048576\nTasksMax=infinity\nOOMScoreAdjust=-999\n\n\
         [Install]\nWantedBy=multi-user.target\n"
    );
    let config = format!(
        r#"# Put your own settings into a file in conf.d.
version = 3
imports = ["/etc/containerd/conf.d/*.toml"]

[plugins."io.containerd.cri.v1.images"]
pinned_images = {{ sandbox = {sandbox_image} }}
registry = {{ config_path = "{REGISTRY_DIR}" }}

[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ SystemdCgroup = true }}

[plugins."io.containerd.cri.v1.runtime".cni]
bin_dirs = ["{CNI_PLUGIN_DIR}"]
"#
    );
    [unit(CONTAINERD, &service), file(CONTAINERD_CONFIG, &config)]
}

/// Not in the unit, which anyone may read: a proxy's URL can have a password.
pub fn proxy(variables: &[(String, String)]) -> RenderedFile {
    let lines = variables.iter().map(|(name, value)| format!("{name}={}\n", quoted(value)));
    RenderedFile { mode: 0o600, ..file(PROXY, &String::from_iter(lines)) }
}

/// A mirror is verified and logged in to by the entry of its own name.
pub fn registries(all: &[Registry]) -> Vec<RenderedFile> {
    let ca_path = |name: &str| Path::new(REGISTRY_DIR).join(name).join("ca.crt");
    let ca_line = |host: &str| {
        let has_ca = all.iter().any(|it| it.name == host && it.ca.is_some());
        if has_ca { format!("ca = {}\n", quoted(ca_path(host).display())) } else { String::new() }
    };
    let mirror = |url: &Url| {
        let (scheme, host) = (if url.is_https() { "https" } else { "http" }, url.parts().0);
        let root = quoted(
            format!("{scheme}://{host}/v2/{}", url.repository_prefix()).trim_end_matches('/'),
        );
        format!(
            "\n[host.{root}]\ncapabilities = [\"pull\", \"resolve\"]\noverride_path = true\n{}",
            ca_line(host)
        )
    };
    let (mut files, mut logins) = (Vec::new(), String::new());
    for Registry { name, mirrors, ca, login } in all {
        let server = if name == "docker.io" { "registry-1.docker.io" } else { name };
        if ca.is_some() || !mirrors.is_empty() {
            let mirrors = String::from_iter(mirrors.iter().map(mirror));
            let text = format!("server = \"https://{server}\"\n{}{mirrors}", ca_line(name));
            files.push(file(ca_path(name).with_file_name("hosts.toml"), &text));
        }
        files.extend(ca.clone().map(|contents| RenderedFile {
            path: ca_path(name),
            mode: 0o644,
            contents,
        }));
        if let Some((user, password)) = login {
            let table = format!(
                "plugins.\"io.containerd.cri.v1.images\".registry.configs.{}.auth",
                quoted(server)
            );
            let _ = write!(
                logins,
                "\n[{table}]\nusername = {}\npassword = {}\n",
                quoted(user),
                quoted(password.expose())
            );
        }
    }
    let credentials =
        RenderedFile { mode: 0o600, ..file(CREDENTIALS, &format!("version = 3\n{logins}")) };
    files.extend((!logins.is_empty()).then_some(credentials));
    files
}

pub fn kubelet_unit(binary: &Path) -> RenderedFile {
    let text = format!(
        "[Unit]\nDescription=The Kubernetes node agent\nWants=network-online.target\n\
         After=network-online.target {CONTAINERD}\nStartLimitIntervalSec=0\n\n\
         [Service]\nExecStart={}\nRestart=always\nRestartSec=10\n\n\
         [Install]\nWantedBy=multi-user.target\n",
        binary.display()
    );
    unit(KUBELET, &text)
}

/// With the variables that kubeadm's packages have.
pub fn kubelet_drop_in(binary: &Path) -> RenderedFile {
    let text = format!(
        "[Service]\nEnvironmentFile=-{}\nEnvironmentFile=-/etc/default/kubelet\nExecStart=\n\
         ExecStart={} --bootstrap-kubeconfig={} --kubeconfig={} --config={} $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS\n",
        paths::KUBELET_FLAGS,
        binary.display(),
        paths::BOOTSTRAP_KUBELET_CONF,
        paths::KUBELET_CONF,
        paths::KUBELET_CONFIG,
    );
    unit(&format!("{KUBELET}.d/10-kubeadm.conf"), &text)
}

pub fn modules() -> RenderedFile {
    file("/etc/modules-load.d/kubetide.conf", &(MODULES.join("\n") + "\n"))
}

/// Its name sorts after `99-sysctl.conf`, where hardening guides turn forwarding off.
pub fn sysctls(settings: &BTreeMap<String, &str>) -> RenderedFile {
    file(
        SYSCTLS,
        &String::from_iter(settings.iter().map(|(name, value)| format!("{name} = {value}\n"))),
    )
}

/// An empty unit is a masked one, which stops fstab's, a partition's and zram's swap without an
/// edit to anyone's file. The drop-in is for swap that a service of its own turns on.
pub fn no_swap() -> [RenderedFile; 2] {
    let masked = RenderedFile { contents: String::new(), ..unit("swap.target", "") };
    [masked, unit(&format!("{KUBELET}.d/20-swapoff.conf"), "[Service]\nExecStartPre=-swapoff -a\n")]
}
