//! Steps that install what a node needs, and take it away again.

use std::path::Path;
use std::time::Duration;

use kubetide_core::bundle::{Content, Image, Located};
use kubetide_core::kube::CriSocket;
use kubetide_core::kube::programs::Program;
use kubetide_core::render::host::CONTAINERD_DIRS;
use kubetide_core::step::PrepareStep;
use kubetide_core::{Problem, problem};
use kubetide_drivers::cri::{Cri, containerd};
use kubetide_drivers::{bundle, install, kernel, systemd};

use super::host::with_log;
use super::in_background;
use crate::output::Activity;
use crate::supply::Supply;
use crate::wait::{self, because};

const RUNTIME_LIMIT: Duration = Duration::from_mins(1);

pub async fn perform(
    supply: Option<&Supply>,
    step: &PrepareStep,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    let fetch = async |content| {
        supply
            .ok_or_else(|| problem!(Internal, "this command installs nothing"))?
            .fetch(&content, activity)
            .await
    };
    match step.clone() {
        PrepareStep::Fetch(content) => fetch(content).await.map(drop),
        PrepareStep::Install { build, dir } => {
            let from = fetch(Content::Program(build.clone())).await?;
            in_background(move || install::program(&build, &from, &dir)).await
        }
        PrepareStep::Write { path, mode, contents } => {
            install::write(&path, contents.expose(), mode)
        }
        PrepareStep::NoteSandboxImage(image) => {
            install::update(|record| record.sandbox_image = Some(image))
        }
        PrepareStep::LoadModules(names) => {
            if let Err(error) = kernel::load_modules(&names).await {
                activity
                    .progress
                    .warn(&format!("{error}; most pod networks need {}", names.join(" and ")));
            }
            Ok(())
        }
        PrepareStep::SetSysctls(settings) => {
            Ok(settings.iter().try_for_each(|(name, value)| kernel::set_sysctl(name, value))?)
        }
        PrepareStep::SwapOff => Ok(kernel::swap_off().await?),
        PrepareStep::Enable(unit) => {
            systemd::set_enabled(unit, true).await?;
            Ok(systemd::reload().await?)
        }
        PrepareStep::StartRuntime { unit, socket } => {
            with_log(unit, start_runtime(unit, &socket, activity).await).await
        }
        PrepareStep::Import { socket, image } => {
            import(&socket, &image, &fetch(Content::Image(image.clone())).await?, activity).await
        }
        PrepareStep::Unpin { socket, images } => {
            for image in &images {
                if Cri::new(&socket)?.has_image(image).await? {
                    containerd::set_pinned(&socket, image, false).await?;
                }
            }
            install::update(|record| record.images.retain(|image| !images.contains(image)))
        }
        PrepareStep::Disable(units) => {
            for unit in units {
                systemd::stop(unit).await?;
                systemd::set_enabled(unit, false).await?;
            }
            Ok(())
        }
        PrepareStep::Forget => {
            systemd::reload().await?;
            install::forget()
        }
    }
}

async fn start_runtime(
    unit: &str,
    socket: &CriSocket,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    if install::record()?.is_some_and(|record| record.programs.contains_key(&Program::Containerd)) {
        install::claim_dirs(CONTAINERD_DIRS.map(Path::new))?;
    }
    systemd::restart(unit).await?;
    let cri = Cri::new(socket)?;
    wait::until(activity, RUNTIME_LIMIT, async || Ok(cri.describe().await.map(drop)?)).await
}

async fn import(
    socket: &CriSocket,
    image: &Image,
    from: &Located,
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    install::update(|record| record.images.extend([image.name.clone()]))?;
    containerd::import(socket, bundle::stream(from)?).await?;
    containerd::set_pinned(socket, &image.name, true).await?;
    // The CRI plugin learns of both from events.
    let (cri, wanted) = (Cri::new(socket)?, Some((Some(image.id.clone()), true)));
    let is_listed = async || match cri.image(&image.name).await? == wanted {
        true => Ok(()),
        false => because("the runtime does not list it as pinned"),
    };
    wait::until(activity, RUNTIME_LIMIT, is_listed).await
}
