//! The container runtime, through CRI v1.

pub mod containerd;
mod one_off;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::future::try_join_all;
use jiff::Timestamp;
use kubetide_core::facts::{Container, ContainerId, Runtime, Sandbox, SandboxId};
use kubetide_core::health::vitals::{Exit, Run};
use kubetide_core::kube::{Checksum, Component, CriSocket, ImageRef, KUBE_SYSTEM};
use serde_json::Value;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};

pub use self::one_off::{Ended, OneOff};
use self::proto::container_list::Item as ListedContainer;
use self::proto::container_status_reply::Status as ContainerStatus;
use self::proto::image_service_client::ImageServiceClient;
use self::proto::runtime_service_client::RuntimeServiceClient;
use self::proto::sandbox_list::Item as ListedSandbox;
use crate::files::{self, FileError};
use crate::{grpc, root_cause};

mod proto {
    tonic::include_proto!("runtime.v1");
}

/// A runtime answers queries from memory, so one that takes longer is hung.
const QUESTION: Duration = Duration::from_secs(5);
/// On top of a container's grace period, for SIGKILL to work and the runtime to notice.
const KILL: Duration = Duration::from_secs(30);
/// The default of 4 MiB is too small for a full node's lists.
const MAX_REPLY: usize = 64 << 20;
const EXITED: i32 = 2;

#[derive(Debug, thiserror::Error)]
#[error("the runtime at {socket} cannot {action}: {reason}")]
pub struct CriError {
    socket: CriSocket,
    action: String,
    pub reason: String,
    code: Code,
}

impl CriError {
    fn new(socket: &CriSocket, action: &str, status: &Status) -> Self {
        let reason = match status.code() {
            Code::Unimplemented => {
                "its CRI plugin is disabled; remove \"cri\" from disabled_plugins in /etc/containerd/config.toml, and restart containerd".to_owned()
            }
            _ => grpc::reason(status),
        };
        Self { socket: socket.clone(), action: action.to_owned(), reason, code: status.code() }
    }

    /// The socket is served, but by a containerd whose CRI plugin is off.
    pub fn is_not_cri(&self) -> bool {
        self.code == Code::Unimplemented
    }

    /// A container did not start because its image lacks the binary, as runc or crun reports it.
    pub fn is_missing_binary(&self) -> bool {
        self.reason.contains("executable file") && self.reason.contains("not found")
    }

    /// The runtime does not answer, as opposed to failing one call.
    pub(crate) fn is_down(&self) -> bool {
        matches!(self.code, Code::Unavailable | Code::DeadlineExceeded | Code::Unimplemented)
    }
}

#[derive(Clone)]
pub struct Cri {
    socket: CriSocket,
    channel: Channel,
}

impl Cri {
    /// Connects at the first call, and again whenever the runtime has restarted.
    pub fn new(socket: &CriSocket) -> Result<Self, CriError> {
        let endpoint = Endpoint::from_shared(socket.to_string()).map_err(|error| {
            CriError::new(socket, "be addressed", &Status::invalid_argument(root_cause(&error)))
        })?;
        Ok(Self { socket: socket.clone(), channel: endpoint.connect_lazy() })
    }

    pub async fn describe(&self) -> Result<Runtime, CriError> {
        const ACTION: &str = "be reached";
        let version = self.call(ACTION, QUESTION, self.runtime().version(proto::Empty {})).await?;
        let request = proto::StatusRequest { verbose: true };
        let reply = self.call(ACTION, QUESTION, self.runtime().status(request)).await?;
        let conditions = reply.status.unwrap_or_default().conditions;
        if let Some(down) = conditions.iter().find(|it| it.r#type == "RuntimeReady" && !it.status) {
            let status = Status::unavailable(&down.message);
            return Err(CriError::new(&self.socket, "run containers", &status));
        }
        let mut runtime = runtime_from(version.runtime_name, &reply.info);
        // containerd has this call from 2.0 on.
        let told =
            self.call(ACTION, QUESTION, self.runtime().runtime_config(proto::Empty {})).await;
        if let Some(linux) = told.ok().and_then(|reply| reply.linux) {
            (runtime.cgroup_driver, runtime.leads_cgroup_driver) =
                (Some(driver(linux.cgroup_driver == 0)), true);
        }
        Ok(runtime)
    }

