//! What each of a control plane's manifests is to become.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use serde_json::Value;

use super::{CONTROL_PLANE, Goal, etcd};
use crate::base::words::list;
use crate::codec::patch::Patches;
use crate::codec::yaml;
use crate::config::{ClusterConfig, ComponentExtras, Etcd, ManifestEdits};
use crate::facts::StaticPod;
use crate::kube::{Component, ImageRef, KubernetesVersion};
use crate::node::edits::{self, Edit};
use crate::planner::setup::static_pods::finished;
use crate::render::{CA_DIR_CANDIDATES, ControlPlaneNode, HostProfile, images, manifests};
use crate::state::SavedFile;
use crate::state::upgrade::{Attempt, Renewal, Swap};
use crate::{Problem, problem};

#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// None on a worker.
    pub manifests: Vec<Change>,
    /// That of the API server's manifest.
    pub version: Option<KubernetesVersion>,
    /// The etcd that comes after the next one.
    later_image: Option<ImageRef>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Change {
    pub component: Component,
    pub before: SavedFile,
    pub after: SavedFile,
    /// In meaning, and not only in layout.
    pub differs: bool,
    /// What it has that neither the configuration nor the patches give.
    pub(super) edits: Vec<Edit>,
}

impl Changes {
    pub(super) fn changed(&self) -> impl Iterator<Item = &Change> {
        self.manifests.iter().filter(|change| change.differs)
    }

    pub(super) fn edited(&self) -> impl Iterator<Item = &Change> {
        self.changed().filter(|change| !change.edits.is_empty())
    }

    pub fn any(&self) -> bool {
        self.changed().next().is_some()
    }

    pub fn restarts(&self, component: Component) -> bool {
        self.changed().any(|change| change.component == component)
    }

    pub(super) fn is_only_etcd(&self) -> bool {
        self.changed().map(|change| change.component).eq([Component::Etcd])
    }

    /// Each manifest that is to change and has edits, and those in one line.
    pub fn edits(&self) -> impl Iterator<Item = (PathBuf, String)> {
        self.edited().map(|change| (change.component.manifest_path(), list(&change.edits)))
    }

    pub(super) fn images(&self) -> Vec<ImageRef> {
        let images = self.changed().filter_map(|change| image_of(&change.after));
        images.chain(self.later_image.clone()).collect()
    }
}

pub fn image_of(manifest: &SavedFile) -> Option<ImageRef> {
    manifest.pod()?.image_ref()
}

pub(super) fn tag_of(manifest: &SavedFile) -> Option<String> {
    image_of(manifest)?.tag().map(String::from)
}

pub(super) fn version_of(manifest: &SavedFile) -> Option<KubernetesVersion> {
    image_of(manifest)?.version()
}

