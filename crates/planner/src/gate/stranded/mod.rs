//! Whether a pod can run elsewhere, with its data, once its Node is drained.
//!
//! This checks what the pod's spec and volumes require of a Node. It ignores free resources and affinity between
//! pods, which change whenever a pod is scheduled.

pub mod difference;
pub mod hosts;
mod matching;
pub mod registration;
pub mod survey;
#[cfg(test)]
mod tests;
pub mod volumes;

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use super::{Node, Pod};
use crate::text;

const MOST_PODS: usize = 20;
const MOST_NODES: usize = 5;
/// Every host has its own copy of these directories, so a pod that writes there loses no data by moving.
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
    /// These Nodes fit the pod, but are cordoned or not Ready.
    Unavailable(Vec<String>),
}

impl Pod {
    /// Why the pod cannot run on a `remaining` Node once the `leaving` ones are drained. `None` if it can.
    pub fn stranded_by(&self, leaving: &[&Node], remaining: &[&Node]) -> Option<Cause> {
        // A terminating pod with a controller is still checked, because its replacement needs a Node.
        if self.belongs_to_node || (self.is_terminating && self.controller.is_none()) {
            return None;
        }
        match &self.node {
            Some(own) if leaving.iter().any(|node| node.name() == own) => {
                let no_controller = self.controller.is_none().then_some(Cause::NoController);
                self.data_on_the_host().or(no_controller).or_else(|| self.unschedulable_on(remaining))
            }
            Some(_) => None,
            // An unscheduled pod that fits a leaving Node may be restarting, so it must fit a remaining Node too.
            None => self.fitting(leaving).ok().and_then(|_| self.unschedulable_on(remaining)),
        }
    }

    /// Why none of these Nodes can run the pod now.
    pub fn unschedulable_on(&self, nodes: &[&Node]) -> Option<Cause> {
        match self.fitting(nodes) {
            Err(cause) => Some(cause),
            Ok(fitting) if fitting.iter().any(|node| matching::is_available(self, node)) => None,
            Ok(fitting) => Some(Cause::Unavailable(fitting.iter().map(|it| it.name().into()).collect())),
        }
    }

    /// Whether the Node meets the pod's constraints, Ready or not.
    pub fn fits(&self, node: &Node) -> bool {
        self.fitting(&[node]).is_ok()
    }

    /// The Nodes' names and the labels' values that the pod and its volumes ask for, or avoid.
    pub fn named_values(&self) -> impl Iterator<Item = &str> {
        let selectors =
            self.volumes.iter().filter_map(|it| it.required_affinity()).chain(&self.required_affinity);
        let values = selectors.flat_map(matching::requirements).flat_map(|it| &it.values).flatten();
        values.chain(self.node_selector.values()).chain(&self.pinned_to).map(String::as_str)
    }

    /// The Nodes that meet the pod's constraints, whether or not they are Ready. Fails with the first that none
    /// meets.
    fn fitting<'a>(&self, nodes: &[&'a Node]) -> Result<Vec<&'a Node>, Cause> {
        let mut left = nodes.to_vec();
        let mut keep = |fits: &dyn Fn(&Node) -> bool, cause: Cause| {
            left.retain(|node| fits(node));
            if left.is_empty() { Err(cause) } else { Ok(()) }
        };
        for volume in &self.volumes {
            if let Some(required) = volume.required_affinity() {
                keep(&|node| matching::selects(required, node), Cause::LocalVolume(volume.name().into()))?;
            }
        }
        keep(&|_| true, Cause::NoNode)?;
        if let Some(name) = &self.pinned_to {
            keep(&|node| node.name() == name, Cause::NodeName(name.clone()))?;
        }
        let labels = || self.node_selector.iter();
        let shown = text::joined(labels().map(|(key, value)| format!("{key}={value}")), ",");
        keep(
            &|node| labels().all(|(key, value)| node.label(key) == Some(value)),
            Cause::NodeSelector(shown),
        )?;
        if let Some(required) = &self.required_affinity {
            keep(&|node| matching::selects(required, node), Cause::NodeAffinity)?;
        }

        let taints = left.iter().flat_map(|node| matching::barring_taints(self, node)).collect();
        left.retain(|node| matching::barring_taints(self, node).next().is_none());
        if left.is_empty() { Err(Cause::Taints(taints)) } else { Ok(left) }
    }

    /// Finds data in a `hostPath`. The scheduler would move such a pod, and it would start with an empty directory.
    fn data_on_the_host(&self) -> Option<Cause> {
        let untied =
            self.volumes.iter().find(|it| it.spec.host_path.is_some() && it.spec.node_affinity.is_none());
        let with_data = self.written_host_paths.iter().find(|it| {
            it.path != "/"
                && !matches!(it.type_.as_deref(), Some("Socket" | "CharDevice"))
                && !SYSTEM_DIRECTORIES.iter().any(|directory| Path::new(&it.path).starts_with(directory))
        });
        let untied = untied.map(|volume| Cause::LocalVolume(volume.name().into()));
        untied.or(with_data.map(|it| Cause::HostPath(it.path.clone())))
    }
}

/// "default/db-0 on legacy-1 (no remaining Node has its volume data)".
pub fn line((pod, cause): &(&Pod, Cause)) -> String {
    match (&pod.stands_for, pod.volumes.first().and_then(|it| it.claim()), &pod.node) {
        (Some(volume), Some(claim), _) => format!("{volume} (the claim {claim} is bound to it)"),
        (Some(workload), ..) => format!("{workload} ({cause})"),
        (.., Some(node)) => format!("{} on {node} ({cause})", pod.path()),
        _ => format!("{} ({cause})", pod.path()),
    }
}

pub fn described(stranded: &[(&Pod, Cause)]) -> String {
    text::first(stranded.iter().map(line), MOST_PODS, "; ")
}

pub fn remedies(stranded: &[(&Pod, Cause)]) -> String {
    text::joined(stranded.iter().map(|(_, cause)| cause.remedy()).collect::<BTreeSet<_>>(), "; ")
}

impl Cause {
    /// What the operator can do about any pod with a cause of this kind.
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::LocalVolume(_) => {
                "copy the data to a volume that a remaining Node can use, move its pods there, and delete the old claim"
            }
            Self::HostPath(_) => {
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
                let nodes = text::first(nodes, MOST_NODES, ", ");
                write!(f, "the remaining Nodes that fit are cordoned or not Ready: {nodes}")
            }
        }
    }
}
