//! How a new control plane becomes an etcd voter, and what it does about members in its way.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use crate::base::words::some_of;
use crate::etcd::guard::Condition;
use crate::etcd::{
    EtcdAccess, EtcdUrl, Health, LockState, Member, MemberId, MemberStatus, Probed, quorum,
};
use crate::facts::{Sandbox, Tier};
use crate::kube::{ApiAccess, Component, CriSocket, NodeName};
use crate::plan::{After, Plan, Task};
use crate::planner::remove::{Traces, forget_node};
use crate::state::layout::EtcdOnDisk;
use crate::step::api_endpoints::EndpointRemoval;
use crate::step::{EtcdStep, FileStep, KubeletStep, NodeStep, PodStep, RecoveryStep, Retry};
use crate::{Code, Fact, Kept, Problem, problem};

pub(super) const PHASE: &str = "etcd-join";
/// A Lease is renewed every ten seconds, so the cluster's clock is known no better than that.
const LEASE_SLACK: Duration = Duration::from_secs(30);
const SHORTEST_WATCH: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default)]
pub struct Replacement {
    /// `--replace-dead`.
    pub allowed: bool,
    pub dead_for: Duration,
}

#[derive(Clone, Debug)]
pub struct MembershipFacts {
    pub api: ApiAccess,
    pub access: EtcdAccess,
    pub status: Fact<MemberStatus>,
    pub on_disk: Option<EtcdOnDisk>,
    pub has_manifest: bool,
    pub local_pods: Vec<Sandbox>,
    /// For each member that is not a healthy voter.
    pub suspects: BTreeMap<MemberId, Suspect>,
    /// Nodes whose member a killed run has removed already.
    pub orphans: Vec<SuspectNode>,
}

#[derive(Clone, Debug, Default)]
pub struct Suspect {
    /// How long this run has seen it in that state.
    pub watched: Duration,
    pub node: Option<SuspectNode>,
}

#[derive(Clone, Debug)]
pub struct SuspectNode {
    pub name: NodeName,
    pub addresses: Vec<IpAddr>,
    /// Since its Lease was last renewed, if it has one.
    pub silent_for: Option<Duration>,
    pub pinned_work: Vec<String>,
    pub traces: Traces,
}

/// A host that is joining etcd.
pub struct Candidate<'a> {
    pub facts: &'a MembershipFacts,
    pub replacement: &'a Replacement,
    pub name: &'a NodeName,
    pub peer_url: EtcdUrl,
    pub data_dir: &'a Path,
    pub socket: &'a CriSocket,
    /// No join has begun here, so data without a cluster ID may be another cluster's.
    pub is_fresh: bool,
}

