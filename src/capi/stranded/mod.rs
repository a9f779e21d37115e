//! Whether a workload survives the loss of its Node: the one rule behind every drain. No I/O.
//!
//! It judges what the spec and the volumes demand of a Node. It does not judge free resources, or
//! affinity between pods, which change with every pod that is scheduled.

mod matching;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use serde_json::Value;

use crate::kube::{items, name_of};
use crate::text;

/// Every host has its own copy of these, so a pod that writes there takes nothing along.
const SYSTEM_DIRECTORIES: [&str; 19] = [
    "/boot",
    "/dev",
    "/etc",
    "/lib",
    "/lib64",
    "/opt/cni",
    "/proc",
    "/run",
    "/sys",
    "/tmp",
    "/usr",
    "/var/cache",
    "/var/lib/cni",
    "/var/lib/containerd",
    "/var/lib/docker",
    "/var/lib/kubelet",
    "/var/log",
    "/var/run",
    "/var/tmp",
];

/// A pod, or what a controller would create.
#[derive(Debug, Clone)]
pub struct Workload {
    /// A pod's spec, as its next pod would have it: `nodeName` only if that bypasses the scheduler.
    pub spec: Value,
    /// The PersistentVolumes that its claims are bound to.
    pub volumes: Vec<Value>,
    pub has_controller: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Cause {
    /// A PersistentVolume's name.
    LocalVolume(String),
    /// A directory of the host, which the pod mounts for writing.
    HostPath(String),
    NoController,
    NoNode,
    NodeName(String),
    NodeSelector(String),
    NodeAffinity,
    Taints(BTreeSet<String>),
    /// The Nodes that fit.
    Unavailable(Vec<String>),
}

impl Workload {
    /// Why an eviction would end it, or part it from its data, if only these Nodes remain.
    pub fn stranded_by(&self, remaining: &[&Value]) -> Option<Cause> {
        let no_controller = (!self.has_controller).then_some(Cause::NoController);
        self.data_on_the_host().or(no_controller).or_else(|| self.unschedulable_on(remaining))
    }

    /// Why none of these Nodes can run it now.
    pub fn unschedulable_on(&self, nodes: &[&Value]) -> Option<Cause> {
        match self.fitting(nodes) {
            Err(cause) => Some(cause),
            Ok(fitting) if fitting.iter().any(|node| matching::is_available(&self.spec, node)) => None,
            Ok(fitting) => Some(Cause::Unavailable(fitting.iter().map(|it| name_of(it).into()).collect())),
        }
    }

    /// The Nodes that meet its demands, Ready and schedulable or not. Else the demand that leaves none.
    pub fn fitting<'a>(&self, nodes: &[&'a Value]) -> Result<Vec<&'a Value>, Cause> {
        let (spec, mut left) = (&self.spec, nodes.to_vec());
        let mut keep = |fits: &dyn Fn(&Value) -> bool, cause: Cause| {
            left.retain(|node| fits(node));
            if left.is_empty() { Err(cause) } else { Ok(()) }
        };
        for volume in &self.volumes {
            let required = &volume["spec"]["nodeAffinity"]["required"];
            if !required.is_null() {
                keep(&|node| matching::selects(required, node), Cause::LocalVolume(name_of(volume).into()))?;
            }
        }
        keep(&|_| true, Cause::NoNode)?;
        if let Some(name) = matching::node_name(spec) {
            keep(&|node| name_of(node) == name, Cause::NodeName(name.into()))?;
        }
        let labels = &spec["nodeSelector"];
        keep(&|node| matching::has_labels(labels, node), Cause::NodeSelector(matching::shown(labels)))?;
        let required = &spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        keep(&|node| required.is_null() || matching::selects(required, node), Cause::NodeAffinity)?;

        let (open, tainted): (Vec<_>, Vec<_>) =
            left.into_iter().partition(|node| matching::barring_taints(spec, node).next().is_none());
        if open.is_empty() {
            let taints = tainted.into_iter().flat_map(|node| matching::barring_taints(spec, node));
            return Err(Cause::Taints(taints.collect()));
        }
        Ok(open)
    }

    /// Nothing ties such a pod to its Node, so it would start elsewhere with an empty directory.
    fn data_on_the_host(&self) -> Option<Cause> {
        let is_untied =
            |it: &&Value| it["spec"]["hostPath"].is_object() && it["spec"]["nodeAffinity"].is_null();
        if let Some(volume) = self.volumes.iter().find(is_untied) {
            return Some(Cause::LocalVolume(name_of(volume).into()));
        }
        let containers = items(&self.spec["containers"]).iter().chain(items(&self.spec["initContainers"]));
        let written: Vec<_> = containers
            .flat_map(|it| items(&it["volumeMounts"]))
            .filter(|it| it["readOnly"] != true)
            .collect();
        items(&self.spec["volumes"]).iter().find_map(|volume| {
            let (path, kind) = (volume["hostPath"]["path"].as_str()?, volume["hostPath"]["type"].as_str());
            let is_system = path == "/"
                || matches!(kind, Some("Socket" | "CharDevice"))
                || SYSTEM_DIRECTORIES.iter().any(|directory| Path::new(path).starts_with(directory));
            (!is_system && written.iter().any(|mount| mount["name"] == volume["name"]))
                .then(|| Cause::HostPath(path.into()))
        })
    }
}

impl Cause {
    /// What the operator can do about any workload with a cause of this kind.
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::LocalVolume(_) | Self::HostPath(_) => {
                "copy the data to a volume that a remaining Node can use, and move the pod to that volume"
            }
            Self::NoController => "delete a pod that has no controller, or run it from a Deployment",
            Self::NoNode | Self::Unavailable(_) => "add a Node, or make one Ready and uncordon it",
            Self::NodeName(_) => "take nodeName out of the pod's template",
            Self::NodeSelector(_) | Self::NodeAffinity => {
                "give a remaining Node the labels that the pod selects, or change its template"
            }
            Self::Taints(_) => "add a Node without those taints, or a toleration to the pod's template",
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LocalVolume(name) => write!(f, "no remaining Node has its volume {name}"),
            Self::HostPath(path) => write!(f, "it keeps data in the host's {path}"),
            Self::NoController => f.write_str("no controller would replace it"),
            Self::NoNode => f.write_str("no Node remains"),
            Self::NodeName(name) => write!(f, "its controller sets nodeName to {name}"),
            Self::NodeSelector(labels) => write!(f, "no remaining Node fits its nodeSelector {labels}"),
            Self::NodeAffinity => f.write_str("no remaining Node fits its required node affinity"),
            Self::Taints(taints) => {
                write!(f, "it does not tolerate {} on the remaining Nodes that fit", text::list(taints))
            }
            Self::Unavailable(nodes) => {
                write!(f, "the remaining Nodes that fit are cordoned or not Ready: {}", text::list(nodes))
            }
        }
    }
}
