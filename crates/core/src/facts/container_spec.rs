//! The flags and mounts of a static pod's containers, whoever wrote the manifest.

use std::path::{Component, Path, PathBuf};

use serde_json::Value;

use crate::codec::json::items;
use crate::codec::yaml;
use crate::config::{Arg, HostMount};
use crate::facts::{command_line, flags};

#[derive(Clone, Debug, Default)]
pub struct ContainerSpec {
    pub name: String,
    pub flags: Vec<Arg>,
    /// Only those of the host's directories and files.
    pub mounts: Vec<HostMount>,
}

impl ContainerSpec {
    /// Empty if the text is not a pod.
    pub fn all(manifest: &str) -> Vec<Self> {
        let pod = documents(manifest).next().unwrap_or_default();
        let spec = &pod["spec"];
        let containers = items(&spec["containers"]).chain(items(&spec["initContainers"]));
        containers.map(|container| Self::read(container, &spec["volumes"])).collect()
    }

    pub(super) fn read(container: &Value, volumes: &Value) -> Self {
        let flag = |(name, value): (&str, Option<&str>)| Arg::new(name, value.unwrap_or("true"));
        let mount = |mount: &Value| {
            let source = &items(volumes).find(|it| it["name"] == mount["name"])?["hostPath"];
            let below = mount["subPath"].as_str().unwrap_or_default();
            let host_path = clean(&Path::new(source["path"].as_str()?).join(below));
            Some(HostMount {
                name: mount["name"].as_str()?.into(),
                host_path: host_path.to_string_lossy().into(),
                mount_path: mount["mountPath"].as_str()?.into(),
                read_only: mount["readOnly"] == true,
                path_type: source["type"].as_str().and_then(|text| text.parse().ok()),
            })
        };
        Self {
            name: container["name"].as_str().unwrap_or_default().into(),
            flags: flags(command_line(container)).map(flag).collect(),
            mounts: items(&container["volumeMounts"]).filter_map(mount).collect(),
        }
    }

    /// Where the host has what the container sees at `path`. None for what is in the image.
    pub fn on_host(&self, path: &Path) -> Option<PathBuf> {
        let path = clean(path);
        let covering = self.mounts.iter().filter_map(|mount| {
            Some((path.strip_prefix(&mount.mount_path).ok()?, Path::new(&mount.host_path)))
        });
        let (rest, source) = covering.min_by_key(|(rest, _)| rest.components().count())?;
        Some(clean(&source.join(rest)))
    }
}

/// Without `.`, `..` or a slash at its end.
pub(crate) fn clean(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            cleaned.pop();
        } else {
            cleaned.push(part);
        }
    }
    cleaned
}

/// Empty for text that is neither YAML nor JSON.
pub(crate) fn documents(text: &str) -> impl Iterator<Item = Value> + use<> {
    let stream = yaml::parse_stream("", text.as_bytes());
    stream.into_iter().flat_map(|stream| stream.documents).map(|document| document.value)
}
