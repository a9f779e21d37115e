//! Before a move: which workloads and volumes can run only on legacy hosts.
//!
//! The objects pass through one at a time, and only what is stranded is kept. The verdict is that of the drain, with
//! Nodes that stand for the planned machines.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::PodSpec;
use serde::Serialize;

use super::hosts::{NodeList, Workers, ready_node};
use super::registration::{
    self, CONTROL_PLANE_LABEL, HOSTNAME_LABEL, NO_BALANCER_LABEL, Origin, Registration,
};
use super::volumes::VolumeList;
use super::{Cause, matching};
use crate::gate::{Controller, Node, Object, Pod, Workload};

/// Bounds the memory, for each stage.
const MOST_KEPT: usize = 2000;
pub const MOST_HOSTS: usize = 5;
/// No Node can have this name, so no pod can name it.
const UNKNOWN_NAME: &str = "a new machine";

/// When a host goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    ControlPlanes,
    /// Only if the operator drains them.
    Workers,
}

/// The Nodes that a template will add.
#[derive(Debug, Clone, Default)]
pub struct NewNodes {
    pub control_planes: Registration,
    pub pools: Vec<Pool>,
}

/// A MachineDeployment or a MachinePool.
#[derive(Debug, Clone, Default)]
pub struct Pool {
    pub registration: Registration,
    /// It has no replicas until the operator replaces the workers.
    pub is_empty: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tie {
    /// Up to one more than [`MOST_HOSTS`]. Empty if the objects do not tell.
    pub hosts: BTreeSet<String>,
    pub cause: Cause,
    /// A volume's claim.
    pub claim: Option<String>,
}

#[derive(Debug, Default)]
pub struct Ties {
    pub kept: BTreeMap<Workload, Tie>,
    /// There are more than those in `kept`.
    pub is_cut_short: bool,
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub control_planes: Vec<Node>,
    pub ties: BTreeMap<Stage, Ties>,
    /// The keys of the control planes' labels that something selects, each with one workload that does.
    pub selected: BTreeMap<String, Workload>,
    /// What the control planes share, and a template can give to new ones.
    pub shared: Registration,
}

pub struct Survey {
    workers: Workers,
    volumes: VolumeList,
    /// The new Nodes by the time that the legacy control planes go, and by the time that the workers do.
    first_new: Vec<Node>,
    all_new: Vec<Node>,
    outcome: Outcome,
}

impl Survey {
    /// `planned` gets what the control planes share. Give the survey the pods next, and then their controllers.
    pub fn new(
        nodes: NodeList,
        volumes: VolumeList,
        planned: impl FnOnce(&Registration) -> NewNodes,
    ) -> Self {
        let (control_planes, workers) = nodes.grouped();
        let mut shared = Registration::shared_by(&control_planes);
        // With such a label, a new Node would get the volume's pod, which would start on an empty directory.
        shared.labels.retain(|key, _| !volumes.host_labels.contains(key));
        let mut planned = planned(&shared);

        let of_kubeadm = [CONTROL_PLANE_LABEL, NO_BALANCER_LABEL].map(|key| (key.into(), String::new()));
        planned.control_planes.labels.extend(of_kubeadm);
        let mut first_new = successors(&control_planes, &planned.control_planes);
        let mut all_new = first_new.clone();
        if planned.pools.is_empty() {
            planned.pools.push(Pool { is_empty: true, ..Pool::default() });
        }
        for pool in &planned.pools {
            let like = if workers.samples.is_empty() { &control_planes } else { &workers.samples };
            let nodes = successors(like, &pool.registration);
            first_new.extend(nodes.iter().filter(|_| !pool.is_empty).cloned());
            all_new.extend(nodes);
        }
        let outcome = Outcome { control_planes, shared, ..Outcome::default() };
        Self { workers, volumes, first_new, all_new, outcome }
    }

    /// Takes a pod that has not finished.
    pub fn pod(&mut self, object: &Object<PodSpec>) {
        let mut pod = Pod::of(object);
        if pod.belongs_to_node {
            return;
        }
        let workload = Workload::that_controls(object).unwrap_or_else(|| Workload::of("Pod", object));
        self.note_selection(&workload, &object.spec);
        pod.pinned_to = pod.node.clone().filter(|_| object.was_created_with_a_node());
        self.bind_claims(&mut pod);
        self.judge(&workload, pod);
    }

    pub fn controller(&mut self, controller: &Controller) {
        let (workload, object) = (&controller.workload, &controller.template);
        if let Some(owner) = Workload::that_controls(object).filter(|_| controller.is_a_revision()) {
            return self.credit_to(workload, &owner);
        }
        self.note_selection(workload, &object.spec);
        let mut pod = controller.next_pod();
        // A DaemonSet has its own directories on every Node, so it is stranded only if it fits none.
        if std::mem::take(&mut pod.belongs_to_node) {
            pod.written_host_paths.clear();
        }
        self.bind_claims(&mut pod);
        let starts =
            controller.claim_templates.iter().map(|it| format!("{}/{it}-{}-", pod.namespace, pod.name));
        for start in starts.collect::<Vec<_>>() {
            for volume in Vec::from_iter(self.volumes.numbered(&start).map(|it| it.object())) {
                self.judge(workload, Pod { volumes: vec![volume], ..pod.clone() });
            }
        }
        self.judge(workload, pod);
    }

