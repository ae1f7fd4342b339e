//! Hosts that have only an operating system.

mod foreign_runtime;
mod offline;
mod on_a_guest;
mod one_host;

use anyhow::Result;
use kubetide_lab::workstation::{FILE, Workstation};
use kubetide_lab::{DEFAULT_RELEASE, Host, mirror};

use crate::operator::{succeed, together};

/// For `apply`, which also brings kubetide.
fn strip(workstation: &Workstation, hosts: &[&Host]) -> Result<()> {
    together(hosts, |host| {
        mirror::make_bare(host)?;
        host.sh("rm /usr/bin/kubetide").map(drop)
    })?;
    workstation.trust(hosts)
}

/// Writes the cluster file for a version, and makes the bundle that it names.
fn describe_and_bundle(ws: &Host, hosts: &[&Host], own: &str, version: &str) -> Result<()> {
    let own = format!("{own}{}bundle: {version}.tar\n", mirror::SOURCES);
    ws.write(FILE, Workstation::file(hosts, &own, "").replace(DEFAULT_RELEASE, version), 0o600)?;
    succeed(ws, &format!("kubetide bundle create -f {FILE} /root/{version}.tar")).map(drop)
}

/// Every file and link where a program or its settings may be installed.
fn installed(host: &Host) -> Result<String> {
    host.sh("find /etc /opt /usr/local /var/lib/kubetide ! -type d -printf '%p %s\n' 2>/dev/null | sort || true")
}