    /// Also reads the sandbox image, which on containerd 2 means running a process.
    pub async fn describe_with_sandbox_image(&self) -> Result<Runtime, CriError> {
        let mut runtime = self.describe().await?;
        if runtime.sandbox_image.is_none() && runtime.name == "containerd" {
            runtime.sandbox_image = containerd::sandbox_image(&self.socket).await;
        }
        Ok(runtime)
    }

    /// The newest container of each of the control plane's components.
    pub async fn component_runs(&self) -> Result<Vec<Run>, CriError> {
        let listed = self.list_containers().await?;
        let mut runs = Vec::new();
        for component in Component::ALL {
            let is_it = |item: &&ListedContainer| {
                let namespace = item.labels.get("io.kubernetes.pod.namespace");
                item.metadata.as_ref().is_some_and(|metadata| metadata.name == component.name())
                    && namespace.is_some_and(|it| it == KUBE_SYSTEM)
            };
            let newest = listed.iter().filter(is_it).max_by_key(|item| item.created_nanoseconds);
            let Some(item) = newest else { continue };
            let exit = match item.state {
                EXITED => Some(self.exit_of(item, component).await?),
                _ => None,
            };
            runs.push(Run { component, id: ContainerId(item.id.clone()), exit });
        }
        Ok(runs)
    }

    async fn exit_of(
        &self,
        item: &ListedContainer,
        component: Component,
    ) -> Result<Exit, CriError> {
        let time = |nanos: i64| Timestamp::from_nanosecond(nanos.into()).unwrap_or_default();
        let status = self.container_status(&item.id).await?;
        let log = last_log_lines(&status);
        let written = files::modified(&component.manifest_path()).ok().flatten();
        let is_outdated = written.is_none_or(|written| written > time(item.created_nanoseconds));
        Ok(Exit { code: status.exit_code, at: time(status.finished_nanoseconds), is_outdated, log })
    }

    async fn container_status(&self, id: &str) -> Result<ContainerStatus, CriError> {
        let (mut client, request) = (self.runtime(), proto::ById { id: id.to_owned() });
        let reply = self.call("describe a container", QUESTION, client.container_status(request));
        Ok(reply.await?.status.unwrap_or_default())
    }

    pub async fn sandboxes(&self) -> Result<Vec<Sandbox>, CriError> {
        let mut client = self.runtime();
        let list =
            self.call("list pods", QUESTION, client.list_pod_sandbox(proto::Empty {})).await?;
        let described = try_join_all(list.items.into_iter().map(|item| self.sandbox(item))).await?;
        let mut sandboxes: Vec<_> = described.into_iter().flatten().collect();
        sandboxes.sort_by_cached_key(|sandbox| (sandbox.to_string(), sandbox.id.clone()));
        Ok(sandboxes)
    }

    async fn sandbox(&self, mut item: ListedSandbox) -> Result<Option<Sandbox>, CriError> {
        const NODE_NAMESPACE: i32 = 2;
        let (mut client, request) = (self.runtime(), proto::ById { id: item.id.clone() });
        let reply = self.call("describe a pod", QUESTION, client.pod_sandbox_status(request));
        let status = match reply.await {
            Ok(reply) => reply.status,
            Err(error) if error.code == Code::NotFound => return Ok(None),
            // A half-made sandbox may have no status, and must not hide the others.
            Err(error) if error.code == Code::Unknown => None,
            Err(error) => return Err(error),
        };
        let network = status.and_then(|status| Some(status.linux?.namespaces?.options?.network));
        let metadata = item.metadata.unwrap_or_default();
        Ok(Some(Sandbox {
            id: SandboxId(item.id),
            namespace: metadata.namespace,
            name: metadata.name,
            labels: item.labels.into_iter().collect(),
            source: item.annotations.remove("kubernetes.io/config.source"),
            host_network: network == Some(NODE_NAMESPACE),
        }))
    }

