//! `apply --restore`: the first control plane comes from an archive, and the rest join as usual.

use std::path::Path;

use super::inventory::ListedHost;
use super::{Apply, ApplyFacts, PlanBuilder, in_cluster};
use crate::backup::{Entry, Index, Role};
use crate::base::words::list;
use crate::etcd::Member;
use crate::facts::is_shared_key;
use crate::fleet::ClusterReport;
use crate::fleet::{HostFile, Stage};
use crate::plan::After;
use crate::planner::certs::renew::Renewable;
use crate::state::unfinished::Unfinished;
use crate::step::{ClusterOrder, HostOrder};
use crate::{Problem, problem};

#[derive(Clone, Debug)]
pub struct Restore {
    pub index: Index,
    /// The contents of [`shared_entries`].
    pub files: Vec<HostFile>,
}

/// What the components' arguments name, such as the keys of encrypted Secrets. No join brings those.
pub fn shared_entries(index: &Index) -> impl Iterator<Item = (&Path, &Entry)> {
    let is_kubeadms = |path: &Path| {
        let mut leaves = Renewable::KUBEADMS.into_iter().map(|it| it.store(&index.pki_dir));
        is_shared_key(path) || leaves.any(|it| it.path() == path.with_extension("crt"))
    };
    index.files().filter(move |(path, entry)| {
        entry.role == Role::Named || entry.role == Role::Pki && !is_kubeadms(path)
    })
}

impl Restore {
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.index.snapshot.iter().flat_map(|snapshot| &snapshot.members)
    }

    pub(super) fn is_under_way_on(&self, listed: &ListedHost) -> bool {
        listed.report.unfinished == Some(Unfinished::Restore(self.index.created))
    }

    /// Whether the archive has yet to be restored. A second run finds that done, and goes on.
    pub(super) fn is_due(&self, hosts: &[ListedHost], facts: &ApplyFacts) -> Result<bool, Problem> {
        if facts.cluster.is_absent() || hosts.iter().any(|it| self.is_under_way_on(it)) {
            return Ok(true);
        }
        // While hosts have yet to join, the newest archive may already be the restored cluster's own.
        let is_unfinished = hosts.iter().any(|it| it.report.stage != Stage::Member);
        let is_own = |cluster: &ClusterReport| {
            self.members().any(|old| cluster.members.iter().any(|it| it.member.id == old.id))
        };
        let is_restored = |cluster: &ClusterReport| {
            cluster
                .restored_from
                .is_some_and(|from| from == self.index.created || is_unfinished && is_own(cluster))
        };
        if facts.cluster.known().is_some_and(is_restored) {
            return Ok(false);
        }
        Err(problem!(Conflict, "--restore needs blank hosts, and the file's cluster exists")
            .next("to lose what it has now, first run: kubetide destroy -f FILE; or keep it, and leave out --restore"))
    }

    pub(super) fn warning(&self) -> String {
        let names = list(self.members().map(Member::display_name));
        format!(
            "the old control planes ({names}) must be gone for good, and whatever was written after {:.0} is lost",
            self.index.created
        )
    }

    pub(super) fn order(&self, apply: &Apply) -> HostOrder {
        HostOrder::Restore {
            lost: self.members().map(|it| it.id).collect(),
            floating: apply.file.fresh.agent.floating.clone(),
        }
    }
}

impl PlanBuilder<'_> {
    /// A Node keeps its labels and its pods' subnet when its host comes back at another address.
    /// Returns whether there are any.
    pub(super) fn readdress_nodes(&mut self) -> bool {
        let has_moved = |listed: &ListedHost| {
            self.cluster
                .node(listed.name())
                .is_some_and(|node| !node.addresses.iter().any(|it| listed.has(*it)))
        };
        let moved =
            self.hosts_at(Stage::Blank).filter(has_moved).filter(|_| self.apply.restore.is_some());
        let orders = Vec::from_iter(moved.map(|it| {
            in_cluster(ClusterOrder::Readdress {
                name: it.name().clone(),
                address: it.host.target.address,
            })
        }));
        let is_any = !orders.is_empty();
        self.plan.then_replan(&After::START, orders);
        is_any
    }

    pub(super) fn add_restored_files(&mut self, after: &After, listed: ListedHost) -> After {
        match self.apply.restore.as_ref().filter(|it| !it.files.is_empty()) {
            Some(restore) => self.order(
                after,
                &listed.host.target,
                HostOrder::AddFiles { files: restore.files.clone(), replaces: false },
                None,
            ),
            None => after.clone(),
        }
    }
}
