//! The facts that `address set` plans from.

use kubetide_core::agent::SETTINGS;
use kubetide_core::planner::address::AddressFacts;
use kubetide_core::planner::rotate::host::kubeconfigs;
use kubetide_core::{Problem, problem};
use kubetide_drivers::{etcd, network, state, systemd};

use super::{certs, read_files, this_host, this_node, unfinished};
use crate::execute::Executor;

pub async fn observe(executor: &Executor<'_>) -> Result<AddressFacts, Problem> {
    this_host::identity()
        .await?
        .ok_or_else(|| problem!(WrongRole, "this host is not in a cluster"))?;
    let data_dir = this_host::member().await?.and_then(|member| member.data_dir);
    let on_disk = data_dir.as_deref().map(etcd::read_data_dir).transpose()?.flatten();
    let node = this_node::observe(None, executor.lease()).await?;
    let listed = node
        .etcd
        .as_ref()
        .and_then(|it| it.quorum())
        .map(|status| status.members.iter().map(|it| it.member.clone()).collect());
    Ok(AddressFacts {
        record: unfinished::moving()?,
        addresses: network::addresses().await?,
        default_address: network::default_address().await?,
        kubelet_args: systemd::command_line(systemd::KUBELET).await?,
        inventory: certs::inventory(&certs::directory())?,
        kubeconfigs: read_files(kubeconfigs())?,
        agent: state::read(SETTINGS)?,
        members: listed.or(on_disk.and_then(|it| it.members)).unwrap_or_default(),
        done: executor.done(),
        node,
    })
}
