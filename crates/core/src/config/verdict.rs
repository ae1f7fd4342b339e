//! `config validate`: whether every command would accept its part of a file.

use super::file::{ConfigFile, Kind};
use super::{
    HostDefaults, InitConfig, JoinConfig, ResetConfig, UpgradeCommand, UpgradeConfig, validate,
};
use crate::{Code, Problem, problem};

impl ConfigFile {
    /// Also refuses what the commands only warn about. The file may be meant for another host, so
    /// of `host` only the kubelet's version counts. Returns warnings.
    pub fn validate(&self, host: HostDefaults) -> Result<Vec<String>, Problem> {
        let mut faults = self.unknown_fields().iter().chain(&self.foreign).cloned();
        if let Some(first) = faults.next() {
            return Err(Problem::new(Code::InvalidConfig, first).details(faults));
        }
        if self.documents.is_empty() {
            return Err(problem!(InvalidConfig, "{} holds no configuration", self.origin));
        }
        if let Some(part) = self.part(|kind| kind == Kind::Reset) {
            ResetConfig::resolve(Some(&part), &Default::default())?;
        }
        for command in UpgradeCommand::ALL {
            UpgradeConfig::resolve(command, Some(self), &Default::default())?;
        }
        let host = host.for_any_host();
        let mut warnings = self.warnings(&Vec::from_iter(self.documents.keys().copied()));
        if let Some(mut part) =
            self.part(|kind| ![Kind::Join, Kind::Reset, Kind::Upgrade].contains(&kind))
        {
            part.documents.entry(Kind::Cluster).or_default();
            if part.document(Kind::Own).root().get("hosts").is_set() {
                return Ok(super::ClusterFile::read(self.clone(), std::path::Path::new("."))?.1);
            }
            let (config, more) = InitConfig::resolve(Some(&part), &Default::default(), &host)?;
            validate::beyond_kubeadm(&config.cluster, &part.document(Kind::Cluster).root())?;
            warnings.extend(more);
        }
        if let Some(part) = self.part(|kind| kind == Kind::Join) {
            JoinConfig::resolve(Some(&part), &Default::default(), &host)?;
        }
        Ok(warnings)
    }

    fn part(&self, is_wanted: impl Fn(Kind) -> bool) -> Option<Self> {
        let mut part = self.clone();
        part.documents.retain(|kind, _| is_wanted(*kind));
        (!part.documents.is_empty()).then_some(part)
    }
}