    pub async fn containers(&self) -> Result<Vec<Container>, CriError> {
        let container = |item: ListedContainer| {
            let grace = item.annotations.get("io.kubernetes.pod.terminationGracePeriod");
            Container {
                grace: grace.and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs),
                id: ContainerId(item.id),
                sandbox: SandboxId(item.sandbox_id),
                name: item.metadata.unwrap_or_default().name,
                running: item.state != EXITED,
                created: jiff::Timestamp::from_nanosecond(item.created_nanoseconds.into())
                    .unwrap_or_default(),
            }
        };
        Ok(self.list_containers().await?.into_iter().map(container).collect())
    }

    async fn list_containers(&self) -> Result<Vec<ListedContainer>, CriError> {
        let mut client = self.runtime();
        let list = self.call("list containers", QUESTION, client.list_containers(proto::Empty {}));
        Ok(list.await?.items)
    }

    pub async fn remove_container(&self, container: &Container) -> Result<(), CriError> {
        let (request, action) = (
            proto::ById { id: container.id.0.clone() },
            format!("remove the container {}", container.name),
        );
        ignore_not_found(self.call(&action, KILL, self.runtime().remove_container(request)).await)
    }

    /// Sends the container's stop signal, and SIGKILL once `grace` is over.
    pub async fn stop_container(
        &self,
        container: &Container,
        grace: Duration,
    ) -> Result<(), CriError> {
        let timeout_seconds = i64::try_from(grace.as_secs()).unwrap_or(i64::MAX);
        let request = proto::StopRequest { id: container.id.0.clone(), timeout_seconds };
        let action = format!("stop the container {}", container.name);
        let limit = grace.saturating_add(KILL);
        let stopped = ignore_not_found(
            self.call(&action, limit, self.runtime().stop_container(request)).await,
        );
        // containerd fails the call if the container ends by itself at that moment.
        let has_ended =
            |all: Vec<Container>| !all.iter().any(|it| it.id == container.id && it.running);
        match stopped {
            Err(_) if self.containers().await.is_ok_and(has_ended) => Ok(()),
            other => other,
        }
    }

    /// Kills what still runs in the pod, and has its CNI plugin tear down its network.
    pub async fn stop_sandbox(&self, pod: &Sandbox, limit: Duration) -> Result<(), CriError> {
        let request = proto::ById { id: pod.id.0.clone() };
        let action = format!("stop the pod {pod}");
        ignore_not_found(self.call(&action, limit, self.runtime().stop_pod_sandbox(request)).await)
    }

    pub async fn remove_sandbox(&self, pod: &Sandbox, limit: Duration) -> Result<(), CriError> {
        let action = format!("remove the pod {pod}");
        let remove = async || {
            let request = proto::ById { id: pod.id.0.clone() };
            let mut client = self.runtime();
            ignore_not_found(self.call(&action, limit, client.remove_pod_sandbox(request)).await)
        };
        let Err(error) = remove().await else { return Ok(()) };
        let Some(task) = containerd::lost_task(&error.reason) else { return Err(error) };
        match containerd::delete_task(&self.socket, &task).await {
            Ok(()) => remove().await,
            Err(cause) => Err(CriError { reason: format!("{}; {cause}", error.reason), ..error }),
        }
    }

    pub async fn has_image(&self, image: &ImageRef) -> Result<bool, CriError> {
        Ok(self.image(image).await?.is_some())
    }

    /// Its ID, and whether it is pinned.
    pub async fn image(
        &self,
        image: &ImageRef,
    ) -> Result<Option<(Option<Checksum>, bool)>, CriError> {
        let mut client = ImageServiceClient::new(self.channel.clone());
        let action = format!("look up {image}");
        let reply = self.call(&action, QUESTION, client.image_status(image_request(image))).await?;
        Ok(reply.image.map(|image| (image.id.parse().ok(), image.pinned)))
    }

    pub async fn pull(&self, image: &ImageRef, limit: Duration) -> Result<(), CriError> {
        let mut client = ImageServiceClient::new(self.channel.clone());
        let action = format!("pull {image}");
        self.call(&action, limit, client.pull_image(image_request(image))).await.map(drop)
    }

    fn runtime(&self) -> RuntimeServiceClient<Channel> {
        RuntimeServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY)
    }

    async fn call<T>(
        &self,
        action: &str,
        limit: Duration,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, CriError> {
        grpc::within(limit, call)
            .await
            .map_err(|status| CriError::new(&self.socket, action, &status))
    }
}

