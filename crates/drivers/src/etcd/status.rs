//! Reading the member list, and asking every member on it directly.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use kubetide_core::etcd::{
    ClusterId, EtcdUrl, Health, Identity, LockState, Member, MemberId, MemberStatus, Probed,
};
use kubetide_core::health::MemberStats;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{Client, Etcd, EtcdError, LeaseId, lock};

const RETRY: Duration = Duration::from_millis(100);
const MAX_ATTEMPTS: usize = 4;

struct Listing {
    cluster: ClusterId,
    members: Vec<Member>,
    /// The member that confirmed the list with a linearizable read.
    confirmed_by: Option<Client>,
}

impl Etcd {
    /// A member has `call_timeout` to answer. `ours` is the lease of the lock, if we hold it.
    pub async fn status(
        &self,
        call_timeout: Duration,
        ours: Option<LeaseId>,
    ) -> Result<MemberStatus, EtcdError> {
        let call_timeout = self.allowing_for_route(call_timeout);
        let mut listing = self.list(call_timeout).await?;
        for _ in 0..MAX_ATTEMPTS {
            let probe = |member| self.probe(listing.cluster, member, call_timeout);
            let answers = join_all(listing.members.iter().map(probe)).await;
            let (mut lock, mut joining) = (LockState::Free, None);
            if let Some(confirmed_by) = &listing.confirmed_by {
                let keys =
                    tokio::try_join!(lock::state(confirmed_by, ours), lock::joining(confirmed_by));
                // A member that was removed during the probes must not be reported as dead.
                let again = self.with_members(&listing.members).list(call_timeout).await?;
                match keys {
                    Ok(read) if again.members == listing.members => (lock, joining) = read,
                    _ => {
                        listing = again;
                        continue;
                    }
                }
            }
            let leader = answers.iter().find_map(|(_, leader)| *leader);
            let members = listing.members.into_iter().zip(answers);
            return Ok(MemberStatus {
                cluster: listing.cluster,
                members: members.map(|(member, (health, _))| Probed { member, health }).collect(),
                confirmed: listing.confirmed_by.is_some(),
                leader,
                lock,
                joining,
            });
        }
        Err(EtcdError::Changing("its member list keeps changing"))
    }

    /// Of the members that answer.
    pub async fn stats(
        &self,
        status: &MemberStatus,
        call_timeout: Duration,
    ) -> BTreeMap<MemberId, MemberStats> {
        let ask = async |probed: &Probed| {
            let client = self.client(probed.member.likely_client_urls().first()?).ok()?;
            let reply =
                timeout(self.allowing_for_route(call_timeout), client.status()).await.ok()?.ok()?;
            Some((probed.member.id, reply.into()))
        };
        let answering =
            status.members.iter().filter(|probed| !matches!(probed.health, Health::Unreachable(_)));
        join_all(answering.map(ask)).await.into_iter().flatten().collect()
    }

    /// The member list as a quorum has it, and a member that is part of that quorum.
    pub async fn confirmed_members(
        &self,
        call_timeout: Duration,
    ) -> Result<(Client, Vec<Member>), EtcdError> {
        let Listing { members, confirmed_by, .. } = self.list(call_timeout).await?;
        Ok((confirmed_by.ok_or(EtcdError::NoQuorum)?, members))
    }

    /// The member list, and whether a quorum confirmed it. No member's health is probed.
    pub async fn members(&self, call_timeout: Duration) -> Result<(Vec<Member>, bool), EtcdError> {
        let Listing { members, confirmed_by, .. } = self.list(call_timeout).await?;
        Ok((members, confirmed_by.is_some()))
    }

    /// The same cluster, to be asked at these members' addresses too.
    #[must_use]
    fn with_members(&self, members: &[Member]) -> Self {
        let mut etcd = self.clone();
        etcd.hints.extend(members.iter().flat_map(Member::likely_client_urls));
        etcd
    }

    /// Asks at every address known, and at those that the answers name, until a quorum answers.
    async fn list(&self, call_timeout: Duration) -> Result<Listing, EtcdError> {
        let deadline = Instant::now() + call_timeout;
        let ask = async |url: EtcdUrl, linearizable: bool, delay: Duration| {
            sleep(delay).await;
            let answer = async {
                let client = self.client(&url)?;
                Ok::<_, EtcdError>((client.members(linearizable).await?, client))
            };
            let answer = answer.await;
            (url, linearizable, answer)
        };
        let mut asked = self.hints.clone();
        let mut pending: FuturesUnordered<_> =
            asked.iter().map(|url| ask(url.clone(), false, Duration::ZERO)).collect();
        let mut unconfirmed = None;
        let mut reasons = BTreeMap::new();
        while let Ok(Some((url, linearizable, answer))) = timeout_at(deadline, pending.next()).await
        {
            match answer {
                Ok(((cluster, members), client)) if linearizable => {
                    return Ok(Listing { cluster, members, confirmed_by: Some(client) });
                }
                Ok(((cluster, members), _)) => {
                    pending.push(ask(url, true, Duration::ZERO));
                    let named = members.iter().flat_map(Member::likely_client_urls);
                    for url in named.filter(|url| asked.insert(url.clone())) {
                        pending.push(ask(url, false, Duration::ZERO));
                    }
                    unconfirmed = Some(Listing { cluster, members, confirmed_by: None });
                }
                // It is up, and may only be in the middle of an election.
                Err(_) if linearizable => pending.push(ask(url, true, RETRY)),
                Err(error) => drop(reasons.insert(url, error.reason())),
            }
        }
        let reason =
            |url| format!("{url}: {}", reasons.get(url).map_or("timed out", String::as_str));
        unconfirmed.ok_or_else(|| {
            EtcdError::NoAnswer(asked.iter().map(reason).collect::<Vec<_>>().join("; "))
        })
    }

    /// A member's health, and the leader that it reports.
    async fn probe(
        &self,
        cluster: ClusterId,
        member: &Member,
        call_timeout: Duration,
    ) -> (Health, Option<MemberId>) {
        let mut last = Health::timed_out(call_timeout);
        let attempts = async {
            loop {
                let urls = member.likely_client_urls();
                let url = urls.first().ok_or("it has no address".to_owned())?;
                let client = self.client(url).map_err(|error| error.reason())?;
                let status = client.status().await.map_err(|error| error.reason())?;
                if status.identity != (Identity { member: member.id, cluster }) {
                    let other = status.identity.member;
                    return Err(format!("{url} is served by another member, {other}"));
                }
                last = Health::Failing("it cannot reach a quorum".into());
                if status.leader.is_some() && (member.learner || client.members(true).await.is_ok())
                {
                    return Ok(status.leader);
                }
                sleep(RETRY).await;
            }
        };
        match timeout(call_timeout, attempts).await {
            Ok(Ok(leader)) => (Health::Healthy, leader),
            Ok(Err(reason)) => (Health::Unreachable(reason.as_str().into()), None),
            Err(_) => (last, None),
        }
    }
}
