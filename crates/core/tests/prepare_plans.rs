//! `prepare` and `reset --uninstall`: facts in, plans out.
#![cfg(test)]

use std::path::{Path, PathBuf};

use insta::assert_snapshot;
use kubetide_core::bundle::{Image, Purpose};
use kubetide_core::config::sources::Registry;
use kubetide_core::facts::{Runtime, Unit};
use kubetide_core::fleet::Preparation;
use kubetide_core::kube::programs::{Architecture, Build, Program};
use kubetide_core::kube::{Checksum, CriSocket};
use kubetide_core::plan::Plan;
use kubetide_core::planner::prepare::uninstall::{self, UninstallFacts};
use kubetide_core::planner::prepare::{FileState, PrepareFacts, plan};
use kubetide_core::render::host::{self, CONTAINERD, KUBELET};
use kubetide_core::step::{FileStep, PrepareStep, Step};
use kubetide_core::{Code, Fact, Secret};

const RUNNING: Unit = Unit { active: true, enabled: true };

fn order(version: &str) -> Preparation {
    let version = version.parse().unwrap();
    Preparation {
        programs: Program::versions_for(&version),
        architecture: None,
        sandbox_image: "registry.k8s.io/pause:3.10.1".parse().unwrap(),
        images: Vec::new(),
        socket: None,
        registries: None,
        forwards_ipv6: false,
        allows_swap: false,
        is_explicit: true,
        upgrades: false,
        version,
    }
}

fn bare() -> PrepareFacts {
    PrepareFacts {
        architecture: Some(Architecture::Amd64),
        bin_dir: "/usr/local/bin".into(),
        missing_modules: host::MODULES.into(),
        sysctls: [("net/ipv4/ip_forward".into(), "0".into())].into(),
        is_swap_on: true,
        ..PrepareFacts::default()
    }
}

fn with_own_containerd(mut facts: PrepareFacts) -> PrepareFacts {
    facts.found.insert(Program::Containerd, "/usr/bin/containerd".into());
    facts.units.insert(CONTAINERD, RUNNING);
    answer(&mut facts);
    facts
}

fn answer(facts: &mut PrepareFacts) {
    facts.socket = Some(CriSocket::containerd());
    facts.runtime = Fact::Known(Runtime { name: "containerd".into(), ..Runtime::default() });
}

fn put(facts: &mut PrepareFacts, path: &Path, sha256: Option<Checksum>) {
    facts.has_record = true;
    facts.record.files.insert(path.into(), Vec::new());
    facts.files.insert(path.into(), FileState { is_ours: true, sha256 });
}

fn perform(facts: &mut PrepareFacts, step: &Step) {
    let step = match step {
        Step::Prepare(step) => step.clone(),
        Step::File(FileStep::Discard { path }) => return drop(facts.files.remove(path)),
        other => panic!("{other:?}"),
    };
    match step {
        PrepareStep::Install { build: Build { program, version, .. }, dir } => {
            let path = dir.join(program.binary());
            put(facts, &path, None);
            facts.found.insert(program, path);
            facts.record.programs.insert(program, Some(version));
            facts.is_runtime_outdated |= program == Program::Containerd;
        }
        PrepareStep::Write { path, contents, .. } => {
            put(facts, &path, Some(Checksum::of(contents.expose())))
        }
        PrepareStep::NoteSandboxImage(image) => facts.record.sandbox_image = Some(image),
        PrepareStep::LoadModules(_) => facts.missing_modules.clear(),
        PrepareStep::SetSysctls(all) => {
            facts.sysctls.extend(all.into_iter().map(|(name, value)| (name, value.into())))
        }
        PrepareStep::SwapOff => facts.is_swap_on = false,
        PrepareStep::Enable(unit) => facts.units.entry(unit).or_default().enabled = true,
        PrepareStep::StartRuntime { unit, .. } => {
            facts.units.entry(unit).or_default().active = true;
            facts.is_runtime_outdated = false;
            answer(facts);
        }
        PrepareStep::Import { image, .. } => {
            facts.record.images.insert(image.name.clone());
            facts.images.insert(image.name, (Some(image.id), true));
        }
        _ => {}
    }
}

