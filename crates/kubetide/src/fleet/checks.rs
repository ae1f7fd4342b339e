//! What `apply` asks of the hosts before it changes any.

use super::HostError;
use super::observe::FleetObserver;
use super::protocol::{Peers, Request};
use super::remote_steps::{reconfigure_dry_run, run, upgrade_request};
use crate::observe::drift::ENCRYPTION_CONFIG;
use crate::observe::rotation;
use kubetide_core::Problem;
use kubetide_core::config::LiveConfig;
use kubetide_core::config::hosts::{Listed, Target};
use kubetide_core::engine::Failure;
use kubetide_core::fleet::{HostReport, JoinCredentials, Stage};
use kubetide_core::health::drift::manual_edits;
use kubetide_core::kube::{CaPin, NodeName};
use kubetide_core::planner::apply::preparation::Orders;
use kubetide_core::planner::apply::upgrade::{Backlog, NodeBacklog};
use kubetide_core::planner::apply::{
    Apply, ApplyFacts, control_planes_to_reconfigure, drift, first_control_plane, inventory,
};
use kubetide_drivers::crypto;
use serde::de::IgnoredAny;
use std::collections::BTreeMap;

impl FleetObserver<'_> {
    /// The host that will bootstrap the cluster does a dry run of `init`.
    pub(super) async fn add_preflight(&self, facts: &mut ApplyFacts) -> Result<(), Failure> {
        let hosts = inventory::listed(self.file, facts);
        let first = first_control_plane(&hosts).filter(|_| facts.cluster.is_absent());
        let port = facts.cluster.known().map_or(self.file.fresh.api.port(), |it| it.port);
        let config = match (facts.cluster.known(), first) {
            (Some(cluster), _) => cluster.wanted(self.file).map_err(Failure::usage)?,
            (None, Some(first)) => self.file.created_by(first.report),
            (None, None) => return Ok(()),
        };
        let stored = facts.cluster.known().and_then(|cluster| cluster.stored.read().ok());
        let digests =
            hosts.iter().filter_map(|it| it.report.shared_files.get(ENCRYPTION_CONFIG).cloned());
        let peers = Peers {
            manual_edits: stored
                .map(|it| manual_edits(&drift::control_planes(&hosts), &it))
                .unwrap_or_default(),
            encryption_digests: digests.collect(),
        };
        let request = |host: &Listed, report: &HostReport| {
            if first.is_some_and(|first| first.host == host) {
                let file = self.file.for_init(host, report);
                return run(["init", "--dry-run", "--config=/dev/stdin"], Some(file));
            }
            let (endpoint, token) = (self.file.fresh.api.into(), crypto::new_token());
            let pins = vec![CaPin::from_spki_der(&[])];
            let stand_in = JoinCredentials { endpoint, token, pins, certificate_key: None };
            let file = stand_in.complete(self.file.for_join(host, report, port));
            Request::Check { file, config: config.clone(), peers: peers.clone() }
        };
        let blank = hosts.iter().filter(|listed| listed.report.stage == Stage::Blank);
        let checks = blank.map(|listed| (&listed.host.target, request(listed.host, listed.report)));
        facts.unfit = self.collect_problems(checks.collect()).await?;
        Ok(())
    }

    /// What `prepare` refuses is the cause of whatever preflight has found, and takes its place.
    pub(super) async fn add_needs(
        &self,
        apply: &Apply,
        facts: &mut ApplyFacts,
    ) -> Result<(), Failure> {
        let (hosts, orders) = (inventory::listed(self.file, facts), Orders::new(apply, facts));
        let request = |listed: &inventory::ListedHost| {
            Some((listed.host.target.clone(), Request::Needs(Box::new(orders.of(*listed)?))))
        };
        let requests = Vec::from_iter(hosts.iter().filter_map(request));
        let ask = async |(target, request): &(Target, Request)| {
            self.fleet.ask(target, request, self.activity).await
        };
        for ((target, _), verdict) in self.fleet.each(requests.iter(), ask).await {
            match verdict {
                Ok(needs) => drop(facts.needs.insert(target.name.clone(), needs)),
                Err(HostError::Answered(problems)) => {
                    drop(facts.unfit.insert(target.name.clone(), problems))
                }
                Err(HostError::Unreachable(problem)) => return Err(Failure::refused(problem)),
            }
        }
        Ok(())
    }

    pub(super) async fn add_own_settings(
        &self,
        apply: &Apply,
        facts: &mut ApplyFacts,
    ) -> Result<(), Failure> {
        let hosts = inventory::listed(self.file, facts);
        let wanted = hosts.iter().map(|it| {
            (it.host.target.clone(), Vec::from_iter(apply.settings_for(it.host).files.into_keys()))
        });
        let wanted = Vec::from_iter(wanted.filter(|(_, paths)| !paths.is_empty()));
        let ask = async |(target, paths): &(Target, Vec<_>)| {
            self.fleet.ask(target, &Request::Stamps(paths.clone()), self.activity).await
        };
        for ((target, _), stamps) in self.fleet.each(wanted.iter(), ask).await {
            facts.stamps.insert(
                target.name.clone(),
                stamps.map_err(|it| Failure::refused(Problem::from(it).of(target)))?,
            );
        }
        let encryption = |config: &LiveConfig| config.read().ok()?.own_encryption();
        let unencrypted =
            facts.cluster.known().filter(|cluster| encryption(&cluster.stored).is_none());
        facts.fresh_keys = unencrypted
            .and_then(|cluster| encryption(&cluster.wanted(self.file).ok()?))
            .map(rotation::first_encryption);
        Ok(())
    }

    pub(super) async fn add_dry_runs(
        &self,
        apply: &Apply,
        facts: &mut ApplyFacts,
    ) -> Result<(), Failure> {
        let hosts = inventory::listed(self.file, facts);
        // If the pending upgrades cannot be worked out, the planner says why.
        let Some(Ok(Backlog { nodes, .. })) =
            facts.cluster.known().map(|cluster| Backlog::of(apply, &hosts, cluster))
        else {
            return Ok(());
        };
        let dry_runs = nodes.iter().filter_map(|NodeBacklog { listed, upgrade, .. }| {
            Some((&listed.host.target, upgrade_request(upgrade.as_ref()?, true)))
        });
        let dry_runs = self.collect_problems(dry_runs.collect()).await?;
        let drained =
            nodes.iter().filter(|progress| progress.replaces_kubelet && !progress.node.is_silent);
        let drained =
            Vec::from_iter(drained.map(|it| (it.node.name.clone(), apply.overrides.clone())));
        facts.dry_runs = dry_runs;
        if !drained.is_empty() {
            let request = Request::Blockers(drained);
            let blocked = self.fleet.ask_cluster::<Vec<_>>(&request, self.activity).await;
            facts.blocked.extend(blocked.map_err(Failure::refused)?);
        }
        Ok(())
    }

    pub(super) async fn add_reconfigure_checks(
        &self,
        apply: &Apply,
        facts: &mut ApplyFacts,
    ) -> Result<(), Failure> {
        let hosts = inventory::listed(self.file, facts);
        let due = facts
            .cluster
            .known()
            .map(|cluster| control_planes_to_reconfigure(apply, &hosts, cluster, facts));
        let requests = due
            .into_iter()
            .flatten()
            .map(|(target, change)| (target, reconfigure_dry_run(&change)));
        facts.reconfigure_checks = self.collect_problems(requests.collect()).await?;
        Ok(())
    }

    /// The problems that each host reports for a read-only request.
    async fn collect_problems(
        &self,
        requests: Vec<(&Target, Request)>,
    ) -> Result<BTreeMap<NodeName, Vec<Problem>>, Failure> {
        let ask = async |(target, request): &(&Target, Request)| {
            self.fleet.ask(target, request, self.activity).await
        };
        let mut found = BTreeMap::new();
        for ((target, _), verdict) in self.fleet.each(requests.iter(), ask).await {
            match verdict {
                Ok(IgnoredAny) => {}
                Err(HostError::Answered(problems)) => {
                    drop(found.insert(target.name.clone(), problems))
                }
                Err(HostError::Unreachable(problem)) => return Err(Failure::refused(problem)),
            }
        }
        Ok(found)
    }
}
