//! `config print`: each kind with its defaults written out, and examples where it has none.

use serde_json::{Value, json};

use super::document::ApiVersion;
use super::file::Kind;
use super::{DEFAULT_BIND_PORT, HostDefaults, InitConfig, InitFlags, PullPolicy, Timeouts};
use crate::codec::duration;
use crate::kube::token::{DEFAULT_GROUP, TokenUsage};
use crate::kube::{CriSocket, paths};
use crate::{Problem, problem};

/// People replace these with sed, so they are the ones that kubeadm prints.
const EXAMPLE_TOKEN: &str = "abcdef.0123456789abcdef";
const EXAMPLE_ADDRESS: [u8; 4] = [1, 2, 3, 4];

/// `components` names the kinds to add, of the kubelet's and kube-proxy's.
pub fn init(host: HostDefaults, components: &[String]) -> Result<Vec<Value>, Problem> {
    let host = host.for_any_host();
    let flags = InitFlags {
        apiserver_advertise_address: Some(EXAMPLE_ADDRESS.into()),
        ..InitFlags::default()
    };
    let (config, _) = InitConfig::resolve(None, &flags, &host)?;
    let init = json!({
        "bootstrapTokens": [{
            "token": EXAMPLE_TOKEN,
            "ttl": "24h0m0s",
            "groups": [DEFAULT_GROUP],
            "usages": [TokenUsage::Signing, TokenUsage::Authentication],
        }],
        "localAPIEndpoint": {"advertiseAddress": config.api.ip(), "bindPort": DEFAULT_BIND_PORT},
        "nodeRegistration": registration("node"),
    });
    let mut documents = vec![document(Kind::Init, init), config.cluster.to_document()];
    for name in components {
        let known = [&config.kubelet.document, &config.proxy.document];
        let found =
            known.into_iter().find(|document| document["kind"] == **name).ok_or_else(|| {
                let [kubelet, proxy] = [Kind::Kubelet, Kind::KubeProxy].map(Kind::name);
                problem!(Usage, "--component-configs: {name:?} is neither {kubelet} nor {proxy}")
            })?;
        documents.push(found.clone());
    }
    Ok(documents)
}

pub fn join(hostname: &str) -> Value {
    let token = json!({
        "apiServerEndpoint": format!("kube-apiserver:{DEFAULT_BIND_PORT}"),
        "token": EXAMPLE_TOKEN,
        "unsafeSkipCAVerification": true,
    });
    let join = json!({
        "caCertPath": paths::DEFAULT_CA_CERT,
        "discovery": {"bootstrapToken": token, "tlsBootstrapToken": EXAMPLE_TOKEN},
        "nodeRegistration": registration(&hostname.trim().to_lowercase()),
    });
    document(Kind::Join, join)
}

pub fn reset() -> Value {
    let reset =
        json!({"certificatesDir": paths::DEFAULT_PKI_DIR, "criSocket": CriSocket::containerd()});
    document(Kind::Reset, reset)
}

pub fn upgrade() -> Value {
    let node = json!({
        "certificateRenewal": true,
        "etcdUpgrade": true,
        "imagePullPolicy": PullPolicy::IfNotPresent,
        "imagePullSerial": true,
    });
    document(
        Kind::Upgrade,
        json!({"apply": node, "node": node, "diff": {}, "plan": {"etcdUpgrade": true}}),
    )
}

fn registration(name: &str) -> Value {
    json!({
        "name": name,
        "criSocket": CriSocket::containerd(),
        "imagePullPolicy": PullPolicy::IfNotPresent,
        "imagePullSerial": true,
        "taints": null,
    })
}

fn document(kind: Kind, mut fields: Value) -> Value {
    fields["apiVersion"] = ApiVersion::V1beta4.to_string().into();
    fields["kind"] = kind.name().into();
    for (name, timeout) in Timeouts::default().by_name() {
        fields["timeouts"][name] = duration::format(*timeout).into();
    }
    fields
}
