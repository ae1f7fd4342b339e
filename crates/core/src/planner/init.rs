//! `init`: the first control plane of a new cluster.

use std::collections::{BTreeMap, BTreeSet};

use sha2::{Digest, Sha256};

use super::Refusal;
use super::agent::{self, AgentFacts, Installation, Server};
use super::pki::PkiPlanner;
use super::setup::{Setup, SetupFacts, check_same_intent, finish_if_done};
use crate::agent::Settings;
use crate::config::{InitConfig, duration};
use crate::facts::PairPaths;
use crate::plan::{After, Plan, Task};
use crate::preflight::Preflight;
use crate::render::certs::{self, Authority};
use crate::render::objects::{self, Object, ObjectRef};
use crate::render::{ControlPlaneNode, HostProfile, manifests};
use crate::state::{InitSecrets, Intent, Journal, Once, Origin};
use crate::step::{ApiAccess, ClusterStep, FileStep, StateStep};
use crate::token::TokenLifetime;
use crate::words::list;
use crate::{Problem, paths};

pub const PHASES: &[&str] = &[
    "preflight",
    "certs/ca",
    "certs/apiserver",
    "certs/apiserver-kubelet-client",
    "certs/front-proxy-ca",
    "certs/front-proxy-client",
    "certs/etcd-ca",
    "certs/etcd-server",
    "certs/etcd-peer",
    "certs/etcd-healthcheck-client",
    "certs/apiserver-etcd-client",
    "certs/sa",
    "kubeconfig/admin",
    "kubeconfig/super-admin",
    "kubeconfig/kubelet",
    "kubeconfig/controller-manager",
    "kubeconfig/scheduler",
    "etcd/local",
    "control-plane/apiserver",
    "control-plane/controller-manager",
    "control-plane/scheduler",
    "kubelet-start",
    "wait-control-plane",
    "upload-config/kubeadm",
    "upload-config/kubelet",
    "upload-certs",
    "mark-control-plane",
    "bootstrap-token",
    "kubelet-finalize/enable-client-cert-rotation",
    "addon/coredns",
    "addon/kube-proxy",
    agent::PHASE,
    "show-join-command",
];

#[derive(Clone, Debug)]
pub struct Init {
    pub config: InitConfig,
    pub upload_certs: bool,
    /// Those that the user gave, and random ones for the rest. A journal's take their place.
    pub secrets: InitSecrets,
}

#[derive(Clone, Debug, Default)]
pub struct InitFacts {
    pub setup: SetupFacts,
    /// Of the objects that `init` makes, those that the API server was seen to have.
    pub objects: BTreeSet<ObjectRef>,
    pub agent: AgentFacts,
}

pub fn plan(init: &Init, facts: &InitFacts) -> Result<Plan, Refusal> {
    let (host, asked) = (&facts.setup, init.settings());
    let mut plan = Plan::skipping(&init.config.skip_phases);
    let mut init = init.clone();
    if !host.stored.is_finished() {
        init.config.kubelet = host.adopt_cgroup_driver(&init.config.kubelet, &mut plan.warnings);
    }
    let (init, config) = (&init, &init.config);
    let setup = Setup {
        facts: host,
        cluster: &config.cluster,
        node: &agent::pin_node_address(&config.node, config.api.ip(), &config.agent, &host.machine),
        kubelet: &config.kubelet,
        timeouts: &config.timeouts,
        ca_file: config.cluster.certificates_dir.join("ca.crt"),
        api: Some(config.api),
    };
    check_same_intent(&host.stored, Origin::Init, &asked)?;
    if host.stored.is_finished() {
        plan.then(&After::START, setup.await_api("wait-control-plane", &init.as_admin()));
        finish_if_done(&mut plan, host);
        return Ok(plan);
    }
    if host.is_fresh() && !plan.skips("preflight") {
        plan.warnings.extend(preflight(config, host)?);
    }
    let agent_settings = init.agent_settings();
    if let Some(settings) = agent_settings.as_ref().filter(|_| host.is_fresh()) {
        plan.warnings.extend(agent::check(settings, &Server::of(&config.cluster), &facts.agent)?);
    }
    check_skipped_keys(&plan, config, host)?;

    let node = init.node(&host.profile);
    let pki = PkiPlanner { node: &node, facts: host };
    let api = init.as_super_admin(&plan);
    let intent = Intent::Init(init.secrets.clone());

    let pulled = setup.pull_images(&mut plan);
    let begun = plan.then(&pulled, setup.begin(Origin::Init, None, asked, intent));
    let keyed = keys(&mut plan, &begun, init, &pki)?;
    if !host.files.has(&setup.ca_file) {
        // cluster-info holds the CA, which is only about to be made.
        plan.look_again();
    }
    let written = static_pods(&mut plan, &keyed, &setup, &pki);
    let started = setup.start_kubelet(&mut plan, &begun, &written);
    let running = plan.then(&started, setup.await_kubelet("wait-control-plane"));
    setup.finalize_kubelet(&mut plan, &running, "kubelet-finalize/enable-client-cert-rotation");
    let ready = plan.then(&running, setup.await_api("wait-control-plane", &api));
    plan.then(&ready, setup.await_controllers("wait-control-plane", &node));
    setup.register_node(&mut plan, &ready, "mark-control-plane", &api);
    populate(&mut plan, &ready, init, facts, &api);
    if let Some(settings) = agent_settings {
        let (node, ca_file) = (host.node.known(), &setup.ca_file);
        Installation { settings, facts: &facts.agent, node, admin: &api, ca_file }
            .extend(&mut plan, &ready)?;
    }
    finish_if_done(&mut plan, host);
    Ok(plan)
}