/// What has to happen to the other members first.
#[derive(Default)]
pub struct Obstacles<'a> {
    /// To be given more time, with how long they have had and how much more.
    watch: Vec<(&'a Member, Duration, Duration)>,
    /// To be removed, with the evidence.
    remove: Vec<(&'a Member, String)>,
}

impl<'a> Candidate<'a> {
    /// Whether this host's data is a voter's, so that nothing is left to ask of the others.
    pub fn is_voter(&self) -> bool {
        let own = self.facts.on_disk.as_ref().and_then(|disk| disk.identity);
        let listed = own.and_then(|own| self.facts.status.known()?.member(own.member));
        listed.is_some_and(|probed| !probed.member.learner)
    }

    /// Refuses, or says which members to wait for or remove.
    pub fn obstacles(&self) -> Result<Obstacles<'a>, Problem> {
        let status = self.status()?;
        let mut found = Obstacles::default();
        if self.is_voter() {
            return Ok(found);
        }
        let is_foreign = |disk: &EtcdOnDisk| {
            disk.identity.map_or(self.is_fresh, |own| own.cluster != status.cluster)
        };
        if self.facts.on_disk.as_ref().is_some_and(is_foreign) {
            return Err(problem!(
                Conflict,
                "{} holds etcd data that is not this cluster's",
                self.data_dir.display()
            )
            .next("move it away, or clean the host: kubetide reset"));
        }
        for probed in &status.members {
            let verdict = self.judge(status, probed, &mut found);
            // Whoever holds the lock is changing the member list, so a refusal would be premature.
            if !self.is_another_at_work() {
                verdict?;
            }
        }
        Ok(found)
    }

    fn status(&self) -> Result<&'a MemberStatus, Problem> {
        let reason = self.facts.status.why_unknown().unwrap_or("there is none");
        let status = self.facts.status.known().ok_or_else(|| {
            problem!(EtcdUnreachable, "cannot read etcd's member list: {reason}").next(
                "check that this host reaches port 2379 of the control planes, and has their etcd CA",
            )
        })?;
        quorum::check_quorum(status).map(|()| status)
    }

    fn judge(
        &self,
        status: &MemberStatus,
        probed: &'a Probed,
        found: &mut Obstacles<'a>,
    ) -> Result<(), Problem> {
        let Probed { member, health } = probed;
        let at_own_address = member.peer_urls.contains(&self.peer_url);
        if member.learner && at_own_address {
            found.remove.push((member, "an earlier join of this host left it".into()));
        } else if member.learner
            && status.joining.as_ref().is_some_and(|url| member.peer_urls.contains(url))
        {
            found.remove.push((member, "the join that added it has ended".into()));
        } else if at_own_address && matches!(health, Health::Unreachable(_)) {
            found.remove.push((member, "this host has its address, and not its data".into()));
        } else if at_own_address || probed.is_healthy_voter() && member.name == self.name.as_str() {
            return Err(problem!(
                Conflict,
                "a running etcd member has this host's name or address: {} at {}",
                member.label(),
                some_of(&member.peer_urls)
            )
            .next(format!("join with another, or first: kubetide remove {}", member.id)));
        } else if !probed.is_healthy_voter() {
            self.judge_suspect(status, probed, found)?;
        }
        Ok(())
    }

    /// etcd accepts no new member while a voter is down or a learner is there.
    fn judge_suspect(
        &self,
        status: &MemberStatus,
        probed: &'a Probed,
        found: &mut Obstacles<'a>,
    ) -> Result<(), Problem> {
        let (member, Replacement { allowed, dead_for }) = (&probed.member, self.replacement);
        let suspect = self.facts.suspects.get(&member.id);
        let watched = suspect.map_or(Duration::ZERO, |suspect| suspect.watched);
        let silent_for =
            suspect.and_then(|suspect| suspect.node.as_ref()?.silent_for).unwrap_or(watched);
        let refuse = |trouble: &str, hint: &str| {
            let (code, role) = match member.learner {
                true => (Code::AbandonedLearner, "learner"),
                false => (Code::DeadVoter, "member"),
            };
            let name = member.name_or_id();
            Err(Problem::new(code, format!("the etcd {role} {} {trouble}", member.label()))
                .details(quorum::roster(status))
                .next(format!("on a control plane, run: kubetide remove {name}{hint}")))
        };
        // A voter that answers at all may be catching up after a reboot.
        let is_down = match probed.health {
            Health::Healthy => false,
            Health::Failing(_) => member.learner,
            Health::Unreachable(_) => true,
        };
        let is_replaceable = *allowed && is_down;
        if member.learner {
            // It may be that of a kubeadm join, which takes no lock.
            if watched < *dead_for {
                found.watch.push((member, watched, *dead_for - watched));
            } else if is_replaceable {
                let evidence = format!("it has not answered for {} s", watched.as_secs());
                found.remove.push((member, evidence));
            } else {
                return refuse("is not being promoted, and etcd allows one at a time", "");
            }
        } else if !is_replaceable {
            let hint = if is_down {
                "; or join with --replace-dead"
            } else {
                "; or wait for it to recover"
            };
            return refuse("is down, and etcd accepts no new member meanwhile", hint);
        } else if silent_for >= *dead_for {
            let evidence =
                format!("it is unreachable, and has been silent for {} s", silent_for.as_secs());
            found.remove.push((member, evidence));
        } else if watched > *dead_for + LEASE_SLACK {
            return refuse("is down, but its kubelet still reports, so it is not dead", "");
        } else {
            found.watch.push((member, watched, *dead_for - silent_for));
            found.remove.push((member, "unless it comes back".into()));
        }
        Ok(())
    }

    /// Comes before the first change, and without the lock, since it may take minutes.
    pub fn watch(&self, plan: &mut Plan, after: &After, obstacles: &Obstacles) -> After {
        if obstacles.watch.is_empty() || self.is_another_at_work() {
            return after.clone();
        }
        let released = plan.then(after, self.unlock());
        let watches = obstacles.watch.iter().map(|(member, watched, more)| {
            let (id, name, limit) = (member.id, member.label(), SHORTEST_WATCH.max(*more));
            self.task(EtcdStep::Watch { id, name, watched: *watched, limit })
        });
        plan.then_replan(&released, watches)
    }

    /// From the lock to the promotion. `write_manifest` is given the new member's initial cluster.
    pub fn join_etcd(
        &self,
        plan: &mut Plan,
        after: &After,
        obstacles: &Obstacles,
        write_manifest: impl FnOnce(&mut Plan, &After, &[(String, String)]) -> Result<After, Problem>,
    ) -> Result<After, Problem> {
        let mut done = after.clone();
        for orphan in &self.facts.orphans {
            if orphan.pinned_work.is_empty() {
                done = plan.then(&done, self.remove_endpoint(None, Some(orphan)));
            }
            done = self.delete_node(plan, &done, orphan);
        }
        let Some(status) = self.facts.status.known() else { return Ok(done) };
        if self.is_voter() {
            let released = plan.then(&done, self.unlock());
            return match self.facts.has_manifest {
                true => Ok(released),
                false => write_manifest(plan, &released, &self.initial_cluster(status)),
            };
        }
        done = plan.then_replan(&done, self.lock());
        let tasks_before = plan.tasks().len();
        done = self.remove_members(plan, &done, obstacles);
        done = self.clear_own_member(plan, &done);
        if plan.tasks().len() > tasks_before {
            plan.replan();
        }
        let (access, peer_url) = (&self.facts.access, self.peer_url.clone());
        let add = access.step(EtcdStep::AddLearner { peer_url: peer_url.clone() });
        let create = FileStep::CreateDir { path: self.data_dir.to_owned(), mode: 0o700 };
        done = plan.in_sequence(&done, PHASE, [add, create.into()]);
        done = write_manifest(plan, &done, &self.initial_cluster(status))?;
        let last = [EtcdStep::Promote { peer_url }, EtcdStep::Unlock];
        Ok(plan.in_sequence(&done, PHASE, last.map(|step| access.step(step))))
    }

    /// After a failure: removes the learner that this host added.
    pub fn rollback(&self) -> Plan {
        let mut plan = Plan::default();
        let own = self.status().ok().and_then(|status| status.with_peer_url(&self.peer_url));
        if let Some(learner) = own.filter(|probed| probed.member.learner) {
            let locked = plan.then(&After::START, self.lock());
            let remove = self.facts.access.remove(&learner.member, Condition::StillLearner);
            let removed = plan.then(&locked, [Task::new(PHASE, remove)]);
            self.clear_own_member(&mut plan, &removed);
        }
        plan
    }

    /// After a failure that followed the promotion: a voter that serves nobody would only add to the
    /// quorum. It stays if the others could not do without it.
    pub fn leave(&self) -> Plan {
        let mut plan = Plan::default();
        let Ok(status) = self.status() else { return plan };
        let own = status.with_peer_url(&self.peer_url).map(|probed| &probed.member);
        let Some(own) = own.filter(|own| quorum::check_removal(status, own.id).is_ok()) else {
            return plan;
        };
        let locked = plan.then(&After::START, self.lock());
        let leave = [
            self.facts.access.step(EtcdStep::MoveLeadership { from: own.id }),
            self.facts.access.remove(own, Condition::Always),
        ];
        let left = plan.in_sequence(&locked, PHASE, leave);
        let cleared = self.clear_own_member(&mut plan, &left);
        let others = Component::ALL.into_iter().filter(|it| *it != Component::Etcd);
        let discard = others.map(|it| FileStep::Discard { path: it.manifest_path() }.into());
        plan.in_sequence(
            &cleared,
            PHASE,
            discard.chain([RecoveryStep::StopServing(self.socket.clone()).into()]),
        );
        plan
    }

    fn remove_members(&self, plan: &mut Plan, after: &After, obstacles: &Obstacles) -> After {
        let MembershipFacts { api, access, suspects, .. } = self.facts;
        let has_voters = obstacles.remove.iter().any(|(member, _)| !member.learner);
        let mut done = plan.then(after, has_voters.then(|| self.task(EtcdStep::SaveSnapshot)));
        for (member, evidence) in &obstacles.remove {
            let node = suspects.get(&member.id).and_then(|suspect| suspect.node.as_ref());
            let endpoint = self.remove_endpoint(Some(member), node).filter(|_| !member.learner);
            // A Node of this host's own name is taken over.
            let node = node.filter(|node| !member.learner && node.name != *self.name);
            if let Some(node) = node.filter(|node| node.pinned_work.is_empty()) {
                let note = api.on_node(&node.name, NodeStep::NoteMember(member.id));
                done = plan.then(&done, [Task::new(PHASE, note)]);
            }
            let only_if =
                if member.learner { Condition::StillLearner } else { Condition::StillDown };
            let remove = access.remove(member, only_if);
            done = plan.then(&done, [Task::new(PHASE, remove).because(evidence)]);
            done = plan.then(&done, endpoint);
            if let Some(node) = node {
                done = self.delete_node(plan, &done, node);
            }
        }
        done
    }

    /// This host's own address stays, since its API server is about to serve there.
    fn remove_endpoint(&self, member: Option<&Member>, node: Option<&SuspectNode>) -> Option<Task> {
        let of_node = node.into_iter().flat_map(|node| node.addresses.clone());
        let addresses = of_node.chain(member.and_then(Member::address));
        let addresses = addresses.filter(|address| Some(*address) != self.peer_url.address());
        let etcd = self.facts.status.known().map(|status| (&self.facts.access, status));
        let removal = EndpointRemoval::of_machine(addresses, member.map(|it| it.id), etcd);
        Some(Task::new(PHASE, removal.step(&self.facts.api)?))
    }

    fn delete_node(&self, plan: &mut Plan, after: &After, node: &SuspectNode) -> After {
        if node.pinned_work.is_empty() {
            return forget_node(plan, after, &self.facts.api, &node.name, true, &node.traces);
        }
        let why = format!("it may still be running {}", some_of(&node.pinned_work));
        plan.warnings.push(format!(
            "the Node {0} stays: {why}. Once it is off, run: kubetide remove {0} --powered-off",
            node.name
        ));
        plan.kept.push(Kept::new(format!("the Node {}", node.name), why));
        after.clone()
    }

    /// A new member must start on an empty directory. What is there is a learner's, or a removed member's.
    fn clear_own_member(&self, plan: &mut Plan, after: &After) -> After {
        let facts = self.facts;
        if facts.on_disk.is_none() && !facts.has_manifest && facts.local_pods.is_empty() {
            return after.clone();
        }
        let (socket, pods) = (self.socket.clone(), facts.local_pods.clone());
        let remove = PodStep::Remove {
            socket,
            tier: Tier::Etcd,
            pods,
            grace_cap: Duration::ZERO,
            retry: Retry::Releases,
        };
        let data = FileStep::Delete {
            what: "an unfinished member's data",
            dir: self.data_dir.to_owned(),
            entries: vec!["member".into()],
        };
        let discard = FileStep::Discard { path: Component::Etcd.manifest_path() };
        let mut done = plan.in_sequence(after, PHASE, [KubeletStep::Stop.into(), discard.into()]);
        done = plan.then(&done, (!facts.local_pods.is_empty()).then(|| Task::new(PHASE, remove)));
        let evidence = "etcd's quorum confirmed that this host is not a voter";
        plan.then(&done, [Task::new(PHASE, data).because(evidence)])
    }

    /// As etcd wants it: every member, the unnamed ones under their ID.
    fn initial_cluster(&self, status: &MemberStatus) -> Vec<(String, String)> {
        let members = status.members.iter().map(|probed| &probed.member);
        let others = members.filter(|member| !member.peer_urls.contains(&self.peer_url));
        let entries = others.flat_map(|member| {
            member.peer_urls.iter().map(|url| (member.name_or_id(), url.to_string()))
        });
        entries.chain([(self.name.to_string(), self.peer_url.to_string())]).collect()
    }

    fn lock(&self) -> Option<Task> {
        let lock = self.facts.access.lock(self.name.as_str(), format!("join at {}", self.peer_url));
        (!self.holds_lock()).then(|| Task::new(PHASE, lock))
    }

    fn unlock(&self) -> Option<Task> {
        self.holds_lock().then(|| self.task(EtcdStep::Unlock))
    }

    fn holds_lock(&self) -> bool {
        self.facts.status.known().is_some_and(|status| status.lock == LockState::Ours)
    }

    fn is_another_at_work(&self) -> bool {
        self.facts.status.known().is_some_and(|status| matches!(status.lock, LockState::Taken(_)))
    }

    fn task(&self, step: EtcdStep) -> Task {
        Task::new(PHASE, self.facts.access.step(step))
    }
}
