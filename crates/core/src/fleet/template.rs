//! `config print cluster-file`: a file to start from.

use std::net::IpAddr;

use serde_json::Value;

use crate::config::hosts::User;
use crate::kube::{KubernetesVersion, NodeName};

pub struct NewHost {
    pub name: Option<NodeName>,
    pub address: IpAddr,
    pub user: Option<User>,
}

/// The first three are control planes, or the first alone of fewer.
pub fn cluster_file(hosts: &[NewHost], version: &KubernetesVersion) -> String {
    let planes = if hosts.len() >= 3 { 3 } else { 1 };
    let line = |(index, NewHost { name, address, user }): (usize, &NewHost)| {
        let (role, numbered) = match index.checked_sub(planes) {
            None => ("control-plane", format!("cp{}", index + 1)),
            Some(number) => ("worker", format!("w{}", number + 1)),
        };
        let name = Value::from(name.as_ref().map_or(numbered, ToString::to_string));
        let ssh =
            user.as_ref().map(|user| format!(", ssh: {{user: \"{user}\"}}")).unwrap_or_default();
        format!("- {{name: {name}, address: \"{address}\", role: {role}{ssh}}}\n")
    };
    let floating = match planes {
        1 => {
            "# To add control planes later, give a free address on the hosts' subnet.\n# floatingAddress: {address: 192.0.2.100}"
        }
        _ => {
            "# Fill in a free address on the hosts' subnet. It fails over between the control planes.\nfloatingAddress: {address: \"\"}"
        }
    };
    include_str!("template.yaml")
        .replace("@HOSTS@\n", &String::from_iter(hosts.iter().enumerate().map(line)))
        .replace("@FLOATING@", floating)
        .replace("@VERSION@", &version.to_string())
}
