//! The Kubernetes API, and other HTTP endpoints. Objects are plain JSON, so that fields from any
//! Kubernetes version survive. Callers retry, under their own deadlines; only a short
//! `Retry-After` is followed here.

mod config;
mod error;

use std::time::Duration;

use futures::future::OptionFuture;
use http::{Method, Request, Uri, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use jiff::fmt::rfc2822::DateTimeParser;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::api::AttachParams;
use kube::client::Body;
use kube::{Client, Config};
use kubetide_core::kube::{ApiAccess, Host, ObjectRef, percent_encode};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::time::Instant;

pub use self::config::merge as merge_kubeconfigs;
pub use self::error::ApiError;
use self::error::message_of;
use crate::root_cause;

const USER_AGENT: &str = concat!("kubetide/", env!("CARGO_PKG_VERSION"));
const REQUEST: Duration = Duration::from_secs(10);
const APPLY: &str = "?fieldManager=kubetide&force=true";
/// In seconds.
const LONGEST_RETRY_AFTER: u64 = 60;
const PAGE_SIZE: usize = 250;
/// For one page of a list, from a verified server.
const MAX_REPLY: usize = 64 << 20;
const MAX_UNTRUSTED_REPLY: usize = 4 << 20;

#[derive(Clone)]
pub struct Api {
    client: Client,
    server: String,
    limit: Duration,
    max_reply: usize,
    /// It repeats a request when the server says to, if that fits into `limit`.
    is_patient: bool,
}

impl Api {
    pub async fn connect(access: &ApiAccess) -> Result<Self, ApiError> {
        Self::expecting(access, None).await
    }

    /// Verifies the server's certificate against `name` instead of the address connected to.
    pub async fn expecting(access: &ApiAccess, name: Option<&Host>) -> Result<Self, ApiError> {
        let (what, mut config) = config::load(&access.credential)?;
        if let Some(server) = &access.server {
            config.cluster_url = parse_url(&server.url())?;
            config.tls_server_name = None;
        }
        config.tls_server_name = name.map(Host::to_string).or(config.tls_server_name);

        Self::new(config, &what, MAX_REPLY)
    }

    /// With no credential, and no verification of the server.
    pub fn unverified(url: &str) -> Result<Self, ApiError> {
        let mut config = Config::new(origin(url)?);
        config.accept_invalid_certs = true;
        config.root_cert = Some(Vec::new());
        Self::new(config, url, MAX_UNTRUSTED_REPLY)
    }

    /// With no credential, trusting only these CAs.
    pub fn trusting(url: &str, ca_pem: &str) -> Result<Self, ApiError> {
        let mut config = Config::new(origin(url)?);
        config.root_cert = Some(crate::pki::der_blocks(ca_pem).unwrap_or_default());
        Self::new(config, url, MAX_UNTRUSTED_REPLY)
    }

    /// With no credential, trusting the system's CAs.
    pub fn public(url: &str) -> Result<Self, ApiError> {
        Self::new(Config::new(origin(url)?), url, MAX_UNTRUSTED_REPLY)
    }

    fn new(mut config: Config, what: &str, max_reply: usize) -> Result<Self, ApiError> {
        config.default_retry = false;
        let server = config.cluster_url.authority().map(ToString::to_string).unwrap_or_default();
        let client =
            Client::try_from(config).map_err(|error| ApiError::setup(what, root_cause(&error)))?;
        Ok(Self { client, server, limit: REQUEST, max_reply, is_patient: true })
    }

    /// The same client with another deadline for each request, which it sends only once.
    #[must_use]
    pub fn within(self, limit: Duration) -> Self {
        Self { limit, is_patient: false, ..self }
    }

    /// Fetches a path, or the path of a whole URL.
    pub async fn text(&self, url: &str) -> Result<String, ApiError> {
        let uri = parse_url(url)?;
        self.send(Method::GET, uri.path_and_query().map_or("/", |path| path.as_str()), None).await
    }

    /// How far this host's clock is ahead of the server's, to about a second. Any reply will do.
    pub async fn clock_ahead(&self) -> Option<SignedDuration> {
        let request = Request::get("/version").header(header::USER_AGENT, USER_AGENT);
        let request = request.body(Body::empty()).ok()?;
        let response =
            tokio::time::timeout(self.limit, self.client.send(request)).await.ok()?.ok()?;
        let date = response.headers().get(header::DATE)?.as_bytes();
        Some(Timestamp::now().duration_since(DateTimeParser::new().parse_timestamp(date).ok()?))
    }

    pub async fn get(&self, object: &ObjectRef) -> Result<Option<Value>, ApiError> {
        self.get_at(&object.url_path()).await
    }

    pub async fn get_at(&self, path: &str) -> Result<Option<Value>, ApiError> {
        absent_if_not_found(self.json(Method::GET, path, None).await)
    }

    /// Every item of a collection. `path` may carry selectors.
    pub async fn list(&self, path: &str) -> Result<Vec<Value>, ApiError> {
        self.list_as(path, |item| Some(item.clone())).await
    }

    /// Reads page by page, and keeps only what `read` makes of each item.
    pub async fn list_as<T>(
        &self,
        path: &str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<Vec<T>, ApiError> {
        let joint = if path.contains('?') { '&' } else { '?' };
        let (mut items, mut resume) = (Vec::new(), String::new());
        loop {
            let url = format!("{path}{joint}limit={PAGE_SIZE}&continue={resume}");
            let page = self.json(Method::GET, &url, None).await?;
            items.extend(page["items"].as_array().into_iter().flatten().filter_map(&read));
            match page["metadata"]["continue"].as_str() {
                Some(token) if !token.is_empty() => resume = percent_encode(token),
                _ => return Ok(items),
            }
        }
    }

    pub async fn post(&self, path: &str, body: &Value) -> Result<Value, ApiError> {
        self.json(Method::POST, path, Some(body)).await
    }

    pub async fn replace(&self, object: &ObjectRef, body: &Value) -> Result<Value, ApiError> {
        self.json(Method::PUT, &object.url_path(), Some(body)).await
    }

    /// A JSON patch if it is a list, and else a merge patch.
    pub async fn patch(&self, object: &ObjectRef, patch: &Value) -> Result<Value, ApiError> {
        self.patch_at(&object.url_path(), patch).await
    }

    pub async fn patch_at(&self, path: &str, patch: &Value) -> Result<Value, ApiError> {
        self.json(Method::PATCH, path, Some(patch)).await
    }

    /// Server-side apply, which takes over the fields that `object` has from whoever had them.
    pub async fn apply(&self, path: &str, object: &Value) -> Result<(), ApiError> {
        let path = format!("{path}{APPLY}");
        self.send(Method::PATCH, &path, Some(object)).await.map(drop)
    }

    /// One that is already gone is no error.
    pub async fn delete(
        &self,
        object: &ObjectRef,
        options: Option<&Value>,
    ) -> Result<(), ApiError> {
        absent_if_not_found(self.send(Method::DELETE, &object.url_path(), options).await).map(drop)
    }

    /// Reports an object, and each change to it, until the server ends the watch after about a minute.
    pub async fn follow(
        &self,
        object: &ObjectRef,
        mut report: impl FnMut(Option<&Value>),
    ) -> Result<(), ApiError> {
        const SECONDS: u64 = 60;
        report(self.get(object).await?.as_ref());
        // The object's own version may be too old to watch from. With none, it is sent once more.
        let (collection, name) = (object.collection_path(), percent_encode(&object.name));
        let path = format!(
            "{collection}?watch=true&timeoutSeconds={SECONDS}&fieldSelector=metadata.name%3D{name}"
        );
        let events = async {
            let mut body = self.open(&Method::GET, &path, None).await?;
            let mut unread = Vec::new();
            while let Some(frame) = body.frame().await {
                let frame = frame.map_err(|error| self.unreachable(root_cause(&error)))?;
                unread.extend(frame.into_data().unwrap_or_default());
                while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
                    let event: Value = serde_json::from_slice(&unread[..end]).unwrap_or_default();
                    unread.drain(..=end);
                    match event["type"].as_str() {
                        Some("ADDED" | "MODIFIED") => report(Some(&event["object"])),
                        Some("DELETED") => report(None),
                        _ => return Ok(()),
                    }
                }
            }
            Ok(())
        };
        self.in_time(Duration::from_secs(SECONDS) + self.limit, events).await
    }

    /// Runs a command in a pod's default container, and returns its output. `input` is not closed.
    pub async fn exec(
        &self,
        namespace: &str,
        pod: &str,
        argv: &[String],
        input: &str,
    ) -> Result<String, ApiError> {
        let pods = kube::Api::<Pod>::namespaced(self.client.clone(), namespace);
        let session = async {
            let options = AttachParams::default().stdin(!input.is_empty());
            let mut process =
                pods.exec(pod, argv, &options).await.map_err(|error| root_cause(&error))?;
            let (mut stdin, status) = (process.stdin(), process.take_status());
            if let Some(stdin) = &mut stdin {
                stdin.write_all(input.as_bytes()).await.map_err(|error| error.to_string())?;
            }
            let (stdout, stderr) = tokio::join!(drain(process.stdout()), drain(process.stderr()));
            match OptionFuture::from(status).await.flatten() {
                Some(status) if status.status.as_deref() == Some("Success") => Ok(stdout),
                status => {
                    let said = stderr.lines().next_back().map(str::to_owned);
                    Err(said
                        .or(status.and_then(|status| status.message))
                        .unwrap_or("it ended without a status".into()))
                }
            }
        };
        let timed_out = |_| Err(format!("timed out after {:.0?}", self.limit));
        let outcome = tokio::time::timeout(self.limit, session).await.unwrap_or_else(timed_out);
        outcome.map_err(|reason| ApiError::Exec { pod: pod.to_owned(), reason })
    }

    async fn json(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Value, ApiError> {
        let text = self.send(method, path, body).await?;
        serde_json::from_str(&text).map_err(|error| {
            match error.to_string().contains("recursion limit") {
                true => self.excessive("nested deeper than the limit of 128 levels".into()),
                false => self.unreachable("its reply is not JSON".into()),
            }
        })
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<String, ApiError> {
        let started = Instant::now();
        loop {
            let exchange = async { self.read(self.open(&method, path, body).await?).await };
            let answer = self.in_time(self.limit, exchange).await;
            match answer.as_ref().err().and_then(ApiError::retry_after) {
                Some(pause) if self.is_patient && started.elapsed() + pause < self.limit => {
                    tokio::time::sleep(pause).await
                }
                _ => return answer,
            }
        }
    }

    /// The body of a successful reply.
    async fn open(
        &self,
        method: &Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Body, ApiError> {
        let content_type = match (method, body) {
            (&Method::PATCH, _) if path.ends_with(APPLY) => "application/apply-patch+yaml",
            (&Method::PATCH, Some(Value::Array(_))) => "application/json-patch+json",
            (&Method::PATCH, _) => "application/merge-patch+json",
            _ => "application/json",
        };
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(header::CONTENT_TYPE, content_type)
            .header(header::USER_AGENT, USER_AGENT)
            .body(body.map_or(Body::empty(), |body| body.to_string().into_bytes().into()))
            .map_err(|error| ApiError::setup(path, error))?;
        let sent = self.client.send(request).await;
        let response = sent.map_err(|error| self.unreachable(root_cause(&error)))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        let retry_after = response
            .headers()
            .get(header::RETRY_AFTER)
            .and_then(|it| it.to_str().ok()?.parse().ok());
        Err(ApiError::Rejected {
            server: self.server.clone(),
            retry_after: retry_after
                .map(|seconds: u64| Duration::from_secs(seconds.clamp(1, LONGEST_RETRY_AFTER))),
            request: format!("{method} {}", path.split('?').next().unwrap_or_default()),
            status,
            message: message_of(&self.read(response.into_body()).await?),
        })
    }

    async fn read(&self, body: Body) -> Result<String, ApiError> {
        let collected = Limited::new(body, self.max_reply).collect().await;
        let bytes = collected.map_err(|error| match error.is::<LengthLimitError>() {
            true => {
                self.excessive(format!("larger than the limit of {} MiB", self.max_reply >> 20))
            }
            false => self.unreachable(root_cause(error.as_ref())),
        })?;
        Ok(String::from_utf8_lossy(&bytes.to_bytes()).into_owned())
    }

    async fn in_time<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        let timed_out = |_| Err(self.unreachable(format!("timed out after {limit:.1?}")));
        tokio::time::timeout(limit, work).await.unwrap_or_else(timed_out)
    }

    fn excessive(&self, limit: String) -> ApiError {
        ApiError::Excessive { server: self.server.clone(), limit }
    }

    fn unreachable(&self, reason: String) -> ApiError {
        ApiError::Unreachable { server: self.server.clone(), reason }
    }
}

/// Keeps what was read before an error; the command's status says whether it is complete.
async fn drain(stream: Option<impl AsyncRead + Unpin>) -> String {
    let mut bytes = Vec::new();
    if let Some(mut stream) = stream {
        let _ = stream.read_to_end(&mut bytes).await;
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

fn absent_if_not_found<T>(result: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match result {
        Err(error) if error.is(404) => Ok(None),
        other => other.map(Some),
    }
}

fn parse_url(url: &str) -> Result<Uri, ApiError> {
    url.parse::<Uri>().map_err(|error| ApiError::setup("a URL", error))
}

fn origin(url: &str) -> Result<Uri, ApiError> {
    let uri = parse_url(url)?;
    let authority = uri.authority().map(ToString::to_string).unwrap_or_default();
    parse_url(&format!("{}://{authority}", uri.scheme_str().unwrap_or("https")))
}
