//! Everything that one script has to tell, since a call to a host for each file is slow.

use anyhow::{Context, Result};
use kubetide_lab::Host;

const FUNCTIONS: &str = include_str!("transcript.sh");

pub struct Transcript(Vec<Section>);

struct Section {
    kind: String,
    name: String,
    body: String,
}

impl Transcript {
    /// Runs a script that may call the functions of `transcript.sh`.
    pub fn of(host: &Host, script: &str, stdin: impl AsRef<[u8]>) -> Result<Self> {
        let printed = host.sh_with_stdin(&format!("{FUNCTIONS}\n{script}"), stdin)?;
        let section = |text: &str| {
            let (heading, body) = text.split_once('\n')?;
            let (kind, name) = heading.split_once(' ')?;
            Some(Section { kind: kind.into(), name: name.into(), body: body.into() })
        };
        let sections: Option<_> = printed.split('\x1e').skip(1).map(section).collect();
        sections.map(Self).context("a section has no heading")
    }

    /// The name and body of each section of a kind.
    pub fn all(&self, kind: &'static str) -> impl Iterator<Item = (&str, &str)> {
        let sections = self.0.iter().filter(move |section| section.kind == kind);
        sections.map(|section| (section.name.as_str(), section.body.as_str()))
    }

    pub fn get(&self, kind: &'static str, name: &str) -> Option<&str> {
        self.all(kind).find(|(found, _)| *found == name).map(|(_, body)| body)
    }
}

pub fn describe_certificate(host: &Host, pem: &str) -> Result<String> {
    host.sh_with_stdin(&format!("{FUNCTIONS}\ndescribe_certificate"), pem)
}
