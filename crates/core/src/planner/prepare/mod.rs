//! `prepare`: a host gets what a node needs, and keeps whatever it has that fits.

mod facts;
mod kernel;
mod kubelet;
mod runtime;
pub mod uninstall;

use std::path::{Path, PathBuf};

pub use facts::{FileState, PrepareFacts};
pub use kernel::sysctl_names;
pub use runtime::CRI_O;

use crate::base::words::count;
use crate::bundle::Content;
use crate::fleet::{Needs, Preparation};
use crate::kube::Checksum;
use crate::kube::programs::{Build, Program};
use crate::plan::{After, Plan, Task};
use crate::render::{RenderedFile, host};
use crate::step::{PrepareStep, Step};
use crate::{Kept, Problem, Refusal, Secret, problem};

const PHASE: &str = "prepare";

pub fn plan(order: &Preparation, facts: &PrepareFacts) -> Result<Plan, Refusal> {
    check_architecture(order, facts)?;
    let mut builder = Builder {
        order,
        facts,
        plan: Plan::default(),
        builds: Vec::new(),
        files: Vec::new(),
        notes: Vec::new(),
        is_managed: false,
    };
    let start = builder.choose_runtime()?;
    let enables_kubelet = builder.choose_kubelet()?;
    builder.is_managed =
        order.is_explicit || !builder.builds.is_empty() || !facts.record.programs.is_empty();
    for program in [Program::CniPlugins, Program::Kubectl] {
        if builder.is_managed && (facts.owns(program) || !facts.found.contains_key(&program)) {
            builder.want(program)?;
        }
    }
    let kernel = builder.choose_kernel_settings();
    let imports = builder.missing_images()?;

    // Nothing is installed until all of it is at hand, and sound.
    let Builder { builds, files, .. } = &builder;
    let programs = builds.iter().cloned().map(Content::Program);
    let fetches = Vec::from_iter(
        programs.chain(imports.iter().cloned().map(Content::Image)).map(PrepareStep::Fetch),
    );
    let install = |build: &Build| PrepareStep::Install {
        build: build.clone(),
        dir: facts.dir_of(build.program),
    };
    let installs = Vec::from_iter(builds.iter().map(install));
    let write = |RenderedFile { path, mode, contents }| PrepareStep::Write {
        path,
        mode,
        contents: Secret::new(contents),
    };
    let writes = Vec::from_iter(files.iter().cloned().map(write));
    let fetched = builder.add(&After::START, fetches);
    let installed = builder.add(&fetched, installs);
    let noted = builder.plan.in_sequence(&installed, PHASE, builder.notes.clone());
    let written = builder.add(&noted, writes);
    let tuned = builder.plan.in_sequence(&written, PHASE, kernel.into_iter().map(Step::from));
    let enabled =
        builder.add(&tuned, enables_kubelet.then_some(PrepareStep::Enable(host::KUBELET)));
    let running = builder.start_runtime(&enabled, start);
    builder.import(&running, imports);
    Ok(builder.plan)
}

/// For a workstation, which shows one step for each host.
pub fn needs(plan: &Plan) -> Needs {
    let (mut needs, mut images, mut has_settings) = (Needs::default(), 0, false);
    for task in plan.tasks() {
        match &task.step {
            Step::Prepare(PrepareStep::Fetch(content)) => needs.contents.push(content.clone()),
            Step::Prepare(PrepareStep::Install { build, .. }) => {
                needs.changes.push(build.to_string())
            }
            Step::Prepare(PrepareStep::Import { .. }) => images += 1,
            Step::Prepare(
                PrepareStep::SwapOff
                | PrepareStep::StartRuntime { .. }
                | PrepareStep::SetSysctls(_),
            ) => needs.changes.push(task.step.summary().text),
            _ => has_settings = true,
        }
    }
    needs.changes.extend((images > 0).then(|| count(images, "image")));
    needs.changes.extend((has_settings && needs.changes.is_empty()).then(|| "settings".into()));
    needs
}

/// The files whose state the planner needs, beside those in the record.
pub fn paths_of_interest(order: &Preparation, bin_dir: &Path) -> Vec<PathBuf> {
    let kubelet = [host::kubelet_unit(bin_dir), host::kubelet_drop_in(bin_dir), host::modules()];
    let registries = order.registries.as_deref().map(host::registries).unwrap_or_default();
    let files = host::containerd(bin_dir, &order.sandbox_image)
        .into_iter()
        .chain(kubelet)
        .chain(host::no_swap())
        .chain(registries);
    files.map(|file| file.path).chain([host::SYSCTLS, host::PROXY].map(PathBuf::from)).collect()
}

fn check_architecture(order: &Preparation, facts: &PrepareFacts) -> Result<(), Problem> {
    let Some(bundled) = order.architecture.filter(|it| Some(*it) != facts.architecture) else {
        return Ok(());
    };
    let own = facts.architecture.map_or("another", |it| it.name());
    Err(problem!(Unsupported, "the bundle is for {bundled}, and this host's architecture is {own}")
        .next("make another, with this host's architecture as --arch"))
}

struct Builder<'a> {
    order: &'a Preparation,
    facts: &'a PrepareFacts,
    plan: Plan,
    /// What is to be installed, and what is to be written.
    builds: Vec<Build>,
    files: Vec<RenderedFile>,
    /// What goes with those: entries of the record, and files that are no longer wanted.
    notes: Vec<Step>,
    /// Not a host that someone else has prepared.
    is_managed: bool,
}

impl Builder<'_> {
    fn add(&mut self, after: &After, steps: impl IntoIterator<Item = PrepareStep>) -> After {
        self.plan.then(after, steps.into_iter().map(|step| Task::new(PHASE, step)))
    }

    /// For a program that is missing, or is kubetide's. Under a node's pods, only an upgrade replaces one.
    fn want(&mut self, program: Program) -> Result<(), Problem> {
        let (order, facts) = (self.order, self.facts);
        let version = order
            .programs
            .get(&program)
            .ok_or_else(|| problem!(InvalidArchive, "the bundle lacks {program}"))?;
        let installed = facts
            .record
            .programs
            .get(&program)
            .cloned()
            .flatten()
            .filter(|_| facts.found.contains_key(&program));
        let follows_cluster = matches!(program, Program::Kubelet | Program::Kubectl);
        match installed {
            Some(own) if own == *version || own > *version && !follows_cluster => {}
            Some(own) if facts.is_member && !order.upgrades => {
                let why = format!("this host is a node, and gets {version} with its upgrade");
                self.plan.kept.push(Kept::new(format!("{program} {own}"), why));
            }
            _ => {
                let architecture = facts.architecture.ok_or_else(|| {
                    problem!(Unsupported, "kubetide installs {program} only on amd64 and arm64")
                        .next("install it from the host's packages")
                })?;
                self.builds.push(Build { program, version: version.clone(), architecture });
            }
        }
        Ok(())
    }

    /// Unless it is there, or another's file has its place.
    fn write(&mut self, file: RenderedFile) {
        match self.facts.files.get(&file.path) {
            Some(FileState { sha256, .. }) if *sha256 == Some(Checksum::of(&file.contents)) => {}
            Some(FileState { is_ours: false, .. }) => {
                self.plan.kept.push(Kept::new(
                    file.path.display(),
                    "kubetide did not write it, or it has been edited",
                ));
            }
            _ => self.files.push(file),
        }
    }

    fn keep(&mut self, program: Program) {
        let path = self.facts.found.get(&program);
        self.plan.kept.extend(path.map(|path| Kept::new(path.display(), "it was there, and fits")));
    }
}
