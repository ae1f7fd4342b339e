//! What the user asked of `init`, and what follows from that alone.

use std::collections::{BTreeMap, BTreeSet};

use sha2::{Digest, Sha256};

use super::ADMIN_BINDING;
use crate::agent::Settings;
use crate::base::words::list;
use crate::codec::duration;
use crate::codec::patch::Target;
use crate::config::InitConfig;
use crate::facts::Files;
use crate::kube::token::TokenLifetime;
use crate::kube::{ApiAccess, HostPort, Kind, Object, paths};
use crate::plan::{Plan, Task};
use crate::planner::agent;
use crate::planner::setup::pki::PkiPlanner;
use crate::planner::setup::static_pods::StaticPods;
use crate::planner::setup::{Setup, SetupFacts};
use crate::render::certs::{self, Authority};
use crate::render::{ControlPlaneNode, HostProfile, kubelet, objects};
use crate::state::{InitSecrets, Intent, Journal, Once};
use crate::step::ClusterStep;
use crate::{Problem, problem};

#[derive(Clone, Debug)]
pub struct Init {
    pub config: InitConfig,
    pub upload_certs: bool,
    /// Those that the user gave, and random ones for the rest. Those in a journal override them.
    pub secrets: InitSecrets,
}

/// Objects by phase, and with a name for the user.
pub type ObjectGroups = Vec<(&'static str, &'static str, Vec<Object>)>;

impl Init {
    pub fn node<'a>(&'a self, host: &'a HostProfile) -> ControlPlaneNode<'a> {
        let InitConfig { cluster, node, api, timeouts, .. } = &self.config;
        ControlPlaneNode { cluster, node, api: *api, timeouts, host }
    }

    /// With the runtime's cgroup driver.
    pub(super) fn adapted_to(&self, host: &SetupFacts, warnings: &mut Vec<String>) -> Self {
        let mut init = self.clone();
        if !host.stored.is_finished() {
            init.config.kubelet = host.adopt_cgroup_driver(&self.config.kubelet, warnings);
        }
        init
    }

    pub(super) fn setup<'a>(&'a self, facts: &'a SetupFacts) -> Result<Setup<'a>, Problem> {
        let InitConfig { cluster, node, api, agent, kubelet, patches, timeouts, .. } = &self.config;
        Ok(Setup {
            facts,
            cluster,
            node: agent::pin_node_address(node, api.ip(), agent, &facts.machine),
            kubelet: kubelet::for_node(kubelet, &facts.profile, &patches.contents)?,
            patches: &patches.contents,
            timeouts,
            ca_file: cluster.certificates_dir.join("ca.crt"),
            api: Some(*api),
        })
    }

    pub(super) fn static_pods<'a>(&self, setup: &'a Setup, pki: &'a PkiPlanner) -> StaticPods<'a> {
        let phases = [
            "etcd/local",
            "control-plane/apiserver",
            "control-plane/controller-manager",
            "control-plane/scheduler",
        ];
        StaticPods::new(setup, pki, phases)
    }

    pub(super) fn create_tokens(&self, host: &SetupFacts, api: &ApiAccess) -> Option<Task> {
        let secrets = self.secrets_in_force(host.stored.journal.as_ref());
        let tokens = secrets.tokens.iter().cloned().zip(self.config.tokens.clone()).collect();
        let step = api.step(ClusterStep::CreateTokens { tokens, update: true });
        (!host.stored.has_done(Once::TokensCreated) && !secrets.tokens.is_empty())
            .then(|| Task::new("bootstrap-token", step).once(Once::TokensCreated))
    }

    pub(super) fn check_upload(&self, pki: &PkiPlanner) -> Result<(), Problem> {
        // A single phase makes no CA first, and an upload without one would overwrite a good one.
        let is_missing =
            |ca| pki.facts.is_single_phase() && pki.facts.pki.pair(&pki.files_of(ca)).is_absent();
        let mut needed = [Authority::Cluster, Authority::FrontProxy].into_iter();
        match needed.find(|ca| self.upload_certs && (pki.is_external(*ca) || is_missing(*ca))) {
            Some(ca) => Err(problem!(
                CaKeyMissing,
                "--upload-certs needs {}",
                pki.files_of(ca).key.display()
            )
            .next(match is_missing(ca) {
                true => "run this on a control plane, with the cluster's --config",
                false => "with an external CA, leave out --upload-certs",
            })),
            None => Ok(()),
        }
    }

    pub(super) fn upload(&self, host: &SetupFacts, api: &ApiAccess) -> Option<Task> {
        let secrets = self.secrets_in_force(host.stored.journal.as_ref());
        let step = ClusterStep::UploadCertificates {
            files: certs::shared_files(&self.config.cluster),
            key: secrets.certificate_key.clone(),
            owner: secrets.certificates_owner.clone(),
        };
        self.upload_certs.then(|| Task::new("upload-certs", api.step(step)))
    }

