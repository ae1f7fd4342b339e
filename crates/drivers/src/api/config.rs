//! From kubeconfigs to a client's settings.

use std::fs::File;
use std::io::Write;
use std::os::fd::IntoRawFd;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::Config;
use kube::config::{AuthInfo, Cluster, Kubeconfig, KubeconfigError};
use kubetide_core::kube::ApiCredential;
use rustix::fs::{MemfdFlags, memfd_create};

use super::{ApiError, parse_url, root_cause};
use crate::{files, pki};

/// Also returns what to call the kubeconfig. kube's own loader is not used because it reads the
/// proxy variables, which are meant for outbound traffic, and fails on ones that Go accepts.
pub(super) fn load(credential: &ApiCredential) -> Result<(String, Config), ApiError> {
    let (what, parsed) = match credential {
        ApiCredential::File(path) => (path.display().to_string(), Kubeconfig::read_from(path)),
        ApiCredential::Text(text) => {
            ("the kubeconfig".into(), Kubeconfig::from_yaml(text.expose()))
        }
    };
    let kubeconfig = parsed.map_err(|error| unusable(&what, &error))?;
    let (cluster, user) = current(&kubeconfig);
    let found = cluster.and_then(|it| Some((it, it.server.as_deref()?)));
    let (cluster, server) =
        found.ok_or_else(|| ApiError::setup(&what, "its current context names no server"))?;

    let mut config = Config::new(parse_url(server)?);
    config.root_cert = authorities(cluster).map_err(|why| ApiError::setup(&what, why))?;
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify == Some(true);
    config.tls_server_name = cluster.tls_server_name.clone();
    config.proxy_url =
        cluster.proxy_url.as_deref().filter(|it| !it.is_empty()).map(parse_url).transpose()?;
    config.auth_info = user.cloned().unwrap_or_default();
    if let Some(plugin) = config.auth_info.exec.as_mut().filter(|it| it.provide_cluster_info) {
        plugin.cluster = Some(cluster.try_into().map_err(|error| unusable(&what, &error))?);
    }
    Ok((what, config))
}

/// One file that says what these do together, as kubectl reads `$KUBECONFIG`: the first to set a
/// name wins. Unless the first needs no other, that file is in memory and lasts as long as the process.
pub fn merge(paths: &[PathBuf]) -> Result<PathBuf, ApiError> {
    let mut merged = Kubeconfig::default();
    for (index, path) in paths.iter().enumerate() {
        // The files that it names are taken from its own directory.
        let next = Kubeconfig::read_from(std::path::absolute(path).as_ref().unwrap_or(path))
            .and_then(|mut next| {
                next.current_context.take_if(|name| name.is_empty());
                merged.merge(next)
            });
        merged = next.map_err(|error| unusable(&path.display().to_string(), &error))?;
        match (current(&merged), index) {
            ((Some(_), Some(_)), 0) => return Ok(path.clone()),
            ((Some(_), Some(_)), _) => break,
            _ => {}
        }
    }
    let save = || {
        let mut file = File::from(memfd_create("kubeconfig", MemfdFlags::CLOEXEC)?);
        file.write_all(&serde_json::to_vec(&merged)?)?;
        Ok::<_, std::io::Error>(format!("/proc/self/fd/{}", file.into_raw_fd()).into())
    };
    save().map_err(|error| ApiError::setup("the files of $KUBECONFIG", error))
}

fn current(kubeconfig: &Kubeconfig) -> (Option<&Cluster>, Option<&AuthInfo>) {
    let named =
        kubeconfig.contexts.iter().find(|it| Some(&it.name) == kubeconfig.current_context.as_ref());
    let Some(context) = named.and_then(|it| it.context.as_ref()) else { return (None, None) };
    let cluster = kubeconfig.clusters.iter().find(|it| it.name == context.cluster);
    let user = kubeconfig.auth_infos.iter().find(|it| Some(&it.name) == context.user.as_ref());
    (cluster.and_then(|it| it.cluster.as_ref()), user.and_then(|it| it.auth_info.as_ref()))
}

/// `None` leaves it to the system's CAs.
fn authorities(cluster: &Cluster) -> Result<Option<Vec<Vec<u8>>>, String> {
    let given = |field: &Option<String>| field.clone().filter(|text| !text.is_empty());
    let pem =
        match (given(&cluster.certificate_authority_data), given(&cluster.certificate_authority)) {
            (Some(data), _) => {
                let decoded = BASE64_STANDARD.decode(String::from_iter(data.split_whitespace()));
                String::from_utf8_lossy(&decoded.map_err(|_| "its CA is not in base64")?)
                    .into_owned()
            }
            (None, Some(path)) => files::read(path.as_ref()).map_err(|error| error.to_string())?,
            (None, None) => return Ok(None),
        };
    pki::der_blocks(&pem).map(Some).map_err(|problem| problem.summary)
}

fn unusable(what: &str, error: &KubeconfigError) -> ApiError {
    match error {
        // The parser's own message quotes the file, keys and all.
        KubeconfigError::Parse(_) => ApiError::setup(what, "it is not a valid kubeconfig"),
        other => ApiError::setup(what, root_cause(other)),
    }
}
