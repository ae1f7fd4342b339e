//! What `init` prints at the end. Under the name `kubeadm`, it has the marker phrases and the line
//! shapes that scripts look for.

use kubetide_core::kube::paths;
use kubetide_core::kube::token::{CertificateKey, TokenUsage};
use kubetide_core::plan::Plan;
use kubetide_core::planner::init::{Init, InitFacts};
use kubetide_core::planner::token::JoinCommand;
use kubetide_core::state::InitSecrets;

use super::init::Args;
use crate::binary_name;

const UNCHECKED: &str = "With wait-control-plane skipped, its health was not checked.";
const MARKER: &str = "\nYour Kubernetes control-plane has initialized successfully!\n";

pub fn token_lines(secrets: &InitSecrets) -> String {
    let line = |token: String| format!("[bootstrap-token] Using token: {token}\n");
    secrets.tokens.iter().map(|token| line(token.expose())).collect()
}

/// Scripts take the last line, or the only one with neither "Namespace" nor "certificate".
pub fn key_lines(secrets: &InitSecrets) -> String {
    format!(
        "[upload-certs] The Secret kubeadm-certs is in the Namespace kube-system\n\
         [upload-certs] Using certificate key:\n{}\n",
        secrets.certificate_key.expose()
    )
}

pub struct Conclusion<'a> {
    init: &'a Init,
    pub command: Option<JoinCommand>,
    is_uploaded: bool,
    /// Unset if it is not to be shown.
    key: Option<&'a CertificateKey>,
    secret_lines: String,
}

impl<'a> Conclusion<'a> {
    pub fn new(init: &'a Init, facts: &'a InitFacts, args: &Args) -> Self {
        let config = &init.config;
        let skipped = Plan::skipping(&config.skip_phases);
        // Without a journal, this run's secrets were never put to use.
        let journal = facts.setup.stored.journal.as_ref();
        let secrets = journal.map(|journal| init.secrets_in_force(Some(journal)));
        let with_tokens = secrets.filter(|_| !skipped.skips("bootstrap-token"));
        let command =
            with_tokens.filter(|_| !skipped.skips("show-join-command")).and_then(|secrets| {
                let mut tokens = secrets.tokens.iter().zip(&config.tokens);
                let (token, _) = tokens.find(|(_, spec)| {
                    TokenUsage::ALL.iter().all(|usage| spec.usages.contains(usage))
                })?;
                Some(JoinCommand {
                    endpoint: config.cluster.outside_endpoint(config.api),
                    token: (!args.skip_token_print).then(|| token.clone()),
                    pins: facts.setup.membership.ca.clone(),
                })
            });
        let is_uploaded = init.upload_certs && !skipped.skips("upload-certs");
        let with_key = secrets.filter(|_| is_uploaded && !args.skip_certificate_key_print);
        let tokens = with_tokens.filter(|_| !args.skip_token_print).map(token_lines);
        let secret_lines = with_key.map(key_lines).into_iter().chain(tokens).collect();
        Self {
            init,
            command,
            is_uploaded,
            key: with_key.map(|it| &it.certificate_key),
            secret_lines,
        }
    }

    pub fn control_plane_command(&self) -> Option<String> {
        self.command.as_ref().filter(|_| self.is_uploaded).map(|it| it.for_control_plane(self.key))
    }

    pub fn text(&self, has_changed: bool) -> String {
        match (binary_name::is_kubeadm(), has_changed) {
            (false, true) => self.outcome() + &self.commands(),
            (false, false) => self.unchanged(),
            (true, true) => format!(
                "{}{MARKER}{}{}",
                self.secret_lines,
                self.outcome(),
                self.commands_as_kubeadm()
            ),
            (true, false) => format!("{MARKER}\n{}", self.unchanged()),
        }
    }

    fn outcome(&self) -> String {
        let config = &self.init.config;
        let (name, version) = (&config.node.name, &config.cluster.kubernetes_version);
        if !self.has_checked_control_plane() {
            return format!("\nThe phases that were not skipped are done on {name}. {UNCHECKED}\n");
        }
        let dns = if config.cluster.dns.disabled { "" } else { " and CoreDNS is Pending" };
        format!(
            "\nThe cluster is up: Kubernetes {version} at {}.\n\n\
             {name} can run host-network pods now, and all pods once a pod network is applied.\n\
             Until then the Node is NotReady{dns}, which is normal.\n\n  \
             export KUBECONFIG={}\n  kubectl apply -f <your pod network>.yaml\n",
            config.cluster.endpoint(config.api),
            paths::ADMIN_CONF,
        )
    }

    fn commands(&self) -> String {
        let heading = match self.init.config.cluster.control_plane_endpoint {
            Some(_) => "To add a control plane within two hours, run on it as root",
            None => "Once the cluster has a controlPlaneEndpoint, control planes join with",
        };
        let plane =
            self.control_plane_command().map(|command| format!("\n{heading}:\n\n  {command}\n"));
        let worker = self.command.as_ref().map(JoinCommand::for_worker);
        let worker =
            worker.map(|command| format!("\nTo add a worker, run on it as root:\n\n  {command}\n"));
        plane.into_iter().chain(worker).collect()
    }

    /// The worker's command is last, and the only one that is not indented.
    fn commands_as_kubeadm(&self) -> String {
        let Some(command) = self.command.as_ref().map(JoinCommand::on_two_lines) else {
            return String::new();
        };
        let (when, key) = match self.is_uploaded {
            true => {
                let key = self.key.map_or("<key>".into(), CertificateKey::expose);
                ("within two hours", format!(" --certificate-key {key}"))
            }
            false => ("that has a copy of the shared keys", String::new()),
        };
        let plane = self.init.config.cluster.control_plane_endpoint.as_ref().map(|_| {
            format!("\nTo add a control plane {when}, run on it as root:\n\n  {command} \\\n\t--control-plane{key}\n")
        });
        format!("{}\nTo add a worker, run on it as root:\n\n{command}\n", plane.unwrap_or_default())
    }

    fn unchanged(&self) -> String {
        let name = &self.init.config.node.name;
        let health =
            if self.has_checked_control_plane() { "Its API server is ready." } else { UNCHECKED };
        format!(
            "{name} is already the control plane of this cluster. {health}\n\
             Nothing was changed. For a join command, run: kubetide token create --print-join-command"
        )
    }

    fn has_checked_control_plane(&self) -> bool {
        !Plan::skipping(&self.init.config.skip_phases).skips("wait-control-plane")
    }
}
