//! The commands below the `phase` of `init`, `join`, `reset` and `upgrade`, and the flags that each takes.

use clap::parser::ValueSource;
use clap::{ArgMatches, Command};
use kubetide_core::planner::setup::phase::Phase;

/// A phase, what it does, and its flags. Where it has phases below it, it runs as `all`.
pub type Row = (&'static str, &'static str, &'static [&'static str]);

const COMMON: &str = "config dry-run output";
const CERTS: &str = "cert-dir kubernetes-version";
const NAMES: &str = "apiserver-advertise-address apiserver-cert-extra-sans control-plane-endpoint \
                     node-name service-cidr service-dns-domain";
const SERVER: &str = "apiserver-advertise-address apiserver-bind-port control-plane-endpoint";
const KUBECONFIG: &str = "cert-dir kubeconfig-dir kubernetes-version";
const MANIFEST: &str = "cert-dir feature-gates image-repository kubernetes-version patches";
const ADDON: &str = "image-repository kubeconfig kubernetes-version print-manifest";
const DNS: &str = "feature-gates patches service-cidr service-dns-domain";
const UPLOAD: &str = "cri-socket kubeconfig";

#[rustfmt::skip]
pub const INIT: &[Row] = &[
    ("preflight", "Check the host, and pull the images", &["cri-socket ignore-preflight-errors image-repository"]),
    ("certs", "Make the CAs, certificates and keys that are missing", &[CERTS, NAMES]),
    ("certs/ca", "The cluster's CA", &[CERTS]),
    ("certs/apiserver", "The API server's certificate", &[CERTS, NAMES]),
    ("certs/apiserver-kubelet-client", "The API server's client certificate for kubelets", &[CERTS]),
    ("certs/front-proxy-ca", "The CA for extension API servers", &[CERTS]),
    ("certs/front-proxy-client", "The API server's client certificate for extension API servers", &[CERTS]),
    ("certs/etcd-ca", "etcd's CA", &[CERTS]),
    ("certs/etcd-server", "etcd's serving certificate", &[CERTS]),
    ("certs/etcd-peer", "etcd's peer certificate", &[CERTS]),
    ("certs/etcd-healthcheck-client", "The client certificate for etcd health checks", &[CERTS]),
    ("certs/apiserver-etcd-client", "The API server's client certificate for etcd", &[CERTS]),
    ("certs/sa", "The key that signs service accounts' tokens", &[CERTS]),
    ("kubeconfig", "Make the kubeconfigs that are missing", &[KUBECONFIG, SERVER, "node-name"]),
    ("kubeconfig/admin", "admin.conf", &[KUBECONFIG, SERVER]),
    ("kubeconfig/super-admin", "super-admin.conf, which bypasses RBAC", &[KUBECONFIG, SERVER]),
    ("kubeconfig/kubelet", "kubelet.conf", &[KUBECONFIG, SERVER, "node-name"]),
    ("kubeconfig/controller-manager", "controller-manager.conf", &[KUBECONFIG, SERVER]),
    ("kubeconfig/scheduler", "scheduler.conf", &[KUBECONFIG, SERVER]),
    ("etcd", "Write etcd's manifest", &[MANIFEST]),
    ("etcd/local", "For a member on this host", &[MANIFEST]),
    ("control-plane", "Write the control plane's manifests", &[MANIFEST, SERVER, "pod-network-cidr service-cidr"]),
    ("control-plane/apiserver", "The API server's", &[MANIFEST, SERVER, "service-cidr"]),
    ("control-plane/controller-manager", "The controller manager's", &[MANIFEST, "pod-network-cidr"]),
    ("control-plane/scheduler", "The scheduler's", &[MANIFEST]),
    ("kubelet-start", "Write the kubelet's files, and restart it", &["cri-socket image-repository node-name patches"]),
    ("wait-control-plane", "Wait until the kubelet and the control plane are healthy", &[]),
    ("upload-config", "Store the configuration in the cluster", &[UPLOAD]),
    ("upload-config/kubeadm", "The ConfigMap kubeadm-config", &[UPLOAD]),
    ("upload-config/kubelet", "The ConfigMap kubelet-config", &[UPLOAD]),
    ("upload-certs", "Put the CAs into the cluster, encrypted, and print the key", &["certificate-key kubeconfig skip-certificate-key-print upload-certs"]),
    ("mark-control-plane", "Label and taint this host's Node", &["kubeconfig node-name"]),
    ("bootstrap-token", "Create the tokens, cluster-info and the RBAC rules that let nodes join", &["kubeconfig skip-token-print"]),
    ("kubelet-finalize", "Finish the kubelet's credential", &["cert-dir"]),
    ("kubelet-finalize/enable-client-cert-rotation", "Switch kubelet.conf to the certificate that the kubelet renews", &["cert-dir"]),
    ("addon", "Install the add-ons, or bring them up to date", &[ADDON, DNS, SERVER, "pod-network-cidr"]),
    ("addon/coredns", "CoreDNS", &[ADDON, DNS]),
    ("addon/kube-proxy", "kube-proxy", &[ADDON, SERVER, "pod-network-cidr"]),
    ("show-join-command", "Print the command that joins a worker", &["skip-token-print"]),
];

