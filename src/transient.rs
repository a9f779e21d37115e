//! Which errors may pass, so that looking again and retrying can help.

use reqwest::StatusCode;

use crate::etcd;
use crate::kube::{ApiError, NoAnswer};

pub fn may_pass(error: &anyhow::Error) -> bool {
    if let Some(error) = error.downcast_ref::<etcd::Error>() {
        return error.is_transient();
    }
    match ApiError::status_of(error) {
        Some(status) => {
            status.is_server_error() || matches!(status, StatusCode::CONFLICT | StatusCode::TOO_MANY_REQUESTS)
        }
        None => error.is::<etcd::Unreachable>() || error.is::<NoAnswer>() || error.is::<reqwest::Error>(),
    }
}
