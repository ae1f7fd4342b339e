//! Steps on the accounts of a control plane that does not run as root.

use std::path::PathBuf;

use super::{Summary, changes, destroys};
use crate::base::words::list;
use crate::facts::Owner;

#[derive(Clone, Debug, PartialEq)]
pub enum AccountStep {
    /// Each user gets the group of its name, and the further one if it has any.
    Create {
        groups: Vec<&'static str>,
        users: Vec<(&'static str, Option<&'static str>)>,
    },
    /// Changes the owner, recursively.
    Give {
        program: &'static str,
        paths: Vec<(PathBuf, Owner)>,
    },
    Delete {
        users: Vec<&'static str>,
        groups: Vec<&'static str>,
    },
}

impl AccountStep {
    pub(super) fn summary(&self) -> Summary {
        const ACCOUNTS: &str = "the control plane's accounts";
        match self {
            Self::Create { .. } => changes("create-accounts", format!("create {ACCOUNTS}")),
            Self::Give { program, .. } => {
                changes("give-files", format!("give the account of {program} its files"))
            }
            Self::Delete { users, groups } => {
                let names = std::collections::BTreeSet::from_iter(users.iter().chain(groups));
                destroys("delete-accounts", ACCOUNTS, format!("delete {ACCOUNTS}: {}", list(names)))
            }
        }
    }
}
