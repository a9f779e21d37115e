//! The legacy Nodes, stored so that thousands fit in little memory, and a pod is matched with only a few of them.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use k8s_openapi::api::core::v1::{NodeCondition, Taint};

use super::registration::{self, Labels};
use crate::gate::{Node, Pod};

type Label = Rc<(String, String)>;

/// Gathers the Nodes, one at a time.
#[derive(Default)]
pub struct NodeList {
    pub control_planes: Vec<Node>,
    workers: Vec<Worker>,
    labels: BTreeSet<Label>,
}

struct Worker {
    name: String,
    labels: Vec<Label>,
    taints: Vec<Taint>,
    is_ready: bool,
    is_cordoned: bool,
    has_provider_id: bool,
}

/// The workers, in groups that differ only in their names and in labels that no second worker has. A pod can tell
/// the workers of a group apart only by naming such a value.
pub(super) struct Workers {
    all: Vec<Worker>,
    groups: Vec<Vec<usize>>,
    /// The first Node of each group.
    pub samples: Vec<Node>,
    /// Each name or value that belongs to one worker, with that worker and its group.
    by_own_value: BTreeSet<(String, usize, usize)>,
}

impl NodeList {
    pub fn add(&mut self, node: Node) {
        if registration::is_control_plane(&node) {
            return self.control_planes.push(node);
        }
        let (name, is_ready, is_cordoned) = (node.name().into(), node.is_ready(), node.is_cordoned());
        let has_provider_id = node.provider_id().is_some();
        let shared = |label| {
            let label = self.labels.get(&label).cloned().unwrap_or_else(|| Rc::new(label));
            self.labels.insert(label.clone());
            label
        };
        let labels = node.metadata.labels.into_iter().flatten().map(shared).collect();
        let taints = node.spec.taints.unwrap_or_default();
        self.workers.push(Worker { name, labels, taints, is_ready, is_cordoned, has_provider_id });
    }

    pub(super) fn grouped(self) -> (Vec<Node>, Workers) {
        let Self { control_planes, workers: all, labels } = self;
        drop(labels);
        // Numbers stay in, because `Gt` and `Lt` select a value without naming it.
        let is_own = |label: &Label| Rc::strong_count(label) == 1 && label.1.parse::<i64>().is_err();
        let (mut numbers, mut groups, mut by_own_value) = (BTreeMap::new(), Vec::new(), BTreeSet::new());
        for (at, worker) in all.iter().enumerate() {
            let labels =
                Vec::from_iter(worker.labels.iter().map(|it| (&it.0, (!is_own(it)).then_some(&it.1))));
            let taints = Vec::from_iter(worker.taints.iter().map(registration::written));
            let likeness = (labels, taints, worker.is_ready, worker.is_cordoned, worker.has_provider_id);
            let group = *numbers.entry(likeness).or_insert(groups.len());
            groups.resize_with(numbers.len(), Vec::new);
            groups[group].push(at);
            let own = worker.labels.iter().filter(|it| is_own(it)).map(|it| &it.1).chain([&worker.name]);
            by_own_value.extend(own.map(|value| (value.clone(), at, group)));
        }
        let samples = groups.iter().map(|group| all[group[0]].node()).collect();
        (control_planes, Workers { all, groups, samples, by_own_value })
    }
}

impl Workers {
    /// The workers that the pod names, and for each of those one of its group that the pod does not name. Together
    /// with `samples`, they stand for all workers.
    pub fn named_by(&self, pod: &Pod) -> (Vec<Node>, Vec<Node>) {
        let holders = |value: &str| {
            self.by_own_value.range((value.to_owned(), 0, 0)..(value.to_owned(), usize::MAX, 0))
        };
        let named: BTreeMap<_, _> = pod.named_values().flat_map(holders).map(|it| (it.1, it.2)).collect();
        let another = |group: &usize| self.groups[*group].iter().find(|at| !named.contains_key(at));
        let others = BTreeSet::from_iter(named.values().filter_map(another));
        let node = |at: &usize| self.all[*at].node();
        (named.keys().map(node).collect(), others.into_iter().map(node).collect())
    }
}

impl Worker {
    fn node(&self) -> Node {
        let labels = self.labels.iter().map(|label| (**label).clone()).collect();
        let mut node = ready_node(&self.name, labels, self.taints.clone());
        node.status.conditions.take_if(|_| !self.is_ready);
        node.spec.unschedulable = Some(self.is_cordoned);
        node.spec.provider_id = self.has_provider_id.then(|| self.name.clone());
        node
    }
}

pub(super) fn ready_node(name: &str, labels: Labels, taints: Vec<Taint>) -> Node {
    let ready = NodeCondition { type_: "Ready".into(), status: "True".into(), ..NodeCondition::default() };
    let mut node = Node::default();
    (node.metadata.name, node.metadata.labels) = (Some(name.into()), Some(labels));
    (node.spec.taints, node.status.conditions) = (Some(taints), Some(vec![ready]));
    node
}
