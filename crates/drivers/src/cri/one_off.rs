//! Runs one command of an image in a pod of its own. A kubelet would kill a pod that it does not
//! know, so it must be stopped.

use std::path::Path;
use std::time::Duration;

use kubetide_core::facts::ContainerId;
use kubetide_core::kube::ImageRef;

use super::proto::{self, container_config, sandbox_config};
use super::{Cri, CriError, EXITED, KILL, image_request, last_log_lines};

/// The pod's name, and the label by which a later run finds one that a killed run left.
const NAME: &str = "kubetide-one-off";
const LABEL: &str = "kubetide.dev/one-off";
/// The runtime may have to pull its sandbox image, and to unpack the other.
const START: Duration = Duration::from_mins(5);
/// The host network needs no CNI plugin.
const SHARING: proto::Sharing = proto::Sharing { network: 2, processes: 1 };

pub struct OneOff<'a> {
    pub image: &'a ImageRef,
    pub command: Vec<String>,
    /// The working directory, and the only host path that is mounted. The log is kept there too.
    pub directory: &'a Path,
}

pub struct Ended {
    pub code: i32,
    pub log: Vec<String>,
}

impl Cri {
    /// Starts the command as root, replacing any earlier one.
    pub async fn start_one_off(&self, one_off: OneOff<'_>) -> Result<ContainerId, CriError> {
        const INSIDE: &str = "/kubetide";
        self.remove_one_offs().await?;
        let directory = one_off.directory.to_string_lossy().into_owned();
        let name = one_off.command.first().cloned().unwrap_or_default();
        // Under SELinux, only this type may write to a directory of the host's.
        let label = || Some(proto::SecurityLabel { r#type: "spc_t".into() });
        let is_systemd = self.describe().await?.cgroup_driver == Some("systemd");
        let sandbox = proto::SandboxConfig {
            metadata: Some(sandbox_config::Metadata {
                name: NAME.into(),
                // The runtime may still be creating a killed run's pod, so the UID must differ.
                uid: jiff::Timestamp::now().as_microsecond().to_string(),
                namespace: "kubetide".into(),
            }),
            log_directory: directory.clone(),
            labels: [(LABEL.into(), "true".into())].into(),
            linux: Some(sandbox_config::Linux {
                cgroup_parent: if is_systemd { "system.slice".into() } else { String::new() },
                security: Some(sandbox_config::Security { sharing: Some(SHARING), label: label() }),
            }),
        };
        let container = proto::ContainerConfig {
            metadata: Some(container_config::Metadata { name: name.clone() }),
            image: image_request(one_off.image).image,
            command: one_off.command,
            working_dir: INSIDE.into(),
            mounts: vec![container_config::Mount {
                container_path: INSIDE.into(),
                host_path: directory,
            }],
            log_path: format!("{name}.log"),
            linux: Some(container_config::Linux {
                security: Some(container_config::Security {
                    sharing: Some(SHARING),
                    label: label(),
                    user: Some(container_config::User { id: 0 }),
                }),
            }),
        };
        let (mut client, action) = (self.runtime(), format!("run {name} of {}", one_off.image));
        let request = proto::RunRequest { config: Some(sandbox.clone()) };
        let sandbox_id = self.call(&action, START, client.run_pod_sandbox(request)).await?.id;
        let request = proto::CreateRequest {
            sandbox_id,
            config: Some(container),
            sandbox_config: Some(sandbox),
        };
        let created = self.call(&action, START, client.create_container(request)).await?;
        self.call(&action, START, client.start_container(created.clone())).await?;
        Ok(ContainerId(created.id))
    }

    /// `None` while it runs.
    pub async fn end_of(&self, container: &ContainerId) -> Result<Option<Ended>, CriError> {
        let status = self.container_status(&container.0).await?;
        Ok((status.state == EXITED)
            .then(|| Ended { code: status.exit_code, log: last_log_lines(&status) }))
    }

    /// Kills what still runs in them.
    pub async fn remove_one_offs(&self) -> Result<(), CriError> {
        for pod in self.sandboxes().await?.iter().filter(|pod| pod.labels.contains_key(LABEL)) {
            self.stop_sandbox(pod, KILL).await?;
            self.remove_sandbox(pod, KILL).await?;
        }
        Ok(())
    }
}
