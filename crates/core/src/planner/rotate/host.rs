//! One stage of a rotation, on one host. A run that is killed does the whole stage again.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::agent::CREDENTIAL;
use crate::facts::{Files, PairPaths};
use crate::fleet::rotation::RotationStage::{Drop, Issue, Serve, Trust};
use crate::fleet::rotation::{Authorities, Keys, RotationOrder, RotationRecord, Succession};
use crate::kube::{Component, paths};
use crate::node::NodeFacts;
use crate::node::restart::{Action, Restart, Target, without_stand_in};
use crate::plan::Plan;
use crate::planner::certs::renew::Renewable;
use crate::planner::recovery::manifest::Manifest;
use crate::render::certs::Authority;
use crate::render::kubeconfig::Kubeconfig;
use crate::state::SavedFile;
use crate::step::{AgentStep, FileStep, KeyPolicy, RenewalStep, StateStep, Step, Store};
use crate::{Problem, Refusal, Secret};

const PHASE: &str = "rotate";
/// The controller manager signs only with a file that has exactly one certificate.
const SIGNER_FLAG: &str = "cluster-signing-cert-file";

pub struct KeyFacts {
    pub node: NodeFacts,
    pub record: Option<RotationRecord>,
    /// The cluster's CA, beside which a control plane has its other keys.
    pub ca_file: PathBuf,
    /// Those that the old CAs or the new have signed.
    pub leaves: Vec<Renewable>,
    /// With the agent's.
    pub kubeconfigs: Files,
    /// What the cluster has signed for a kubelet with `serverTLSBootstrap`.
    pub kubelet_serving: Option<PathBuf>,
}

pub fn plan(order: &RotationOrder, facts: &KeyFacts) -> Result<Plan, Refusal> {
    let mut plan = Plan::default();
    // Under an expired CA, no member can be asked and no client reaches any.
    let node = &NodeFacts {
        etcd: facts.node.etcd.clone().filter(|_| !order.is_at_once),
        ..facts.node.clone()
    };
    let restart = Restart {
        verifies: !order.is_at_once,
        ..Restart::new(node, PHASE, format!("rotate {}", order.rotation.rotated()))
    };
    let own = facts.record.as_ref().filter(|it| it.rotation.started == order.rotation.started);
    if own.is_some_and(|it| it.reached >= Some(order.stage)) {
        restart.finish(&mut plan, None);
        return Ok(plan);
    }
    let note = |reached| {
        let record = RotationRecord {
            kubelet_keys_created: node.kubelet_keys_created,
            rotation: order.rotation.clone(),
            reached,
            at: None,
        };
        Step::from(StateStep::SaveRotation(Box::new(record)))
    };
    let host = Host { order, facts, restart };
    if !host.restarted().is_empty() {
        host.restart.lock(&mut plan);
    }
    host.restart.add(
        &mut plan,
        own.is_none().then(|| note(order.stage.before().filter(|_| !order.is_at_once))),
    );
    match &order.rotation.keys {
        Keys::Authorities(authorities) => host.authorities(&mut plan, authorities)?,
        Keys::ServiceAccount(keys) => host.service_account(&mut plan, keys)?,
        Keys::Encryption { path, old, key, .. } => {
            let config = match order.stage {
                Trust => old.reading(key),
                Issue | Serve => old.writing(key),
                Drop => old.with_only(key),
            };
            host.restart.add(&mut plan, [install(path, config.text().expose())]);
            host.restart_pods(&mut plan, &BTreeMap::new())?;
        }
    }
    host.restart.finish(&mut plan, [note(Some(order.stage))]);
    Ok(plan)
}

struct Host<'a> {
    order: &'a RotationOrder,
    facts: &'a KeyFacts,
    restart: Restart<'a>,
}

