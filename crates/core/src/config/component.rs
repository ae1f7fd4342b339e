//! Defaults for the kubelet's and kube-proxy's own documents.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::document::Field;
use super::file::{KUBELET_API, Kind, PROXY_API};
use super::{ClusterConfig, ComponentConfig, component_fields, subnet_list};
use crate::codec::{duration, yaml};
use crate::kube::paths;
use crate::{Problem, problem};

const ZERO: &str = "0s";

impl ComponentConfig {
    /// Reads the text of the `kubelet-config` or `kube-proxy` ConfigMap.
    pub fn from_stored(text: &str) -> Result<Self, Problem> {
        let stream = yaml::parse_stream("the cluster's stored configuration", text.as_bytes())?;
        let document = stream.documents.into_iter().next().map(|d| d.value).unwrap_or_default();
        match document["apiVersion"].as_str() {
            Some(KUBELET_API | PROXY_API) => {
                Ok(Self { document, user_supplied: true, chooses_cgroup_driver: false })
            }
            _ => Err(problem!(
                InvalidConfig,
                "the cluster's stored configuration is neither {KUBELET_API} nor {PROXY_API}"
            )),
        }
    }
}

pub(super) fn kubelet(
    given: &Field,
    cluster: &ClusterConfig,
    warnings: &mut Vec<String>,
) -> Result<ComponentConfig, Problem> {
    let recommended = json!({
        "staticPodPath": paths::MANIFESTS_DIR,
        "clusterDNS": Vec::from_iter(cluster.networking.dns_service_address()),
        "clusterDomain": cluster.networking.dns_domain,
        "authentication": {
            "anonymous": {"enabled": false},
            "webhook": {"enabled": true},
            "x509": {"clientCAFile": cluster.certificates_dir.join("ca.crt").to_string_lossy()},
        },
        "authorization": {"mode": "Webhook"},
        "healthzBindAddress": "127.0.0.1",
        "healthzPort": 10248,
    });
    let port = given.get("healthzPort");
    let is_port = port.value.as_u64().is_some_and(|port| port <= 65535);
    port.ensure(is_port || !port.is_set(), "must be a number from 0 to 65535")?;
    component_fields::KUBELET.check(given, warnings)?;
    let mut config = defaulted(given, &recommended, &kubelet_blank(), warnings)?;
    let rotate = given.get("rotateCertificates");
    if rotate.value == false {
        warnings
            .push(rotate.problem("is turned on, or the node's certificate would expire").summary);
    }
    config.document["rotateCertificates"] = json!(true);
    Ok(config)
}

pub(super) fn proxy(
    given: &Field,
    cluster: &ClusterConfig,
    advertise_address: IpAddr,
    warnings: &mut Vec<String>,
) -> Result<ComponentConfig, Problem> {
    let mut recommended = json!({
        "bindAddress": if advertise_address.is_ipv4() { "0.0.0.0" } else { "::" },
        "clientConnection": {"kubeconfig": "/var/lib/kube-proxy/kubeconfig.conf"},
    });
    if !cluster.networking.pod_subnets.is_empty() {
        recommended["clusterCIDR"] = json!(subnet_list(&cluster.networking.pod_subnets));
    }
    component_fields::PROXY.check(given, warnings)?;
    let mut blank = proxy_blank();
    if cluster.release().explicit_proxy_mode {
        blank["mode"] = json!("iptables");
    }
    defaulted(given, &recommended, &blank, warnings)
}

fn defaulted(
    given: &Field,
    recommended: &Value,
    blank: &Value,
    warnings: &mut Vec<String>,
) -> Result<ComponentConfig, Problem> {
    let mut document = given.value.clone();
    fill(&mut document, recommended, given, &mut |field, wanted| {
        warnings.push(field.problem(format!("differs from the recommended {wanted}")).summary);
    })?;
    fill(&mut document, blank, given, &mut |_, _| ())?;
    Ok(ComponentConfig {
        document,
        user_supplied: given.is_set(),
        chooses_cgroup_driver: given.get("cgroupDriver").text().is_some(),
    })
}

