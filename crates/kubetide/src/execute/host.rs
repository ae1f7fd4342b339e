//! Steps on this host's files and services.

use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use kubetide_core::base::words::{count, some_of};
use kubetide_core::config::UnmountFlag;
use kubetide_core::fleet::rotation::RotationRecord;
use kubetide_core::kube::paths;
use kubetide_core::planner::setup::KUBELET;
use kubetide_core::render::kubeconfig::Credential;
use kubetide_core::state::{Finished, JOURNAL, RECORD, UPGRADE};
use kubetide_core::state::{MOVE, ROTATION};
use kubetide_core::step::{FileStep, HealthWait, KubeletStep, StateStep};
use kubetide_core::{Problem, render};
use kubetide_drivers::api::Api;
use kubetide_drivers::cgroups::Hierarchies;
use kubetide_drivers::{delete, files, mounts, pki, state, systemd};

use super::in_background;
use crate::observe::{self, read_kubeconfig};
use crate::output::Activity;
use crate::wait::{self, because};

pub fn keep_state(step: &StateStep) -> Result<(), Problem> {
    match step {
        StateStep::Begin { record, journal } => {
            // A stale journal beside the new record would pass for this operation's.
            state::discard(JOURNAL)?;
            state::write(RECORD, record)?;
            state::write(JOURNAL, journal)
        }
        StateStep::NameCluster { ca } => {
            let pin = pki::pins(&files::read(ca)?)?.into_iter().next();
            state::update_record(|record| record.cluster = pin)
        }
        StateStep::Finish => {
            let finished = Finished {
                at: Timestamp::now(),
                kubelet_keys_created: observe::kubelet_keys_created(),
            };
            state::update_record(|record| {
                record.finished = record.finished.take().or(Some(finished))
            })?;
            state::discard(JOURNAL)
        }
        StateStep::WriteJournal(journal) => state::write(JOURNAL, journal),
        StateStep::Forget => state::forget(),
        StateStep::BeginUpgrade(attempt) | StateStep::KeepEtcd(attempt) => {
            state::write(UPGRADE, attempt)
        }
        StateStep::EndUpgrade => state::discard(UPGRADE),
        StateStep::SaveRotation(record) => state::write(
            ROTATION,
            &RotationRecord { at: Some(Timestamp::now()), ..*record.clone() },
        ),
        StateStep::SaveMove(record) => state::write(MOVE, record),
        StateStep::NoteCa(_) | StateStep::NoteAddress(_) if state::load()?.record.is_none() => {
            Ok(())
        }
        StateStep::NoteCa(pin) => state::update_record(|record| record.cluster = Some(pin.clone())),
        StateStep::NoteAddress(address) => {
            state::update_record(|record| record.address = record.address.and(Some(*address)))
        }
    }
}

pub async fn change_files(step: &FileStep, activity: &Activity<'_>) -> Result<(), Problem> {
    match step.clone() {
        FileStep::Write { path, mode, contents } => write(&path, contents.expose(), mode),
        FileStep::CreateDir { path, mode } => Ok(files::create_dir(&path, mode)?),
        FileStep::Discard { path } => Ok(delete::remove(&path)?),
        FileStep::Delete { dir, entries, .. } => {
            in_background(move || each(&entries, |entry| delete::remove(&dir.join(entry)))).await
        }
        FileStep::DeleteEmpty { dirs } => each(&dirs, |dir| delete::remove_if_empty(dir).map(drop)),
        FileStep::SetAside { dir, entries, to, .. } => {
            in_background(move || {
                to.ancestors().nth(1).map_or(Ok(()), |copy| files::create_dir(copy, 0o700))?;
                files::create_dir(&to, 0o700)?;
                each(&entries, |entry| delete::move_aside(&dir.join(entry), &to.join(entry)))
            })
            .await
        }
        FileStep::Unmount { paths, flags, .. } => unmount(&paths, &flags, activity).await,
    }
}

pub async fn unmount(
    paths: &[PathBuf],
    flags: &[UnmountFlag],
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    let detached = mounts::unmount_all(paths, flags).await?;
    if !detached.is_empty() {
        activity.progress.warn(&format!(
            "detached {} that would not unmount; whatever uses it still can: {}",
            count(detached.len(), "mount"),
            some_of(detached.iter().map(|point| point.display()))
        ));
    }
    Ok(())
}

