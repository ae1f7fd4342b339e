//! Reading CNI configs and libcni's result cache. Only what bears on ownership is kept, so nothing
//! here holds a secret.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::codec::json::items;

pub(super) const DEFAULT_BRIDGE: &str = "cni0";
pub(super) const SANDBOX_ID_LENGTH: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Network {
    pub name: String,
    pub plugins: BTreeSet<String>,
    pub bridge: Option<String>,
    pub subnets: BTreeSet<IpNet>,
    /// host-local's `dataDir`.
    pub lease_root: Option<PathBuf>,
    pub kubeconfig: Option<PathBuf>,
}

impl Network {
    /// From a single config or a list.
    pub fn parse(content: &[u8]) -> Option<Self> {
        let config: Value = serde_json::from_slice(content).ok()?;
        let mut network = Self { name: text(&config["name"])?, ..Self::default() };
        let list = config["plugins"].as_array();
        for plugin in list.map_or(std::slice::from_ref(&config), Vec::as_slice) {
            let kind = text(&plugin["type"]).unwrap_or_default();
            let implied = matches!(kind.as_str(), "bridge" | "flannel");
            network.bridge = (network.bridge)
                .or(text(&plugin["bridge"]))
                .or(text(&plugin["delegate"]["bridge"]))
                .or(implied.then(|| DEFAULT_BRIDGE.to_owned()));
            network.plugins.insert(kind);

            let ipam = &plugin["ipam"];
            let ranges = items(&ipam["ranges"]).flat_map(items).chain([ipam]);
            network.subnets.extend(ranges.filter_map(|range| net(&range["subnet"])));
            network.lease_root = network.lease_root.or(text(&ipam["dataDir"]).map(Into::into));
            let kubeconfig =
                text(&plugin["kubeconfig"]).or(text(&plugin["kubernetes"]["kubeconfig"]));
            network.kubeconfig = network.kubeconfig.or(kubeconfig.map(Into::into));
        }
        Some(network)
    }
}

/// One container's attachment to one network.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Attachment {
    pub container: String,
    /// As it was configured when the container started.
    pub network: Network,
    pub caller: Caller,
    /// Its name under `/run/netns`.
    pub namespace: Option<String>,
    pub host_links: BTreeSet<HostLink>,
    pub addresses: BTreeSet<IpNet>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Caller {
    /// It passed a pod UID. podman passes the other `K8S_` arguments, but never that.
    Cri,
    Other,
    /// The entry is damaged, as a power cut leaves it, or from before libcni kept arguments.
    #[default]
    Untold,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HostLink {
    pub name: String,
    pub mac: Option<String>,
}

impl Attachment {
    pub fn parse(file_name: &str, content: &[u8]) -> Option<Self> {
        let entry: Value = serde_json::from_slice(content).unwrap_or_default();
        let (Some(container), Some(name)) =
            (text(&entry["containerId"]), text(&entry["networkName"]))
        else {
            return Self::from_file_name(file_name);
        };
        let config = text(&entry["config"]).and_then(|config| STANDARD.decode(config).ok());
        let network = config.and_then(|config| Network::parse(&config)).unwrap_or_default();
        let has_uid = items(&entry["cniArgs"])
            .any(|pair| pair[0] == "K8S_POD_UID" && text(&pair[1]).is_some());
        let result = &entry["result"];
        let sandboxes = items(&result["interfaces"]).map(|interface| &interface["sandbox"]);
        let on_host = items(&result["interfaces"]).filter(|link| text(&link["sandbox"]).is_none());
        let host_link =
            |link: &Value| Some(HostLink { name: text(&link["name"])?, mac: text(&link["mac"]) });
        Some(Self {
            container,
            network: Network { name, ..network },
            caller: if has_uid { Caller::Cri } else { Caller::Other },
            namespace: sandboxes.chain([&entry["netns"]]).find_map(namespace_name),
            host_links: on_host.filter_map(host_link).collect(),
            addresses: items(&result["ips"]).filter_map(|ip| net(&ip["address"])).collect(),
        })
    }

    /// The name is `<network>-<container>-<interface>`.
    fn from_file_name(file_name: &str) -> Option<Self> {
        let container = file_name.split('-').find(|part| is_sandbox_id(part))?;
        let (network, _) = file_name.split_once(&format!("-{container}"))?;
        let network = Network { name: network.to_owned(), ..Network::default() };
        Some(Self { container: container.to_owned(), network, ..Self::default() })
    }
}

/// Whether a runtime would load a file of this name.
pub fn is_config_name(path: &Path) -> bool {
    path.extension().is_some_and(|end| end == "conf" || end == "conflist" || end == "json")
}

pub fn digest(content: &[u8]) -> String {
    hex::encode(Sha256::digest(content))
}

/// Whether it has the form that containerd and CRI-O give their IDs.
pub(super) fn is_sandbox_id(id: &str) -> bool {
    id.len() == SANDBOX_ID_LENGTH && id.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn namespace_name(path: &Value) -> Option<String> {
    let path = path.as_str()?;
    let name = path.strip_prefix("/var").unwrap_or(path).strip_prefix("/run/netns/")?;
    Some(name.to_owned())
}

fn text(value: &Value) -> Option<String> {
    value.as_str().filter(|text| !text.is_empty()).map(str::to_owned)
}

fn net(value: &Value) -> Option<IpNet> {
    value.as_str()?.parse().ok()
}
