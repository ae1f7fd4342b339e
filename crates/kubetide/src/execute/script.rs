//! Running the operator's scripts on this host.

use std::path::Path;
use std::time::Duration;

use kubetide_core::codec::duration;
use kubetide_core::fleet::Script;
use kubetide_core::planner::apply::install_kubelet::check_installed;
use kubetide_core::step::KubeletInstall;
use kubetide_core::{Problem, problem};
use kubetide_drivers::program::{self, ProgramError};
use kubetide_drivers::{files, machine};

/// It is passed to its interpreter, since `/run` is often mounted `noexec`.
const SCRIPT: &str = "/run/kubetide-script";
/// Less than the next `apply` waits for a busy host.
const SCRIPT_LIMIT: Duration = Duration::from_mins(10);
/// A distribution's updates take longer.
const PATCHING_LIMIT: Duration = Duration::from_hours(1);
const LAST_LINES: usize = 10;

pub async fn install_kubelet(install: &KubeletInstall) -> Result<(), Problem> {
    if let Some(script) = &install.script {
        let variable = format!("KUBERNETES_VERSION={}", install.to);
        run_script("installKubelet", script, &[&variable], SCRIPT_LIMIT)
            .await
            .map_err(|problem| problem.next("fix the script or the host, then apply again"))?;
    }
    // If the kubelet is not on `PATH`, only its Node can show its version.
    machine::kubelet_version().await.known().map_or(Ok(()), |has| check_installed(has, &install.to))
}

pub async fn before_reboot(script: &Script) -> Result<(), Problem> {
    let run = run_script("the script", script, &[], PATCHING_LIMIT);
    run.await.map_err(|problem| {
        problem
            .detail("the Node stays cordoned")
            .next("fix the script or the host, then run the same command again")
    })
}

async fn run_script(
    name: &str,
    script: &Script,
    variables: &[&str],
    limit: Duration,
) -> Result<(), Problem> {
    files::write(Path::new(SCRIPT), script.text(), 0o600)?;

    let argv = [vec!["env"], variables.to_vec(), script.interpreter(), vec![SCRIPT]].concat();
    let result = program::run_script(&argv, limit).await;
    // If it stays, only root can read it, and the next boot clears `/run`.
    let _ = std::fs::remove_file(SCRIPT);
    let problem = match result {
        Ok(_) => return Ok(()),
        Err(ProgramError::Failed { stdout, message, .. }) => {
            let last = |text: &str| {
                let skipped = text.lines().count().saturating_sub(LAST_LINES);
                Vec::from_iter(text.lines().skip(skipped).map(String::from))
            };
            problem!(CommandFailed, "{name} failed").details(last(&stdout)).details(last(&message))
        }
        Err(ProgramError::TimedOut { limit, .. }) => {
            problem!(Timeout, "{name} did not finish within {}", duration::format(limit))
        }
        Err(error) => Problem::from(error),
    };
    Err(problem)
}
