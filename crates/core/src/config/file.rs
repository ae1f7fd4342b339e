//! A configuration file: its documents, sorted by kind and checked against their schemas.

use std::collections::BTreeMap;

use super::document::{ApiVersion, Document};
use super::schema::{self, Shape, UnknownFields};
use crate::codec::text::keywords;
use crate::codec::yaml;
use crate::kube::token::TokenSpec;
use crate::{Problem, problem};

pub(super) const KUBELET_API: &str = "kubelet.config.k8s.io/v1beta1";
pub(super) const PROXY_API: &str = "kubeproxy.config.k8s.io/v1alpha1";
pub(crate) const OWN_API: &str = "kubetide.dev/v1alpha1";

keywords!(Kind {
    Init = "InitConfiguration",
    Cluster = "ClusterConfiguration",
    Join = "JoinConfiguration",
    Reset = "ResetConfiguration",
    Upgrade = "UpgradeConfiguration",
    Kubelet = "KubeletConfiguration",
    KubeProxy = "KubeProxyConfiguration",
    /// kubetide's own.
    Own = "Cluster",
});

impl Kind {
    pub(super) fn shape(self) -> Shape {
        match self {
            Self::Init => schema::INIT,
            Self::Cluster => schema::CLUSTER,
            Self::Join => schema::JOIN,
            Self::Reset => schema::RESET,
            Self::Own => schema::OWN,
            Self::Upgrade => super::upgrade::SHAPE,
            Self::Kubelet | Self::KubeProxy => Shape::Any,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConfigFile {
    pub(super) origin: String,
    pub(super) documents: BTreeMap<Kind, Document>,
    unknown_fields: Vec<String>,
    /// Documents of kinds that no command reads, each with a line that says so.
    pub(super) foreign: Vec<String>,
    warnings: Vec<String>,
}

impl ConfigFile {
    /// `origin` names the file in messages.
    pub fn parse(origin: &str, bytes: &[u8]) -> Result<Self, Problem> {
        let (file, typos) = Self::parse_with_typos(origin, bytes)?;
        let mut typos = typos.into_iter();
        match typos.next() {
            Some(first) => Err(first.details(typos.map(|typo| typo.summary))),
            None => Ok(file),
        }
    }

    /// Like `parse`, but duplicate keys and misspelt fields only warn, as they do in kubeadm.
    pub fn parse_leniently(origin: &str, bytes: &[u8]) -> Result<Self, Problem> {
        let (mut file, typos) = Self::parse_with_typos(origin, bytes)?;
        file.unknown_fields.extend(typos.into_iter().map(|typo| typo.summary));
        Ok(file)
    }

    fn parse_with_typos(origin: &str, bytes: &[u8]) -> Result<(Self, Vec<Problem>), Problem> {
        let stream = yaml::parse_stream(origin, bytes)?;
        let mut file = Self { origin: origin.to_owned(), ..Self::default() };
        // One inside an anchor that is merged shows only in the stream.
        let is_placed = stream.documents.iter().any(|it| !it.duplicate_keys.is_empty());
        let mut typos = Vec::from_iter(stream.duplicate_key.filter(|_| !is_placed));
        for mut document in stream.documents {
            let duplicates = std::mem::take(&mut document.duplicate_keys);
            typos.extend(file.add(Document::from_yaml(origin, document), duplicates)?);
        }
        if file.documents.values().any(|document| document.api_version == ApiVersion::V1beta3) {
            let way_forward = "kubetide config migrate rewrites it";
            file.warnings
                .push(format!("{origin}: {} is deprecated; {way_forward}", ApiVersion::V1beta3));
        }
        Ok((file, typos))
    }

    /// Returns the document's duplicate keys and misspelt fields.
    fn add(
        &mut self,
        mut document: Document,
        duplicates: Vec<Problem>,
    ) -> Result<Vec<Problem>, Problem> {
        let Some((kind, api_version)) = identify(&document)? else {
            let kind = document.root().get("kind");
            self.foreign.push(kind.problem(format!("ignoring {}", kind.value)).summary);
            return Ok(duplicates);
        };
        if self.documents.contains_key(&kind) {
            return Err(document.root().problem(format!("a second {}", kind.name())));
        }
        document.api_version = api_version;
        let mut strays = UnknownFields::default();
        schema::check(&document.root(), kind.shape(), &mut strays)?;
        // A field of the other API version must not take effect after a warning says it is unknown.
        for (parent, key) in &strays.places {
            if let Some(parent) = document.value.pointer_mut(parent).and_then(|p| p.as_object_mut())
            {
                parent.remove(key);
            }
        }
        self.unknown_fields.extend(strays.unknown.into_iter().map(|problem| problem.summary));
        self.documents.insert(kind, document);
        if matches!(kind, Kind::Kubelet | Kind::KubeProxy) {
            self.warnings.extend(duplicates.into_iter().map(|problem| problem.summary));
            return Ok(Vec::new());
        }
        Ok([duplicates, strays.near_misses].concat())
    }

    /// One line for each field that is ignored because kubeadm does not have it.
    pub fn unknown_fields(&self) -> &[String] {
        &self.unknown_fields
    }

    /// The tokens of the InitConfiguration, or one default token.
    pub fn bootstrap_tokens(&self) -> Result<Vec<TokenSpec>, Problem> {
        self.require(&[Kind::Init, Kind::Cluster])?;
        super::init::read_tokens(&self.document(Kind::Init).root().get("bootstrapTokens"))
    }

    pub fn require_own(&self) -> Result<(), Problem> {
        self.require(&[Kind::Own])
    }

    /// An absent document is an empty one.
    pub(crate) fn document(&self, kind: Kind) -> Document {
        self.documents.get(&kind).cloned().unwrap_or_default()
    }

    pub(super) fn require(&self, any_of: &[Kind]) -> Result<(), Problem> {
        if any_of.iter().any(|kind| self.documents.contains_key(kind)) {
            return Ok(());
        }
        let names: Vec<_> = any_of.iter().map(|kind| kind.name()).collect();
        Err(problem!(InvalidConfig, "{} has no {}", self.origin, names.join(" or ")))
    }

    /// What to tell the user of a command that reads the `used` kinds.
    pub(super) fn warnings(&self, used: &[Kind]) -> Vec<String> {
        let unused = self.documents.iter().filter(|(kind, _)| !used.contains(kind));
        let unused = unused.map(|(kind, document)| {
            document.root().problem(format!("this command does not read {}", kind.name())).summary
        });
        let mut warnings = [&self.warnings[..], &self.foreign, &self.unknown_fields].concat();
        warnings.extend(unused);
        warnings
    }
}

/// `None` for a kind that no command reads.
fn identify(document: &Document) -> Result<Option<(Kind, ApiVersion)>, Problem> {
    let root = document.root();
    let (version_field, kind_field) = (root.get("apiVersion"), root.get("kind"));
    let (Some(version), Some(name)) = (version_field.text(), kind_field.text()) else {
        return Err(root.problem("a document needs both apiVersion and kind"));
    };
    if version.starts_with("kubetide.dev/") {
        return match (version, name) {
            (OWN_API, "Cluster") => Ok(Some((Kind::Own, ApiVersion::default()))),
            (OWN_API, _) => Err(kind_field.problem("unknown kind; did you mean Cluster?")),
            _ => Err(version_field.problem(format!("this kubetide reads only {OWN_API}"))),
        };
    }
    let of_kubeadm = || Kind::ALL.into_iter().filter(|kind| *kind != Kind::Own);
    let Some(kind) = of_kubeadm().find(|kind| kind.name() == name) else {
        let lower = name.to_ascii_lowercase();
        let is_near = |kind: &Kind| {
            lower.len() < 32 && strsim::osa_distance(&lower, &kind.name().to_ascii_lowercase()) <= 2
        };
        return match of_kubeadm().find(is_near) {
            Some(kind) => Err(kind_field.problem(format!("unknown kind; did you mean {kind}?"))),
            None => Ok(None),
        };
    };
    let wanted = match kind {
        Kind::Kubelet => KUBELET_API,
        Kind::KubeProxy => PROXY_API,
        _ => ApiVersion::V1beta4.name(),
    };
    if version == wanted {
        return Ok(Some((kind, ApiVersion::V1beta4)));
    }
    let in_v1beta3 = matches!(kind, Kind::Init | Kind::Cluster | Kind::Join);
    if in_v1beta3 && version == ApiVersion::V1beta3.name() {
        return Ok(Some((kind, ApiVersion::V1beta3)));
    }
    let problem = version_field.problem(format!("{name} of {version:?} is not supported"));
    let migrator = match version.strip_prefix("kubeadm.k8s.io/") {
        Some("v1alpha1") => "1.11",
        Some("v1alpha2") => "1.12",
        Some("v1alpha3") => "1.14",
        Some("v1beta1") => "1.15",
        Some("v1beta2") => "1.22",
        _ => return Err(problem.next(format!("write it as {wanted}"))),
    };
    Err(problem.next(format!(
        "rewrite it as {wanted}, or with kubeadm {migrator} run: \
         kubeadm config migrate --old-config OLD --new-config NEW"
    )))
}
