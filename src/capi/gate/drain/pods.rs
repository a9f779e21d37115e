//! The pods that a drain concerns, and which of them it would strand. Plain data.

use serde_json::Value;

use crate::capi::stranded::{Cause, Workload};
use crate::kube::name_of;

#[derive(Debug, Clone)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// `None` while it waits for the scheduler.
    pub node: Option<String>,
    /// Its controller's UID.
    pub controller: Option<String>,
    pub is_terminating: bool,
    /// A DaemonSet's pod or a mirror pod, which a drain leaves alone.
    pub belongs_to_node: bool,
    pub workload: Workload,
}

impl Pod {
    pub fn path(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Why it cannot do without the Nodes that are `leaving`.
    pub fn stranded_by(&self, leaving: &[&Value], remaining: &[&Value]) -> Option<Cause> {
        // A terminating pod counts for its successor, if it will have one.
        if self.belongs_to_node || (self.is_terminating && self.controller.is_none()) {
            return None;
        }
        match &self.node {
            Some(own) if leaving.iter().any(|node| name_of(node) == own) => {
                self.workload.stranded_by(remaining)
            }
            Some(_) => None,
            // A pod that is restarting has no Node for a moment, and must be able to come back.
            None => {
                self.workload.fitting(leaving).ok().and_then(|_| self.workload.unschedulable_on(remaining))
            }
        }
    }
}