/// Goes on past a failure, and reports them all.
fn each<T: AsRef<Path>>(
    paths: &[T],
    act: impl Fn(&Path) -> Result<(), files::FileError>,
) -> Result<(), Problem> {
    let errors: Vec<_> = paths.iter().filter_map(|path| act(path.as_ref()).err()).collect();
    let mut errors = errors.into_iter();
    let Some(first) = errors.next() else { return Ok(()) };
    Err(Problem::from(first).details(errors.map(|error| error.to_string())))
}

pub async fn drive_kubelet(step: &KubeletStep, activity: &Activity<'_>) -> Result<(), Problem> {
    let kubeconfig = Path::new(paths::KUBELET_CONF);
    match step {
        KubeletStep::Restart => {
            // Only packages bring it. A kubelet that starts without it sees new manifests 20 s late.
            files::create_dir(Path::new(paths::MANIFESTS_DIR), 0o700)?;
            Ok(systemd::restart(systemd::KUBELET).await?)
        }
        KubeletStep::Install(install) => super::script::install_kubelet(install).await,
        KubeletStep::Stop => Ok(systemd::stop(systemd::KUBELET).await?),
        KubeletStep::DeleteCgroups { paths, slices, kill } => {
            delete_cgroups(paths, slices, kill, activity).await
        }
        KubeletStep::AwaitCredential { certificate, limit } => {
            let issued = wait::until(activity, *limit, async || {
                if read_kubeconfig(kubeconfig).is_ok() && certificate.exists() {
                    return Ok(());
                }
                because("the cluster has not signed it yet")
            });
            with_log("kubelet", issued.await).await
        }
        KubeletStep::UseRotatedCertificate { certificate } => {
            let credential = Credential::CertificateFile(certificate.clone());
            let text = read_kubeconfig(kubeconfig)?.with_credential(credential).to_yaml();
            Ok(files::write(kubeconfig, text.expose(), 0o600)?)
        }
    }
}

/// The directories are deleted before the slices are stopped: the kernel allows that only if there
/// is nothing left for systemd to kill.
async fn delete_cgroups(
    paths: &[PathBuf],
    slices: &[String],
    kill: &[PathBuf],
    activity: &Activity<'_>,
) -> Result<(), Problem> {
    /// A process that is exiting is no longer listed, and still holds its cgroup.
    const LIMIT: Duration = Duration::from_secs(10);
    let hierarchies = Hierarchies::mounted()?;
    let delete = async || {
        let attempt = async || {
            let deleted = hierarchies.kill(kill).and_then(|()| hierarchies.delete(paths));
            deleted.or_else(|it| because(it.to_string()))
        };
        wait::until(activity, LIMIT, attempt).await.map_err(|problem| {
            problem.next("see what is in it with systemd-cgls, then run again: kubetide reset")
        })
    };
    delete().await?;
    if slices.is_empty() {
        return Ok(());
    }
    systemd::stop_slices(slices).await?;
    // As one slice stops, systemd may make its siblings' and parents' directories again.
    delete().await
}

pub async fn await_health(wait: &HealthWait, activity: &Activity<'_>) -> Result<(), Problem> {
    let endpoint = Api::unverified(&wait.url)?;
    let healthy =
        wait::until(activity, wait.limit, async || Ok(endpoint.text(&wait.url).await.map(drop)?))
            .await;
    if wait.program == KUBELET {
        return with_log("kubelet", healthy).await;
    }
    healthy.map_err(|problem| problem.next(read_pod_log(wait.program)))
}

/// A missing directory gets the mode that kubeadm gives it.
pub fn write(path: &Path, text: &str, mode: u32) -> Result<(), Problem> {
    if let Some(directory) = path.parent() {
        files::create_dir(directory, render::dir_mode(directory))?;
    }
    Ok(files::write(path, text, mode)?)
}

pub fn read_pod_log(program: &str) -> String {
    format!("read its log: tail /var/log/pods/kube-system_{program}-*/*/*.log")
}

/// Adds a unit's last log lines to a failure.
pub async fn with_log(unit: &str, result: Result<(), Problem>) -> Result<(), Problem> {
    const LINES: usize = 5;
    let Err(problem) = result else { return Ok(()) };
    let lines = systemd::last_log_lines(unit, LINES).await.unwrap_or_default();
    Err(problem
        .details(lines.iter().map(|line| format!("{unit}: {line}")))
        .next(format!("read more with: journalctl -u {unit}; then run the same command again")))
}
