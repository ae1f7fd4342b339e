//! The facts that `apply` and `destroy` plan from.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use kubetide_core::config::ClusterFile;
use kubetide_core::config::hosts::{Listed, Role, Target};
use kubetide_core::engine::{Exit, Failure};
use kubetide_core::fleet::objects::Manifest;
use kubetide_core::fleet::{ClusterReport, HostReport, Stage};
use kubetide_core::kube::{HostPort, NodeName};
use kubetide_core::planner::apply::{Apply, ApplyFacts, first_control_plane, inventory};
use kubetide_core::{Code, Fact, Problem};

use super::protocol::Request;
use super::{Fleet, HostError};
use crate::output::Activity;

pub struct FleetObserver<'a> {
    pub fleet: &'a Fleet,
    pub file: &'a ClusterFile,
    /// Who holds the lock, as shown to a second run. A dry run takes no lock.
    pub holder: Option<String>,
    pub activity: &'a Activity<'a>,
    /// Unset for all hosts.
    pub limit: Option<&'a BTreeSet<NodeName>>,
}

impl FleetObserver<'_> {
    pub async fn for_apply(&self, apply: &Apply) -> Result<ApplyFacts, Failure> {
        let objects = &apply.objects;
        let mut facts = self.hosts(true).await?;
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
        self.add_own_settings(apply, &mut facts).await?;
        self.add_dry_runs(apply, &mut facts).await?;
        self.add_reconfigure_checks(apply, &mut facts).await?;
        Ok(facts)
    }

    /// For a command that changes no membership. With the API down, it asks the first control plane.
    pub async fn for_members(&self) -> Result<ApplyFacts, Failure> {
        let mut facts = self.hosts(true).await?;
        facts.cluster = self.report_through_listed(&facts, &[]).await?;
        if let Some(first) = inventory::reached(self.file, &facts)
            .iter()
            .find(|it| it.report.can_serve_api() && !facts.cluster.is_known())
        {
            self.fleet.delegates.replace(vec![first.host.target.clone()]);
        }
        Ok(facts)
    }

    pub async fn for_destroy(&self) -> Result<ApplyFacts, Failure> {
        let mut facts = self.hosts(false).await?;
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

    /// Every control plane is asked and locked, even outside the limit.
    async fn hosts(&self, spares_workers: bool) -> Result<ApplyFacts, Failure> {
        let outside = self
            .file
            .hosts
            .iter()
            .map(|host| &host.target.name)
            .filter(|name| self.limit.is_some_and(|it| !it.contains(name)));
        let mut left_out = BTreeMap::from_iter(outside.map(|name| (name.clone(), None)));
        left_out.extend(
            self.fleet.failed.borrow().iter().map(|(name, why)| (name.clone(), Some(why.clone()))),
        );
        let is_asked = |host: &&Listed| {
            host.role == Role::ControlPlane || !left_out.contains_key(&host.target.name)
        };
        let targets = || self.file.hosts.iter().filter(is_asked).map(|host| &host.target);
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
                Err(trouble) if spares_workers && planes().all(|it| it != target) => {
                    let problem = Problem::from(trouble).of(target);
                    self.fleet.failed.borrow_mut().insert(target.name.clone(), problem.clone());
                    left_out.insert(target.name.clone(), Some(problem));
                }
                Err(trouble) => problems.push(Problem::from(trouble).of(target)),
            }
        }
        facts.left_out = left_out;
        if problems.is_empty() {
            Ok(facts)
        } else {
            Err(Failure::new(Exit::Refused, problems.into_iter().chain(facts.failed()).collect()))
        }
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
        let hosts = inventory::reached(self.file, facts);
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
}
