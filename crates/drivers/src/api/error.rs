//! Why a request failed, and what a caller can tell from that.

use std::time::Duration;

use http::StatusCode;
use serde_json::Value;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("cannot use {what}: {reason}")]
    Setup { what: String, reason: String },
    #[error("{server} does not answer: {reason}")]
    Unreachable { server: String, reason: String },
    #[error("{server} answered {request} with {}: {message}", status.as_u16())]
    Rejected {
        server: String,
        request: String,
        status: StatusCode,
        message: String,
        retry_after: Option<Duration>,
    },
    #[error("the reply of {server} is {limit}")]
    Excessive { server: String, limit: String },
    #[error("in the pod {pod}: {reason}")]
    Exec { pod: String, reason: String },
}

impl ApiError {
    pub(super) fn setup(what: &str, reason: impl ToString) -> Self {
        Self::Setup { what: what.to_owned(), reason: reason.to_string() }
    }

    pub fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Rejected { status, .. } => Some(*status),
            _ => None,
        }
    }

    /// How long the server has asked to be left alone.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Rejected { retry_after, .. } => *retry_after,
            _ => None,
        }
    }

    pub fn is(&self, code: u16) -> bool {
        self.status().is_some_and(|status| status == code)
    }

    /// The server's certificate is from another CA than the one trusted.
    pub fn is_untrusted(&self) -> bool {
        self.is_unreachable_with("UnknownIssuer") || self.is_unreachable_with("BadSignature")
    }

    /// Nothing listens there.
    pub fn is_refused(&self) -> bool {
        self.is_unreachable_with("Connection refused")
    }

    /// The server's certificate is from the CA, but does not have the name that was asked for.
    pub fn lacks_name(&self) -> bool {
        self.is_unreachable_with("not valid for name")
            || self.is_unreachable_with("NotValidForName")
    }

    fn is_unreachable_with(&self, phrase: &str) -> bool {
        matches!(self, Self::Unreachable { reason, .. } if reason.contains(phrase))
    }

    /// The server cannot decode what etcd has, or its cache of that keeps starting over.
    pub fn is_storage_failure(&self) -> bool {
        matches!(self, Self::Rejected { message, .. } if ["transform", "decrypt", "initializing"].iter().any(|it| message.contains(it)))
    }

    /// Retrying will not help.
    pub fn is_permanent(&self) -> bool {
        matches!(self, Self::Setup { .. } | Self::Excessive { .. })
            || [400, 413, 422].into_iter().any(|code| self.is(code))
    }
}

/// A Status object's message, the failed checks of a health endpoint, or the start of anything else.
pub(super) fn message_of(body: &str) -> String {
    let status: Value = serde_json::from_str(body).unwrap_or_default();
    let text = status["message"].as_str().unwrap_or(body);
    let failed: Vec<_> =
        text.lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next()).collect();
    if failed.is_empty() {
        return text.trim().chars().filter(|character| !character.is_control()).take(400).collect();
    }
    format!("not ready: {}", kubetide_core::base::words::some_of(failed))
}