fn prepared(order: &Preparation, mut facts: PrepareFacts) -> PrepareFacts {
    plan(order, &facts).unwrap().tasks().iter().for_each(|task| perform(&mut facts, &task.step));
    assert_eq!(steps(&plan(order, &facts).unwrap()), "");
    facts
}

fn steps(plan: &Plan) -> String {
    plan.tasks().iter().map(|task| task.step.summary().text + "\n").collect()
}

fn refusal(order: &Preparation, facts: &PrepareFacts) -> Code {
    plan(order, facts).unwrap_err().0[0].code
}

fn image(name: &str) -> Image {
    Image { name: name.parse().unwrap(), id: Checksum::of(name), purpose: Purpose::AnyNode }
}

#[test]
fn a_bare_host() {
    let order =
        Preparation { images: vec![image("registry.k8s.io/pause:3.10.1")], ..order("v1.34.3") };
    assert_snapshot!(steps(&plan(&order, &bare()).unwrap()));
}

#[test]
fn a_run_that_is_killed_after_any_step_ends_the_same() {
    let order = Preparation { images: vec![image("example.com/app:1")], ..order("v1.34.3") };
    let (whole, mut midway) = (prepared(&order, bare()), bare());
    for task in plan(&order, &bare()).unwrap().tasks() {
        perform(&mut midway, &task.step);
        let resumed = prepared(&order, midway.clone());
        assert_eq!(
            (&resumed.record, &resumed.units),
            (&whole.record, &whole.units),
            "after {:?}",
            task.step
        );
    }
}

#[test]
fn a_runtime_that_fits_is_neither_configured_nor_restarted() {
    let shown = steps(&plan(&order("v1.34.3"), &with_own_containerd(bare())).unwrap());
    assert!(
        shown.contains("install kubelet")
            && !shown.contains("containerd")
            && !shown.contains("runc"),
        "{shown}"
    );
}

#[test]
fn apply_leaves_a_host_alone_that_packages_have_prepared() {
    let mut facts = with_own_containerd(PrepareFacts { is_swap_on: false, ..bare() });
    facts.found.insert(Program::Kubelet, "/usr/bin/kubelet".into());
    facts.units.insert(KUBELET, RUNNING);
    facts.kubelet.args = vec!["--kubeconfig=/etc/kubernetes/kubelet.conf".into()];
    facts.sysctls.insert("net/ipv4/ip_forward".into(), "1".into());
    assert_eq!(
        steps(&plan(&Preparation { is_explicit: false, ..order("v1.34.3") }, &facts).unwrap()),
        ""
    );

    facts.kubelet_version = Fact::Known("v1.35.0".parse().unwrap());
    assert_eq!(refusal(&order("v1.34.3"), &facts), Code::VersionSkew);
}

#[test]
fn what_does_not_fit_is_refused() {
    let for_arm = Preparation { architecture: Some(Architecture::Arm64), ..order("v1.34.3") };
    assert_eq!(refusal(&for_arm, &bare()), Code::Unsupported);
    let silent =
        PrepareFacts { runtime: Fact::Unknown("no reply".into()), ..with_own_containerd(bare()) };
    assert_eq!(refusal(&order("v1.34.3"), &silent), Code::RuntimeDown);
    assert_eq!(
        refusal(&order("v1.34.3"), &PrepareFacts { is_cri_disabled: true, ..silent }),
        Code::Conflict
    );
}

#[test]
fn a_node_gets_another_kubelet_only_with_its_upgrade() {
    let node = PrepareFacts { is_member: true, ..prepared(&order("v1.33.4"), bare()) };
    assert_eq!(steps(&plan(&order("v1.34.3"), &node).unwrap()), "");
    let shown = steps(&plan(&Preparation { upgrades: true, ..order("v1.34.3") }, &node).unwrap());
    assert!(shown.contains("install kubelet v1.34.3") && !shown.contains("containerd"), "{shown}");
}

