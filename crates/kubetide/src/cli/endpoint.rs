//! `kubetide endpoint`.

use std::path::Path;

use kubetide_core::engine::Failure;
use kubetide_core::kube::{HostPort, paths};
use kubetide_core::planner::endpoint;
use kubetide_core::{Code, Problem};
use serde_json::json;

use super::input::{self, RunArgs};
use crate::engine;
use crate::observe;
use crate::output::{Progress, report};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Give the cluster a new endpoint, or its first. Run it on each control plane, then on each other node
    Set {
        /// It must already reach the API servers [default port: the one in use]
        #[arg(value_name = "HOST[:PORT]")]
        address: String,
        /// Only add the name to this control plane's certificate
        #[arg(long)]
        certificate_only: bool,
        #[command(flatten)]
        run: RunArgs,
    },
}

pub async fn run(
    Command::Set { address, certificate_only, run }: Command,
    progress: &Progress,
) -> Result<(), Failure> {
    let endpoint = HostPort::with_default_port(&address, port_in_use()).map_err(|problem| {
        Failure::usage(Problem { code: Code::Usage, ..problem.of("the endpoint") })
    })?;
    let _lock = input::claim_host("endpoint set", run.mode(true), &[])?;
    let observe = async || observe::endpoint::observe(&endpoint).await;
    let plan = if certificate_only { endpoint::plan_certificate } else { endpoint::plan };
    let outcome =
        engine::run_with(observe, |it| plan(&endpoint, it), run.mode(true), progress).await?;

    let facts = &outcome.facts;
    let unchanged = if outcome.log.changed { "" } else { " Nothing was changed." };
    let mut text =
        format!("The cluster's endpoint is {endpoint}, and {} uses it.{unchanged}\n", facts.name);
    let mut fields = json!({"node": facts.name, "endpoint": endpoint});
    if certificate_only {
        text = format!(
            "The API server of {} has {} in its certificate.{unchanged}",
            facts.name, endpoint.host
        );
    } else if facts.control_plane.is_some() {
        let pending = Vec::from_iter(facts.pending());
        let settings = observe::endpoint::stale_settings(&facts.api, &endpoint.host).await?;
        text += &report::items(
            &format!(
                "\nThese nodes still use the old address. On each, run: kubetide endpoint set {endpoint}"
            ),
            &pending,
        );
        text += &report::items(
            "\nThese settings name another address. Change them with the tool that installed them:",
            &settings,
        );
        if outcome.log.changed {
            text += "\nThe old address stays valid. Copies of admin.conf, such as ~/.kube/config, still have it.";
        }
        (fields["pendingNodes"], fields["staleSettings"]) = (json!(pending), json!(settings));
    }
    report::print(&outcome, run.output, progress, &text, fields)
}

fn port_in_use() -> u16 {
    let own = observe::admin::local_api();
    match observe::server_of(Path::new(paths::KUBELET_CONF)) {
        Some(server) if own.is_none() && !server.is_local_endpoint() => server.port,
        _ => observe::local_endpoint::saved_servers().port(own),
    }
}
