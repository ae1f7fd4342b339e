//! The fields `maintenance` and `backup` of the `Cluster` document.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::cluster::compact;
use super::cluster_file::read_path;
use super::document::Field;
use super::file::{ConfigFile, Kind, OWN_API};
use super::location::{BucketAccess, BucketServer, Location};
use super::window::Window;
use crate::codec::duration;
use crate::codec::text::{checked_text, keywords};
use crate::kube::paths;
use crate::{Problem, problem};

pub(crate) const FIELDS: [&str; 2] = ["maintenance", "backup"];
const DAILY: Duration = Duration::from_hours(24);
const KEPT: NonZeroUsize = NonZeroUsize::new(7).expect("seven is not zero");
/// The timer runs no more often.
const SHORTEST_INTERVAL: Duration = Duration::from_mins(1);

keywords!(Duty {
    Certificates = "certificates",
    ServingRequests = "servingRequests",
    Backup = "backup",
    Defragment = "defragment",
});

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "Saved", try_from = "Saved")]
pub struct Maintenance {
    pub off: BTreeSet<Duty>,
    pub window: Option<Window>,
    pub backup: BackupSettings,
}

#[derive(Clone, Debug, PartialEq)]
pub struct BackupSettings {
    to: Location,
    pub server: BucketServer,
    pub every: Duration,
    pub keep: NonZeroUsize,
    /// No younger archive is deleted, however many there are.
    pub keep_for: Duration,
    pub recipients: Vec<Recipient>,
    pub allows_unencrypted: bool,
}

checked_text!(
    /// An age or SSH public key.
    Recipient
);

/// The files that a document names for its bucket.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BucketFiles {
    pub ca: Option<PathBuf>,
    pub credentials: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    document: Value,
    access: BucketAccess,
}

impl Default for BackupSettings {
    fn default() -> Self {
        Self {
            to: Location::local(paths::BACKUP_DIR),
            server: BucketServer::default(),
            every: DAILY,
            keep: KEPT,
            keep_for: Duration::ZERO,
            recipients: Vec::new(),
            allows_unencrypted: false,
        }
    }
}

impl BackupSettings {
    pub fn directory(&self) -> Location {
        self.to.clone().served_by(&self.server)
    }
}

impl Maintenance {
    pub fn does(&self, duty: Duty) -> bool {
        !self.off.contains(&duty)
    }

    pub fn may_restart_at(&self, now: jiff::Timestamp) -> bool {
        self.window.as_ref().is_none_or(|window| window.contains(now))
    }

    /// Paths start from `dir`.
    pub fn in_file(file: &ConfigFile, dir: &Path) -> Result<(Self, BucketFiles), Problem> {
        let document = file.document(Kind::Own);
        let backup = document.root().get("backup");
        let path =
            |name| backup.get(name).is_set().then(|| read_path(&backup.get(name), dir)).transpose();
        Ok((
            read(&document.root())?,
            BucketFiles { ca: path("caFile")?, credentials: path("credentialsFile")? },
        ))
    }

    pub fn from_stored(origin: &str, text: &str, access: BucketAccess) -> Result<Self, Problem> {
        let file = ConfigFile::parse_leniently(origin, text.as_bytes())?;
        Ok(read(&file.document(Kind::Own).root())?.with_access(access))
    }

    /// These settings, with whichever of the two fields the file has in place of their own.
    pub fn with_file(&self, file: &ConfigFile) -> Result<Self, Problem> {
        self.with_file_but(file, |_| false)
    }

    /// A field that the file lacks, and that `reverts`, has its default.
    pub(super) fn with_file_but(
        &self,
        file: &ConfigFile,
        reverts: impl Fn(&str) -> bool,
    ) -> Result<Self, Problem> {
        let (mut merged, own) = (file.document(Kind::Own), self.to_document());
        for name in FIELDS {
            if merged.value[name].is_null() && !reverts(name) {
                merged.value[name] = own[name].clone();
            }
        }
        Ok(read(&merged.root())?.with_access(self.backup.server.access.clone()))
    }

    /// What `access` lacks stays as it is.
    #[must_use]
    pub fn with_access(mut self, BucketAccess { ca, key }: BucketAccess) -> Self {
        let own = std::mem::take(&mut self.backup.server.access);
        if self.backup.to.bucket.is_some() {
            self.backup.server.access = BucketAccess { ca: ca.or(own.ca), key: key.or(own.key) };
        }
        self
    }

    /// Only what differs from the defaults, and no secret.
    pub fn to_document(&self) -> Value {
        let (backup, usual) = (&self.backup, BackupSettings::default());
        let duties = self.off.iter().map(|duty| (duty.name(), json!(false)));
        let window = self.window.iter().map(|window| ("window", json!(window.to_string())));
        let backup = compact(json!({
            "to": (backup.to != usual.to).then(|| backup.to.to_string()),
            "endpoint": backup.server.endpoint,
            "region": backup.server.region,
            "every": (backup.every != usual.every).then(|| duration::format(backup.every)),
            "keep": (backup.keep != usual.keep).then_some(backup.keep),
            "keepFor": (backup.keep_for != usual.keep_for).then(|| duration::format(backup.keep_for)),
            "recipients": (!backup.recipients.is_empty()).then_some(&backup.recipients),
            "allowUnencrypted": backup.allows_unencrypted.then_some(true),
        }));
        let mut document = json!({"apiVersion": OWN_API, "kind": Kind::Own.name()});
        for (name, fields) in
            FIELDS.into_iter().zip([Value::from_iter(duties.chain(window)), backup])
        {
            if fields != json!({}) {
                document[name] = fields;
            }
        }
        document
    }
}

