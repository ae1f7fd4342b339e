//! CoreDNS and kube-proxy follow once every API server has the new version. Only their images
//! change, so what others have set on them stays, and one that was deleted is not brought back.

use serde_json::{Value, json};

use super::manifests::Changes;
use super::{Goal, UpgradeFacts, etcd};
use crate::base::words::list;
use crate::codec::merge;
use crate::codec::patch::Target;
use crate::kube::Addon;
use crate::kube::{ImageRef, Kind, KubernetesVersion, ObjectRef};
use crate::plan::{After, Plan, Task};
use crate::render::{images, objects};
use crate::{Problem, problem};

impl Addon {
    fn phase(self) -> &'static str {
        if self == Self::CoreDns { "addon/coredns" } else { "addon/kube-proxy" }
    }

    fn containers<'a>(self, goal: &Goal<'a>) -> Option<&'a Vec<Value>> {
        goal.live.objects.get(&self.workload())?["spec"]["template"]["spec"]["containers"]
            .as_array()
    }

    /// Its workload's spec, if a patch changes that. Patches are written against what `init` makes.
    fn patched(self, goal: &Goal, image: &ImageRef) -> Result<Option<Value>, Problem> {
        let (target, made) = match self {
            Self::CoreDns => {
                (Target::CoreDnsDeployment, objects::coredns_deployment(&goal.cluster))
            }
            Self::KubeProxy => (
                Target::KubeProxyDaemonSet,
                objects::proxy_daemon_set(&goal.cluster, &goal.facts.profile),
            ),
        };
        let mut made = made.value().clone();
        made["spec"]["template"]["spec"]["containers"][0]["image"] = json!(image);
        let patched = goal.upgrade.config.patches.contents.apply(target, made.clone())?;
        let mut spec = patched["spec"].clone();
        if let Some(fields) = spec.as_object_mut()
            && fields.get("replicas") == Some(&made["spec"]["replicas"])
        {
            fields.remove("replicas");
        }
        Ok((patched != made).then_some(spec))
    }

    /// The image that it has, and the one that it is to have.
    pub fn images(self, goal: &Goal) -> Option<(ImageRef, ImageRef)> {
        let cluster = &goal.cluster;
        let own = self.containers(goal)?.iter().find(|it| it["name"] == self.name())?;
        let current: ImageRef = own["image"].as_str()?.parse().ok()?;
        let wanted = match self {
            Self::KubeProxy if !cluster.proxy_disabled => images::kubernetes(cluster, self.name()),
            Self::CoreDns if !cluster.dns.disabled => images::coredns(cluster),
            _ => return None,
        };
        let is_ahead = self == Self::CoreDns
            && cluster.dns.image.tag.is_none()
            && current.version() > wanted.version();
        Some((current.clone(), if is_ahead { current } else { wanted }))
    }
}

fn corefile() -> ObjectRef {
    ObjectRef::system(Kind::ConfigMap, "coredns")
}

/// The objects that a control plane's upgrade has to read. `facts` need not have any yet.
pub fn objects_of_interest(upgrade: &super::Upgrade, facts: &UpgradeFacts) -> Vec<ObjectRef> {
    let Ok(goal) = Goal::of(upgrade, facts) else { return Vec::new() };
    let stored = goal.stored_objects().into_iter().flat_map(|(.., objects)| objects);
    let stored = stored.filter(|_| upgrade.leads).map(|object| object.reference());
    stored.chain(Addon::ALL.map(Addon::workload)).chain([corefile()]).collect()
}

pub fn images(goal: &Goal) -> impl Iterator<Item = ImageRef> {
    let wanted = Addon::ALL.into_iter().filter(|addon| !goal.skips(addon.phase()));
    wanted.filter_map(|addon| addon.images(goal)).filter(|(old, new)| old != new).map(|it| it.1)
}

pub fn follow(
    plan: &mut Plan,
    after: &After,
    goal: &Goal,
    changes: &Changes,
) -> Result<(), Problem> {
    let behind = goal.facts.node.etcd.as_ref().map(etcd::left_behind).unwrap_or_default();
    if !behind.is_empty() && !changes.any() {
        plan.warnings
            .push(format!("etcd is older on {}; run there: kubetide upgrade node", list(behind)));
    }
    let version = goal.cluster.kubernetes_version.release();
    let is_upgraded = |(address, said): (_, &crate::Fact<KubernetesVersion>)| {
        Some(address) == goal.facts.node.api.as_ref() && changes.any()
            || said.known().map(KubernetesVersion::release).as_ref() == Some(&version)
    };
    let others = Vec::from_iter(goal.live.servers.iter().filter(|server| !is_upgraded(*server)));
    if !others.is_empty() {
        if images(goal).next().is_some() && others.iter().all(|(_, said)| !said.is_known()) {
            plan.warnings.push(format!(
                "CoreDNS and kube-proxy stay as they are, since no answer came from {}; later, run: \
                 kubetide upgrade node",
                list(others.iter().map(|(address, _)| address))
            ));
        }
        return Ok(());
    }
    for addon in Addon::ALL.into_iter().filter(|addon| !goal.skips(addon.phase())) {
        let Some((current, wanted)) = addon.images(goal) else { continue };
        let mut containers = addon.containers(goal).cloned().unwrap_or_default();
        for container in containers.iter_mut().filter(|it| it["name"] == addon.name()) {
            container["image"] = json!(wanted);
        }
        let patched = addon.patched(goal, &wanted)?;
        let spec = patched.unwrap_or(json!({"template": {"spec": {"containers": containers}}}));
        // The API server may normalise a value, so what has been written is not compared again.
        let live = goal.live.objects.get(&addon.workload());
        if live.is_some_and(|live| merge::contains(&live["spec"], &spec))
            || goal.facts.patched.contains(&addon.workload())
        {
            continue;
        }

        if addon == Addon::CoreDns
            && current != wanted
            && corefile_text(goal).is_some_and(|it| !objects::is_default_corefile(it))
        {
            plan.warnings.push(format!(
                "the Corefile has been changed and stays as it is; check that {wanted} starts with it"
            ));
        }
        let what = format!("move {} to {}", addon.name(), wanted.tag().unwrap_or_default());
        let step = goal.live.api.patch(what, addon.workload(), json!({"spec": spec}));
        plan.then(after, [Task::new(addon.phase(), step)]);
    }
    Ok(())
}

fn corefile_text<'a>(goal: &Goal<'a>) -> Option<&'a str> {
    goal.live.objects.get(&corefile())?["data"]["Corefile"].as_str()
}

/// What would keep the next CoreDNS from starting. An image of the user's own may have any plugin.
pub(super) fn corefile_problem(goal: &Goal) -> Option<Problem> {
    let (current, wanted) = Addon::CoreDns.images(goal)?;
    let is_checked = current != wanted
        && !goal.skips(Addon::CoreDns.phase())
        && goal.cluster.dns.image.repository.is_none();
    let unsupported = super::corefile::unsupported(corefile_text(goal).filter(|_| is_checked)?);
    (!unsupported.is_empty()).then(|| {
        problem!(InvalidConfig, "the Corefile uses what {wanted} does not have: {}", list(unsupported))
            .next("change the ConfigMap kube-system/coredns; or keep CoreDNS as it is with --skip-phases=addon/coredns")
    })
}
