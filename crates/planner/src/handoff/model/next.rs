//! The vocabulary of the cluster's planner. It wraps that of one machine, which is frozen.

use std::fmt;

use super::annex::Roster;
use super::change::Change;
use super::group::{ClaimId, Place};
use super::observation::Probe;
use super::step::{Ending, Plan, Step};
use super::wait::Wait;
use crate::etcd::{Alarm, Member};
use crate::refusal::Refusal;
use crate::{rule, text};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Next {
    /// Answer this question, and plan again on the same facts.
    Look(Question),
    /// Give this warning, if there is one, and plan again on the same facts.
    Consider(Concern, Option<String>),
    Do(Action),
    /// With what stands in the way.
    Wait(Delay, String),
    Refuse(Refusal),
    Done(Ending),
}

rule::answers!(Next: Do(Action), Refuse(Refusal), Done(Ending));

impl From<Step> for Next {
    fn from(step: Step) -> Self {
        Self::Do(Action::Machine(step))
    }
}

impl From<Plan> for Next {
    fn from(plan: Plan) -> Self {
        match plan {
            Plan::Look(probe) => Self::Look(Question::Machine(probe)),
            Plan::Do(step) => step.into(),
            Plan::Wait(wait, detail) => Self::Wait(Delay::Machine(wait), detail),
            Plan::Refuse(refusal) => Self::Refuse(refusal),
            Plan::Done(ending) => Self::Done(ending),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Question {
    Machine(Probe),
    /// This machine's Node is Ready, and its cloud controller, if it has one, has initialized it.
    NodeIsReady,
    LegacyEndpointLeadsHere,
    /// The legacy endpoint and the new one are two names of one address.
    EndpointsAreOne,
    AccessRulesAsFound,
    // Of several machines
    EveryApiServerIsReady,
    AnApiServerIsReady,
    /// A legacy one, or that of a verified machine that is not leaving.
    AnotherApiServerIsReady,
    EndpointLeadsToEvery,
    EndpointLeadsToAny,
    /// The API server of each legacy node that is signed in.
    ArmedNodesServe,
    NodeIsGone(ClaimId),
    OwnNodeIsGone,
    /// By its index in the record.
    LegacyNodeIsGone(usize),
}

/// A matter on which a run gives at most one warning.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Concern {
    Unarmed,
    Excused,
    UnknownMembers,
    FullDisks,
    LegacyEndpoint,
    NewNode,
    AccessRules,
    Trial,
    OptionalWebhooks,
    Snapshots,
    Setback,
    NewMembers,
}

#[derive(Debug, Clone, PartialEq, Eq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Action {
    Machine(Step),
    WriteRoster(Roster),
    /// Record these voters, which someone added by hand, as legacy members.
    TakeAsLegacy(Vec<Member>),
    TryApiServer,
    /// In one go, since the next write raises the alarm again.
    DisarmAndAbort(Alarm),
    /// These alarms are disarmed first, in the same way.
    Amend(Change, Vec<Alarm>),
    TakeLead,
    Resign,
    TryApiServers(Vec<Place>),
    /// Delete the Node of this name, and what it left.
    ClearAway(String),
}

impl Action {
    /// The stable name in logs and JSON.
    pub fn name(&self) -> String {
        match self {
            Self::Machine(step) => step.name(),
            Self::Amend(change, _) => <&str>::from(change).into(),
            other => <&str>::from(other).into(),
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Machine(step) => step.fmt(f),
            Self::WriteRoster(roster) => {
                write!(f, "record that {} must retire", text::list(roster.nodes.iter().map(|it| &it.node)))
            }
            Self::TakeAsLegacy(members) => write!(f, "record {} as legacy", text::list(members)),
            Self::TryApiServer => {
                f.write_str("test that this node's API server serves and admits what a legacy one does")
            }
            Self::DisarmAndAbort(alarm) => {
                write!(f, "{}, and enter the phase aborting", Step::DisarmAlarm(*alarm))
            }
            Self::Amend(change, alarms) => {
                alarms.iter().try_for_each(|alarm| write!(f, "{}, and ", Step::DisarmAlarm(*alarm)))?;
                change.fmt(f)
            }
            Self::TakeLead => f.write_str("become the handoff's driver"),
            Self::Resign => f.write_str("stop driving the handoff"),
            Self::TryApiServers(places) => {
                let names = text::list(places.iter().map(|place| &place.node.name));
                write!(f, "test that the API servers of {names} serve and admit what a legacy one does")
            }
            Self::ClearAway(name) => write!(f, "delete the Node {name}, and what it left"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Delay {
    Machine(Wait),
    Admission,
    SignIn,
    NewNode,
    NewApiServer,
    // Of several machines
    Driver,
    Command,
    Places,
    Tie,
    SilentMachine,
    ArmedNodes,
    NewMembers,
}

impl Delay {
    /// Its key in the JSON output.
    pub fn name(self) -> &'static str {
        match self {
            Self::Machine(wait) => wait.into(),
            other => other.into(),
        }
    }

    /// Completes "waiting for ...".
    pub fn describe(self, detail: &str) -> String {
        let what = match self {
            Self::Machine(wait) => &wait.to_string(),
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
        };
        if detail.is_empty() { what.into() } else { format!("{what}: {detail}") }
    }
}
