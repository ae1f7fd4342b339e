//! What `init` plans for a host in each state, and what it refuses.
#![cfg(test)]

mod phases;

use std::fmt::Write;
use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use kubetide_core::codec::patch::Patches;
use kubetide_core::config::{ConfigFile, HostDefaults, InitConfig, InitFlags};
use kubetide_core::etcd::{Health, LocalMember, MemberId, Probed};
use kubetide_core::facts::{
    Certificate, ContainerId, KeyState, KubeconfigFile, Machine, Pair, PairPaths, Runtime, Unit,
};
use kubetide_core::kube::{ApiAccess, CaPin, Component, CriSocket, Kind, ObjectRef, paths};
use kubetide_core::node::{NodeFacts, RunningPod};
use kubetide_core::plan::Plan;
use kubetide_core::planner::init::phase::{LiveCluster, PhaseFacts};
use kubetide_core::planner::init::{self, Init, InitFacts};
use kubetide_core::planner::setup::existing::Existing;
use kubetide_core::planner::setup::phase::Phase;
use kubetide_core::planner::setup::{SetupFacts, needed_images};
use kubetide_core::state::{Finished, InitSecrets, Origin, SavedFile};
use kubetide_core::step::{ClusterStep, FileStep, PkiStep, RolloutStep, StateStep, Step};
use kubetide_core::{Fact, Refusal, Secret};

#[expect(dead_code, reason = "the other tests use the rest")]
#[path = "../support/mod.rs"]
mod support;

const HOUR: SignedDuration = SignedDuration::from_hours(1);

struct Case {
    init: Init,
    facts: InitFacts,
}

fn intent(init_fields: &str, cluster_fields: &str) -> Init {
    let header = "apiVersion: kubeadm.k8s.io/v1beta4\nkind:";
    let text = format!(
        "{header} InitConfiguration\n{init_fields}\n---\n{header} ClusterConfiguration\n{cluster_fields}"
    );
    let file = ConfigFile::parse("k.yaml", text.as_bytes()).unwrap();
    let host = HostDefaults {
        hostname: "cp1".into(),
        default_address: "192.0.2.11".parse().ok(),
        kubelet_version: "v1.34.3".parse().ok(),
        ..HostDefaults::default()
    };
    let secrets = InitSecrets {
        tokens: vec!["first1.0123456789abcdef".parse().unwrap()],
        certificate_key: "ab".repeat(32).parse().unwrap(),
        certificates_owner: "owner1.0123456789abcdef".parse().unwrap(),
    };
    let (config, _) = InitConfig::resolve(Some(&file), &InitFlags::default(), &host).unwrap();
    Init { config, upload_certs: false, secrets }
}

fn pin() -> CaPin {
    CaPin::from_spki_der(b"this cluster")
}

fn pair_at(name: &str) -> PairPaths {
    PairPaths::new(Path::new(paths::DEFAULT_PKI_DIR), name)
}

impl Case {
    /// A fit host that has its images.
    fn fresh(init_fields: &str) -> Self {
        let (init, mut facts) = (intent(init_fields, ""), InitFacts::default());
        let host = &mut facts.setup;
        host.now = Timestamp::from_second(1_800_000_000).unwrap();
        host.profile.hostname = "cp1".into();
        host.machine = Machine {
            cpus: 2,
            forwards_ipv4: Fact::Known(true),
            addresses: Fact::Known(vec![init.config.api.ip()]),
            kubelet_version: Fact::Known(init.config.cluster.kubernetes_version.clone()),
            ..Machine::default()
        };
        host.kubelet = Fact::Known(Unit { active: true, enabled: true });
        host.runtime = Fact::Known(Runtime::default());
        host.images.extend(needed_images(&init.config.cluster, &host.runtime, true));
        Self { init, facts }
    }

    /// A host whose `init` was killed after the step that starts with `last`.
    fn killed_after(last: &str) -> Self {
        let mut case = Self::fresh("");
        for task in init::plan(&case.init, &case.facts).unwrap().tasks() {
            case.carry_out(&task.step);
            if let Some(journal) = &mut case.facts.setup.stored.journal {
                journal.done.extend(task.once);
            }
            if task.step.summary().text.starts_with(last) {
                return case;
            }
        }
        panic!("no step starts with {last}");
    }

