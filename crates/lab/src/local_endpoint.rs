//! Three control planes on three subnets, with nothing in front of them but each node's balancer.

use anyhow::{Context, Result, ensure};

use crate::cluster::{self, TIMEOUT};
use crate::floating;
use crate::workstation::{APPLY, Workstation};
use crate::{Host, Lab, Traffic, wait_for};

pub const SETTING: &str = "localEndpoint: true\n";

pub struct Site<'a> {
    lab: &'a Lab,
    pub workstation: Workstation,
    pub control_planes: [Host; 3],
    pub worker: Host,
}

impl<'a> Site<'a> {
    pub fn create(lab: &'a Lab) -> Result<Self> {
        lab.add_subnets()?;
        let workstation = Workstation::new(lab)?;
        let [cp1, cp2, cp3, worker] =
            lab.hosts([("cp1", 211), ("cp2", 221), ("cp3", 231), ("w1", 21)])?;
        workstation.create(&[&cp1, &cp2, &cp3, &worker], SETTING)?;
        Ok(Self { lab, workstation, control_planes: [cp1, cp2, cp3], worker })
    }

    /// On the worker, through the balancer at this port.
    pub fn client(&self, port: u16) -> Result<Traffic> {
        let kubeconfig = self.control_planes[0].read("/etc/kubernetes/admin.conf")?;
        Traffic::rapid_reads_on(
            &self.worker,
            kubeconfig.replace("127.0.0.1:7445", &format!("127.0.0.1:{port}")),
        )
    }

    /// Restarts the worker's balancer until it has drawn this server, so that a fault there counts.
    pub fn send_worker_to(&self, server: &Host) -> Result<()> {
        floating::await_agents(&self.control_planes.each_ref())?;
        wait_for("the worker to use it", TIMEOUT, || {
            if in_use(&self.worker)? == server.address().to_string() {
                return Ok(Some(()));
            }
            self.worker.sh("systemctl restart kubetide-balancer; sleep 1").map(|_| None)
        })
    }

    /// By one `apply`, with a new host in the same subnet.
    pub fn replace(&mut self, index: usize) -> Result<()> {
        let number = self.control_planes[index].address().octets()[3] + 1;
        let new = self.lab.host(&format!("cp{number}"), number)?;
        self.workstation.trust(&[&new])?;
        let old = std::mem::replace(&mut self.control_planes[index], new);
        let hosts = Vec::from_iter(self.control_planes.iter().chain([&self.worker]));
        self.workstation.describe(&hosts, SETTING, "")?;
        self.workstation.0.sh(&format!("{APPLY} --prune --yes"))?;
        old.remove()
    }
}

/// The address of the API server that this host's balancer last chose.
pub fn in_use(host: &Host) -> Result<String> {
    let log = host.sh("journalctl -u kubetide-balancer -o cat")?;
    let address = log.lines().rev().find_map(|line| line.strip_prefix("using ")?.split(':').next());
    Ok(address.with_context(|| format!("the balancer has chosen none: {log}"))?.into())
}

/// Waits until each of these kubelets has renewed its Lease once more.
pub fn await_renewals(admin: &Host, nodes: &[&Host]) -> Result<()> {
    let renewed = |node: &&Host| {
        admin.kubectl([
            "get",
            "lease",
            "-nkube-node-lease",
            node.name(),
            "-ojsonpath={.spec.renewTime}",
            "--request-timeout=3s",
        ])
    };
    let before = wait_for("the Leases", TIMEOUT, || {
        nodes.iter().map(renewed).collect::<Result<Vec<_>>>().map(Some)
    })?;
    nodes.iter().zip(before).try_for_each(|(node, before)| {
        wait_for(&format!("{} to renew its Lease", node.name()), TIMEOUT, || {
            Ok((renewed(node)? != before).then_some(()))
        })
    })
}

/// The controller records an Event for each Node that it has not heard from in time.
pub fn assert_never_not_ready(admin: &Host) -> Result<()> {
    let events = cluster::items(
        admin,
        &["events", "--field-selector=reason=NodeNotReady,source=node-controller"],
    )?;
    let nodes = Vec::from_iter(events.iter().map(|event| &event["involvedObject"]["name"]));
    ensure!(nodes.is_empty(), "these went NotReady: {nodes:?}");
    Ok(())
}
