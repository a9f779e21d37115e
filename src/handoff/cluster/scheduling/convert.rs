//! From the partial kinds to the planner's. A detour through JSON would be shorter, and several times slower.

use k8s_openapi::api::core::v1;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{
    FieldsV1, ManagedFieldsEntry, ObjectMeta, OwnerReference, Time,
};
use planner::gate::{Node, Object, PersistentVolume};

use super::kinds;
use crate::handoff::cluster::objects::{
    Container, HostPath, NodeSelector, PodSpec, Requirement, SelectorTerm,
};

fn all<From, To>(items: Vec<From>, convert: impl Fn(From) -> To) -> Option<Vec<To>> {
    Some(items.into_iter().map(convert).collect())
}

impl From<kinds::Node> for Node {
    fn from(kinds::Node { metadata, spec, status }: kinds::Node) -> Self {
        let taint = |kinds::Taint { key, value, effect }| v1::Taint {
            key,
            value: Some(value),
            effect,
            time_added: None,
        };
        let condition = |kinds::Condition { r#type, status }| v1::NodeCondition {
            type_: r#type,
            status,
            ..Default::default()
        };
        let mut node = Self::default();
        (node.metadata.name, node.metadata.labels) = (Some(metadata.name), Some(metadata.labels));
        (node.spec.provider_id, node.spec.unschedulable) = (spec.provider_id, Some(spec.unschedulable));
        (node.spec.taints, node.status.conditions) =
            (all(spec.taints, taint), all(status.conditions, condition));
        node
    }
}

impl From<kinds::Volume> for PersistentVolume {
    fn from(kinds::Volume { metadata, spec }: kinds::Volume) -> Self {
        let claim = |kinds::ClaimReference { namespace, name }| v1::ObjectReference {
            namespace: Some(namespace),
            name: Some(name),
            ..Default::default()
        };
        let required = selector(spec.node_affinity.required);
        let spec = v1::PersistentVolumeSpec {
            host_path: spec.source.host_path.map(host_path),
            local: spec.source.local.map(|_| Default::default()),
            claim_ref: spec.claim_ref.map(claim),
            node_affinity: required.map(|it| v1::VolumeNodeAffinity { required: Some(it) }),
            ..Default::default()
        };
        Self { metadata: object_meta(metadata), spec, ..Self::default() }
    }
}

pub fn pod(metadata: kinds::Metadata, spec: PodSpec) -> Object<v1::PodSpec> {
    let node_affinity = spec.affinity.node_affinity;
    let node_affinity = v1::NodeAffinity {
        required_during_scheduling_ignored_during_execution: selector(
            node_affinity.required_during_scheduling_ignored_during_execution,
        ),
        preferred_during_scheduling_ignored_during_execution: all(
            node_affinity.preferred_during_scheduling_ignored_during_execution,
            |it| v1::PreferredSchedulingTerm { preference: term(it.preference), weight: 1 },
        ),
    };
    let mut volumes = spec.volumes;
    volumes.retain(|it| it.source.host_path.is_some() || it.source.persistent_volume_claim.is_some());
    let spec = v1::PodSpec {
        node_name: Some(spec.node_name),
        node_selector: Some(spec.node_selector),
        affinity: Some(v1::Affinity { node_affinity: Some(node_affinity), ..Default::default() }),
        tolerations: all(spec.tolerations, |it| v1::Toleration {
            key: Some(it.key),
            operator: Some(it.operator),
            value: Some(it.value),
            effect: Some(it.effect),
            ..Default::default()
        }),
        topology_spread_constraints: all(spec.topology_spread_constraints, |it| {
            v1::TopologySpreadConstraint { topology_key: it.topology_key, ..Default::default() }
        }),
        volumes: all(volumes, |it| v1::Volume {
            name: it.name,
            host_path: it.source.host_path.map(host_path),
            persistent_volume_claim: (it.source.persistent_volume_claim).map(|it| {
                v1::PersistentVolumeClaimVolumeSource { claim_name: it.claim_name, read_only: None }
            }),
            ..Default::default()
        }),
        containers: spec.containers.into_iter().map(container).collect(),
        init_containers: all(spec.init_containers, container),
        ..Default::default()
    };
    Object { metadata: object_meta(metadata), spec, ..Object::default() }
}

fn object_meta(mut metadata: kinds::Metadata) -> ObjectMeta {
    // These are half of a pod, and only this one field is looked for.
    metadata.managed_fields.retain(|it| memchr::memmem::find(&it.fields_v1.json, b"f:nodeName").is_some());
    ObjectMeta {
        name: Some(metadata.name),
        namespace: Some(metadata.namespace),
        uid: Some(metadata.uid),
        deletion_timestamp: metadata.deletion_timestamp.map(|_| Time(Default::default())),
        owner_references: all(metadata.owner_references, |kinds::Owner { kind, name, uid, controller }| {
            OwnerReference { kind, name, uid, controller: Some(controller), ..Default::default() }
        }),
        managed_fields: all(metadata.managed_fields, |it| ManagedFieldsEntry {
            fields_v1: serde_json::from_slice(&it.fields_v1.json).ok().map(FieldsV1),
            ..Default::default()
        }),
        ..Default::default()
    }
}

fn container(container: Container) -> v1::Container {
    let volume_mounts = all(container.volume_mounts, |it| v1::VolumeMount {
        name: it.name,
        read_only: Some(it.read_only),
        ..Default::default()
    });
    v1::Container { image: Some(container.image), volume_mounts, ..Default::default() }
}

fn host_path(HostPath { path, r#type }: HostPath) -> v1::HostPathVolumeSource {
    v1::HostPathVolumeSource { path, type_: Some(r#type) }
}

/// The API admits no selector without a term, so that stands for an absent one.
fn selector(selector: NodeSelector) -> Option<v1::NodeSelector> {
    let node_selector_terms = all(selector.node_selector_terms, term).filter(|terms| !terms.is_empty())?;
    Some(v1::NodeSelector { node_selector_terms })
}

fn term(term: SelectorTerm) -> v1::NodeSelectorTerm {
    let requirement = |Requirement { key, operator, values }| v1::NodeSelectorRequirement {
        key,
        operator,
        values: Some(values),
    };
    v1::NodeSelectorTerm {
        match_expressions: all(term.match_expressions, requirement),
        match_fields: all(term.match_fields, requirement),
    }
}