/// Every phase of `join` has to find the cluster, and to know the host's role.
const JOINING: &str = "api_server_endpoint control-plane discovery-file discovery-token \
                       discovery-token-ca-cert-hash discovery-token-unsafe-skip-ca-verification \
                       tls-bootstrap-token token";
const OWN_SERVER: &str = "apiserver-advertise-address apiserver-bind-port node-name";
const MEMBER: &str = "dead-for patches replace-dead";

#[rustfmt::skip]
pub const JOIN: &[Row] = &[
    ("preflight", "Check the host and the cluster, and pull the images", &[JOINING, OWN_SERVER, "certificate-key cri-socket ignore-preflight-errors"]),
    ("control-plane-prepare", "Write a control plane's files", &[JOINING, OWN_SERVER, "certificate-key patches"]),
    ("control-plane-prepare/download-certs", "The keys that all control planes share", &[JOINING, "certificate-key"]),
    ("control-plane-prepare/certs", "Its own certificates", &[JOINING, OWN_SERVER]),
    ("control-plane-prepare/kubeconfig", "Its kubeconfigs", &[JOINING, OWN_SERVER, "certificate-key"]),
    ("control-plane-prepare/control-plane", "Its manifests, except etcd's", &[JOINING, OWN_SERVER, "patches"]),
    ("kubelet-start", "Write the kubelet's files, and restart it", &[JOINING, OWN_SERVER, "cri-socket patches"]),
    ("etcd-join", "Become a voting member of etcd", &[JOINING, OWN_SERVER, MEMBER]),
    ("control-plane-join", "Join the cluster as a control plane", &[JOINING, OWN_SERVER, MEMBER]),
    ("control-plane-join/etcd", "The same as etcd-join", &[JOINING, OWN_SERVER, MEMBER]),
    ("control-plane-join/mark-control-plane", "Label and taint this host's Node", &[JOINING, OWN_SERVER]),
    ("wait-control-plane", "Wait until this control plane is healthy", &[JOINING, OWN_SERVER]),
];

const OVERRIDES: &str = "abandon-etcd destroy-cluster ignore-preflight-errors";

#[rustfmt::skip]
pub const RESET: &[Row] = &[
    ("preflight", "Check that the reset can run, and ask for confirmation", &[OVERRIDES, "force kubeconfig"]),
    ("remove-etcd-member", "Remove this host's member from etcd", &["ignore-preflight-errors kubeconfig"]),
    ("cleanup-node", "Remove the pods, and the cluster's files, interfaces and rules", &[OVERRIDES, "cert-dir cleanup-tmp-dir cri-socket grace-period kubeconfig"]),
];

const UPGRADING: &str = "kubeconfig version";
const SOURCES: &str = "manifest-edits patches";
const CONSENT: &str = "allow-experimental-upgrades allow-release-candidate-upgrades force yes";

#[rustfmt::skip]
pub const UPGRADE_APPLY: &[Row] = &[
    ("preflight", "Check that the upgrade can begin, and pull the images", &[UPGRADING, SOURCES, CONSENT, "etcd-upgrade for-version ignore-preflight-errors"]),
    ("control-plane", "Take a backup, and replace this host's etcd and control plane", &[UPGRADING, SOURCES, CONSENT, "certificate-renewal etcd-upgrade"]),
    ("kubelet-config", "Rewrite the kubelet's files from the cluster's configuration", &[UPGRADING, SOURCES]),
    ("addon", "Upgrade the add-ons, once every API server is upgraded", &[UPGRADING, "patches"]),
    ("addon/coredns", "CoreDNS", &[UPGRADING, "patches"]),
    ("addon/kube-proxy", "kube-proxy", &[UPGRADING, "patches"]),
    ("post-upgrade", "Remove the kubelet's flags that this version has dropped", &[UPGRADING]),
    ("upload-config", "Store the new version in the cluster", &[UPGRADING]),
    ("upload-config/kubeadm", "The ConfigMap kubeadm-config", &[UPGRADING]),
    ("upload-config/kubelet", "The RBAC rules for reading the ConfigMap kubelet-config", &[UPGRADING]),
    ("bootstrap-token", "Create the RBAC rules for joining that this version needs", &[UPGRADING]),
];
/// Those that do not change what the cluster stores.
pub const UPGRADE_NODE: &[Row] = UPGRADE_APPLY.split_at(7).0;

