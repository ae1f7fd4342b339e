//! What else holds, or would configure, the floating address (VIP).

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kubetide_core::agent::{STATUS_ADDRESS, Settings};
use kubetide_core::codec::yaml;
use kubetide_core::config::FloatingMode;
use kubetide_core::kube::{Kind, paths};
use kubetide_core::planner::agent::{VipEnvironment, VipManager, kube_vip_has, mentions};
use kubetide_core::{Fact, Problem};
use kubetide_drivers::api::Api;
use kubetide_drivers::{files, machine, network, systemd};
use serde_json::Value;
use tokio::net::TcpStream;

use super::{is_visible_file, with_retries};

const NETWORK_CONFIGURATION: [&str; 8] = [
    "/etc/NetworkManager/system-connections",
    "/etc/netplan",
    "/etc/network/interfaces",
    "/etc/network/interfaces.d",
    "/etc/rc.local",
    "/etc/sysconfig/network",
    "/etc/sysconfig/network-scripts",
    "/etc/systemd/network",
];
/// The unit hides these from the agent.
const HIDDEN: [&str; 4] = ["/home", "/root", "/tmp", "/var/tmp"];
/// A neighbour answers within milliseconds; an address that nobody has takes seconds to say so.
const NEIGHBOUR_REPLY: Duration = Duration::from_millis(300);

pub async fn observe(settings: &Settings, api: Option<&Api>) -> Result<VipEnvironment, Problem> {
    let listeners = machine::observe(Fact::Absent).await.listeners;
    let mut around = VipEnvironment {
        links: network::links().await?,
        status_port_is_taken: listeners.iter().any(|(port, _)| *port == STATUS_ADDRESS.port()),
        ..VipEnvironment::default()
    };
    let Some(floating) = &settings.cluster.floating else { return Ok(around) };
    let address = floating.address;
    around.hook_is_executable = floating.hook.as_deref().is_some_and(is_runnable);
    around.boot_files = NETWORK_CONFIGURATION
        .iter()
        .flat_map(|path| mentioning(Path::new(path), address))
        .collect();
    let managers = vip_managers(address, api).await?;
    let serves = |pod: &Value| kube_vip_has(pod, "svc_enable", "services") == Some(true);
    if let Some(api) = api.filter(|_| managers.iter().any(|(_, pod)| serves(pod))) {
        around.kube_vip_services = kube_vip_services(api).await?;
    }
    let is_rival =
        |(_, pod): &(_, Value)| kube_vip_has(pod, "cp_enable", "controlplane") != Some(false);
    around.vip_managers =
        managers.into_iter().filter(is_rival).map(|(manager, _)| manager).collect();
    let is_local =
        around.links.iter().flat_map(|link| &link.addresses).any(|own| own.net.addr() == address);
    if floating.mode == FloatingMode::Announce && !is_local && !settings.standby {
        around.is_answered_by_other_host = is_unheld(api).await?
            && answers(SocketAddr::new(address, settings.api.port())).await
            && is_unheld(api).await?;
    }
    Ok(around)
}

fn is_runnable(hook: &Path) -> bool {
    let Ok(Some(real)) = files::resolve(hook) else { return false };
    let is_executable =
        real.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o100 != 0);
    is_executable && !HIDDEN.iter().any(|dir| real.starts_with(dir) || hook.starts_with(dir))
}

async fn is_unheld(api: Option<&Api>) -> Result<bool, Problem> {
    let Some(api) = api else { return Ok(true) };
    Ok(with_retries(async || super::agent::lease(api).await)
        .await?
        .is_none_or(|lease| lease.holder.is_none()))
}

async fn answers(server: SocketAddr) -> bool {
    let connected = tokio::time::timeout(NEIGHBOUR_REPLY, TcpStream::connect(server)).await;
    connected.is_ok_and(|outcome| {
        outcome.map_or_else(|error| error.kind() == ErrorKind::ConnectionRefused, |_| true)
    })
}

async fn kube_vip_services(api: &Api) -> Result<Vec<String>, Problem> {
    let name = |service: &Value| {
        let (metadata, spec) = (&service["metadata"], &service["spec"]);
        let is_its =
            spec["loadBalancerClass"].as_str().is_none_or(|class| class.contains("kube-vip"));
        let name = format!("{}/{}", metadata["namespace"].as_str()?, metadata["name"].as_str()?);
        (spec["type"] == "LoadBalancer" && is_its).then_some(name)
    };
    Ok(with_retries(async || api.list_as("/api/v1/services", name).await).await?)
}

/// Each with its pod, or null.
async fn vip_managers(
    address: IpAddr,
    api: Option<&Api>,
) -> Result<Vec<(VipManager, Value)>, Problem> {
    let mut vip_managers = Vec::new();
    if systemd::unit("keepalived.service").await?.is_some_and(|unit| unit.active || unit.enabled) {
        let files = mentioning(Path::new("/etc/keepalived"), address);
        vip_managers
            .extend(files.into_iter().map(|file| (VipManager::Keepalived(file), Value::Null)));
    }
    let as_kube_vip = |file: PathBuf| {
        let text = files::read(&file).ok().filter(|text| text.contains("kube-vip"))?;
        Some((VipManager::KubeVipPod(file), yaml::parse(&text).unwrap_or_default()))
    };
    let manifests = mentioning(Path::new(paths::MANIFESTS_DIR), address);
    vip_managers.extend(manifests.into_iter().filter_map(as_kube_vip));
    if let Some(api) = api {
        let as_rival = |set: &Value| {
            let containers = set["spec"]["template"]["spec"]["containers"].to_string();
            let text = |key| set["metadata"][key].as_str().map(String::from);
            let rival =
                VipManager::KubeVipDaemonSet { namespace: text("namespace")?, name: text("name")? };
            (containers.contains("kube-vip") && mentions(&containers, address))
                .then(|| (rival, set["spec"]["template"].clone()))
        };
        let sets = Kind::DaemonSet.collection_path(None);
        vip_managers.extend(with_retries(async || api.list_as(&sets, as_rival).await).await?);
    }
    Ok(vip_managers)
}

/// The files at or below `path` that have the address. Hidden ones configure nothing.
fn mentioning(path: &Path, address: IpAddr) -> Vec<PathBuf> {
    const DEPTH: usize = 3;
    let mut paths = vec![path.to_owned()];
    for _ in 0..DEPTH {
        paths = paths
            .into_iter()
            .flat_map(|path| files::list(&path).ok().flatten().unwrap_or(vec![path]))
            .collect();
    }
    let read =
        |path: &Path| std::fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    paths.retain(|path| {
        is_visible_file(path) && read(path).is_ok_and(|text| mentions(&text, address))
    });
    paths
}
