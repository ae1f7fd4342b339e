//! `kubetide verify`.

use std::time::Duration;

use kubetide_core::base::words::{count, some_of};
use kubetide_core::engine::Failure;
use kubetide_core::facts::Node;
use kubetide_core::kube::{ImageRef, Kind, NodeName};
use kubetide_core::render::objects::probe::NAMESPACE;
use kubetide_core::{Problem, problem};
use kubetide_drivers::api::Api;
use serde_json::json;

use super::input::{AdminArgs, RunArgs, parse_duration};
use crate::observe::admin;
use crate::output::{Progress, report};
use crate::verify::{Check, Outcomes, Verifier};

#[derive(clap::Args)]
pub struct Args {
    /// A busybox image
    #[arg(long, default_value = kubetide_core::bundle::images::VERIFY)]
    image: ImageRef,
    /// Only these nodes [default: every Linux node]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    nodes: Vec<NodeName>,
    /// How long the pods, and then the checks, are given to work
    #[arg(long, value_name = "DURATION", default_value = "90s", value_parser = parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    admin: AdminArgs,
    #[command(flatten)]
    run: RunArgs,
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    let api =
        Api::connect(&admin::access(&args.admin.find().map_err(Failure::usage)?).await?).await?;
    let nodes = api.list_as(&Kind::Node.collection_path(None), Node::from_object).await?;
    let nodes = choose(nodes, &args.nodes).map_err(Failure::usage)?;
    if args.run.dry_run {
        let names: Vec<_> = nodes.iter().map(|node| &node.name).collect();
        let plan = format!(
            "Would run {} of {} in the namespace {NAMESPACE}, on {}, and delete it again.",
            count(names.len(), "pod"),
            args.image,
            some_of(&names)
        );
        let text = report::wrap("", &plan) + "This was a dry run: nothing was changed.";
        let document =
            json!({"dryRun": true, "changed": false, "rebootRequired": false, "nodes": names});
        return args.run.output.print(&text, &document);
    }
    let verifier = Verifier { api, image: args.image, call_timeout: args.timeout, progress };
    let outcomes = verifier.run(&nodes).await?;
    args.run.output.print(&text(&outcomes), &json_of(&outcomes))?;
    let failed = outcomes.iter().filter(|(_, checks)| checks.values().any(Result::is_err));
    let failed = Vec::from_iter(failed.map(|(node, _)| node));
    if failed.is_empty() {
        return Ok(());
    }
    Err(problem!(Unhealthy, "checks failed on {}", some_of(failed))
        .next("on those nodes, run: kubetide doctor")
        .into())
}

fn choose(mut nodes: Vec<Node>, wanted: &[NodeName]) -> Result<Vec<Node>, Problem> {
    nodes.retain(|node| node.labels.get("kubernetes.io/os").is_none_or(|system| system == "linux"));
    if let Some(name) = wanted.iter().find(|name| !nodes.iter().any(|node| node.name == **name)) {
        return Err(problem!(NotFound, "the cluster has no Linux node {name}")
            .next("to list the nodes: kubetide status"));
    }
    nodes.retain(|node| wanted.is_empty() || wanted.contains(&node.name));
    if nodes.is_empty() {
        Err(problem!(NotFound, "the cluster has no Linux node"))
    } else {
        Ok(nodes)
    }
}

fn text(outcomes: &Outcomes) -> String {
    let row = |first: &str, cells: [&str; 6]| {
        Vec::from_iter([first].into_iter().chain(cells).map(String::from))
    };
    let mut rows = vec![row("node", Check::ALL.map(Check::name))];
    rows[0].iter_mut().for_each(|heading| heading.make_ascii_uppercase());
    let mut failures = String::new();
    for (node, checks) in outcomes {
        let cell = |check| match checks.get(&check) {
            Some(Ok(())) => "ok",
            Some(Err(_)) => "FAILED",
            None => "-",
        };
        rows.push(row(node.as_str(), Check::ALL.map(cell)));
        let errors =
            checks.iter().filter_map(|(check, outcome)| Some((check, outcome.as_ref().err()?)));
        failures.extend(errors.map(|(check, error)| {
            report::wrap("  ", &format!("{node}, {}: {error}", check.name()))
        }));
    }
    let conclusion = match (failures.is_empty(), outcomes.len()) {
        (false, _) => format!("Failed:\n{failures}"),
        (true, 1) => "Everything works that can be checked with one node.".into(),
        (true, _) => "Everything works.".into(),
    };
    format!("{}\n{conclusion}", report::table(&rows, "  "))
}

fn json_of(outcomes: &Outcomes) -> serde_json::Value {
    let checks = outcomes.iter().flat_map(|(node, checks)| {
        checks.iter().map(move |(check, outcome)| json!({"node": node, "check": check.name(), "ok": outcome.is_ok(), "error": outcome.as_ref().err()}))
    });
    json!({"dryRun": false, "changed": false, "rebootRequired": false, "checks": Vec::from_iter(checks)})
}
