//! The configuration of `upgrade`.

use super::document::Document;
use super::file::{ConfigFile, Kind};
use super::schema::Shape::{self, Bool, Integer, List, Object, Text};
use super::schema::{PATCHES, TIMEOUTS};
use super::{PatchDir, PullPolicy, Timeouts, node};
use crate::Problem;
use crate::codec::text::keywords;
use crate::kube::KubernetesVersion;

const APPLY: Shape = Object(&[
    ("kubernetesVersion", Text),
    ("allowExperimentalUpgrades", Bool),
    ("allowRCUpgrades", Bool),
    ("certificateRenewal", Bool),
    ("dryRun", Bool),
    ("etcdUpgrade", Bool),
    ("forceUpgrade", Bool),
    ("ignorePreflightErrors", List(&Text)),
    ("imagePullPolicy", Text),
    ("imagePullSerial", Bool),
    ("patches", PATCHES),
    ("printConfig", Bool),
    ("skipPhases", List(&Text)),
]);
const NODE: Shape = Object(&[
    ("certificateRenewal", Bool),
    ("dryRun", Bool),
    ("etcdUpgrade", Bool),
    ("ignorePreflightErrors", List(&Text)),
    ("imagePullPolicy", Text),
    ("imagePullSerial", Bool),
    ("patches", PATCHES),
    ("skipPhases", List(&Text)),
]);
const PLAN: Shape = Object(&[
    ("kubernetesVersion", Text),
    ("allowExperimentalUpgrades", Bool),
    ("allowRCUpgrades", Bool),
    ("dryRun", Bool),
    ("etcdUpgrade", Bool),
    ("ignorePreflightErrors", List(&Text)),
    ("printConfig", Bool),
]);
pub(super) const SHAPE: Shape = Object(&[
    ("apiVersion", Text),
    ("kind", Text),
    ("apply", APPLY),
    ("diff", Object(&[("kubernetesVersion", Text), ("contextLines", Integer)])),
    ("node", NODE),
    ("plan", PLAN),
    ("timeouts", TIMEOUTS),
]);

keywords!(
    /// Each reads the part of an UpgradeConfiguration that has its name.
    UpgradeCommand { Apply = "apply", Diff = "diff", Node = "node", Plan = "plan" }
);

/// What is set here beats the file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UpgradeFlags {
    pub version: Option<KubernetesVersion>,
    pub allow_experimental: bool,
    pub allow_release_candidates: bool,
    pub certificate_renewal: Option<bool>,
    pub etcd_upgrade: Option<bool>,
    pub force: bool,
    pub dry_run: bool,
    pub print_config: bool,
    pub patches: Option<std::path::PathBuf>,
    pub context_lines: Option<usize>,
    pub ignore_preflight_errors: Vec<String>,
    pub skip_phases: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct UpgradeConfig {
    /// Without one, the cluster's stored version is meant.
    pub version: Option<KubernetesVersion>,
    pub allow_experimental: bool,
    pub allow_release_candidates: bool,
    pub renews_certificates: bool,
    pub upgrades_etcd: bool,
    pub force: bool,
    pub dry_run: bool,
    pub print_config: bool,
    pub patches: PatchDir,
    pub context_lines: usize,
    pub ignore_preflight_errors: Vec<String>,
    pub skip_phases: Vec<String>,
    pub image_pull_policy: PullPolicy,
    pub image_pull_serial: bool,
    pub timeouts: Timeouts,
}

impl UpgradeConfig {
    pub fn resolve(
        command: UpgradeCommand,
        file: Option<&ConfigFile>,
        flags: &UpgradeFlags,
    ) -> Result<(Self, Vec<String>), Problem> {
        const CONTEXT_LINES: usize = 3;
        // Scripts from before this kind existed pass the file that `init` had.
        let document = file.map_or_else(Document::default, |file| file.document(Kind::Upgrade));
        let own = document.root().get(command.name());
        let unless_off = |name| own.get(name).value.as_bool().unwrap_or(true);
        let lines = own.get("contextLines");
        let context_lines = match lines.value.as_i64() {
            None | Some(0) => CONTEXT_LINES,
            Some(number) => number.try_into().map_err(|_| lines.problem("must not be negative"))?,
        };
        let mut patches = node::read_patches(&own);
        patches.path = flags.patches.clone().or(patches.path);
        let config = Self {
            version: flags.version.clone().or(own.get("kubernetesVersion").parse()?),
            allow_experimental: flags.allow_experimental
                || own.get("allowExperimentalUpgrades").is_true(),
            allow_release_candidates: flags.allow_release_candidates
                || own.get("allowRCUpgrades").is_true(),
            renews_certificates: (flags.certificate_renewal)
                .unwrap_or(unless_off("certificateRenewal")),
            upgrades_etcd: flags.etcd_upgrade.unwrap_or(unless_off("etcdUpgrade")),
            force: flags.force || own.get("forceUpgrade").is_true(),
            dry_run: flags.dry_run || own.get("dryRun").is_true(),
            print_config: flags.print_config || own.get("printConfig").is_true(),
            patches,
            context_lines: flags.context_lines.unwrap_or(context_lines),
            ignore_preflight_errors: node::ignored_checks(
                &own.get("ignorePreflightErrors"),
                &flags.ignore_preflight_errors,
            )?,
            skip_phases: node::skipped_phases(&own, &flags.skip_phases),
            image_pull_policy: (own.get("imagePullPolicy").parse()?)
                .unwrap_or(PullPolicy::IfNotPresent),
            image_pull_serial: unless_off("imagePullSerial"),
            timeouts: node::read_timeouts(&document.root().get("timeouts"))?,
        };
        Ok((config, file.map(|file| file.warnings(&[Kind::Upgrade])).unwrap_or_default()))
    }
}

keywords!(ManifestEdits { Keep = "keep", Drop = "drop" });
