//! Names and addresses that are checked once, when they are parsed.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::str::FromStr;

use sha2::{Digest, Sha256};

use super::version::KubernetesVersion;
use crate::codec::text::{checked_text, serde_as_text};
use crate::{Problem, problem};

/// Whether this is a lower-case RFC 1123 name, as Kubernetes judges one.
pub(crate) fn is_dns_name(text: &str) -> bool {
    let is_label = |label: &str| {
        !label.is_empty()
            && !label.starts_with('-')
            && !label.ends_with('-')
            && label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    text.len() <= 253 && text.split('.').all(is_label)
}

checked_text!(
    /// The name of a Node, in lower case.
    NodeName
);

impl FromStr for NodeName {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let name = text.trim().to_ascii_lowercase();
        if is_dns_name(&name) {
            return Ok(Self(name));
        }
        Err(problem!(Usage, "{text:?} is not a valid node name")
            .detail("a name has letters, digits, '-' and '.', with a letter or digit at each end"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Host {
    Ip(IpAddr),
    Dns(String),
}

impl Host {
    /// The name that is in every API server's certificate, whatever its addresses are.
    pub fn any_api_server() -> Self {
        Self::Dns("kubernetes".into())
    }

    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Ip(address) => address.is_loopback(),
            Self::Dns(name) => name == "localhost",
        }
    }
}

impl FromStr for Host {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let name = text.to_ascii_lowercase();
        match text.parse() {
            Ok(address) => Ok(Self::Ip(address)),
            Err(_) if is_dns_name(&name) => Ok(Self::Dns(name)),
            Err(_) => Err(problem!(Usage, "the host is neither an IP address nor a DNS name")),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Dns(name) => f.pad(name),
        }
    }
}

serde_as_text!(Host);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostPort {
    pub host: Host,
    pub port: u16,
}

impl HostPort {
    pub fn is_local_endpoint(&self) -> bool {
        *self == super::LOCAL_ENDPOINT.into()
    }

    pub fn url(&self) -> String {
        format!("https://{self}")
    }

    /// The server of an `https://` URL, such as a kubeconfig holds.
    pub fn from_url(url: &str) -> Result<Self, Problem> {
        let rest = url.strip_prefix("https://").ok_or_else(|| {
            problem!(InvalidFile, "the server's URL does not start with https://")
        })?;
        Self::with_default_port(rest.trim_end_matches('/'), 443)
    }

    pub fn with_default_port(text: &str, default: u16) -> Result<Self, Problem> {
        let (host, port) = split_host_port(text)?;
        Ok(Self { host, port: port.unwrap_or(default) })
    }
}

/// Errors do not quote the text: on a command line, a token easily lands in an address's place.
pub(crate) fn split_host_port(text: &str) -> Result<(Host, Option<u16>), Problem> {
    if text.contains("://") {
        return Err(problem!(Usage, "an address is written HOST:PORT, with no scheme"));
    }
    if let Ok(address) = text.parse() {
        return Ok((Host::Ip(address), None));
    }
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, Some(port)),
        _ => (text, None),
    };
    let host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(bracketed) => bracketed,
        None if host.contains(':') => {
            return Err(problem!(Usage, "an IPv6 address with a port is written [ADDRESS]:PORT"));
        }
        None => host,
    };
    let port = port.map(|port| {
        let number = port.parse().ok().filter(|&number| number != 0);
        number.ok_or_else(|| problem!(Usage, "the port is not a number from 1 to 65535"))
    });
    Ok((host.parse()?, port.transpose()?))
}

impl FromStr for HostPort {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        match split_host_port(text)? {
            (host, Some(port)) => Ok(Self { host, port }),
            (_, None) => Err(problem!(Usage, "the address has no port; write HOST:PORT")),
        }
    }
}

impl From<SocketAddr> for HostPort {
    fn from(address: SocketAddr) -> Self {
        Self { host: Host::Ip(address.ip()), port: address.port() }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Ip(IpAddr::V6(address)) => write!(f, "[{address}]:{}", self.port),
            host => write!(f, "{host}:{}", self.port),
        }
    }
}

serde_as_text!(HostPort);

checked_text!(
    /// A container runtime's socket, as a `unix://` URL.
    CriSocket
);

const UNIX_SCHEME: &str = "unix://";

impl CriSocket {
    /// `/var/run` is `/run`.
    pub fn is_same(&self, other: &Self) -> bool {
        let in_var = |path: &Path| Path::new("/var").join(path.strip_prefix("/").unwrap_or(path));
        let (one, other) = (self.path(), other.path());
        one == other || in_var(one) == other || one == in_var(other)
    }

    /// What kubeadm assumes on a host where it finds no runtime.
    pub fn containerd() -> Self {
        Self(format!("{UNIX_SCHEME}/var/run/containerd/containerd.sock"))
    }

    pub fn cri_o() -> Self {
        Self(format!("{UNIX_SCHEME}/var/run/crio/crio.sock"))
    }

    /// Where containerd, CRI-O and cri-dockerd listen by default.
    pub fn well_known() -> [Self; 3] {
        [Self::containerd(), Self::cri_o(), Self(format!("{UNIX_SCHEME}/var/run/cri-dockerd.sock"))]
    }

    pub fn path(&self) -> &Path {
        Path::new(&self.0[UNIX_SCHEME.len()..])
    }
}

