//! Which versions may follow which.

use crate::config::UpgradeConfig;
use crate::kube::KubernetesVersion;
use crate::kube::releases::{NEWEST_MINOR, OLDEST_MINOR};
use crate::{Problem, problem};

/// The rules that nothing overrides.
pub fn check(from: &KubernetesVersion, to: &KubernetesVersion) -> Result<(), Problem> {
    if to.major() != 1 || !(OLDEST_MINOR..=NEWEST_MINOR).contains(&to.minor()) {
        let next = match to.major() == 1 && to.minor() < OLDEST_MINOR {
            true => "use the kubeadm of that release",
            false => "use a newer kubetide",
        };
        return Err(problem!(Unsupported, "this kubetide does not know Kubernetes {to}")
            .detail(format!("it upgrades to versions 1.{OLDEST_MINOR} to 1.{NEWEST_MINOR}"))
            .next(next));
    }
    if from.minor().abs_diff(to.minor()) > 1 {
        let step = if from < to { from.minor() + 1 } else { from.minor() - 1 };
        return Err(problem!(VersionSkew, "{to} is more than one minor release from {from}")
            .next(format!("bring every control plane to 1.{step} first")));
    }
    Ok(())
}

/// What `--force` overrides.
pub fn risks(
    from: &KubernetesVersion,
    to: &KubernetesVersion,
    config: &UpgradeConfig,
) -> Vec<Problem> {
    let mut risks = Vec::new();
    if to.minor() < from.minor() {
        let problem = problem!(VersionSkew, "{to} is an older minor release than {from}")
            .detail("Kubernetes does not promise to read what a newer release has stored");
        risks.push(problem.next(format!("restore a backup from before the upgrade; to go on regardless: kubetide upgrade apply {to} --force")));
    }
    // Vendors mark their builds in the same place, and those are releases.
    let text = to.to_string();
    let stage = text.split_once('-').map_or("", |(_, rest)| rest);
    let flag = match stage.split('.').next() {
        _ if config.allow_experimental || from == to => None,
        Some("alpha" | "beta") => Some("--allow-experimental-upgrades"),
        Some("rc") if !config.allow_release_candidates => {
            Some("--allow-release-candidate-upgrades")
        }
        _ => None,
    };
    risks.extend(
        flag.map(|flag| {
            problem!(Unsupported, "{to} is a pre-release").next(format!("pass {flag}"))
        }),
    );
    risks
}