fn preflight(config: &InitConfig, facts: &SetupFacts) -> Result<Vec<String>, Vec<Problem>> {
    let mut checks = Preflight::new(facts, &config.node);
    checks.control_plane(&config.cluster, config.api);
    checks.any_node();
    checks.fits_cluster(&config.cluster, &config.kubelet);
    checks.new_cluster(&config.cluster);
    checks.finish().map_err(|problems| {
        if !(facts.membership.has_manifests && facts.membership.has_kubelet_conf) {
            return problems;
        }
        // A dozen taken ports and files then have one cause, and one remedy.
        let cause = Problem::new("this host is already a control plane")
            .details(problems.into_iter().map(|problem| problem.summary))
            .next("only if it is to leave that cluster: kubetide reset");
        vec![cause]
    })
}

/// A skipped phase counts as done, but these make files that later steps of `init` itself read.
fn check_skipped_keys(plan: &Plan, config: &InitConfig, facts: &SetupFacts) -> Result<(), Problem> {
    let authorities = certs::authorities(&config.cluster).into_iter().map(|authority| {
        let files = PairPaths::new(&config.cluster.certificates_dir, authority.base_name());
        (authority.phase(), facts.pki.pair(&files).is_absent(), files.certificate)
    });
    let admin = ("kubeconfig/admin", !facts.files.has(paths::ADMIN_CONF), paths::ADMIN_CONF.into());
    match authorities.chain([admin]).find(|(phase, missing, _)| *missing && plan.skips(phase)) {
        Some((phase, _, path)) => {
            Err(Problem::new(format!("{phase} is skipped, but {} is missing", path.display()))
                .next("put the file there, or do not skip that phase"))
        }
        None => Ok(()),
    }
}

fn keys(plan: &mut Plan, begun: &After, init: &Init, pki: &PkiPlanner) -> Result<After, Problem> {
    let mut done = plan.then(begun, pki.service_account_key());
    for authority in certs::authorities(pki.node.cluster) {
        let mut made = plan.then(begun, pki.authority(authority)?);
        if init.upload_certs && authority != Authority::Etcd && pki.is_external(authority) {
            let key = pki.files_of(authority).key;
            return Err(Problem::new(format!("--upload-certs needs {}", key.display()))
                .next("with an external CA, leave out --upload-certs"));
        }
        if authority == Authority::Cluster {
            let record = pki.facts.stored.record.as_ref();
            let name = StateStep::NameCluster { ca: pki.files_of(authority).certificate };
            let unnamed = record.is_none_or(|record| record.cluster.is_none());
            made = plan.then(&made, unnamed.then(|| Task::new("record", name)));
            done = done.and(&pki.add_kubeconfigs(plan, &made, certs::kubeconfigs(pki.node))?);
        }
        done = done.and(&pki.add_leaves(plan, &made, authority, None)?);
    }
    Ok(done)
}

