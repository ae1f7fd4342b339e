//! Taking turns at a duty with the other control planes.

use std::time::Duration;

use jiff::Timestamp;
use kubetide_core::config::maintenance::Duty;
use kubetide_core::kube::{ApiAccess, Object};
use kubetide_core::planner::maintain::PHASE;
use kubetide_core::planner::maintain::turn::{Success, Turn};
use kubetide_core::{Code, Problem, problem};
use kubetide_drivers::api::Api;
use serde_json::Value;

use super::Round;
use crate::engine::Mode;
use crate::observe::with_retries;
use crate::wait::{self, because};

/// Each control plane ahead in the queue may spend minutes on its pods.
const QUEUE_LIMIT: Duration = Duration::from_mins(10);

impl Round<'_> {
    pub(super) fn admin(&self) -> Result<&ApiAccess, Problem> {
        self.plane
            .as_ref()
            .map(|it| &it.access)
            .ok_or_else(|| problem!(WrongRole, "this host is not a control plane"))
    }

    /// Null if there is none yet.
    pub(super) async fn lease(&self, duty: Duty) -> Result<Value, Problem> {
        Ok(Api::connect(self.admin()?)
            .await?
            .get(&Turn::reference(duty))
            .await?
            .unwrap_or_default())
    }

    /// Returns what [`Self::end_turn`] takes. It is refused if the Lease has changed since it was read.
    pub(super) async fn take_turn(
        &self,
        duty: Duty,
        lease: &Value,
    ) -> Result<Option<Duty>, Problem> {
        let busy = |holder: &dyn std::fmt::Display| {
            problem!(Busy, "{holder} is doing it now").next("wait for it to end")
        };
        if let Some(holder) = Turn::read(lease).other_holder(&self.node, Timestamp::now()) {
            return Err(busy(holder));
        }
        if self.mode == Mode::DryRun {
            return Ok(None);
        }
        let (api, reference) = (Api::connect(self.admin()?).await?, Turn::reference(duty));
        let patch = Turn::take(lease, &self.node, Timestamp::now());
        let taken = match lease {
            Value::Null => {
                api.post(&reference.collection_path(), Object::new(reference, patch).value()).await
            }
            _ => api.patch(&reference, &patch).await,
        };
        match taken {
            Err(error) if error.is(409) => Err(busy(&"another control plane")),
            other => Ok(other.map(|_| Some(duty))?),
        }
    }

    pub(super) async fn await_turn(&self, duty: Duty) -> Result<Option<Duty>, Problem> {
        let attempt =
            async || match async { self.take_turn(duty, &self.lease(duty).await?).await }.await {
                Err(problem) if problem.code == Code::Busy => because(problem.summary),
                // Without an API there is none to keep up.
                other => Ok(other.unwrap_or(None)),
            };
        wait::step(
            self.progress,
            "await-turn",
            PHASE,
            "wait for the other control planes",
            QUEUE_LIMIT,
            attempt,
        )
        .await
    }

    /// If this fails, the turn lapses, and the work is at worst done again.
    pub(super) async fn end_turn(&self, turn: Option<Duty>, success: Option<Success>) {
        let (Some(duty), Ok(admin)) = (turn, self.admin()) else { return };
        let give_back = async || {
            Api::connect(admin)
                .await?
                .patch(&Turn::reference(duty), &Turn::give_back(success.as_ref()))
                .await
        };
        if let Err(error) = with_retries(give_back).await {
            self.progress.warn(&format!("cannot tell the other control planes: {error}"));
        }
    }
}
