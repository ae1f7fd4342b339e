//! Files from outside the cluster, through the user's proxy and whatever redirects there are.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use kubetide_core::bundle::{Content, Located, Part};
use kubetide_core::kube::programs::Build;
use kubetide_core::kube::{Checksum, Url};
use kubetide_core::{Problem, problem};
use reqwest::{Client, StatusCode, header};
use tokio::time::sleep;

use crate::files::{self, FileError, failed};
use crate::{crypto, root_cause};

pub(crate) const SILENCE: Duration = Duration::from_secs(30);
/// A download that breaks off is resumed so many times in a run.
const RESUMPTIONS: usize = 5;
const CHECKSUMS_LIMIT: usize = 64 << 10;

/// Told how far a download has come.
pub type Report<'a> = &'a dyn Fn(&str);

/// A reply that has begun.
pub(crate) struct Body {
    /// It goes on from the offset that was asked for. Otherwise it is the whole file.
    pub is_resumed: bool,
    pub length: Option<u64>,
    pub chunks: BoxStream<'static, io::Result<Vec<u8>>>,
}

/// No redirect may leave HTTPS.
async fn get(url: &Url, offset: u64) -> Result<Body, Problem> {
    let fetch = async {
        let client = Client::builder()
            .https_only(url.is_https())
            .connect_timeout(SILENCE)
            .read_timeout(SILENCE)
            .build()?;
        let range = (offset > 0)
            .then(|| client.get(url.expose()).header(header::RANGE, format!("bytes={offset}-")));
        let mut reply = range.unwrap_or_else(|| client.get(url.expose())).send().await?;
        if reply.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            reply = client.get(url.expose()).send().await?;
        }
        reply.error_for_status()
    };
    let reply = fetch.await.map_err(|error| cannot_download(url, &error.without_url()))?;
    Ok(Body {
        is_resumed: reply.status() == StatusCode::PARTIAL_CONTENT,
        length: reply.content_length(),
        chunks: reply
            .bytes_stream()
            .map_ok(Vec::from)
            .map_err(|it| io::Error::other(root_cause(&it.without_url())))
            .boxed(),
    })
}

fn cannot_download(
    what: impl std::fmt::Display,
    error: &(dyn std::error::Error + 'static),
) -> Problem {
    problem!(DownloadFailed, "cannot download {what}: {}", root_cause(error))
}

/// Up to just over `limit` bytes, so that the caller can refuse a larger one.
pub async fn small_file(url: &Url, limit: usize) -> Result<Vec<u8>, Problem> {
    let (mut body, mut bytes) = (get(url, 0).await?, Vec::new());
    while bytes.len() <= limit
        && let Some(chunk) = body.chunks.next().await
    {
        bytes.extend(chunk.map_err(|error| cannot_download(url, &error))?);
    }
    Ok(bytes)
}

/// Downloads by their checksums. Only one that has been checked gets its name.
pub struct Cache(pub PathBuf);

impl Cache {
    pub fn of_user() -> Self {
        let given =
            std::env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
        Self(
            given
                .unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"))
                .join("kubetide"),
        )
    }

    pub async fn program(
        &self,
        build: &Build,
        mirror: Option<&Url>,
        report: Report<'_>,
    ) -> Result<Located, Problem> {
        let [url, checksums] = build.urls(mirror);
        let text = small_file(&checksums, CHECKSUMS_LIMIT).await.map_err(|problem| {
            problem.next(
                "check the version and HTTPS_PROXY; without internet, use a mirror or a bundle",
            )
        })?;
        let sha256 = Checksum::published_for(&build.file_name(), &String::from_utf8_lossy(&text))
            .ok_or_else(|| {
            problem!(DownloadFailed, "{checksums} has no checksum of {}", build.file_name())
        })?;
        let path = self.file(&url, &sha256, report).await?;
        let size = fs::metadata(&path).map_err(failed("stat", &path))?.len();
        Ok(Located {
            part: Part { content: Content::Program(build.clone()), size, sha256 },
            path,
            offset: 0,
        })
    }

    pub async fn file(
        &self,
        url: &Url,
        sha256: &Checksum,
        report: Report<'_>,
    ) -> Result<PathBuf, Problem> {
        self.fill(&url.to_string(), sha256, report, async |offset| get(url, offset).await).await
    }

    /// `open` asks for the file from an offset on.
    pub(crate) async fn fill(
        &self,
        what: &str,
        sha256: &Checksum,
        report: Report<'_>,
        open: impl AsyncFn(u64) -> Result<Body, Problem>,
    ) -> Result<PathBuf, Problem> {
        let path = self.0.join(sha256.as_str());
        let (begun, is_sound) = (path.with_extension("part"), |path| {
            crypto::measure(path).is_ok_and(|it| it.sha256 == *sha256)
        });
        // An image may be private.
        files::create_dir(&self.0, 0o700)?;
        let file = loop {
            if is_sound(&path) {
                return Ok(path);
            }
            let file = OpenOptions::new()
                .append(true)
                .create(true)
                .open(&begun)
                .map_err(failed("write", &begun))?;
            if file.try_lock().is_ok() && begun.exists() {
                break file;
            }
            report("another download of it is under way");
            sleep(Duration::from_millis(200)).await;
        };
        let mut resumptions = 0..RESUMPTIONS;
        while !is_sound(&begun) {
            let offset = file.metadata().map_err(failed("stat", &begun))?.len();
            let body = open(offset).await?;
            let is_resumed = body.is_resumed && offset > 0;
            match append(body, &file, &begun, report).await? {
                Err(_) if resumptions.next().is_some() => sleep(Duration::from_millis(200)).await,
                Err(cut) => {
                    return Err(cannot_download(what, &cut)
                        .detail("it broke off several times")
                        .next("run the same command again, which resumes it"));
                }
                Ok(()) => {
                    let found = crypto::measure(&begun)?.sha256;
                    if found == *sha256 {
                        break;
                    }
                    file.set_len(0).map_err(failed("write", &begun))?;
                    // The fault may be in what an earlier run left.
                    if !is_resumed || resumptions.next().is_none() {
                        return Err(problem!(
                            ChecksumMismatch,
                            "{what} does not have its checksum"
                        )
                        .detail(format!("its SHA-256 is {found}, and should be {sha256}"))
                        .next("nothing of it was kept; check the mirror or proxy that serves it"));
                    }
                }
            }
        }
        fs::rename(&begun, &path).map_err(failed("write", &path))?;
        Ok(path)
    }
}

/// The inner error is the connection's.
async fn append(
    mut body: Body,
    mut file: &File,
    path: &Path,
    report: Report<'_>,
) -> Result<io::Result<()>, FileError> {
    if !body.is_resumed {
        file.set_len(0).map_err(failed("write", path))?;
    }
    let mut size = file.metadata().map_err(failed("stat", path))?.len();
    let total =
        body.length.map(|length| format!(" of {}", (size + length) >> 20)).unwrap_or_default();
    while let Some(chunk) = body.chunks.next().await {
        let Ok(chunk) = chunk else { return Ok(chunk.map(drop)) };
        file.write_all(&chunk).map_err(failed("write", path))?;
        size += chunk.len() as u64;
        report(&format!("{}{total} MiB", size >> 20));
    }
    Ok(Ok(()))
}
