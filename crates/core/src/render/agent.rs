//! The agent's files on a host.

use std::path::Path;

use super::RenderedFile;
use crate::agent::{BINARY_COPY, SETTINGS, SETTINGS_DIR, Settings, UNIT_FILE};
use crate::{Problem, state};

/// The binary that the unit runs. That is `running`, if its path survives a reboot, is not managed
/// by a package, is visible to the unit, and needs no quoting.
pub fn program(running: &Path) -> &Path {
    let is_plain =
        |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+".contains(c));
    let lasts = running.starts_with("/usr/local") || running.starts_with("/opt");
    if lasts && running.to_str().is_some_and(is_plain) { running } else { Path::new(BINARY_COPY) }
}

pub fn files(settings: &Settings, running: &Path) -> Result<[RenderedFile; 2], Problem> {
    Ok([
        RenderedFile { path: SETTINGS.into(), mode: 0o600, contents: state::encode(settings)? },
        RenderedFile { path: UNIT_FILE.into(), mode: 0o644, contents: unit(program(running)) },
    ])
}

/// It may read any file, since hardening guides give etcd's directory and keys to a user of its own.
fn unit(program: &Path) -> String {
    let (program, state_dir) = (program.display(), state::STATE_DIR);
    format!(
        "\
# kubetide writes this file. Put your own changes into a drop-in: systemctl edit kubetide-agent
[Unit]
Description=kubetide agent, which holds the cluster's floating address
# At shutdown it stops first, and hands the address over while the others still run.
After=network.target containerd.service crio.service kubelet.service
ConditionPathExists={SETTINGS}
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={program} agent run
Restart=always
RestartSec=1
TimeoutStopSec=15
WatchdogSec=15
WatchdogSignal=SIGKILL
Nice=-10
OOMScoreAdjust=-900

CapabilityBoundingSet=CAP_NET_ADMIN CAP_NET_RAW CAP_DAC_READ_SEARCH
NoNewPrivileges=yes
ProtectSystem=strict
ReadWritePaths={SETTINGS_DIR} -{state_dir}
ProtectHome=yes
PrivateTmp=yes
PrivateDevices=yes
ProtectControlGroups=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK AF_PACKET
RestrictNamespaces=yes
RestrictRealtime=yes
LockPersonality=yes
SystemCallArchitectures=native
UMask=0077

[Install]
WantedBy=multi-user.target
"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_binary_in_a_temporary_packaged_or_odd_place_is_copied() {
        assert_eq!(program(Path::new("/usr/local/bin/kubetide")), "/usr/local/bin/kubetide");
        for path in [
            "/tmp/kubetide",
            "/home/a/kubetide",
            "/opt/a b/kubetide",
            "/opt/%h\nUser=x",
            "/optx/k",
            "/usr/bin/kubetide",
        ] {
            assert_eq!(program(Path::new(path)), BINARY_COPY);
        }
    }
}
