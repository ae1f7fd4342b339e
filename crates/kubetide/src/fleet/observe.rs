//! The facts that `apply` and `destroy` plan from.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use kubetide_core::config::ClusterFile;
use kubetide_core::config::hosts::{Listed, Role, Target};
use kubetide_core::engine::{Exit, Failure};
use kubetide_core::fleet::objects::Manifest;
use kubetide_core::fleet::{ClusterReport, HostReport, JoinCredentials, Stage};
use kubetide_core::health::drift::manual_edits;
use kubetide_core::kube::{CaPin, HostPort, NodeName};
use kubetide_core::planner::apply::preparation::Orders;
use kubetide_core::planner::apply::upgrade::{Backlog, NodeBacklog};
use kubetide_core::planner::apply::{
    Apply, ApplyFacts, control_planes_to_reconfigure, drift, first_control_plane, inventory,
};
use kubetide_core::{Code, Fact, Problem};
use kubetide_drivers::crypto;
use serde::de::IgnoredAny;

use super::protocol::{Peers, Request};
use super::remote_steps::{reconfigure_dry_run, run, upgrade_request};
use super::{Fleet, HostError};
use crate::observe::drift::ENCRYPTION_CONFIG;
use crate::output::Activity;

pub struct FleetObserver<'a> {
    pub fleet: &'a Fleet,
    pub file: &'a ClusterFile,
    /// Who holds the lock, as shown to a second run. A dry run takes no lock.
    pub holder: Option<String>,
    pub activity: &'a Activity<'a>,
}

