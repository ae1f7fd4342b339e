//! Pulling an image from a registry into an OCI archive.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use docker_credential::DockerCredential;
use futures::{StreamExt, TryStreamExt};
use kubetide_core::config::sources::Registry;
use kubetide_core::kube::programs::Architecture;
use kubetide_core::kube::{Checksum, ImageRef};
use kubetide_core::{Problem, problem};
use oci_client::client::{
    BlobResponse, Certificate, CertificateEncoding, ClientConfig, ClientProtocol,
};
use oci_client::errors::OciDistributionError;
use oci_client::manifest::{self, OciManifest};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};
use serde_json::{Value, json};

use crate::bundle::header;
use crate::download::{Body, Cache, Report, SILENCE};
use crate::{files, root_cause};

const MEDIA_TYPES: [&str; 4] = [
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
];

/// One platform of an image, in the cache.
pub struct Pulled {
    name: ImageRef,
    pub id: Checksum,
    /// The first is what the name refers to. An index stays as it is, so that its digest holds.
    manifests: Vec<Document>,
    blobs: BTreeMap<Checksum, PathBuf>,
}

struct Document {
    bytes: Vec<u8>,
    parsed: OciManifest,
}

/// A registry or one of its mirrors, and the image's repository there.
struct Source {
    client: Client,
    host: String,
    repository: String,
    auth: RegistryAuth,
}

/// Tries the mirrors and then the registry, as the runtime does.
pub async fn pull(
    image: &ImageRef,
    architecture: Architecture,
    registries: &[Registry],
    cache: &Cache,
    report: Report<'_>,
) -> Result<Pulled, Problem> {
    let (host, repository) = image.repository().split_once('/').unwrap_or_default();
    let mirrors =
        registries.iter().filter(|it| it.name == host).flat_map(|it| &it.mirrors).map(|url| {
            let (host, prefix) = (url.parts().0, url.repository_prefix());
            (
                host,
                format!("{prefix}/{repository}").trim_start_matches('/').to_owned(),
                url.is_https(),
            )
        });
    let mut failures = Vec::new();
    for (host, repository, is_https) in mirrors.chain([(host, repository.into(), true)]) {
        match Source::new(host, repository, is_https, registries)?
            .pull(image, architecture, cache, report)
            .await
        {
            Ok(pulled) => return Ok(pulled),
            Err(problem) => failures.push(problem),
        }
    }
    let first = failures.remove(0);
    Err(first.details(failures.into_iter().map(|it| format!("then: {}", it.summary))))
}

/// From the cluster file, or else from where `docker login` or `podman login` has put them.
fn credentials(host: &str, entry: Option<&Registry>) -> RegistryAuth {
    if let Some((user, password)) = entry.and_then(|it| it.login.as_ref()) {
        return RegistryAuth::Basic(user.clone(), password.expose().into());
    }
    let dockers_key = if host == "docker.io" { "https://index.docker.io/v1/" } else { host };
    match docker_credential::get_credential(dockers_key)
        .or_else(|_| docker_credential::get_podman_credential(host))
    {
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            RegistryAuth::Basic(user, password)
        }
        Ok(DockerCredential::IdentityToken(_)) | Err(_) => RegistryAuth::Anonymous,
    }
}

impl Source {
    fn new(
        host: &str,
        repository: String,
        is_https: bool,
        registries: &[Registry],
    ) -> Result<Self, Problem> {
        let entry = registries.iter().find(|it| it.name == host);
        let authorities =
            pem::parse_many(entry.and_then(|it| it.ca.as_deref()).unwrap_or_default())
                .unwrap_or_default();
        let client = Client::try_from(ClientConfig {
            protocol: if is_https {
                ClientProtocol::Https
            } else {
                ClientProtocol::HttpsExcept(vec![host.into()])
            },
            extra_root_certificates: authorities
                .into_iter()
                .map(|it| Certificate {
                    encoding: CertificateEncoding::Der,
                    data: it.into_contents(),
                })
                .collect(),
            connect_timeout: Some(SILENCE),
            read_timeout: Some(SILENCE),
            ..ClientConfig::default()
        });
        let client = client.map_err(|error| explain(host, &error))?;
        Ok(Self { client, host: host.into(), repository, auth: credentials(host, entry) })
    }

    fn at(&self, digest: &str) -> Reference {
        Reference::with_digest(self.host.clone(), self.repository.clone(), digest.into())
    }

    /// The client checks it against the digest that it was asked for, or that the registry gives.
    async fn manifest(&self, reference: &Reference) -> Result<Document, Problem> {
        let pulled = self.client.pull_manifest_raw(reference, &self.auth, &MEDIA_TYPES).await;
        let bytes = Vec::from(pulled.map_err(|error| explain(&self.host, &error))?.0);
        let parsed = serde_json::from_slice(&bytes).map_err(|_| {
            problem!(DownloadFailed, "{}: its reply is not an image's manifest", self.host)
        })?;
        Ok(Document { bytes, parsed })
    }