    fn finished() -> Self {
        let mut case = Self::killed_after("start the kubelet");
        let host = &mut case.facts.setup;
        host.stored.journal = None;
        host.stored.record.as_mut().unwrap().finished =
            Some(Finished { at: host.now, kubelet_keys_created: None });
        case
    }

    fn carry_out(&mut self, step: &Step) {
        let host = &mut self.facts.setup;
        match step {
            Step::State(StateStep::Begin { record, journal }) => {
                host.stored.record = Some(*record.clone());
                host.stored.journal = Some(*journal.clone());
            }
            Step::State(StateStep::NameCluster { .. }) => {
                host.stored.record.as_mut().unwrap().cluster = Some(pin());
            }
            Step::File(FileStep::Write { path, contents, .. }) => {
                host.files.0.insert(path.clone(), contents.clone());
            }
            Step::Rollout(RolloutStep::WriteManifest { component, manifest }) => {
                host.files.0.insert(component.manifest_path(), manifest.contents.clone());
            }
            Step::File(FileStep::CreateDir { .. }) => host.has_etcd_dir = true,
            Step::Pki(PkiStep::Authority { files, .. }) => self.add_pair(files, |_| {}),
            Step::Pki(PkiStep::Certificate { files, spec, .. }) => self.add_pair(files, |pair| {
                pair.certificate.dns_names = spec.dns_names.clone();
                pair.certificate.ips = spec.ips.clone();
            }),
            Step::Pki(PkiStep::ServiceAccountKey { private, public, .. }) => {
                [private, public].into_iter().for_each(|path| self.add_file(path));
            }
            Step::Pki(PkiStep::Kubeconfig { spec, .. }) => self.add_kubeconfig(&spec.path, pin()),
            _ => {}
        }
    }

    fn add_file(&mut self, path: impl AsRef<Path>) {
        self.facts.setup.files.0.insert(path.as_ref().into(), Secret::new("text"));
    }

    fn add_kubeconfig(&mut self, path: impl AsRef<Path>, ca: CaPin) {
        let file = KubeconfigFile { ca_pins: vec![ca], embeds_certificate: true };
        self.facts.setup.pki.kubeconfigs.insert(path.as_ref().into(), Fact::Known(file));
        self.add_file(path);
    }

