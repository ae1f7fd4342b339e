//! The files from which the kubelet starts.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde_json::json;

use super::{HostProfile, RenderedFile, command_line, images};
use crate::Problem;
use crate::codec::patch::{Patches, Target};
use crate::codec::yaml;
use crate::config::{Arg, ClusterConfig, ComponentConfig, NodeRegistration};
use crate::kube::paths;

const START: &str = "KUBELET_KUBEADM_ARGS=\"";
pub const CRI_SOCKET_ANNOTATION: &str = "kubeadm.alpha.kubernetes.io/cri-socket";

/// The cluster's configuration as one node runs it.
pub fn for_node(
    shared: &ComponentConfig,
    host: &HostProfile,
    patches: &Patches,
) -> Result<ComponentConfig, Problem> {
    let mut document = shared.document.clone();
    // /etc/resolv.conf then names a resolver on the host's loopback, which pods cannot reach.
    if host.systemd_resolved && document["resolvConf"].is_null() {
        document["resolvConf"] = json!("/run/systemd/resolve/resolv.conf");
    }
    let document = patches.apply(Target::KubeletConfiguration, document)?;
    Ok(ComponentConfig { document, ..shared.clone() })
}

/// `kubelet` is what [`for_node`] gives.
pub fn files(
    cluster: &ClusterConfig,
    kubelet: &ComponentConfig,
    node: &NodeRegistration,
    is_control_plane: bool,
    host: &HostProfile,
) -> Vec<RenderedFile> {
    let file = |path: &str, contents| RenderedFile { path: path.into(), mode: 0o644, contents };
    let mut files = vec![file(paths::KUBELET_FLAGS, flags(cluster, node, is_control_plane, host))];
    let mut config = kubelet.document.clone();
    if cluster.release().instance_config {
        let socket = json!(node.cri_socket);
        let instance = format!("containerRuntimeEndpoint: {socket}\n");
        files.push(file(paths::KUBELET_INSTANCE_CONFIG, instance));
        config["containerRuntimeEndpoint"] = socket;
    }
    files.push(file(paths::KUBELET_CONFIG, yaml::to_string(&config)));
    files
}

fn flags(
    cluster: &ClusterConfig,
    node: &NodeRegistration,
    is_control_plane: bool,
    host: &HostProfile,
) -> String {
    let release = cluster.release();
    let mut args = Vec::new();
    if !release.instance_config {
        args.push(Arg::new("container-runtime-endpoint", &node.cri_socket));
    }
    if release.pod_infra_flag {
        args.push(Arg::new("pod-infra-container-image", images::pause(cluster)));
    }
    if !node.name.as_str().eq_ignore_ascii_case(host.hostname.trim()) {
        args.push(Arg::new("hostname-override", &node.name));
    }
    // A control plane is tainted through the API, together with its labels.
    if !is_control_plane && !node.taints.is_empty() {
        let taints: Vec<_> = node.taints.iter().map(ToString::to_string).collect();
        args.push(Arg::new("register-with-taints", taints.join(",")));
    }
    let words = command_line(cluster, args, &node.kubelet_extra_args);
    format!("{START}{}\"\n", Vec::from_iter(words.iter().map(|word| quoted(word))).join(" "))
}

/// systemd reads the text twice: as a quoted variable, then as the words of a command line.
fn quoted(word: &str) -> String {
    escape(&escape(word, "\\\"' "), "\\\"$`")
}

fn escape(text: &str, special: &str) -> String {
    text.chars().flat_map(|c| special.contains(c).then_some('\\').into_iter().chain([c])).collect()
}

/// The flags file with `--node-ip` added, or `None` if it is not as kubeadm writes it.
pub fn with_node_ip(flags_file: &str, address: IpAddr) -> Option<String> {
    flags_file
        .contains(START)
        .then(|| flags_file.replacen(START, &format!("{START}--node-ip={address} "), 1))
}

/// The flags file without the arguments in `old`, and with those in `new` in place of any of their
/// names. `None` if it is not as kubeadm writes it.
pub fn with_args(flags_file: &str, old: &[Arg], new: &[Arg]) -> Option<String> {
    let (head, rest) = flags_file.split_once(START)?;
    let line = rest.lines().next()?;
    let mut words = Vec::<String>::new();
    for part in line.trim_end().strip_suffix('"')?.split(' ') {
        // Escaped twice, a backslash before a space is two, and one of the value's own is four.
        let continues =
            |word: &&mut String| (word.len() - word.trim_end_matches('\\').len()) % 4 == 2;
        match words.last_mut().filter(continues) {
            Some(word) => *word += &format!(" {part}"),
            None => words.extend((!part.is_empty()).then(|| part.to_owned())),
        }
    }
    let added =
        Vec::from_iter(new.iter().map(|arg| quoted(&format!("--{}={}", arg.name, arg.value))));
    let is_replaced = |word: &String| {
        old.iter().chain(new).any(|arg| word.split('=').next() == Some(&format!("--{}", arg.name)))
    };
    if words.iter().filter(|word| is_replaced(word)).eq(&added) {
        return Some(flags_file.into());
    }
    words.retain(|word| !is_replaced(word));
    Some(format!("{head}{START}{}\"{}", [words, added].concat().join(" "), &rest[line.len()..]))
}

/// `None` if the configuration turns the endpoint off.
pub fn health_url(kubelet: &ComponentConfig) -> Option<String> {
    let port = kubelet.document["healthzPort"].as_u64().unwrap_or(10248);
    let port = u16::try_from(port).ok().filter(|&port| port != 0)?;
    let address = (kubelet.document["healthzBindAddress"].as_str())
        .and_then(|text| text.parse::<IpAddr>().ok())
        .filter(|address| !address.is_unspecified())
        .unwrap_or(Ipv4Addr::LOCALHOST.into());
    Some(format!("http://{}/healthz", SocketAddr::new(address, port)))
}

/// The same for a configuration file's text, or `None` if that cannot be read.
pub fn health_url_in(text: &str) -> Option<String> {
    health_url(&ComponentConfig::from_stored(text).ok()?)
}

/// What kubeadm expects to find on the Node.
pub fn node_annotations(
    cluster: &ClusterConfig,
    node: &NodeRegistration,
) -> BTreeMap<String, String> {
    let socket = (CRI_SOCKET_ANNOTATION.to_owned(), node.cri_socket.to_string());
    BTreeMap::from_iter((!cluster.release().instance_config).then_some(socket))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_are_added_and_taken_away_whatever_they_hold() {
        let (file, odd) = (
            "# mine\nKUBELET_KUBEADM_ARGS=\"--v=1 --node-ip=10.0.0.1\"\n",
            [Arg::new("a", "x y\\"), Arg::new("b", "\" $z")],
        );
        let edited = with_args(file, &[], &odd).unwrap();
        assert_eq!(with_args(&edited, &odd, &odd).unwrap(), edited);
        assert_eq!(with_args(&edited, &odd[..1], &[]), with_args(file, &[], &odd[1..]));
        assert_eq!(with_args(&edited, &odd, &[]).unwrap(), file);
        assert!(
            with_args(file, &[], &[Arg::new("v", 2)])
                .unwrap()
                .contains("=\"--node-ip=10.0.0.1 --v=2\"")
        );
    }
}
