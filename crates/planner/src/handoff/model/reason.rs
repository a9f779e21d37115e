//! The names of the handoff's refusals.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Phase, Record};
use crate::etcd::{Alarm, AlarmKind, Member};
use crate::refusal::{Reason, Refusal};
use crate::text;

#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
    strum::EnumString,
    strum::VariantArray,
    strum::VariantNames,
)]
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
    UnknownMember,
    NoHandoff,
    RecordMissing,
    TooLateToAbort,
    NoWayBack,
    LegacyApiServer,
    LastApiServer,
    MemberRemoved,
    UnsignedResult,
    AdmissionClosed,
    NewApiServer,
    VitalSigns,
    // Whether the new machines fit the cluster
    AccessRules,
    AnonymousAuth,
    CertificateValidity,
    EndpointHolder,
    HarmfulChange,
    Hooks,
    KubeadmPreflight,
    KubeletCertificates,
    KubeletSettings,
    ManagedControlPlane,
    MissingFile,
    NodeAdmission,
    OtherClients,
    PodCidr,
    SecondAddOn,
    SecondEtcd,
    // Places
    MemberCount,
    NoOpenPlace,
    OutdatedAgent,
    PlacesUnfilled,
    NoSuchMachine,
    Interrupted,
    // Requests from the management cluster
    OtherAttempt,
    NotPickedUp,
}

impl Reason for Check {}

impl Check {
    pub fn refuse(self, observed: impl Into<String>, fix: impl Into<String>) -> Refusal {
        Refusal::new(self, observed, fix)
    }

    /// Whether it refuses a lasting trait of the cluster, so that a waiver for the plan must also reach the hook.
    pub fn is_waived_in_the_hook(self) -> bool {
        use Check::*;
        matches!(
            self,
            AccessRules
                | HarmfulChange
                | KubeletCertificates
                | KubeletSettings
                | NodeAdmission
                | OtherClients
                | PodCidr
                | SecondEtcd
        )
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
                | VitalSigns
                | NoHandoff
                | RecordMissing
                | TooLateToAbort
                | NoWayBack
                | MemberCount
                | NoOpenPlace
                | OutdatedAgent
                | PlacesUnfilled
                | NoSuchMachine
                | Interrupted
                | OtherAttempt
                | NotPickedUp
        )
    }
}

/// The checks that `--skip-check` names.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredWaivers", into = "StoredWaivers")]
pub struct Waivers(pub BTreeSet<Check>);

/// The stored formats keep two of the names under a key of their own.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredWaivers {
    waived: BTreeSet<Check>,
    #[serde(default)]
    also_waived: BTreeSet<Check>,
}

impl From<StoredWaivers> for Waivers {
    fn from(stored: StoredWaivers) -> Self {
        Self(&stored.waived | &stored.also_waived)
    }
}

impl From<Waivers> for StoredWaivers {
    fn from(waivers: Waivers) -> Self {
        let (also_waived, waived) = waivers
            .0
            .into_iter()
            .partition(|check| matches!(check, Check::AdmissionClosed | Check::NewApiServer));
        Self { waived, also_waived }
    }
}

impl Waivers {
    pub fn has(&self, check: Check) -> bool {
        self.0.contains(&check)
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.0.iter().map(Into::into)
    }
}

/// The checks that only warn.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray, strum::VariantNames,
)]
#[strum(serialize_all = "kebab-case")]
pub enum WarningName {
    AddOns,
    BootstrapSize,
    Changes,
    ClientCa,
    ProviderNetwork,
    ProviderSecrets,
    RunningSettings,
    WorkerWorkloads,
    Workloads,
}

impl Reason for WarningName {}

/// The record keeps only the text of an abort's reason, so these two are part of its format.
pub const ABORT_WAS_ASKED: &str = "`etcd-handoff abort` was run";
pub const LEAVING_WAS_ASKED: &str = "`etcd-handoff abort --machine` was run";

/// The machine may have added its last error to the reason.
pub fn was_asked_for(abort_reason: &str) -> bool {
    [ABORT_WAS_ASKED, LEAVING_WAS_ASKED].iter().any(|asked| abort_reason.starts_with(asked))
}

