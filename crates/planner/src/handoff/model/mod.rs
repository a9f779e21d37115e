//! What a handoff stores, observes and does, as plain data.

mod change;
mod flags;
mod format_numbers;
pub mod group;
pub mod history;
mod keys;
mod kubeadm_run;
mod legacy_node;
mod observation;
mod outage;
mod policy;
mod probe;
mod progress;
pub mod reason;
mod record;
pub mod remedy;
pub mod request;
mod result;
mod run;
mod side;
mod signs;
pub mod size;
pub mod state;
mod step;
mod switch;
mod trial;
mod wait;

pub use change::Change;
pub use flags::{EndpointKind, FinishFlags};
pub use group::{ClaimId, Goal, Group, Place, PlaceClaim, PlaceState, Setback, StatedGoal};
pub use keys::{
    AgentStatus, ArmedNode, Baseline, Clients, ClosedAdmission, Driver, Expiry, FailedMachine,
    GuardianStatus, Roster, RunId, StoredKeys,
};
pub use kubeadm_run::{Contents, KubeadmRun, Replaced};
pub use legacy_node::{
    ControlPlane, NoQuorum, NodeCommand, NodeEnding, NodeNext, NodeObservation, NodeProbe, NodeRunState,
    NodeStep, PublishedResult,
};
pub use observation::{EtcdState, Intent, Kubeadm, Local, Observation, Standbys};
pub use outage::Outage;
pub use policy::Policy;
pub use probe::Probe;
pub use progress::{PlaceProgress, ProgressConfigMap};
pub use reason::{Check, Waivers, WarningName};
pub use record::{
    AttemptId, ConfigMapContents, Legacy, NewNode, Phase, Record, RecordVersion, SavedConfigMap, SavedObjects,
};
pub use result::{HandoffResult, LegacyNode, NewMember, SnapshotCopy};
pub use run::{Command, RunOptions, RunState};
pub use side::{Side, Sides};
pub use signs::{Lease, Probes, Reading, Watch, WatchedLease};
pub use size::Size;
pub use state::{KubeadmSetup, LocalState, Unedited};
pub use step::{Ending, Next, Step, Warning};
pub use switch::{RequestCounts, Standby, Subject, Switch, runs_on};
pub use trial::{Failure, LegacyOutcome, Trial};
pub use wait::Wait;
