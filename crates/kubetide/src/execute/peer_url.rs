//! Telling etcd where this host's member has moved.

use std::net::SocketAddr;
use std::time::Duration;

use futures::future::try_join_all;
use kubetide_core::Problem;
use kubetide_core::etcd::{EtcdUrl, MemberId};
use kubetide_drivers::etcd::Etcd;
use kubetide_drivers::network::forward::Forward;

use crate::output::Activity;
use crate::wait::{self, NotYet};

const CALL_LIMIT: Duration = Duration::from_secs(3);
/// For this member to start, and for the others' hosts to be fixed meanwhile.
const LIMIT: Duration = Duration::from_mins(2);
/// For the other members to learn that the change is committed. From then on they call this one,
/// and one direction is all that two members need.
const SPREADING: Duration = Duration::from_secs(3);

pub async fn set(
    etcd: &Etcd,
    id: MemberId,
    url: &EtcdUrl,
    forwarded: &[(SocketAddr, SocketAddr)],
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    let forwards =
        try_join_all(forwarded.iter().map(|(old, new)| Forward::start(*old, *new, 2 * LIMIT)))
            .await?;
    let update = async || -> Result<(), NotYet> {
        let (voter, members) = etcd.confirmed_members(CALL_LIMIT).await?;
        let is_due =
            members.iter().any(|member| member.id == id && member.peer_urls != [url.clone()]);
        if is_due { Ok(voter.update(id, url).await?) } else { Ok(()) }
    };
    let updated = wait::until(activity, LIMIT, update).await;
    if !forwards.is_empty() {
        tokio::time::sleep(SPREADING).await;
    }
    try_join_all(forwards.into_iter().map(Forward::stop)).await?;
    updated.map_err(|problem| problem.next("if other control planes have moved too, run this on all of them at once, each with --peer NAME=ADDRESS for the others"))
}
