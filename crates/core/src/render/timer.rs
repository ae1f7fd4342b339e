//! The units that run `maintain`, and that serve its metrics.

use std::path::Path;

use super::RenderedFile;
use super::host::UNIT_DIR;
use crate::kube::paths;

pub const TIMER: &str = "kubetide-maintain.timer";
pub const SERVICE: &str = "kubetide-maintain.service";
pub const SOCKET: &str = "kubetide-metrics.socket";
pub const UNITS: [&str; 4] = [SERVICE, "kubetide-metrics@.service", SOCKET, TIMER];
pub const BINARY_COPY: &str = "/opt/kubetide/bin/kubetide-maintain";
pub const METRICS: &str = "/run/kubetide.prom";
const METRICS_PORT: u16 = 10281;

/// The binary that the units run. That is `running`, unless it may not last or needs quoting.
pub fn program(running: &Path) -> &Path {
    let is_installed = ["/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin", "/opt/bin"]
        .iter()
        .any(|dir| running == Path::new(dir).join("kubetide"));
    if is_installed { running } else { Path::new(BINARY_COPY) }
}

/// In the order of [`UNITS`]. The service has no sandbox: it does what `certs renew` and `backup` do.
pub fn files(running: &Path) -> Vec<RenderedFile> {
    let (program, kubelet_conf) = (program(running).display(), paths::KUBELET_CONF);
    let service = format!(
        "\
[Unit]
Description=kubetide maintenance: certificates, backups and etcd
After=kubelet.service time-sync.target
ConditionPathExists={kubelet_conf}
ConditionFileIsExecutable={program}

[Service]
Type=oneshot
ExecStart={program} maintain --from-timer
TimeoutStartSec=2h
# Keeps what it prints, and drops systemd's two lines for each minute.
SyslogLevel=notice
LogLevelMax=notice
# etcd is on the same disk, and slow writes cost it elections.
Nice=10
IOSchedulingPriority=7
"
    );
    let server = format!(
        "\
[Unit]
Description=kubetide metrics, for one client
CollectMode=inactive-or-failed

[Service]
ExecStart={program} host metrics
StandardInput=socket
StandardError=journal
User=nobody
NoNewPrivileges=yes
RuntimeMaxSec=5
LogLevelMax=err
"
    );
    let socket = format!(
        "\
[Unit]
Description=kubetide metrics

[Socket]
ListenStream={METRICS_PORT}
Accept=yes
MaxConnections=8
TriggerLimitIntervalSec=0

[Install]
WantedBy=sockets.target
"
    );
    let timer = "\
[Unit]
Description=kubetide maintenance, each minute

[Timer]
OnActiveSec=20s
OnUnitInactiveSec=1min
# A run that its conditions skip does not count as one.
OnCalendar=*:0/5
AccuracySec=5s

[Install]
WantedBy=timers.target
";
    let file = |(name, text)| RenderedFile {
        path: Path::new(UNIT_DIR).join(name),
        mode: 0o644,
        contents: format!(
            "# kubetide writes this file. Put your own changes into a drop-in: systemctl edit {name}\n{text}"
        ),
    };
    UNITS.into_iter().zip([service, server, socket, timer.into()]).map(file).collect()
}