impl Goal<'_> {
    pub fn changes(&self) -> Result<Changes, Problem> {
        let mut changes = Changes::default();
        let Some(api) = self.facts.node.api else { return Ok(changes) };
        changes.version = self.facts.node.manifest(Component::ApiServer).and_then(version_of);
        // By itself, preflight judges the change that the next phase would make.
        if self.skips(CONTROL_PLANE) && !self.upgrade.only_checks {
            return Ok(changes);
        }
        for component in Component::ALL {
            let is_ours = self.cluster.etcd.local().is_some() && self.upgrade.config.upgrades_etcd;
            if component == Component::Etcd && !is_ours {
                continue;
            }
            let path = component.manifest_path();
            let before = self.facts.node.manifest(component).ok_or_else(|| {
                problem!(NotFound, "{} is missing", path.display())
                    .next("put it back; `kubetide init phase` can write it")
            })?;
            let change = self.change(api, component, before, &mut changes);
            changes.manifests.push(change.map_err(|problem| problem.of(path.display()))?);
        }
        Ok(changes)
    }

    pub(super) fn attempt(&self, changes: &Changes) -> Option<Attempt> {
        let swap = |change: &Change| {
            let (before, after) = (change.before.clone(), change.after.clone());
            let old_pod = self.facts.node.pod_uid(change.component).cloned();
            (change.component.manifest_path(), Swap { before, after, old_pod })
        };
        // An API server without its etcd holds requests for half a minute, the kubelet's too.
        let restarts = |change: &&Change| {
            change.differs
                || change.component == Component::ApiServer && changes.restarts(Component::Etcd)
        };
        let renewal = self.upgrade.config.renews_certificates.then(|| Renewal {
            certificates_dir: self.cluster.certificates_dir.clone(),
            algorithm: self.cluster.encryption_algorithm,
            validity_seconds: self.cluster.certificate_validity.as_secs(),
        });
        (changes.any() && !self.skips(CONTROL_PLANE)).then(|| Attempt {
            kubelet_keys_created: self.facts.node.kubelet_keys_created,
            version: self.cluster.kubernetes_version.clone(),
            renewal,
            swaps: changes.manifests.iter().filter(restarts).map(swap).collect(),
        })
    }

    fn change(
        &self,
        api: SocketAddr,
        component: Component,
        before: &SavedFile,
        changes: &mut Changes,
    ) -> Result<Change, Problem> {
        let pod = StaticPod::parse(before.contents.expose())?;
        let current = pod.clone().into_value();
        let manifest = Manifest { goal: self, api, component, pod: &pod };
        let (mut target, mut origin) = (self.cluster.clone(), self.live.config.clone());
        if component == Component::Etcd {
            let tag = tag_of(before).unwrap_or_default();
            set_etcd_tag(&mut target, self.next_etcd(&tag, changes)?);
            set_etcd_tag(&mut origin, tag);
        }
        let own_version = version_of(before).filter(|_| component != Component::Etcd);
        origin.kubernetes_version = own_version.unwrap_or(origin.kubernetes_version);

        let patches = &self.upgrade.config.patches.contents;
        let mut wanted = manifest.render(&target, &manifest.next_profile(), patches)?;
        let mut made = vec![wanted.clone()];
        if !edits::is_same(&current, &wanted) {
            made.extend(manifest.as_any_tool_made_it(&origin)?);
        }
        let edits = edits::find(&current, &made);
        if self.upgrade.edits == Some(ManifestEdits::Keep) {
            let lost = manifest.keep(&edits, &mut wanted);
            changes.warnings.extend((!lost.is_empty()).then(|| {
                format!("the new {component} has no place for these edits: {}", list(lost))
            }));
        }
        Ok(Change {
            component,
            before: before.clone(),
            after: before.with_text(yaml::to_string(&wanted)),
            differs: !edits::is_same(&current, &wanted),
            edits,
        })
    }

    fn next_etcd(&self, current: &str, changes: &mut Changes) -> Result<String, Problem> {
        let (Some(local), Some(member)) = (self.cluster.etcd.local(), &self.facts.node.etcd) else {
            return Ok(current.into());
        };
        let last = images::etcd(&self.cluster, local);
        let hop = etcd::next(current, &last, member)?;
        if hop.tag != current && last.tag() != Some(&hop.tag) {
            changes.warnings.push(format!(
                "etcd goes to {last} by way of the tag {}, which a mirror has to have too",
                hop.tag
            ));
            changes.later_image = hop.note.is_none().then_some(last);
        }
        changes.warnings.extend(hop.note);
        Ok(hop.tag)
    }
}

fn set_etcd_tag(cluster: &mut ClusterConfig, tag: String) {
    if let Etcd::Local(local) = &mut cluster.etcd {
        local.image.tag = Some(tag).filter(|tag| !tag.is_empty());
    }
}

/// One component, and the manifest that it has now.
struct Manifest<'a> {
    goal: &'a Goal<'a>,
    api: SocketAddr,
    component: Component,
    pod: &'a StaticPod,
}

