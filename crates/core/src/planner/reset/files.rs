//! Which of the files on a host are the cluster's.

use std::path::{Path, PathBuf};

use super::departure::Departure;
use super::{CLEAN, Steps};
use crate::Kept;
use crate::base::words::count;
use crate::etcd::EtcdPod;
use crate::kube::{Component, paths};
use crate::plan::{After, Plan, Task};
use crate::state::layout::LocalEtcd;
use crate::state::recovery::Recovery;
use crate::state::reset::MemberOutcome;
use crate::state::{self, Origin, SET_ASIDE_DIR};
use crate::step::{FileStep, KUBELET_FILES};

const CLUSTER_KEYS: [&str; 6] =
    ["ca", "sa", "apiserver", "apiserver-kubelet-client", "front-proxy-ca", "front-proxy-client"];
const ETCD_CLIENT_KEY: &str = "apiserver-etcd-client";
const ETCD_KEYS: [&str; 4] = ["ca", "server", "peer", "healthcheck-client"];

/// All that a kubelet makes in its root, for when that directory is not the kubelet's alone.
const KUBELET_ENTRIES: [&str; 13] = [
    "actuated_pods_state",
    "allocated_pods_state",
    "checkpoints",
    "cpu_manager_state",
    "device-plugins",
    "dra_manager_state",
    "image_manager",
    "memory_manager_state",
    "plugins",
    "plugins_registry",
    "pod-resources",
    "pod_status_manager_state",
    "pods",
];
/// These are in the usual directory, wherever the root is.
const KUBELET_SETTINGS: [&str; 4] =
    ["config.yaml", "instance-config.yaml", "kubeadm-flags.env", "pki"];
/// What the kubelet reads from its root but never writes, and the runtimes' stores, which are often
/// moved to the kubelet's disk.
const NOT_KUBELETS: [&str; 6] =
    ["config.json", ".dockercfg", "seccomp", "containerd", "containers", "docker"];
/// The file system or a package put these there, and nobody needs to be told that they stay.
const UNREPORTED: [&str; 2] = ["lost+found", ".kubelet-keep"];

const POD_LOGS: &str = "/var/log/pods";
const WRITTEN: &str = "init and join write these names";
const SET_ASIDE_KIND: &str = "cluster";
/// Each has one name whether it is deleted or set aside, so that a member that finds itself the
/// last one needs no second consent.
const CLUSTER_DATA: &str = "the cluster's data";
const CLUSTER_PKI: &str = "the cluster's keys";

impl super::ResetFacts {
    /// The directories whose entries the planner needs.
    pub fn dirs_of_interest(&self) -> Vec<PathBuf> {
        let layout = &self.layout;
        let fixed =
            [paths::KUBERNETES_DIR, paths::MANIFESTS_DIR, paths::TMP_DIR, paths::DEFAULT_ETCD_DIR];
        let mut dirs: Vec<_> = fixed
            .into_iter()
            .chain([state::STATE_DIR, SET_ASIDE_DIR, paths::BACKUP_DIR, POD_LOGS])
            .map(PathBuf::from)
            .collect();
        dirs.extend(layout.pki_dirs.iter().flat_map(|dir| [dir.clone(), dir.join("etcd")]));
        dirs.extend(self.kubelet_roots.iter().chain(&layout.kubelet_cert_dir).cloned());
        dirs.extend(layout.stacked_etcd().and_then(|etcd| etcd.data_dir.clone()));

        dirs
    }
}

fn is_of_recovery(copy: &Path) -> bool {
    [Recovery::RECOVER, Recovery::RESTORE].iter().any(|it| copy.to_string_lossy().starts_with(it))
}

