//! kubeadm's directory of patches. No message from here shows a value, because patches hold secrets.

mod operations;
mod strategic;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::text::keywords;
use super::yaml::{self, Document};
use crate::{Problem, problem};

keywords!(
    /// Its name is what the names of its files start with.
    Target {
        Etcd = "etcd",
        ApiServer = "kube-apiserver",
        ControllerManager = "kube-controller-manager",
        Scheduler = "kube-scheduler",
        KubeletConfiguration = "kubeletconfiguration",
        CoreDnsDeployment = "corednsdeployment",
KubeProxyDaemonSet = "kubeproxydaemonset",
    }
);
keywords!(Format { Strategic = "strategic", Merge = "merge", Json = "json" });

/// What a file's name says: `<target>[suffix][+<format>].<json|yaml>`.
enum Name {
    Patch(Target, Format),
    Ignored(String),
    UnknownFormat,
}

impl Name {
    fn of(path: &Path) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let Some(stem) = name.strip_suffix(".yaml").or(name.strip_suffix(".json")) else {
            return Self::Ignored("its name does not end in .yaml or .json".into());
        };
        let Some(target) = Target::ALL.into_iter().find(|it| stem.starts_with(it.name())) else {
            let targets = Target::ALL.map(Target::name).join(", ");
            return Self::Ignored(format!("its name starts with none of {targets}"));
        };
        // kubeadm stops at the first dot, and lets anything follow the format.
        let stem = stem.split_once('.').map_or(stem, |(before, _)| before);
        let wanted = stem.split_once('+').map_or("strategic", |(_, after)| after);
        let format = Format::ALL.into_iter().find(|format| wanted.starts_with(format.name()));
        format.map_or(Self::UnknownFormat, |format| Self::Patch(target, format))
    }
}

/// Why a patch cannot be applied, and the JSON pointer of the part of it that is to blame.
struct Fault {
    pointer: String,
    why: String,
}

impl Fault {
    fn at(pointer: &str, why: impl Into<String>) -> Self {
        Self { pointer: pointer.to_owned(), why: why.into() }
    }
}

/// One document of one file.
#[derive(Clone, PartialEq)]
struct Patch {
    file: PathBuf,
    target: Target,
    format: Format,
    document: Document,
}

impl fmt::Debug for Patch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Patch({})", self.file.display())
    }
}

impl Patch {
    /// Finds what is wrong whatever the target holds, so that it is refused before any change.
    fn check(&self) -> Result<(), Fault> {
        match (self.format, &self.document.value) {
            (Format::Json, patch) => operations::parse(patch).map(drop),
            (_, Value::Object(_)) => Ok(()),
            (_, Value::Array(_)) => {
                Err(Fault::at("", "a list of operations needs +json in the name of its file"))
            }
            _ => Err(Fault::at("", "a patch must be a mapping")),
        }
    }

    fn apply(&self, document: &mut Value, allowance: &mut usize) -> Result<(), Fault> {
        let patch = &self.document.value;
        let identity = ["apiVersion", "kind"].map(|field| (field, document.get(field).cloned()));
        match self.format {
            Format::Strategic => strategic::apply(document, patch)?,
            Format::Merge => json_patch::merge(document, patch),
            Format::Json => operations::apply(document, patch, allowance)?,
        }
        if !document.is_object() {
            return Err(Fault::at("", "the result would not be a mapping"));
        }
        for (field, before) in identity {
            if before.is_some_and(|before| document[field] != before) {
                let why = format!("the {field} of the target may not be changed or removed");
                return Err(Fault::at(&format!("/{field}"), why));
            }
        }
        Ok(())
    }

    fn problem(&self, fault: &Fault) -> Problem {
        let line = yaml::innermost(&self.document.lines, &fault.pointer);
        let line = line.map(|line| format!(":{line}")).unwrap_or_default();
        problem!(InvalidConfig, "cannot patch {}: {}", self.target.name(), fault.why)
            .of(format!("{}{line}", self.file.display()))
    }
}

/// In the order in which they apply.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Patches(Vec<Patch>);

impl Patches {
    /// Takes every file below the directory, in any order. Also returns warnings of what it ignored.
    pub fn read(mut files: Vec<(PathBuf, Vec<u8>)>) -> Result<(Self, Vec<String>), Problem> {
        // Paths compare name by name, which is the order of a walk.
        files.sort();
        let (mut patches, mut warnings) = (Vec::new(), Vec::new());
        for (file, bytes) in files {
            let origin = file.display().to_string();
            let (target, format) = match Name::of(&file) {
                Name::Patch(target, format) => (target, format),
                Name::Ignored(why) => {
                    warnings.push(format!("{origin} is ignored: {why}"));
                    continue;
                }
                Name::UnknownFormat => {
                    return Err(problem!(
                        InvalidConfig,
                        "no known type of patch follows the + in its name"
                    )
                    .of(origin)
                    .next("rename it with +strategic, +merge or +json"));
                }
            };
            let stream = yaml::parse_stream(&origin, &bytes)?;
            if stream.documents.is_empty() {
                warnings.push(format!("{origin} is ignored: it is empty"));
            }
            if let Some(duplicate) = stream.duplicate_key {
                warnings.push(format!("{duplicate}; the earlier value is ignored"));
            }
            for document in stream.documents {
                let patch = Patch { file: file.clone(), target, format, document };
                patch.check().map_err(|fault| patch.problem(&fault))?;
                patches.push(patch);
            }
        }
        Ok((Self(patches), warnings))
    }

    /// Whether [`Self::read`] needs this file. Of any other it only warns, whatever it holds.
    pub fn concerns(path: &Path) -> bool {
        !matches!(Name::of(path), Name::Ignored(_))
    }

    pub fn apply(&self, target: Target, mut document: Value) -> Result<Value, Problem> {
        // One allowance for all, or each document of a file could double the last one's result.
        let mut allowance = yaml::Limits::USUAL.bytes;
        for patch in self.of(target) {
            patch.apply(&mut document, &mut allowance).map_err(|fault| patch.problem(&fault))?;
        }
        Ok(document)
    }

    /// A short digest of what the patches say, whatever their spelling, files and directory.
    pub fn digest(&self) -> Option<String> {
        let mut hash = Sha256::new();
        for patch in Target::ALL.into_iter().flat_map(|target| self.of(target)) {
            let mut said = json!([patch.target.name(), patch.format.name(), patch.document.value]);
            said.sort_all_objects();
            hash.update(said.to_string());
        }
        (!self.0.is_empty()).then(|| hex::encode(&hash.finalize()[..8]))
    }

    fn of(&self, target: Target) -> impl Iterator<Item = &Patch> {
        self.0.iter().filter(move |patch| patch.target == target)
    }
}
