//! Which etcd version a member may be upgraded to, and whether it may be rolled back.

use crate::base::words::list;
use crate::etcd::{LocalMember, quorum};
use crate::facts::StaticPod;
use crate::kube::{ImageRef, KubernetesVersion, releases};
use crate::{Problem, problem};

/// The flags that each minor release no longer starts with. One that ends in `-` is a prefix.
const DROPPED_FLAGS: [((u32, u32), &[&str]); 2] = [
    ((3, 6), &["enable-v2", "experimental-enable-v2v3", "proxy", "proxy-"]),
    ((3, 7), &["discovery", "discovery-proxy", "experimental-"]),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hop {
    pub tag: String,
    /// Why that is not the tag that was wanted.
    pub note: Option<String>,
}

fn version_of(tag: &str) -> Option<KubernetesVersion> {
    tag.parse().ok().as_ref().map(KubernetesVersion::release)
}

/// The next image on the way from the tag `current` to `image`.
pub fn next(current: &str, image: &ImageRef, etcd: &LocalMember) -> Result<Hop, Problem> {
    let wanted = image.tag().unwrap_or_default();
    let to = |tag: &str, note| Ok(Hop { tag: tag.into(), note });
    let running = etcd.own.and_then(|id| etcd.versions.get(&id)).map(KubernetesVersion::release);
    let Some((from, goal)) = running.or(version_of(current)).zip(version_of(wanted)) else {
        let note =
            format!("the version of etcd's image {wanted} is not known, so it is not checked");
        return to(wanted, (current != wanted).then_some(note));
    };
    if goal < from {
        return to(current, None);
    }
    if goal.series() == from.series() {
        return to(wanted, None);
    }
    if goal.series() != (from.major(), from.minor() + 1) {
        return Err(problem!(VersionSkew, "etcd cannot go from {current} to {wanted} in one step")
            .next(
                "set etcd.local.imageTag to its next minor release, or pass --etcd-upgrade=false",
            ));
    }
    let least = releases::etcd_stop_over(&from);
    let least = least.unwrap_or(KubernetesVersion::new(from.major(), from.minor(), 0));
    let members = etcd.status.known().into_iter().flat_map(|status| &status.members);
    let behind = Vec::from_iter(members.map(|probed| &probed.member).filter(|member| {
        Some(member.id) != etcd.own
            && etcd.versions.get(&member.id).is_none_or(|version| version.release() < least)
    }));
    let note = (!behind.is_empty()).then(|| {
        format!(
            "etcd goes to {wanted} only once every member is seen to run {} or later; upgrade {}, \
             and then run here: kubetide upgrade node",
            least.to_string().trim_start_matches('v'),
            list(behind.iter().map(|member| member.label()))
        )
    });
    match note {
        _ if from < least => to(image.with_version(&least).tag().unwrap_or_default(), note),
        Some(_) => to(current, note),
        None if !etcd.status.is_known() => to(current, None),
        None => to(wanted, None),
    }
}

/// Those of a manifest's flags that this version of etcd would exit on.
pub fn dropped_flags(pod: &StaticPod, version: &KubernetesVersion) -> Vec<String> {
    let passed = DROPPED_FLAGS.iter().filter(|(since, _)| *since <= version.series());
    let dropped = Vec::from_iter(passed.flat_map(|(_, flags)| *flags));
    let is_dropped = |name: &&str| {
        dropped.iter().any(|it| name == *it || it.ends_with('-') && name.starts_with(**it))
    };
    pod.flag_names().filter(is_dropped).map(|name| format!("--{name}")).collect()
}

/// The other members that still run an older minor release than this host's.
pub fn left_behind(etcd: &LocalMember) -> Vec<String> {
    let own = etcd.own.and_then(|id| etcd.versions.get(&id)).map(KubernetesVersion::series);
    let members = etcd.status.known().into_iter().flat_map(|status| &status.members);
    let is_older = |id| etcd.versions.get(id).is_some_and(|it| Some(it.series()) < own);
    members.filter(|it| is_older(&it.member.id)).map(|it| it.member.label()).collect()
}

/// Whether etcd is healthy enough for an upgrade.
pub fn check(etcd: &LocalMember) -> Result<(), Problem> {
    let Some(status) = etcd.status.known() else {
        let why = etcd.status.why_unknown().unwrap_or("it has no members");
        return Err(problem!(EtcdUnreachable, "cannot query etcd: {why}").next("kubetide doctor"));
    };
    quorum::check_quorum(status)
}

/// Once the members have agreed on a newer minor release, the older binary cannot use their data.
pub fn check_rollback(old_tag: &str, new_tag: &str, etcd: &LocalMember) -> Result<(), String> {
    let Some((old, new)) = version_of(old_tag).zip(version_of(new_tag)) else { return Ok(()) };
    match &etcd.cluster_version {
        None if old.series() == new.series() => Ok(()),
        Some(agreed) if agreed.series() <= old.series() => Ok(()),
        Some(agreed) => {
            Err(format!("its data is already that of {}.{}", agreed.major(), agreed.minor()))
        }
        None => Err("the version of its data cannot be read".into()),
    }
}