impl Steps<'_> {
    pub(super) fn clean_files(&self, plan: &mut Plan, podless: &After, rest: &After) {
        // Without its manifest, a kubelet that comes back cannot start etcd on an empty directory.
        let manifests = self.manifests(plan);
        let disarmed = plan.then(podless, manifests);
        let data = self.etcd_data(plan);
        let mut done = plan.then(&disarmed, data.into_iter().chain(self.snapshot())).and(rest);
        for root in &self.facts.kubelet_roots {
            done = done.and(&self.kubelet_root(plan, podless, root));
        }
        let scratch = self.scratch(plan);
        done = done.and(&plan.then(podless, scratch));
        // Last, since a run that was killed needs them to finish.
        let credentials = self.credentials(plan);
        let wiped = plan.then(&done, credentials);
        plan.then(&wiped, self.empty_dirs());
        self.name_copies(plan);
        if !self.facts.entries(POD_LOGS).is_empty() {
            let why = "logs may explain an outage; the next kubelet clears them";
            plan.kept.push(Kept::new(POD_LOGS, why));
        }
    }

    pub(super) fn unmount(&self, root: &Path, paths: Vec<PathBuf>) -> Option<Task> {
        let is_below = |point: &&PathBuf| paths.iter().any(|path| point.starts_with(path));
        let mounts = self.facts.mount_points.iter().filter(is_below).count();
        let flags = self.reset.config.unmount_flags.clone();
        (mounts > 0).then(|| {
            Task::new(CLEAN, FileStep::Unmount { root: root.to_owned(), paths, mounts, flags })
        })
    }

    /// A directory's entries: those that `is_ours` accepts, with their temporary files, and the rest.
    fn split(
        &self,
        dir: impl AsRef<Path>,
        is_ours: impl Fn(&str) -> bool,
    ) -> (Vec<PathBuf>, Vec<PathBuf>) {
        self.facts.entries(dir).iter().cloned().partition(|name| {
            let name = name.to_string_lossy();
            let draft_of =
                name.strip_prefix('.').and_then(|name| name.strip_suffix(".kubetide-draft"));
            is_ours(draft_of.unwrap_or(&name))
        })
    }

    fn manifests(&self, plan: &mut Plan) -> Option<Task> {
        let dir = Path::new(paths::MANIFESTS_DIR);
        let standalone = self.facts.layout.etcd == LocalEtcd::Standalone;
        let (ours, others) = self.split(dir, |name| {
            let mut own =
                Component::ALL.into_iter().filter(|c| !(standalone && *c == Component::Etcd));
            own.any(|component| component.manifest_path() == dir.join(name))
        });
        // The kubelet ignores names that start with a dot.
        for name in others.iter().filter(|name| !name.to_string_lossy().starts_with('.')) {
            let why = "it is not part of this host's control plane; the next kubelet will run it as a static pod";
            plan.kept.push(Kept::in_doubt(dir.join(name).display(), why));
        }
        delete("the control plane's manifests", dir, ours, WRITTEN)
    }

    fn etcd_data(&self, plan: &mut Plan) -> Option<Task> {
        let facts = self.facts;
        let own = facts.layout.stacked_etcd().and_then(|etcd| etcd.data_dir.as_deref());
        if let (Some(dir), Departure::Skipped(_)) = (own, self.departure) {
            plan.kept.push(Kept::new(dir.display(), "the phase remove-etcd-member is skipped"));
            return None;
        }
        let default = Path::new(paths::DEFAULT_ETCD_DIR);
        if own != Some(default) && facts.entries(default).iter().any(|name| name != "lost+found") {
            plan.kept.push(Kept::new(
                default.display(),
                "nothing shows that it belongs to this node's etcd member",
            ));
        }
        let dir = own?;
        let (member, others) =
            self.split(dir, |name| ["member", EtcdPod::SNAPSHOT].contains(&name));
        for name in others.iter().filter(|name| *name != "lost+found") {
            plan.kept.push(Kept::new(dir.join(name).display(), "etcd did not write it"));
        }
        self.dispose(CLUSTER_DATA, dir, member, "etcd")
    }

    /// It holds every Secret, so it is treated like etcd's data.
    fn snapshot(&self) -> Option<Task> {
        let dir = Path::new(state::STATE_DIR);
        let (snapshot, _) = self.split(dir, |name| dir.join(name) == Path::new(state::SNAPSHOT));
        self.dispose(CLUSTER_DATA, dir, snapshot, "snapshot")
    }

    /// Deletes the cluster's data or keys only where they cannot be its last copy.
    fn dispose(
        &self,
        what: &'static str,
        dir: &Path,
        entries: Vec<PathBuf>,
        directory: &str,
    ) -> Option<Task> {
        let why_kept = match self.departure {
            _ if self.reset.destroy_cluster => {
                return delete(what, dir, entries, "--destroy-cluster was given");
            }
            _ if self.has_never_served() => {
                return delete(
                    what,
                    dir,
                    entries,
                    "this host's join failed, and the cluster's control planes have them",
                );
            }
            Departure::Settled { fate: MemberOutcome::Left, .. } => {
                let why = "etcd's quorum confirmed that this host has left";
                return delete(what, dir, entries, why);
            }
            Departure::Leave { .. } => {
                let why = "the other members hold it; should they leave first, it is set aside";
                return delete(what, dir, entries, why);
            }
            Departure::Settled { fate: MemberOutcome::Last, .. } => "it is the last copy",
            _ => "it may be the last copy",
        };
        if entries.is_empty() {
            return None;
        }
        let (dir, to) = (dir.to_owned(), self.aside().join(directory));
        let step = FileStep::SetAside { what, dir, entries, to };
        Some(Task::new(CLEAN, step).because(why_kept))
    }

    /// Whether a join gave it the cluster's keys, and ended before it had any data or component.
    fn has_never_served(&self) -> bool {
        let record = self.facts.stored.record.as_ref();
        record.is_some_and(|record| record.origin == Origin::Join && record.finished.is_none())
            && !self.evidence.membership.has_manifests
            && self.facts.etcd.on_disk.is_none()
            && !self.facts.entries(SET_ASIDE_DIR).iter().any(|name| self.aside().ends_with(name))
    }

    fn aside(&self) -> PathBuf {
        state::set_aside_dir(SET_ASIDE_KIND, self.journal.started)
    }

    /// Each may be all that is left of some cluster, so only a person deletes it.
    fn name_copies(&self, plan: &mut Plan) {
        const SECRETS: &str = "with the CA's key and every Secret; delete it once it is not wanted";
        for name in self.facts.entries(SET_ASIDE_DIR) {
            let path = Path::new(SET_ASIDE_DIR).join(name);
            plan.kept.push(if name.to_string_lossy().starts_with(SET_ASIDE_KIND) {
                Kept::in_doubt(path.display(), format!("a cluster's last copy, {SECRETS}"))
            } else if is_of_recovery(name) {
                Kept::in_doubt(path.display(), format!("what a recovery replaced, {SECRETS}"))
            } else {
                Kept::new(path.display(), "files that were set aside")
            });
        }
        let archives = self.facts.entries(paths::BACKUP_DIR).len();
        let why = format!("{}, {SECRETS}", count(archives, "backup"));
        plan.kept.extend((archives > 0).then(|| Kept::in_doubt(paths::BACKUP_DIR, why)));
    }

    fn kubelet_root(&self, plan: &mut Plan, after: &After, root: &Path) -> After {
        // A name proves nothing: /data/kubelet may be where someone also keeps other things.
        let is_dedicated = root == paths::KUBELET_DIR;
        let is_home = self.facts.kubelet_home.as_deref() == Some(root);
        let (ours, others) = self.split(root, |name| {
            if is_dedicated {
                !NOT_KUBELETS.contains(&name) && !UNREPORTED.contains(&name)
            } else {
                KUBELET_ENTRIES.contains(&name) || is_home && KUBELET_SETTINGS.contains(&name)
            }
        });
        for name in others.iter().filter(|name| !UNREPORTED.iter().any(|piece| name == piece)) {
            plan.kept.push(Kept::new(root.join(name).display(), "the kubelet did not make it"));
        }
        let paths = ours.iter().map(|name| root.join(name)).collect();
        let unmounted = plan.then(after, self.unmount(root, paths));
        let evidence = if is_dedicated {
            "it is the kubelet's directory"
        } else {
            "the kubelet makes these names in its root"
        };
        plan.then(&unmounted, delete(KUBELET_FILES, root, ours, evidence))
    }

    fn scratch(&self, plan: &mut Plan) -> Option<Task> {
        let dir = Path::new(paths::TMP_DIR);
        let entries = self.facts.entries(dir).to_vec();
        if self.reset.config.cleanup_tmp_dir {
            return delete("kubeadm's backups", dir, entries, "--cleanup-tmp-dir was given");
        }
        if !entries.is_empty() {
            let why = "kubeadm's upgrade backups, which may hold etcd's data; to delete them: kubetide reset --cleanup-tmp-dir";
            plan.kept.push(Kept::in_doubt(paths::TMP_DIR, why));
        }
        None
    }

    fn credentials(&self, plan: &mut Plan) -> Vec<Task> {
        let layout = &self.facts.layout;
        let dir = Path::new(paths::KUBERNETES_DIR);
        let known = paths::KUBECONFIGS.map(PathBuf::from);
        let (kubeconfigs, _) =
            self.split(dir, |name| known.contains(&dir.join(name.trim_end_matches(".csr"))));
        let mut tasks = Vec::from_iter(delete("the kubeconfigs", dir, kubeconfigs, WRITTEN));
        let recorded = self.facts.stored.record.iter().map(|record| &record.ca_file);
        for ca_file in recorded.filter(|file| !file.ends_with("ca.crt")) {
            let why = "it was the join's caCertPath, and others may use it too";
            plan.kept.push(Kept::in_doubt(ca_file.display(), why));
        }
        if let Some(dir) = &layout.kubelet_cert_dir {
            let starts = ["kubelet-client", "kubelet-server", "kubelet.crt", "kubelet.key"];
            let (keys, _) =
                self.split(dir, |name| starts.iter().any(|start| name.starts_with(start)));
            tasks.extend(delete(KUBELET_FILES, dir, keys, "it is the kubelet's --cert-dir"));
        }
        for (index, dir) in layout.pki_dirs.iter().enumerate() {
            let directory =
                if index == 0 { "pki".to_owned() } else { format!("pki-{}", index + 1) };
            let mut keys = self.keys_in(plan, dir);
            let supplied = keys.extract_if(.., |name| self.was_supplied(&dir.join(name))).collect();
            tasks.extend(self.spare(plan, dir, supplied, &directory));
            // A worker has only the public CA, which every node and kubeconfig has too.
            if keys.iter().all(|name| name == "ca.crt") && layout.stacked_etcd().is_none() {
                let why = "it is public, and every node has it";
                tasks.extend(delete("the cluster's CA certificate", dir, keys, why));
            } else {
                tasks.extend(self.dispose(CLUSTER_PKI, dir, keys, &directory));
            }
        }
        tasks
    }

    fn was_supplied(&self, path: &Path) -> bool {
        self.facts.stored.record.as_ref().is_some_and(|record| record.before.files.contains(path))
    }

    /// Keys that were supplied to `init` are never deleted. They leave only a directory that
    /// kubeadm's reset would empty, so that the next cluster does not inherit them.
    fn spare(
        &self,
        plan: &mut Plan,
        dir: &Path,
        entries: Vec<PathBuf>,
        directory: &str,
    ) -> Option<Task> {
        const WHY: &str = "it was there before init";
        let named = self.reset.config.certificates_dir.as_deref();
        if ![Some(paths::DEFAULT_PKI_DIR.as_ref()), self.facts.pki_home.as_deref(), named]
            .contains(&Some(dir))
        {
            plan.kept.extend(entries.iter().map(|name| Kept::new(dir.join(name).display(), WHY)));
            return None;
        }
        let (is_due, dir, to) = (!entries.is_empty(), dir.to_owned(), self.aside().join(directory));
        let step = FileStep::SetAside { what: "the keys that were supplied", dir, entries, to };
        is_due.then(|| Task::new(CLEAN, step).because(WHY))
    }

    /// The cluster's keys and certificates in a PKI directory, as paths below it.
    fn keys_in(&self, plan: &mut Plan, dir: &Path) -> Vec<PathBuf> {
        let stacked = self.facts.layout.stacked_etcd().is_some();
        let is_one_of = |name: &str, bases: &[&str]| {
            name.rsplit_once('.').is_some_and(|(base, ending)| {
                bases.contains(&base) && ["crt", "csr", "key", "pub"].contains(&ending)
            })
        };
        let (mut ours, mut others) = self.split(dir, |name| {
            is_one_of(name, &CLUSTER_KEYS)
                || stacked && is_one_of(name, &[ETCD_CLIENT_KEY])
                || [paths::ENCRYPTION_FILE, paths::SIGNER_FILE].contains(&name)
        });
        let (etcds, strays) =
            self.split(dir.join("etcd"), |name| stacked && is_one_of(name, &ETCD_KEYS));
        let in_etcd = |name| Path::new("etcd").join(name);
        others.retain(|name| name != "etcd");
        others.extend(strays.into_iter().map(in_etcd));
        ours.extend(etcds.into_iter().map(in_etcd));
        let why = "nothing shows that init or join made it";
        plan.kept.extend(others.iter().map(|name| Kept::new(dir.join(name).display(), why)));
        ours
    }

    /// The directories that the cluster's files leave empty, unless the host had them before.
    fn empty_dirs(&self) -> Option<Task> {
        let facts = self.facts;
        let record = facts.stored.record.as_ref();
        let stacked = facts.layout.stacked_etcd();
        let made_here =
            |dir: &&PathBuf| record.is_some_and(|record| !record.before.directories.contains(*dir));
        let own =
            facts.layout.pki_dirs.iter().chain(stacked.and_then(|etcd| etcd.data_dir.as_ref()));
        let mut dirs: Vec<_> = stacked.map(|etcd| etcd.pki_dir.join("etcd")).into_iter().collect();
        dirs.extend(own.filter(made_here).cloned());
        dirs.retain(|dir| {
            facts.directories.get(dir).is_some_and(Vec::is_empty)
                && !facts.mount_points.contains(dir)
        });
        (!dirs.is_empty()).then(|| Task::new(CLEAN, FileStep::DeleteEmpty { dirs }))
    }
}

fn delete(what: &'static str, dir: &Path, entries: Vec<PathBuf>, evidence: &str) -> Option<Task> {
    (!entries.is_empty()).then(|| {
        Task::new(CLEAN, FileStep::Delete { what, dir: dir.to_owned(), entries }).because(evidence)
    })
}
