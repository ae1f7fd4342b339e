//! Steps on the balancer behind this host's local endpoint.

use std::path::Path;
use std::time::Duration;

use kubetide_core::Problem;
use kubetide_core::agent::balancer::{BINARY_COPY, NAME, SERVICE, SOCKET, STATE_DIR};
use kubetide_core::kube::Addon;
use kubetide_core::kube::KUBE_SYSTEM;
use kubetide_core::kube::Kind;
use kubetide_core::kube::LOCAL_ENDPOINT;
use kubetide_core::kube::ObjectRef;
use kubetide_core::step::BalancerStep;
use kubetide_drivers::api::Api;
use kubetide_drivers::{delete, files, systemd};

use super::host::with_log;
use crate::observe::local_endpoint::{self, FILES};
use crate::observe::nodes;
use crate::output::Activity;
use crate::wait;

pub async fn perform(
    step: &BalancerStep,
    limit: Duration,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    match step {
        BalancerStep::CopyProgram => super::copy_program(BINARY_COPY),
        BalancerStep::Start => {
            systemd::set_enabled(SOCKET, true).await?;
            systemd::start(SOCKET).await.map_err(|error| {
                let port = LOCAL_ENDPOINT.port();
                Problem::from(error).next(format!(
                    "see whether another process has its port: ss -ltnp 'sport = :{port}'"
                ))
            })?;
            with_log(NAME, systemd::restart(SERVICE).await.map_err(Problem::from)).await
        }
        BalancerStep::Await => {
            let answers = async || Ok(local_endpoint::probe().await?);
            with_log(NAME, wait::until(activity, limit, answers).await).await
        }
        BalancerStep::DeleteProxyPod(access, node) => {
            let api = Api::connect(access).await?;
            let delete = async || {
                for (object, pod) in nodes::pod_objects(&api, node).await? {
                    if pod.namespace == KUBE_SYSTEM
                        && object["metadata"]["labels"]["k8s-app"] == Addon::KubeProxy.name()
                    {
                        api.delete(&ObjectRef::system(Kind::Pod, &pod.name), None).await?;
                    }
                }
                Ok(())
            };
            wait::until(activity, limit, delete).await
        }
        BalancerStep::Remove => remove().await,
    }
}

async fn remove() -> Result<(), Problem> {
    systemd::stop_and_disable(&[SOCKET, SERVICE]).await?;
    for path in FILES.map(Path::new) {
        delete::remove(&files::draft_of(path))?;
        delete::remove(path)?;
        delete::remove_if_empty(Path::new(STATE_DIR))?;
    }
    for directory in Path::new(BINARY_COPY).ancestors().skip(1).take(2) {
        delete::remove_if_empty(directory)?;
    }
    Ok(systemd::reload().await?)
}
