//! The duties that one control plane does for the whole cluster.

use jiff::Timestamp;
use kubetide_core::Code;
use kubetide_core::config::maintenance::Duty;
use kubetide_core::engine::Failure;
use kubetide_core::etcd::split_brain::Relation;
use kubetide_core::kube::paths;
use kubetide_core::planner::backup::Intent;
use kubetide_core::planner::etcd_storage::{self, Storage};
use kubetide_core::planner::maintain::serving;
use kubetide_core::planner::maintain::turn::{Success, Turn};

use super::{Progressed, Round};
use crate::cli::{self, backup, etcd};
use crate::engine;
use crate::engine::Mode;
use crate::observe::certs;
use crate::observe::{self, maintenance};

impl Round<'_> {
    pub(super) async fn approve_requests(&mut self) -> Result<Progressed, Failure> {
        let access = self.admin()?.clone();
        let observe = async || Ok(maintenance::serving_requests(&access).await?);
        let plan = |facts: &_| Ok(serving::plan(&access, facts));
        self.outcome.absorb(engine::run_with(observe, plan, self.mode, self.progress).await?);
        Ok(Progressed::Done(Some(Timestamp::now())))
    }

    pub(super) async fn back_up(&mut self) -> Result<Progressed, Failure> {
        let (settings, lease) =
            (self.record.settings.backup.clone(), self.lease(Duty::Backup).await?);
        let (turn, now) = (Turn::read(&lease), Timestamp::now());
        let last = turn.last.as_ref().map(|it| it.at);
        self.record.last_success.extend(last.map(|at| (Duty::Backup, at)));
        if !turn.is_backup_due(&settings, &self.node, now) {
            // The pruning after that backup has failed, and is tried again with the next.
            let stands =
                self.record.failures.get(&Duty::Backup).is_some_and(|it| Some(it.at) > last);
            return Ok(if stands { Progressed::Later } else { Progressed::Done(last) });
        }
        if self.is_pausing(Duty::Backup) {
            return Ok(Progressed::Later);
        }
        let _lock = self.claim_host().await?;
        cli::refuse_split_brain(&[Relation::Successor]).await?;
        // Hosts that disagree on the time would back up in turn, and prune the older archives.
        let clock = self.check_clock(&certs::inventory(&certs::directory())?).await;
        clock.map_err(|it| {
            Failure::refused(it.next("set it; or if it is right: kubetide backup"))
        })?;
        let intent = Intent::scheduled(&observe::backup::sources().await?, &settings, now);
        let turn = self.take_turn(Duty::Backup, &lease).await?;
        let only_backup = Intent { backup: intent.backup.clone(), retention: None };
        let is_dry = self.mode == Mode::DryRun;
        let taken =
            backup::take(if is_dry { &intent } else { &only_backup }, self.mode, self.progress)
                .await;
        self.end_turn(turn, taken.is_ok().then(|| Success::new(now, &self.node, &settings))).await;
        self.outcome.absorb(taken?);
        if !is_dry {
            self.record.last_success.insert(Duty::Backup, now);
            self.outcome.absorb(backup::take(&intent, self.mode, self.progress).await?);
        }
        Ok(Progressed::Done(Some(now)))
    }

    /// Each host watches its own member, and the first to see a reason takes on all of them.
    pub(super) async fn defragment(&mut self) -> Result<Progressed, Failure> {
        let (now, own) = (Timestamp::now(), maintenance::own_member().await);
        let is_full = own
            .as_ref()
            .is_some_and(|(stats, _)| stats.alarms.iter().any(|it| it.contains("NOSPACE")));
        let pays = own.is_some_and(|(stats, quota)| etcd_storage::pays(&stats, quota));
        if !(is_full
            || pays && self.record.settings.may_restart_at(now)
            || self.record.is_defragmenting)
        {
            return Ok(Progressed::Done(Some(now)));
        }
        // Another round would free nothing, and stall the reads that still work.
        let was_futile = self
            .record
            .failures
            .get(&Duty::Defragment)
            .is_some_and(|it| it.problem.code == Code::EtcdAlarm);
        if self.is_pausing(Duty::Defragment) || self.is_from_timer && is_full && was_futile {
            return Ok(Progressed::Later);
        }
        let _lock = self.claim_host().await?;
        let plan = |storage: &Storage| {
            if is_full { Ok(storage.make_room(None)) } else { storage.defragment(false) }
        };
        self.record.is_defragmenting = true;
        self.save()?;
        self.outcome.absorb(
            etcd::converge(paths::ADMIN_CONF.into(), plan, self.mode, self.progress).await?,
        );
        self.record.is_defragmenting = false;
        Ok(Progressed::Done(Some(Timestamp::now())))
    }
}
