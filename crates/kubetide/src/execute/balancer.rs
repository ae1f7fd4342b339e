//! Steps on the balancer behind this host's local endpoint.

use std::path::Path;
use std::time::Duration;

use kubetide_core::Problem;
use kubetide_core::agent::balancer::{BINARY_COPY, NAME, SERVICE, SOCKET, STATE_DIR};
use kubetide_core::kube::LOCAL_ENDPOINT;
use kubetide_core::step::BalancerStep;
use kubetide_drivers::api::Api;
use kubetide_drivers::{delete, systemd};

use super::host::with_log;
use super::node::delete_proxy_pods;
use super::service_files;
use crate::observe::local_endpoint::{self, FILES};
use crate::output::Activity;
use crate::wait;

pub async fn perform(
    step: &BalancerStep,
    limit: Duration,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    match step {
        BalancerStep::CopyProgram => service_files::copy_program(BINARY_COPY),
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
            let delete = async || Ok(delete_proxy_pods(&api, node).await?);
            wait::until(activity, limit, delete).await.map(drop)
        }
        BalancerStep::Remove => remove().await,
    }
}

async fn remove() -> Result<(), Problem> {
    systemd::stop_and_disable(&[SOCKET, SERVICE]).await?;
    // The units go last, since they show a second run that there is more to do.
    let [servers, copy, units @ ..] = FILES;
    service_files::remove([servers, copy])?;
    delete::remove_if_empty(Path::new(STATE_DIR))?;
    service_files::remove_directories_of(copy)?;
    service_files::remove(units)?;
    Ok(systemd::reload().await?)
}