impl Host<'_> {
    fn dir(&self) -> &Path {
        self.facts.ca_file.parent().unwrap_or(Path::new(paths::DEFAULT_PKI_DIR))
    }

    /// etcd reads its own certificates for each connection, but its CA only as it starts. A controller
    /// manager whose watches break again and again waits ever longer to renew them, and meanwhile takes every Node for dead.
    fn restarted(&self) -> Vec<Component> {
        use Component::{ApiServer, ControllerManager, Scheduler};
        let components: &[Component] = match (&self.order.rotation.keys, self.order.stage) {
            (_, Serve) | (Keys::Encryption { is_first: true, .. }, Trust | Drop) => &[],
            (Keys::Authorities(_), Issue) => &[ApiServer, ControllerManager, Scheduler],
            (Keys::Authorities(_), _) => &Component::ALL,
            _ => &[ApiServer, ControllerManager],
        };
        components.iter().copied().filter(|it| self.facts.node.manifest(*it).is_some()).collect()
    }

    /// Those in `manifests` get that manifest.
    fn restart_pods(
        &self,
        plan: &mut Plan,
        manifests: &BTreeMap<Component, (SavedFile, Action)>,
    ) -> Result<(), Problem> {
        let target = |component| {
            let (manifest, action) = manifests
                .get(&component)
                .map_or((self.facts.node.manifest(component)?, Action::Restart), |(it, action)| {
                    (it, *action)
                });
            Some(Target::new(component, manifest, action))
        };
        self.restart.run(plan, self.restarted().into_iter().filter_map(target).collect())
    }

    fn service_account(&self, plan: &mut Plan, keys: &Succession) -> Result<(), Problem> {
        let (node, files) = (
            &self.facts.node,
            PairPaths { certificate: self.dir().join("sa.pub"), key: self.dir().join("sa.key") },
        );
        self.restart.add(plan, [self.install_pair(files, keys)]);
        self.restart_pods(plan, &BTreeMap::new())?;
        if let Some(server) = node.api.filter(|_| node.has_agent && self.order.stage == Issue) {
            let issue = AgentStep::IssueCredential {
                admin: node.access.clone(),
                ca_file: self.facts.ca_file.clone(),
                server,
            };
            self.restart.add(
                plan,
                [self.restart.await_api(), Step::Agent(issue), Step::Agent(AgentStep::Start)],
            );
        }
        Ok(())
    }

    fn authorities(&self, plan: &mut Plan, authorities: &Authorities) -> Result<(), Problem> {
        let (Self { order, facts, restart }, mut manifests) = (self, BTreeMap::new());
        let Some(cluster) = authorities.all.get(&Authority::Cluster) else { return Ok(()) };
        if order.stage == Serve {
            self.serve(plan, authorities);
            return Ok(());
        }
        let signer = self.dir().join(paths::SIGNER_FILE);
        let manager =
            self.manager_signing_with(if order.stage == Drop { &facts.ca_file } else { &signer })?;
        if facts.node.api.is_some() && order.stage != Drop {
            let contents =
                Secret::new(if order.stage == Trust { &cluster.old } else { &cluster.new });
            restart.add(
                plan,
                [FileStep::Write { path: signer.clone(), mode: 0o644, contents }.into()],
            );
        }
        if let Some(manifest) = manager {
            if order.stage != Drop {
                restart.run(
                    plan,
                    vec![Target::new(Component::ControllerManager, &manifest, Action::Replace)],
                )?;
            }
            manifests.insert(
                Component::ControllerManager,
                (manifest, if order.stage == Drop { Action::Replace } else { Action::Restart }),
            );
        }
        restart.add(plan, self.files(authorities, &cluster.trusted(order.stage))?);
        if order.includes(Issue) {
            restart.add(plan, [StateStep::NoteCa(authorities.new_pin.clone()).into()]);
            restart.add(plan, self.issue(authorities));
        }
        let serving = facts.kubelet_serving.clone().filter(|_| order.stage == Drop);
        restart.add(plan, serving.map(|path| FileStep::Discard { path }.into()));
        // A kubelet that has just started does not wait before it starts a pod that has kept crashing.
        let is_stuck = facts.node.api.is_some()
            && (order.is_at_once
                || self.restarted().iter().any(|it| facts.node.pod(*it).is_none()));
        restart.add(plan, is_stuck.then(|| restart.kubelet(false)));
        self.restart_pods(plan, &manifests)?;
        restart.add(plan, facts.node.has_agent.then_some(Step::Agent(AgentStep::Start)));
        restart.add(
            plan,
            (!order.is_at_once || facts.node.api.is_none()).then(|| restart.kubelet(true)),
        );
        restart.add(
            plan,
            (order.stage == Drop && facts.node.api.is_some())
                .then(|| FileStep::Discard { path: signer }.into()),
        );
        Ok(())
    }

    /// The API server reads the new file by itself.
    fn serve(&self, plan: &mut Plan, authorities: &Authorities) {
        let which = Renewable::API_SERVER;
        if let Some(server) = self.facts.node.api.filter(|_| self.facts.leaves.contains(&which)) {
            let (certificate, limit) = (
                which.store(self.dir()).path().into(),
                self.restart.timeouts.control_plane_component_health_check,
            );
            self.restart.add(
                plan,
                [
                    self.sign(which, authorities),
                    RenewalStep::AwaitServed { server, certificate, limit }.into(),
                ],
            );
        }
    }

    /// The CAs, and the kubeconfigs that embed the cluster's.
    fn files(&self, authorities: &Authorities, trusted: &str) -> Result<Vec<Step>, Problem> {
        let place = |authority: Authority| match self.facts.node.api {
            Some(_) => PairPaths::new(self.dir(), authority.base_name()),
            None => PairPaths { certificate: self.facts.ca_file.clone(), key: PathBuf::new() },
        };
        let mut steps = Vec::from_iter(
            authorities
                .all
                .iter()
                .map(|(authority, keys)| self.install_pair(place(*authority), keys)),
        );
        for (path, text) in &self.facts.kubeconfigs.0 {
            let kubeconfig =
                Kubeconfig::parse(text.expose()).map_err(|problem| problem.of(path.display()))?;
            if kubeconfig.ca_data().is_some() {
                steps.push(install(path, kubeconfig.with_ca(trusted).to_yaml().expose()));
            }
        }
        Ok(steps)
    }

    fn issue(&self, authorities: &Authorities) -> Vec<Step> {
        if let Some((public, key)) = self.order.credential.clone() {
            return vec![
                RenewalStep::InstallPair {
                    store: Renewable::KUBELET.store(self.dir()),
                    public,
                    key,
                }
                .into(),
            ];
        }
        let is_due = |which: &Renewable| {
            authorities.all.contains_key(&which.authority)
                && (*which != Renewable::API_SERVER || self.order.is_at_once)
        };
        self.facts
            .leaves
            .iter()
            .copied()
            .filter(is_due)
            .map(|which| self.sign(which, authorities))
            .collect()
    }

    fn sign(
        &self,
        which: Renewable,
        Authorities { algorithm, validity, .. }: &Authorities,
    ) -> Step {
        let (store, issuer) =
            (which.store(self.dir()), PairPaths::new(self.dir(), which.authority.base_name()));
        RenewalStep::Sign {
            store,
            issuer,
            policy: KeyPolicy { algorithm: *algorithm, validity: *validity },
        }
        .into()
    }

    fn install_pair(&self, files: PairPaths, keys: &Succession) -> Step {
        let public = keys.trusted(self.order.stage);
        match keys.new_key.clone().filter(|_| self.order.stage > Trust) {
            Some(key) => {
                RenewalStep::InstallPair { store: Store::Files(files), public, key }.into()
            }
            None => install(&files.certificate, &public),
        }
    }

    /// The controller manager's manifest, unless it has that file already or one of the user's own.
    fn manager_signing_with(&self, file: &Path) -> Result<Option<SavedFile>, Problem> {
        let Some(saved) = self.facts.node.manifest(Component::ControllerManager) else {
            return Ok(None);
        };
        let real = without_stand_in(saved);
        let mut manifest = Manifest::parse(
            Component::ControllerManager,
            real.as_ref().unwrap_or(saved).contents.expose(),
        )?;
        let usual = [self.facts.ca_file.clone(), self.dir().join(paths::SIGNER_FILE)];
        let is_due = manifest
            .read()
            .flag(SIGNER_FLAG)
            .is_some_and(|own| file != own && usual.iter().any(|it| it == own));
        manifest.set_flag(SIGNER_FLAG, file.to_str());
        Ok((is_due || real.is_some()).then(|| saved.with_text(manifest.file().contents)))
    }
}

fn install(path: &Path, contents: &str) -> Step {
    RenewalStep::Install { path: path.into(), contents: Secret::new(contents) }.into()
}

/// The kubeconfigs that [`KeyFacts`] has, where they exist.
pub fn kubeconfigs() -> impl Iterator<Item = PathBuf> {
    paths::KUBECONFIGS.into_iter().chain([CREDENTIAL]).map(PathBuf::from)
}