    pub fn finish(mut self) -> Outcome {
        for (claim, volume) in std::mem::take(&mut self.volumes.all) {
            let mut pod = Pod::using(volume.object());
            let Some(workload) = pod.stands_for.take() else { continue };
            self.judge(&workload, Pod { node: volume.used_on, ..pod });
            for tie in self.outcome.ties.values_mut().filter_map(|ties| ties.kept.get_mut(&workload)) {
                tie.claim = claim.contains('/').then(|| claim.clone());
            }
        }
        self.outcome
    }

    fn bind_claims(&mut self, pod: &mut Pod) {
        for claim in &pod.claims {
            let Some(volume) = self.volumes.all.get_mut(&format!("{}/{claim}", pod.namespace)) else {
                continue;
            };
            if !volume.has_affinity() && volume.used_on.is_none() {
                volume.used_on = pod.node.clone();
            }
            pod.volumes.push(volume.object());
        }
    }

    fn note_selection(&mut self, workload: &Workload, spec: &PodSpec) {
        let Outcome { control_planes, selected, .. } = &mut self.outcome;
        for key in matching::selected_keys(spec) {
            if !selected.contains_key(key) && control_planes.iter().any(|node| node.label(key).is_some()) {
                selected.insert(key.into(), workload.clone());
            }
        }
    }

    /// Moves what a ReplicaSet's or a Job's pods have shown to the Deployment or the CronJob.
    fn credit_to(&mut self, revision: &Workload, owner: &Workload) {
        self.outcome.selected.values_mut().filter(|it| *it == revision).for_each(|it| it.clone_from(owner));
        for ties in self.outcome.ties.values_mut() {
            if let Some(tie) = ties.kept.remove(revision) {
                ties.add(owner, tie);
            }
        }
    }

    fn judge(&mut self, workload: &Workload, pod: Pod) {
        let Some((stage, tie)) = self.tie_of(pod) else { return };
        let earlier = self.outcome.ties.get(&Stage::ControlPlanes).and_then(|it| it.kept.get(workload));
        if stage == Stage::ControlPlanes || earlier.is_none_or(|it| it.cause != tie.cause) {
            self.outcome.ties.entry(stage).or_default().add(workload, tie);
        }
    }

    fn tie_of(&self, mut pod: Pod) -> Option<(Stage, Tie)> {
        let control_planes = &self.outcome.control_planes;
        let is_a_control_plane = |name: &str| control_planes.iter().any(|node| node.name() == name);
        // Nearly every pod is on a worker, and that case needs no look at the other workers.
        let is_on_a_worker = pod.node.as_deref().is_some_and(|name| !is_a_control_plane(name));
        let (named, others) = if is_on_a_worker { Default::default() } else { self.workers.named_by(&pod) };
        let workers = || self.workers.samples.iter().chain(&named).chain(&others);

        let (mut hosts, mut leaves_first) = (BTreeSet::from_iter(pod.node.clone()), !is_on_a_worker);
        if pod.node.is_none() {
            // What has no pod is judged as if one ran on a Node that fits. If none does, the move changes nothing.
            let fitting = pod.fitting(&Vec::from_iter(control_planes.iter().chain(workers()))).ok()?;
            let names = || fitting.iter().map(|node| node.name());
            leaves_first = names().all(is_a_control_plane);
            if leaves_first || names().all(|name| named.iter().any(|node| node.name() == name)) {
                hosts = names().take(MOST_HOSTS + 1).map(Into::into).collect();
            }
            pod.node = names().next().map(Into::into);
        }
        let own = ready_node(pod.node.as_deref()?, Default::default(), Vec::new());
        let first =
            leaves_first.then(|| pod.stranded_by(&[&own], &Vec::from_iter(workers().chain(&self.first_new))));
        let later = || {
            let has_workers = !self.workers.samples.is_empty();
            has_workers.then(|| pod.stranded_by(&[&own], &Vec::from_iter(&self.all_new)))?
        };
        let (stage, cause) = match first.flatten() {
            Some(cause) => (Stage::ControlPlanes, cause),
            None => (Stage::Workers, later()?),
        };
        // A pod that first moves from a control plane to a worker is tied to that worker.
        hosts.retain(|_| leaves_first == (stage == Stage::ControlPlanes));
        Some((stage, Tie { hosts, cause, claim: None }))
    }
}

impl Ties {
    fn add(&mut self, workload: &Workload, tie: Tie) {
        let is_full = self.kept.len() >= MOST_KEPT;
        match self.kept.get_mut(workload) {
            Some(known) => {
                let room = (MOST_HOSTS + 1).saturating_sub(known.hosts.len());
                known.hosts.extend(tie.hosts.into_iter().take(room));
            }
            None if is_full => self.is_cut_short = true,
            None => _ = self.kept.insert(workload.clone(), tie),
        }
    }
}

impl Outcome {
    /// What `generate template` gives the new control planes.
    pub fn carried(&self) -> Registration {
        let mut carried = self.shared.clone();
        carried.labels.retain(|key, _| self.selected.contains_key(key));
        carried
    }
}

/// A new Node for each kind of machine among `legacy`. It is taken to have the same hardware and zone.
fn successors(legacy: &[Node], given: &Registration) -> Vec<Node> {
    let kinds = BTreeSet::from_iter(legacy.iter().map(|node| Origin::Machine.labels(node)));
    let lasting = || given.taints.iter().filter(|taint| !registration::is_passing(taint)).cloned().collect();
    let node = |mut labels: registration::Labels| {
        labels.extend(given.labels.clone());
        labels.insert(HOSTNAME_LABEL.into(), UNKNOWN_NAME.into());
        ready_node(UNKNOWN_NAME, labels, lasting())
    };
    kinds.into_iter().map(node).collect()
}
