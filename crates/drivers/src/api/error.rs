//! Why a request failed, and what a caller can tell from that.

use http::StatusCode;
use serde_json::Value;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("cannot use {what}: {reason}")]
    Setup { what: String, reason: String },
    #[error("{server} does not answer: {reason}")]
    Unreachable { server: String, reason: String },
    #[error("{server} answered {request} with {}: {message}", status.as_u16())]
    Rejected { server: String, request: String, status: StatusCode, message: String },
    #[error("the reply of {server} is {limit}")]
    Excessive { server: String, limit: String },
    #[error("in the pod {pod}: {reason}")]
    Exec { pod: String, reason: String },
}

impl ApiError {
    pub fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Rejected { status, .. } => Some(*status),
            _ => None,
        }
    }

    pub fn is(&self, code: u16) -> bool {
        self.status().is_some_and(|status| status == code)
    }

    /// The server's certificate is from another CA than the one trusted.
    pub fn is_untrusted(&self) -> bool {
        let is_it =
            |reason: &str| reason.contains("UnknownIssuer") || reason.contains("BadSignature");
        matches!(self, Self::Unreachable { reason, .. } if is_it(reason))
    }

    /// Nothing listens there.
    pub fn is_refused(&self) -> bool {
        matches!(self, Self::Unreachable { reason, .. } if reason.contains("Connection refused"))
    }

    /// The server's certificate is from the CA, but does not have the name that was asked for.
    pub fn lacks_name(&self) -> bool {
        let is_it = |reason: &str| {
            reason.contains("not valid for name") || reason.contains("NotValidForName")
        };
        matches!(self, Self::Unreachable { reason, .. } if is_it(reason))
    }

    /// Retrying will not help.
    pub fn is_permanent(&self) -> bool {
        matches!(self, Self::Setup { .. } | Self::Excessive { .. })
            || self.is(400)
            || self.is(413)
            || self.is(422)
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
