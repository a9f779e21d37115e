//! What the record keeps of a switch: the baseline by which the vital signs are judged, and what they proved.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// It exists from `retiring` until the handoff is back in `verified`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Switch {
    /// RFC 3339.
    pub began_at: String,
    /// When the signs held. RFC 3339.
    pub proven_at: Option<String>,
    /// What was failing before, or was skipped. Only these are listed, since there may be thousands of the others.
    pub excused: BTreeSet<Subject>,
    /// The tasks of the trial at which a legacy API server failed too.
    pub excused_tasks: BTreeSet<String>,
    /// The controller manager and the scheduler that proved themselves. Each process has an identity of its own.
    pub leaders: BTreeSet<String>,
    /// Both sides can hold the endpoint's virtual IP.
    pub shares_the_address: bool,
    /// What each API server had answered when the switch began.
    pub requests: BTreeMap<SocketAddr, RequestCounts>,
}

/// What a vital sign is about.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    Node(String),
    /// A leader-election Lease, as `NAMESPACE/NAME`.
    Lease(String),
    ApiService(String),
    /// A new machine's Node and mirror pods.
    Machine(String),
    Controller(Standby),
}

/// A component that runs on both sides, of which only the elected one works.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Standby {
    KubeControllerManager,
    KubeScheduler,
    /// kube-vip or keepalived.
    #[strum(serialize = "holder of the virtual IP")]
    AddressHolder,
}

impl Standby {
    pub const CONTROLLERS: [Self; 2] = [Self::KubeControllerManager, Self::KubeScheduler];

    /// For one of [`Self::CONTROLLERS`].
    pub fn lease(self) -> Subject {
        Subject::Lease(format!("kube-system/{self}"))
    }
}

/// Whether a controller's identity in a Lease, `HOST_UUID`, is of this host. Either name may have the domain.
pub fn runs_on(identity: &str, host: &str) -> bool {
    let Some((own, _)) = identity.rsplit_once('_') else { return false };
    let (own, host) = (own.to_lowercase() + ".", host.to_lowercase() + ".");
    own.starts_with(&host) || host.starts_with(&own)
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(name) => write!(f, "the Node {name}"),
            Self::Lease(path) => write!(f, "the Lease {path}"),
            Self::ApiService(name) => write!(f, "the APIService {name}"),
            Self::Machine(name) => write!(f, "the new machine {name}"),
            Self::Controller(controller) => controller.fmt(f),
        }
    }
}

/// An API server's counters, since it started.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RequestCounts {
    /// When the process started, in seconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started: Option<u64>,
    pub total: u64,
    pub unauthorized: u64,
    pub forbidden: u64,
    pub server_errors: u64,
}

impl RequestCounts {
    /// What was answered since `earlier`. After a restart, that is all.
    pub fn since(self, earlier: Option<&Self>) -> Self {
        let earlier = earlier.filter(|it| it.started == self.started);
        self.combined(earlier.copied().unwrap_or_default(), u64::saturating_sub)
    }

    pub fn sum(all: impl Iterator<Item = Self>) -> Self {
        all.fold(Self::default(), |sum, one| sum.combined(one, u64::saturating_add))
    }

    fn combined(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            started: None,
            total: with(self.total, other.total),
            unauthorized: with(self.unauthorized, other.unauthorized),
            forbidden: with(self.forbidden, other.forbidden),
            server_errors: with(self.server_errors, other.server_errors),
        }
    }
}

impl fmt::Display for RequestCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [unauthorized, forbidden, errors] = [self.unauthorized, self.forbidden, self.server_errors]
            .map(|count| 100.0 * count as f64 / self.total.max(1) as f64);
        write!(f, "401 {unauthorized:.2}%, 403 {forbidden:.2}%, 5xx {errors:.2}% of {} requests", self.total)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_identity_belongs_to_its_host_with_or_without_the_domain() {
        for (identity, host, expected) in [
            ("cp-1_9f", "cp-1", true),
            ("CP-1_9f", "cp-1.example.com", true),
            ("cp-1.example.com_9f", "cp-1", true),
            ("cp-10_9f", "cp-1", false),
            ("cp.new.example.com_9f", "cp.old.example.com", false),
            ("cp-1", "cp-1", false),
        ] {
            assert_eq!(runs_on(identity, host), expected, "{identity} on {host}");
        }
    }

    #[test]
    fn requests_count_from_the_switch_or_from_a_later_restart() {
        let counts =
            |started, total, forbidden| RequestCounts { started, total, forbidden, ..Default::default() };
        let before = counts(Some(1), 100, 10);
        let both = [counts(Some(1), 300, 11), counts(Some(2), 200, 1)].map(|now| now.since(Some(&before)));
        let sum = RequestCounts::sum(both.into_iter());
        assert_eq!(sum.to_string(), "401 0.00%, 403 0.50%, 5xx 0.00% of 400 requests");
    }
}
