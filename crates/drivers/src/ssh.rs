//! Starting kubetide as root on another host, through the operator's own `ssh`.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use kubetide_core::Secret;
use kubetide_core::config::hosts::Target;
use kubetide_core::{Code, Problem, problem};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader, Split};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::crypto;
use crate::problem::io_code;

/// Where kubetide is looked for. It is installed in the first two, which no package owns.
pub const PLACES: [&str; 3] = ["/usr/local/bin/kubetide", "/opt/bin/kubetide", "/usr/bin/kubetide"];
/// By default, sshd starts to drop connections when ten have yet to log in. Every host's may go
/// through one jump host.
static LOGINS: Semaphore = Semaphore::const_new(8);
/// After this long a login no longer counts, so that dead hosts do not hold up the others.
const SLOW_LOGIN: Duration = Duration::from_secs(2);
const GREETING: &str = "kubetide-host ";
/// What sudo is told to ask with.
const PROMPT: &str = "kubetide-password";

/// What every host is opened with.
pub struct Access {
    pub binaries: Vec<Binary>,
    pub sudo_password: Option<Secret>,
}

/// The kubetide binary that the hosts run.
pub struct Binary {
    bytes: Vec<u8>,
    digest: String,
    /// As `uname -m` names it.
    machine: &'static str,
}

impl Binary {
    pub fn read(path: &Path) -> Result<Self, Problem> {
        let named = |code: Code, text: String| Problem::new(code, text).of(path.display());
        let bytes =
            std::fs::read(path).map_err(|error| named(io_code(&error), error.to_string()))?;
        let machine = match bytes.get(18..20).filter(|_| bytes.starts_with(b"\x7fELF")) {
            Some([0x3e, 0]) => "x86_64",
            Some([0xb7, 0]) => "aarch64",
            Some([0x15, 0]) => "ppc64le",
            Some([0, 0x16]) => "s390x",
            Some([0xf3, 0]) => "riscv64",
            _ => return Err(named(Code::Usage, "it is not a 64-bit Linux binary".into())),
        };
        Ok(Self { digest: crypto::sha256(&bytes), bytes, machine })
    }
}

/// A login script or a banner may print in any encoding.
pub struct Lines<Pipe>(Split<BufReader<Pipe>>);

impl<Pipe: AsyncRead + Unpin> Lines<Pipe> {
    fn of(pipe: Pipe) -> Self {
        Self(BufReader::new(pipe).split(b'\n'))
    }

    pub async fn next_line(&mut self) -> std::io::Result<Option<String>> {
        let line = self.0.next_segment().await?;
        Ok(line.map(|bytes| String::from_utf8_lossy(&bytes).trim_end_matches('\r').into()))
    }
}

/// `kubetide host serve` on a host. Dropping it ends ssh.
pub struct Connection {
    pub input: ChildStdin,
    pub output: Lines<ChildStdout>,
    pub errors: Lines<ChildStderr>,
    /// The host has the same binary installed, and runs that.
    pub is_installed: bool,
    pub ssh: Child,
}