impl Manifest<'_> {
    fn render(
        &self,
        cluster: &ClusterConfig,
        host: &HostProfile,
        patches: &Patches,
    ) -> Result<Value, Problem> {
        let (facts, registration) = (self.goal.facts, self.goal.registration());
        let timeouts = &self.goal.upgrade.config.timeouts;
        let node = ControlPlaneNode { cluster, node: &registration, api: self.api, timeouts, host };
        let file = match (self.component, cluster.etcd.local()) {
            // A member that joined must never bootstrap a new cluster, as it would on an empty disk.
            (Component::Etcd, Some(local)) => {
                manifests::etcd(&node, local, &self.pod.joined_members().unwrap_or_default())
            }
            _ => manifests::control_plane(&node, self.component, !facts.has_ca_key),
        };
        finished(cluster, self.component, &file, &facts.accounts, patches)
    }

    /// The host as it was when the manifest was written.
    fn old_profile(&self) -> HostProfile {
        let is_mounted = |dir: &&str| {
            self.pod.host_path(&dir.trim_start_matches('/').replace('/', "-")).is_some()
        };
        let mut proxy_env = self.pod.environment();
        proxy_env.retain(|(name, _)| name.to_lowercase().ends_with("_proxy"));
        let ca_dirs = CA_DIR_CANDIDATES.into_iter().filter(is_mounted).map(PathBuf::from).collect();
        HostProfile { proxy_env, ca_dirs, ..self.goal.facts.profile.clone() }
    }

    /// A proxy stays, although the shell that upgrades may not have it.
    fn next_profile(&self) -> HostProfile {
        let now = self.goal.facts.profile.clone();
        let variables = self.old_profile().proxy_env.into_iter().chain(now.proxy_env.clone());
        HostProfile { proxy_env: BTreeMap::from_iter(variables).into_iter().collect(), ..now }
    }

    /// kubeadm shapes a manifest by its own release, which may be a neighbour of the cluster's. And
    /// the configuration may have gained arguments since.
    fn as_any_tool_made_it(&self, origin: &ClusterConfig) -> Result<Vec<Value>, Problem> {
        let mut bare = origin.clone();
        [bare.api_server, bare.controller_manager, bare.scheduler] =
            <[ComponentExtras; 3]>::default();
        if let Etcd::Local(local) = &mut bare.etcd {
            (local.extra_args, local.extra_envs) = Default::default();
        }
        let minor = origin.kubernetes_version.minor();
        let neighbours = [minor.saturating_sub(1), minor + 1].map(|minor| ClusterConfig {
            kubernetes_version: KubernetesVersion::new(1, minor, 0),
            ..origin.clone()
        });
        let (host, none) = (self.old_profile(), Patches::default());
        let mut made = vec![self.render(origin, &host, &self.goal.upgrade.config.patches.contents)];
        // A patch may well be written for the new release only.
        made.retain(Result::is_ok);
        made.extend(
            [origin, &bare].into_iter().chain(&neighbours).map(|it| self.render(it, &host, &none)),
        );
        made.into_iter().collect()
    }

    /// Returns the edits that have no place. An edited image keeps its repository, and not its tag.
    fn keep(&self, edits: &[Edit], wanted: &mut Value) -> Vec<String> {
        let image = |pod: &Value| StaticPod::from_mirror(pod.clone()).image().map(String::from);
        let new_tag =
            image(wanted).and_then(|it| Some(it.parse::<ImageRef>().ok()?.tag()?.to_owned()));
        let lost = edits.iter().filter(|edit| !edit.carry_into(wanted)).map(ToString::to_string);
        let lost = Vec::from_iter(lost);
        if let Some((kept, tag)) = image(wanted).zip(new_tag) {
            let name = kept.split('@').next().unwrap_or_default();
            let tagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
            let repository = tagged.map_or(name, |(repository, _)| repository);
            let containers = wanted.pointer_mut("/spec/containers").and_then(Value::as_array_mut);
            let is_it = |container: &&mut Value| container["image"] == kept;
            let has_tag = tagged.is_some_and(|(_, own)| own == tag);
            if let Some(container) =
                containers.into_iter().flatten().find(is_it).filter(|_| !has_tag)
            {
                container["image"] = format!("{repository}:{tag}").into();
            }
        }
        lost
    }
}