    /// `None` if this host gets no agent.
    pub fn agent_settings(&self) -> Option<Settings> {
        let InitConfig { node, api, agent, skip_phases, .. } = &self.config;
        agent::settings(&node.name, *api, agent, skip_phases)
    }

    /// The endpoint may be a load balancer that knows nothing of this host yet.
    pub fn as_admin(&self) -> ApiAccess {
        ApiAccess::file(paths::ADMIN_CONF).at(self.config.api)
    }

    /// `admin.conf` has no rights until its binding exists.
    pub(super) fn as_super_admin(&self, plan: &Plan, files: &Files) -> ApiAccess {
        if plan.skips("kubeconfig/super-admin") && !files.has(paths::SUPER_ADMIN_CONF) {
            return self.as_admin();
        }
        ApiAccess::file(paths::SUPER_ADMIN_CONF).at(self.config.api)
    }

    pub fn secrets_in_force<'a>(&'a self, journal: Option<&'a Journal>) -> &'a InitSecrets {
        match journal {
            Some(Journal { intent: Intent::Init(secrets), .. }) => secrets,
            _ => &self.secrets,
        }
    }

    /// The cluster's first objects.
    pub fn objects(&self, host: &HostProfile, ca_pem: &str) -> Result<ObjectGroups, Problem> {
        self.objects_for(host, &self.config.cluster.endpoint(self.config.api), ca_pem)
    }

    /// The same, with `joined_at` as the server that joining hosts are told.
    pub(super) fn objects_for(
        &self,
        host: &HostProfile,
        joined_at: &HostPort,
        ca_pem: &str,
    ) -> Result<ObjectGroups, Problem> {
        let InitConfig { cluster, kubelet, proxy, api, patches, .. } = &self.config;
        let patched = |object: Object| {
            let reference = object.reference();
            let target = match reference.kind {
                Kind::Deployment => Target::CoreDnsDeployment,
                Kind::DaemonSet => Target::KubeProxyDaemonSet,
                _ => return Ok::<_, Problem>(object),
            };
            Ok(Object::new(reference, patches.contents.apply(target, object.value().clone())?))
        };
        let mut groups = vec![
            ("admin", ADMIN_BINDING, vec![objects::admin_binding()]),
            ("upload-config/kubeadm", "kubeadm-config", objects::kubeadm_config(cluster)),
            ("upload-config/kubelet", "kubelet-config", objects::kubelet_config(kubelet)),
            ("bootstrap-token", "the rules that let nodes join", objects::bootstrap_rbac(cluster)),
            ("bootstrap-token", "cluster-info", objects::cluster_info(joined_at, ca_pem)),
        ];
        if self.upload_certs {
            groups.push(("upload-certs", "the rule that shares the CAs", objects::certs_rbac()));
        }
        if !cluster.dns.disabled {
            let objects = objects::coredns(cluster).into_iter().map(patched);
            groups.push(("addon/coredns", "CoreDNS", objects.collect::<Result<_, _>>()?));
        }
        if !cluster.proxy_disabled {
            let objects = objects::kube_proxy(cluster, proxy, &cluster.endpoint(*api), host);
            let objects = objects.into_iter().map(patched).collect::<Result<_, _>>()?;
            groups.push(("addon/kube-proxy", "kube-proxy", objects));
        }
        Ok(groups)
    }

    /// Includes a digest of each secret that the user gave, so that a second run with another one
    /// is refused instead of leaving it unused.
    pub fn settings(&self) -> BTreeMap<String, String> {
        let digest = |secret: String| hex::encode(&Sha256::digest(secret)[..8]);
        let mut settings = self.config.settings();
        for (index, spec) in self.config.tokens.iter().enumerate() {
            let value = spec.token.as_ref().map_or("random".into(), |token| digest(token.expose()));
            let path = format!("InitConfiguration.bootstrapTokens[{index}]");
            let lifetime = match spec.lifetime {
                TokenLifetime::Ttl(ttl) => duration::format(ttl),
                TokenLifetime::Until(time) => time.to_string(),
                TokenLifetime::Forever => "for ever".into(),
            };
            let usages: BTreeSet<_> = spec.usages.iter().map(ToString::to_string).collect();
            settings.insert(format!("{path}.ttl"), lifetime);
            settings.insert(format!("{path}.usages"), list(usages));
            settings.insert(format!("{path}.groups"), list(BTreeSet::from_iter(&spec.groups)));
            settings.insert(path, value);
        }
        if let Some(key) = &self.config.certificate_key {
            settings.insert("InitConfiguration.certificateKey".into(), digest(key.expose()));
        }
        if self.upload_certs {
            settings.insert("--upload-certs".into(), "true".into());
        }
        settings
    }
}
