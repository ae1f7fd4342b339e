//! Which of a host's files go into a backup.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{HostFacts, MAX_FILE_BYTES, Role, is_clean_absolute};
use crate::agent::{SETTINGS, Settings};
use crate::codec::json::items;
use crate::facts::container_spec::{ContainerSpec, clean, documents};
use crate::kube::paths;
use crate::{Problem, Secret, state};

/// The fields in which the components' own files name further files: those of kubeconfigs, and of
/// the admission, authorization, egress and scheduler configurations.
const PATH_FIELDS: [&str; 10] = [
    "caFile",
    "certFile",
    "certificate-authority",
    "client-certificate",
    "client-key",
    "keyFile",
    "kubeConfigFile",
    "kubeconfig",
    "path",
    "tokenFile",
];
/// Other software embeds keys in fields of these names, and those must not leak into a warning.
const ABSOLUTE_PATH_FIELDS: [&str; 3] = ["caBundle", "clientCert", "clientKey"];
const KUBECONFIGS: [&str; 5] = [
    paths::ADMIN_CONF,
    paths::SUPER_ADMIN_CONF,
    paths::CONTROLLER_MANAGER_CONF,
    paths::SCHEDULER_CONF,
    paths::KUBELET_CONF,
];
/// These hold no configuration, so a restore must not write to them.
const VOLATILE_DIRS: [&str; 4] = ["/dev", "/proc", "/sys", "/var/log"];
const LONGEST_NAME: usize = 255;

/// What is at a path, with symlinks followed.
#[derive(Clone, Debug)]
pub enum Found {
    Nothing,
    /// Empty unless it is text.
    File(Secret),
    TooLarge,
    /// A directory, a socket or a device.
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gathered {
    pub files: BTreeMap<PathBuf, Role>,
    /// What the cluster needs and a backup will lack.
    pub omitted: BTreeSet<String>,
}

/// Each file may name others, so this asks for them through `read` as it goes.
pub fn gather(
    host: &HostFacts,
    read: impl Fn(&Path) -> Result<Found, Problem>,
) -> Result<Gathered, Problem> {
    let mut walk = Walk { read, gathered: Gathered::default() };
    let is_shown = |path: &&PathBuf| {
        path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."))
    };
    for path in host.pki_files.iter().filter(is_shown) {
        walk.take(path, Role::Pki, Some("is in the certificates' directory"))?;
    }
    for path in KUBECONFIGS.map(Path::new) {
        let role = if path == paths::KUBELET_CONF { Role::KubeletCredential } else { Role::Named };
        let text = walk.take(path, Role::Kubeconfig, None)?;
        for named in text.iter().flat_map(|text| named_in(text.expose(), path)) {
            walk.take(&named, role, Some(&format!("is named in {}", path.display())))?;
        }
    }
    let beside = [paths::KUBELET_CONFIG, paths::KUBELET_INSTANCE_CONFIG, paths::KUBELET_FLAGS];
    for path in beside.map(Path::new).into_iter().chain([host.kubelet_config.as_path()]) {
        walk.take(path, Role::KubeletFile, None)?;
    }
    let settings = walk.take(Path::new(SETTINGS), Role::AgentSettings, None)?;
    let settings = settings.and_then(|it| state::decode::<Settings>(SETTINGS, it.expose()).ok());
    if let Some(hook) = settings.and_then(|settings| settings.cluster.floating?.hook) {
        walk.take(&hook, Role::Named, Some("is the floating address's hook"))?;
    }
    for path in host.manifests.iter().filter(is_shown) {
        let text = walk.take(path, Role::Manifest, None)?;
        for container in text.iter().flat_map(|text| ContainerSpec::all(text.expose())) {
            walk.follow_flags(&container)?;
        }
    }
    Ok(walk.gathered)
}

struct Walk<L> {
    read: L,
    gathered: Gathered,
}

impl<L: Fn(&Path) -> Result<Found, Problem>> Walk<L> {
    /// Returns the file's text. `why` is set for a required file.
    fn take(
        &mut self,
        path: &Path,
        role: Role,
        why: Option<&str>,
    ) -> Result<Option<Secret>, Problem> {
        let path = clean(path);
        let fault = match (self.read)(&path)? {
            Found::File(text) if is_clean_absolute(&path) => {
                let known = self.gathered.files.entry(path).or_insert(role);
                *known = role.min(*known);
                return Ok(Some(text));
            }
            Found::Other => return Ok(None),
            Found::Nothing if why.is_none() => return Ok(None),
            Found::Nothing => "does not exist".into(),
            Found::File(_) => "has a name that an archive cannot hold".into(),
            Found::TooLarge => format!("is larger than {} MiB", MAX_FILE_BYTES >> 20),
        };
        let why = why.map(|why| format!(" {why}, but")).unwrap_or_default();
        self.gathered.omitted.insert(format!("{}{why} {fault}", path.display()));
        Ok(None)
    }

    fn follow_flags(&mut self, container: &ContainerSpec) -> Result<(), Problem> {
        let mut due = Vec::<(PathBuf, String)>::new();
        for flag in container.flags.iter().filter(|flag| !is_about_output(&flag.name)) {
            // As in --tls-sni-cert-key=/a.crt,/a.key:example.com.
            let values = flag.value.split(',').filter(|value| value.starts_with('/'));
            let why = format!("is named by --{} of {}", flag.name, container.name);
            due.extend(values.filter_map(|it| Some((it.split(':').next()?.into(), why.clone()))));
        }
        let mut seen = BTreeSet::new();
        while let Some((inside, why)) = due.pop() {
            let Some(path) = container.on_host(&inside) else { continue };
            if VOLATILE_DIRS.iter().any(|dir| path.starts_with(dir)) || !seen.insert(path.clone()) {
                continue;
            }
            let Some(text) = self.take(&path, Role::Named, Some(&why))? else { continue };
            let why = format!("is named in {}", path.display());
            due.extend(named_in(text.expose(), &inside).into_iter().map(|it| (it, why.clone())));
            let plugins = documents(text.expose()).flat_map(|document| kms_plugins(&document));
            self.gathered.omitted.extend(plugins.map(|name| {
                format!("the key of the KMS plugin {name}, which {} names", path.display())
            }));
        }
        Ok(())
    }
}

fn is_about_output(flag: &str) -> bool {
    flag.split(['-', '_']).any(|word| word == "log") || ["data-dir", "wal-dir"].contains(&flag)
}

/// The paths in a file, as its reader sees them. A relative one starts at the file's own directory.
fn named_in(text: &str, file: &Path) -> Vec<PathBuf> {
    let (mut due, mut found) = (Vec::from_iter(documents(text)), Vec::new());
    while let Some(value) = due.pop() {
        match value {
            Value::Array(items) => due.extend(items),
            Value::Object(fields) => {
                for (name, value) in fields {
                    match value {
                        Value::String(path) if is_path(&name, &path) => {
                            found.push(file.with_file_name(path));
                        }
                        other => due.push(other),
                    }
                }
            }
            _ => {}
        }
    }
    found
}

fn is_path(field: &str, text: &str) -> bool {
    (PATH_FIELDS.contains(&field) || ABSOLUTE_PATH_FIELDS.contains(&field) && text.starts_with('/'))
        && (1..=LONGEST_NAME).contains(&text.len())
        && !text.contains(char::is_control)
}

fn kms_plugins(document: &Value) -> Vec<String> {
    let providers = items(&document["resources"]).flat_map(|it| items(&it["providers"]));
    providers.filter_map(|provider| Some(provider["kms"]["name"].as_str()?.to_owned())).collect()
}
