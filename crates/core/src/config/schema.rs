//! The fields of kubeadm's documents, and the check of a document against them.

use serde_json::Value;

use super::document::{ApiVersion, Field};
use crate::Problem;

#[derive(Clone, Copy)]
pub(super) enum Shape {
    Text,
    Bool,
    Integer,
    /// Passed on as it is.
    Any,
    List(&'static Shape),
    Map(&'static Shape),
    Object(&'static [(&'static str, Shape)]),
    /// Either text, or a mapping of this shape.
    TextOr(&'static Shape),
    /// A map in v1beta3, a list of names and values in v1beta4.
    Args,
    Only(ApiVersion, &'static Shape),
    /// Text, of which the reader accepts only these.
    Words(&'static [&'static str]),
    /// With a line for editors to show.
    About(&'static str, &'static Shape),
}

use ApiVersion::{V1beta3, V1beta4};
use Shape::{About, Any, Args, Bool, Integer, List, Map, Object, Only, Text, TextOr, Words};

const TEXTS: Shape = List(&Text);
pub(super) const ARG_LIST: Shape = List(&Object(&[("name", Text), ("value", Text)]));
const ENVS: Shape =
    Only(V1beta4, &List(&Object(&[("name", Text), ("value", Text), ("valueFrom", Map(&Any))])));
const VOLUMES: Shape = List(&Object(&[
    ("name", Text),
    ("hostPath", Text),
    ("mountPath", Text),
    ("readOnly", Bool),
    ("pathType", Text),
]));
const COMPONENT: Shape =
    Object(&[("extraArgs", Args), ("extraEnvs", ENVS), ("extraVolumes", VOLUMES)]);
const API_ENDPOINT: Shape = Object(&[("advertiseAddress", Text), ("bindPort", Integer)]);
pub(super) const PATCHES: Shape = Object(&[("directory", Text)]);
const TAINT: Shape =
    Object(&[("key", Text), ("value", Text), ("effect", Text), ("timeAdded", Text)]);
const NODE: Shape = Object(&[
    ("name", Text),
    ("criSocket", Text),
    ("taints", List(&TAINT)),
    ("kubeletExtraArgs", Args),
    ("ignorePreflightErrors", TEXTS),
    ("imagePullPolicy", Text),
    ("imagePullSerial", Only(V1beta4, &Bool)),
]);
pub(super) const TIMEOUTS: Shape = Object(&[
    ("controlPlaneComponentHealthCheck", Text),
    ("kubeletHealthCheck", Text),
    ("kubernetesAPICall", Text),
    ("etcdAPICall", Text),
    ("tlsBootstrap", Text),
    ("discovery", Text),
    ("upgradeManifests", Text),
]);
const TOKEN: Shape = Object(&[
    ("token", Text),
    ("description", Text),
    ("ttl", Text),
    ("expires", Text),
    ("usages", TEXTS),
    ("groups", TEXTS),
]);

pub(super) const INIT: Shape = Object(&[
    ("apiVersion", Text),
    ("kind", Text),
    ("bootstrapTokens", List(&TOKEN)),
    ("dryRun", Only(V1beta4, &Bool)),
    ("nodeRegistration", NODE),
    ("localAPIEndpoint", API_ENDPOINT),
    ("certificateKey", Text),
    ("skipPhases", TEXTS),
    ("patches", PATCHES),
    ("timeouts", Only(V1beta4, &TIMEOUTS)),
]);

const LOCAL_ETCD: Shape = Object(&[
    ("imageRepository", Text),
    ("imageTag", Text),
    ("dataDir", Text),
    ("extraArgs", Args),
    ("extraEnvs", ENVS),
    ("serverCertSANs", TEXTS),
    ("peerCertSANs", TEXTS),
]);
const EXTERNAL_ETCD: Shape = Object(&[
    ("endpoints", TEXTS),
    ("httpEndpoints", Only(V1beta4, &TEXTS)),
    ("caFile", Text),
    ("certFile", Text),
    ("keyFile", Text),
]);
const API_SERVER: Shape = Object(&[
    ("extraArgs", Args),
    ("extraEnvs", ENVS),
    ("extraVolumes", VOLUMES),
    ("certSANs", TEXTS),
    ("timeoutForControlPlane", Only(V1beta3, &Text)),
]);
const DNS: Shape =
    Object(&[("imageRepository", Text), ("imageTag", Text), ("disabled", Only(V1beta4, &Bool))]);

pub(super) const CLUSTER: Shape = Object(&[
    ("apiVersion", Text),
    ("kind", Text),
    ("etcd", Object(&[("local", LOCAL_ETCD), ("external", EXTERNAL_ETCD)])),
    ("networking", Object(&[("serviceSubnet", Text), ("podSubnet", Text), ("dnsDomain", Text)])),
    ("kubernetesVersion", Text),
    ("controlPlaneEndpoint", Text),
    ("apiServer", API_SERVER),
    ("controllerManager", COMPONENT),
    ("scheduler", COMPONENT),
    ("dns", DNS),
    ("proxy", Only(V1beta4, &Object(&[("disabled", Bool)]))),
    ("certificatesDir", Text),
    ("imageRepository", Text),
    ("featureGates", Map(&Bool)),
    ("clusterName", Text),
    ("encryptionAlgorithm", Only(V1beta4, &Text)),
    ("certificateValidityPeriod", Only(V1beta4, &Text)),
    ("caCertificateValidityPeriod", Only(V1beta4, &Text)),
]);

const TOKEN_DISCOVERY: Shape = Object(&[
    ("token", Text),
    ("apiServerEndpoint", Text),
    ("caCertHashes", TEXTS),
    ("unsafeSkipCAVerification", Bool),
]);
const DISCOVERY: Shape = Object(&[
    ("bootstrapToken", TOKEN_DISCOVERY),
    ("file", Object(&[("kubeConfigPath", Text)])),
    ("tlsBootstrapToken", Text),
    ("timeout", Only(V1beta3, &Text)),
]);

pub(super) const JOIN: Shape = Object(&[
    ("apiVersion", Text),
    ("kind", Text),
    ("dryRun", Only(V1beta4, &Bool)),
    ("nodeRegistration", NODE),
    ("caCertPath", Text),
    ("discovery", DISCOVERY),
    ("controlPlane", Object(&[("localAPIEndpoint", API_ENDPOINT), ("certificateKey", Text)])),
    ("skipPhases", TEXTS),
    ("patches", PATCHES),
    ("timeouts", Only(V1beta4, &TIMEOUTS)),
]);

pub(super) const RESET: Shape = Object(&[
    ("apiVersion", Text),
    ("kind", Text),
    ("cleanupTmpDir", Bool),
    ("certificatesDir", Text),
    ("criSocket", Text),
    ("dryRun", Bool),
    ("force", Bool),
    ("ignorePreflightErrors", TEXTS),
    ("skipPhases", TEXTS),
    ("unmountFlags", TEXTS),
    ("timeouts", TIMEOUTS),
]);

const FLOATING_ADDRESS: Shape = Object(&[
    (
        "address",
        About(
            "The floating address (VIP): an unused IP that moves between the control planes.",
            &Text,
        ),
    ),
    (
        "mode",
        About(
            "Announced on the hosts' subnet, or routed by a provider.",
            &Words(&["announce", "routed"]),
        ),
    ),
    ("interface", About("The interface on which to announce it.", &Text)),
    (
        "hook",
        About(
            "An executable on each control plane that tells the provider to route it there.",
            &Text,
        ),
    ),
    ("leaseDuration", About("How long a failover takes, such as 3.4s.", &Text)),
]);
const SSH: Shape = Object(&[
    ("user", About("A user other than root needs sudo.", &Text)),
    ("port", Integer),
    ("identityFile", About("The private key, relative to this file.", &Text)),
    ("knownHostsFile", About("The hosts' keys, relative to this file.", &Text)),
]);
const HOST: Shape = Object(&[
    ("name", About("The Node's name.", &Text)),
    ("address", About("The IP address at which ssh and the other nodes reach it.", &Text)),
    ("role", Words(&["control-plane", "worker"])),
    ("labels", About("For the Node. null deletes one.", &Map(&Text))),
    ("taints", List(&TAINT)),
    ("kubeletExtraArgs", ARG_LIST),
    ("ssh", About("Overrides the file's ssh settings.", &SSH)),
]);

const FILE: Shape = Object(&[
    ("source", About("Relative to this file.", &Text)),
    ("path", About("Where the hosts get it.", &Text)),
    ("mode", About("In quotes. The default is 0600.", &Text)),
    ("hosts", About("Names and roles. The default is control-plane.", &TEXTS)),
]);
const REGISTRY: Shape = Object(&[
    ("name", About("As in an image's name, such as docker.io.", &Text)),
    ("mirrors", About("URLs to try first.", &TEXTS)),
    ("caFile", About("The CA of this registry, relative to this file.", &Text)),
    ("username", Text),
    ("passwordFile", About("Relative to this file.", &Text)),
    ("passwordVariable", About("An environment variable on the workstation.", &Text)),
]);
const MANIFEST: Shape = Object(&[
    ("url", Text),
    ("sha256", About("Of what the URL serves.", &Text)),
    ("chart", About("A Helm chart's name.", &Text)),
    ("repo", About("Its repository: an https:// or oci:// URL.", &Text)),
    ("version", Text),
    ("namespace", Text),
    ("values", Map(&Any)),
]);

const MAINTENANCE: Shape = Object(&[
    ("certificates", About("Renew them at two thirds of their life.", &Bool)),
    ("servingRequests", About("Approve kubelets' requests for serving certificates.", &Bool)),
    ("backup", About("Take the backups that `backup` describes.", &Bool)),
    ("defragment", About("Defragment etcd when it pays.", &Bool)),
    ("window", About("When to restart, in UTC, such as Sat,Sun 02:00-04:00.", &Text)),
]);
const BACKUP: Shape = Object(&[
    ("to", About("A directory on the control planes, or s3://BUCKET/PATH.", &Text)),
    ("recipients", About("age or SSH public keys to encrypt for.", &TEXTS)),
    ("allowUnencrypted", About("Let archives leave the host without recipients.", &Bool)),
    ("every", About("Such as 24h.", &Text)),
    ("keep", About("How many of the newest to keep.", &Integer)),
    ("keepFor", About("Also keep those younger than this, such as 720h.", &Text)),
    ("endpoint", About("The URL of an S3 server other than Amazon's.", &Text)),
    ("region", Text),
    ("caFile", About("The CA of that server, relative to this file.", &Text)),
    ("credentialsFile", About("One key, as in ~/.aws/credentials, relative to this file.", &Text)),
]);

pub(super) const OWN: Shape = Object(&[
    ("apiVersion", Text),
    ("kind", Text),
    ("floatingAddress", FLOATING_ADDRESS),
    (
        "localEndpoint",
        About("Each node reaches the API through a balancer on its loopback.", &Bool),
    ),
    ("removeDeadAfter", About("Remove a control plane that is dead this long; 0 is never.", &Text)),
    ("maintenance", About("What the timer does. Each duty is on by default.", &MAINTENANCE)),
    ("backup", BACKUP),
    ("ssh", About("What is left out comes from ssh's own configuration.", &SSH)),
    ("hosts", List(&HOST)),
    ("files", About("Text files for the hosts, such as an audit policy.", &List(&FILE))),
    ("encryptSecrets", About("Encrypt Secrets in etcd, with a generated key.", &Bool)),
    ("bundle", About("The file of `kubetide bundle create`, relative to this file.", &Text)),
    (
        "mirror",
        About("A URL that stands in for github.com and dl.k8s.io: MIRROR/HOST/PATH.", &Text),
    ),
    ("registries", About("For the runtime that kubetide installs.", &List(&REGISTRY))),
    ("images", About("More images for the bundle, such as those that an operator starts.", &TEXTS)),
    (
        "manifests",
        About("Objects to apply: files, URLs or Helm charts.", &List(&TextOr(&MANIFEST))),
    ),
    (
        "installKubelet",
        About(
            "A script, relative to this file, that installs the kubelet of $KUBERNETES_VERSION.",
            &Text,
        ),
    ),
]);

/// Fields that the schema lacks.
#[derive(Default)]
pub(super) struct UnknownFields {
    /// Those that were almost certainly meant as a known field.
    pub near_misses: Vec<Problem>,
    pub unknown: Vec<Problem>,
    /// Both kinds, as JSON pointers to the parent and the key there.
    pub places: Vec<(String, String)>,
}

/// Fails on a value of the wrong type, which it never quotes.
pub(super) fn check(
    field: &Field,
    shape: Shape,
    strays: &mut UnknownFields,
) -> Result<(), Problem> {
    let expected = match (shape, field.value) {
        (_, Value::Null) | (Any, _) | (Text, Value::String(_)) | (Bool, Value::Bool(_)) => {
            return Ok(());
        }
        (Integer, number) if number.is_i64() => return Ok(()),
        (TextOr(inner), Value::Object(_)) => return check(field, *inner, strays),
        (Words(_) | TextOr(_), _) => return check(field, Text, strays),
        (Only(_, inner) | About(_, inner), _) => return check(field, *inner, strays),
        (Args, _) if field.api_version() == V1beta3 => return check(field, Map(&Text), strays),
        (Args, Value::Array(_)) => return check(field, ARG_LIST, strays),
        (List(item), Value::Array(_)) => {
            return field.items().iter().try_for_each(|field| check(field, *item, strays));
        }
        (Map(item), Value::Object(_)) => {
            return field.entries().iter().try_for_each(|(_, field)| check(field, *item, strays));
        }
        (Object(known), Value::Object(_)) => return check_object(field, known, strays),
        (Text, Value::Array(_) | Value::Object(_)) => "text",
        (Text, _) => "text: put the value in quotes",
        (Bool, _) => "true or false, without quotes",
        (Integer, _) => "a whole number, without quotes",
        (Args, _) => "a list of {name, value} in v1beta4",
        (List(_), _) => "a list",
        (Map(_) | Object(_), _) => "a mapping",
    };
    Err(field.problem(format!("must be {expected}")))
}

fn check_object(
    object: &Field,
    known: &[(&str, Shape)],
    strays: &mut UnknownFields,
) -> Result<(), Problem> {
    for (key, field) in object.entries() {
        match known.iter().find(|(name, _)| *name == key) {
            Some((_, Only(version, _))) if *version != object.api_version() => {
                strays.unknown.push(field.problem(format!("exists only in {version}")));
            }
            Some((_, shape)) => {
                check(&field, *shape, strays)?;
                continue;
            }
            None => match nearest(key, known.iter().map(|(name, _)| *name)) {
                Some(name) => strays
                    .near_misses
                    .push(field.problem(format!("unknown field; did you mean {name}?"))),
                None => strays.unknown.push(field.problem("unknown field")),
            },
        }
        strays.places.push((object.pointer.clone(), key.to_owned()));
    }
    Ok(())
}

/// The known field that differs only in case or by a typo: one edit, or two in a long name.
pub(super) fn nearest<'a>(key: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let key = key.to_ascii_lowercase();
    known
        .filter(|name| name.len().abs_diff(key.len()) <= 2)
        .map(|name| (strsim::osa_distance(&key, &name.to_ascii_lowercase()), name))
        .filter(|(distance, name)| *distance <= if name.len() < 8 { 1 } else { 2 })
        .min()
        .map(|(_, name)| name)
}
