//! The result of `certs check-expiration`, in kubeadm's tables and schema.

use std::collections::BTreeMap;
use std::path::Path;

use jiff::Timestamp;
use kubetide_core::facts::Pair;
use kubetide_core::planner::certs::renew::{Inventory, Renewable};
use kubetide_core::render::certs::Authority;
use kubetide_core::{Code, Fact, Problem};
use serde_json::{Value, json};

use super::report::aligned;
use super::structured::API_VERSION;

pub struct Report {
    certificates: Vec<Row>,
    authorities: Vec<Row>,
    /// Apart from the rest, so that what reads those finds only what kubeadm has.
    kubelets: Option<Row>,
}

struct Row {
    name: &'static str,
    /// Unset for a CA.
    ca_name: Option<&'static str>,
    /// Unset if the file is missing.
    expiry: Option<Expiry>,
}

#[derive(Clone, Copy)]
struct Expiry {
    date: Timestamp,
    seconds_left: i64,
    is_external: bool,
}

impl Report {
    pub fn new(
        inventory: &Inventory,
        leaves: &[Renewable],
        kubelets: Option<Renewable>,
        now: Timestamp,
    ) -> Result<Self, Problem> {
        let expiry = |found: &Fact<Pair>, path: &Path, authority| match found {
            Fact::Unknown(reason) => {
                Err(Problem::new(Code::InvalidFile, reason).of(path.display()))
            }
            _ => Ok(found.known().map(|pair| Expiry {
                date: pair.certificate.not_after,
                seconds_left: now.duration_until(pair.certificate.not_after).as_secs(),
                is_external: inventory.is_external(authority),
            })),
        };
        let leaf = |which: Renewable| {
            let expiry = expiry(inventory.leaf(which), &inventory.path_of(which), which.authority);
            let ca_name = Some(name_of(which.authority));
            expiry.map(|expiry| Row { name: which.name, ca_name, expiry })
        };
        let authority = |(name, ca): (&'static str, Authority)| {
            let expiry = expiry(inventory.authority(ca), &inventory.files_of(ca).certificate, ca);
            expiry.map(|expiry| Row { name, ca_name: None, expiry })
        };
        let signers =
            BTreeMap::from_iter(leaves.iter().map(|it| (name_of(it.authority), it.authority)));
        Ok(Self {
            certificates: leaves.iter().copied().map(leaf).collect::<Result<_, _>>()?,
            authorities: signers.into_iter().map(authority).collect::<Result<_, _>>()?,
            kubelets: kubelets.map(leaf).transpose()?,
        })
    }

    pub fn document(&self) -> Value {
        let mut document = json!({
            "kind": "CertificateExpirationInfo",
            "apiVersion": API_VERSION,
            "certificates": Value::from_iter(self.certificates.iter().map(Row::document)),
            "certificateAuthorities": Value::from_iter(self.authorities.iter().map(Row::document)),
        });
        if let Some(row) = &self.kubelets {
            document["kubeletCertificate"] = row.document();
        }
        document
    }

    pub fn text(&self) -> String {
        const CA: &str = "CERTIFICATE AUTHORITY";
        let tables = [
            ("CERTIFICATE", Some(CA), self.certificates.as_slice()),
            (CA, None, self.authorities.as_slice()),
            ("KUBELET CERTIFICATE", Some(CA), self.kubelets.as_slice()),
        ];
        let tables = tables.into_iter().filter(|(.., rows)| !rows.is_empty());
        let tables = tables.map(|(title, ca_column, rows)| {
            let heading = [title, "EXPIRES", "RESIDUAL TIME"].into_iter().chain(ca_column);
            let heading = heading.chain(["EXTERNALLY MANAGED"]).map(String::from).collect();
            let rows = Vec::from_iter([heading].into_iter().chain(rows.iter().map(Row::cells)));
            // Unlike our own tables it keeps the spaces at the ends of lines, as kubeadm's does.
            String::from_iter(aligned(&rows, "   ").map(|line| line + "\n"))
        });
        Vec::from_iter(tables).join("\n")
    }
}

impl Row {
    fn document(&self) -> Value {
        let mut document = json!({
            "name": self.name,
            "expirationDate": self.expiry.map(|it| it.date),
            "residualTime": self.expiry.map_or(0, |it| it.seconds_left),
            "externallyManaged": self.expiry.is_some_and(|it| it.is_external),
            "missing": self.expiry.is_none(),
        });
        if let Some(name) = self.ca_name.filter(|_| self.expiry.is_some()) {
            document["caName"] = name.into();
        }
        document
    }

    fn cells(&self) -> Vec<String> {
        let Some(Expiry { date, seconds_left, is_external }) = self.expiry else {
            let blanks = vec![String::new(); 3 + usize::from(self.ca_name.is_some())];
            return [vec![format!("!MISSING! {}", self.name)], blanks].concat();
        };
        let date = date.strftime("%b %d, %Y %H:%M UTC").to_string();
        let external = format!("{:8}", if is_external { "yes" } else { "no" });
        let cells = [self.name.into(), date, roughly(seconds_left)].into_iter();
        cells.chain(self.ca_name.map(String::from)).chain([external]).collect()
    }
}

fn name_of(authority: Authority) -> &'static str {
    if authority == Authority::Cluster { "ca" } else { authority.common_name() }
}

/// In its largest unit, rounded down.
fn roughly(seconds: i64) -> String {
    const UNITS: [(i64, char); 4] = [(365 * 86_400, 'y'), (86_400, 'd'), (3600, 'h'), (60, 'm')];
    match UNITS.iter().find(|(size, _)| seconds >= *size) {
        Some((size, unit)) => format!("{}{unit}", seconds / size),
        None if seconds < -1 => "<invalid>".into(),
        None => format!("{}s", seconds.max(0)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_has_one_unit() {
        let shown = [-2, -1, 59, 60, 86_399, 364 * 86_400 + 86_399, 3650 * 86_400 - 1].map(roughly);
        assert_eq!(shown, ["<invalid>", "0s", "59s", "1m", "23h", "364d", "9y"]);
    }
}
