//! One host, and the ways to act on it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::command::{DEADLINE, capture};
use crate::disk::{Disk, Spec};
use crate::lab::SUCCESSFUL_COMMANDS;
use crate::{Output, Release, Running, Runtime, home, network, power, sweep};

const KUBECTL: [&str; 2] = ["kubectl", "--kubeconfig=/etc/kubernetes/admin.conf"];
const ETCDCTL: [&str; 4] = [
    "etcdctl",
    "--cacert=/etc/kubernetes/pki/etcd/ca.crt",
    "--cert=/etc/kubernetes/pki/etcd/healthcheck-client.crt",
    "--key=/etc/kubernetes/pki/etcd/healthcheck-client.key",
];

/// A machine with systemd, a container runtime and a kubelet. Commands run on it as root, in `/`.
#[derive(Debug, Clone)]
pub struct Host {
    name: String,
    pub(crate) disk: Disk,
    pub(crate) spec: Spec,
    lab_program: PathBuf,
    deadline: Duration,
}

impl Host {
    pub(crate) fn new(disk: Disk, spec: Spec) -> Result<Self> {
        let lab_program = home::lab_program()?;
        Ok(Self { name: disk.name(), disk, spec, lab_program, deadline: DEADLINE })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn address(&self) -> Ipv4Addr {
        network::address(self.spec.number)
    }

    pub fn address_v6(&self) -> Ipv6Addr {
        network::address_v6(self.spec.number)
    }

    /// The private key, on this machine, that logs in as root.
    pub fn ssh_identity(&self) -> &Path {
        &self.spec.release.ssh_identity
    }

    pub fn runtime(&self) -> Runtime {
        self.spec.release.runtime()
    }

    pub fn is_running(&self) -> bool {
        self.disk.running().is_some()
    }

    /// The same host, with another deadline for each command than ten minutes.
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        Self { deadline, ..self.clone() }
    }

    /// A command for the caller to run. It exits with 124 at the deadline, and with 125 if the
    /// host is off. Its environment does not reach the host: start `argv` with `env` instead.
    pub fn command(&self, argv: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
        // A little late, so that `run` and `spawn` get to report the deadline as an error.
        let seconds = self.deadline.as_secs().saturating_add(5);
        let mut command = Command::new(&self.lab_program);
        command.args(["inside", "enter"]).arg(&self.disk.directory).arg(seconds.to_string());
        command.arg("--").args(argv);
        command
    }

    /// Runs a command. Any exit code is `Ok`; a host that is off or a passed deadline is not.
    pub fn run(&self, argv: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Output> {
        self.run_with_stdin(argv, b"")
    }

    pub fn run_with_stdin(
        &self,
        argv: impl IntoIterator<Item: AsRef<OsStr>>,
        stdin: impl AsRef<[u8]>,
    ) -> Result<Output> {
        let argv = joined(&[], argv);
        let (output, _) = self.capture(&argv, stdin.as_ref())?;
        if output.code == 0 && argv.first().is_some_and(|program| program == "kubetide") {
            let mut list =
                File::options().append(true).open(self.disk.lab().join(SUCCESSFUL_COMMANDS))?;
            // One write, since commands run side by side.
            list.write_all(format!("{}\n", argv.join(OsStr::new(" ")).display()).as_bytes())?;
        }
        Ok(output)
    }

    /// Runs a script with `bash -euo pipefail`, and gives its standard output if it succeeds.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.sh_with_stdin(script, b"")
    }

    pub fn sh_with_stdin(&self, script: &str, stdin: impl AsRef<[u8]>) -> Result<String> {
        self.script(script, &[], stdin.as_ref())
    }

    /// Starts a command that can be watched and killed. On a guest, a kill ends only the watching.
    pub fn spawn(&self, argv: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Running> {
        self.require_running()?;
        Running::start(self.command(argv), self.deadline)
    }

    /// Replaces a file in one step, and makes its directories.
    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>, mode: u32) -> Result<()> {
        let script =
            r#"install -D -m "$2" -- /dev/stdin "$1.lab-new"; mv -fT -- "$1.lab-new" "$1""#;
        self.script(script, &[path, &format!("{mode:o}")], contents.as_ref()).map(drop)
    }

    /// Reads a text file.
    pub fn read(&self, path: &str) -> Result<String> {
        String::from_utf8(self.read_bytes(path)?).with_context(|| format!("{path} is not text"))
    }

    pub fn read_bytes(&self, path: &str) -> Result<Vec<u8>> {
        let (output, bytes) = self.capture(&joined(&["cat", "--"], [path]), b"")?;
        output.ok().with_context(|| format!("cannot read {path} on {}", self.name))?;
        Ok(bytes)
    }

