//! What the planner is told about etcd, and about the static pod or StatefulSet that runs the member.

use std::time::Instant;

use crate::etcd::membership::{CommitHistory, Membership};
use crate::etcd::{Alarm, MemberId, View, membership};

#[derive(Debug, Clone)]
pub struct Observation {
    pub view: View,
    pub alarms: Vec<Alarm>,
    pub catch_up_index: Option<u64>,
    pub host: HostState,
}

#[derive(Debug, Clone)]
pub enum HostState {
    StaticPod(NodeState),
    StatefulSet(SetState),
}

#[derive(Debug, Clone)]
pub struct NodeState {
    /// Whether etcd could be started on its old settings, or has been on new ones.
    pub in_service: bool,
    /// The member for which we wrote the new ones.
    pub written_for: Option<MemberId>,
    pub initial_cluster: String,
    pub is_running: bool,
    /// Who the local etcd says it is.
    pub answers_as: Option<MemberId>,
    pub has_data: bool,
}

#[derive(Debug, Clone)]
pub struct SetState {
    pub has_launcher: bool,
    /// The StatefulSet's controlling owner, such as "the Etcd main".
    pub controller: Option<String>,
    /// The managers in its `managedFields`.
    pub field_managers: Vec<String>,
    /// The `spec.pause` of Kubermatic's Cluster, if that owns the StatefulSet.
    pub owner_pause: Option<Toggle>,
    /// Whether the update strategy is `OnDelete`.
    pub on_delete: Toggle,
    /// Whether the template would start an empty member as `existing`.
    pub template_joins: bool,
    /// Whether the template still has our edit.
    pub template_is_edited: bool,
    /// Whether the StatefulSet's controller has seen its latest spec.
    pub is_observed: bool,
    /// Whether some pod is not on the template, so that `RollingUpdate` would restart it.
    pub rollout_is_pending: bool,
    pub ready_pods: usize,
    pub claims: Claims,
    pub pod: Option<Pod>,
}

/// A setting as the replacement found it, and as it is now.
#[derive(Debug, Clone, Copy)]
pub struct Toggle {
    pub found: bool,
    pub now: bool,
}

/// The pod's data claims, by the one that is furthest behind.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claims {
    Old,
    Deleting,
    Missing,
    New,
}

#[derive(Debug, Clone)]
pub struct Pod {
    pub is_scheduled: bool,
    pub is_terminating: bool,
    pub is_ready: bool,
    /// Whether it would start an empty member as `existing`.
    pub joins: bool,
    pub is_on_template: bool,
    /// For messages, such as "etcd-1 is in CrashLoopBackOff".
    pub condition: String,
}

impl Observation {
    pub fn new(
        mut view: View,
        alarms: Vec<Alarm>,
        host: HostState,
        commits: &mut CommitHistory,
        now: Instant,
    ) -> Self {
        membership::believe_the_quorum(&mut view);
        Self { catch_up_index: commits.catch_up_index(&view, now), view, alarms, host }
    }

    pub fn membership(&self) -> Membership<'_> {
        Membership { view: &self.view, catch_up_index: self.catch_up_index }
    }
}

impl Toggle {
    /// Whether the replacement has turned it on, and so must turn it off.
    pub fn is_ours(self) -> bool {
        self.now && !self.found
    }
}

impl SetState {
    pub fn live_pod(&self) -> Option<&Pod> {
        self.pod.as_ref().filter(|pod| !pod.is_terminating)
    }

    pub fn pod_condition(&self) -> &str {
        self.pod
            .as_ref()
            .map_or("there is no pod; under OrderedReady, those before it must be ready", |pod| {
                &pod.condition
            })
    }
}
