//! `kubetide init phase`.

use std::path::PathBuf;

use kubetide_core::codec::yaml;
use kubetide_core::engine::Failure;
use kubetide_core::kube::paths;
use kubetide_core::plan::Plan;
use kubetide_core::planner::init::Init;
use kubetide_core::planner::init::phase::{self, PhaseFacts};
use kubetide_core::planner::setup::phase::Phase;
use kubetide_core::planner::token::JoinCommand;
use kubetide_core::problem;
use kubetide_drivers::machine;
use serde_json::json;

use super::init;
use super::init_result::{key_lines, token_lines};
use super::input;
use crate::engine::Operation;
use crate::execute::Executor;
use crate::observe;
use crate::observe::this_node::FirstManifests;
use crate::output::{self, Progress, report};

#[derive(clap::Args)]
#[group(id = "phase")]
pub struct Args {
    /// An admin kubeconfig [default: /etc/kubernetes/admin.conf]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Where to write the kubeconfigs
    #[arg(long, value_name = "DIR", default_value = paths::KUBERNETES_DIR)]
    kubeconfig_dir: PathBuf,
    /// Print the objects, and install nothing
    #[arg(long)]
    print_manifest: bool,
    #[command(flatten)]
    init: init::Args,
}

pub async fn run(phase: Phase, args: Args, progress: &Progress) -> Result<(), Failure> {
    // Scripts read the key from the whole of that phase's output.
    if phase.0 != "upload-certs" {
        progress.narrate_as_kubeadm(args.init.host.output);
    }
    let (mut defaults, kubelet_version) = input::host_defaults().await;
    let only_makes_keys = phase.only_makes_keys();
    if only_makes_keys {
        defaults = defaults.with_any_version();
    }
    if !["preflight", "kubelet-start", "mark-control-plane"].contains(&phase.0) {
        defaults = defaults.with_any_runtime();
    }
    if !phase::needs_address(phase) {
        defaults = defaults.with_any_address();
    }
    let mut init = args.init.resolve(&defaults, progress)?;
    phase::select(phase, &mut init.config);
    if let Some(reason) = why_noop(phase, &init) {
        progress.warn(&format!("{phase} does nothing: {reason}"));
    }
    if phase.includes("certs/apiserver-kubelet-client") {
        observe::init::follow_running_cluster(&mut init.config.cluster).await;
    }
    if args.print_manifest {
        return print_objects(&init).await;
    }
    let mode = args.init.mode(&init);
    // Anyone may make keys in a directory of their own.
    let _lock = match only_makes_keys && !machine::is_root() {
        true => None,
        false => input::claim_host("init", mode, &init.config.node.ignore_preflight_errors)?,
    };
    let (plan, found) = (Plan::skipping(&init.config.skip_phases), FirstManifests::default());
    let (init, dir) = (&init, &args.kubeconfig_dir);
    let observe = async |executor: &Executor<'_>| {
        let stored = executor.stored_for(phase);
        let mut setup =
            observe::init::for_phase(phase, init, stored, dir, &kubelet_version).await?;
        if ["etcd", "control-plane"].contains(&phase.group()) {
            setup.existing = found.observe(&init.config.node.cri_socket, executor).await?;
        }
        let mut cluster = None;
        if phase::needs_cluster(phase) && why_noop(phase, init).is_none() {
            let kubeconfig = args.kubeconfig.as_deref();
            let live = observe::init::live_cluster(init, kubeconfig, &setup, progress).await?;
            if !plan.skips("mark-control-plane") {
                setup.node = observe::node(&live.api, &init.config.node.name).await;
            }
            cluster = Some(live);
        }
        Ok(PhaseFacts { setup, cluster })
    };
    let operation = Operation {
        rollback: Some(&|facts: &PhaseFacts| facts.setup.rollback()),
        has_preflight: true,
        ignored_checks: &init.config.node.ignore_preflight_errors,
        timeouts: init.config.timeouts.clone(),
        keeps_journal: false,
        ..Operation::new(mode, progress)
    };
    let outcome = operation.run(observe, |facts| phase::plan(phase, init, dir, facts)).await?;

    let (mut text, mut fields) = (report::phase_done(phase, &outcome), json!({}));
    if !plan.skips("bootstrap-token") && !args.init.skip_token_print {
        text = token_lines(&init.secrets);
        fields["tokens"] = json!(init.secrets.tokens);
    } else if !plan.skips("upload-certs")
        && init.upload_certs
        && !args.init.skip_certificate_key_print
    {
        text = key_lines(&init.secrets);
        fields["certificateKey"] = json!(init.secrets.certificate_key);
    } else if !plan.skips("show-join-command") {
        text = join_command(init, &outcome.facts, args.init.skip_token_print)?;
        fields["joinCommand"] = text.clone().into();
    }
    report::print(&outcome, args.init.host.output, progress, &text, fields)
}

fn why_noop(phase: Phase, init: &Init) -> Option<&'static str> {
    let cluster = &init.config.cluster;
    match phase.0 {
        "upload-certs" if !init.upload_certs => Some("--upload-certs is not given"),
        "addon" if cluster.dns.disabled && cluster.proxy_disabled => Some("both are disabled"),
        name if name.contains("etcd") && cluster.etcd.local().is_none() => Some("etcd is external"),
        _ => None,
    }
}

async fn print_objects(init: &Init) -> Result<(), Failure> {
    let plan = Plan::skipping(&init.config.skip_phases);
    let groups = init.objects(&machine::profile().await, "").map_err(Failure::usage)?;
    let addons =
        groups.iter().filter(|(phase, ..)| phase.starts_with("addon") && !plan.skips(phase));
    let objects = addons.flat_map(|(.., objects)| objects);
    let text: String = objects.map(|it| format!("---\n{}", yaml::to_string(it.value()))).collect();
    output::print_data(&text)
}

/// Only a token that the configuration names can be shown, since this phase creates none.
fn join_command(init: &Init, facts: &PhaseFacts, hides_token: bool) -> Result<String, Failure> {
    let (config, pins) = (&init.config, facts.setup.membership.ca.clone());
    if pins.is_empty() {
        let dir = config.cluster.certificates_dir.display();
        let problem = problem!(NotFound, "there is no CA in {dir}");
        return Err(Failure::refused(problem.next("run this on a control plane")));
    }
    let token = config.tokens.first().and_then(|spec| spec.token.clone()).filter(|_| !hides_token);
    Ok(JoinCommand { endpoint: config.cluster.outside_endpoint(config.api), token, pins }
        .for_worker())
}
