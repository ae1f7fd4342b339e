//! The few changes that a recovery makes to a manifest. Whatever else it has stays.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::codec::yaml;
use crate::etcd::{EtcdAccess, EtcdCredential, EtcdUrl};
use crate::facts::StaticPod;
use crate::kube::{Component, ImageRef};
use crate::render::RenderedFile;
use crate::render::manifests::{API_ENDPOINT_ANNOTATION, ETCD_DATA_VOLUME, ETCD_URL_ANNOTATION};
use crate::step::InitialMember;
use crate::{Problem, problem};

/// The flags that hold a component's own address. Any other that has the old address, such as the
/// issuer of tokens, is a name that must not change.
const OWN_ADDRESS_FLAGS: [&str; 10] = [
    "advertise-address",
    "advertise-client-urls",
    "bind-address",
    "etcd-servers",
    "initial-advertise-peer-urls",
    "initial-cluster",
    "listen-client-http-urls",
    "listen-client-urls",
    "listen-metrics-urls",
    "listen-peer-urls",
];

#[derive(Clone, Debug)]
pub struct Manifest {
    pub component: Component,
    pub pod: Value,
}

/// What etcd's manifest says of its member.
#[derive(Clone, Debug)]
pub struct EtcdSettings {
    pub initial_member: InitialMember,
    pub image: ImageRef,
    pub data_dir: PathBuf,
    pub quota: Option<String>,
    pub access: Option<EtcdAccess>,
}

impl Manifest {
    pub fn parse(component: Component, text: &str) -> Result<Self, Problem> {
        let pod = StaticPod::parse(text)
            .map_err(|problem| problem.of(format!("the manifest of {component}")))?;
        Ok(Self { component, pod: pod.into_value() })
    }

    pub fn read(&self) -> StaticPod {
        StaticPod::from_mirror(self.pod.clone())
    }

    pub fn file(&self) -> RenderedFile {
        let contents = yaml::to_string(&self.pod);
        RenderedFile { path: self.component.manifest_path(), mode: 0o600, contents }
    }

    /// The host's paths without which the kubelet does not start the pod.
    pub fn required_paths(&self) -> Vec<PathBuf> {
        let volumes = self.pod["spec"]["volumes"].as_array().into_iter().flatten();
        let is_required = |source: &&Value| {
            source["type"]
                .as_str()
                .is_some_and(|kind| !kind.is_empty() && !kind.ends_with("OrCreate"))
        };
        let sources = volumes.map(|volume| &volume["hostPath"]).filter(is_required);
        sources.filter_map(|source| source["path"].as_str().map(PathBuf::from)).collect()
    }

    pub fn etcd_settings(&self) -> Result<EtcdSettings, Problem> {
        let pod = self.read();
        if pod.flag("wal-dir").is_some() {
            return Err(problem!(
                Unsupported,
                "etcd keeps its WAL apart from its data (--wal-dir)"
            )
            .next("use etcdutl by hand; kubetide works only on one data directory"));
        }
        let lacks = |what: &str| problem!(InvalidConfig, "etcd's manifest has no {what}");
        let flag = |name| pod.flag(name).ok_or_else(|| lacks(&format!("--{name}")));
        let data_dir = pod.host_path(ETCD_DATA_VOLUME).filter(|dir| dir.is_absolute());
        let pki_dir = pod.flag("trusted-ca-file").and_then(|ca| Path::new(ca).ancestors().nth(2));
        let access = pki_dir.zip(pod.flag("advertise-client-urls")).map(|(dir, urls)| EtcdAccess {
            credential: EtcdCredential::of_member(dir),
            hints: EtcdUrl::list(urls).collect(),
        });
        Ok(EtcdSettings {
            access,
            initial_member: InitialMember {
                name: flag("name")?.to_owned(),
                peer_urls: EtcdUrl::list(flag("initial-advertise-peer-urls")?).collect(),
            },
            image: pod.image().ok_or_else(|| lacks("image"))?.parse()?,
            data_dir: data_dir.ok_or_else(|| lacks("volume etcd-data"))?.to_owned(),
            quota: pod.flag("quota-backend-bytes").map(String::from),
        })
    }

    /// The state `existing` keeps a member that has lost its data from creating an empty cluster.
    pub(super) fn make_sole_member(&mut self, initial_member: &InitialMember) {
        self.set_flag("name", Some(&initial_member.name));
        self.set_flag("initial-cluster", Some(&initial_member.initial_cluster()));
        self.set_flag("initial-cluster-state", Some("existing"));
        self.set_flag("force-new-cluster", None);
    }

    pub(crate) fn move_to(&mut self, old: IpAddr, new: IpAddr) {
        let read = self.read();
        for name in OWN_ADDRESS_FLAGS {
            if let Some(value) = read.flag(name).filter(|value| moved(value, old, new) != *value) {
                self.set_flag(name, Some(&moved(value, old, new)));
            }
        }
        for key in [API_ENDPOINT_ANNOTATION, ETCD_URL_ANNOTATION] {
            if let Some(value) = read.annotation(key) {
                self.pod["metadata"]["annotations"][key] = moved(value, old, new).into();
            }
        }
        let Some(container) = self.container() else { return };
        for probe in ["livenessProbe", "readinessProbe", "startupProbe"] {
            if let Some(host) = container.pointer_mut(&format!("/{probe}/httpGet/host"))
                && *host == old.to_string()
            {
                *host = new.to_string().into();
            }
        }
    }

    /// The one that is named after the pod, as [`StaticPod`] chooses it.
    fn container(&mut self) -> Option<&mut Value> {
        let name = self.pod["metadata"]["name"].clone();
        let containers = self.pod.pointer_mut("/spec/containers")?.as_array_mut()?;
        let place = containers.iter().position(|it| it["name"] == name).unwrap_or(0);
        containers.get_mut(place)
    }

    /// The flag keeps its place, and a new one comes last. `None` removes it.
    pub(crate) fn set_flag(&mut self, name: &str, value: Option<&str>) {
        let Some(container) = self.container() else { return };
        let mut wanted = value.map(|value| Value::from(format!("--{name}={value}")));
        let last_list = if container["args"].is_array() { "args" } else { "command" };
        for list in ["command", "args"] {
            let Some(words) = container.get_mut(list).and_then(Value::as_array_mut) else {
                continue;
            };
            let mut rest = std::mem::take(words).into_iter().peekable();
            while let Some(word) = rest.next() {
                let flag = word.as_str().filter(|text| text.starts_with('-'));
                match flag.and_then(|text| text.trim_start_matches('-').strip_prefix(name)) {
                    Some("") => {
                        rest.next_if(|next| next.as_str().is_some_and(|it| !it.starts_with('-')));
                        words.extend(wanted.take());
                    }
                    Some(tail) if tail.starts_with('=') => words.extend(wanted.take()),
                    _ => words.push(word),
                }
            }
            words.extend(wanted.take_if(|_| list == last_list));
        }
    }
}

/// A list of addresses, with or without a scheme and a port.
fn moved(text: &str, old: IpAddr, new: IpAddr) -> String {
    let one = |item: &str| {
        let (scheme, rest) = item.split_at(item.find("://").map_or(0, |at| at + "://".len()));
        match rest.trim_end_matches('/').parse::<SocketAddr>() {
            Ok(own) if own.ip() == old => format!("{scheme}{}", SocketAddr::new(new, own.port())),
            _ if item.parse() == Ok(old) => new.to_string(),
            _ => item.to_owned(),
        }
    };
    Vec::from_iter(text.split(',').map(one)).join(",")
}
