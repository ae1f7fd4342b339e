//! `token create` and `token delete`, and the join command that goes with a token.

use std::collections::BTreeSet;

use crate::kube::token::{BootstrapToken, CertificateKey, TokenId, TokenSpec};
use crate::kube::{ApiAccess, CaPin, HostPort};
use crate::plan::{After, Plan, Task};
use crate::step::ClusterStep;

const PHASE: &str = "token";

/// `upload` holds the steps that share the CAs, if that is wanted and not yet done.
pub fn create(
    api: &ApiAccess,
    tokens: &[(BootstrapToken, TokenSpec)],
    upload: &[ClusterStep],
) -> Plan {
    let step = api.step(ClusterStep::CreateTokens { tokens: tokens.to_vec(), update: false });
    let mut plan = Plan::default();
    let uploaded = plan
        .then(&After::START, upload.iter().map(|step| Task::new(PHASE, api.step(step.clone()))));
    plan.then(&uploaded, (!tokens.is_empty()).then(|| Task::new(PHASE, step)));
    plan
}

pub fn delete(api: &ApiAccess, existing: &BTreeSet<TokenId>) -> Plan {
    let steps = existing.iter().map(|id| api.step(ClusterStep::DeleteToken { id: id.clone() }));
    let mut plan = Plan::default();
    plan.then(&After::START, steps.map(|step| Task::new(PHASE, step)));
    plan
}

/// The command that joins another host.
#[derive(Clone, Debug)]
pub struct JoinCommand {
    pub endpoint: HostPort,
    /// Unset to show a placeholder.
    pub token: Option<BootstrapToken>,
    pub pins: Vec<CaPin>,
}

impl JoinCommand {
    /// Every part has a checked form with no character that a shell treats specially, but for the
    /// brackets of an IPv6 address.
    pub fn for_worker(&self) -> String {
        let endpoint = match self.endpoint.to_string() {
            bracketed if bracketed.starts_with('[') => format!("'{bracketed}'"),
            plain => plain,
        };
        let token = self.token.as_ref().map_or("<token>".into(), BootstrapToken::expose);
        let pins = self.pins.iter().map(|pin| format!(" --discovery-token-ca-cert-hash {pin}"));
        format!("kubetide join {endpoint} --token {token}{}", pins.collect::<String>())
    }

    /// As kubeadm's `init` lays it out, since scripts cut it up by lines and fields.
    pub fn on_two_lines(&self) -> String {
        self.for_worker().replacen(" --discovery", " \\\n\t--discovery", 1)
    }

    pub fn for_control_plane(&self, key: Option<&CertificateKey>) -> String {
        let key = key.map_or("<key>".into(), CertificateKey::expose);
        format!("{} --control-plane --certificate-key {key}", self.for_worker())
    }
}
