//! Files from outside the cluster, through the user's proxy and whatever redirects there are.

use std::time::Duration;

use kubetide_core::{Problem, problem};
use reqwest::Client;

use crate::root_cause;

const SILENCE: Duration = Duration::from_secs(30);

/// Up to just over `limit` bytes, so that the caller can refuse a larger one. No redirect may
/// leave HTTPS.
pub async fn small_file(url: &str, limit: usize) -> Result<Vec<u8>, Problem> {
    let fetch = async {
        let client =
            Client::builder().https_only(true).connect_timeout(SILENCE).read_timeout(SILENCE);
        let mut reply = client.build()?.get(url).send().await?.error_for_status()?;
        let mut bytes = Vec::new();
        while bytes.len() <= limit
            && let Some(chunk) = reply.chunk().await?
        {
            bytes.extend(chunk);
        }
        Ok(bytes)
    };
    fetch.await.map_err(|error: reqwest::Error| {
        problem!(
            DownloadFailed,
            "cannot download {}: {}",
            shown(url),
            root_cause(&error.without_url())
        )
    })
}

/// A URL may carry a signature in its query, and a password before its host.
pub fn shown(url: &str) -> String {
    let url = url.split('?').next().unwrap_or_default();
    let Some((scheme, rest)) = url.split_once("://") else { return url.into() };
    let host =
        rest.split('/').next().and_then(|authority| authority.rfind('@')).map_or(0, |at| at + 1);
    format!("{scheme}://{}", &rest[host..])
}
