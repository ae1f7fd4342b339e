//! Steps.

use super::Summary;

#[derive(Clone, Debug, PartialEq)]
pub enum RenewalStep {}

impl RenewalStep {
    pub(super) fn summary(&self) -> Summary {
        match *self {}
    }
}
