//! Objects in an S3 bucket.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use futures::TryStreamExt;
use kubetide_core::config::location::{Bucket, BucketServer};
use kubetide_core::state::prepared::Stamp;
use kubetide_core::{Code, Problem, problem};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::{Certificate, ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::io::AsyncReadExt;

use crate::crypto::Measured;
use crate::download::{Report, SILENCE};
use crate::files::failed;
use crate::root_cause;

/// Each is held in memory. S3 takes 10,000 of them.
const PART: u64 = 8 << 20;
/// For a part to go up a slow line, since the server says nothing meanwhile.
const PART_LIMIT: Duration = Duration::from_mins(5);

pub struct Client {
    store: AmazonS3,
    name: String,
}

impl Client {
    pub fn new(Bucket { name, server }: &Bucket) -> Result<Self, Problem> {
        let BucketServer { endpoint, region, access } = server;
        let invalid = |error| problem!(InvalidConfig, "s3://{name}: {error}");
        let options = ClientOptions::new().with_allow_http(true).with_timeout_disabled();
        let options = options.with_connect_timeout(SILENCE / 3).with_read_timeout(PART_LIMIT);
        let roots = access
            .ca
            .as_ref()
            .map(|pem| Certificate::from_pem_bundle(pem.as_bytes()))
            .transpose()
            .map_err(invalid)?;
        let options =
            roots.into_iter().flatten().fold(options, ClientOptions::with_root_certificate);

        // A key of the cluster's own goes only to its own server, whatever this shell has.
        let mut builder = match &access.key {
            Some(key) => AmazonS3Builder::new()
                .with_access_key_id(&key.id)
                .with_secret_access_key(key.secret.expose()),
            None => AmazonS3Builder::from_env(),
        };
        for (key, value) in [
            (Key::Endpoint, endpoint.as_ref().map(|it| it.expose())),
            (Key::Region, region.as_deref()),
        ] {
            builder =
                value.into_iter().fold(builder, |builder, value| builder.with_config(key, value));
        }
        // Otherwise it would ask for the role of an Amazon instance, which means nothing elsewhere.
        let has = |key| builder.get_config_value(&key).is_some();
        if (has(Key::Endpoint) || has(Key::S3Endpoint)) && !has(Key::AccessKeyId) {
            return Err(problem!(CredentialRejected, "there is no key for s3://{name}").next(
                "set backup.credentialsFile, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            ));
        }
        let retry =
            RetryConfig { max_retries: 3, retry_timeout: SILENCE, ..RetryConfig::default() };
        let builder = builder.with_bucket_name(name).with_client_options(options).with_retry(retry);
        // Not every server has the bulk form.
        Ok(Self {
            store: builder.with_disable_bulk_delete(true).build().map_err(invalid)?,
            name: name.clone(),
        })
    }

    /// The sizes of the objects directly below a prefix, by their names.
    pub async fn list(&self, prefix: &Path) -> Result<BTreeMap<String, u64>, Problem> {
        let found = self
            .store
            .list_with_delimiter(Some(&key(prefix)))
            .await
            .map_err(self.cannot("list", prefix))?;
        Ok(found
            .objects
            .iter()
            .filter_map(|it| Some((it.location.filename()?.into(), it.size)))
            .collect())
    }

    pub async fn put(&self, path: &Path, text: String) -> Result<(), Problem> {
        self.store.put(&key(path), text.into()).await.map(drop).map_err(self.cannot("upload", path))
    }

    /// The object appears whole or not at all.
    pub async fn upload(&self, from: &Path, to: &Path, report: Report<'_>) -> Result<(), Problem> {
        let mut file = tokio::fs::File::open(from).await.map_err(failed("read", from))?;
        let mut upload =
            self.store.put_multipart(&key(to)).await.map_err(self.cannot("upload", to))?;
        let send = async {
            for parts in 0_u64.. {
                let mut part = Vec::with_capacity(PART as usize);
                if (&mut file)
                    .take(PART)
                    .read_to_end(&mut part)
                    .await
                    .map_err(failed("read", from))?
                    == 0
                {
                    break;
                }
                report(&format!("upload: {} MiB", (parts * PART) >> 20));
                upload.put_part(part.into()).await.map_err(self.cannot("upload", to))?;
            }
            upload.complete().await.map(drop).map_err(self.cannot("upload", to))
        };
        let sent = send.await;
        if sent.is_err() {
            // The first failure is the one to report.
            let _ = upload.abort().await;
        }
        sent
    }

    pub async fn download(
        &self,
        path: &Path,
        out: impl Write,
        report: Report<'_>,
    ) -> Result<Stamp, Problem> {
        let mut chunks =
            self.store.get(&key(path)).await.map_err(self.cannot("download", path))?.into_stream();
        let (mut out, mut size) = (Measured::new(out), 0);
        while let Some(chunk) = chunks.try_next().await.map_err(self.cannot("download", path))? {
            out.write_all(&chunk).map_err(failed("save", path))?;
            size += chunk.len();
            report(&format!("read: {} MiB", size >> 20));
        }
        Ok(out.finish())
    }

    pub async fn delete(&self, path: &Path) -> Result<(), Problem> {
        self.store.delete(&key(path)).await.map_err(self.cannot("delete", path))
    }

    fn cannot(
        &self,
        action: &'static str,
        path: &Path,
    ) -> impl FnOnce(object_store::Error) -> Problem + use<> {
        let url = format!("s3://{}/{}", self.name, path.display());
        move |error| {
            // Only the text has the server's status, and then its XML, of which the code says enough.
            let cause = root_cause(&error);
            let (status, body) = cause.split_once('<').unwrap_or((&cause, ""));
            let name = body
                .split_once("Code>")
                .and_then(|(_, rest)| rest.split('<').next())
                .unwrap_or_default();
            let status = status.trim_start_matches("Server returned non-2xx status code: ");
            let (code, next) = match status.split(' ').next() {
                Some("401" | "403") => (
                    Code::CredentialRejected,
                    "check the key in backup.credentialsFile, and its rights to the bucket",
                ),
                Some("404") => (Code::NotFound, "check the URL, and that the bucket exists"),
                _ => (
                    Code::BucketFailed,
                    "check backup.endpoint and backup.region, and the network on the way there",
                ),
            };
            let summary = format!("cannot {action} {url}: {status}{name}");
            Problem::new(code, summary.trim_end_matches([':', ' ', '\n'])).next(next)
        }
    }
}

fn key(path: &Path) -> object_store::path::Path {
    path.to_string_lossy().as_ref().into()
}
