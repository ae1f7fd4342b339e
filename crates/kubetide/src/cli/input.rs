//! What the commands that change a host share: flags, the config file, and the host's lock.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, Instant};

pub use kubetide_core::codec::duration::parse as parse_duration;
use kubetide_core::codec::patch::Patches;
use kubetide_core::config::{
    ConfigFile, HostDefaults, InitConfig, InitFlags, NodeRegistration, PatchDir,
};
use kubetide_core::engine::Failure;
use kubetide_core::health::checks::is_ignored;
use kubetide_core::kube::{CriSocket, KubernetesVersion};
use kubetide_core::planner::setup::preflight::STRICTER_THAN_KUBEADM;
use kubetide_core::render::kubeconfig::Kubeconfig;
use kubetide_core::{Code, Fact, Problem, planner, problem};
use kubetide_drivers::host_lock::{self, HostLock, LockError};
use kubetide_drivers::{files, machine, network, state};

use crate::binary_name;
use crate::engine::Mode;
use crate::observe::admin;
use crate::output;
use crate::output::Progress;
use crate::output::report::Format;

#[derive(clap::Args)]
pub struct HostArgs {
    /// A kubeadm configuration file
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The container runtime's socket [default: the one found]
    #[arg(long, value_name = "SOCKET")]
    pub cri_socket: Option<CriSocket>,
    /// Checks whose errors are shown as warnings, or "all"
    #[arg(long, value_name = "CHECKS", value_delimiter = ',')]
    ignore_preflight_errors: Vec<String>,
    /// Phases to skip
    #[arg(long, value_name = "PHASES", value_delimiter = ',')]
    skip_phases: Vec<String>,
    /// Show what would be done, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    pub output: Format,
}

impl HostArgs {
    pub fn ignored_checks(&self) -> Vec<String> {
        without_blanks(&self.ignore_preflight_errors)
    }

    pub fn skipped_phases(&self) -> Vec<String> {
        without_blanks(&self.skip_phases)
    }

    pub fn file(&self) -> Result<Option<ConfigFile>, Failure> {
        self.config.as_deref().map(config_file).transpose()
    }
}

/// The flags of every command that changes something and has no configuration file.
#[derive(clap::Args)]
pub struct RunArgs {
    /// Show what would be done, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    pub output: Format,
}

impl RunArgs {
    pub fn mode(&self, is_confirmed: bool) -> Mode {
        Mode::new(self.dry_run, is_confirmed)
    }
}

#[derive(clap::Args)]
pub struct AdminArgs {
    /// An admin kubeconfig [default: $KUBECONFIG, ~/.kube/config, /etc/kubernetes/admin.conf]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
}

impl AdminArgs {
    /// Checks that it parses, so that a bad file is not mistaken for a cluster that is down.
    pub fn find(&self) -> Result<PathBuf, Problem> {
        let path = admin::kubeconfig(self.kubeconfig.as_deref())?;
        let named =
            |problem: Problem| Problem::new(problem.code, problem.summary).of(path.display());
        Kubeconfig::parse(&files::read(&path)?).map_err(named)?;
        Ok(path)
    }
}

/// Templates often give `--flag=` for an empty list.
pub fn without_blanks(values: &[String]) -> Vec<String> {
    values.iter().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty()).collect()
}

/// Under the name `kubeadm`, a duplicate key or a misspelt field only warns.
pub fn config_file(path: &Path) -> Result<ConfigFile, Failure> {
    if !binary_name::is_kubeadm() {
        return strict_config_file(path);
    }
    ConfigFile::parse_leniently(&path.display().to_string(), &read_bounded(path)?)
        .map_err(Failure::usage)
}

pub fn strict_config_file(path: &Path) -> Result<ConfigFile, Failure> {
    ConfigFile::parse(&path.display().to_string(), &read_bounded(path)?).map_err(Failure::usage)
}

fn read_bounded(path: &Path) -> Result<Vec<u8>, Failure> {
    files::read_bounded(path).map_err(|error| Failure::usage(error.into()))
}

pub fn init_config(
    file: Option<&Path>,
    flags: &InitFlags,
    host: &HostDefaults,
    progress: &Progress,
) -> Result<InitConfig, Failure> {
    let file = file.map(config_file).transpose()?;
    resolved(InitConfig::resolve(file.as_ref(), flags, host), progress)
}

/// Fills in the directory's contents, and returns a warning for each file that is ignored.
pub fn read_patches(directory: &mut PatchDir) -> Result<Vec<String>, Problem> {
    let Some(dir) = &directory.path else { return Ok(Vec::new()) };
    let read = |path: PathBuf| {
        let bytes = if Patches::concerns(&path) { files::read_bounded(&path)? } else { Vec::new() };
        Ok::<_, Problem>((path, bytes))
    };
    let listed = files::list_deep(dir).map_err(|error| Problem::from(error).of("the patches"))?;
    let (contents, warnings) =
        Patches::read(listed.into_iter().map(read).collect::<Result<_, _>>()?)?;
    directory.contents = contents;
    Ok(warnings)
}

