//! Steps on the timer that runs `maintain`.

use std::path::Path;

use kubetide_core::Problem;
use kubetide_core::render::host::UNIT_DIR;
use kubetide_core::render::timer::{BINARY_COPY, METRICS, SERVICE, SOCKET, TIMER, UNITS};
use kubetide_core::state::maintenance::RECORD;
use kubetide_core::step::TimerStep;
use kubetide_drivers::systemd;

use super::service_files;
use crate::output::Activity;

pub async fn perform(step: &TimerStep, activity: &Activity<'_>) -> Result<(), Problem> {
    match step {
        TimerStep::CopyProgram => service_files::copy_program(BINARY_COPY),
        TimerStep::Start { with_socket: false } => {
            systemd::reload().await?;
            Ok(systemd::restart(TIMER).await?)
        }
        TimerStep::Start { with_socket: true } => {
            tokio::try_join!(
                systemd::set_enabled(SOCKET, true),
                systemd::set_enabled(TIMER, true)
            )?;
            systemd::restart(TIMER).await?;
            start_socket(activity).await;
            Ok(())
        }
        TimerStep::StartNew => {
            systemd::enable_new(&[SOCKET, TIMER]).await?;
            Ok(tokio::join!(systemd::start(TIMER), start_socket(activity)).0?)
        }
        TimerStep::Remove => remove().await,
    }
}

async fn start_socket(activity: &Activity<'_>) {
    if let Err(error) = systemd::start(SOCKET).await {
        activity.progress.warn(&format!("there will be no metrics: {error}"));
    }
}

/// The timer's unit goes last, since it shows a second run that there is more to do.
async fn remove() -> Result<(), Problem> {
    systemd::stop_and_disable(&[TIMER, SOCKET, SERVICE]).await?;
    let units = UNITS.map(|unit| Path::new(UNIT_DIR).join(unit));
    service_files::remove([RECORD, METRICS, BINARY_COPY])?;
    service_files::remove_directories_of(BINARY_COPY)?;
    service_files::remove(units)?;
    Ok(systemd::reload().await?)
}