    async fn pull(
        &self,
        image: &ImageRef,
        architecture: Architecture,
        cache: &Cache,
        report: Report<'_>,
    ) -> Result<Pulled, Problem> {
        let tagged = || {
            Reference::with_tag(
                self.host.clone(),
                self.repository.clone(),
                image.tag().unwrap_or_default().into(),
            )
        };
        let lacks_platform =
            || problem!(Unsupported, "{} has no build of it for linux/{architecture}", self.host);
        let mut manifests =
            vec![self.manifest(&image.digest().map_or_else(tagged, |it| self.at(it))).await?];
        if let OciManifest::ImageIndex(index) = &manifests[0].parsed {
            let entry =
                index.manifests.iter().find(|entry| is_for(&json!(entry.platform), architecture));
            let own = self.at(&entry.ok_or_else(lacks_platform)?.digest);
            manifests.push(self.manifest(&own).await?);
        }
        let Some(Document { parsed: OciManifest::Image(own), .. }) = manifests.last() else {
            return Err(lacks_platform());
        };
        let id: Checksum = own.config.digest.parse()?;
        let mut blobs = BTreeMap::from([(id.clone(), self.blob(&id, cache, report).await?)]);
        if !is_for(
            &serde_json::from_slice(&files::read_bounded(&blobs[&id])?).unwrap_or_default(),
            architecture,
        ) {
            return Err(lacks_platform());
        }
        for (index, layer) in own.layers.iter().enumerate() {
            let report = |so_far: &str| {
                report(&format!("layer {} of {}: {so_far}", index + 1, own.layers.len()))
            };
            let digest = layer.digest.parse()?;
            let path = self.blob(&digest, cache, &report).await?;
            blobs.insert(digest, path);
        }
        Ok(Pulled { name: image.clone(), id, manifests, blobs })
    }

    async fn blob(
        &self,
        sha256: &Checksum,
        cache: &Cache,
        report: Report<'_>,
    ) -> Result<PathBuf, Problem> {
        let digest = format!("sha256:{sha256}");
        let open = async |offset| {
            let reply = self
                .client
                .pull_blob_stream_partial(&self.at(&digest), digest.as_str(), offset, None)
                .await;
            let (is_resumed, body) = match reply.map_err(|error| explain(&self.host, &error))? {
                BlobResponse::Full(body) => (false, body),
                BlobResponse::Partial(body) => (true, body),
            };
            Ok(Body {
                is_resumed,
                length: body.content_length,
                chunks: body.stream.map_ok(Vec::from).boxed(),
            })
        };
        cache.fill(&format!("the blob {digest} of {}", self.host), sha256, report, open).await
    }
}

/// An index's entry and an image's configuration name their platform alike.
fn is_for(platform: &Value, architecture: Architecture) -> bool {
    platform["os"] == "linux" && platform["architecture"] == architecture.name()
}

fn explain(host: &str, error: &OciDistributionError) -> Problem {
    match error {
        OciDistributionError::UnauthorizedError { .. }
        | OciDistributionError::AuthenticationFailure(_) => problem!(
            CredentialRejected,
            "{host} does not allow the pull"
        )
        .next(format!(
            "check the image's name; then give credentials in registries, or: docker login {host}"
        )),
        OciDistributionError::DigestError(error) => problem!(ChecksumMismatch, "{host}: {error}"),
        OciDistributionError::RegistryError { envelope, .. } => {
            let said = Vec::from_iter(envelope.errors.iter().map(|it| it.message.as_str()));
            problem!(DownloadFailed, "{host}: {}", said.join("; "))
                .next("check the image's name and tag")
        }
        _ => problem!(DownloadFailed, "{host}: {}", root_cause(error))
            .next("check HTTPS_PROXY; give a mirror or a private CA in registries"),
    }
}

impl Pulled {
    pub fn write_archive(&self, out: &mut dyn Write) -> io::Result<()> {
        let top = &self.manifests[0];
        let index = json!({"schemaVersion": 2, "manifests": [{
            "mediaType": top.parsed.content_type(),
            "digest": format!("sha256:{}", Checksum::of(&top.bytes)),
            "size": top.bytes.len(),
            "annotations": {"io.containerd.image.name": self.name},
        }]});
        let blob = |sha256: &Checksum| format!("blobs/sha256/{sha256}");
        let layout =
            [("oci-layout", json!({"imageLayoutVersion": "1.0.0"})), ("index.json", index)];
        let layout = layout.map(|(name, value)| (name.to_owned(), value.to_string().into_bytes()));
        let manifests =
            self.manifests.iter().map(|it| (blob(&Checksum::of(&it.bytes)), it.bytes.clone()));
        let mut archive = tar::Builder::new(out);
        for (name, bytes) in layout.into_iter().chain(manifests) {
            archive.append_data(&mut header(bytes.len() as u64), name, &bytes[..])?;
        }
        for (sha256, path) in &self.blobs {
            let file = File::open(path)?;
            archive.append_data(&mut header(file.metadata()?.len()), blob(sha256), file)?;
        }
        archive.finish()
    }
}
