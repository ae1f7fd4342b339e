//! The units of the balancer behind the local endpoint.

use std::path::Path;

use super::RenderedFile;
use crate::agent::balancer::{BINARY_COPY, NAME, SERVICE_FILE, SOCKET, SOCKET_FILE};
use crate::kube::LOCAL_ENDPOINT;

/// By the same rule as the agent's.
pub fn program(running: &Path) -> &Path {
    if super::agent::program(running) == crate::agent::BINARY_COPY {
        Path::new(BINARY_COPY)
    } else {
        running
    }
}

/// systemd holds the socket, so a client that connects while the balancer restarts only waits.
/// The version makes the unit differ, and so restart, once the binary has been replaced.
pub fn files(running: &Path) -> [RenderedFile; 2] {
    let (program, version) = (program(running).display(), env!("CARGO_PKG_VERSION"));
    let service = format!(
        "\
# kubetide {version} writes this file. Put your own changes into a drop-in: systemctl edit {NAME}
[Unit]
Description=kubetide balancer, through which this node reaches the API
Requires={SOCKET}
# At shutdown it stops last, so that the kubelet can report until its end.
After=network.target {SOCKET}
Before=kubelet.service
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={program} agent balance
StandardInput=socket
StandardOutput=journal
StandardError=journal
Restart=always
RestartSec=200ms
WatchdogSec=10
WatchdogSignal=SIGKILL
Nice=-10
OOMScoreAdjust=-999
LimitNOFILE=65536
StateDirectory={NAME}
StateDirectoryMode=0700
CapabilityBoundingSet=CAP_DAC_READ_SEARCH
NoNewPrivileges=yes
ProtectSystem=strict
ProtectHome=yes
PrivateDevices=yes
ProtectControlGroups=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6
RestrictNamespaces=yes
LockPersonality=yes
SystemCallArchitectures=native
"
    );
    let socket = format!(
        "\
# kubetide writes this file. Put your own changes into a drop-in: systemctl edit {SOCKET}
[Unit]
Description=kubetide local endpoint

[Socket]
ListenStream={LOCAL_ENDPOINT}
TriggerLimitIntervalSec=0

[Install]
WantedBy=sockets.target
"
    );
    [(SERVICE_FILE, service), (SOCKET_FILE, socket)].map(|(path, contents)| RenderedFile {
        path: path.into(),
        mode: 0o644,
        contents,
    })
}
