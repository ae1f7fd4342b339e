//! Which etcd version a member may be upgraded to, and whether it may be rolled back.

use super::skew::{minor, release};
use crate::base::words::list;
use crate::etcd::{LocalMember, quorum};
use crate::kube::KubernetesVersion;
use crate::{Problem, problem};

/// Earlier releases of 3.5 can hold members that were removed long ago. 3.6 would count those, and
/// lose its quorum. This one cleans them out as it starts.
const BEFORE_3_6: KubernetesVersion = KubernetesVersion::new(3, 5, 26);
const BEFORE_3_6_TAG: &str = "3.5.26-0";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hop {
    pub tag: String,
    /// Why that is not the tag that was wanted.
    pub note: Option<String>,
}

fn version_of(tag: &str) -> Option<KubernetesVersion> {
    tag.parse().ok().as_ref().map(release)
}

/// The next image on the way from the tag `current` to `wanted`.
pub fn next(current: &str, wanted: &str, etcd: &LocalMember) -> Result<Hop, Problem> {
    let to = |tag: &str, note| Ok(Hop { tag: tag.into(), note });
    let running = etcd.own.and_then(|id| etcd.versions.get(&id)).map(release);
    let Some((from, goal)) = running.or(version_of(current)).zip(version_of(wanted)) else {
        let note =
            format!("the version of etcd's image {wanted} is not known, so it is not checked");
        return to(wanted, (current != wanted).then_some(note));
    };
    if goal < from {
        return to(current, None);
    }
    if minor(&goal) == minor(&from) {
        return to(wanted, None);
    }
    if minor(&goal) != (from.major(), from.minor() + 1) {
        return Err(problem!(VersionSkew, "etcd cannot go from {current} to {wanted} in one step")
            .next(
                "set etcd.local.imageTag to its next minor release, or pass --etcd-upgrade=false",
            ));
    }
    let least = match minor(&goal) {
        (3, 6) => BEFORE_3_6,
        _ => KubernetesVersion::new(from.major(), from.minor(), 0),
    };
    let members = etcd.status.known().into_iter().flat_map(|status| &status.members);
    let behind = Vec::from_iter(members.map(|probed| &probed.member).filter(|member| {
        Some(member.id) != etcd.own
            && etcd.versions.get(&member.id).is_none_or(|version| release(version) < least)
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
        _ if from < least => to(BEFORE_3_6_TAG, note),
        Some(_) => to(current, note),
        None if !etcd.status.is_known() => to(current, None),
        None => to(wanted, None),
    }
}

/// The other members that still run an older minor release than this host's.
pub fn left_behind(etcd: &LocalMember) -> Vec<String> {
    let own = etcd.own.and_then(|id| etcd.versions.get(&id)).map(minor);
    let members = etcd.status.known().into_iter().flat_map(|status| &status.members);
    let is_older = |id| etcd.versions.get(id).is_some_and(|it| Some(minor(it)) < own);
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
        None if minor(&old) == minor(&new) => Ok(()),
        Some(agreed) if minor(agreed) <= minor(&old) => Ok(()),
        Some(agreed) => {
            Err(format!("its data is already that of {}.{}", agreed.major(), agreed.minor()))
        }
        None => Err("the version of its data cannot be read".into()),
    }
}
