//! A Kubernetes object of any kind, and the built-in kinds that the gate reads.

use std::fmt;

use k8s_openapi::api::core::v1::{NodeSelector, NodeSpec, NodeStatus, PersistentVolumeSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
pub use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Object<Spec = IgnoredAny, Status = IgnoredAny> {
    pub api_version: String,
    pub kind: String,
    pub metadata: ObjectMeta,
    pub spec: Spec,
    pub status: Status,
    /// A Secret's type. Empty for other kinds.
    pub r#type: String,
}

pub type Node = Object<NodeSpec, NodeStatus>;
pub type PersistentVolume = Object<PersistentVolumeSpec>;
/// A Secret without its data, so that no key can end up in a plan.
pub type Secret = Object;

/// Identifies one object. The UID tells it from a later one of the same name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Id {
    pub name: String,
    pub uid: String,
}

impl<Spec, Status> Object<Spec, Status> {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn id(&self) -> Id {
        Id { name: self.name().into(), uid: self.uid().into() }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }

    pub fn is_owned_by(&self, kind: &str) -> bool {
        self.metadata.owner_references.iter().flatten().any(|owner| owner.kind == kind)
    }

    pub fn controller(&self) -> Option<&OwnerReference> {
        self.metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))
    }

    pub fn is_deleting(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn created(&self) -> Option<Timestamp> {
        self.metadata.creation_timestamp.as_ref().map(|time| time.0)
    }

    /// `false` if either time is unknown.
    pub fn was_created_after(&self, time: Option<Timestamp>) -> bool {
        self.created().zip(time).is_some_and(|(created, time)| created > time)
    }
}

impl Node {
    pub fn is_ready(&self) -> bool {
        self.status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True")
    }

    pub fn is_cordoned(&self) -> bool {
        self.spec.unschedulable == Some(true)
    }

    pub fn provider_id(&self) -> Option<&str> {
        self.spec.provider_id.as_deref().filter(|id| !id.is_empty())
    }
}

impl PersistentVolume {
    pub fn required_affinity(&self) -> Option<&NodeSelector> {
        self.spec.node_affinity.as_ref()?.required.as_ref()
    }

    /// The claim that it is or was bound to, as `NAMESPACE/NAME`.
    pub fn claim(&self) -> Option<String> {
        let claim = self.spec.claim_ref.as_ref()?;
        Some(format!("{}/{}", claim.namespace.as_ref()?, claim.name.as_ref()?))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
