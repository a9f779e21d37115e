//! What the planner can wait for.

use std::fmt;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Wait {
    Quorum,
    Members,
    LearnerStart,
    CatchUp,
    Kubeadm,
    LocalApiServer,
    Postkubeadm,
    Endpoint,
    Retirement,
    Return,
    Guardian,
    LegacyApiServer,
    LegacyBackend,
    ApiServerStop,
    /// A hold. The only wait without a deadline.
    Operator,
    /// A step met etcd's rule that the members have been connected for five seconds.
    EtcdSettling,
    /// A step failed in a way that can pass.
    Retry,
    Admission,
    SignIn,
    NewNode,
    NewApiServer,
    Driver,
    Command,
    Places,
    Tie,
    SilentMachine,
    ArmedNodes,
    NewMembers,
    Baseline,
    VitalSigns,
    NewSide,
    Recovery,
}

impl Wait {
    /// Its key in the JSON output.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Completes "waiting for ...".
    pub fn describe(self, detail: &str) -> String {
        if detail.is_empty() { self.to_string() } else { format!("{self}: {detail}") }
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Quorum => "a quorum of etcd to answer",
            Self::Members => "etcd's members to be healthy",
            Self::LearnerStart => "kubeadm to start the learner",
            Self::CatchUp => "the new member to catch up",
            Self::Kubeadm => "kubeadm to exit",
            Self::LocalApiServer => "the new API server",
            Self::Postkubeadm => "postkubeadm",
            Self::Endpoint => "the control-plane endpoint to lead to the new control plane",
            Self::Retirement => "the legacy API servers to leave",
            Self::Return => "the legacy nodes to undo their retirement",
            Self::Guardian => "the new machine's guardian to go back",
            Self::LegacyApiServer => "a legacy API server to answer",
            Self::LegacyBackend => "the load balancer to use a legacy API server",
            Self::ApiServerStop => "this node's API server to stop",
            Self::Operator => "`etcd-handoff switch`, `finish` or `abort`",
            Self::EtcdSettling => "etcd to accept a change, which needs its members connected for 5 s",
            Self::Retry => "a step to succeed",
            Self::Admission => "`etcd-handoff open-gate --retry` to end",
            Self::SignIn => "`etcd-handoff retire --on-handoff` to run",
            Self::NewNode => "this machine's Node to be ready",
            Self::NewApiServer => "a new API server to do all that a legacy one does",
            Self::Driver => "the machine that drives the handoff",
            Self::Command => "a command to drive the handoff",
            Self::Places => "the remaining machines",
            Self::Tie => "the handoff to go on, or else the newest machines withdraw",
            Self::SilentMachine => "a machine that has no guardian to leave by itself",
            Self::ArmedNodes => "every legacy API server to serve again",
            Self::NewMembers => "the new members to be healthy",
            Self::Baseline => "a sign of life before the switch",
            Self::VitalSigns => "the vital signs",
            Self::NewSide => "a new API server to serve",
            Self::Recovery => "the cluster to work on the legacy control planes again",
        })
    }
}
