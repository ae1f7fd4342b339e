//! Approving the requests of kubelets that have `serverTLSBootstrap`.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::PHASE;
use crate::Kept;
use crate::facts::{Certificate, Node};
use crate::kube::percent_encode;
use crate::kube::{ApiAccess, Host};
use crate::plan::{After, Plan, Task};
use crate::step::ClusterStep;

pub const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
pub const SIGNER: &str = "kubernetes.io/kubelet-serving";
const USAGES: [&str; 3] = ["server auth", "digital signature", "key encipherment"];

/// What a signing request asks for.
#[derive(Clone, Debug, Default)]
pub struct Asked {
    pub common_name: String,
    pub organizations: Vec<String>,
    pub dns_names: Vec<String>,
    pub ips: Vec<IpAddr>,
    /// Such as an e-mail address or a URI.
    pub has_other_names: bool,
}

#[derive(Default)]
pub struct ServingFacts {
    /// Those that nobody has decided on. The second is unset if the request cannot be parsed.
    pub pending: Vec<(Value, Option<Asked>)>,
    pub nodes: Vec<Node>,
    pub service_subnets: Vec<IpNet>,
    /// Each Service as `NAME` and as `NAME.NAMESPACE`, which a pod's search path completes.
    pub service_names: BTreeSet<String>,
    /// This host's API server's.
    pub api_certificate: Option<Certificate>,
}

pub fn plan(api: &ApiAccess, facts: &ServingFacts) -> Plan {
    let mut plan = Plan::default();
    for (object, asked) in &facts.pending {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        match judge(&object["spec"], asked.as_ref(), facts) {
            Err(why) => plan.kept.push(Kept::new(format!("the request {name}"), why)),
            Ok(node) => {
                let approved = json!({"type": "Approved", "status": "True", "reason": "KubetideMaintain", "message": "Its names and addresses are the Node's"});
                // With the version, it fails if anyone has denied or replaced the request since.
                let patch = json!({"metadata": {"resourceVersion": object["metadata"]["resourceVersion"]}, "status": {"conditions": [approved]}});
                let (what, path) = (
                    format!("approve the request {name} of {}", node.name),
                    format!("{REQUESTS}/{}/approval", percent_encode(name)),
                );
                plan.then(
                    &After::START,
                    [Task::new(PHASE, api.step(ClusterStep::PatchAt { what, path, patch }))],
                );
            }
        }
    }
    plan
}

fn judge<'a>(
    spec: &Value,
    asked: Option<&Asked>,
    facts: &'a ServingFacts,
) -> Result<&'a Node, String> {
    let asked = asked.ok_or("it cannot be read")?;
    let is_requester = |node: &&Node| spec["username"] == format!("system:node:{}", node.name);
    let node =
        facts.nodes.iter().find(is_requester).ok_or("it is not from the kubelet of a Node")?;
    let usages = spec["usages"].as_array().map_or(&[][..], Vec::as_slice);
    let is_usual = spec["signerName"] == SIGNER
        && spec["username"] == asked.common_name
        && asked.organizations == ["system:nodes"]
        && usages.contains(&USAGES[0].into())
        && usages.iter().all(|usage| USAGES.iter().any(|known| usage == known))
        && !asked.has_other_names
        && asked.dns_names.len() + asked.ips.len() > 0;
    if !is_usual {
        return Err("it asks for something else than a kubelet's serving certificate".into());
    }
    let names = asked
        .dns_names
        .iter()
        .cloned()
        .map(Host::Dns)
        .chain(asked.ips.iter().copied().map(Host::Ip));
    let has = |node: &Node, name: &Host| match name {
        Host::Ip(address) => node.addresses.contains(address),
        Host::Dns(name) => node.host_names.iter().any(|own| own.eq_ignore_ascii_case(name)),
    };
    for name in names {
        if !has(node, &name) {
            return Err(format!("{name} is not an address of the Node {}", node.name));
        }
        // A kubelet writes its Node's addresses itself. A control plane has the CA's key anyway.
        let is_service = match &name {
            Host::Ip(address) => {
                facts.service_subnets.iter().any(|subnet| subnet.contains(address))
            }
            Host::Dns(name) => {
                let name = name.to_lowercase();
                let is_short = facts.service_names.contains(name.trim_end_matches('.'))
                    && name != node.name.as_str();
                is_short
                    || name.contains('*')
                    || name.split('.').skip(2).any(|label| label == "svc")
            }
        };
        let is_taken = is_service
            || facts.api_certificate.as_ref().is_none_or(|it| it.covers(&name))
            || facts.nodes.iter().any(|other| other.name != node.name && has(other, &name));
        if is_taken && !node.is_control_plane() {
            return Err(format!("{name} is also the API server's, a Service's or another Node's"));
        }
    }
    Ok(node)
}
