//! Steps on this host's agent.

use std::path::Path;
use std::time::Duration;

use kubetide_core::Problem;
use kubetide_core::agent::{BINARY_COPY, NAME, SETTINGS, SETTINGS_DIR, Settings, UNIT, UNIT_FILE};
use kubetide_core::kube::HostPort;
use kubetide_core::render::kubeconfig::Kubeconfig;
use kubetide_core::step::AgentStep;
use kubetide_drivers::api::Api;
use kubetide_drivers::{delete, files, systemd};

use super::host::with_log;
use super::service_files;
use crate::agent::credential;
use crate::observe::agent::{self, FILES};
use crate::output::Activity;
use crate::wait::{self, NotYet, because};

/// On top of the Lease's duration; longer than a hook may take.
const SETTLING: Duration = Duration::from_secs(45);

pub async fn perform(
    step: &AgentStep,
    call_timeout: Duration,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    match step {
        AgentStep::CopyProgram => service_files::copy_program(BINARY_COPY),
        AgentStep::IssueCredential { admin, ca_file, server } => {
            let api = Api::connect(admin).await?;
            let request = async || Ok(credential::request(&api).await?);
            let (token, _) = wait::until(activity, call_timeout, request).await?;
            let (url, ca) = (HostPort::from(*server).url(), files::read(ca_file)?);
            credential::save(&Kubeconfig::new("kubernetes", &url, &ca, NAME, token))
        }
        AgentStep::Start => {
            systemd::set_enabled(UNIT, true).await?;
            with_log(NAME, systemd::restart(UNIT).await.map_err(Problem::from)).await
        }
        AgentStep::Await(settings) => {
            let limit = SETTLING + settings.cluster.lease_duration();
            with_log(NAME, wait::until(activity, limit, async || is_settled(settings).await).await)
                .await
        }
        AgentStep::Remove => remove().await,
    }
}

async fn is_settled(settings: &Settings) -> Result<(), NotYet> {
    let status = agent::status().await.map_err(NotYet::Because)?;
    if status.settings != *settings {
        return because("it still runs with other settings");
    }
    status.unsettled().map_or(Ok(()), because)
}

/// The settings go first: without them the agent removes its Lease entry as it stops, and never
/// starts again. The unit file goes last, since it shows a second run that there is more to do.
async fn remove() -> Result<(), Problem> {
    delete::remove(Path::new(SETTINGS))?;
    if systemd::unit(UNIT).await?.is_some() {
        systemd::stop(UNIT).await?;
    }
    if files::exists(Path::new(UNIT_FILE))? {
        systemd::set_enabled(UNIT, false).await?;
    }
    service_files::remove(FILES)?;
    service_files::remove_directories_of(BINARY_COPY)?;
    delete::remove_if_empty(Path::new(SETTINGS_DIR))?;
    Ok(systemd::reload().await?)
}
