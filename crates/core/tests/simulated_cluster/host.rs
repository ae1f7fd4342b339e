//! The host on which the command runs: its files, its pods and its kubelet.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use kubetide_core::etcd::{Member, MemberId};
use kubetide_core::facts::{Sandbox, SandboxId};
use kubetide_core::state::Journal;

use crate::support;

pub const ETCD: &str = "etcd";
pub const API_SERVER: &str = "kube-apiserver";
pub const ETCD_DATA: &str = "/var/lib/etcd/member";
pub const ADMIN_CONF: &str = "/etc/kubernetes/admin.conf";
const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";

/// What it would mean to lose a file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Worth {
    Replaceable,
    /// etcd's data, or a key that cannot be made again.
    Precious,
    Foreign,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    pub name: String,
    pub machine: u8,
    pub files: BTreeMap<PathBuf, (Worth, String)>,
    pub pods: Vec<Sandbox>,
    pub kubelet_runs: bool,
    /// Its etcd pod is there, but the program in it does not run.
    pub etcd_crashes: bool,
    /// The member that its etcd data was last written by.
    pub member: Option<MemberId>,
    /// The member list as that member last knew it.
    pub known_members: Vec<Member>,
    pub journal: Option<Journal>,
}

impl Host {
    pub fn blank(name: &str, machine: u8) -> Self {
        let mut host = Self { name: name.into(), machine, ..Self::default() };
        host.put(Worth::Replaceable, "/var/lib/kubelet", "config.yaml");
        host.put(Worth::Foreign, "/var/lib/kubelet", "config.json");
        host.put(Worth::Foreign, "/var/lib/etcd", "backup.db");
        host.put(Worth::Foreign, "/etc/kubernetes", "audit-policy.yaml manifests/haproxy.yaml");
        host.put(Worth::Foreign, "/etc/kubernetes/pki", "webhook.key etcd/monitoring.key");
        host.pods.push(sandbox("debugger", None, true));
        host
    }

    pub fn worker(name: &str, machine: u8) -> Self {
        let mut host = Self { kubelet_runs: true, ..Self::blank(name, machine) };
        host.put(Worth::Replaceable, "/etc/kubernetes", "kubelet.conf pki/ca.crt");
        host.put(Worth::Replaceable, "/var/lib/kubelet", "pods/web pki/kubelet.key");
        host.put(Worth::Foreign, "/var/lib/etcd", "member");
        host.pods.push(sandbox("web", Some("api"), false));
        host.pods.push(sandbox("kube-proxy", Some("api"), true));
        host
    }

    pub fn control_plane(name: &str, machine: u8, member: MemberId) -> Self {
        let mut host = Self { member: Some(member), ..Self::worker(name, machine) };
        host.put(Worth::Precious, "/var/lib/etcd", "member");
        host.put(Worth::Precious, "/etc/kubernetes/pki", "ca.key sa.key etcd/ca.key");
        host.put(Worth::Replaceable, "/etc/kubernetes/pki", "apiserver.crt");
        host.put(Worth::Replaceable, "/etc/kubernetes/pki/etcd", "healthcheck-client.crt");
        host.put(Worth::Replaceable, "/etc/kubernetes", "admin.conf");
        let own = support::address(machine);
        for (name, flags) in [
            (ETCD, format!("--initial-advertise-peer-urls=https://{own}:2380")),
            (
                API_SERVER,
                format!("--advertise-address={own}, --etcd-servers=https://127.0.0.1:2379"),
            ),
        ] {
            let text = format!(
                "{{kind: Pod, spec: {{containers: [{{command: [{flags}]}}], \
                 volumes: [{{name: etcd-data, hostPath: {{path: /var/lib/etcd}}}}]}}}}"
            );
            host.files.insert(manifest(name), (Worth::Replaceable, text));
        }
        host
    }

    pub fn put(&mut self, worth: Worth, dir: &str, names: &str) {
        let paths = names.split(' ').map(|name| Path::new(dir).join(name));
        self.files.extend(paths.map(|path| (path, (worth, String::new()))));
    }

    /// Takes away whatever is at or below the path.
    pub fn take(&mut self, path: &Path) -> Vec<(PathBuf, (Worth, String))> {
        let (taken, left): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.files).into_iter().partition(|(own, _)| own.starts_with(path));
        self.files.extend(left);
        taken
    }

    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        self.files.contains_key(path.as_ref())
    }

    pub fn runs(&self, name: &str) -> bool {
        self.pods.iter().any(|pod| pod.name == name)
    }

    /// The member whose data is still in its folder.
    pub fn data(&self) -> Option<MemberId> {
        self.member.filter(|_| self.has(ETCD_DATA))
    }

    pub fn start_static_pods(&mut self) {
        for name in [ETCD, API_SERVER] {
            let is_wanted = self.has(KUBELET_CONFIG) && self.has(manifest(name));
            if self.kubelet_runs && is_wanted && !self.runs(name) {
                self.pods.push(sandbox(name, Some("file"), true));
            }
        }
    }

    pub fn folders(&self) -> BTreeMap<PathBuf, Vec<PathBuf>> {
        let mut folders = BTreeMap::<_, Vec<PathBuf>>::new();
        let journal = self.journal.as_ref().map(|_| Path::new(kubetide_core::state::JOURNAL));
        for path in self.files.keys().map(PathBuf::as_path).chain(journal) {
            for (dir, name) in path.ancestors().filter_map(|it| it.parent().zip(it.file_name())) {
                let entries = folders.entry(dir.to_owned()).or_default();
                if entries.iter().any(|entry| entry.as_os_str() == name) {
                    break;
                }
                entries.push(name.into());
            }
        }
        folders
    }
}

pub fn manifest(name: &str) -> PathBuf {
    format!("/etc/kubernetes/manifests/{name}.yaml").into()
}

/// `source` is what only the kubelet sets.
fn sandbox(name: &str, source: Option<&str>, host_network: bool) -> Sandbox {
    let labels = [("io.kubernetes.pod.uid", name), ("component", name)];
    Sandbox {
        id: SandboxId(name.into()),
        namespace: "ns".into(),
        name: name.into(),
        labels: labels.map(|(key, value)| (key.into(), value.into())).into(),
        source: source.map(Into::into),
        host_network,
    }
}