    fn add_pair(&mut self, files: &PairPaths, adjust: impl FnOnce(&mut Pair)) {
        let now = self.facts.setup.now;
        let certificate = Certificate {
            organizations: Default::default(),
            pin: pin(),
            common_name: String::new(),
            is_ca: true,
            algorithm: None,
            not_before: now - HOUR,
            not_after: now + HOUR,
            dns_names: Vec::new(),
            ips: Vec::new(),
        };
        let mut pair = Pair { certificate, key: KeyState::Matches, chains: true };
        adjust(&mut pair);
        self.facts.setup.pki.pairs.insert(files.clone(), Fact::Known(pair));
        self.add_file(&files.certificate);
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn with_pair(self, name: &str, adjust: impl FnOnce(&mut Pair)) -> Self {
        self.with(|case| case.add_pair(&pair_at(name), adjust))
    }

    fn plan(&self) -> String {
        shown(&init::plan(&self.init, &self.facts).unwrap())
    }

    fn phase(&self, name: &'static str, cluster: Option<LiveCluster>) -> Result<Plan, Refusal> {
        let (phase, mut init) = (Phase(name), self.init.clone());
        init::phase::select(phase, &mut init.config);
        let stored = phase.stored(Default::default(), false);
        let facts =
            PhaseFacts { setup: SetupFacts { stored, ..self.facts.setup.clone() }, cluster };
        init::phase::plan(phase, &init, Path::new("/elsewhere"), &facts)
    }
}

fn shown(plan: &Plan) -> String {
    let mut text: String = plan.warnings.iter().map(|line| format!("warning: {line}\n")).collect();
    for (id, task) in plan.tasks().iter().enumerate() {
        if id == plan.round().len() {
            text += "-- look again --\n";
        }
        let (phase, step, needs) = (task.phase, task.step.summary().text, &task.needs);
        let after = if needs.is_empty() { String::new() } else { format!(", after {needs:?}") };
        writeln!(text, "{id:2} [{phase}] {step}{after}").unwrap();
    }
    text
}

fn refusals<const N: usize>(cases: [(&str, Case); N]) -> String {
    let mut text = String::new();
    for (title, case) in cases {
        writeln!(text, "# {title}").unwrap();
        let refusal = init::plan(&case.init, &case.facts).map(drop).expect_err(title);
        refusal.0.iter().for_each(|problem| writeln!(text, "{problem}").unwrap());
        text.push('\n');
    }
    text
}

#[test]
fn a_fresh_host() {
    let mut case = Case::fresh("");
    case.init.upload_certs = true;
    case.facts.setup.images.pop_first();
    insta::assert_snapshot!(case.plan());
}

#[test]
fn a_resumed_run_keeps_its_files_and_its_token() {
    let mut case = Case::killed_after("start the kubelet");
    case.init.secrets.tokens = vec!["second.0123456789abcdef".parse().unwrap()];
    case.facts.setup.machine.listeners.insert((6443, case.init.config.api.ip()));
    insta::assert_snapshot!(case.plan());
}

#[test]
fn a_finished_host_is_only_waited_for() {
    let mut case = Case::finished();
    case.add_file("/etc/kubernetes/manifests/kube-scheduler.yaml");
    assert_eq!(case.plan(), " 0 [wait-control-plane] wait for the API server\n");
    case.facts.setup.healthy.insert("kube-apiserver");
    assert_eq!(case.plan(), "");
}

#[test]
fn skipped_phases_and_ignored_checks() {
    let mut case = Case::fresh(
        "skipPhases: [addon, etcd, kubeconfig/super-admin, bootstrap-token, mark-control-plane]\n\
         nodeRegistration: {ignorePreflightErrors: [NumCPU]}",
    );
    case.facts.setup.machine.cpus = 1;
    insta::assert_snapshot!(case.plan());
}

#[test]
fn a_supplied_ca_is_used_as_it_is() {
    let plan = Case::fresh("").with_pair("ca", |_| {}).plan();
    assert!(!plan.contains("[certs/ca]") && plan.contains("[certs/apiserver]"), "{plan}");
}

#[test]
fn refusals_of_an_unfit_host() {
    let bare = Case::fresh("").with(|case| {
        let host = &mut case.facts.setup;
        host.machine = Machine {
            cpus: 1,
            memory_mib: Fact::Known(512),
            addresses: Fact::Known(Vec::new()),
            ..Machine::default()
        };
        host.kubelet = Fact::Absent;
        host.runtime = Fact::Unknown("the container runtime does not answer".into());
    });
    let used = Case::fresh("").with(|case| {
        case.add_file("/etc/kubernetes/manifests/etcd.yaml");
        case.facts.setup.etcd_dir_in_use = true;
        case.facts.setup.machine.listeners.insert((6443, case.init.config.api.ip()));
    });
    let member = Case::fresh("").with(|case| {
        case.add_file("/etc/kubernetes/manifests/etcd.yaml");
        let host = &mut case.facts.setup;
        (host.membership.has_manifests, host.membership.has_kubelet_conf) = (true, true);
        host.etcd_dir_in_use = true;
    });
    let newer = Case::fresh("").with(|case| {
        case.facts.setup.machine.kubelet_version = Fact::Known("v1.35.0".parse().unwrap());
    });
    insta::assert_snapshot!(refusals([
        ("a small, bare host", bare),
        ("another cluster's leftovers", used),
        ("a control plane that kubeadm made", member),
        ("a kubelet that is newer than the cluster", newer),
    ]));
}

#[test]
fn refusals_of_unfit_keys() {
    let with_ca = |adjust: fn(&mut Pair)| Case::fresh("").with_pair("ca", adjust);
    let with_leaf = |adjust: fn(&mut Pair)| with_ca(|_| {}).with_pair("apiserver", adjust);
    let external = || with_ca(|pair| pair.key = KeyState::Missing);
    let foreign =
        |case: &mut Case| case.add_kubeconfig(paths::ADMIN_CONF, CaPin::from_spki_der(b""));
    insta::assert_snapshot!(refusals([
        ("not a CA", with_ca(|pair| pair.certificate.is_ca = false)),
        ("expired", with_ca(|pair| pair.certificate.not_after -= HOUR * 2)),
        ("not valid yet", with_ca(|pair| pair.certificate.not_before += HOUR * 2)),
        ("a bad key", with_ca(|pair| pair.key = KeyState::Unusable("it is no key".into()))),
        ("an external CA, and nothing that it signed", external()),
        ("an external CA to upload", external().with(|case| case.init.upload_certs = true)),
        ("a certificate without its key", with_leaf(|pair| pair.key = KeyState::Missing)),
        ("a certificate of another CA", with_leaf(|pair| pair.chains = false)),
        ("a certificate without the names", with_leaf(|_| {})),
        ("another cluster's kubeconfig", with_ca(|_| {}).with(foreign)),
        ("a skipped CA that is not there", Case::fresh("skipPhases: [certs]")),
        ("a skipped admin.conf that is not there", Case::fresh("skipPhases: [kubeconfig]")),
    ]));
}

#[test]
fn refusals_of_another_intent() {
    let asked = |case: Case, init, cluster| case.with(|case| case.init = intent(init, cluster));
    let token = "bootstrapTokens: [{token: second.0123456789abcdef, ttl: 1h}]";
    let joined =
        |case: &mut Case| case.facts.setup.stored.record.as_mut().unwrap().origin = Origin::Join;
    insta::assert_snapshot!(refusals([
        ("another subnet", asked(Case::finished(), "", "networking: {podSubnet: 10.1.0.0/16}")),
        ("another token, half way", asked(Case::killed_after("record what"), token, "")),
        ("an upload after all", Case::finished().with(|case| case.init.upload_certs = true)),
        ("a host that joined", Case::finished().with(joined)),
    ]));
}

#[test]
fn patches_decide_where_health_is_asked_and_a_bad_one_refuses_at_once() {
    let patched = |name: &str, text: &str| {
        let patches = Patches::read(vec![(Path::new("/p").join(name), text.into())]).unwrap().0;
        Case::fresh("").with(|case| case.init.config.patches.contents = patches)
    };
    let urls = |case: Case| {
        let plan = init::plan(&case.init, &case.facts).unwrap();
        let url =
            |step: &Step| if let Step::Health(wait) = step { Some(wait.url.clone()) } else { None };
        Vec::from_iter(plan.tasks().iter().filter_map(|task| url(&task.step))).join(" ")
    };
    assert!(urls(Case::fresh("")).ends_with("https://127.0.0.1:10259/livez"));
    let flag = "[{op: add, path: /spec/containers/0/command/-, value: --secure-port=1}]";
    assert!(
        urls(patched("kube-scheduler+json.yaml", flag)).ends_with("https://127.0.0.1:1/readyz")
    );
    assert!(
        urls(patched("kubeletconfiguration.yaml", "healthzPort: 2"))
            .starts_with("http://127.0.0.1:2/")
    );
    let case =
        patched("etcd.yaml", "spec: {containers: [{name: etcd, env: [{name: A, value: 1}]}]}");
    let refusal = init::plan(&case.init, &case.facts).unwrap_err();
    assert_eq!(
        refusal.0[0].summary,
        "with the patches, the variable \"A\" of etcd is not a string"
    );
    let case = patched("etcd.yaml", "spec: {containers: [{name: ectd}]}");
    assert!(
        init::plan(&case.init, &case.facts).unwrap_err().0[0].summary.ends_with("has no image")
    );
    for target in ["etcd", "kubeletconfiguration", "corednsdeployment"] {
        let case = patched(&format!("{target}+json.yaml"), "[{op: remove, path: /none}]");
        let refusal = init::plan(&case.init, &case.facts).unwrap_err();
        assert!(refusal.0[0].summary.contains(&format!("/p/{target}+json.yaml")), "{refusal:?}");
    }
}
