//! The configuration of `join`.

use serde_json::json;

use super::document::{Document, Field};
use super::file::{ConfigFile, Kind};
use super::flags::refuse_beside_config;
use super::{Discovery, HostDefaults, JoinConfig, JoinControlPlane, JoinFlags, node};
use crate::Problem;
use crate::kube::paths;

impl JoinConfig {
    /// Merges, defaults and checks. The second result holds warnings for the user.
    pub fn resolve(
        file: Option<&ConfigFile>,
        flags: &JoinFlags,
        host: &HostDefaults,
    ) -> Result<(Self, Vec<String>), Problem> {
        let mut warnings = file.map(|file| file.warnings(&[Kind::Join])).unwrap_or_default();
        let document = match file {
            Some(file) => {
                flags.refuse_beside_config()?;
                file.require(&[Kind::Join])?;
                file.document(Kind::Join)
            }
            None => flags.document(),
        };
        warnings.extend(flags.without_effect(file.is_some()));
        let root = document.root();

        let discovery_field = root.get("discovery");
        let discovery = read_discovery(&discovery_field, root.get("controlPlane").is_set())?;
        let tls_bootstrap_token =
            match (discovery_field.get("tlsBootstrapToken").parse()?, &discovery) {
                (None, Discovery::Token { token, .. }) => Some(token.clone()),
                (given, _) => given,
            };
        let mut timeouts = node::read_timeouts(&root.get("timeouts"))?;
        if let Some(v1beta3_timeout) = discovery_field.get("timeout").duration()? {
            timeouts.discovery = v1beta3_timeout;
        }
        let ca_cert = root.get("caCertPath");
        let ca_cert_path =
            ca_cert.absolute_path()?.unwrap_or_else(|| paths::DEFAULT_CA_CERT.into());
        let is_crt = ca_cert_path.extension().is_some_and(|extension| extension == "crt");
        ca_cert.ensure(is_crt, "must end in .crt")?;
        let control_plane = read_control_plane(&root.get("controlPlane"), host)?;
        let (name, ignored) = (flags.node_name.as_ref(), &flags.ignore_preflight_errors);
        let registration = root.get("nodeRegistration");
        let config = Self {
            node: node::read_node(&registration, name, ignored, control_plane.is_some(), host)?,
            skip_phases: node::skipped_phases(&root, &flags.skip_phases),
            patches: node::read_patches(&root),
            dry_run: root.get("dryRun").is_true(),
            discovery,
            tls_bootstrap_token,
            ca_cert_path,
            control_plane,
            timeouts,
        };
        Ok((config, warnings))
    }
}

fn read_control_plane(
    field: &Field,
    host: &HostDefaults,
) -> Result<Option<JoinControlPlane>, Problem> {
    if !field.is_set() {
        return Ok(None);
    }
    Ok(Some(JoinControlPlane {
        api: node::read_api_endpoint(&field.get("localAPIEndpoint"), host)?,
        certificate_key: field.get("certificateKey").parse()?,
    }))
}

fn read_discovery(field: &Field, is_control_plane: bool) -> Result<Discovery, Problem> {
    let (by_token, by_file) = (field.get("bootstrapToken"), field.get("file"));
    match (by_token.is_set(), by_file.is_set()) {
        (true, false)
            if is_control_plane
                && !by_token.get("token").is_set()
                && !by_token.get("caCertHashes").is_set() =>
        {
            Ok(Discovery::OwnCa { endpoint: by_token.get("apiServerEndpoint").required()? })
        }
        (true, false) => read_token_discovery(&by_token),
        (false, true) => {
            let field = by_file.get("kubeConfigPath");
            let text = field.required_text()?;
            let path = text.strip_prefix("file://").unwrap_or(&text);
            let is_readable = !path.contains("://") || path.starts_with("https://");
            field.ensure(is_readable, "must be a path or an https:// URL")?;
            Ok(Discovery::File { path: path.to_owned() })
        }
        (true, true) => {
            Err(field.problem("use either a token and an address, or a file, not both"))
        }
        (false, false) => Err(field
            .problem("join needs an API server's address and a token, or a discovery file")
            .next("on a control plane, run: kubetide token create --print-join-command")),
    }
}

