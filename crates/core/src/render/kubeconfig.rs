//! Kubeconfig files. Fields that are not understood here are kept.

use std::fmt;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::codec::yaml;
use crate::config::compact;
use crate::facts::PairPaths;
use crate::kube::Host;
use crate::kube::HostPort;
use crate::kube::LOCAL_ENDPOINT;
use crate::kube::token::BootstrapToken;
use crate::{Code, Problem, Secret, problem};

pub(super) const SERVER_NAME: &str = "tls-server-name";

#[derive(Clone, Debug, PartialEq)]
pub enum Credential {
    Certificate {
        cert_pem: String,
        key_pem: Secret,
    },
    /// One file with both certificate and key, as the kubelet keeps them.
    CertificateFile(PathBuf),
    Token(BootstrapToken),
    Bearer(Secret),
}

impl Credential {
    fn to_user(&self) -> Value {
        match self {
            Self::Certificate { cert_pem, key_pem } => compact(json!({
                "client-certificate-data": BASE64_STANDARD.encode(cert_pem),
                "client-key-data": BASE64_STANDARD.encode(key_pem.expose()),
            })),
            Self::CertificateFile(path) => {
                let path = path.to_string_lossy();
                json!({"client-certificate": path, "client-key": path})
            }
            Self::Token(token) => json!({"token": token.expose()}),
            Self::Bearer(token) => json!({"token": token.expose()}),
        }
    }
}

/// Always has a current cluster with a server.
#[derive(Clone, PartialEq)]
pub struct Kubeconfig {
    document: Value,
    cluster_index: usize,
    user_index: Option<usize>,
}

impl fmt::Debug for Kubeconfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kubeconfig").field("server", &self.server()).finish_non_exhaustive()
    }
}

fn position(list: &Value, name: &Value) -> Option<usize> {
    let name = name.as_str()?;
    list.as_array()?.iter().position(|entry| entry["name"].as_str().unwrap_or_default() == name)
}

fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

fn decoded(value: &Value) -> Option<String> {
    let encoded: String = text(value)?.split_whitespace().collect();
    String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()
}

impl Kubeconfig {
    pub fn new(
        cluster_name: &str,
        server_url: &str,
        ca_pem: &str,
        user_name: &str,
        credential: Credential,
    ) -> Self {
        Self::cluster_only(cluster_name, server_url, ca_pem).with_user(user_name, &credential)
    }

