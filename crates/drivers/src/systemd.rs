//! Units, through `systemctl`, which unlike D-Bus also works on a host with no system bus.

use std::collections::{BTreeMap, BTreeSet};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use kubetide_core::facts::Unit;
use kubetide_core::health::vitals::Kubelet;

use crate::files;
use crate::program::{self, ProgramError};

pub const KUBELET: &str = "kubelet.service";

const QUERY_TIMEOUT: Duration = Duration::from_secs(15);
/// Longer than systemd's own 90 s, after which it kills a unit that will not stop.
const JOB_TIMEOUT: Duration = Duration::from_secs(120);

pub async fn unit(name: &str) -> Result<Option<Unit>, ProgramError> {
    let shown = show(name, "LoadState,ActiveState,UnitFileState").await?;
    let is = |key, wanted: &[&str]| values(&shown, key).any(|value| wanted.contains(&value));
    let active = !is("ActiveState", &["inactive", "failed"]);
    let exists = active || !is("LoadState", &["not-found", "masked"]);
    Ok(exists.then(|| Unit { active, enabled: is("UnitFileState", &["enabled", "static"]) }))
}

/// Also reloads the unit files, since a package or script may just have changed them.
pub async fn restart(name: &str) -> Result<(), ProgramError> {
    reload().await?;
    program::run(&["systemctl", "restart", name], "", JOB_TIMEOUT).await.map(drop)
}

pub async fn start(name: &str) -> Result<(), ProgramError> {
    program::run(&["systemctl", "start", name], "", JOB_TIMEOUT).await.map(drop)
}

pub async fn stop(name: &str) -> Result<(), ProgramError> {
    program::run(&["systemctl", "stop", name], "", JOB_TIMEOUT).await.map(drop)
}

/// The active slices that have `word` in their name.
pub async fn active_slices(word: &str) -> Result<BTreeSet<String>, ProgramError> {
    let pattern = format!("*{word}*.slice");
    let argv =
        ["systemctl", "list-units", "--state=active", "--plain", "--no-legend", "--full", &pattern];
    let listed = program::run(&argv, "", QUERY_TIMEOUT).await?;
    let name =
        |line: &str| line.split_whitespace().find(|it| it.ends_with(".slice")).map(Into::into);
    Ok(listed.lines().filter_map(name).collect())
}

/// This also stops every unit in them.
pub async fn stop_slices(names: &[String]) -> Result<(), ProgramError> {
    let argv = ["systemctl", "stop", "--"].into_iter().chain(names.iter().map(String::as_str));
    program::run(&Vec::from_iter(argv), "", JOB_TIMEOUT).await.map(drop)
}

pub async fn reload() -> Result<(), ProgramError> {
    program::run(&["systemctl", "daemon-reload"], "", JOB_TIMEOUT).await.map(drop)
}

/// Whether the unit starts at boot.
pub async fn set_enabled(name: &str, enabled: bool) -> Result<(), ProgramError> {
    let verb = if enabled { "enable" } else { "disable" };
    program::run(&["systemctl", verb, "--no-reload", name], "", JOB_TIMEOUT).await.map(drop)
}

/// In this order. A unit that does not exist is skipped.
pub async fn stop_and_disable(names: &[&str]) -> Result<(), ProgramError> {
    for name in names {
        if unit(name).await?.is_some() {
            stop(name).await?;
            set_enabled(name, false).await?;
        }
    }
    Ok(())
}

/// With `--root`, systemctl only makes the links, and systemd does not ask for a reload afterwards.
pub async fn enable_new(names: &[&str]) -> Result<(), ProgramError> {
    program::run(&[&["systemctl", "--root=/", "enable"], names].concat(), "", JOB_TIMEOUT)
        .await
        .map(drop)
}

/// `sd_notify`: tells systemd that the service is ready, and still alive.
pub struct Notifier(Option<(UnixDatagram, SocketAddr)>);

impl Notifier {
    /// Outside a unit, it does nothing.
    pub fn from_environment() -> Self {
        let open = || {
            let place = std::env::var("NOTIFY_SOCKET").ok()?;
            let address = place
                .strip_prefix('@')
                .map_or_else(|| SocketAddr::from_pathname(&place), SocketAddr::from_abstract_name);
            let socket = UnixDatagram::unbound().ok()?;
            socket.set_nonblocking(true).ok()?;
            Some((socket, address.ok()?))
        };
        Self(open())
    }

    /// A systemd that is too busy to listen must not hold the sender up.
    pub fn send(&self, message: &str) {
        if let Some((socket, address)) = &self.0 {
            let _ = socket.send_to_addr(message.as_bytes(), address);
        }
    }
}

pub async fn last_log_lines(name: &str, lines: usize) -> Result<Vec<String>, ProgramError> {
    journal(&["--unit", name, "--lines", &lines.to_string()]).await
}

async fn journal(options: &[&str]) -> Result<Vec<String>, ProgramError> {
    let argv = [&["journalctl", "--quiet", "--output=cat"], options].concat();
    Ok(program::run(&argv, "", QUERY_TIMEOUT).await?.lines().map(str::to_owned).collect())
}

