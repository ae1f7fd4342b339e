//! Following a host through its reboot.

use std::time::Duration;

use kubetide_core::Problem;
use kubetide_core::config::hosts::Target;
use kubetide_core::step::ClusterOrder;
use serde::de::IgnoredAny;

use super::protocol::Request;
use super::remote_steps::run;
use super::{Fleet, Slot};
use crate::output::Activity;
use crate::wait::{self, because};

/// A server's firmware can take many minutes.
const LIMIT: Duration = Duration::from_mins(30);
/// A connection that is open while the host goes down is silent for half a minute.
const GOING_DOWN: Duration = Duration::from_secs(4);

impl Fleet {
    pub(super) async fn reboot(
        &self,
        target: &Target,
        if_required: bool,
        activity: &Activity<'_>,
    ) -> Result<(), Problem> {
        if if_required && !self.ask::<bool>(target, &Request::NeedsReboot, activity).await? {
            activity.progress.warn(&format!("{} needs no reboot", target.name));
            return Ok(());
        }
        let before = self.boot_id(target, activity).await?;
        self.ask::<IgnoredAny>(target, &run(["host", "reboot"], None), activity).await?;
        let disconnect =
            async || std::mem::take::<Slot>(&mut *self.slot(target).lock().await).holder;
        let holder = disconnect().await;
        tokio::time::sleep(GOING_DOWN).await;
        let is_back = async || {
            let why = match self.boot_id(target, activity).await {
                Ok(now) if now != before => return Ok(()),
                Ok(_) => "it has not gone down yet".into(),
                Err(problem) => problem.summary,
            };
            disconnect().await;
            because(why)
        };
        wait::until(activity, LIMIT, is_back).await.map_err(|it| {
            it.next("look at its console; once it is up, run the same command again")
        })?;
        if let Some(holder) = holder {
            self.ask::<()>(target, &Request::Lock { holder }, activity).await?;
        }
        Ok(())
    }

    /// Until then, Ready may be what it said before it went down.
    pub(super) async fn await_node(
        &self,
        target: &Target,
        must_be_ready: bool,
        activity: &Activity<'_>,
    ) -> Result<(), Problem> {
        let (name, boot_id) = (target.name.clone(), self.boot_id(target, activity).await?);
        self.poll(&ClusterOrder::CheckBoot { name, boot_id, must_be_ready }, activity).await
    }

    async fn boot_id(
        &self,
        target: &Target,
        activity: &Activity<'_>,
    ) -> Result<Option<String>, Problem> {
        Ok(self.ask(target, &Request::BootId, activity).await?)
    }
}
