//! What pods belong to, and what may create a pod later.

use std::fmt;

use k8s_openapi::api::core::v1::PodSpec;
use serde::Serialize;

use super::{Object, Pod};

pub(super) const VOLUME: &str = "PersistentVolume";

/// The name of a controller, of a pod that has none, or of a volume.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Workload {
    pub kind: String,
    /// Empty for a volume.
    pub namespace: String,
    pub name: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
pub enum ControllerKind {
    CronJob,
    DaemonSet,
    Deployment,
    Job,
    ReplicaSet,
    ReplicationController,
    StatefulSet,
}

/// An object with a pod template.
#[derive(Debug, Clone)]
pub struct Controller {
    pub kind: ControllerKind,
    pub workload: Workload,
    /// The controller's own metadata, with its template's spec.
    pub template: Object<PodSpec>,
    /// The names of a StatefulSet's volumeClaimTemplates.
    pub claim_templates: Vec<String>,
    /// It may have no pod now, and create one later.
    pub is_idle: bool,
}

impl Workload {
    pub fn of<Spec>(kind: &str, object: &Object<Spec, impl Sized>) -> Self {
        Self { kind: kind.into(), namespace: object.namespace().into(), name: object.name().into() }
    }

    pub fn is_a_volume(&self) -> bool {
        self.kind == VOLUME
    }

    pub fn that_controls(object: &Object<PodSpec>) -> Option<Self> {
        let owner = object.controller()?;
        Some(Self { name: owner.name.clone(), ..Self::of(&owner.kind, object) })
    }
}

impl Controller {
    pub fn new(kind: ControllerKind, template: Object<PodSpec>, is_idle: bool) -> Self {
        let workload = Workload::of(kind.into(), &template);
        Self { kind, workload, template, claim_templates: Vec::new(), is_idle }
    }

    /// Whether it is one revision of a Deployment, or one run of a CronJob. Its owner has the template that counts.
    pub fn is_a_revision(&self) -> bool {
        match self.kind {
            ControllerKind::ReplicaSet => self.template.controller().is_some(),
            ControllerKind::Job => self.template.is_owned_by(ControllerKind::CronJob.into()),
            _ => false,
        }
    }

    /// The pod that it would create next, before the scheduler has seen it.
    pub fn next_pod(&self) -> Pod {
        let pod = Pod::of(&self.template);
        Pod {
            stands_for: Some(self.workload.clone()),
            controller: Some(pod.uid.clone()),
            belongs_to_node: self.kind == ControllerKind::DaemonSet,
            pinned_to: pod.node.clone(),
            node: None,
            ..pod
        }
    }
}

/// "the Deployment shop/web".
impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, namespace, name } = self;
        write!(f, "the {kind} {namespace}{}{name}", if namespace.is_empty() { "" } else { "/" })
    }
}
