//! `kubetide restore`.

use std::net::IpAddr;
use std::path::PathBuf;

use kubetide_core::config::{AgentFlags, FloatingMode, HostDefaults};
use kubetide_core::engine::Failure;
use kubetide_core::kube::{CriSocket, NodeName};
use kubetide_core::planner::recovery::restore::{self};
use kubetide_core::planner::recovery::spec::{Archive, Place, RestoreSpec};
use kubetide_core::state::recovery::Recovery;
use kubetide_core::{Problem, problem};
use kubetide_drivers::network;

use super::backup::destination::locate;
use super::input;
use crate::engine::Operation;
use crate::execute::Executor;
use crate::observe::{self, this_host};
use crate::output::{Progress, report};
use crate::supply;

#[derive(clap::Args)]
#[group(id = "restore")]
pub struct Args {
    /// An archive that `backup` made, as a path or an s3:// URL; a directory stands for its newest
    file: PathBuf,
    /// The age or SSH private key of an encrypted archive
    #[arg(short, long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// The floating address (VIP) [default: as in the archive]
    #[arg(long, value_name = "IP")]
    vip: Option<IpAddr>,
    /// The address of this host's API server [default: the one in use, or that of the default route's interface]
    #[arg(long, value_name = "IP")]
    apiserver_advertise_address: Option<IpAddr>,
    /// The Node's name [default: the one in use, or the host's]
    #[arg(long, value_name = "NAME")]
    node_name: Option<NodeName>,
    /// The container runtime's socket [default: the kubelet's, or the only one found]
    #[arg(long, value_name = "PATH")]
    cri_socket: Option<CriSocket>,
    /// Checks of a blank host that only warn, or "all"
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    ignore_preflight_errors: Vec<String>,
    /// The interface for the floating address (VIP) [default: as in the archive]
    #[arg(long, value_name = "INTERFACE")]
    vip_interface: Option<String>,
    /// announce or routed [default: as in the archive]
    #[arg(long, value_name = "MODE")]
    vip_mode: Option<FloatingMode>,
    #[command(flatten)]
    shared: super::recover::Args,
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    let mode = args.shared.run.mode(args.shared.yes);
    let _lock = input::claim_host(Recovery::RESTORE, mode, &[])?;
    let settings = observe::maintenance::settings().await?.backup;
    let place = locate(Some(&args.file), &settings).map_err(Failure::usage)?;
    let fetched =
        supply::backup::fetch(&place, args.identity.as_deref(), "restore", progress).await;
    let fetched = fetched.map_err(Failure::refused)?;
    let archive = observe::recovery::restore::read(fetched.readable().map_err(Failure::usage)?);
    let archive = archive.map_err(|problem| Failure::refused(fetched.explain(problem)))?;
    let (defaults, kubelet_version) = input::host_defaults().await;
    let place = args.place(&archive, &defaults).await.map_err(Failure::usage)?;
    let (vip_interface, vip_mode) = (args.vip_interface.clone(), args.vip_mode);
    let agent = AgentFlags { vip: args.vip, vip_interface, vip_mode, ..AgentFlags::default() };
    let mut spec = RestoreSpec::new(archive, place, &agent)
        .map_err(|problem| Failure::refused(problem.of(&fetched.origin)))?;
    spec.node.ignore_preflight_errors = input::without_blanks(&args.ignore_preflight_errors);

    let observe = async |executor: &Executor<'_>| {
        let facts = observe::recovery::restore::observe(&spec, &kubelet_version);
        let mut facts = facts.await.map_err(Failure::refused)?;
        facts.local.note_done(&executor.done());
        Ok(facts)
    };
    let operation = Operation {
        rollback: Some(&|facts| restore::rollback(&spec, facts)),
        // Even where it replaces nothing, it reverts the cluster to an earlier state.
        always_asks: true,
        ignored_checks: &spec.node.ignore_preflight_errors,
        ..Operation::new(mode, progress)
    };
    let powered_off = args.shared.powered_off();
    let outcome = operation.run(observe, |facts| restore::plan(&spec, &powered_off, facts)).await;
    let mut outcome = outcome.map_err(super::recover::with_rollback_result)?;
    super::local_endpoint::follow_setup(
        &mut outcome,
        &spec.node.name,
        spec.agent.local_endpoint,
        &[],
        progress,
    )
    .await?;
    super::maintain::follow_setup(&mut outcome, None, &[], progress).await?;
    let (text, mut fields) = super::recover::conclusion(outcome.facts.local.progress.as_ref());
    fields["archiveCreated"] = spec.archive.index.created.to_string().into();
    let mut text = report::account(&outcome) + &text;
    if spec.api != spec.archive.index.api {
        text =
            format!("{}\n{}", text.trim_end(), super::local_endpoint::advice_for_workers(spec.api));
    }
    report::print(&outcome, args.shared.run.output, progress, &text, fields)
}

impl Args {
    /// The flags, then what an unfinished run chose, then what the host is already.
    async fn place(&self, archive: &Archive, host: &HostDefaults) -> Result<Place, Problem> {
        let (earlier, index) = (observe::recovery::progress()?, &archive.index);
        let own = this_host::identity().await?.map(|(name, _)| name);
        let name = self.node_name.clone().or(earlier.as_ref().map(|it| it.node.clone())).or(own);
        let name = name.map_or_else(|| host.hostname.parse(), Ok);

        let addresses = network::addresses().await?;
        let used =
            [earlier.as_ref().map(|it| it.api), observe::admin::local_api(), Some(index.api)];
        let used = used.into_iter().flatten().map(|api| api.ip()).find(|it| addresses.contains(it));
        let address = self.apiserver_advertise_address.or(used).or(host.default_address);

        let socket = match self.cri_socket.clone().or(earlier.map(|it| it.cri_socket)) {
            Some(socket) => Some(socket),
            None => this_host::layout(&Default::default()).await?.0.cri_socket,
        };
        Ok(Place {
            name: name.map_err(|problem: Problem| problem.next("pass --node-name"))?,
            address: address.ok_or_else(|| {
                problem!(Usage, "this host has no default route from which to take its address")
                    .next("pass --apiserver-advertise-address")
            })?,
            socket: socket.unwrap_or_else(CriSocket::containerd),
        })
    }
}
