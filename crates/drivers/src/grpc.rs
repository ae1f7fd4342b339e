//! What the CRI and etcd drivers share.

use std::error::Error;
use std::time::Duration;

use tonic::{Response, Status};

/// Runs a call under a deadline, which also covers connecting.
pub(crate) async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Status> {
    match tokio::time::timeout(limit, call).await {
        Ok(reply) => reply.map(Response::into_inner),
        Err(_) => Err(Status::deadline_exceeded(format!("no answer within {limit:.0?}"))),
    }
}

pub(crate) fn reason(status: &Status) -> String {
    status.source().map_or_else(|| status.message().to_owned(), crate::root_cause)
}
