//! Reads a manifest that is already on a host, whoever wrote or edited it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::container_spec::ContainerSpec;
use super::flags::flags;
use crate::codec::json::items;
use crate::codec::yaml;
use crate::facts::{command_line, flag_value};
use crate::kube::{Component, ImageRef};
use crate::{Problem, problem};

/// One control plane's.
pub type Manifests = BTreeMap<Component, StaticPod>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StaticPod(Value);

impl StaticPod {
    /// Tolerates a duplicate key, as the kubelet does.
    pub fn parse(text: &str) -> Result<Self, Problem> {
        let first = yaml::parse_stream("", text.as_bytes())?.documents.into_iter().next();
        let pod = first.map(|document| Self(document.value));
        pod.filter(|pod| pod.0["kind"] == "Pod" && pod.container().is_object())
            .ok_or_else(|| problem!(InvalidConfig, "the manifest is not a Pod with a container"))
    }

    /// The first field that must be text and is a number or a boolean, of those in which people
    /// write such values.
    pub fn first_unquoted(pod: &Value) -> Option<String> {
        let is_unquoted = |value: &Value| value.is_number() || value.is_boolean();
        let in_metadata = ["annotations", "labels"].into_iter().find_map(|map| {
            let mut entries = pod["metadata"][map].as_object()?.iter();
            entries.find(|(_, value)| is_unquoted(value)).map(|(key, _)| format!("{map}.{key}"))
        });
        let mut containers =
            ["containers", "initContainers"].into_iter().flat_map(|it| items(&pod["spec"][it]));
        in_metadata.or(containers.find_map(|container| {
            let variable = items(&container["env"]).find(|it| is_unquoted(&it["value"]));
            let list =
                ["command", "args"].into_iter().find(|it| items(&container[it]).any(is_unquoted));
            (variable.map(|it| format!("the variable {}", it["name"])))
                .or(list.map(|list| format!("an item in {list}")))
        }))
    }

    /// From the mirror pod that the kubelet made of it.
    pub fn from_mirror(pod: Value) -> Self {
        Self(pod)
    }

    /// The one that is named after the pod, which a sidecar may precede.
    fn container(&self) -> &Value {
        let containers = &self.0["spec"]["containers"];
        let named = items(containers).find(|item| item["name"] == self.0["metadata"]["name"]);
        named.unwrap_or(&containers[0])
    }

    pub fn container_spec(&self) -> ContainerSpec {
        ContainerSpec::read(self.container(), &self.0["spec"]["volumes"])
    }

    /// The last value given as `--name=value` or `--name value`.
    pub fn flag(&self, name: &str) -> Option<&str> {
        flag_value(command_line(self.container()), name)
    }

    pub fn flag_names(&self) -> impl Iterator<Item = &str> {
        flags(command_line(self.container())).map(|(name, _)| name)
    }

    /// The names and peer URLs that an etcd member starts with, if it joined a cluster.
    pub fn joined_members(&self) -> Option<Vec<(String, String)>> {
        self.flag("initial-cluster-state").filter(|state| *state == "existing")?;
        let member = |text: &str| text.split_once('=').map(|(name, url)| (name.into(), url.into()));
        self.flag("initial-cluster")?.split(',').map(member).collect()
    }

    pub fn host_path(&self, volume_name: &str) -> Option<&Path> {
        let volume = items(&self.0["spec"]["volumes"]).find(|item| item["name"] == volume_name)?;
        volume["hostPath"]["path"].as_str().map(Path::new)
    }

    /// The flags that say where the cluster's data is, each with its value. A directory is given as
    /// the host has it.
    pub fn data_places(&self) -> [(&'static str, Option<String>); 3] {
        let on_host = |flag| {
            let path = Path::new(self.flag(flag)?);
            let mounts = items(&self.container()["volumeMounts"]).filter_map(|mount| {
                let rest = path.strip_prefix(mount["mountPath"].as_str()?).ok()?;
                Some((self.host_path(mount["name"].as_str()?)?, rest))
            });
            let nearest = mounts.min_by_key(|(_, rest)| rest.components().count());
            let path = nearest.map_or(path.to_owned(), |(dir, rest)| dir.join(rest));
            Some(PathBuf::from_iter(path.components()).display().to_string())
        };
        let prefix = self.flag("etcd-prefix").filter(|prefix| *prefix != "/registry");
        [
            ("data-dir", on_host("data-dir")),
            ("wal-dir", on_host("wal-dir")),
            ("etcd-prefix", prefix.map(String::from)),
        ]
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.0["metadata"]["annotations"][key].as_str()
    }

    /// Its namespace and name, of which a kubelet runs only one pod.
    pub fn identity(&self) -> (&str, &str) {
        let text = |key| self.0["metadata"][key].as_str();
        (text("namespace").unwrap_or("default"), text("name").unwrap_or_default())
    }

    pub fn environment(&self) -> Vec<(String, String)> {
        let pair =
            |item: &Value| Some((item["name"].as_str()?.into(), item["value"].as_str()?.into()));
        items(&self.container()["env"]).filter_map(pair).collect()
    }

    /// The URL of its HTTP readiness probe, or else of its liveness probe.
    pub fn probe_url(&self) -> Option<String> {
        let container = self.container();
        let probes = ["readinessProbe", "livenessProbe"].map(|name| &container[name]["httpGet"]);
        let get = probes.into_iter().find(|get| get.is_object())?;
        let named = || items(&container["ports"]).find(|port| port["name"] == get["port"]);
        let port = get["port"].as_u64().or_else(|| named()?["containerPort"].as_u64())?;
        let host = get["host"].as_str().unwrap_or("127.0.0.1");
        let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
        let scheme = if get["scheme"] == "HTTPS" { "https" } else { "http" };
        Some(format!("{scheme}://{host}:{port}{}", get["path"].as_str().unwrap_or("/")))
    }

    pub fn image(&self) -> Option<&str> {
        self.container()["image"].as_str()
    }

    pub fn image_ref(&self) -> Option<ImageRef> {
        self.image()?.parse().ok()
    }

    pub fn into_value(self) -> Value {
        self.0
    }
}