fn read(root: &Field) -> Result<Maintenance, Problem> {
    let duties = root.get("maintenance");
    Ok(Maintenance {
        off: Duty::ALL.into_iter().filter(|duty| duties.get(duty.name()).value == false).collect(),
        window: duties.get("window").parse()?,
        backup: read_backup(&root.get("backup"))?,
    })
}

fn read_backup(field: &Field) -> Result<BackupSettings, Problem> {
    let [to, every, keep, endpoint] =
        ["to", "every", "keep", "endpoint"].map(|name| field.get(name));
    let usual = BackupSettings::default();
    let count = |number| {
        usize::try_from(number)
            .ok()
            .and_then(NonZeroUsize::new)
            .ok_or_else(|| keep.problem("must be at least 1"))
    };
    let settings = BackupSettings {
        to: to.parse()?.unwrap_or(usual.to),
        server: BucketServer {
            endpoint: endpoint.parse()?,
            region: field.get("region").text().map(String::from),
            ..usual.server
        },
        every: every.duration()?.unwrap_or(usual.every),
        keep: keep.value.as_i64().map(count).transpose()?.unwrap_or(usual.keep),
        keep_for: field.get("keepFor").duration()?.unwrap_or(usual.keep_for),
        recipients: field.get("recipients").parse_each()?,
        allows_unencrypted: field.get("allowUnencrypted").is_true(),
    };
    every.ensure(
        settings.every >= SHORTEST_INTERVAL,
        "must be at least 1m; to take none, set maintenance.backup to false",
    )?;
    if let Some(path) = settings.to.as_local() {
        to.ensure(
            path.is_absolute(),
            "must be an absolute path on the control planes, or s3://BUCKET/PATH",
        )?;
        let of_bucket =
            ["endpoint", "region", "caFile", "credentialsFile"].map(|name| field.get(name));
        of_bucket
            .iter()
            .try_for_each(|it| it.ensure(!it.is_set(), "needs backup.to to be s3://BUCKET/PATH"))?;
        return Ok(settings);
    }
    let has_login =
        settings.server.endpoint.as_ref().is_some_and(|url| url.expose().contains(['@', '?']));
    endpoint.ensure(!has_login, "cannot hold credentials; use credentialsFile")?;
    if settings.recipients.is_empty() && !settings.allows_unencrypted {
        return Err(to
            .problem("would send the cluster's keys and Secrets off the host unencrypted")
            .next(ENCRYPT));
    }
    Ok(settings)
}

pub const ENCRYPT: &str =
    "list public keys from age-keygen in backup.recipients, or set backup.allowUnencrypted";

impl FromStr for Recipient {
    type Err = Problem;

    /// The text is not quoted: it may be the private key.
    fn from_str(text: &str) -> Result<Self, Problem> {
        match Vec::from_iter(text.split_whitespace())[..] {
            [key] if key.starts_with("age1") => Ok(Self(key.into())),
            [kind @ ("ssh-ed25519" | "ssh-rsa"), key, ..] if !text.trim().contains('\n') => {
                Ok(Self(format!("{kind} {key}")))
            }
            _ => Err(problem!(
                Usage,
                "must be one public key, which starts with age1, ssh-ed25519 or ssh-rsa"
            )),
        }
    }
}

impl From<Maintenance> for Saved {
    fn from(settings: Maintenance) -> Self {
        Self { document: settings.to_document(), access: settings.backup.server.access }
    }
}

impl TryFrom<Saved> for Maintenance {
    type Error = Problem;

    fn try_from(Saved { document, access }: Saved) -> Result<Self, Problem> {
        Self::from_stored("the settings", &document.to_string(), access)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(fields: &str) -> Result<Maintenance, Problem> {
        let file = ConfigFile::parse(
            "c.yaml",
            format!("apiVersion: {OWN_API}\nkind: Cluster\n{fields}").as_bytes(),
        )?;
        Ok(Maintenance::in_file(&file, Path::new(""))?.0)
    }

    #[test]
    fn every_setting_survives_being_stored() {
        let all = settings(
            "maintenance: {defragment: false, backup: true, window: Sun 01:00-03:00}
backup: {to: 's3://ops/k8s', endpoint: 'https://s3.example', region: eu, every: 6h, keep: 3, keepFor: 720h,
  recipients: [age1x, ssh-ed25519 AAAA me@laptop], allowUnencrypted: true}",
        );
        let all = all.unwrap().with_access(BucketAccess { ca: Some("pem".into()), key: None });
        assert_eq!(serde_json::from_value::<Maintenance>(json!(all)).unwrap(), all);
        assert!(all.does(Duty::Backup) && !all.does(Duty::Defragment));
        assert_eq!(settings("").unwrap(), Maintenance::default());
    }

    #[test]
    fn a_setting_that_would_leak_or_do_nothing_is_refused() {
        for (fields, cause) in [
            ("{to: 's3://ops'}", "unencrypted"),
            ("{to: 'gs://ops'}", "absolute path"),
            ("{region: eu}", "needs backup.to"),
            ("{keep: 0}", "at least 1"),
            ("{every: 0s}", "at least 1m"),
            ("{recipients: [AGE-SECRET-KEY-1HUSH]}", "public key"),
        ] {
            let summary = settings(&format!("backup: {fields}")).unwrap_err().summary;
            assert!(
                summary.starts_with("c.yaml:3: backup.")
                    && summary.contains(cause)
                    && !summary.contains("HUSH"),
                "{summary}"
            );
        }
    }
}
