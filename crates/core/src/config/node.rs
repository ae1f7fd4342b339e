//! Reads the parts that init, join and reset have in common.

use std::net::{IpAddr, SocketAddr};

use super::document::Field;
use super::{
    Arg, DEFAULT_BIND_PORT, HostDefaults, NodeRegistration, PatchDir, PullPolicy, Taint, Timeouts,
};
use crate::kube::{CriSocket, NodeName, is_dns_name};
use crate::{Problem, problem};

/// Takes the flags about a node that are allowed beside `--config`.
pub(super) fn read_node(
    node: &Field,
    name_flag: Option<&NodeName>,
    ignore_flag: &[String],
    is_control_plane: bool,
    host: &HostDefaults,
) -> Result<NodeRegistration, Problem> {
    let kubelet_extra_args = read_kubelet_args(&node.get("kubeletExtraArgs"))?;
    let taints = node.get("taints");
    let taints = match taints.is_set() {
        true => taints.items().iter().map(read_taint).collect::<Result<_, _>>()?,
        false => Vec::from_iter(is_control_plane.then(Taint::control_plane)),
    };
    Ok(NodeRegistration {
        name: read_name(node, name_flag, &kubelet_extra_args, host)?,
        cri_socket: node.get("criSocket").parse()?.map_or_else(|| detected_socket(host), Ok)?,
        taints,
        kubelet_extra_args,
        ignore_preflight_errors: ignored_checks(&node.get("ignorePreflightErrors"), ignore_flag)?,
        image_pull_policy: node.get("imagePullPolicy").parse()?.unwrap_or(PullPolicy::IfNotPresent),
        image_pull_serial: node.get("imagePullSerial").value.as_bool().unwrap_or(true),
    })
}

/// The kubelet registers under its `--hostname-override`, so everything else must use that name.
fn read_name(
    node: &Field,
    flag: Option<&NodeName>,
    kubelet_args: &[Arg],
    host: &HostDefaults,
) -> Result<NodeName, Problem> {
    let args = node.get("kubeletExtraArgs");
    let forced = Arg::last(kubelet_args, "hostname-override").filter(|name| !name.is_empty());
    let forced = forced.map(str::parse::<NodeName>).transpose().map_err(|p| args.locate(p))?;
    match (flag.cloned().or(node.get("name").parse()?), forced) {
        (Some(name), Some(forced)) if name != forced => {
            Err(args
                .problem(format!("hostname-override is {forced}, but the node's name is {name}")))
        }
        (Some(name), _) | (None, Some(name)) => Ok(name),
        (None, None) => host.hostname.parse().map_err(|problem: Problem| {
            problem.next("change the host's name, or name the node with --node-name")
        }),
    }
}

fn detected_socket(host: &HostDefaults) -> Result<CriSocket, Problem> {
    match host.cri_sockets.as_slice() {
        [] => Ok(CriSocket::containerd()),
        [only] => Ok(only.clone()),
        several => Err(problem!(Usage, "this host has more than one container runtime")
            .details(several.iter().map(CriSocket::to_string))
            .next("choose one with --cri-socket or nodeRegistration.criSocket")),
    }
}

pub(super) fn is_label(key: &str, value: &str) -> bool {
    let is_word = |text: &str| {
        text.len() <= 63
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
            && text.trim_matches(['-', '_', '.']) == text
    };
    let (prefix, name) = key.split_once('/').map_or((None, key), |(p, n)| (Some(p), n));
    !name.is_empty() && is_word(name) && is_word(value) && prefix.is_none_or(is_dns_name)
}

pub(super) fn read_taint(taint: &Field) -> Result<Taint, Problem> {
    let (key, value) = (taint.get("key").required_text()?, taint.get("value").text_or(""));
    taint.ensure(is_label(&key, &value), "a taint's key and value follow the rules for labels")?;
    let time_added = taint.get("timeAdded").time()?;
    Ok(Taint { key, value, effect: taint.get("effect").required()?, time_added })
}

