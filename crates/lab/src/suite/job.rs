//! One scenario on one platform, in a process of its own, and the record of how it went.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::{PLATFORM_VARIABLE, Platform, home};

pub(super) struct Job<'a> {
    pub name: &'a str,
    pub platform: Platform,
    /// What the platform has today. A pass on other versions is not resumed from.
    pub versions: &'a str,
    /// Tells one build of kubetide from another.
    pub build: &'a str,
    /// Has a directory for each platform.
    pub records: &'a Path,
}

impl Job<'_> {
    pub fn log(&self) -> PathBuf {
        self.record("log")
    }

    pub fn has_passed(&self) -> bool {
        self.passed_with().is_some()
    }

    /// The build of kubetide that it last passed with.
    pub fn passed_with(&self) -> Option<String> {
        let record = fs::read_to_string(self.record("passed")).ok()?;
        let (build, versions) = record.split_once('\n')?;
        (versions == self.versions).then(|| build.into())
    }

    pub fn forget(&self) -> Result<()> {
        home::remove_tree(&self.record("passed"))
    }

    /// Returns whether it passed.
    pub fn run(&self, scenarios: &Path) -> Result<bool> {
        home::create_parent(&self.log())?;
        let log = File::create(self.log())?;
        let mut test = Command::new(scenarios);
        test.args(["--ignored", "--nocapture", "--exact", self.name]);
        test.env(PLATFORM_VARIABLE, self.platform.name());
        let status = test.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).status();
        let passed =
            status.with_context(|| format!("cannot run {}", scenarios.display()))?.success();
        if passed {
            home::write(&self.record("passed"), format!("{}\n{}", self.build, self.versions))?;
        }
        Ok(passed)
    }

    /// CI's artifacts cannot have a colon in their names.
    fn record(&self, extension: &str) -> PathBuf {
        let name = format!("{}.{extension}", self.name.replace("::", "."));
        self.records.join(self.platform.name()).join(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pass_on_the_same_platform_and_versions_is_remembered() {
        let records = tempfile::tempdir().unwrap();
        let job = Job {
            name: "a::b",
            platform: Platform::Containerd2,
            versions: "1",
            build: "a",
            records: records.path(),
        };
        assert!(!job.run(Path::new("false")).unwrap() && !job.has_passed());
        assert!(job.run(Path::new("true")).unwrap() && job.has_passed());
        assert_eq!(Job { build: "b", ..job }.passed_with().as_deref(), Some("a"));
        assert!(!Job { versions: "2", ..job }.has_passed());
        assert!(!Job { platform: Platform::Containerd1_7, ..job }.has_passed());
        job.forget().unwrap();
        assert!(!job.has_passed());
    }
}