impl FromStr for CriSocket {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let path = text.strip_prefix(UNIX_SCHEME).unwrap_or(text);
        if path.starts_with('/') && !path.contains(char::is_control) {
            return Ok(Self(format!("{UNIX_SCHEME}{path}")));
        }
        Err(problem!(Usage, "{text:?} is not a CRI socket such as {}", Self::containerd()))
    }
}

checked_text!(
    /// A container image's full name.
    ImageRef
);

impl ImageRef {
    /// From parts that the configuration has already checked.
    pub(crate) fn from_parts(repository: &str, name: &str, tag: &str) -> Self {
        Self(format!("{repository}/{name}:{tag}"))
    }

    pub fn tag(&self) -> Option<&str> {
        let name = self.0.split('@').next()?.rsplit('/').next()?;
        name.split_once(':').map(|(_, tag)| tag)
    }

    /// As a runtime names it: `nginx` is `docker.io/library/nginx:latest`.
    #[must_use]
    pub fn in_full(&self) -> Self {
        let registry = match self.0.split_once('/') {
            Some((first, _)) if first.contains(['.', ':']) || first == "localhost" => "",
            Some(_) => "docker.io/",
            None => "docker.io/library/",
        };
        let tag = if self.tag().is_none() && self.digest().is_none() { ":latest" } else { "" };
        let name = format!("{registry}{self}{tag}");
        Self(match name.strip_prefix("docker.io/").filter(|rest| !rest.contains('/')) {
            Some(official) => format!("docker.io/library/{official}"),
            None => name,
        })
    }

    pub fn digest(&self) -> Option<&str> {
        self.0.split_once('@').map(|(_, digest)| digest)
    }

    /// What a runtime looks it up by: with a digest, the tag does not count.
    #[must_use]
    pub fn as_stored(&self) -> Self {
        let full = self.in_full();
        self.digest().map_or(full.clone(), |digest| Self(format!("{}@{digest}", full.repository())))
    }

    /// Without its tag and digest.
    pub fn repository(&self) -> &str {
        let name = self.0.split('@').next().unwrap_or_default();
        self.tag().and_then(|tag| name.strip_suffix(tag)?.strip_suffix(':')).unwrap_or(name)
    }

    /// Another release, with its tag spelt like this one: registry.k8s.io has `3.5.26-0` where
    /// etcd's own repositories have `v3.5.26`.
    #[must_use]
    pub fn with_version(&self, version: &KubernetesVersion) -> Self {
        let (own, numbers) = (self.tag().unwrap_or_default(), version.release().to_string());
        let numbers = if own.starts_with('v') { &numbers } else { numbers.trim_start_matches('v') };
        let has_revision = own.split_once('-').is_some_and(|(_, rest)| rest.parse::<u32>().is_ok());
        Self(format!("{}:{numbers}{}", self.repository(), if has_revision { "-0" } else { "" }))
    }

    /// A tag has `_` where a version has `+`.
    pub fn version(&self) -> Option<KubernetesVersion> {
        self.tag()?.replace('_', "+").parse().ok()
    }
}

impl FromStr for ImageRef {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c);
        if text.is_empty() || text.contains("//") || !text.chars().all(allowed) {
            return Err(problem!(Usage, "{text:?} cannot be part of an image's name"));
        }
        Ok(Self(text.to_owned()))
    }
}

checked_text!(
    /// The hash of a CA's public key, by which a joining host recognises its cluster.
    CaPin
);

impl CaPin {
    pub fn from_spki_der(der: &[u8]) -> Self {
        Self(format!("sha256:{}", hex::encode(Sha256::digest(der))))
    }
}

impl FromStr for CaPin {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let pin = text.to_ascii_lowercase();
        match pin.strip_prefix("sha256:").map(hex::decode) {
            Some(Ok(digest)) if digest.len() == 32 => Ok(Self(pin)),
            _ => Err(problem!(Usage, "a CA certificate hash is 'sha256:' and 64 hex digits")
                .next("on a control plane, run: kubetide token create --print-join-command")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown<T: FromStr + fmt::Display>(text: &str) -> Option<String> {
        text.parse::<T>().ok().map(|value| value.to_string())
    }

    #[test]
    fn addresses() {
        for good in ["10.0.0.1:6443", "[fd00::1]:443", "api.example.com:1"] {
            assert_eq!(shown::<HostPort>(good).as_deref(), Some(good));
        }
        for bad in ["", "a", "a:0", "a:65536", "fd00::1", "fd00::x:1", "https://a:1", "a b:1"] {
            assert_eq!(shown::<HostPort>(bad), None, "{bad}");
        }
        assert_eq!(HostPort::from_url("https://[::1]/").unwrap().url(), "https://[::1]:443");
    }

    #[test]
    fn names_are_normalised_or_refused() {
        assert_eq!(shown::<NodeName>("CP-1.Example").as_deref(), Some("cp-1.example"));
        for bad in ["", "a_b", "-a", "a..b", "../a"] {
            assert_eq!(shown::<NodeName>(bad), None, "{bad}");
        }
        assert_eq!(shown::<CriSocket>("/run/a.sock").as_deref(), Some("unix:///run/a.sock"));
        assert_eq!(shown::<CriSocket>("tcp://a:1"), None);
        let pin = CaPin::from_spki_der(b"key");
        assert_eq!(pin.as_str().to_uppercase().parse(), Ok(pin));
        assert_eq!(shown::<CaPin>("sha256:abcd"), None);
        assert_eq!("r:5000/etcd:3.6@sha256:1".parse::<ImageRef>().unwrap().tag(), Some("3.6"));
    }
}
