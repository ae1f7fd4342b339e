//! A host on which a command runs: its files, its pods and its records.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use kubetide_core::etcd::MemberId;
use kubetide_core::facts::{Sandbox, SandboxId};
use kubetide_core::kube::Component;
use kubetide_core::state::upgrade::Attempt;
use kubetide_core::state::{Journal, Rollout};

use crate::etcd::Peer;
use crate::kubelet::Kubelet;
use crate::support;

pub const ADMIN_CONF: &str = "/etc/kubernetes/admin.conf";
const ETCD_DATA: &str = "/var/lib/etcd/member";
const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";

/// What it would mean to lose a file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Worth {
    Replaceable,
    /// etcd's data, or a key that cannot be made again.
    Precious,
    Foreign,
}

type File = (Worth, Arc<str>);

/// It is copied before every step, so its large parts are shared.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    pub name: String,
    pub machine: u8,
    pub files: Arc<BTreeMap<PathBuf, File>>,
    /// All but the static ones, which the kubelet has.
    pub pods: Arc<Vec<Sandbox>>,
    pub kubelet: Kubelet,
    pub has_data: bool,
    /// The member that its etcd data was last written by.
    pub member: Option<MemberId>,
    /// The member list as that member last knew it.
    pub known_members: Arc<Vec<Peer>>,
    /// A quorum has existed at a moment when that member was no voter.
    pub has_left: bool,
    pub journal: Option<Arc<Journal>>,
    pub attempt: Option<Arc<Attempt>>,
    pub rollout: Option<Arc<Rollout>>,
}

impl Host {
    pub fn blank(name: &str, machine: u8) -> Self {
        static BLANK: LazyLock<Host> = LazyLock::new(|| {
            let mut host = Host::default();
            host.put(Worth::Replaceable, "/var/lib/kubelet", "config.yaml");
            host.put(Worth::Foreign, "/var/lib/kubelet", "config.json");
            host.put(Worth::Foreign, "/var/lib/etcd", "backup.db");
            host.put(Worth::Foreign, "/etc/kubernetes", "audit-policy.yaml manifests/haproxy.yaml");
            host.put(Worth::Foreign, "/etc/kubernetes/pki", "webhook.key etcd/monitoring.key");
            Host { pods: vec![sandbox("debugger", None, true)].into(), ..host }
        });
        Self { name: name.into(), machine, ..BLANK.clone() }
    }

    pub fn worker(name: &str, machine: u8) -> Self {
        let mut host = Self::blank(name, machine);
        host.kubelet.runs = true;
        host.put(Worth::Replaceable, "/etc/kubernetes", "kubelet.conf pki/ca.crt");
        host.put(Worth::Replaceable, "/var/lib/kubelet", "pods/web pki/kubelet.key");
        host.put(Worth::Foreign, "/var/lib/etcd", "member");
        let pods = [sandbox("web", Some("api"), false), sandbox("kube-proxy", Some("api"), true)];
        Arc::make_mut(&mut host.pods).extend(pods);
        host
    }

    /// With all that a reset has to find.
    pub fn control_plane(name: &str, machine: u8) -> Self {
        let mut host = Self::worker(name, machine);
        host.put(Worth::Precious, "/var/lib/etcd", "member");
        host.put(Worth::Precious, "/etc/kubernetes/pki", "ca.key sa.key etcd/ca.key");
        host.put(Worth::Replaceable, "/etc/kubernetes/pki", "apiserver.crt");
        host.put(Worth::Replaceable, "/etc/kubernetes/pki/etcd", "healthcheck-client.crt");
        host.put(Worth::Replaceable, "/etc/kubernetes", "admin.conf");
        let own = support::address(machine);
        for (component, flags) in [
            (Component::Etcd, format!("--initial-advertise-peer-urls=https://{own}:2380")),
            (
                Component::ApiServer,
                format!("--advertise-address={own}, --etcd-servers=https://127.0.0.1:2379"),
            ),
        ] {
            let text = format!(
                "{{kind: Pod, spec: {{containers: [{{command: [{flags}]}}], \
                 volumes: [{{name: etcd-data, hostPath: {{path: /var/lib/etcd}}}}]}}}}"
            );
            host.write(&component.manifest_path(), &text);
        }
        host
    }

