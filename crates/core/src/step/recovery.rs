//! Steps.

use super::Summary;

#[derive(Clone, Debug, PartialEq)]
pub enum RecoveryStep {}

impl RecoveryStep {
    pub(super) fn summary(&self) -> Summary {
        match *self {}
    }
}
