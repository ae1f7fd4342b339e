//! `kubetide token`.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Subcommand;
use jiff::Timestamp;
use kubetide_core::base::words;
use kubetide_core::engine::Failure;
use kubetide_core::kube::token::{
    BootstrapToken, ListedToken, SECRET_TYPE, TokenId, TokenLifetime, TokenSpec, TokenUsage,
};
use kubetide_core::kube::{ApiAccess, KUBE_SYSTEM, Kind, ObjectRef, percent_encode};
use kubetide_core::planner::token;
use kubetide_core::problem;
use kubetide_drivers::api::Api;
use kubetide_drivers::crypto;
use serde_json::{Value, json};

use super::input::{self, parse_duration, secret};
use crate::binary_name;
use crate::engine::{self, Mode};
use crate::observe::admin;
use crate::observe::join_credentials::{CertificateUpload, join_command};
use crate::output::{self, Progress, report, structured};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// An admin kubeconfig [default: $KUBECONFIG, ~/.kube/config, /etc/kubernetes/admin.conf]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Show what would be done, and change nothing
    #[arg(long, global = true)]
    dry_run: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Create a token, and print it
    Create(CreateArgs),
    /// List the cluster's tokens
    List(structured::Args),
    /// Delete tokens
    Delete {
        /// Whole tokens, or their IDs
        #[arg(required = true, value_name = "TOKEN")]
        tokens: Vec<String>,
    },
    /// Print a random token, without creating it
    Generate,
}

#[derive(clap::Args)]
struct CreateArgs {
    /// The token to create [default: a random one]
    #[arg(conflicts_with = "config")]
    token: Option<String>,
    /// Create the tokens of this kubeadm configuration file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["description", "groups", "ttl", "usages"])]
    config: Option<PathBuf>,
    /// What the token is for
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// The groups that it authenticates as [default: the one that may join nodes]
    #[arg(long, value_delimiter = ',')]
    groups: Option<Vec<String>>,
    /// How long it lasts; 0 is for ever [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    ttl: Option<Duration>,
    /// What it may be used for [default: signing,authentication]
    #[arg(long, value_delimiter = ',')]
    usages: Option<Vec<TokenUsage>>,
    /// Print a whole join command instead of the token
    #[arg(long)]
    print_join_command: bool,
    /// Make that command join a control plane, and upload the CAs for it
    #[arg(long, requires = "print_join_command")]
    control_plane: bool,
    /// The key of that command. Without --control-plane, the CAs must be uploaded under it already
    #[arg(long, value_name = "HEX", requires = "print_join_command")]
    certificate_key: Option<String>,
}

pub async fn run(args: Args, progress: &Progress) -> Result<(), Failure> {
    let kubeconfig = || admin::kubeconfig(args.kubeconfig.as_deref()).map_err(Failure::usage);
    let mode = Mode::new(args.dry_run, true);
    match &args.command {
        Command::Generate => output::print(&crypto::new_token().expose()),
        Command::Create(create_args) => {
            let specs = create_args.specs()?;
            create(create_args, specs, &kubeconfig()?, mode, progress).await
        }
        Command::List(output) => {
            list(&admin::access(&kubeconfig()?).await?, output, progress).await
        }
        Command::Delete { tokens } => {
            let ids = tokens.iter().map(|text| token_id(text)).collect::<Result<_, _>>()?;
            delete(ids, admin::access(&kubeconfig()?).await?, mode, progress).await
        }
    }
}

impl CreateArgs {
    fn specs(&self) -> Result<Vec<TokenSpec>, Failure> {
        if let Some(path) = &self.config {
            return input::config_file(path)?.bootstrap_tokens().map_err(Failure::usage);
        }
        let default = TokenSpec::default();
        let spec = TokenSpec {
            token: secret("the token", self.token.as_deref())?,
            description: self.description.clone(),
            lifetime: self.ttl.map_or(default.lifetime, TokenLifetime::from_ttl),
            usages: self.usages.clone().unwrap_or(default.usages),
            groups: self.groups.as_deref().map_or(default.groups, input::without_blanks),
        };
        spec.validate().map_err(Failure::usage)?;
        Ok(vec![spec])
    }
}

async fn create(
    args: &CreateArgs,
    specs: Vec<TokenSpec>,
    kubeconfig: &Path,
    mode: Mode,
    progress: &Progress,
) -> Result<(), Failure> {
    let mut key = secret("--certificate-key", args.certificate_key.as_deref())?;
    let tokens: Vec<_> = specs
        .into_iter()
        .map(|spec| (spec.token.clone().unwrap_or_else(crypto::new_token), spec))
        .collect();
    let Some((first, _)) = tokens.first() else {
        return Err(Failure::usage(problem!(InvalidConfig, "the configuration lists no token")));
    };
    let command = args.print_join_command.then(|| join_command(kubeconfig, first)).transpose()?;
    let access = admin::access(kubeconfig).await?;
    let mut upload = Vec::new();
    if args.control_plane {
        let certificates =
            CertificateUpload::observe(&access, kubeconfig, key).await.map_err(Failure::refused)?;
        if certificates.invalidates_earlier_key {
            progress.warn("the CAs are uploaded under a new key, so control-plane join commands printed earlier stop working");
        }
        (key, upload) = (Some(certificates.key.clone()), certificates.steps());
    }
    let text = match command {
        Some(command) if key.is_some() => command.for_control_plane(key.as_ref()),
        Some(command) => command.for_worker(),
        None => first.expose(),
    };
    let is_first_round = Cell::new(true);
    let observe = async || {
        let existing = existing(&access, tokens.iter().map(|(token, _)| token.id())).await?;
        if let (true, Some(id)) = (is_first_round.take(), existing.first()) {
            let problem = problem!(Conflict, "a token with the ID {id} exists");
            return Err(Failure::refused(problem.next(format!("kubetide token delete {id}"))));
        }
        Ok(existing)
    };
    let plan = |existing: &BTreeSet<TokenId>| {
        let mut missing = tokens.clone();
        missing.retain(|(token, _)| !existing.contains(token.id()));
        // The upload comes before the token, so a token that exists shows it to be done.
        Ok(token::create(&access, &missing, if missing.is_empty() { &[] } else { &upload }))
    };
    let outcome = engine::run_with(observe, plan, mode, progress).await?;
    report::print(&outcome, report::Format::Text, progress, &text, json!({}))
}

