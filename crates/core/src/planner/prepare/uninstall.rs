//! `reset --uninstall`: takes away what `prepare` installed, and nothing else.

use std::path::{Path, PathBuf};

use super::PrepareFacts;
use crate::base::words::list;
use crate::kube::programs::Program;
use crate::plan::{Plan, Task};
use crate::render::host;
use crate::step::{FileStep, INSTALLED, PrepareStep};
use crate::{Fact, Kept, Problem, problem};

const PHASE: &str = "uninstall";

#[derive(Clone, Debug, Default)]
pub struct UninstallFacts {
    pub host: PrepareFacts,
    /// containerd's namespaces that hold anything, other than the kubelet's.
    pub other_namespaces: Fact<Vec<String>>,
    pub has_runtime_data: bool,
}

/// Comes after all that a reset has planned, which needs the runtime.
pub fn extend(
    plan: &mut Plan,
    UninstallFacts { host: facts, other_namespaces, has_runtime_data }: &UninstallFacts,
) -> Result<(), Problem> {
    let (record, owns_runtime) = (&facts.record, facts.owns(Program::Containerd));
    if owns_runtime && !facts.foreign_namespaces.is_empty() {
        return Err(problem!(
            Conflict,
            "containerd runs containers of {}, which would stop with it",
            list(&facts.foreign_namespaces)
        )
        .next("stop them first, or leave out --uninstall"));
    }
    if facts.done.contains(&PrepareStep::Forget) {
        plan.kept.extend(
            facts
                .files
                .keys()
                .map(|path| Kept::new(path.display(), "it has changed since prepare wrote it")),
        );
        let settings = [host::SYSCTLS.into(), host::no_swap()[0].path.clone()];
        let has_tuned = settings.iter().any(|path| record.files.contains_key(path));
        plan.needs_reboot
            .extend(has_tuned.then(|| "the modules, sysctls and swap, as prepare set them".into()));
        let has_data =
            *has_runtime_data && record.directories.contains(Path::new(host::CONTAINERD_DATA));
        plan.kept.extend(has_data.then(|| {
            Kept::in_doubt(
                host::CONTAINERD_DATA,
                "it may hold other images and containers than the cluster's",
            )
        }));
        return Ok(());
    }
    if !facts.has_record || !plan.unchecked.is_empty() {
        return Ok(());
    }
    plan.replan();

    let ours = Vec::from_iter(
        facts.files.iter().filter(|(_, file)| file.is_ours).map(|(path, _)| path.clone()),
    );
    // An edited unit stays, but must not run on once its program is gone.
    let is_own = |(unit, program)| {
        let is_gone = facts.owns(program) && facts.units.contains_key(unit);
        (is_gone || ours.contains(&Path::new(host::UNIT_DIR).join(unit))).then_some(unit)
    };
    let units = [(host::KUBELET, Program::Kubelet), (host::CONTAINERD, Program::Containerd)];
    let units = Vec::from_iter(units.into_iter().filter_map(is_own));
    let is_only_ours = other_namespaces.known().is_some_and(Vec::is_empty);
    let data = record
        .directories
        .get(Path::new(host::CONTAINERD_DATA))
        .filter(|_| owns_runtime && is_only_ours);
    let below_root = |path: &PathBuf| path.strip_prefix("/").ok().map(Path::to_owned);
    let entries = Vec::from_iter(data.into_iter().chain(&ours).filter_map(below_root));
    let delete = FileStep::Delete { what: INSTALLED, dir: "/".into(), entries };

    let stopped = plan.then(
        &plan.end(),
        (!units.is_empty()).then(|| Task::new(PHASE, PrepareStep::Disable(units))),
    );
    let is_due = data.is_some() || !ours.is_empty();
    let deleted = plan.then(
        &stopped,
        is_due.then(|| {
            Task::new(PHASE, delete).because("prepare wrote them, and they are unchanged")
        }),
    );
    let emptied =
        FileStep::DeleteEmpty { dirs: record.directories.iter().rev().cloned().collect() };
    let emptied =
        plan.then(&deleted, (!record.directories.is_empty()).then(|| Task::new(PHASE, emptied)));
    plan.then(&emptied, [Task::new(PHASE, PrepareStep::Forget)]);
    Ok(())
}