/// The container's last log lines, and the runtime's status message.
fn last_log_lines(status: &ContainerStatus) -> Vec<String> {
    // Each line has a time, a stream and a tag before it.
    let tail = files::tail(Path::new(&status.log_path)).unwrap_or_default();
    let lines = tail.lines().filter_map(|line| line.splitn(4, ' ').nth(3));
    lines.chain(status.message.lines()).map(String::from).collect()
}

fn ignore_not_found(result: Result<proto::Empty, CriError>) -> Result<(), CriError> {
    match result {
        Err(error) if error.code != Code::NotFound => Err(error),
        _ => Ok(()),
    }
}

fn image_request(image: &ImageRef) -> proto::ImageRequest {
    let (name, user_specified_image) = (image.to_string(), image.to_string());
    proto::ImageRequest { image: Some(proto::image_request::Spec { name, user_specified_image }) }
}

fn driver(is_systemd: bool) -> &'static str {
    if is_systemd { "systemd" } else { "cgroupfs" }
}

/// The verbose status is each runtime's own JSON. CRI-O reports only its sandbox image.
fn runtime_from(name: String, info: &HashMap<String, String>) -> Runtime {
    let document = |key| info.get(key).and_then(|text| serde_json::from_str(text).ok());
    let (config, cni): (Value, Value) =
        (document("config").unwrap_or_default(), document("cniconfig").unwrap_or_default());
    let path = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(PathBuf::from);
    let network_name = |network: &Value| Some(network["Config"]["Name"].as_str()?.to_owned());
    let containerd = &config["containerd"];
    let default =
        &containerd["runtimes"][containerd["defaultRuntimeName"].as_str().unwrap_or_default()];
    let is_runc =
        default["runtimeType"].as_str().is_some_and(|kind| kind.starts_with("io.containerd.runc."));
    // containerd decodes the options without regard to case.
    let mut options = default["options"].as_object().into_iter().flatten();
    let is_systemd =
        options.any(|(name, on)| name.eq_ignore_ascii_case("SystemdCgroup") && *on == true);
    let plugin_dirs = cni["PluginDirs"].as_array().into_iter().flatten();
    let networks = cni["Networks"].as_array().into_iter().flatten();
    Runtime {
        name,
        cgroup_driver: is_runc.then(|| driver(is_systemd)),
        leads_cgroup_driver: false,
        sandbox_image: config["sandboxImage"].as_str().and_then(|image| image.parse().ok()),
        cni_config_dir: path(&config["cni"]["confDir"]).or(path(&cni["PluginConfDir"])),
        cni_plugin_dirs: plugin_dirs.filter_map(path).collect(),
        cni_networks: cni.is_object().then(|| networks.filter_map(network_name).collect()),
        sandbox_dir: path(&config["stateDir"]).map(|dir| dir.join("sandboxes")),
    }
}

/// The sandboxes that have a directory in a runtime's [`Runtime::sandbox_dir`].
pub fn sandboxes_in(dir: Option<&Path>) -> Result<BTreeSet<SandboxId>, FileError> {
    let directories = dir.map(files::list).transpose()?.flatten().unwrap_or_default();
    let id = |directory: &PathBuf| Some(SandboxId(directory.file_name()?.to_str()?.to_owned()));
    Ok(directories.iter().filter_map(id).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cgroup_option_counts_in_any_case() {
        let runc =
            r#"{"runtimeType": "io.containerd.runc.v2", "options": {"systemdCgroup": true}}"#;
        let config = format!(
            r#"{{"containerd": {{"defaultRuntimeName": "runc", "runtimes": {{"runc": {runc}}}}}}}"#
        );
        let runtime = runtime_from("containerd".into(), &[("config".into(), config)].into());
        assert_eq!(runtime.cgroup_driver, Some("systemd"));
    }
}
