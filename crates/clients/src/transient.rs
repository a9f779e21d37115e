//! Which errors are transient, so that observing again and retrying can help.

use http::StatusCode;
use planner::refusal::{Refused, UsageError};

use crate::etcd;
use crate::kube::{ApiError, NoAnswer};

pub fn may_pass(error: &anyhow::Error) -> bool {
    if let Some(error) = error.downcast_ref::<etcd::Error>() {
        return error.is_transient();
    }
    match ApiError::status_of(error) {
        Some(status) => {
            status.is_server_error()
                || matches!(
                    status,
                    StatusCode::REQUEST_TIMEOUT | StatusCode::CONFLICT | StatusCode::TOO_MANY_REQUESTS
                )
        }
        None => error.is::<etcd::Unreachable>() || error.is::<NoAnswer>(),
    }
}

/// Whether an error should end even a wait of hours, in which credentials may be renewed and objects created.
pub fn is_final(error: &anyhow::Error) -> bool {
    ApiError::status_of(error) == Some(StatusCode::FORBIDDEN)
        || error.is::<Refused>()
        || error.is::<UsageError>()
}