/// It reports the host's architecture and binary. It then reads either 0, to run that binary, or
/// the length of one that follows, which runs from a deleted file and so leaves nothing behind.
///
/// It is on one line and without single quotes, so that any login shell passes it on.
fn script(has_password: bool) -> String {
    let places = PLACES.join(" ");
    let inner = format!(
        r#"for p in {places}; do test -x $p && break; done;
        echo >&2; echo; echo "{GREETING}$(uname -m) $(sha256sum $p 2>/dev/null)";
        read -r n || exit; test "$n" = 0 && exec $p host serve;
        for d in /dev/shm /run /tmp /var/tmp /root; do
          f=$(mktemp $d/kubetide.XXXXXX 2>/dev/null) || continue;
          chmod 700 $f; test -x $f && break; rm $f;
        done;
        exec 3<$f; rm $f; head -c "$n" >/proc/self/fd/3 && exec /proc/self/fd/3 host serve"#
    );
    let inner = Vec::from_iter(inner.split_whitespace()).join(" ");
    // The prompt has a line break in it, so that it arrives as a line.
    let options =
        if has_password { format!(r#"-S -p "$(echo {PROMPT}; echo .)""#) } else { "-n".into() };
    format!(
        r#"sh -c 'test "$(id -u)" = 0 || set -- sudo {options}; exec "$@" sh -c "$0"' '{inner}'"#
    )
}

fn command(target: &Target, has_password: bool) -> Command {
    let Target { address, ssh, .. } = target;
    // ssh expands % in these.
    let file = |option, path: &Path| format!("{option}=\"{}\"", path.display()).replace('%', "%%");
    let options = [
        "BatchMode=yes",
        "StrictHostKeyChecking=yes",
        "ConnectTimeout=10",
        "ServerAliveInterval=5",
        "ServerAliveCountMax=3",
    ];
    let options = (options.into_iter().map(String::from))
        .chain(ssh.user.as_ref().map(|user| format!("User={user}")))
        .chain(ssh.port.map(|port| format!("Port={port}")))
        .chain(ssh.identity_file.as_ref().map(|path| file("IdentityFile", path)))
        .chain(ssh.known_hosts_file.as_ref().map(|path| file("UserKnownHostsFile", path)));
    let mut command = Command::new("ssh");
    command.args(options.flat_map(|option| ["-o".into(), option]));
    command.args(["-T", "--", &address.to_string(), &script(has_password)]);
    command
}

/// Returns the host's greeting, or else what ssh had to say.
async fn log_in(
    target: &Target,
    password: Option<&Secret>,
) -> Result<Result<(Connection, String), Vec<String>>, Problem> {
    let mut turn = LOGINS.acquire().await.ok();
    let mut command = command(target, password.is_some());
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut ssh =
        command.spawn().map_err(|error| problem!(CommandFailed, "cannot run ssh: {error}"))?;
    let pipes = ssh.stdin.take().zip(ssh.stdout.take()).zip(ssh.stderr.take());
    let ((input, output), errors) = pipes.ok_or_else(|| problem!(Internal, "ssh has no pipes"))?;
    let (output, errors) = (Lines::of(output), Lines::of(errors));
    let mut link = Connection { input, output, errors, is_installed: false, ssh };

    let (mut said, mut unsent, mut is_stderr_open) = (Vec::new(), password, true);
    loop {
        tokio::select! {
            // A login script may print its own lines first.
            line = link.output.next_line() => match line {
                Ok(Some(line)) if line.starts_with(GREETING) => return Ok(Ok((link, line))),
                Ok(Some(_)) => {}
                Ok(None) | Err(_) => return Ok(Err([said, last_log_lines(&mut link.errors).await].concat())),
            },
            line = link.errors.next_line(), if is_stderr_open => match line {
                // Only when it is asked for, and only once: wrong tries may lock the account.
                Ok(Some(line)) if line.contains(PROMPT) => {
                    let password = unsent.take().ok_or_else(|| problem!(NotRoot, "sudo did not accept the password").next("run it again with the password of ssh.user"))?;
                    // If ssh has ended, so has its output.
                    let _ = link.input.write_all(format!("{}\n", password.expose()).as_bytes()).await;
                }
                Ok(Some(line)) => said.push(line),
                Ok(None) | Err(_) => is_stderr_open = false,
            },
            () = sleep(SLOW_LOGIN) => drop(turn.take()),
        }
    }
}

/// It runs the first of the binaries that is for the host's architecture.
pub async fn open(
    target: &Target,
    Access { binaries, sudo_password }: &Access,
) -> Result<Connection, Problem> {
    let mut pauses = [1, 2, 4].map(Duration::from_secs).into_iter();
    let (mut link, greeting) = loop {
        match (log_in(target, sudo_password.as_ref()).await?, pauses.next()) {
            (Ok(greeted), _) => break greeted,
            (Err(said), Some(pause)) if was_turned_away(&said) => sleep(pause).await,
            (Err(said), _) => return Err(explain(target, &said)),
        }
    };
    let mut words = greeting.split(' ').skip(1);
    let machine = words.next().unwrap_or_default();
    let Some(program) = binaries.iter().find(|program| program.machine == machine) else {
        return Err(problem!(
            Unsupported,
            "its architecture is {machine}, and this kubetide is built for another"
        )
        .next("pass --binary with a kubetide of this version that is built for it"));
    };
    link.is_installed = words.next() == Some(&program.digest);
    let bytes = if link.is_installed { &[][..] } else { &program.bytes };
    let sent = async {
        link.input.write_all(format!("{}\n", bytes.len()).as_bytes()).await?;
        link.input.write_all(bytes).await
    };
    match sent.await {
        Ok(()) => Ok(link),
        Err(_) => Err(explain(target, &last_log_lines(&mut link.errors).await)),
    }
}

/// The last stderr lines of ssh or the remote command. A shared connection keeps the pipe open.
pub async fn last_log_lines(errors: &mut Lines<ChildStderr>) -> Vec<String> {
    let (mut lines, call_timeout) = (Vec::new(), Duration::from_secs(1));
    while let Ok(Ok(Some(line))) = timeout(call_timeout, errors.next_line()).await {
        lines.push(line);
    }
    lines
}

/// A busy sshd hangs up before it has said anything. A jump host that cannot go on says why.
fn was_turned_away(said: &[String]) -> bool {
    let has = |phrase: &str| said.iter().any(|line| line.contains(phrase));
    let causes = ["open failed", "Permission denied", "verification failed", "Could not resolve"];
    has("kex_exchange_identification") && !causes.into_iter().any(has)
}

fn explain(target: &Target, said: &[String]) -> Problem {
    let has = |phrase: &str| said.iter().any(|line| line.contains(phrase));
    let last = said.iter().map(|line| line.trim()).rfind(|line| !line.is_empty());
    let (last, address) = (last.unwrap_or("the connection ended"), target.address);
    let known_hosts = target.ssh.known_hosts_file.as_deref();
    let known_hosts = known_hosts.unwrap_or("~/.ssh/known_hosts".as_ref()).display();
    let port = target.ssh.port.map(|port| format!("-p {port} ")).unwrap_or_default();
    if has("IDENTIFICATION HAS CHANGED") {
        problem!(Untrusted, "its SSH host key has changed").next(format!(
            "if the host was reinstalled, remove the old key: ssh-keygen -f {known_hosts} -R {address}"
        ))
    } else if has("Host key verification failed") {
        problem!(Untrusted, "its SSH host key is not known")
            .next(format!("check the key, and add it: ssh-keyscan {port}{address} >>{known_hosts}"))
    } else if has("sudo") && !has("Permission denied (") {
        problem!(NotRoot, "cannot become root: {last}")
            .next("pass --ask-sudo-password, or set ssh.user to root")
    } else if has("Permission denied (") {
        problem!(HostUnreachable, "cannot log in: {last}")
            .next("check ssh.user and ssh.identityFile; add a key with a passphrase to ssh-agent")
    } else {
        problem!(HostUnreachable, "cannot be reached: {last}")
            .next(format!("check that the host is up, and that this logs in: ssh {port}{address}"))
    }
}
