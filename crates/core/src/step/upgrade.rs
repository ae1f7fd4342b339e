//! Steps.

use super::Summary;

#[derive(Clone, Debug, PartialEq)]
pub enum UpgradeStep {}

impl UpgradeStep {
    pub(super) fn summary(&self) -> Summary {
        match *self {}
    }
}