/// What `init` and `join` add to a configuration once it is resolved.
pub fn complete(
    node: &mut NodeRegistration,
    patches: &mut PatchDir,
    progress: &Progress,
) -> Result<(), Failure> {
    if binary_name::is_kubeadm() {
        node.ignore_preflight_errors.extend(STRICTER_THAN_KUBEADM.map(str::to_lowercase));
    }
    read_patches(patches).map_err(Failure::usage)?.iter().for_each(|it| progress.warn(it));
    Ok(())
}

pub fn check_phases(
    skipped: &[String],
    phases: &[&str],
    progress: &Progress,
) -> Result<(), Failure> {
    let warnings = planner::check_phases(skipped, phases).map_err(Failure::usage)?;
    warnings.iter().for_each(|warning| progress.warn(warning));
    Ok(())
}

/// Secrets are parsed here and not by clap, whose errors quote the value.
pub fn secret<T: FromStr<Err = Problem>>(
    flag: &str,
    text: Option<&str>,
) -> Result<Option<T>, Failure> {
    let named = |problem: Problem| Failure::usage(problem.of(flag));
    text.map(str::parse).transpose().map_err(named)
}

/// Hides whatever looks like a token's secret or a certificate key, for one that lands in the
/// wrong place on a command line.
pub fn without_secrets(message: &str) -> String {
    const SHORTEST_SECRET: usize = 16;
    let hide = |piece: &str| {
        let word = piece.trim_end_matches(|character: char| !character.is_ascii_alphanumeric());
        if word.len() >= SHORTEST_SECRET {
            piece.replacen(word, "<hidden>", 1)
        } else {
            piece.to_owned()
        }
    };
    message
        .split_inclusive(|character: char| !character.is_ascii_alphanumeric())
        .map(hide)
        .collect()
}

pub async fn host_defaults() -> (HostDefaults, Fact<KubernetesVersion>) {
    let (version, address, ipv6) = tokio::join!(
        machine::kubelet_version(),
        network::default_address(),
        network::default_ipv6_address()
    );
    let defaults = HostDefaults {
        hostname: machine::hostname(),
        default_address: address.ok().flatten(),
        default_ipv6_address: ipv6.ok().flatten(),
        kubelet_version: version.known().cloned(),
        cri_sockets: machine::cri_sockets(),
    };
    (defaults, version)
}

/// Unpacks a resolved configuration, and shows its warnings.
pub fn resolved<T>(
    result: Result<(T, Vec<String>), Problem>,
    progress: &Progress,
) -> Result<T, Failure> {
    let (config, warnings) = result.map_err(Failure::usage)?;
    warnings.iter().for_each(|warning| progress.advise(warning));
    Ok(config)
}

/// Takes the host lock. A dry run does not need it.
pub fn claim_host(
    command: &str,
    mode: Mode,
    ignored_checks: &[String],
) -> Result<Option<HostLock>, Failure> {
    const CHECK: &str = "IsPrivilegedUser";
    if !machine::is_root() && !is_ignored(ignored_checks, CHECK) {
        let problem = problem!(NotRoot, "{command} must run as root [{CHECK}]");
        return Err(Failure::refused(problem.next(format!("sudo kubetide {command} ..."))));
    }
    if mode == Mode::DryRun {
        return Ok(None);
    }
    if command != super::maintain::COMMAND {
        await_timer();
    }
    let lock = take_lock(host_lock::PATH, command)?;
    state::delete_temporary_files()?;
    Ok(Some(lock))
}

pub fn take_lock(path: &str, command: &str) -> Result<HostLock, Failure> {
    host_lock::take(Path::new(path), command).map_err(|error| match error {
        LockError::Held { .. } => {
            Failure::refused(Problem::new(Code::Busy, error.to_string()).next("wait for it to end"))
        }
        LockError::File(error) => error.into(),
    })
}

/// Nobody chose the moment of the timer's work, so it must not make a script fail.
fn await_timer() {
    const LIMIT: Duration = Duration::from_mins(15);
    let is_at_work = || {
        host_lock::holder(host_lock::PATH.as_ref())
            .is_some_and(|it| it.starts_with("kubetide maintain,"))
    };
    let started = Instant::now();
    if is_at_work() {
        output::to_stderr(
            "waiting for the timer's work to end; to stop it: systemctl stop kubetide-maintain\n",
        );
    }
    while is_at_work() && started.elapsed() < LIMIT {
        std::thread::sleep(Duration::from_millis(200));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stray_token_is_hidden_and_long_flags_are_not() {
        assert_eq!(
            without_secrets("'abcdef.0123456789abcdef' for --discovery-token-ca-cert-hash"),
            "'abcdef.<hidden>' for --discovery-token-ca-cert-hash"
        );
    }
}