    /// Runs kubectl with `admin.conf`, and gives its standard output if it succeeds.
    pub fn kubectl(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<String> {
        self.checked(&joined(&KUBECTL, args), b"")
    }

    pub fn apply(&self, yaml: &str) -> Result<()> {
        self.checked(&joined(&KUBECTL, ["apply", "-f", "-"]), yaml.as_bytes()).map(drop)
    }

    /// Runs etcdctl against this host's member, and gives its standard output if it succeeds.
    pub fn etcdctl(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<String> {
        let mut argv = joined(&["env", "ETCDCTL_ENDPOINTS=https://127.0.0.1:2379"], ETCDCTL);
        argv.extend(joined(&[], args));
        self.checked(&argv, b"")
    }

    /// Pulls the plug. The disk stays.
    pub fn power_off(&self) -> Result<()> {
        power::off(&self.disk)
    }

    /// Powers on, and waits for the runtime.
    pub fn boot(&self) -> Result<()> {
        power::on(self)
    }

    /// Reboots a guest from the inside, and waits for the runtime.
    pub fn reboot(&self) -> Result<()> {
        power::reboot(self)
    }

    /// Drops all of the host's traffic, until [`Host::heal`] or its next boot.
    pub fn cut(&self) -> Result<()> {
        self.require_running()?;
        network::set_bridged(&self.disk, self.spec.number, false)
    }

    pub fn heal(&self) -> Result<()> {
        self.require_running()?;
        network::set_bridged(&self.disk, self.spec.number, true)
    }

    /// Changes its address as a DHCP client would, until its next boot.
    pub fn renumber(&self, from: Ipv4Addr, to: Ipv4Addr) -> Result<()> {
        let script = format!(
            "read -r _ link _ old _ < <(ip -4 -o address | grep -F ' {from}/')
            sysctl -q net.ipv4.conf.$link.promote_secondaries=1
            ip address add {to}/${{old#*/}} dev $link; ip address del $old dev $link"
        );
        self.sh(&script).map(drop)
    }

    /// Leaves no room on the disk of a host from [`crate::Lab::host_with_small_disk`].
    pub fn fill_disk(&self) -> Result<()> {
        self.disk.use_up()
    }

    pub fn free_disk(&self) -> Result<()> {
        self.disk.make_room()
    }

    /// Powers off and deletes the disk, which frees the name and the number.
    pub fn remove(&self) -> Result<()> {
        self.power_off()?;
        // Whoever adds a host meanwhile reads every other host's files.
        let _labs = sweep::lock_labs()?;
        self.disk.delete()
    }

    /// Adds another release's images, and its binaries under `/opt/k8s/VERSION`.
    pub fn load(&self, version: &str) -> Result<()> {
        let release = Release::build(version)?;
        self.import_images(&release)?;
        for binary in home::entries(&release.layer().join("usr/bin")) {
            let path = format!("/opt/k8s/{}/{}", release.version(), home::file_name(&binary));
            self.write(&path, fs::read(binary)?, 0o755)?;
        }
        Ok(())
    }

    pub(crate) fn import_images(&self, release: &Release) -> Result<()> {
        release.images().iter().try_for_each(|archive| self.runtime().import(self, archive))
    }

    /// Runs a script that gets `args` as `$1` and onwards.
    pub(crate) fn script(&self, script: &str, args: &[&str], stdin: &[u8]) -> Result<String> {
        self.checked(&joined(&["bash", "-euo", "pipefail", "-c", script, "bash"], args), stdin)
    }

    fn checked(&self, argv: &[OsString], stdin: &[u8]) -> Result<String> {
        self.capture(argv, stdin)?.0.ok().with_context(|| self.describe(argv))
    }

    fn capture(&self, argv: &[OsString], stdin: &[u8]) -> Result<(Output, Vec<u8>)> {
        self.require_running()?;
        capture(&mut self.command(argv), stdin, self.deadline).with_context(|| self.describe(argv))
    }

    fn describe(&self, argv: &[OsString]) -> String {
        format!("on {}: {}", self.name, argv.join(OsStr::new(" ")).display())
    }

    fn require_running(&self) -> Result<()> {
        ensure!(self.is_running(), "{} is not running", self.name);
        Ok(())
    }
}

fn joined(first: &[&str], rest: impl IntoIterator<Item: AsRef<OsStr>>) -> Vec<OsString> {
    let rest = rest.into_iter().map(|arg| arg.as_ref().to_owned());
    first.iter().map(OsString::from).chain(rest).collect()
}