/// Whether the kubelet runs. Its last run's log, from `since` on, is read if it has failed, or
/// if `wants_log`.
pub async fn kubelet_vitals(since: Timestamp, wants_log: bool) -> Result<Kubelet, ProgramError> {
    let shown = show(KUBELET, "SubState,NRestarts,InvocationID").await?;
    let is_down = values(&shown, "SubState")
        .any(|state| state.starts_with("auto-restart") || ["dead", "failed"].contains(&state));
    let restarts = values(&shown, "NRestarts").find_map(|number| number.parse().ok()).unwrap_or(0);
    let mut log = Vec::new();
    let is_stopped = values(&shown, "SubState").any(|state| state == "dead");
    if is_down && !is_stopped || wants_log {
        let since = format!("--since=@{}.{:06}", since.as_second(), since.subsec_microsecond());
        // Unlike --unit, these leave out systemd's own remarks.
        let own = match values(&shown, "InvocationID").find(|id| !id.is_empty()) {
            Some(id) => format!("_SYSTEMD_INVOCATION_ID={id}"),
            None => format!("_SYSTEMD_UNIT={KUBELET}"),
        };
        log = journal(&["--reverse", "--lines=400", &since, &own]).await?;
        log.reverse();
    }
    Ok(Kubelet { is_down, is_stopped, restarts, log })
}

/// The arguments that a unit's process runs with, or would be started with.
pub async fn command_line(name: &str) -> Result<Vec<String>, ProgramError> {
    let shown = show(name, "MainPID,ExecStart,Environment,EnvironmentFiles").await?;
    let read = |path: &str| files::read_optional(Path::new(path)).ok().flatten();
    let running = values(&shown, "MainPID").find_map(|pid| read(&format!("/proc/{pid}/cmdline")));
    // Between its fork and its exec, the process does not have its arguments yet.
    let is_started = |line: &String| line.contains("\0--") && !line.contains("--deserialize");
    Ok(match running.filter(is_started) {
        Some(arguments) => arguments.split_terminator('\0').map(str::to_owned).collect(),
        None => expand(&shown, read),
    })
}

/// What the unit starts. `None` too if its file has changed since systemd read it.
pub async fn binary(name: &str) -> Option<String> {
    let shown = show(name, "ExecStart,NeedDaemonReload").await.ok()?;
    let is_current = values(&shown, "NeedDaemonReload").all(|it| it == "no");
    let path =
        values(&shown, "ExecStart").find_map(|it| it.strip_prefix("{ path=")?.split(" ; ").next());
    path.filter(|_| is_current).map(String::from)
}

async fn show(name: &str, properties: &str) -> Result<String, ProgramError> {
    program::run(&["systemctl", "show", "--property", properties, name], "", QUERY_TIMEOUT).await
}

fn values<'a>(shown: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    shown.lines().filter_map(move |line| line.strip_prefix(key)?.strip_prefix('='))
}

fn expand(shown: &str, read: impl Fn(&str) -> Option<String>) -> Vec<String> {
    let mut assignments: Vec<_> = values(shown, "Environment").flat_map(words).collect();
    for entry in values(shown, "EnvironmentFiles") {
        let path = entry.rsplit_once(" (ignore_errors=").map_or(entry, |(path, _)| path);
        let text = read(path).unwrap_or_default().replace("\\\n", " ");
        assignments.extend(text.lines().map(|line| words(line).join(" ")));
    }
    let variables: BTreeMap<_, _> =
        assignments.iter().filter_map(|line| line.split_once('=')).collect();
    let command = values(shown, "ExecStart")
        .find_map(|line| line.split_once("argv[]=")?.1.split(" ; ").next());
    let expand_word = |word: &str| match word.strip_prefix('$') {
        Some(name) => words(variables.get(name.trim_matches(['{', '}'])).unwrap_or(&"")),
        None => vec![word.to_owned()],
    };
    command.unwrap_or_default().split_whitespace().flat_map(expand_word).collect()
}

/// A quote that is left open, as by a value that goes on in the next line, ends with the text.
fn words(text: &str) -> Vec<String> {
    ["", "\"", "'"].iter().find_map(|end| shlex::split(&format!("{text}{end}"))).unwrap_or_default()
}

/// In two seconds.
pub async fn reboot_soon() -> Result<(), ProgramError> {
    let argv = [
        "systemd-run",
        "--on-active=2",
        "--timer-property=AccuracySec=100ms",
        "systemctl",
        "reboot",
    ];
    crate::program::run(&argv, "", std::time::Duration::from_mins(1)).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stopped_units_arguments_come_from_its_environment() {
        let shown = "MainPID=0\n\
            ExecStart={ path=/usr/bin/kubelet ; argv[]=/usr/bin/kubelet $CONFIG $EXTRA $UNSET ; ignore_errors=no }\n\
            Environment=\"CONFIG=--config=/c --v=2\" EXTRA=--overridden\n\
            EnvironmentFiles=/missing (ignore_errors=yes)\n\
            EnvironmentFiles=/etc/default/kubelet (ignore_errors=yes)\n";
        let read = |path: &str| {
            (path == "/etc/default/kubelet")
                .then(|| "# EXTRA=no\nEXTRA=\"--root-dir \\\n /data/k\"\n".into())
        };
        assert_eq!(
            expand(shown, read),
            ["/usr/bin/kubelet", "--config=/c", "--v=2", "--root-dir", "/data/k"]
        );
        assert_eq!(words("EXTRA=\"--root-dir /data/k"), ["EXTRA=--root-dir /data/k"]);
    }
}
