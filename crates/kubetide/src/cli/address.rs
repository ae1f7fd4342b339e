//! `kubetide address`.

use std::net::{IpAddr, SocketAddr};

use kubetide_core::engine::Failure;
use kubetide_core::kube::{HostPort, NodeName};
use kubetide_core::planner::address::{self, SetAddress};
use kubetide_core::planner::endpoint;
use kubetide_core::state::MOVE;
use kubetide_core::{Problem, problem};
use kubetide_drivers::state;
use serde_json::json;

use super::input::{self, RunArgs};
use crate::engine::{self, Operation};
use crate::execute::Executor;
use crate::observe;
use crate::output::{Progress, report};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Fix this node's certificates, manifests, kubeconfigs, etcd member and Node for the address that it has now
    Set {
        address: IpAddr,
        /// Where another control plane is now, if so many have moved that etcd has no quorum; can be repeated
        #[arg(long, value_name = "NAME=ADDRESS", value_parser = parse_peer)]
        peer: Vec<(NodeName, IpAddr)>,
        #[command(flatten)]
        run: RunArgs,
    },
}

fn parse_peer(text: &str) -> Result<(NodeName, IpAddr), Problem> {
    let pair = text
        .split_once('=')
        .and_then(|(name, address)| Some((name.parse().ok()?, address.parse().ok()?)));
    pair.ok_or_else(|| problem!(Usage, "it is not like cp2=10.0.0.12"))
}

pub async fn run(
    Command::Set { address, peer, run }: Command,
    progress: &Progress,
) -> Result<(), Failure> {
    let (intent, mode) =
        (SetAddress { address, peers: peer.into_iter().collect() }, run.mode(true));
    let _lock = input::claim_host("address set", mode, &[])?;
    let observe = async |executor: &Executor<'_>| {
        observe::address::observe(executor).await.map_err(Failure::refused)
    };
    let mut outcome =
        Operation::new(mode, progress).run(observe, |facts| address::plan(&intent, facts)).await?;
    let (name, record) = (
        outcome.facts.node.name.clone(),
        outcome.facts.record.clone().filter(|_| !outcome.dry_run),
    );
    let unchanged = if outcome.log.changed { "" } else { " Nothing was changed." };
    let mut text = format!("{name} is at {address}.{unchanged}\n");
    text.extend(
        record.as_ref().and(outcome.facts.node.api).map(super::local_endpoint::advice_for_workers),
    );
    if let Some((record, api)) =
        record.as_ref().filter(|it| it.was_endpoint).zip(outcome.facts.node.api)
    {
        let new = HostPort::from(SocketAddr::new(address, api.port()));
        let set = format!("kubetide endpoint set {new}");
        if outcome.facts.members.len() > 1 {
            progress.warn(&format!("the cluster's endpoint is still the old address; on each control plane, then on each worker: {set}"));
        } else {
            let observe = async || {
                let mut facts = observe::endpoint::observe(&new).await?;
                facts
                    .control_plane
                    .iter_mut()
                    .for_each(|it| it.silent.retain(|server| !record.from.contains(&server.ip())));
                Ok(facts)
            };
            let switched = engine::run_with(observe, |it| endpoint::plan(&new, it), mode, progress)
                .await
                .map_err(|it| it.after_changes(true))?;
            text += &report::items(
                &format!("These nodes still use the old address. On each, run: {set}"),
                &Vec::from_iter(switched.facts.pending()),
            );
            text += "Copies of admin.conf, such as ~/.kube/config, still have the old address.";
            outcome.absorb(switched);
        }
    }
    record.map_or(Ok(()), |_| state::discard(MOVE))?;
    report::print(&outcome, run.output, progress, &text, json!({"node": name, "address": address}))
}
