//! The duty `certificates`.

use std::path::Path;

use jiff::Timestamp;
use kubetide_core::Problem;
use kubetide_core::config::Timeouts;
use kubetide_core::config::maintenance::Duty;
use kubetide_core::engine::Failure;
use kubetide_core::kube::paths;
use kubetide_core::planner::certs::renew::Inventory;
use kubetide_core::planner::certs::renew::Renewal;
use kubetide_core::planner::maintain::certificates::{self, CertificateFacts, Due};
use kubetide_core::render::certs::Authority;
use kubetide_core::step::KeyPolicy;
use kubetide_core::{agent, problem};
use kubetide_drivers::api::Api;
use kubetide_drivers::systemd;

use super::{Progressed, Round};
use crate::cli::certs::renew;
use crate::engine;
use crate::observe::admin;
use crate::observe::certs::running;
use crate::observe::{certs, maintenance};

impl Round<'_> {
    pub(super) async fn renew_certificates(&mut self) -> Result<Progressed, Failure> {
        let mut facts = maintenance::certificates().await?;
        let due = |facts: &_, round: &Self| {
            certificates::due(&round.record.settings, facts, &round.record.renewing)
        };
        // The cluster is asked only once the certificates' own dates say so.
        if !due(&facts, self).is_empty() {
            let cluster = certs::cluster_config(paths::ADMIN_CONF.as_ref()).await.ok();
            facts.validity = cluster.as_ref().map(|it| it.certificate_validity);
            let due = due(&facts, self);
            if !due.is_empty() {
                if self.is_pausing(Duty::Certificates) {
                    return Ok(Progressed::Later);
                }
                // With stacked etcd, its lock keeps the restarts apart.
                let takes_turns = cluster.as_ref().is_some_and(|it| it.etcd.local().is_none());
                let turn =
                    if takes_turns { self.await_turn(Duty::Certificates).await? } else { None };
                let renewed = self.renew(&due, &facts, cluster.as_ref().map(KeyPolicy::of)).await;
                self.end_turn(turn, None).await;
                renewed?;
            }
        }
        self.renew_agents_token().await?;
        self.sign_for_workers(&facts).await?;
        Ok(Progressed::Done(Some(Timestamp::now())))
    }

    async fn renew(
        &mut self,
        due: &Due,
        facts: &CertificateFacts,
        policy: Option<KeyPolicy>,
    ) -> Result<(), Failure> {
        let _lock = self.claim_host().await?;
        // A renewal would start it, and with it an etcd member that is meant to stay down.
        if systemd::kubelet_vitals(facts.now, false).await?.is_stopped
            || Path::new(agent::SUPERSEDED).exists()
        {
            let problem =
                problem!(KubeletDown, "certificates are due, and the kubelet has been stopped");
            return Err(Failure::refused(problem.next("see why: kubetide doctor")));
        }
        self.check_clock(&facts.inventory).await.map_err(Failure::refused)?;
        self.record.renewing = due.names();
        self.record.renewing_since.get_or_insert(facts.now);
        self.save()?;
        if !due.leaves.is_empty() {
            let renewal = Renewal {
                wanted: due.leaves.clone(),
                policy,
                token: None,
                restart: true,
                accepts_expired_ca: false,
                since: self.record.renewing_since,
                timeouts: Timeouts::default(),
                before: certs::inventory(&facts.inventory.certificates_dir)?,
            };
            self.outcome.absorb(renew::perform(&renewal, self.mode, self.progress).await?);
        }
        let plan = certificates::for_kubelet(due, facts, &self.node);
        self.outcome.absorb(engine::run_once(plan, self.mode, self.progress).await?);
        self.record.renewing.clear();
        self.record.renewing_since = None;
        Ok(self.save()?)
    }

    pub(super) async fn check_clock(&self, inventory: &Inventory) -> Result<(), Problem> {
        maintenance::clock().await?.check(self.record.boot.as_ref(), inventory)
    }

    /// It expires if the cluster is off for a year, however long the certificates last.
    async fn renew_agents_token(&mut self) -> Result<(), Failure> {
        let Some((plane, server)) = self.plane.as_ref().zip(admin::local_api()) else {
            return Ok(());
        };
        if self.is_pausing(Duty::Certificates) || !running::is_token_rejected().await {
            return Ok(());
        }
        let _lock = self.claim_host().await?;
        let plan = certificates::for_agent(&plane.access, &plane.ca_file, server);
        self.outcome.absorb(engine::run_once(plan, self.mode, self.progress).await?);
        Ok(())
    }

    async fn sign_for_workers(&mut self, facts: &CertificateFacts) -> Result<(), Failure> {
        let Some(plane) =
            self.plane.as_ref().filter(|_| !facts.inventory.is_external(Authority::Cluster))
        else {
            return Ok(());
        };
        let (published, offered) =
            maintenance::workers(&Api::connect(&plane.access).await?, &plane.ca_file).await?;
        let plan = certificates::for_workers(&plane.access, facts, &published, &offered);
        if !plan.is_empty() {
            self.check_clock(&facts.inventory).await.map_err(Failure::refused)?;
            self.outcome.absorb(engine::run_once(plan, self.mode, self.progress).await?);
        }
        Ok(())
    }
}