fn static_pods(plan: &mut Plan, after: &After, setup: &Setup, pki: &PkiPlanner) -> After {
    const PHASES: [&str; 3] =
        ["control-plane/apiserver", "control-plane/controller-manager", "control-plane/scheduler"];
    let mut written = after.clone();
    if let Some(etcd) = setup.cluster.etcd.local()
        && let Some(write) = setup.write("etcd/local", manifests::etcd(pki.node, etcd, &[]))
    {
        let data = FileStep::CreateDir { path: etcd.data_dir.clone(), mode: 0o700 };
        let created = plan.then(after, [Task::new("etcd/local", data)]);
        written = plan.then(&created, [write]);
    }
    let external_ca = pki.is_external(Authority::Cluster);
    written.and(&plan.then(after, setup.write_manifests(pki.node, PHASES, external_ca)))
}

fn populate(plan: &mut Plan, ready: &After, init: &Init, facts: &InitFacts, api: &ApiAccess) {
    let secrets = init.secrets_in_force(facts.setup.stored.journal.as_ref());
    let ca = facts.setup.files.get(init.config.cluster.certificates_dir.join("ca.crt"));
    let mut tasks = Vec::new();
    for (phase, what, mut objects) in init.objects(&facts.setup.profile, ca.unwrap_or_default()) {
        objects.retain(|object| !facts.objects.contains(&object.reference()));
        if !objects.is_empty() {
            // On restored etcd data, CoreDNS may have been customised; the rest must follow this host.
            let update = phase != "addon/coredns";
            tasks.push(Task::new(phase, api.step(ClusterStep::Create { what, objects, update })));
        }
    }
    if !facts.setup.stored.has_done(Once::TokensCreated) && !secrets.tokens.is_empty() {
        let tokens = secrets.tokens.iter().cloned().zip(init.config.tokens.clone()).collect();
        let step = api.step(ClusterStep::CreateTokens { tokens, update: true });
        tasks.push(Task::new("bootstrap-token", step).once(Once::TokensCreated));
    }
    if init.upload_certs && !facts.objects.contains(&uploaded_certificates()) {
        let step = ClusterStep::UploadCertificates {
            files: certs::shared_files(&init.config.cluster),
            key: secrets.certificate_key.clone(),
            owner: secrets.certificates_owner.clone(),
        };
        tasks.push(Task::new("upload-certs", api.step(step)));
    }
    plan.then(ready, tasks);
}

pub fn uploaded_certificates() -> ObjectRef {
    ObjectRef::system(objects::Kind::Secret, "kubeadm-certs")
}

impl Init {
    pub fn node<'a>(&'a self, host: &'a HostProfile) -> ControlPlaneNode<'a> {
        let InitConfig { cluster, node, api, timeouts, .. } = &self.config;
        ControlPlaneNode { cluster, node, api: *api, timeouts, host }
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
    fn as_super_admin(&self, plan: &Plan) -> ApiAccess {
        if plan.skips("kubeconfig/super-admin") {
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

    /// The cluster's first objects, by phase and with a name for the user.
    pub fn objects(
        &self,
        host: &HostProfile,
        ca_pem: &str,
    ) -> Vec<(&'static str, &'static str, Vec<Object>)> {
        let InitConfig { cluster, kubelet, proxy, api, .. } = &self.config;
        let server = cluster.endpoint(*api);
        let mut groups = vec![
            ("admin", "the admins' role binding", vec![objects::admin_binding()]),
            ("upload-config/kubeadm", "kubeadm-config", objects::kubeadm_config(cluster)),
            ("upload-config/kubelet", "kubelet-config", objects::kubelet_config(kubelet)),
            ("bootstrap-token", "the rules that let nodes join", objects::bootstrap_rbac(cluster)),
            ("bootstrap-token", "cluster-info", objects::cluster_info(&server, ca_pem)),
        ];
        if self.upload_certs {
            groups.push(("upload-certs", "the rule that shares the CAs", objects::certs_rbac()));
        }
        if !cluster.dns.disabled {
            groups.push(("addon/coredns", "CoreDNS", objects::coredns(cluster)));
        }
        if !cluster.proxy.disabled {
            let objects = objects::kube_proxy(cluster, proxy, &server, host);
            groups.push(("addon/kube-proxy", "kube-proxy", objects));
        }
        groups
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