/// From either form: v1beta3's map, in the order of its names, or v1beta4's list.
pub(super) fn read_args(args: &Field) -> Result<Vec<Arg>, Problem> {
    let mut read: Vec<_> =
        args.entries().iter().map(|(name, value)| Arg::new(*name, value.text_or(""))).collect();
    read.sort();
    for arg in args.items() {
        read.push(Arg::new(arg.get("name").required_text()?, arg.get("value").text_or("")));
    }
    let are_bare = read.iter().all(|arg| !arg.name.is_empty() && !arg.name.starts_with('-'));
    args.ensure(are_bare, "write each argument's name without its leading dashes")?;
    let are_words = read.iter().all(|arg| arg.name.chars().all(|c| c.is_ascii_graphic()));
    args.ensure(are_words, "an argument's name must be one word in ASCII")?;
    Ok(read)
}

pub(super) fn read_kubelet_args(field: &Field) -> Result<Vec<Arg>, Problem> {
    let args = read_args(field)?;
    let is_plain = |text: &str| !text.contains(char::is_control);
    let are_plain = args.iter().all(|arg| is_plain(&arg.name) && is_plain(&arg.value));
    field.ensure(are_plain, "a kubelet argument cannot hold a line break or control character")?;
    Ok(args)
}

pub(super) fn ignored_checks(field: &Field, flag: &[String]) -> Result<Vec<String>, Problem> {
    let names = field.texts().into_iter().chain(flag.iter().cloned());
    let mut names: Vec<_> =
        names.map(|name| name.trim().to_lowercase()).filter(|name| !name.is_empty()).collect();
    names.sort();
    names.dedup();
    if names.len() > 1 && names.iter().any(|name| name == "all") {
        return Err(problem!(
            Usage,
            "the ignored preflight errors combine 'all' with individual checks"
        )
        .next("keep either 'all' or the names, in --ignore-preflight-errors and the file"));
    }
    Ok(names)
}

/// The flag replaces the file's list.
pub(super) fn skipped_phases(root: &Field, flag: &[String]) -> Vec<String> {
    let flag: Vec<_> = flag.iter().filter(|phase| !phase.is_empty()).cloned().collect();
    if flag.is_empty() { root.get("skipPhases").texts() } else { flag }
}

pub(super) fn read_api_endpoint(field: &Field, host: &HostDefaults) -> Result<SocketAddr, Problem> {
    let (address_field, port_field) = (field.get("advertiseAddress"), field.get("bindPort"));
    let given = address_field.read(|text| {
        text.parse::<IpAddr>().map_err(|_| problem!(InvalidConfig, "{text:?} is not an IP address"))
    })?;
    // A wildcard asks for the default address, of its own family if the host has one.
    let of_family = host.default_ipv6_address.filter(|_| given.is_some_and(|it| it.is_ipv6()));
    let default = of_family.or(host.default_address);
    let address =
        given.filter(|address| !address.is_unspecified()).or(default).ok_or_else(|| {
            problem!(Usage, "this host has no default route to take the API server's address from")
                .next("set --apiserver-advertise-address or localAPIEndpoint.advertiseAddress")
        })?;
    let is_link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    if address.is_loopback() || address.is_multicast() || is_link_local {
        return Err(address_field.problem(format!("other nodes cannot reach {address}")));
    }
    let port = match port_field.value.as_i64() {
        None | Some(0) => DEFAULT_BIND_PORT,
        Some(port) => port.try_into().map_err(|_| port_field.problem("must be from 1 to 65535"))?,
    };
    Ok(SocketAddr::new(address.to_canonical(), port))
}

pub(super) fn read_timeouts(field: &Field) -> Result<Timeouts, Problem> {
    let mut timeouts = Timeouts::default();
    for (name, timeout) in timeouts.by_name() {
        *timeout = field.get(name).duration()?.unwrap_or(*timeout);
    }
    Ok(timeouts)
}

pub(super) fn read_patches(root: &Field) -> PatchDir {
    let path = root.get("patches").get("directory").text().map(Into::into);
    PatchDir { path, ..PatchDir::default() }
}
