//! `removeDeadAfter`. It has a thread of its own, so that saving a snapshot never delays a renewal,
//! and it uses this host's admin credentials, since the agent's own lack the permissions.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use kubetide_core::base::words::list;
use kubetide_core::codec::duration;
use kubetide_core::engine::Failure;
use kubetide_core::etcd::{EtcdAccess, Member, MemberId};
use kubetide_core::kube::{Kind, paths};
use kubetide_core::planner::remove::{self, automatic};
use kubetide_core::{Problem, agent, problem};
use kubetide_drivers::api::Api;
use kubetide_drivers::etcd::Etcd;
use kubetide_drivers::machine;
use serde_json::json;

use super::log;
use crate::engine::{Mode, Operation};
use crate::execute::Executor;
use crate::observe::admin;
use crate::observe::etcd::{by_own_keys, status_until};
use crate::observe::nodes::{self, Roster};
use crate::observe::remove::RemovalObserver;
use crate::output::{Progress, Style};

/// Only the Lease's holder acts, so that there is one removal at a time.
pub(super) fn start(after: Duration, is_holder: Arc<AtomicBool>) -> Result<(), Problem> {
    let pause = (after / 5).min(Duration::from_secs(30));
    let watch = async move || {
        let (mut reaper, mut last_error) = (Reaper { after, ..Reaper::default() }, None);
        loop {
            tokio::time::sleep(pause).await;
            if !is_holder.load(Ordering::Relaxed) {
                reaper.unreachable_since.clear();
                continue;
            }
            let errors = reaper.check().await.err().map(|failure| list(failure.problems));
            if let Some(text) = errors.as_ref().filter(|_| errors != last_error) {
                log(format!("warning: removing dead control planes: {text}"));
            }
            last_error = errors;
        }
    };
    super::in_own_thread(watch)
}

#[derive(Default)]
struct Reaper {
    after: Duration,
    etcd: Option<EtcdAccess>,
    unreachable_since: BTreeMap<MemberId, Instant>,
}

impl Reaper {
    async fn check(&mut self) -> Result<(), Failure> {
        // A failed check resets the timers: a member may have answered meanwhile.
        let earlier = std::mem::take(&mut self.unreachable_since);
        let mut access = match self.etcd.take() {
            Some(access) => access,
            None => by_own_keys(Path::new(paths::ADMIN_CONF))
                .await
                .ok_or(problem!(WrongRole, "this host has no etcd member"))?,
        };
        let status = status_until(&Etcd::new(&access).await?, None, |_| true).await?;
        access.hints = status.client_urls();
        self.etcd = Some(access);
        let suspects = Vec::from_iter(automatic::suspects(&status).map(|probed| &probed.member));
        let since = |member: &&Member| {
            (member.id, earlier.get(&member.id).copied().unwrap_or_else(Instant::now))
        };
        self.unreachable_since = suspects.iter().map(since).collect();
        for member in suspects {
            let unreachable_for =
                self.unreachable_since.get(&member.id).map(Instant::elapsed).unwrap_or_default();
            if !automatic::is_dead(unreachable_for, None, self.after) {
                continue;
            }
            let api = Api::connect(&admin::access(Path::new(paths::ADMIN_CONF)).await?).await?;
            let planes = Roster::of_control_planes(&api).await?.nodes;
            let silent_for = match planes.iter().find(|node| remove::is_same_machine(node, member))
            {
                Some(node) => nodes::silence(&api, &node.name, &planes).await?,
                None => None,
            };
            if automatic::is_dead(unreachable_for, silent_for, self.after) {
                return self.remove(member, &api).await;
            }
        }
        Ok(())
    }

    async fn remove(&self, member: &Member, api: &Api) -> Result<(), Failure> {
        let (name, after) = (member.label(), duration::format(self.after));
        log(format!("{name} has been dead for {after}, and is being removed"));
        let observer = RemovalObserver::new(member.id.to_string(), paths::ADMIN_CONF.into());
        let progress = &Progress::new(Style::Plain, false);
        let observe =
            async |executor: &Executor<'_>| observer.observe(executor.lease(), progress).await;
        let operation =
            Operation { rollback: Some(&remove::rollback), ..Operation::new(Mode::Go, progress) };
        let outcome = operation.run(observe, automatic::plan).await?;
        let rest = match outcome.facts.cluster.known().and_then(|cluster| cluster.node.as_ref()) {
            Some(_) => format!(
                "Its Node stays, for its StatefulSet pods or volumes. Once it is off, run: kubetide remove {name} --powered-off"
            ),
            None => "Its Node is deleted".into(),
        };
        let message = format!(
            "Removed the etcd member {name} ({}), which was dead for {after}. {rest}",
            member.id
        );
        log(&message);
        let now = format!("{:.0}", Timestamp::now());
        let event = json!({
            "metadata": {"generateName": format!("{}.", agent::NAME)},
            "involvedObject": {"apiVersion": "v1", "kind": Kind::Node, "name": name},
            "type": "Warning",
            "reason": "DeadControlPlaneRemoved",
            "message": message,
            "source": {"component": agent::NAME, "host": machine::hostname()},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        Ok(api.post(&Kind::Event.collection_path(Some("default")), &event).await.map(drop)?)
    }
}