async fn existing(
    access: &ApiAccess,
    ids: impl IntoIterator<Item = &TokenId>,
) -> Result<BTreeSet<TokenId>, Failure> {
    let api = Api::connect(access).await?;
    let mut found = BTreeSet::new();
    for id in ids {
        if api.get(&ObjectRef::system(Kind::Secret, id.secret_name())).await?.is_some() {
            found.insert(id.clone());
        }
    }
    Ok(found)
}

fn token_id(text: &str) -> Result<TokenId, Failure> {
    let from_token = |_| text.parse().map(|token: BootstrapToken| token.id().clone());
    text.parse().or_else(from_token).map_err(Failure::usage)
}

async fn delete(
    ids: BTreeSet<TokenId>,
    access: ApiAccess,
    mode: Mode,
    progress: &Progress,
) -> Result<(), Failure> {
    let observe = async || existing(&access, &ids).await;
    let present = observe().await?;
    let unknown = Vec::from_iter(ids.difference(&present));
    let line = |id| match present.contains(id) {
        true => format!("bootstrap token \"{id}\" deleted\n"),
        false => format!("bootstrap token \"{id}\" does not exist\n"),
    };
    let text: String = ids.iter().map(line).collect();
    let plan = |existing: &_| Ok(token::delete(&access, existing));
    let outcome = engine::run_with(observe, plan, mode, progress).await?;
    report::print(&outcome, report::Format::Text, progress, &text, json!({}))?;
    // kubeadm's callers use the failure to tell whether the token was there.
    if binary_name::is_kubeadm() && !unknown.is_empty() {
        let problem = problem!(NotFound, "there is no bootstrap token {}", words::list(unknown));
        return Err(problem.next("kubetide token list").into());
    }
    Ok(())
}

async fn list(
    access: &ApiAccess,
    output: &structured::Args,
    progress: &Progress,
) -> Result<(), Failure> {
    let secrets = Kind::Secret.collection_path(Some(KUBE_SYSTEM));
    let path =
        format!("{secrets}?fieldSelector={}", percent_encode(&format!("type={SECRET_TYPE}")));
    let mut tokens = Vec::new();
    for secret in Api::connect(access).await?.list(&path).await? {
        match ListedToken::from_secret(&secret) {
            Ok(token) => tokens.push(token),
            Err(problem) => progress.warn(&problem.summary),
        }
    }
    let text = if tokens.is_empty() { String::new() } else { table(&tokens, Timestamp::now()) };
    output.print(&Vec::from_iter(tokens.iter().map(document)), &text, progress)
}

/// In kubeadm's output schema.
fn document(listed: &ListedToken) -> Value {
    let mut document = json!({
        "apiVersion": structured::API_VERSION,
        "kind": "BootstrapToken",
        "token": listed.token.expose(),
        "description": listed.description,
        "expires": listed.expires,
        "usages": listed.usages,
        "groups": listed.groups,
    });
    if let Some(fields) = document.as_object_mut() {
        fields.retain(|_, value| !value.is_null() && *value != json!([]));
    }
    document
}

fn table(tokens: &[ListedToken], now: Timestamp) -> String {
    let or_none = |text: String| {
        if text.is_empty() { "<none>".to_owned() } else { text.replace(char::is_control, " ") }
    };
    let row = |listed: &ListedToken| {
        let ttl = listed.expires.map(|expiry| match expiry.as_second() - now.as_second() {
            ..0 => "<invalid>".to_owned(),
            seconds @ 0..60 => format!("{seconds}s"),
            seconds @ 60..3600 => format!("{}m", seconds / 60),
            seconds @ 3600..86400 => format!("{}h", seconds / 3600),
            seconds => format!("{}d", seconds / 86400),
        });
        [
            listed.token.expose(),
            ttl.unwrap_or("<forever>".into()),
            listed.expires.map_or("<never>".into(), |expiry| expiry.to_string()),
            or_none(listed.usages.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")),
            or_none(listed.description.clone().unwrap_or_default()),
            or_none(listed.groups.join(",")),
        ]
    };
    let heading =
        ["TOKEN", "TTL", "EXPIRES", "USAGES", "DESCRIPTION", "EXTRA GROUPS"].map(String::from);
    report::table(&Vec::from_iter([heading].into_iter().chain(tokens.iter().map(row))), "   ")
}