pub fn no_quorum(cause: &str) -> Refusal {
    let fix = "start the missing members again; if they are lost for good, `etcd-handoff status` shows how to recover";
    Check::Quorum.refuse(format!("etcd has no quorum: {cause}"), fix)
}

pub fn other_handoff(other: &Record) -> Refusal {
    let (node, since) = (&other.new_node.name, &other.started_at);
    match other.phase {
        Phase::Complete => Check::HandoffComplete.refuse(
            format!("this cluster was handed to {node} already, in a handoff that began at {since}"),
            "further machines must join, not init; to move the cluster once more, add --skip-check handoff-complete",
        ),
        phase => Check::HandoffInProgress.refuse(
            format!("a handoff to {node} began at {since}, and is in the phase {phase}"),
            match phase.is_reversible() {
                true => format!("finish it on {node}, or run `etcd-handoff abort` there or on a legacy control plane"),
                false => format!("run `etcd-handoff finish` on {node}"),
            },
        ),
    }
}

pub fn nothing_left_to_abort(observed: impl Into<String>) -> Refusal {
    let fix = "there is nothing to abort; if the new machines are lost, run `etcd-handoff recover` on a legacy host";
    Check::TooLateToAbort.refuse(observed, fix)
}

const FINISH: &str =
    "run `etcd-handoff finish` on a new machine; if they are all lost, run `etcd-handoff recover`";

pub fn removal_has_begun() -> Refusal {
    Check::TooLateToAbort.refuse("the removal of the legacy members has begun", FINISH)
}

pub fn too_late_to_undo(phase: Phase) -> Refusal {
    if phase == Phase::Complete {
        nothing_left_to_abort("the handoff is complete")
    } else {
        removal_has_begun()
    }
}

pub fn no_way_back() -> Refusal {
    Check::NoWayBack.refuse("someone else has removed every legacy member", FINISH)
}

pub fn alarm(alarm: &Alarm) -> Refusal {
    let fix = match alarm.kind {
        AlarmKind::NoSpace => {
            "compact and defragment etcd or raise its quota, then run `etcdctl alarm disarm`"
        }
        // etcd names no member if no majority of their hashes agrees.
        AlarmKind::Corrupt if alarm.member.0 == 0 => {
            "find the member that differs with `etcdctl endpoint hashkv --cluster`, remove it with \
             `etcdctl member remove <its ID>`, then run `etcdctl alarm disarm`"
        }
        AlarmKind::Corrupt => &format!(
            "remove that member with `etcdctl member remove {}`, run `etcdctl alarm disarm`, and join it again",
            alarm.member
        ),
    };
    Check::Alarm.refuse(format!("member {} has raised the alarm {}", alarm.member, alarm.kind), fix)
}

pub fn unknown_members(members: &[&Member]) -> Refusal {
    let observed = format!(
        "the handoff does not know {}, which would stay in etcd after the legacy hosts are off",
        text::list(members)
    );
    let ids = text::joined(members.iter().map(|member| member.id), ",");
    let fix = match members.iter().any(|member| member.is_learner) {
        true => "promote the learner with `etcdctl member promote ID`, or remove it; then run `etcd-handoff finish`".into(),
        false => format!(
            "if it belongs to the legacy side, run `etcd-handoff retire --on-handoff` on its control plane, then \
             `etcd-handoff finish --take-as-legacy {ids}`; else remove it, or keep it with --skip-check unknown-member"
        ),
    };
    Check::UnknownMember.refuse(observed, fix)
}

pub fn full_disks(nodes: &BTreeSet<String>) -> Option<Refusal> {
    let observed = format!(
        "etcd's disk is full on {}, so that member stops as soon as it needs room",
        text::list(nodes)
    );
    let fix = "make room there; then run `etcd-handoff finish`";
    (!nodes.is_empty()).then(|| Check::DiskSpace.refuse(observed, fix))
}

pub const SINGLE_VOTER_WARNING: &str = "the legacy etcd has one voter, so once the new member is promoted, \
    both machines are needed for quorum; if either is lost before the handoff ends, run `etcd-handoff recover` on the other";
