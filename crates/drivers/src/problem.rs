//! A driver's error becomes a problem with the same text, and the code that fits its cause.

use std::io;

use kubetide_core::{Code, Problem};

use crate::api::ApiError;
use crate::cri::CriError;
use crate::etcd::EtcdError;
use crate::files::FileError;
use crate::program::ProgramError;

pub(crate) fn io_code(error: &io::Error) -> Code {
    if error.kind() == io::ErrorKind::NotFound { Code::NotFound } else { Code::Io }
}

impl From<ApiError> for Problem {
    fn from(error: ApiError) -> Self {
        let code = match &error {
            ApiError::Setup { .. } => Code::InvalidFile,
            ApiError::Unreachable { .. } if error.is_untrusted() || error.lacks_name() => {
                Code::Untrusted
            }
            ApiError::Unreachable { .. } => Code::ApiDown,
            ApiError::Rejected { .. } if error.is(401) => Code::CredentialRejected,
            ApiError::Rejected { .. } => Code::ApiRejected,
            ApiError::Excessive { .. } => Code::Unsupported,
            ApiError::Exec { .. } => Code::CommandFailed,
        };
        Self::new(code, error.to_string())
    }
}

impl From<CriError> for Problem {
    fn from(error: CriError) -> Self {
        let code = if error.is_down() { Code::RuntimeDown } else { Code::CommandFailed };
        Self::new(code, error.to_string())
    }
}

impl From<EtcdError> for Problem {
    fn from(error: EtcdError) -> Self {
        let code = match error {
            EtcdError::File(inner) => return inner.into(),
            EtcdError::Api(inner) => return inner.into(),
            EtcdError::Call { .. } | EtcdError::NoAnswer(_) => Code::EtcdUnreachable,
            EtcdError::Changing(_) => Code::Changed,
            EtcdError::NoQuorum => Code::QuorumLost,
        };
        Self::new(code, error.to_string())
    }
}

impl From<FileError> for Problem {
    fn from(error: FileError) -> Self {
        let problem = Self::new(io_code(&error.cause), error.to_string());
        match error.cause.kind() {
            io::ErrorKind::StorageFull => {
                problem.next("make room on that disk, then run the same command again")
            }
            _ => problem,
        }
    }
}

impl From<ProgramError> for Problem {
    fn from(error: ProgramError) -> Self {
        let is_timeout = matches!(error, ProgramError::TimedOut { .. });
        Self::new(if is_timeout { Code::Timeout } else { Code::CommandFailed }, error.to_string())
    }
}
