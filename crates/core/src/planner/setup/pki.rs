//! Which keys, certificates and kubeconfigs a control plane still lacks. What is already there is
//! used if it is valid, and never replaced: it may be the user's only copy.

use std::path::Path;

use super::SetupFacts;
use crate::base::words::list;
use crate::facts::{Certificate, KeyState, Pair, PairPaths};
use crate::kube::Host;
use crate::plan::{After, Plan, Task};
use crate::render::ControlPlaneNode;
use crate::render::certs::{self, Authority, CertSpec, KubeconfigSpec};
use crate::step::{KeyPolicy, PkiStep};
use crate::{Code, Fact, Problem, problem};

pub(crate) struct PkiPlanner<'a> {
    pub node: &'a ControlPlaneNode<'a>,
    pub facts: &'a SetupFacts,
}

impl PkiPlanner<'_> {
    pub fn files_of(&self, authority: Authority) -> PairPaths {
        PairPaths::new(&self.node.cluster.certificates_dir, authority.base_name())
    }

    /// Its certificate is here and its key is not, so it is an external CA.
    pub fn is_external(&self, authority: Authority) -> bool {
        let pair = self.facts.pki.pair(&self.files_of(authority));
        pair.known().is_some_and(|pair| pair.key == KeyState::Missing)
    }

    pub fn authority(&self, authority: Authority) -> Result<Option<Task>, Problem> {
        let files = self.files_of(authority);
        if let Some(pair) = self.existing(&files)? {
            if !pair.certificate.is_ca {
                return Err(unfit(&files.certificate, "it is not a CA's certificate"));
            }
            return Ok(None);
        }
        let policy = KeyPolicy {
            validity: self.node.cluster.ca_certificate_validity,
            ..KeyPolicy::of(self.node.cluster)
        };
        let common_name = authority.common_name().to_owned();
        Ok(Some(Task::new(authority.phase(), PkiStep::Authority { files, common_name, policy })))
    }

    /// Adds the certificates that `authority` signs, under `phase` or else each one's own.
    pub fn add_leaves(
        &self,
        plan: &mut Plan,
        after: &After,
        authority: Authority,
        phase: Option<&'static str>,
    ) -> Result<After, Problem> {
        let mut tasks = Vec::new();
        for leaf in certs::leaves(self.node).into_iter().filter(|leaf| leaf.authority == authority)
        {
            let phase = phase.unwrap_or(leaf.phase);
            let files = PairPaths::new(&self.node.cluster.certificates_dir, leaf.base_name);
            if plan.skips(phase) {
                continue;
            }
            if let Some(pair) = self.existing(&files)? {
                check_leaf(pair, &self.files_of(authority))
                    .map_err(|reason| unfit(&files.certificate, &reason))?;
                plan.warnings.extend(self.check_names(
                    &files.certificate,
                    &pair.certificate,
                    &leaf.spec,
                )?);
                continue;
            }
            let issuer = self.signer(plan, authority, &files.certificate)?;
            let policy = KeyPolicy::of(self.node.cluster);
            let step = PkiStep::Certificate { files, issuer, spec: leaf.spec, policy };
            tasks.push(Task::new(phase, step));
        }
        Ok(plan.then(after, tasks))
    }

    /// Whoever supplies a certificate chooses its names, so one that is missing only warns. The
    /// exceptions are the two addresses at which this very command will connect.
    fn check_names(
        &self,
        path: &Path,
        has: &Certificate,
        spec: &CertSpec,
    ) -> Result<Option<String>, Problem> {
        let wanted = (spec.dns_names.iter().cloned().map(Host::Dns))
            .chain(spec.ips.iter().copied().map(Host::Ip));
        let missing = Vec::from_iter(wanted.filter(|name| !has.covers(name)));
        let needed = [Host::Ip(self.node.api.ip()), self.node.cluster.endpoint(self.node.api).host];
        if !self.facts.is_single_phase() && missing.iter().any(|name| needed.contains(name)) {
            return Err(unfit(path, &format!("it lacks {}", list(missing))));
        }
        Ok((!missing.is_empty())
            .then(|| format!("{} is kept, although it lacks {}", path.display(), list(missing))))
    }

    pub fn service_account_key(&self) -> Option<Task> {
        let dir = &self.node.cluster.certificates_dir;
        let (private, public) = (dir.join("sa.key"), dir.join("sa.pub"));
        let algorithm = self.node.cluster.encryption_algorithm;
        (!self.facts.files.has(&private) || !self.facts.files.has(&public)).then(|| {
            Task::new("certs/sa", PkiStep::ServiceAccountKey { private, public, algorithm })
        })
    }

    pub fn encryption_key(&self) -> Option<Task> {
        let path = self.node.cluster.own_encryption().filter(|path| !self.facts.files.has(path))?;
        Some(Task::new("certs/sa", PkiStep::EncryptionKey { path }))
    }

    pub fn add_kubeconfigs(
        &self,
        plan: &mut Plan,
        after: &After,
        specs: impl IntoIterator<Item = KubeconfigSpec>,
    ) -> Result<After, Problem> {
        let issuer = self.files_of(Authority::Cluster);
        let ca = self.facts.pki.pair(&issuer).known().map(|pair| &pair.certificate.pin);
        let mut tasks = Vec::new();
        for spec in specs.into_iter().filter(|spec| !plan.skips(spec.phase)) {
            match self.facts.pki.kubeconfig(&spec.path) {
                Fact::Known(file) if ca.is_some_and(|pin| file.ca_pins.contains(pin)) => {}
                Fact::Known(_) => return Err(unfit(&spec.path, "it is for another cluster's CA")),
                Fact::Unknown(reason) => return Err(unfit(&spec.path, reason)),
                Fact::Absent => {
                    let issuer = self.signer(plan, Authority::Cluster, &spec.path)?;
                    let (phase, policy) = (spec.phase, KeyPolicy::of(self.node.cluster));
                    let cluster_name = self.node.cluster.cluster_name.clone();
                    let step = PkiStep::Kubeconfig { spec, cluster_name, issuer, policy };
                    tasks.push(Task::new(phase, step));
                }
            }
        }
        Ok(plan.then(after, tasks))
    }

    fn signer(
        &self,
        plan: &Plan,
        authority: Authority,
        wanted: &Path,
    ) -> Result<PairPaths, Problem> {
        let files = self.files_of(authority);
        let (wanted, ca) = (wanted.display(), files.certificate.display());
        if self.facts.pki.pair(&files).is_absent() && plan.skips(authority.phase()) {
            let phase = authority.phase().replace('/', " ");
            return Err(problem!(NotFound, "cannot make {wanted}: its CA, {ca}, is missing")
                .next(format!("put it there, or run: kubetide init phase {phase}")));
        }
        if !self.is_external(authority) {
            return Ok(files);
        }
        Err(problem!(CaKeyMissing, "{wanted} is missing, and cannot be made here")
            .detail(format!("{ca} is there without {}", files.key.display()))
            .next("supply the key or the missing file; if that CA is a leftover: kubetide reset"))
    }

    fn existing(&self, files: &PairPaths) -> Result<Option<&Pair>, Problem> {
        let pair = match self.facts.pki.pair(files) {
            Fact::Known(pair) => pair,
            Fact::Absent => return Ok(None),
            Fact::Unknown(reason) => return Err(unfit(&files.certificate, reason)),
        };
        if let KeyState::Unusable(reason) = &pair.key {
            return Err(unfit(&files.key, reason));
        }
        let Certificate { not_before, not_after, .. } = pair.certificate;
        let (code, reason) = if self.facts.now > not_after {
            (Code::CertificateExpired, format!("it expired at {not_after}"))
        } else if self.facts.now < not_before {
            (Code::ClockSkew, format!("it is not valid before {not_before}; is the clock right?"))
        } else {
            return Ok(Some(pair));
        };
        Err(Problem { code, ..unfit(&files.certificate, &reason) })
    }
}

fn check_leaf(pair: &Pair, issuer: &PairPaths) -> Result<(), String> {
    if pair.key == KeyState::Missing {
        return Err("its key is missing".into());
    }
    if !pair.chains {
        return Err(format!("it was not signed by {}", issuer.certificate.display()));
    }
    Ok(())
}

fn unfit(path: &Path, reason: &str) -> Problem {
    problem!(InvalidFile, "cannot use the existing {}: {reason}", path.display())
        .next("move it away to have a new one made, or clean the host: kubetide reset")
}
