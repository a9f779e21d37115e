use std::time::Duration;

use planner::text;
use tonic::Code;

use super::Endpoint;
use super::endpoint::{CLIENT_PORT, PEER_PORT};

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
    // etcd also says this if a URL is added again within a second, since it would get the removed member's ID.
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

/// How the layers below gRPC say that the other side took the connection, and then spoke no gRPC.
const HUNG_UP: &[&str] = &[
    "broken pipe",
    "connection reset",
    "connection closed",
    "closed connection",
    "operation was canceled",
    "frame with invalid size",
    "protocol error",
    "noapplicationprotocol",
];
const NOT_TLS: &[&str] = &["received corrupt message", "tls handshake eof", "in the tls handshake"];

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
        let message = match likely_mistake(endpoint, kind, &message) {
            Some(mistake) => format!("{message} ({mistake})"),
            None => message,
        };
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

/// A port that speaks another protocol only hangs up, so the endpoint's form is all there is to go by.
fn likely_mistake(endpoint: &Endpoint, kind: ErrorKind, message: &str) -> Option<&'static str> {
    let message = message.to_lowercase();
    let has = |texts: &[&str]| texts.iter().any(|text| message.contains(text));
    let (hung_up, is_not_tls) = (has(HUNG_UP), has(NOT_TLS));
    if endpoint.port == PEER_PORT && (hung_up || is_not_tls || kind == ErrorKind::Tls) {
        Some("2380 is usually etcd's peer port; give its client port, usually 2379")
    } else if is_not_tls {
        Some("if this port serves no TLS, write http://")
    } else if hung_up && !endpoint.tls {
        Some(
            "if this port serves TLS, write https:// and give the etcd CA; if it is etcd's peer port, give its client port",
        )
    } else if hung_up && endpoint.port != CLIENT_PORT {
        Some("if this is etcd's peer port, give its client port")
    } else {
        None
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