    /// With no more than a restart needs.
    pub fn with_manifests(manifests: impl IntoIterator<Item = (Component, String)>) -> Self {
        let mut host = Self::default();
        host.kubelet.runs = true;
        host.write(Path::new(KUBELET_CONFIG), "");
        host.put(Worth::Precious, "/var/lib/etcd", "member");
        for (component, text) in manifests {
            host.write(&component.manifest_path(), &text);
        }
        host
    }

    pub fn put(&mut self, worth: Worth, dir: &str, names: &str) {
        let paths = names.split(' ').map(|name| Path::new(dir).join(name));
        Arc::make_mut(&mut self.files).extend(paths.map(|path| (path, (worth, Arc::default()))));
        self.has_data = self.has(ETCD_DATA);
    }

    pub fn write(&mut self, path: &Path, text: &str) {
        Arc::make_mut(&mut self.files).insert(path.into(), (Worth::Replaceable, text.into()));
        self.read_manifests();
    }

    /// Takes away whatever is at or below the path.
    pub fn take(&mut self, path: &Path) -> Vec<(PathBuf, File)> {
        let files = Arc::make_mut(&mut self.files);
        let below = files.range(path.to_owned()..).take_while(|(own, _)| own.starts_with(path));
        let below = Vec::from_iter(below.map(|(own, _)| own.clone()));
        let taken = below.iter().filter_map(|own| files.remove_entry(own)).collect();
        self.has_data = self.has(ETCD_DATA);
        self.read_manifests();
        taken
    }

    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        self.files.contains_key(path.as_ref())
    }

    /// The member whose data is still in its directory.
    pub fn data(&self) -> Option<MemberId> {
        self.member.filter(|_| self.has_data)
    }

    pub fn sandbox_of(&self, component: Component) -> Option<Sandbox> {
        let has_it = self.kubelet.pod(component).has_sandbox;
        has_it.then(|| sandbox(component.name(), Some("file"), true))
    }

    pub fn sandboxes(&self) -> Vec<Sandbox> {
        let static_pods = Component::ALL.into_iter().filter_map(|it| self.sandbox_of(it));
        self.pods.iter().cloned().chain(static_pods).collect()
    }

    pub fn remove_sandboxes(&mut self, gone: &[Sandbox]) {
        Arc::make_mut(&mut self.pods).retain(|pod| !gone.contains(pod));
        for component in Component::ALL {
            if gone.iter().any(|pod| pod.name == component.name()) {
                let pod = self.kubelet.pod_mut(component);
                (pod.has_sandbox, pod.container) = (false, None);
            }
        }
    }

    pub fn directories(&self) -> BTreeMap<PathBuf, Vec<PathBuf>> {
        // Text is compared several times faster than paths are.
        let mut directories = BTreeMap::<_, Vec<&str>>::new();
        let journal = self.journal.as_ref().map(|_| kubetide_core::state::JOURNAL);
        for mut path in self.files.keys().filter_map(|path| path.to_str()).chain(journal) {
            while let Some((dir, name)) = path.rsplit_once('/') {
                let entries =
                    directories.entry(if dir.is_empty() { "/" } else { dir }).or_default();
                if entries.contains(&name) {
                    break;
                }
                entries.push(name);
                path = dir;
            }
        }
        let owned = |(dir, names): (&str, Vec<&str>)| {
            (PathBuf::from(dir), Vec::from_iter(names.into_iter().map(PathBuf::from)))
        };
        directories.into_iter().map(owned).collect()
    }

    /// Without its configuration, the kubelet does not know where they are.
    fn read_manifests(&mut self) {
        static PATHS: LazyLock<[PathBuf; 4]> =
            LazyLock::new(|| Component::ALL.map(Component::manifest_path));
        let is_configured = self.has(KUBELET_CONFIG);
        for (component, path) in Component::ALL.into_iter().zip(&*PATHS) {
            let file = self.files.get(path).filter(|_| is_configured);
            self.kubelet.pod_mut(component).manifest = file.map(|(_, text)| text.clone());
        }
    }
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
