//! `kubetide host serve`: a host's end of the connection from `apply` or `destroy`.
//!
//! When the workstation goes away, the lock goes at once, but what has begun is finished: half a
//! reconfiguration would leave a node broken, with nobody there to roll it back.

mod addons;
mod cluster;
mod command;
mod drain;
mod input;
mod keys;
mod outgoing;
mod preflight;

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kubetide_core::engine::{Exit, Failure};
use kubetide_core::etcd::Port;
use kubetide_core::facts::Owner;
use kubetide_core::fleet::HostFile;
use kubetide_core::kube::paths;
use kubetide_core::planner::prepare;
use kubetide_core::state::{STATE_DIR, set_aside_file};
use kubetide_core::{Problem, problem};
use kubetide_drivers::accounts;
use kubetide_drivers::etcd::probe_port;
use kubetide_drivers::host_lock::{self, HostLock, LockError};
use kubetide_drivers::{files, install, machine};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::execute::copy_program;
use crate::fleet::protocol::{HEARTBEAT, HELLO, Reply, Request, SILENCE};
use crate::fleet::protocol_error;
use crate::observe::agent::OWN_BINARY;
use crate::observe::{self, reports};
use crate::output::{self, Progress, Style};
use crate::supply;
use crate::wait::{self, because};

const PHASE: &str = "apply";

/// For a command that an earlier run left running here.
const BUSY_LIMIT: Duration = Duration::from_mins(15);

struct Server {
    lock: RefCell<Option<HostLock>>,
    /// The binary that runs the commands. An agent's unit will name it.
    program: RefCell<PathBuf>,
    backup: RefCell<Option<std::fs::File>>,
}

pub async fn run() -> Result<(), Failure> {
    let installed = std::env::current_exe().ok().filter(|path| path.exists());
    let program = RefCell::new(installed.unwrap_or(OWN_BINARY.into()));
    let server = Server { lock: RefCell::default(), backup: RefCell::default(), program };
    output::print(HELLO)?;

    std::thread::spawn(|| {
        while output::print("").is_ok() {
            std::thread::sleep(HEARTBEAT);
        }
    });
    let (heard, mut lines) = mpsc::unbounded_channel();
    std::thread::spawn(move || input::listen(&heard));
    let (asked, mut requests) = mpsc::unbounded_channel();
    let listen = async {
        while let Ok(Some(line)) = timeout(SILENCE, lines.recv()).await {
            server.lock.borrow().iter().for_each(HostLock::touch);
            if line.is_some_and(|request| asked.send(request).is_err()) {
                break;
            }
        }
        server.lock.take();
        drop(asked);
    };
    let answer = async {
        while let Some(request) = requests.recv().await {
            let progress = Progress::new(Style::Json, false);
            let result = match request {
                Ok(request) => server.answer(request, &progress).await,
                Err(problem) => Err(problem.into()),
            };
            let result = result.map_err(|failure| failure.problems);
            output::print(&json!(Reply { result, warnings: progress.warnings() }).to_string())?;
        }
        Ok(())
    };
    tokio::join!(listen, answer).1
}