/// Gives `value` whatever it lacks of `default`, and reports where it has something else.
fn fill(
    value: &mut Value,
    default: &Value,
    field: &Field,
    differs: &mut impl FnMut(&Field, &Value),
) -> Result<(), Problem> {
    if value.is_null() || (value == "" && default.is_string()) {
        *value = default.clone();
    } else if let Some(defaults) = default.as_object() {
        field.ensure(value.is_object(), "must be a mapping")?;
        for (key, default) in defaults {
            fill(&mut value[key], default, &field.get(key), differs)?;
        }
    } else if default == ZERO && value != ZERO {
        let given =
            field.duration()?.ok_or_else(|| field.problem("must be a duration such as 30s"))?;
        *value = json!(duration::format(given));
    } else if value != default {
        differs(field, default);
    }
    Ok(())
}

fn logging_blank() -> Value {
    let buffer = json!({"infoBufferSize": "0"});
    json!({"flushFrequency": 0, "verbosity": 0, "options": {"json": buffer, "text": buffer}})
}

/// What kubeadm writes for fields that nobody set. The components read these zeros as "use the
/// default", and people's scripts expect to find the lines.
fn kubelet_blank() -> Value {
    let mut blank = json!({
        "apiVersion": KUBELET_API,
        "kind": Kind::Kubelet.name(),
        "authentication": {"webhook": {"cacheTTL": ZERO}},
        "authorization": {"webhook": {"cacheAuthorizedTTL": ZERO, "cacheUnauthorizedTTL": ZERO}},
        "cgroupDriver": "systemd",
        "containerRuntimeEndpoint": "",
        "crashLoopBackOff": {},
        "logging": logging_blank(),
        "memorySwap": {},
    });
    for period in [
        "cpuManagerReconcilePeriod",
        "evictionPressureTransitionPeriod",
        "fileCheckFrequency",
        "httpCheckFrequency",
        "imageMaximumGCAge",
        "imageMinimumGCAge",
        "nodeStatusReportFrequency",
        "nodeStatusUpdateFrequency",
        "runtimeRequestTimeout",
        "shutdownGracePeriod",
        "shutdownGracePeriodCriticalPods",
        "streamingConnectionIdleTimeout",
        "syncFrequency",
        "volumeStatsAggPeriod",
    ] {
        blank[period] = json!(ZERO);
    }
    blank
}

fn proxy_blank() -> Value {
    let mut blank = json!({
        "apiVersion": PROXY_API,
        "kind": Kind::KubeProxy.name(),
        "bindAddressHardFail": false,
        "clientConnection": {"acceptContentTypes": "", "burst": 0, "contentType": "", "qps": 0},
        "configSyncPeriod": ZERO,
        "detectLocal": {"bridgeInterface": "", "interfaceNamePrefix": ""},
        "enableProfiling": false,
        "logging": logging_blank(),
        "nodePortAddresses": null,
        "oomScoreAdj": null,
    });
    blank["conntrack"] = json!({
        "maxPerCore": null, "min": null, "tcpBeLiberal": false, "tcpCloseWaitTimeout": null,
        "tcpEstablishedTimeout": null, "udpStreamTimeout": ZERO, "udpTimeout": ZERO,
    });
    blank["nftables"] = json!({
        "masqueradeAll": false, "masqueradeBit": null, "minSyncPeriod": ZERO, "syncPeriod": ZERO,
    });
    blank["iptables"] = blank["nftables"].clone();
    blank["iptables"]["localhostNodePorts"] = Value::Null;
    blank["ipvs"] = json!({
        "excludeCIDRs": null, "minSyncPeriod": ZERO, "scheduler": "", "strictARP": false,
        "syncPeriod": ZERO, "tcpFinTimeout": ZERO, "tcpTimeout": ZERO, "udpTimeout": ZERO,
    });
    blank["winkernel"] = json!({
        "enableDSR": false, "forwardHealthCheckVip": false, "networkName": "",
        "rootHnsEndpointName": "", "sourceVip": "",
    });
    for text in [
        "clusterCIDR",
        "detectLocalMode",
        "healthzBindAddress",
        "hostnameOverride",
        "metricsBindAddress",
        "mode",
        "portRange",
        "showHiddenMetricsForVersion",
    ] {
        blank[text] = json!("");
    }
    blank
}
