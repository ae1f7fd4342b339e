//! What containerd does not report, or do, through CRI.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::time::Duration;

use kubetide_core::facts::{ContainerId, flags};
use kubetide_core::kube::{CriSocket, ImageRef};
use tokio::io::{AsyncRead, empty};
use tokio::net::UnixStream;
use tokio::sync::Mutex;

use super::QUESTION;
use crate::files::{self, FileError};
use crate::program::{self, ProgramError};

/// Its status has no sandbox image (containerd/containerd#11117). So the binary that serves the
/// socket is asked for its configuration, which resolves imports, defaults and older formats.
pub async fn sandbox_image(socket: &CriSocket) -> Option<ImageRef> {
    /// Asking takes 40 ms, and a process reads its configuration only once.
    static BY_PROCESS: Mutex<BTreeMap<i32, ImageRef>> = Mutex::const_new(BTreeMap::new());
    let server = UnixStream::connect(socket.path()).await.ok()?.peer_cred().ok()?;
    let (pid, mut known) = (server.pid()?, BY_PROCESS.lock().await);
    if let Some(image) = known.get(&pid) {
        return Some(image.clone());
    }
    let process = format!("/proc/{pid}");
    let command_line = fs::read_to_string(format!("{process}/cmdline")).ok()?;
    // Anyone can listen on a socket, and only root's binary may run as root.
    let options = config_option(&command_line).filter(|_| server.uid() == 0)?;
    let binary = format!("{process}/exe");
    let argv = [&[binary.as_str()], &options[..], &["config", "dump"]].concat();
    let image = pinned_sandbox(&program::run(&argv, "", QUESTION).await.ok()?)?;
    known.insert(pid, image.clone());
    Some(image)
}

/// The arguments that name a containerd's file. `None` for another binary, such as a proxy.
fn config_option(command_line: &str) -> Option<Vec<&str>> {
    let mut words = command_line.split('\0');
    if Path::new(words.next()?).file_name() != Some(OsStr::new("containerd")) {
        return None;
    }
    match flags(words).find(|(name, _)| matches!(*name, "config" | "c")) {
        Some((_, file)) => Some(vec!["--config", file?]),
        None => Some(Vec::new()),
    }
}

fn pinned_sandbox(dump: &str) -> Option<ImageRef> {
    let lines = dump.lines().map(str::trim);
    let table = lines.skip_while(|line| !line.ends_with(".pinned_images]")).skip(1);
    let mut table = table.take_while(|line| !line.starts_with('['));
    table.find_map(|line| line.strip_prefix("sandbox = "))?.trim_matches(['\'', '"']).parse().ok()
}

/// The namespace of everything that comes through CRI.
const KUBELETS: &str = "k8s.io";
const TASKS: &str = "/run/containerd/io.containerd.runtime.v2.task";
const IMPORT: Duration = Duration::from_mins(15);

async fn ctr(
    socket: &CriSocket,
    words: &[&str],
    input: impl AsyncRead + Unpin,
    limit: Duration,
) -> Result<String, ProgramError> {
    let address = socket.path().to_string_lossy();
    program::run_on(
        &[&["ctr", "--address", &address, "--namespace", KUBELETS], words].concat(),
        input,
        limit,
    )
    .await
}

/// From an OCI archive. The transfer service would ask for the platforms that a bundle leaves out,
/// and so would the default of `--platform`, which takes in 386 on amd64 and arm on arm64.
pub async fn import(
    socket: &CriSocket,
    archive: impl AsyncRead + Unpin,
) -> Result<(), ProgramError> {
    let platform = crate::machine::architecture().map(|it| format!("--platform=linux/{it}"));
    let words = ["images", "import", "--local"].into_iter().chain(platform.as_deref()).chain(["-"]);
    ctr(socket, &Vec::from_iter(words), archive, IMPORT).await.map(drop)
}

pub async fn set_pinned(
    socket: &CriSocket,
    image: &ImageRef,
    is_pinned: bool,
) -> Result<(), ProgramError> {
    let label = format!("io.cri-containerd.pinned={}", if is_pinned { "pinned" } else { "" });
    ctr(socket, &["images", "label", image.as_str(), &label], empty(), 6 * QUESTION).await.map(drop)
}

/// The container whose task stands in the way of a removal. A start that is cancelled, as by the
/// kubelet's restart, can leave a task that CRI reports as exited, and so never stops.
pub(super) fn lost_task(refusal: &str) -> Option<ContainerId> {
    let (id, _) = refusal.split_once("cannot delete running task ")?.1.split_once(':')?;
    Some(ContainerId(id.into()))
}

/// Kills it first.
pub(super) async fn delete_task(socket: &CriSocket, id: &ContainerId) -> Result<(), ProgramError> {
    ctr(socket, &["tasks", "delete", "--force", &id.0], empty(), 6 * QUESTION).await.map(drop)
}

/// The namespaces of other clients than the kubelet, such as Docker.
pub async fn other_namespaces(socket: &CriSocket) -> Result<Vec<String>, ProgramError> {
    let names = ctr(socket, &["namespaces", "list", "--quiet"], empty(), QUESTION).await?;
    Ok(names.lines().filter(|name| *name != KUBELETS).map(String::from).collect())
}

/// Those of them in which something runs, which it does without the daemon too.
pub fn busy_namespaces() -> Result<Vec<String>, FileError> {
    let mut names = Vec::new();
    for dir in files::list(Path::new(TASKS))?.unwrap_or_default() {
        if !dir.ends_with(KUBELETS) && files::list(&dir)?.is_some_and(|tasks| !tasks.is_empty()) {
            names.extend(dir.file_name().map(|name| name.to_string_lossy().into_owned()));
        }
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_containerd_is_run_and_with_its_own_file() {
        let own_file = Some(vec!["--config", "/etc/a b.toml"]);
        for (command_line, expected) in [
            ("/usr/bin/containerd\0", Some(vec![])),
            ("containerd\0--log-level=debug\0-c\0/etc/a b.toml\0", own_file.clone()),
            ("/snap/bin/containerd\0--config=/etc/a b.toml\0--root\0/x\0", own_file),
            ("/sbin/init\0", None),
            ("", None),
        ] {
            assert_eq!(config_option(command_line), expected, "{command_line:?}");
        }
    }

    #[test]
    fn the_sandbox_image_is_the_pinned_one() {
        let dump = "[plugins]
    [plugins.'io.containerd.cri.v1.images'.pinned_images]
      other = 'example.test/other:1'
      sandbox = 'example.test:5000/pause:3.10'

    [plugins.'io.containerd.cri.v1.runtime']
      sandbox = 'example.test/wrong:1'
";
        assert_eq!(pinned_sandbox(dump), Some("example.test:5000/pause:3.10".parse().unwrap()));
        assert_eq!(pinned_sandbox(&dump.replacen("sandbox =", "spare =", 1)), None);
    }
}