const ALL: &str = "all";
/// kubeadm's other names for these phases.
const ALIASES: [(&str, &str); 4] = [
    ("bootstrap-token", "bootstraptoken"),
    ("cleanup-node", "cleanupnode"),
    ("preflight", "pre-flight"),
    ("upload-config", "uploadconfig"),
];

/// The command `phase`. Each phase knows all the flags of `Args`, and hides those that it refuses.
pub fn tree<Args: clap::Args>(rows: &[Row]) -> Command {
    let leaf = |name, row: &Row| {
        let command = Args::augment_args(Command::new(name)).about(row.1).long_about(None);
        command.mut_args(|arg| {
            let is_taken = takes(row, name_of(&arg));
            let is_hidden = arg.is_hide_set() || !is_taken;
            arg.hide(is_hidden)
        })
    };
    let parent = |name, about| {
        Command::new(name).about(about).subcommand_required(true).arg_required_else_help(true)
    };
    let group = |row: &Row| {
        let below =
            |inner: &Row| Some(leaf(inner.0.strip_prefix(row.0)?.strip_prefix('/')?, inner));
        match Vec::from_iter(rows.iter().filter_map(below)) {
            none if none.is_empty() => leaf(row.0, row),
            leaves => parent(row.0, row.1).subcommand(leaf(ALL, row)).subcommands(leaves),
        }
    };
    let aliases = |row: &Row| ALIASES.into_iter().find(|(name, _)| *name == row.0).map(|it| it.1);
    let groups =
        rows.iter().filter(|row| !row.0.contains('/')).map(|row| group(row).aliases(aliases(row)));
    parent("phase", "Run one phase by itself; each is safe to repeat").subcommands(groups)
}

/// The phase that a command's words name, if any, and its flags.
pub fn chosen<Args: clap::Args, Chosen>(
    rows: &[Row],
    command: &ArgMatches,
    wrap: fn(Phase, Args) -> Chosen,
) -> Result<Option<Chosen>, clap::Error> {
    let Some(mut leaf) = command.subcommand_matches("phase") else { return Ok(None) };
    let mut path = Vec::new();
    while let Some((name, inner)) = leaf.subcommand() {
        path.extend(Some(name).filter(|name| *name != ALL));
        leaf = inner;
    }
    let Some(row) = rows.iter().find(|row| row.0 == path.join("/")) else { return Ok(None) };
    for arg in Args::augment_args(Command::new("")).get_arguments() {
        let is_given = leaf.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
        if is_given && !takes(row, name_of(arg)) {
            let text = format!("the phase {} does not take --{}\n", row.0, name_of(arg));
            return Err(clap::Error::raw(clap::error::ErrorKind::UnknownArgument, text));
        }
    }
    Ok(Some(wrap(Phase(row.0), Args::from_arg_matches(leaf)?)))
}

fn name_of(arg: &clap::Arg) -> &str {
    arg.get_long().unwrap_or(arg.get_id().as_str())
}

fn takes((.., flags): &Row, name: &str) -> bool {
    flags.iter().chain(&[COMMON]).flat_map(|list| list.split_whitespace()).any(|flag| flag == name)
}

#[cfg(test)]
mod tests {
    use kubetide_core::planner::{check_phases, init, join, reset, upgrade};

    use super::*;

    #[test]
    fn each_row_names_a_phase_of_its_planner() {
        for (rows, phases) in [
            (INIT, init::PHASES),
            (JOIN, join::PHASES),
            (RESET, reset::PHASES),
            (UPGRADE_APPLY, upgrade::APPLY_PHASES),
            (UPGRADE_NODE, upgrade::NODE_PHASES),
        ] {
            check_phases(&Vec::from_iter(rows.iter().map(|row| row.0.into())), phases).unwrap();
        }
    }
}