fn read_token_discovery(field: &Field) -> Result<Discovery, Problem> {
    let endpoint = field.get("apiServerEndpoint").required()?;
    let token = field.get("token").required()?;
    let pins = field.get("caCertHashes").parse_each()?;
    if pins.is_empty() && !field.get("unsafeSkipCAVerification").is_true() {
        return Err(field
            .get("caCertHashes")
            .problem("is required, so that this host can verify the cluster's CA")
            .detail("--discovery-token-unsafe-skip-ca-verification or unsafeSkipCAVerification waives it")
            .next("on a control plane, run: kubetide token create --print-join-command"));
    }
    Ok(Discovery::Token { endpoint, token, pins })
}

impl JoinFlags {
    fn control_plane_flags(&self) -> [(&'static str, bool); 3] {
        [
            ("apiserver-advertise-address", self.apiserver_advertise_address.is_some()),
            ("apiserver-bind-port", self.apiserver_bind_port.is_some()),
            ("certificate-key", self.certificate_key.is_some()),
        ]
    }

    fn refuse_beside_config(&self) -> Result<(), Problem> {
        let skips_verification = self.discovery_token_unsafe_skip_ca_verification;
        let others = [
            ("control-plane", self.control_plane),
            ("cri-socket", self.cri_socket.is_some()),
            ("discovery-file", self.discovery_file.is_some()),
            ("discovery-token", self.discovery_token.is_some()),
            ("discovery-token-ca-cert-hash", !self.discovery_token_ca_cert_hash.is_empty()),
            ("discovery-token-unsafe-skip-ca-verification", skips_verification),
            ("patches", self.patches.is_some()),
            ("tls-bootstrap-token", self.tls_bootstrap_token.is_some()),
            ("token", self.token.is_some()),
        ];
        refuse_beside_config(&[&self.control_plane_flags()[..], &others].concat())
    }

    /// Scripts pass these and kubeadm lets them, so they warn instead of failing.
    fn without_effect(&self, has_file: bool) -> Vec<String> {
        let mut warnings: Vec<_> = (self.control_plane_flags().into_iter())
            .filter(|(_, given)| *given && !self.control_plane)
            .map(|(flag, _)| format!("--{flag} has no effect without --control-plane"))
            .collect();
        if self.api_server_endpoint.is_some() && (has_file || self.discovery_file.is_some()) {
            warnings.push("the API server's address comes from the file, not the argument".into());
        }
        if self.discovery_file.is_some()
            && (self.discovery_token.is_some() || !self.discovery_token_ca_cert_hash.is_empty())
        {
            warnings
                .push("the --discovery-token flags have no effect with --discovery-file".into());
        }
        warnings
    }

    fn document(&self) -> Document {
        let mut join = Document::default();
        join.set("/nodeRegistration/criSocket", "--cri-socket", &self.cri_socket);
        join.set("/patches/directory", "--patches", &self.patches);
        let tls_token = self.tls_bootstrap_token.as_ref().or(self.token.as_ref());
        join.set("/discovery/tlsBootstrapToken", "--tls-bootstrap-token", tls_token);
        join.set("/discovery/file/kubeConfigPath", "--discovery-file", &self.discovery_file);
        if self.discovery_file.is_none() {
            let token = self.discovery_token.as_ref().or(self.token.as_ref());
            let pins = &self.discovery_token_ca_cert_hash;
            let at = |name| format!("/discovery/bootstrapToken/{name}");
            let endpoint = &self.api_server_endpoint;
            join.set(&at("apiServerEndpoint"), "the API server's address", endpoint);
            join.set(&at("token"), "--token", token);
            join.set(&at("caCertHashes"), "--discovery-token-ca-cert-hash", pins);
            join.set(
                &at("unsafeSkipCAVerification"),
                "--discovery-token-unsafe-skip-ca-verification",
                self.discovery_token_unsafe_skip_ca_verification,
            );
        }
        if self.control_plane {
            join.set(
                "/controlPlane",
                "--control-plane",
                json!({"certificateKey": self.certificate_key}),
            );
            let (address, port) = (self.apiserver_advertise_address, self.apiserver_bind_port);
            let at = |name| format!("/controlPlane/localAPIEndpoint/{name}");
            join.set(&at("advertiseAddress"), "--apiserver-advertise-address", address);
            join.set(&at("bindPort"), "--apiserver-bind-port", port);
        }
        join
    }
}
