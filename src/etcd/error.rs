use std::time::Duration;

use tonic::Code;

use super::Endpoint;
use crate::text;

/// A failed call. The change may still have been made: only a new observation tells.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{endpoint}: {message}")]
pub struct Error {
    pub endpoint: Endpoint,
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    Unreachable,
    /// One side rejects the other's certificate.
    Tls,
    TimedOut,
    /// The member has no leader, or its leader is changing.
    Leadership,
    /// etcd's rule that the voters have been connected for five seconds.
    Unsettled,
    LearnerBehind,
    /// The member is a learner, and serves little.
    Learner,
    /// The membership is not what the request assumed: someone else, or a lost reply, changed it.
    MembershipChanged,
    Compacted,
    FutureRevision,
    TooManyOperations,
    TooLarge,
    LeaseNotFound,
    NoSpace,
    Denied,
    Other,
}

/// etcd gives several causes the same gRPC code, so its messages decide. The first match wins.
const MESSAGES: &[(&str, ErrorKind)] = &[
    ("unhealthy cluster", ErrorKind::Unsettled),
    ("not enough started members", ErrorKind::Unsettled),
    ("which is in sync with leader", ErrorKind::LearnerBehind),
    ("rpc not supported for learner", ErrorKind::Learner),
    ("can only promote a learner member", ErrorKind::MembershipChanged),
    // Also the answer to adding a URL again within a second: its ID would be the removed one.
    ("member not found", ErrorKind::MembershipChanged),
    ("Peer URLs already exists", ErrorKind::MembershipChanged),
    ("too many learner members", ErrorKind::MembershipChanged),
    ("bad leader transferee", ErrorKind::MembershipChanged),
    ("no leader", ErrorKind::Leadership),
    ("not leader", ErrorKind::Leadership),
    ("leader changed", ErrorKind::Leadership),
    ("proposal dropped", ErrorKind::Leadership),
    ("timed out", ErrorKind::TimedOut),
    ("too many requests", ErrorKind::TimedOut),
    ("has been compacted", ErrorKind::Compacted),
    ("is a future revision", ErrorKind::FutureRevision),
    ("too many operations", ErrorKind::TooManyOperations),
    ("request is too large", ErrorKind::TooLarge),
    ("larger than max", ErrorKind::TooLarge),
    ("message length too large", ErrorKind::TooLarge),
    ("lease not found", ErrorKind::LeaseNotFound),
    ("database space exceeded", ErrorKind::NoSpace),
    ("permission denied", ErrorKind::Denied),
    ("user name is empty", ErrorKind::Denied),
    ("user name not found", ErrorKind::Denied),
    ("authentication failed", ErrorKind::Denied),
    ("invalid peer certificate", ErrorKind::Tls),
    ("received fatal alert", ErrorKind::Tls),
    ("received corrupt message", ErrorKind::Tls),
    ("server stopped", ErrorKind::Unreachable),
];

impl Error {
    pub(super) fn from_client(endpoint: &Endpoint, error: &etcd_client::Error) -> Self {
        let (message, fallback) = match error {
            etcd_client::Error::GRpcStatus(status) => match std::error::Error::source(status) {
                Some(source) => (root_cause(source), ErrorKind::Unreachable),
                None if matches!(status.code(), Code::Unavailable | Code::Cancelled) => {
                    (status.message().to_owned(), ErrorKind::Unreachable)
                }
                None => (status.message().to_owned(), ErrorKind::Other),
            },
            etcd_client::Error::TransportError(error) => (root_cause(error), ErrorKind::Unreachable),
            other => (other.to_string(), ErrorKind::Other),
        };
        let kind =
            MESSAGES.iter().find(|(text, _)| message.contains(text)).map_or(fallback, |(_, kind)| *kind);
        Self { endpoint: endpoint.clone(), kind, message }
    }

    pub(super) fn timed_out(endpoint: &Endpoint, limit: Duration) -> Self {
        Self::new(endpoint, ErrorKind::TimedOut, format!("no answer in {}", text::duration(limit)))
    }

    pub(super) fn new(endpoint: &Endpoint, kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { endpoint: endpoint.clone(), kind, message: message.into() }
    }

    /// Whether observing again and retrying can help.
    pub fn is_transient(&self) -> bool {
        use ErrorKind::*;
        matches!(
            self.kind,
            Unreachable | TimedOut | Leadership | Unsettled | LearnerBehind | Learner | MembershipChanged
        )
    }
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_a_lagging_learner_from_a_voter() {
        let kind = |message: &str| {
            let error = etcd_client::Error::GRpcStatus(tonic::Status::failed_precondition(message));
            Error::from_client(&"a".parse().unwrap(), &error).kind
        };
        let voter = "etcdserver: can only promote a learner member";
        assert_eq!(kind(voter), ErrorKind::MembershipChanged);
        assert_eq!(kind(&format!("{voter} which is in sync with leader")), ErrorKind::LearnerBehind);
    }
}
