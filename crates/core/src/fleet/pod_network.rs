//! Whether a cluster file's objects have a pod network that fits the cluster.

use ipnet::IpNet;
use serde_json::Value;

use super::objects::Manifest;
use crate::base::words::list;
use crate::codec::json::items;

/// An agent that puts something into the host's CNI directories, or the operator that starts one.
pub fn is_among(objects: &[Manifest]) -> bool {
    objects.iter().any(|object| match object.kind() {
        "DaemonSet" => {
            items(&object.value()["spec"]["template"]["spec"]["volumes"]).any(|volume| {
                let names = [&volume["name"], &volume["hostPath"]["path"]]
                    .into_iter()
                    .filter_map(Value::as_str);
                volume["hostPath"].is_object() && names.into_iter().any(|name| name.contains("cni"))
            })
        }
        "Installation" => object.api_version().starts_with("operator.tigera.io/"),
        _ => false,
    })
}

/// The warnings for a new cluster.
pub fn check(objects: &[Manifest], pod_subnets: &[IpNet]) -> Vec<String> {
    if !is_among(objects) {
        return vec![
            "nothing in manifests is a pod network, so the nodes stay NotReady until you apply one"
                .into(),
        ];
    }
    let differs = |object: &Manifest| {
        let own = subnets(object);
        // Flannel takes each node's share from podSubnet. The others divide their own.
        let needs_one = object.value()["data"]["net-conf.json"].is_string();
        let is_off = own.iter().any(|subnet| !pod_subnets.contains(subnet))
            && (needs_one || !pod_subnets.is_empty());
        let wanted = if pod_subnets.is_empty() { "unset".into() } else { list(pod_subnets) };
        is_off.then(|| {
            format!("{object} gives pods {}, and networking.podSubnet is {wanted}", list(&own))
        })
    };
    objects.iter().filter_map(differs).collect()
}

/// Where Flannel, Cilium, Calico and its operator have theirs.
fn subnets(object: &Manifest) -> Vec<IpNet> {
    let (data, spec) = (&object.value()["data"], &object.value()["spec"]);
    let flannel: Value = data["net-conf.json"]
        .as_str()
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default();
    let cilium = ["cluster-pool-ipv4-cidr", "cluster-pool-ipv6-cidr"].map(|key| &data[key]);
    let variables = items(&spec["template"]["spec"]["containers"]).flat_map(|it| items(&it["env"]));
    let calico = variables
        .filter(|it| it["name"] == "CALICO_IPV4POOL_CIDR" || it["name"] == "CALICO_IPV6POOL_CIDR");
    ([&flannel["Network"], &flannel["IPv6Network"]].into_iter())
        .chain(cilium.into_iter().filter(|_| data["ipam"] == "cluster-pool"))
        .chain(calico.map(|it| &it["value"]))
        .chain(items(&spec["calicoNetwork"]["ipPools"]).map(|pool| &pool["cidr"]))
        .filter_map(Value::as_str)
        .flat_map(str::split_whitespace)
        .filter_map(|text| text.parse().ok())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const AGENT: &str = "{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: agent}, spec: {template: {spec: \
        {volumes: [{name: config, hostPath: {path: /etc/cni/net.d}}]}}}}\n---\n";

    #[test]
    fn a_missing_network_or_another_subnet_is_named() {
        let warnings = |text: &str, subnet: &str| {
            let objects = Manifest::parse_all("", text.as_bytes()).unwrap();
            check(&objects, &Vec::from_iter(subnet.parse().ok())).concat()
        };
        let map = |data: &str| {
            format!(
                "{AGENT}{{apiVersion: v1, kind: ConfigMap, metadata: {{name: net}}, data: {data}}}"
            )
        };
        let flannel = map(r#"{net-conf.json: '{"Network": "10.244.0.0/16"}'}"#);
        let cilium = map("{ipam: cluster-pool, cluster-pool-ipv4-cidr: 10.0.0.0/8}");
        assert!(warnings("", "").contains("nothing in manifests is a pod network"));
        assert_eq!(warnings(&flannel, "10.244.0.0/16") + &warnings(&cilium, ""), "");
        assert_eq!(
            warnings(&flannel, ""),
            "ConfigMap net gives pods 10.244.0.0/16, and networking.podSubnet is unset"
        );
        assert!(warnings(&cilium, "10.244.0.0/16").contains("gives pods 10.0.0.0/8"));
    }
}
