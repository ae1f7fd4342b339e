//! The flags of `kubetide upgrade`, and how they resolve.

use std::path::PathBuf;

use jiff::Timestamp;
use kubetide_core::config::{
    ManifestEdits, UpgradeCommand, UpgradeConfig, UpgradeFlags, parse_bool,
};
use kubetide_core::engine::Failure;
use kubetide_core::etcd::TwoVoters;
use kubetide_core::kube::KubernetesVersion;
use kubetide_core::planner::upgrade::Upgrade;
use kubetide_core::{Problem, problem};

use crate::binary_name;
use crate::cli::input::{self, without_blanks};
use crate::output::Progress;
use crate::output::report::Format;

#[derive(clap::Args)]
pub struct ApplyArgs {
    /// The version to upgrade to, such as v1.34.3
    pub version: Option<KubernetesVersion>,
    /// Do not ask for confirmation; safety checks still apply
    #[arg(short, long)]
    pub yes: bool,
    /// Do not ask for confirmation, and allow an older minor release, a pre-release, or kubelets outside the version skew policy
    #[arg(short, long)]
    pub force: bool,
    #[command(flatten)]
    pub target: TargetArgs,
    #[command(flatten)]
    pub change: ChangeArgs,
}

#[derive(clap::Args)]
pub struct NodeArgs {
    /// As if the cluster already stored this version
    #[arg(long, hide = true, value_name = "VERSION")]
    pub for_version: Option<KubernetesVersion>,
    #[command(flatten)]
    pub change: ChangeArgs,
}

#[derive(clap::Args)]
pub struct TargetArgs {
    /// Allow an alpha, a beta or a release candidate
    #[arg(long)]
    allow_experimental_upgrades: bool,
    /// Allow a release candidate
    #[arg(long)]
    allow_release_candidate_upgrades: bool,
    /// Print the ClusterConfiguration that the upgrade follows
    #[arg(long)]
    print_config: bool,
}

#[derive(clap::Args)]
pub struct ChangeArgs {
    /// Refuse to restart one of two etcd members, as apply does
    #[arg(long, hide = true)]
    pub keep_quorum: bool,
    /// Renew the certificates of each component that restarts [default: true]
    #[arg(long, value_name = "BOOL", value_parser = switch, default_missing_value = "true", num_args = 0..=1, require_equals = true)]
    pub certificate_renewal: Option<bool>,
    /// Phases to skip
    #[arg(long, value_name = "PHASES", value_delimiter = ',')]
    pub skip_phases: Vec<String>,
    /// Show what would be done, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    pub output: Format,
    #[command(flatten)]
    pub checks: CheckArgs,
    #[command(flatten)]
    pub source: SourceArgs,
}

#[derive(clap::Args, Default)]
pub struct CheckArgs {
    /// Upgrade this host's etcd member too [default: true]
    #[arg(long, value_name = "BOOL", value_parser = switch, default_missing_value = "true", num_args = 0..=1, require_equals = true)]
    etcd_upgrade: Option<bool>,
    /// Checks whose errors are shown as warnings, or "all"
    #[arg(long, value_name = "CHECKS", value_delimiter = ',')]
    ignore_preflight_errors: Vec<String>,
}

/// What the new manifests are made from.
#[derive(clap::Args)]
pub struct SourceArgs {
    /// A file with an UpgradeConfiguration
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The credential for the API [default: admin.conf, or on a worker kubelet.conf]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// A directory of patches; those of init or join are not stored, and have to be given again
    #[arg(long, value_name = "DIR")]
    patches: Option<PathBuf>,
    /// keep or drop what was changed by hand in the manifests [default: refuse, and show it]
    #[arg(long, value_name = "WHAT")]
    manifest_edits: Option<ManifestEdits>,
}

fn switch(text: &str) -> Result<bool, Problem> {
    parse_bool(text).ok_or_else(|| problem!(Usage, "it is neither true nor false"))
}

impl TargetArgs {
    pub fn flags(&self, version: Option<KubernetesVersion>) -> UpgradeFlags {
        UpgradeFlags {
            version,
            allow_experimental: self.allow_experimental_upgrades,
            allow_release_candidates: self.allow_release_candidate_upgrades,
            print_config: self.print_config,
            ..UpgradeFlags::default()
        }
    }
}

impl SourceArgs {
    pub fn resolve(
        &self,
        command: UpgradeCommand,
        flags: UpgradeFlags,
        checks: &CheckArgs,
        progress: &Progress,
    ) -> Result<Upgrade, Failure> {
        let flags = UpgradeFlags {
            patches: self.patches.clone(),
            etcd_upgrade: checks.etcd_upgrade,
            ignore_preflight_errors: without_blanks(&checks.ignore_preflight_errors),
            ..flags
        };
        let file = self.config.as_deref().map(input::config_file).transpose()?;
        let resolved = UpgradeConfig::resolve(command, file.as_ref(), &flags);
        let mut config = input::resolved(resolved, progress)?;
        input::resolved(input::read_patches(&mut config.patches).map(|it| ((), it)), progress)?;
        Ok(Upgrade {
            config,
            leads: command != UpgradeCommand::Node,
            only_checks: false,
            edits: self.manifest_edits.or(binary_name::is_kubeadm().then_some(ManifestEdits::Drop)),
            two_voters: TwoVoters::AcceptPause,
            started: Timestamp::now(),
        })
    }
}