impl Server {
    async fn answer(&self, request: Request, progress: &Progress) -> Result<Value, Failure> {
        let program = self.program.borrow().clone();
        Ok(match request {
            Request::Lock { holder } => json!(self.take_lock(&holder, progress).await?),
            Request::Describe => {
                await_idle(progress).await?;
                json!(reports::host().await?)
            }
            Request::Check { file, config, peers } => {
                json!(preflight::check(&file, &config, peers).await?)
            }
            Request::Needs(order) => {
                let facts = observe::prepare::observe(&order, &[]).await?;
                let plan = prepare::plan(&order, &facts)
                    .map_err(|refusal| Failure::new(Exit::Refused, refusal.0))?;
                plan.warnings.iter().for_each(|warning| progress.warn(warning));
                json!(prepare::needs(&plan))
            }
            Request::Receive(stored) => json!(stored),
            Request::Trace(endpoint) => json!(reports::trace(&endpoint).await?),
            Request::Probe(endpoint) => json!(probe_port(&endpoint).await == Port::Open),
            Request::Blockers(nodes) => json!(reports::blockers(&nodes, progress).await?),
            Request::DescribeCluster(objects) => {
                json!(reports::cluster(paths::ADMIN_CONF.as_ref(), &objects).await?)
            }
            Request::JoinCredentials { for_control_plane } => {
                json!(cluster::join_credentials(for_control_plane, progress).await?)
            }
            Request::AdminConf => json!(
                observe::admin::for_outside(observe::read_kubeconfig(paths::ADMIN_CONF.as_ref())?)
                    .to_yaml()
            ),
            Request::Install => json!(self.install()?),
            Request::Capture(args) => json!(command::capture(&program, &args, progress).await?),
            Request::AddFiles { files, replaces } => json!(add_files(&files, replaces)?),
            Request::Stamps(paths) => json!(reports::stamps(&paths)),
            Request::NewKeys(rotated) => json!(observe::rotation::new_keys(rotated).await?),
            Request::OldUsers(rotated, switched) => {
                json!(observe::rotation::old_users(rotated, switched).await?)
            }
            Request::BootId => json!(machine::boot().map(|it| it.id)),
            Request::NeedsReboot => json!(machine::needs_reboot().await),
            Request::Discard => json!(supply::discard_incoming()),
            Request::TakeBackup { name, flags } => {
                let (name, file) =
                    outgoing::take(&program, name.as_deref(), flags, progress).await?;
                self.backup.replace(Some(file));
                json!(name)
            }
            Request::ReadBackup => json!(outgoing::next_chunk(
                self.backup.borrow().as_ref().ok_or_else(protocol_error)?
            )?),
            Request::Run { args, input } => {
                json!(command::run(&program, &args, &input, progress).await?)
            }
            Request::Perform(order) => json!(cluster::perform(order, progress).await?),
        })
    }

    /// A holder that no longer touches the lock has lost its workstation, and is about to notice.
    async fn take_lock(&self, holder: &str, progress: &Progress) -> Result<(), Problem> {
        if self.lock.borrow().is_some() {
            return Ok(());
        }
        let path = Path::new(host_lock::APPLY);
        let first_seen = files::modified(path)?;
        let attempt = async || match host_lock::take(path, holder) {
            Ok(lock) => Ok(lock),
            Err(LockError::File(error)) => Err(Problem::from(error).into()),
            Err(LockError::Held { holder }) => {
                if holder.is_empty() || files::modified(path).is_ok_and(|now| now == first_seen) {
                    return because(format!("it is held by {holder}"));
                }
                let problem = problem!(Busy, "another run holds the lock: {holder}");
                Err(problem.next("wait for it to end").into())
            }
        };
        let lock =
            wait::step(progress, "lock", PHASE, "take the lock", 2 * SILENCE, attempt).await?;
        self.lock.replace(Some(lock));
        Ok(())
    }

    fn install(&self) -> Result<(), Problem> {
        let path = install::bin_dir().join("kubetide");
        copy_program(&path)?;
        self.program.replace(path);
        Ok(())
    }
}

fn add_files(wanted: &[HostFile], replaces: bool) -> Result<(), Problem> {
    for file in wanted.iter().filter(|file| replaces || !file.path.exists()) {
        if let Ok(old) = std::fs::read(&file.path)
            && !set_aside_file(&file.path).exists()
        {
            files::create_dir(STATE_DIR.as_ref(), 0o700)?;
            files::write(
                &set_aside_file(&file.path),
                old,
                accounts::owner(&file.path)?.map_or(0o600, |it| it.mode),
            )?;
        }
        files::write(&file.path, file.bytes(), file.mode)?;
        if let Some(owner) = &file.owner {
            let (user, group) = owner.ids(&accounts::observe()?);
            accounts::give(&file.path, Owner { user, group, mode: file.mode })?;
        }
    }
    Ok(())
}

async fn await_idle(progress: &Progress) -> Result<(), Problem> {
    let is_idle = async || host_lock::holder(host_lock::PATH.as_ref()).map_or(Ok(()), because);
    let text = format!("wait for the command that is changing {}", machine::hostname());
    match is_idle().await {
        Ok(()) => Ok(()),
        Err(_) => wait::step(progress, "await-quiet", PHASE, &text, BUSY_LIMIT, is_idle).await,
    }
}
