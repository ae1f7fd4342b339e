//! Which scenarios run, and in which order.

use anyhow::{Result, ensure};

/// The core tier, which CI runs: every command's main story. Each entry starts a scenario's name.
/// The longest come first, so that no core idles at the end. Any other scenario is in the full tier.
const CORE: &[&str] = &[
    "recovery::a_cluster",                      // backup, recover, restore
    "apply::stall::",                           // apply, destroy, remove of a live node
    "recovery::split_brain::lost_hosts",        // a superseded control plane
    "apply::drift::",                           // adoption, the health gate
    "diagnosis::preflight::",                   // preflight, doctor, status, verify
    "reset::two_clusters::hosts_that_kubetide", // reset
    "upgrade::kubetide_upgrades",               // upgrade plan, diff and apply
    "drop_in::kubespray::",                     // phases, config, kubeconfig, upgrade node
    "floating::adoption::a_lone",               // agent, endpoint, remove of a dead node
    "prepare::one_host::faults",                // bundle, prepare, reset --uninstall
    "maintain::one_host::",                     // maintain, etcd, doctor --fix for NOSPACE
    "demo::",                                   // init, join, failover
    "recovery::damage::",                       // a backup that could not be restored
    "same_as_kubeadm::files",                   // what init makes
    "certificates::",                           // certs
    "beside_kubeadm::a_kubetide_cluster",       // token
    "same_as_kubeadm::help::",                  // every flag of kubeadm's
];

/// These start so many control planes at once, or watch the floating address so closely, that each
/// needs two cores. Two of them on two cores take longer than one after the other, and time out.
const HEAVY: &[&str] = &[
    "apply::jump_host::",
    "apply::life::",
    "apply::upgrade::",
    "control_planes::at_once::",
    "control_planes::quorum::",
    "day_two::keys::an_expired",
    "day_two::keys::the_cas",
    "day_two::moves::three",
    "day_two::reboot::",
    "floating::announce::",
    "floating::bgp::",
    "local_endpoint::nodes",
    "maintain::offsite::",
    "maintain::unattended::",
    "prepare::offline::",
    "soak::",
];

pub(super) fn is_heavy(name: &str) -> bool {
    HEAVY.iter().any(|entry| name.starts_with(entry))
}

/// The scenarios that a run takes, out of `all`. Filters choose from both tiers.
pub(super) fn select<'a>(
    all: &'a [String],
    is_full: bool,
    filters: &[String],
) -> Result<Vec<&'a str>> {
    for entry in CORE {
        let is_used = all.iter().any(|name| name.starts_with(entry));
        ensure!(is_used, "the core tier lists {entry}, and no scenario's name starts so");
    }
    let place = |name: &str| CORE.iter().position(|entry| name.starts_with(entry));
    let is_chosen = |name: &&str| match filters {
        [] => is_full || place(name).is_some(),
        _ => filters.iter().any(|filter| name.contains(filter)),
    };
    let mut chosen = Vec::from_iter(all.iter().map(String::as_str).filter(is_chosen));
    chosen.sort_by_key(|name| place(name));
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_core_runs_in_its_order_and_a_filter_reaches_the_rest() {
        let core = Vec::from_iter(CORE.iter().map(|entry| format!("{entry}x")));
        let mut all = [core.clone(), vec!["guest::x".into()]].concat();
        all.sort();
        assert_eq!(select(&all, false, &[]).unwrap(), core);
        assert_eq!(select(&all, true, &[]).unwrap().len(), core.len() + 1);
        assert_eq!(select(&all, false, &["guest".into()]).unwrap(), ["guest::x"]);
    }

    #[test]
    fn a_renamed_scenario_cannot_drop_out_of_the_core() {
        let all = Vec::from_iter(CORE[1..].iter().map(|entry| format!("{entry}x")));
        assert!(select(&all, false, &[]).unwrap_err().to_string().contains(CORE[0]));
    }
}
