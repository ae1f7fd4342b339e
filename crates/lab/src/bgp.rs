//! A floating address that BIRD announces from two subnets, with the fabric as the router.

use std::net::IpAddr;
use std::process::{Child, Stdio};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::cluster::TIMEOUT;
use crate::workstation::Workstation;
use crate::{Host, Lab, extras, floating, wait_for};

pub const ADDRESS: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(198, 19, 0, 100));
const BIRD: &str = "usr/sbin/bird";

pub struct Site<'a> {
    lab: &'a Lab,
    pub control_planes: [Host; 3],
    router: Child,
    _files: TempDir,
}

impl<'a> Site<'a> {
    /// The hosts run the manual's example as it is, but for its addresses.
    pub fn create(lab: &'a Lab) -> Result<Self> {
        lab.add_subnets()?;
        let workstation = Workstation::new(lab)?;
        let control_planes = lab.hosts([("cp1", 211), ("cp2", 221), ("cp3", 222)])?;
        let mut config = "router id 198.18.0.1;\nprotocol device {}\nprotocol kernel { ipv4 { export all; }; }\n".to_owned();
        for host in &control_planes {
            let [a, b, subnet, _] = host.address().octets();
            let example = include_str!("../../../docs/examples/bird.conf")
                .replace("192.0.2.100", &ADDRESS.to_string())
                .replace("203.0.113.1", &format!("{a}.{b}.{subnet}.1"));
            extras::install_with_libraries(host, "bird2", BIRD)?;
            host.write("/etc/bird/bird.conf", example, 0o644)?;
            host.sh("bird -p; mkdir /run/bird; systemd-run --unit bird bird -f 2>&1")?;
            config += &format!(
                "protocol bgp {{ local as 64500; neighbor {} as 64512; passive; ipv4 {{ import all; export none; }}; }}\n",
                host.address()
            );
        }
        let files = tempfile::tempdir()?;
        std::fs::write(files.path().join("bird.conf"), config)?;
        let mut router = lab.outside_command(extras::command_from_debian("bird2", BIRD)?);
        let router = router.args(["-f", "-l"]).current_dir(&files).stdin(Stdio::null()).spawn()?;
        let site = Self { lab, control_planes, router, _files: files };
        workstation.create(
            &site.control_planes.each_ref(),
            &format!("floatingAddress: {{address: {ADDRESS}, mode: routed}}\n"),
        )?;
        Ok(site)
    }

    /// The host that the router sends the address to.
    pub fn target(&self) -> Result<&Host> {
        let route = self
            .lab
            .outside(["ip", "route", "show", &ADDRESS.to_string(), "proto", "bird"])?
            .ok()?;
        let is_it = |host: &&Host| route.contains(&format!("via {} ", host.address()));
        self.control_planes.iter().find(is_it).with_context(|| format!("the route is {route:?}"))
    }

    /// Waits until every host announces the address, and gives the router's choice.
    pub fn settle(&self) -> Result<&Host> {
        floating::await_agents(&self.control_planes.each_ref())?;
        for host in &self.control_planes {
            wait_for("the address", TIMEOUT, || Ok(floating::has(host, ADDRESS)?.then_some(())))?;
        }
        wait_for("a route", TIMEOUT, || self.target().map(Some))
    }

    pub fn await_withdrawal(&self, host: &Host) -> Result<()> {
        wait_for("another route", TIMEOUT, || {
            Ok((self.target()?.name() != host.name()).then_some(()))
        })
    }
}

impl Drop for Site<'_> {
    fn drop(&mut self) {
        if self.router.kill().is_ok() {
            self.router.wait().ok();
        }
    }
}