    /// With no user or context. `cluster-info` holds one whose cluster name is empty.
    pub fn cluster_only(cluster_name: &str, server_url: &str, ca_pem: &str) -> Self {
        let document = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": cluster_name, "cluster": compact(json!({
                "server": server_url,
                "certificate-authority-data": BASE64_STANDARD.encode(ca_pem),
            }))}],
            "contexts": null,
            "current-context": "",
            "users": null,
        });
        Self { document, cluster_index: 0, user_index: None }
    }

    pub fn parse(source: &str) -> Result<Self, Problem> {
        let document =
            yaml::parse(source).map_err(|it| Problem { code: Code::InvalidFile, ..it })?;
        let context = position(&document["contexts"], &document["current-context"])
            .map_or(&Value::Null, |index| &document["contexts"][index]["context"]);
        let cluster_index = position(&document["clusters"], &json!(""))
            .or_else(|| position(&document["clusters"], &context["cluster"]))
            .ok_or_else(|| {
                problem!(InvalidFile, "the kubeconfig's current context names no cluster")
            })?;
        let user_index = position(&document["users"], &context["user"]);
        let config = Self { document, cluster_index, user_index };
        if config.server().is_empty() {
            return Err(problem!(InvalidFile, "the kubeconfig's cluster has no server"));
        }
        for (owner, name) in [
            (config.cluster(), "certificate-authority-data"),
            (config.user(), "client-certificate-data"),
            (config.user(), "client-key-data"),
        ] {
            if text(&owner[name]).is_some() && decoded(&owner[name]).is_none() {
                return Err(problem!(InvalidFile, "the kubeconfig's {name} is not PEM in base64"));
            }
        }
        Ok(config)
    }

    fn cluster(&self) -> &Value {
        &self.document["clusters"][self.cluster_index]["cluster"]
    }

    fn user(&self) -> &Value {
        self.user_index.map_or(&Value::Null, |index| &self.document["users"][index]["user"])
    }

    pub fn cluster_name(&self) -> &str {
        self.document["clusters"][self.cluster_index]["name"].as_str().unwrap_or_default()
    }

    pub fn server(&self) -> &str {
        self.cluster()["server"].as_str().unwrap_or_default()
    }

    /// The embedded CA bundle, as PEM.
    pub fn ca_data(&self) -> Option<String> {
        decoded(&self.cluster()["certificate-authority-data"])
    }

    /// Like every path here, it may be relative to the kubeconfig's own directory.
    pub fn ca_file(&self) -> Option<&Path> {
        text(&self.cluster()["certificate-authority"]).map(Path::new)
    }

    pub fn client_cert_data(&self) -> Option<String> {
        decoded(&self.user()["client-certificate-data"])
    }

    pub fn client_cert_file(&self) -> Option<&Path> {
        text(&self.user()["client-certificate"]).map(Path::new)
    }

    pub fn client_key_data(&self) -> Option<Secret> {
        decoded(&self.user()["client-key-data"]).map(Secret::new)
    }

    pub fn client_key_file(&self) -> Option<&Path> {
        text(&self.user()["client-key"]).map(Path::new)
    }

    /// Where its certificate and key are, if it names a file for each. `own_path` is this file's.
    pub fn client_files(&self, own_path: &Path) -> Option<PairPaths> {
        Some(PairPaths {
            certificate: own_path.with_file_name(self.client_cert_file()?),
            key: own_path.with_file_name(self.client_key_file()?),
        })
    }

    pub fn has_credential(&self) -> bool {
        let has = |name| text(&self.user()[name]).is_some() || self.user()[name].is_object();
        let has_certificate = has("client-certificate") || has("client-certificate-data");
        (has_certificate && (has("client-key") || has("client-key-data")))
            || ["token", "tokenFile", "username", "exec", "auth-provider"].into_iter().any(has)
    }

    /// Replaces the current user's credential, or adds a user if there is none.
    #[must_use]
    pub fn with_credential(mut self, credential: Credential) -> Self {
        match self.user_index {
            Some(index) if self.document["users"][index].is_object() => {
                self.document["users"][index]["user"] = credential.to_user();
                self
            }
            _ => self.with_user("tls-bootstrap-token-user", &credential),
        }
    }

    fn with_user(mut self, user: &str, credential: &Credential) -> Self {
        // Clients do not follow a context to a cluster without a name.
        let cluster = Some(self.cluster_name()).filter(|name| !name.is_empty());
        let cluster = cluster.unwrap_or("kubernetes").to_owned();
        let context = format!("{user}@{cluster}");
        self.document["clusters"][self.cluster_index]["name"] = json!(cluster);
        self.document["users"] = json!([{"name": user, "user": credential.to_user()}]);
        self.document["contexts"] =
            json!([{"name": context, "context": {"cluster": cluster, "user": user}}]);
        self.document["current-context"] = json!(context);
        self.user_index = Some(0);
        self
    }

    #[must_use]
    pub fn with_server(mut self, server_url: &str) -> Self {
        let was_local = self.uses_local_endpoint();
        let cluster = &mut self.document["clusters"][self.cluster_index]["cluster"];
        cluster["server"] = json!(server_url);
        if let Some(fields) = cluster.as_object_mut().filter(|_| was_local) {
            fields.remove(SERVER_NAME);
        }
        self
    }

    /// Every API server has the name `kubernetes`, so none needs a new certificate for this.
    #[must_use]
    pub fn with_local_endpoint(self) -> Self {
        let mut config = self.with_server(&HostPort::from(LOCAL_ENDPOINT).url());
        config.document["clusters"][config.cluster_index]["cluster"][SERVER_NAME] =
            json!(Host::any_api_server().to_string());
        config
    }

    pub fn uses_local_endpoint(&self) -> bool {
        HostPort::from_url(self.server()).is_ok_and(|server| server.is_local_endpoint())
    }

    #[must_use]
    pub fn anonymous(mut self) -> Self {
        if let Some(index) = self.user_index {
            self.document["users"][index]["user"] = json!({});
        }
        self
    }

    /// Embeds this CA in place of any other.
    #[must_use]
    pub fn with_ca(mut self, ca_pem: &str) -> Self {
        let cluster = &mut self.document["clusters"][self.cluster_index]["cluster"];
        cluster["certificate-authority-data"] = json!(BASE64_STANDARD.encode(ca_pem));
        if let Some(fields) = cluster.as_object_mut() {
            fields.remove("certificate-authority");
        }
        self
    }

    pub fn to_yaml(&self) -> Secret {
        Secret::new(yaml::to_string(&self.document))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_the_current_context_and_keeps_unknown_fields() {
        let source = "
            current-context: b
            contexts: [{name: b, context: {cluster: two, user: me}}]
            clusters:
            - {name: one, cluster: {server: 'https://one'}}
            - {name: two, cluster: {server: 'https://two', proxy-url: kept, certificate-authority: ca}}
            users: [{name: me, user: {token: hunter2}}]";
        let config = Kubeconfig::parse(source).unwrap();
        assert_eq!((config.server(), config.ca_file()), ("https://two", Some(Path::new("ca"))));
        assert!(!format!("{config:?}").contains("hunter2"));

        let edited =
            config.with_credential(Credential::CertificateFile("/c.pem".into())).with_ca("CA");
        assert!(edited.to_yaml().expose().contains("proxy-url: kept"));
        assert!(!edited.to_yaml().expose().contains("hunter2"));
        assert_eq!(edited.ca_file(), None);
        assert_eq!(edited.client_key_file(), Some(Path::new("/c.pem")));
    }

    #[test]
    fn cluster_info_can_be_given_a_user() {
        let info = Kubeconfig::cluster_only("", "https://a:1", "CA").to_yaml();
        let info = Kubeconfig::parse(info.expose()).unwrap();
        assert!(!info.has_credential());
        let token = Credential::Token("abcdef.0123456789abcdef".parse().unwrap());
        let config = Kubeconfig::parse(info.with_credential(token).to_yaml().expose()).unwrap();
        assert!(config.has_credential());
        assert_eq!(config.ca_data().as_deref(), Some("CA"));
    }

    #[test]
    fn refuses_what_names_no_usable_cluster() {
        let bad_ca = "clusters: [{cluster: {server: s, certificate-authority-data: '!'}}]";
        for source in ["", "[]", "clusters: [1]", "clusters: [{name: a}]", bad_ca] {
            assert!(Kubeconfig::parse(source).is_err(), "{source}");
        }
    }
}
