//! The shape that all four control-plane pods share.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::{ControlPlaneNode, RenderedFile, command_line};
use crate::codec::yaml;
use crate::config::{Arg, EnvVar, HostMount, PathType, compact};
use crate::kube::{Component, ImageRef};

const PROBE_PORT_NAME: &str = "probe-port";
const PROBE_PERIOD_SECONDS: u64 = 10;

pub(super) struct Pod<'a> {
    pub component: Component,
    pub image: ImageRef,
    pub default_args: Vec<Arg>,
    pub extra_args: &'a [Arg],
    /// Of two with one name, the later holds.
    pub env: Vec<EnvVar>,
    pub mounts: Vec<HostMount>,
    pub annotation: Option<(&'static str, String)>,
}

/// Where the kubelet probes a component.
pub(super) struct ProbeTarget {
    pub https: bool,
    /// Without one, the kubelet uses the node's address.
    pub host: Option<String>,
    pub port: u16,
}

/// A directory that has the same path inside the pod.
pub(super) fn directory(name: &str, path: impl AsRef<Path>, read_only: bool) -> HostMount {
    let path = path.as_ref().display().to_string();
    HostMount {
        name: name.to_owned(),
        host_path: path.clone(),
        mount_path: path,
        read_only,
        path_type: Some(PathType::DirectoryOrCreate),
    }
}

impl Pod<'_> {
    pub fn render(self, node: &ControlPlaneNode) -> RenderedFile {
        let name = self.component.name();
        let mut volumes: Vec<_> = self.mounts.iter().collect();
        volumes.sort_by_key(|mount| &mount.name);
        let volume = |mount: &HostMount| {
            let path_type = mount.path_type.map(|kind| kind.to_string()).unwrap_or_default();
            json!({"name": mount.name, "hostPath": {"path": mount.host_path, "type": path_type}})
        };
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": compact(json!({
                "name": name,
                "namespace": "kube-system",
                "labels": {"component": name, "tier": "control-plane"},
                "annotations": self.annotation.as_ref().map(|(key, value)| json!({*key: value})),
            })),
            "spec": {
                "containers": [self.container(node)],
                "hostNetwork": true,
                "priority": 2_000_001_000,
                "priorityClassName": "system-node-critical",
                "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
                "volumes": volumes.into_iter().map(volume).collect::<Value>(),
            },
            "status": {},
        });
        let contents = yaml::to_string(&pod);
        RenderedFile { path: self.component.manifest_path(), mode: 0o600, contents }
    }

    fn container(&self, node: &ControlPlaneNode) -> Value {
        let mut command = vec![self.component.name().to_owned()];
        command.extend(command_line(node.cluster, self.default_args.clone(), self.extra_args));
        let env: BTreeMap<_, _> = self.env.iter().map(|env| (&env.name, env)).collect();
        let mount = |mount: &HostMount| {
            compact(
                json!({"name": mount.name, "mountPath": mount.mount_path, "readOnly": mount.read_only}),
            )
        };
        let requests = match self.component {
            Component::Etcd => json!({"cpu": "100m", "memory": "100Mi"}),
            Component::ApiServer => json!({"cpu": "250m"}),
            Component::ControllerManager => json!({"cpu": "200m"}),
            Component::Scheduler => json!({"cpu": "100m"}),
        };
        let mut container = compact(json!({
            "name": self.component.name(),
            "image": self.image,
            "imagePullPolicy": "IfNotPresent",
            "command": command,
            "env": env.values().collect::<Vec<_>>(),
            "resources": {"requests": requests},
            "volumeMounts": self.mounts.iter().map(mount).collect::<Value>(),
        }));
        add_probes(&mut container, node, self.component);
        container
    }
}

fn add_probes(container: &mut Value, node: &ControlPlaneNode, component: Component) {
    let target = component.probe_target(node);
    let mut port = json!(target.port);
    if node.cluster.release().named_probe_port {
        container["ports"] =
            json!([{"name": PROBE_PORT_NAME, "containerPort": port, "protocol": "TCP"}]);
        port = json!(PROBE_PORT_NAME);
    }
    let scheme = if target.https { "HTTPS" } else { "HTTP" };
    let get =
        |path| compact(json!({"host": target.host, "port": port, "path": path, "scheme": scheme}));
    let slow_probe = |path, failures: u64| {
        json!({
            "httpGet": get(path),
            "failureThreshold": failures,
            "initialDelaySeconds": 10,
            "periodSeconds": PROBE_PERIOD_SECONDS,
            "timeoutSeconds": 15,
        })
    };
    let start_seconds = node.timeouts.control_plane_component_health_check.as_secs();
    container["startupProbe"] =
        slow_probe(component.started_path(), start_seconds.div_ceil(PROBE_PERIOD_SECONDS));
    container["livenessProbe"] = slow_probe(component.alive_path(), 8);
    if component != Component::ControllerManager {
        container["readinessProbe"] = json!({
            "httpGet": get("/readyz"), "failureThreshold": 3, "periodSeconds": 1, "timeoutSeconds": 15,
        });
    }
}
