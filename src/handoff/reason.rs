//! The names of the handoff's refusals.

use serde::{Deserialize, Serialize};

use crate::refusal::{Reason, Refusal};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[derive(strum::Display, strum::IntoStaticStr, strum::EnumString, strum::VariantArray)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Check {
    // etcd
    ClusterId,
    Quorum,
    DataEquality,
    HandoffInProgress,
    HandoffComplete,
    MemberUnhealthy,
    Alarm,
    ForeignLearner,
    UnstartedMember,
    PeerUrl,
    EtcdVersionSkew,
    EtcdPatchRelease,
    EtcdAuth,
    Quota,
    DiskSpace,
    // This node
    EtcdConfig,
    DataDirectory,
    MemberName,
    AdvertiseAddress,
    SourceAddress,
    StaleCertificate,
    EtcdCa,
    // Kubernetes
    NoCluster,
    ClusterCa,
    ServiceAccountKey,
    ServiceAccountIssuer,
    ServiceCidr,
    DnsDomain,
    SharedEndpoint,
    Encryption,
    KubernetesVersionSkew,
    // Under way
    LocalApiServer,
    Endpoint,
    Retirement,
    NoHandoff,
    RecordMissing,
    TooLateToAbort,
    NoWayBack,
    LegacyApiServer,
    LastApiServer,
}

impl Reason for Check {}

impl Check {
    pub fn refuse(self, observed: impl Into<String>, fix: impl Into<String>) -> Refusal {
        Refusal::new(self, observed, fix)
    }

    /// Whether `--skip-check` takes it. The others guard the data, or leave nothing to go on with.
    pub fn is_waivable(self) -> bool {
        use Check::*;
        !matches!(
            self,
            ClusterId
                | Quorum
                | DataEquality
                | HandoffInProgress
                | LocalApiServer
                | NoHandoff
                | RecordMissing
                | TooLateToAbort
                | NoWayBack
        )
    }
}
