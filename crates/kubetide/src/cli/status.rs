//! `kubetide status`.

use std::io::{IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use kubetide_core::health::status::Status;
use kubetide_core::kube::paths;
use kubetide_core::problem;
use serde_json::Value;
use serde_json::json;

use super::input::AdminArgs;
use super::survey::Survey;
use super::workstation::OptionalFile;
use crate::observe::cluster_view::ClusterObserver;
use crate::output::Progress;
use crate::output::report;
use crate::output::report::Format;
use crate::output::{self, status};
use kubetide_core::engine::Failure;

const PAUSE: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
#[command(mut_arg("file", |it| it.conflicts_with("kubeconfig")))]
pub struct Args {
    /// Keep watching, and show each change
    #[arg(short, long, conflicts_with = "file")]
    watch: bool,
    /// List every worker, however many there are
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    admin: AdminArgs,
    #[command(flatten)]
    cluster: OptionalFile,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

/// The cluster as a control plane sees it, and the hosts that are not where the file says.
async fn of_file(args: &Args, path: &Path, progress: &Progress) -> Result<(), Failure> {
    let survey = Survey::of(path, &args.cluster.ssh, progress).await?;
    let mut words = vec!["status", "--kubeconfig", paths::ADMIN_CONF];
    words.extend(
        [(args.all, "--all"), (args.output == Format::Json, "-ojson")]
            .into_iter()
            .filter(|it| it.0)
            .map(|it| it.1),
    );
    let mut text = survey
        .on_a_control_plane(async |target| survey.capture(target, &words, progress).await)
        .await?;
    let mut document: Value = serde_json::from_str(&text).unwrap_or_default();
    document["absentHosts"] = survey.absent().map(|it| json!(it)).collect();
    text.extend(survey.absent().map(|problem| report::wrap("", &format!("{}.", problem.summary))));
    args.output.print(&text, &document)
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    if let Some(path) = &args.cluster.file {
        return of_file(&args, path, progress).await;
    }
    let observer = ClusterObserver::new(args.admin.find().map_err(Failure::usage)?);
    let mut shown = String::new();
    loop {
        let view = observer.view(None).await;
        let status = Status::of(&view);
        let text = match args.output {
            Format::Text => status::text(&status, view.now, args.all),
            Format::Json if args.watch => json!(status).to_string(),
            Format::Json => format!("{:#}", json!(status)),
        };
        if !args.watch {
            output::print(&text)?;
            if !view.api.is_known() && !view.etcd.is_known() {
                return Err(problem!(ApiDown, "neither the API nor etcd could be read").into());
            }
            return Ok(());
        }
        if text != shown {
            let heading = match (args.output, std::io::stdout().is_terminal()) {
                (Format::Json, _) => String::new(),
                (Format::Text, true) => format!("{CLEAR_SCREEN}Since {:.0}\n\n", view.now),
                (Format::Text, false) => format!("== {:.0}\n", view.now),
            };
            if writeln!(std::io::stdout(), "{heading}{text}").is_err() {
                // The reader has closed the pipe.
                return Ok(());
            }
            shown = text;
        }
        tokio::time::sleep(PAUSE).await;
    }
}
