//! Steps that install what a node needs. Each file that they write is recorded as kubetide's.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::{Summary, changes, destroys, waits};
use crate::Secret;
use crate::base::words::{list, some_of};
use crate::bundle::{Content, Image};
use crate::kube::programs::Build;
use crate::kube::{CriSocket, ImageRef};

pub const INSTALLED: &str = "what prepare installed";

#[derive(Clone, Debug, PartialEq)]
pub enum PrepareStep {
    /// Downloads it unless it is at hand, and checks it.
    Fetch(Content),
    /// All of its files, or none. One that is someone else's stays.
    Install {
        build: Build,
        dir: PathBuf,
    },
    Write {
        path: PathBuf,
        mode: u32,
        contents: Secret,
    },
    NoteSandboxImage(ImageRef),
    /// A failure only warns: some pod networks need no such module.
    LoadModules(Vec<&'static str>),
    /// By their paths below `/proc/sys`.
    SetSysctls(BTreeMap<String, &'static str>),
    SwapOff,
    Enable(&'static str),
    /// Restarts it if it runs, and waits until it serves CRI.
    StartRuntime {
        unit: &'static str,
        socket: CriSocket,
    },
    /// Also pins it, which keeps it from the kubelet's garbage collection.
    Import {
        socket: CriSocket,
        image: Image,
    },
    Unpin {
        socket: CriSocket,
        images: Vec<ImageRef>,
    },
    /// Stops and disables them.
    Disable(Vec<&'static str>),
    /// Has systemd forget the units that are gone, and deletes the record.
    Forget,
}

impl PrepareStep {
    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::Fetch(content) => waits("fetch", format!("fetch and check {content}")),
            Self::Install { build, dir } => {
                changes("install-program", format!("install {build} in {}", dir.display()))
            }
            Self::Write { path, .. } => changes("write-file", format!("write {}", path.display())),
            Self::NoteSandboxImage(image) => {
                changes("note-sandbox-image", format!("record {image} as the sandbox image"))
            }
            Self::LoadModules(names) => changes("load-modules", format!("load {}", list(names))),
            Self::SetSysctls(settings) => {
                let show =
                    |(name, value): (&String, _)| format!("{}={value}", name.replace('/', "."));
                changes("set-sysctls", format!("set {}", list(settings.iter().map(show))))
            }
            Self::SwapOff => changes("swap-off", "turn swap off"),
            Self::Enable(unit) => changes("enable-unit", format!("enable {unit}")),
            Self::StartRuntime { unit, .. } => changes("start-runtime", format!("start {unit}")),
            Self::Import { image, .. } => changes("import-image", format!("import {}", image.name)),
            Self::Unpin { images, .. } => {
                changes("unpin-images", format!("unpin {}", some_of(images)))
            }
            Self::Disable(units) => {
                destroys("disable-units", INSTALLED, format!("stop and disable {}", list(units)))
            }
            Self::Forget => changes("forget-prepared", format!("delete the record of {INSTALLED}")),
        }
    }
}