#[test]
fn credentials_are_private_and_restart_no_runtime_under_foreign_containers() {
    let login = Some(("ops".into(), Secret::new("a\"b")));
    let registries =
        Some(vec![Registry { name: "docker.io".into(), mirrors: Vec::new(), ca: None, login }]);
    let (with_login, mut facts) =
        (Preparation { registries, ..order("v1.34.3") }, prepared(&order("v1.34.3"), bare()));
    let planned = plan(&with_login, &facts).unwrap();
    let Step::Prepare(PrepareStep::Write { mode: 0o600, contents, .. }) = &planned.tasks()[0].step
    else {
        panic!("{planned:?}")
    };
    assert!(
        contents.expose().ends_with(
            "\"registry-1.docker.io\".auth]\nusername = \"ops\"\npassword = \"a\\\"b\"\n"
        )
    );
    assert!(steps(&planned).ends_with("start containerd.service\n"));

    facts.foreign_namespaces = vec!["moby".into()];
    let planned = plan(&with_login, &facts).unwrap();
    assert!(!steps(&planned).contains("start") && planned.warnings[0].contains("moby"));

    let facts = prepared(&with_login, facts);
    let facts = prepared(&Preparation { registries: Some(Vec::new()), ..order("v1.34.3") }, facts);
    assert!(!facts.files.contains_key(Path::new(host::CREDENTIALS)));
}

#[test]
fn an_edited_file_is_neither_rewritten_nor_uninstalled() {
    let (order, edited) = (order("v1.34.3"), PathBuf::from(host::CONTAINERD_CONFIG));
    let mut host = prepared(&order, bare());
    host.files.insert(edited, FileState { is_ours: false, sha256: None });
    assert_eq!(steps(&plan(&order, &host).unwrap()), "");

    let mut facts =
        UninstallFacts { host, other_namespaces: Fact::Known(Vec::new()), has_runtime_data: false };
    let mut planned = Plan::default();
    uninstall::extend(&mut planned, &facts).unwrap();
    let shown = format!("{planned:?}");
    assert!(
        shown.contains("usr/local/bin/containerd") && !shown.contains("config.toml"),
        "{shown}"
    );

    facts.host.foreign_namespaces = vec!["moby".into()];
    assert_eq!(uninstall::extend(&mut Plan::default(), &facts).unwrap_err().code, Code::Conflict);
}

#[test]
fn the_runtime_gets_the_proxy_in_a_private_file() {
    let proxy_env = vec![("HTTPS_PROXY".into(), "http://ops:a\"b@proxy:3128".into())];
    let plan = plan(&order("v1.34.3"), &PrepareFacts { proxy_env, ..bare() }).unwrap();
    let written = plan.tasks().iter().find_map(|task| match &task.step {
        Step::Prepare(PrepareStep::Write { path, mode, contents }) if path == host::PROXY => {
            Some((*mode, contents.expose().lines().last()?))
        }
        _ => None,
    });
    assert_eq!(written, Some((0o600, r#"HTTPS_PROXY="http://ops:a\"b@proxy:3128""#)));
}

#[test]
fn swap_comes_back_once_it_is_allowed() {
    let allowing = Preparation { allows_swap: true, ..order("v1.34.3") };
    let facts = prepared(&allowing, prepared(&order("v1.34.3"), bare()));
    assert!(host::no_swap().iter().all(|file| !facts.files.contains_key(&file.path)));
}

#[test]
fn a_bundle_must_have_the_sandbox_image_of_a_runtime_that_is_kept() {
    let (mut facts, pause) = (with_own_containerd(bare()), image("registry.k8s.io/pause:3.8"));
    facts.runtime =
        facts.runtime.map(|it| Runtime { sandbox_image: Some(pause.name.clone()), ..it });
    let mut order =
        Preparation { images: vec![image("registry.k8s.io/pause:3.10.1")], ..order("v1.34.3") };
    assert_eq!(refusal(&order, &facts), Code::NotFound);
    order.images.push(pause);
    prepared(&order, facts);
}

#[test]
fn a_runtime_whose_unit_was_edited_is_stopped_before_it_is_uninstalled() {
    let mut host = prepared(&order("v1.34.3"), bare());
    host.files.get_mut(&Path::new(host::UNIT_DIR).join(CONTAINERD)).unwrap().is_ours = false;
    let facts =
        UninstallFacts { host, other_namespaces: Fact::Known(Vec::new()), has_runtime_data: true };
    let mut plan = Plan::default();
    uninstall::extend(&mut plan, &facts).unwrap();
    assert!(steps(&plan).starts_with("stop and disable kubelet.service, containerd.service\n"));
}
