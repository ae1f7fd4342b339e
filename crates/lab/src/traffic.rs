//! A client on the lab's network that keeps asking the API, whatever happens to the cluster.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kubetide_core::Secret;
use kubetide_core::kube::ApiAccess;
use kubetide_drivers::api::Api;
use serde_json::json;
use tokio::sync::oneshot;

use crate::cluster::TIMEOUT;
use crate::{Host, Lab, wait_for};

const ADMIN_CONF: &str = "/etc/kubernetes/admin.conf";
const WRITES: &str = "/api/v1/namespaces/default/configmaps";
const WRITE_BEAT: Duration = Duration::from_millis(50);

/// Requests start on a fixed beat, so one that hangs delays no other. Dropping it stops them.
pub struct Traffic {
    answers: Receiver<Answer>,
    received: Vec<Answer>,
    stop: Option<oneshot::Sender<()>>,
}

#[derive(Clone, Copy)]
struct Answer {
    number: u64,
    asked: Instant,
    answered: Instant,
}

#[derive(Clone, Copy)]
enum Request {
    Write { first: u64 },
    Read,
}

impl Traffic {
    /// Creates 20 ConfigMaps a second, through the server that the host's `admin.conf` names.
    pub fn writes(lab: &Lab, admin: &Host) -> Result<Self> {
        Self::writes_as(lab, admin.read(ADMIN_CONF)?)
    }

    /// The same with another kubeconfig.
    pub fn writes_as(lab: &Lab, kubeconfig: String) -> Result<Self> {
        Self::start(lab.fabric(), kubeconfig, Request::Write { first: 0 }, WRITE_BEAT)
    }

    /// Asks that server for its version 5 times a second.
    pub fn reads(lab: &Lab, admin: &Host) -> Result<Self> {
        Self::start(
            lab.fabric(),
            admin.read(ADMIN_CONF)?,
            Request::Read,
            Duration::from_millis(200),
        )
    }

    /// The same 50 times a second, to time a gap.
    pub fn rapid_reads(lab: &Lab, admin: &Host) -> Result<Self> {
        Self::start(lab.fabric(), admin.read(ADMIN_CONF)?, Request::Read, Duration::from_millis(20))
    }

    /// The same from a host, until that loses power.
    pub fn rapid_reads_on(host: &Host, kubeconfig: String) -> Result<Self> {
        Self::start(host.disk.id(), kubeconfig, Request::Read, Duration::from_millis(20))
    }

    fn start(
        namespace: String,
        kubeconfig: String,
        request: Request,
        beat: Duration,
    ) -> Result<Self> {
        let access = ApiAccess::text(Secret::new(kubeconfig));
        let (report, answers) = mpsc::channel();
        let (stop, stopped) = oneshot::channel();
        let work = async move {
            let api = Api::connect(&access).await?.within(Duration::from_secs(2));
            let mut beats = tokio::time::interval(beat);
            let first = if let Request::Write { first } = request { first } else { 0 };
            for number in first.. {
                beats.tick().await;
                let (api, report, asked) = (api.clone(), report.clone(), Instant::now());
                tokio::spawn(async move {
                    if request.succeeds(&api, number).await {
                        report.send(Answer { number, asked, answered: Instant::now() }).ok();
                    }
                });
            }
            anyhow::Ok(())
        };
        crate::network::spawn_within(namespace, move || {
            kubetide_drivers::crypto::install();
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(async {
                tokio::select! { result = work => result, _ = stopped => Ok(()),
                }
            })
        });
        let mut traffic = Self { answers, received: Vec::new(), stop: Some(stop) };
        traffic.await_answer()?;
        Ok(traffic)
    }

    /// Returns once no request is under way.
    pub fn pause(&mut self) {
        self.stop = None;
        self.received.extend(self.answers.iter());
    }

    /// Goes on writing with the host's present `admin.conf`. Earlier writes are still checked.
    pub fn resume_writes(&mut self, lab: &Lab, admin: &Host) -> Result<()> {
        self.pause();
        let first = self.received.iter().map(|answer| answer.number + 1).max().unwrap_or(0);
        let request = Request::Write { first };
        let mut next = Self::start(lab.fabric(), admin.read(ADMIN_CONF)?, request, WRITE_BEAT)?;
        next.received.splice(..0, self.received.drain(..));
        *self = next;
        Ok(())
    }

    /// Waits for the answer to a request that starts after this call.
    pub fn await_answer(&mut self) -> Result<()> {
        let now = Instant::now();
        loop {
            let answer = self.answers.recv_timeout(TIMEOUT).context("no request is answered")?;
            self.received.push(answer);
            if answer.asked >= now {
                return Ok(());
            }
        }
    }

    /// The longest time without an answer, from `since` until a request that starts now has one.
    pub fn longest_gap(&mut self, since: Instant) -> Result<Duration> {
        self.await_answer()?;
        let pairs = self.received.windows(2).filter(|pair| pair[1].answered >= since);
        Ok(pairs.map(|pair| pair[1].answered - pair[0].answered).max().unwrap_or_default())
    }

    /// How many requests had no answer, of those from `since` to the last that has one.
    pub fn unanswered(&mut self, since: Instant) -> Result<u64> {
        self.await_answer()?;
        let before = self.received.iter().filter(|it| it.asked < since).map(|it| it.number).max();
        let later =
            Vec::from_iter(self.received.iter().filter(|it| it.asked >= since).map(|it| it.number));
        Ok((later.iter().max().copied().unwrap_or_default() - before.unwrap_or_default())
            .saturating_sub(later.len() as u64))
    }

    /// Stops, and checks with kubectl that every acknowledged write is there. Returns their number.
    pub fn assert_no_write_lost(mut self, admin: &Host) -> Result<usize> {
        self.check_writes(admin).map(|()| self.received.len())
    }

    /// The same without stopping. It then deletes all but the latest writes, so that a long run
    /// does not weigh the cluster down, and returns how many those were.
    pub fn check_and_prune(&mut self, control_plane: &Host) -> Result<usize> {
        // Far more than are sent while one request may still be answered.
        const KEPT: u64 = 200;
        self.check_writes(control_plane)?;
        let latest = self.received.last().map_or(0, |answer| answer.number);
        let first_kept = latest.saturating_sub(KEPT);
        let key = |number| format!("/registry/configmaps/default/{}", written(number));
        control_plane.etcdctl(["del", &key(0), &key(first_kept)])?;
        Ok(self.received.extract_if(.., |answer| answer.number < first_kept).count())
    }

    fn check_writes(&mut self, admin: &Host) -> Result<()> {
        self.await_answer()?;
        let list = || admin.kubectl(["get", "configmaps", "-oname"]).map(Some);
        let listed = wait_for("the ConfigMaps", TIMEOUT, list)?;
        let listed: BTreeSet<_> =
            listed.lines().filter_map(|line| line.strip_prefix("configmap/")).collect();
        let names = self.received.iter().map(|answer| written(answer.number));
        let lost: Vec<_> = names.filter(|name| !listed.contains(name.as_str())).collect();
        ensure!(lost.is_empty(), "acknowledged and lost: {lost:?}");
        Ok(())
    }
}

/// A write's name. They sort as their numbers do.
fn written(number: u64) -> String {
    format!("write-{number:08}")
}

impl Request {
    async fn succeeds(self, api: &Api, number: u64) -> bool {
        match self {
            Self::Read => api.text("/version").await.is_ok(),
            Self::Write { .. } => {
                let map = json!({"metadata": {"name": written(number)}});
                api.post(WRITES, &map).await.is_ok()
            }
        }
    }
}
