//! Giving this host another kubelet, with the operator's script.

use std::path::Path;
use std::time::Duration;

use kubetide_core::config::{Timeouts, duration};
use kubetide_core::planner::apply::upgrade::check_installed;
use kubetide_core::render::kubelet;
use kubetide_core::render::manifests::Component;
use kubetide_core::step::{KubeletInstall, RolloutStep};
use kubetide_core::{Problem, paths};
use kubetide_drivers::cri::Cri;
use kubetide_drivers::program::{self, ProgramError};
use kubetide_drivers::{files, machine};

use super::{PHASE, RESTARTING, take, wait_for};
use crate::observe::this_host;
use crate::output::{Activity, Progress};
use crate::wait::because;

/// It is given to its interpreter, since `/run` often allows no programs.
const SCRIPT: &str = "/run/kubetide-install-kubelet";
/// Less than the next `apply` waits for a host that is still at work.
const SCRIPT_LIMIT: Duration = Duration::from_mins(10);
const LAST_LINES: usize = 10;

pub async fn install(order: &KubeletInstall, progress: &Progress) -> Result<(), Problem> {
    let result = install_and_restart(order, progress).await;
    result.map_err(|problem| match order.restarts {
        true => problem.detail("the Node stays cordoned until an apply has finished it"),
        false => problem,
    })
}

async fn install_and_restart(order: &KubeletInstall, progress: &Progress) -> Result<(), Problem> {
    let work = async |_: &Activity<'_>| run_script(order).await;
    progress.step("run-script", PHASE, "run installKubelet".into(), work).await?;
    // Where the kubelet is not on the path, only its Node can tell.
    if let Some(has) = machine::kubelet_version().await.known() {
        check_installed(has, &order.to)?;
    }
    if !order.restarts {
        return Ok(());
    }
    let config = files::read_optional(paths::KUBELET_CONFIG.as_ref())?;
    let health_url = config.as_deref().and_then(kubelet::health_url_in);
    let limit = Timeouts::default().kubelet_health_check;
    take([RolloutStep::RestartKubelet { health_url, node: None, limit }.into()], progress).await
}

/// Another release of the kubelet makes other UIDs of the same manifests. It starts those pods beside
/// the old ones, which go on answering health checks until it stops them, seconds later.
pub async fn await_static_pods(progress: &Progress) -> Result<(), Problem> {
    let cri = Cri::new(&this_host::usual_layout().await?.0.socket())?;
    let settled = wait_for(progress, "static pods", RESTARTING, async || {
        let (newest, containers, pods) =
            tokio::try_join!(cri.component_runs(), cri.containers(), cri.sandboxes())?;
        for component in Component::ALL.into_iter().filter(|it| it.manifest_path().exists()) {
            let statics = || pods.iter().filter(|pod| pod.is_static(component));
            let own = containers.iter().filter(|it| it.name == component.name() && it.running);
            let running =
                own.filter(|it| statics().any(|pod| pod.id == it.sandbox)).map(|it| &it.id);
            let newest = newest.iter().find(|run| run.component == component);
            if newest.is_none_or(|run| !running.eq([&run.id])) {
                return because(format!("the new kubelet has yet to take {component} over"));
            }
        }
        Ok(())
    });
    settled.await.map_err(|problem| problem.next("run there: kubetide doctor"))
}

async fn run_script(KubeletInstall { script, to, .. }: &KubeletInstall) -> Result<(), Problem> {
    files::write(Path::new(SCRIPT), script.text(), 0o600)?;
    let variable = format!("KUBERNETES_VERSION={to}");
    let argv = [vec!["env", &variable], script.interpreter(), vec![SCRIPT]].concat();
    let result = program::run_script(&argv, SCRIPT_LIMIT).await;
    // Only root can read one that stays, and the next boot takes it.
    let _ = std::fs::remove_file(SCRIPT);
    let problem = match result {
        Ok(_) => return Ok(()),
        Err(ProgramError::Failed { stdout, message, .. }) => {
            let last = |text: &str| {
                let skipped = text.lines().count().saturating_sub(LAST_LINES);
                Vec::from_iter(text.lines().skip(skipped).map(String::from))
            };
            Problem::new("installKubelet failed").details(last(&stdout)).details(last(&message))
        }
        Err(ProgramError::TimedOut { limit, .. }) => {
            Problem::new(format!("installKubelet did not end in {}", duration::format(limit)))
        }
        Err(error) => Problem::new(error.to_string()),
    };
    Err(problem.next("mend the script or the host, then apply again"))
}
