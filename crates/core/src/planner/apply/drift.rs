//! Where the nodes differ from each other, or from the file, in ways that no step of `apply` changes.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::Value;

use super::inventory::ListedHost;
use crate::base::words::some_of;
use crate::config::Arg;
use crate::config::hosts::Role;
use crate::config::{ClusterFile, Taint};
use crate::facts::flag_value;
use crate::fleet::{ClusterReport, HostReport, NodeReport, Stage};
use crate::health::checks::is_ignored;
use crate::health::drift::{self, ControlPlanes};
use crate::kube::{Component, CriSocket};
use crate::{Problem, problem};

const CHECK: &str = "NodeRegistration";

fn members<'a>(hosts: &'a [ListedHost]) -> impl Iterator<Item = &'a ListedHost<'a>> {
    hosts.iter().filter(|listed| listed.report.stage == Stage::Member)
}

pub fn control_planes(hosts: &[ListedHost]) -> ControlPlanes {
    let planes = members(hosts).filter(|listed| listed.report.is_control_plane);
    planes.map(|listed| (listed.name().clone(), listed.report.manifests.clone())).collect()
}

pub fn differing_files(hosts: &[ListedHost]) -> Vec<Problem> {
    let kinds = BTreeSet::from_iter(members(hosts).flat_map(|it| it.report.shared_files.keys()));
    let compare = |what: &String| {
        let digests = members(hosts)
            .filter_map(|it| Some((it.name().to_string(), it.report.shared_files.get(what)?)));
        drift::file_differs(what, digests)
    };
    kinds.into_iter().filter_map(compare).collect()
}

/// Whether the user has said that the nodes need not have what the file would give a new one.
pub(super) fn is_for_new_hosts(file: &ClusterFile, role: Role) -> bool {
    is_ignored(
        &Vec::deserialize(&file.registration_of(role)["ignorePreflightErrors"]).unwrap_or_default(),
        CHECK,
    )
}

/// Refuses the edits of the file that a host takes only as it joins.
pub(super) fn uncarried_edits(
    file: &ClusterFile,
    hosts: &[ListedHost],
    cluster: &ClusterReport,
) -> Option<Problem> {
    let mut found = BTreeMap::<String, Vec<_>>::new();
    for listed @ ListedHost { host, report } in members(hosts) {
        let Some(node) = cluster.node(listed.name()) else { continue };
        let join = file.for_join(host, report, cluster.port);
        let wanted = &join["nodeRegistration"];
        if is_for_new_hosts(file, host.role) {
            continue;
        }
        let is_own_taint = |it: &Taint| {
            host.taints.iter().any(|own| own.slot() == it.slot())
                || cluster.applied.has_taint(listed.name(), it)
        };
        let placed = report.rollout.iter().flat_map(|it| it.placed.kubelet_args.clone());
        let own_args = Vec::from_iter(
            placed
                .chain(host.kubelet_args.clone())
                .chain(cluster.applied.kubelet_args(listed.name())),
        );
        let mut lines =
            taints(&file.registration_of(host.role)["taints"], report, node, is_own_taint);
        if !file.kubelet_args(host.role).is_null() {
            lines.extend(kubelet_args(&file.inherited_kubelet_args(host.role), &own_args, report));
        }
        let address = host.target.address;
        // Without --node-ip, a Node may show another interface's address than its API server's.
        let server = report.manifests.get(&Component::ApiServer);
        let is_advertised =
            server.and_then(|pod| pod.flag("advertise-address")?.parse().ok()) == Some(address);
        let is_known =
            node.addresses.is_empty() || node.addresses.contains(&address) || is_advertised;
        if !is_known && report.is_control_plane {
            lines.push(format!("the address is {}, not {address}", some_of(&node.addresses)));
        }
        let socket = CriSocket::deserialize(&wanted["criSocket"]).ok();
        if let Some((wanted, own)) = socket.zip(report.cri_socket.as_ref())
            && !wanted.is_same(own)
        {
            lines.push(format!("criSocket is {own}"));
        }
        let own = server.and_then(|pod| pod.flag("secure-port")?.parse::<u64>().ok());
        if let Some(own) = own.filter(|own| file.bind_port().is_some_and(|wanted| wanted != *own)) {
            lines.push(format!("bindPort is {own}"));
        }
        lines.into_iter().for_each(|line| found.entry(line).or_default().push(listed.name()));
    }
    (!found.is_empty()).then(|| {
        problem!(Unsupported, "the file changes what a host gets only as it joins [{CHECK}]")
            .details(found.iter().map(|(line, names)| format!("{}: {line}", some_of(names))))
            .next(format!("undo that, or move it into hosts, or make the same change on those nodes; if it is meant only for new hosts, add {CHECK} to nodeRegistration.ignorePreflightErrors"))
    })
}

/// A taint that the host joined with may have been removed since, by whatever it was waiting for.
fn taints(
    wanted: &Value,
    report: &HostReport,
    node: &NodeReport,
    is_own: impl Fn(&Taint) -> bool,
) -> Vec<String> {
    let Ok(wanted) = Vec::<Taint>::deserialize(wanted) else { return Vec::new() };
    let [wanted, present] = [&wanted, &node.taints]
        .map(|it| BTreeSet::from_iter(it.iter().filter(|it| !is_own(it)).map(Taint::to_string)));
    let joined_with: BTreeSet<String> = match &report.registered_with {
        Some(fields) => {
            fields.get("taints").iter().flat_map(|it| it.split(", ")).map(String::from).collect()
        }
        None => [Taint::control_plane().to_string()].into(),
    };
    let added = wanted.difference(&present).filter(|it| !joined_with.contains(*it));
    let removed = joined_with.intersection(&present).filter(|it| !wanted.contains(*it));
    let added = added.map(|taint| format!("the Node lacks the taint {taint}"));
    added.chain(removed.map(|taint| format!("the Node has the taint {taint}"))).collect()
}

/// An upgrade may have dropped a flag that the host joined with. Those in `own` are carried.
fn kubelet_args(wanted: &[Arg], own: &[Arg], report: &HostReport) -> Vec<String> {
    let is_carried = |name: &str| Arg::last(own, name).is_some();
    let wanted = BTreeMap::from_iter(
        wanted
            .iter()
            .filter(|it| !is_carried(&it.name))
            .map(|it| (it.name.as_str(), it.value.as_str())),
    );

    let fields = report.registered_with.iter().flatten();
    let joined_with = BTreeMap::from_iter(fields.filter_map(|(field, value)| {
        Some((field.strip_prefix("kubeletExtraArgs.")?, value.as_str()))
    }));
    let running = |name| flag_value(&report.kubelet_args, name);
    let changed = wanted.iter().filter(|(name, value)| {
        ![running(name), joined_with.get(*name).copied()].contains(&Some(value))
    });
    let removed = joined_with.keys().filter(|name| {
        **name != "node-ip"
            && !is_carried(name)
            && !wanted.contains_key(*name)
            && running(name).is_some()
    });
    let changed = changed.map(|(name, _)| format!("the kubelet lacks the file's --{name}"));
    changed.chain(removed.map(|name| format!("the kubelet has --{name}"))).collect()
}
