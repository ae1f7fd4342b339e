//! What a host's CNI configs and routes say about its pod network.

use ipnet::IpNet;

use super::cni::is_config_name;
use super::evidence::Config;
use super::inventory::{CniFile, Inventory, Route, items};
use crate::{Code, Problem};

/// Words in configs that say nothing about who wrote them.
const COMMON_WORDS: [&str; 12] = [
    "bandwidth",
    "bridge",
    "conf",
    "conflist",
    "firewall",
    "json",
    "kube",
    "kubernetes",
    "loopback",
    "network",
    "portmap",
    "tuning",
];

impl Inventory {
    /// In the order in which a runtime considers them. It uses only the first.
    pub fn cni_configs(&self) -> Vec<&CniFile> {
        items(&self.cni_files).iter().filter(|file| is_config_name(&file.path)).collect()
    }

    /// For a host that is in no cluster yet.
    pub fn earlier_config(&self) -> Option<Problem> {
        let first = self.cni_configs().first()?.path.display();
        let text = format!(
            "{first} already exists, and pods will use it unless this cluster's sorts first"
        );
        Some(
            Problem::new(Code::CniConfigShadowed, text)
                .next("if it is another cluster's, clean the host: kubetide reset"),
        )
    }

    /// The destinations of the host's routes, except the default route.
    pub fn destinations(&self) -> Vec<IpNet> {
        // A VPN overrides the default route with two /1 routes.
        let is_specific =
            |route: &&Route| route.table == Route::MAIN_TABLE && route.destination.prefix_len() > 1;
        items(&self.routes).iter().filter(is_specific).map(|route| route.destination).collect()
    }

    /// The subnets of the interfaces that the default routes use.
    pub fn uplink_subnets(&self) -> Vec<IpNet> {
        let uplinks = items(&self.links).iter().filter(|link| self.is_uplink(link));
        uplinks.flat_map(|link| link.global_addresses()).map(|net| net.trunc()).collect()
    }
}

impl CniFile {
    /// The pod, of those named, that it seems to belong to. A pod network's agent is named after
    /// its plugin or its config.
    pub fn agent_among<'a>(&self, pods: &'a [String]) -> Option<&'a String> {
        let plugins = self.network.iter().flat_map(|network| &network.plugins).map(String::as_str);
        let words = plugins
            .chain([self.name()])
            .flat_map(|text| text.split(|c: char| !c.is_ascii_alphabetic()));
        let words: Vec<_> =
            words.filter(|word| word.len() > 3 && !COMMON_WORDS.contains(word)).collect();
        pods.iter().find(|pod| words.iter().any(|word| pod.replace('-', "").contains(word)))
    }

    /// Whether only a Kubernetes pod network can have written it.
    pub fn is_a_pod_networks(&self) -> bool {
        Config::of(self).is_some_and(|config| {
            // Calico also runs without Kubernetes, but then under another network's name.
            let is_for_pods = config.network.name == "k8s-pod-network";
            !config.packaged && config.installer().is_some_and(|it| !it.standalone || is_for_pods)
        })
    }
}