impl FleetObserver<'_> {
    pub async fn for_apply(&self, apply: &Apply) -> Result<ApplyFacts, Failure> {
        let objects = &apply.objects;
        let mut facts = self.hosts().await?;
        facts.cluster = match self.report_through_listed(&facts, objects).await? {
            Fact::Known(cluster) => Fact::Known(cluster),
            otherwise => self.report_through_endpoint(&facts, objects, otherwise).await?,
        };
        if facts.cluster.is_absent() {
            facts.open_endpoint = self.open_endpoint(&facts).await?;
        }
        if apply.prune {
            self.add_unlisted_nodes(apply, &mut facts).await?;
        }
        // A restore brings files that the checks would miss, and makes its own.
        if apply.restore.is_none() {
            self.add_preflight(&mut facts).await?;
        }
        self.add_needs(apply, &mut facts).await?;
        self.add_dry_runs(apply, &mut facts).await?;
        self.add_reconfigure_checks(apply, &mut facts).await?;
        Ok(facts)
    }

    pub async fn for_destroy(&self) -> Result<ApplyFacts, Failure> {
        let mut facts = self.hosts().await?;
        facts.cluster = self
            .report_through_listed(&facts, &[])
            .await
            .unwrap_or_else(|_| Fact::Unknown("there is a split brain".into()));
        if !facts.cluster.is_known() {
            let hosts = inventory::listed(self.file, &facts);
            let mut api_servers = self.api_servers(&hosts).await?;
            api_servers.retain(|address, _| !hosts.iter().any(|listed| listed.has(*address)));
            facts.unlisted =
                api_servers.into_keys().map(|address| (address, Fact::Absent)).collect();
        }
        Ok(facts)
    }

    async fn hosts(&self) -> Result<ApplyFacts, Failure> {
        let targets = || self.file.hosts.iter().map(|host| &host.target);
        let planes = || self.file.control_planes().map(|host| &host.target);
        // Locked in a fixed order, so that of two concurrent runs one gets all the locks.
        let opened =
            self.fleet.each(planes(), async |target| self.fleet.connect(target).await).await;
        let failed =
            Vec::from_iter(opened.into_iter().filter_map(|(target, it)| Some((target, it.err()?))));
        if failed.is_empty() {
            let mut planes = Vec::from_iter(planes());
            planes.sort_by_key(|target| target.address);
            for target in planes {
                self.lock(target).await?;
            }
        }
        let (mut facts, mut problems) = (ApplyFacts::default(), Vec::new());
        let rest = targets().filter(|target| failed.iter().all(|(other, _)| other != target));
        let described = self.fleet.each(rest, async |target| self.describe(target).await).await;
        let failed = failed.into_iter().map(|(target, trouble)| (target, Err(trouble)));
        for (target, result) in failed.chain(described) {
            match result {
                Ok(report) => drop(facts.hosts.insert(target.name.clone(), report)),
                Err(trouble) => problems.push(Problem::from(trouble).of(target)),
            }
        }
        if problems.is_empty() { Ok(facts) } else { Err(Failure::new(Exit::Refused, problems)) }
    }

    async fn lock(&self, target: &Target) -> Result<(), Failure> {
        let Some(holder) = self.holder.clone() else { return Ok(()) };
        let locked = self.fleet.ask(target, &Request::Lock { holder }, self.activity).await;
        locked.map_err(|trouble| Failure::refused(Problem::from(trouble).of(target)))
    }

    async fn describe(&self, target: &Target) -> Result<HostReport, HostError> {
        let has_binary = self.fleet.connect(target).await?;
        let report = self.fleet.ask(target, &Request::Describe, self.activity).await?;
        Ok(HostReport { has_binary, ..report })
    }

    async fn status(
        &self,
        delegate: &Target,
        objects: &[Manifest],
    ) -> Result<ClusterReport, Problem> {
        let request = Request::DescribeCluster(objects.to_vec());
        let cluster = self.fleet.ask(delegate, &request, self.activity).await;
        let cluster = cluster.map_err(|trouble| Problem::from(trouble).of(&delegate.name))?;
        self.fleet.delegates.replace(vec![delegate.clone()]);
        Ok(cluster)
    }

    async fn report_through_listed(
        &self,
        facts: &ApplyFacts,
        objects: &[Manifest],
    ) -> Result<Fact<ClusterReport>, Failure> {
        let hosts = inventory::listed(self.file, facts);
        let (mut reasons, mut split) = (Vec::new(), None);
        for delegate in hosts.iter().filter(|listed| listed.report.can_serve_api()) {
            match self.status(&delegate.host.target, objects).await {
                Ok(cluster) => return Ok(Fact::Known(cluster)),
                Err(problem) if problem.code == Code::SplitBrain => split = Some(problem),
                Err(problem) => reasons.push(problem.summary),
            }
        }
        if let Some(problem) = split {
            return Err(Failure::refused(problem));
        }
        let inside =
            hosts.iter().filter(|it| matches!(it.report.stage, Stage::Member | Stage::Joining));
        let sign = inside.take(1).map(|listed| format!("{} is in it", listed.name()));
        reasons.splice(..0, sign);
        Ok(if reasons.is_empty() { Fact::Absent } else { Fact::Unknown(reasons.join("\n")) })
    }

    /// When the file keeps none of the control planes, they can only be found through the endpoint.
    async fn report_through_endpoint(
        &self,
        facts: &ApplyFacts,
        objects: &[Manifest],
        so_far: Fact<ClusterReport>,
    ) -> Result<Fact<ClusterReport>, Failure> {
        let hosts = inventory::listed(self.file, facts);
        if hosts.iter().any(|listed| listed.report.stage == Stage::Initializing) {
            return Ok(so_far);
        }
        let mut reasons = Vec::from_iter(so_far.why_unknown().map(String::from));
        for (address, endpoint) in self.api_servers(&hosts).await? {
            let name =
                format!("the-host-behind-{}", endpoint.host).replace([':', '.'], "-").parse()?;
            let mut delegate = Target { name, address, ssh: self.file.ssh.clone() };
            let trouble = match self.describe(&delegate).await {
                Ok(report) if report.can_serve_api() => {
                    delegate.name = report.name.unwrap_or(delegate.name);
                    self.lock(&delegate).await?;
                    match self.status(&delegate, objects).await {
                        Ok(cluster) => return Ok(Fact::Known(cluster)),
                        Err(problem) => problem.summary,
                    }
                }
                Ok(_) => "it is not a control plane with an admin.conf".into(),
                Err(trouble) => Problem::from(trouble).summary,
            };
            reasons.push(format!("an API server answers at {endpoint}, from {address}: {trouble}"));
        }
        Ok(if reasons.is_empty() { Fact::Absent } else { Fact::Unknown(reasons.join("\n")) })
    }

    /// The API servers that answer at the file's endpoint, or at the one that its hosts use.
    async fn api_servers(
        &self,
        hosts: &[inventory::ListedHost<'_>],
    ) -> Result<BTreeMap<IpAddr, HostPort>, Failure> {
        let mut api_servers = BTreeMap::new();
        let Some(prober) = hosts.first().map(|listed| &listed.host.target) else {
            return Ok(api_servers);
        };
        let joined = hosts.iter().filter(|listed| listed.report.has_joined());
        let in_use = joined.filter_map(|listed| listed.report.server.clone());
        let endpoints: BTreeSet<HostPort> =
            in_use.chain(self.file.fresh.cluster.control_plane_endpoint.clone()).collect();
        for endpoint in endpoints.into_iter().filter(|endpoint| !endpoint.host.is_loopback()) {
            let trace =
                self.fleet.ask(prober, &Request::Trace(endpoint.clone()), self.activity).await;
            let found: Vec<IpAddr> =
                trace.map_err(|it| Failure::refused(Problem::from(it).of(prober)))?;
            api_servers.extend(found.into_iter().map(|address| (address, endpoint.clone())));
        }
        Ok(api_servers)
    }

    /// Asked from the host that would create the cluster, unless that has begun to.
    async fn open_endpoint(&self, facts: &ApplyFacts) -> Result<Option<HostPort>, Failure> {
        let first = first_control_plane(&inventory::listed(self.file, facts));
        let first = first.filter(|listed| listed.report.stage != Stage::Initializing);
        let endpoint = self.file.fresh.cluster.control_plane_endpoint.clone();
        let Some((first, endpoint)) = first.zip(endpoint) else { return Ok(None) };
        let (prober, request) = (&first.host.target, Request::Probe(endpoint.clone()));
        let is_open = self.fleet.ask::<bool>(prober, &request, self.activity).await;
        Ok(is_open
            .map_err(|it| Failure::refused(Problem::from(it).of(prober)))?
            .then_some(endpoint))
    }

    async fn add_unlisted_nodes(
        &self,
        apply: &Apply,
        facts: &mut ApplyFacts,
    ) -> Result<(), Failure> {
        let Some(cluster) = facts.cluster.known() else { return Ok(()) };
        let unlisted =
            inventory::unlisted(self.file, &inventory::listed(self.file, facts), cluster);
        let targets = unlisted.iter().filter_map(|unlisted_node| unlisted_node.target.as_ref());
        for (target, report) in
            self.fleet.each(targets, async |target| self.describe(target).await).await
        {
            let report = report.map_err(|trouble| Problem::from(trouble).summary);
            facts.unlisted.insert(target.address, Fact::from_result(report));
        }
        for unlisted_node in
            unlisted.iter().filter(|unlisted_node| unlisted_node.role == Role::ControlPlane)
        {
            if let Some((target, report)) = unlisted_node.host(facts).known() {
                self.lock(target).await?;
                let is_fit = report.can_serve_api() && !unlisted_node.is_dead;
                self.fleet.delegates.borrow_mut().extend(is_fit.then(|| (*target).clone()));
            }
        }
        let nodes = unlisted.iter().map(|it| (it.name.clone(), apply.overrides_for(&it.name)));
        let blocked =
            self.fleet.ask_cluster(&Request::Blockers(nodes.collect()), self.activity).await;
        facts.blocked = blocked.map_err(Failure::refused)?;
        Ok(())
    }

    /// The host that will bootstrap the cluster does a dry run of `init`.
    async fn add_preflight(&self, facts: &mut ApplyFacts) -> Result<(), Failure> {
        let hosts = inventory::listed(self.file, facts);
        let first = first_control_plane(&hosts).filter(|_| facts.cluster.is_absent());
        let port = facts.cluster.known().map_or(self.file.fresh.api.port(), |it| it.port);
        let config = match (facts.cluster.known(), first) {
            (Some(cluster), _) => {
                self.file.lay_over(&cluster.stored, port).map_err(Failure::usage)?
            }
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
    async fn add_needs(&self, apply: &Apply, facts: &mut ApplyFacts) -> Result<(), Failure> {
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

    async fn add_dry_runs(&self, apply: &Apply, facts: &mut ApplyFacts) -> Result<(), Failure> {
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

    async fn add_reconfigure_checks(
        &self,
        apply: &Apply,
        facts: &mut ApplyFacts,
    ) -> Result<(), Failure> {
        let hosts = inventory::listed(self.file, facts);
        let due = facts
            .cluster
            .known()
            .map(|cluster| control_planes_to_reconfigure(apply, &hosts, cluster));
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
