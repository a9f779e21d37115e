//! Exported under `handoff`.

pub use crate::node::{RUN_DIRECTORY, STATE_DIRECTORY};

pub mod config_edit {
    pub use crate::handoff::machine::config_edit::{edit, patch, transfer_time};
    pub use crate::handoff::model::state::PATCH_FILE;
    pub use crate::handoff::model::unedited::{Unedited, is_bootstrap_flag};
}

pub mod lock {
    pub use crate::node::lock::{Lock, PATIENCE, RUN};
}

pub mod observation {
    pub use crate::handoff::model::observation::{
        EndpointKind, Evidence, Intent, Kubeadm, Local, Observation, Policy, Probe, Shared,
    };
}

pub mod reason {
    pub use crate::handoff::model::reason::{Check, alarm, other_handoff};
}

pub mod record {
    pub use crate::handoff::model::record::{
        AttemptId, ConfigMapContents, FORMAT, Legacy, NewNode, Phase, Record, RecordVersion, Retirer,
        SavedConfigMap, SavedObjects,
    };
}

pub mod result {
    pub use crate::handoff::model::result::{
        FORMAT, HandoffResult, LegacyNode, NAME, NAMESPACE, SnapshotCopy,
    };
}

pub mod retire {
    pub use crate::handoff::commands::retire::{Options, run};
    pub use crate::handoff::commands::retire_agent::{AgentOptions, run as run_agent};

    pub mod plan {
        pub use crate::compat::retire_plan::{Action, Sight, next};
    }
}

pub mod state {
    pub use crate::handoff::machine::state_file::etcd_credentials;
    pub use crate::handoff::model::state::{FORMAT, KubeadmSetup, State};
}

pub mod store {
    pub use crate::handoff::cluster::store::{GUARDIAN, RETIRE_LOCK, RETIRERS, Stored, decode_record, read};
}
