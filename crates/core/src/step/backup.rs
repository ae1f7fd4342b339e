//! Steps.

use super::Summary;

#[derive(Clone, Debug, PartialEq)]
pub enum BackupStep {}

impl BackupStep {
    pub(super) fn summary(&self) -> Summary {
        match *self {}
    }
}
