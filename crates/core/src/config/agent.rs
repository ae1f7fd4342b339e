//! The settings that kubeadm has no field for: the document `kind: Cluster`, and its flags.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};

use super::compact;
use super::document::{Document, Field};
use super::file::{ConfigFile, Kind, OWN_API};
use crate::codec::duration;
use crate::codec::text::keywords;
use crate::{Problem, problem};

/// The address then outlasts an etcd election, which stalls renewals for up to 2.1 s.
pub const DEFAULT_LEASE: Duration = Duration::from_millis(3400);
/// A lifetime is in whole seconds, and must outlast the renewal interval.
pub const SHORTEST_LEASE: Duration = Duration::from_millis(2400);

pub(super) const APPLY_FIELDS: [&str; 9] = [
    "files",
    "ssh",
    "hosts",
    "manifests",
    "installKubelet",
    "bundle",
    "mirror",
    "registries",
    "images",
];
const LONGEST_LEASE: Duration = Duration::from_mins(5);
/// A kubelet renews its Lease every ten seconds, so a shorter silence proves nothing.
const MIN_REMOVE_DEAD_AFTER: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AgentConfig {
    pub floating: Option<FloatingAddress>,
    pub local_endpoint: bool,
    pub remove_dead_after: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FloatingAddress {
    pub address: IpAddr,
    pub mode: FloatingMode,
    /// In mode `announce`. Unset, it is the interface whose subnet has the address.
    pub interface: Option<String>,
    pub hook: Option<PathBuf>,
    pub lease_duration: Duration,
}

keywords!(FloatingMode {
    /// The Lease's holder binds the address, and announces it by ARP or NDP.
    Announce = "announce",
    /// Every ready control plane binds it on `lo`, and a provider routes it to one of them.
    Routed = "routed",
} else "is neither announce nor routed");

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AgentFlags {
    pub vip: Option<IpAddr>,
    pub vip_mode: Option<FloatingMode>,
    pub vip_interface: Option<String>,
    pub vip_hook: Option<PathBuf>,
    pub vip_lease_duration: Option<Duration>,
    pub local_endpoint: Option<bool>,
    pub remove_dead_after: Option<Duration>,
}

impl AgentConfig {
    /// Whether there is anything for an agent to do.
    pub fn is_wanted(&self) -> bool {
        *self != Self::default()
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.floating.as_ref().map(|floating| floating.address)
    }

    /// Whether the agents can move API clients off a control plane before it stops.
    pub fn moves_clients(&self) -> bool {
        self.floating.is_some() || self.local_endpoint
    }

    pub fn lease_duration(&self) -> Duration {
        self.floating.as_ref().map_or(DEFAULT_LEASE, |floating| floating.lease_duration)
    }

    /// These settings, changed by the flags that were given. An empty value clears a setting.
    pub fn with(&self, flags: &AgentFlags) -> Result<Self, Problem> {
        let mut document = Document::default();
        document.value = self.to_document();
        flags.lay_over(&mut document);
        read(&document.root())
    }

    pub fn from_stored(origin: &str, text: &str) -> Result<Self, Problem> {
        let file = ConfigFile::parse_leniently(origin, text.as_bytes())?;
        file.require(&[Kind::Own])?;
        read(&file.document(Kind::Own).root())
    }

    pub fn to_document(&self) -> Value {
        let floating = self.floating.as_ref().map(|floating| {
            compact(json!({
                "address": floating.address,
                "mode": floating.mode,
                "interface": floating.interface,
                "hook": floating.hook.as_ref().map(|hook| hook.to_string_lossy()),
                "leaseDuration": duration::format(floating.lease_duration),
            }))
        });
        compact(json!({
            "apiVersion": OWN_API,
            "kind": Kind::Own.name(),
            "floatingAddress": floating,
            "localEndpoint": self.local_endpoint.then_some(true),
            "removeDeadAfter": self.remove_dead_after.map(duration::format),
        }))
    }
}

impl AgentFlags {
    pub(super) fn lay_over(&self, document: &mut Document) {
        let hook = self.vip_hook.as_ref().map(|hook| hook.to_string_lossy());
        let (lease, dead) = (self.vip_lease_duration, self.remove_dead_after);
        for (pointer, flag, value) in [
            ("/floatingAddress/address", "--vip", json!(self.vip)),
            ("/floatingAddress/mode", "--vip-mode", json!(self.vip_mode)),
            ("/floatingAddress/interface", "--vip-interface", json!(self.vip_interface)),
            ("/floatingAddress/hook", "--vip-hook", json!(hook)),
            (
                "/floatingAddress/leaseDuration",
                "--vip-lease-duration",
                json!(lease.map(duration::format)),
            ),
            ("/localEndpoint", "--local-endpoint", json!(self.local_endpoint)),
            ("/removeDeadAfter", "--remove-dead-after", json!(dead.map(duration::format))),
        ] {
            if !value.is_null()
                || document.value.pointer(pointer).is_none() && !document.is_from_file()
            {
                document.set(pointer, flag, value);
            }
        }
        // `set` takes false for a flag that was not given.
        if self.local_endpoint == Some(false) {
            document.value["localEndpoint"] = false.into();
        }
    }
}

pub(super) fn read(root: &Field) -> Result<AgentConfig, Problem> {
    let for_apply = APPLY_FIELDS.map(|name| root.get(name));
    if let Some(field) = for_apply.iter().find(|field| field.is_set()) {
        return Err(field.problem("is only for `kubetide apply`"));
    }
    let (floating, dead) = (root.get("floatingAddress"), root.get("removeDeadAfter"));
    let remove_dead_after = dead.duration()?.filter(|after| !after.is_zero());
    if remove_dead_after.is_some_and(|after| after < MIN_REMOVE_DEAD_AFTER) {
        let shortest = duration::format(MIN_REMOVE_DEAD_AFTER);
        return Err(dead.problem(format!("must be at least {shortest}, or 0 for never")));
    }
    let floating = floating.is_set().then(|| read_floating(&floating)).transpose()?;
    Ok(AgentConfig {
        floating,
        local_endpoint: root.get("localEndpoint").is_true(),
        remove_dead_after,
    })
}

fn read_floating(field: &Field) -> Result<FloatingAddress, Problem> {
    let [address, mode, interface, hook, lease] =
        ["address", "mode", "interface", "hook", "leaseDuration"].map(|name| field.get(name));
    let floating = FloatingAddress {
        address: address.read(parse_address)?.ok_or_else(|| address.problem("is required"))?,
        mode: mode.parse()?.unwrap_or(FloatingMode::Announce),
        interface: interface.text().map(str::to_owned),
        hook: hook.absolute_path()?,
        lease_duration: lease.duration()?.unwrap_or(DEFAULT_LEASE),
    };
    if !(SHORTEST_LEASE..=LONGEST_LEASE).contains(&floating.lease_duration) {
        let [shortest, longest] = [SHORTEST_LEASE, LONGEST_LEASE].map(duration::format);
        return Err(lease.problem(format!("must be from {shortest} to {longest}")));
    }
    match floating.mode {
        FloatingMode::Announce if floating.hook.is_some() => {
            Err(hook.problem("is only for the mode routed"))
        }
        FloatingMode::Routed if floating.interface.is_some() => {
            Err(interface.problem("is only for the mode announce; routed binds on lo"))
        }
        _ => Ok(floating),
    }
}

fn parse_address(text: &str) -> Result<IpAddr, Problem> {
    let address: IpAddr = text.parse().map_err(|_| {
        problem!(Usage, "{text:?} is not an IP address; write it with no port or prefix")
    })?;
    let is_special = match address {
        IpAddr::V4(v4) => v4.is_broadcast() || v4.is_link_local(),
        IpAddr::V6(v6) => v6.is_unicast_link_local() || v6.to_ipv4_mapped().is_some(),
    };
    if is_special || address.is_unspecified() || address.is_loopback() || address.is_multicast() {
        return Err(problem!(Usage, "{address} is not a routable unicast address"));
    }
    Ok(address)
}

impl serde::Serialize for AgentConfig {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_document().serialize(serializer)
    }
}

impl<'de> serde::Deserialize<'de> for AgentConfig {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let text = Value::deserialize(input)?.to_string();
        Self::from_stored("", &text).map_err(|problem| serde::de::Error::custom(problem.summary))
    }
}
