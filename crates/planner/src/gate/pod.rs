//! A pod, reduced to the fields that decide whether it can be evicted. This saves memory in a large cluster.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{HostPathVolumeSource, NodeSelector, PodSpec, Toleration, Volume};

use super::workload::VOLUME;
use super::{Object, PersistentVolume, Workload};

#[derive(Debug, Clone, Default)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// The Node's name. `None` until the pod is scheduled.
    pub node: Option<String>,
    /// Its controller's UID.
    pub controller: Option<String>,
    pub is_terminating: bool,
    /// A DaemonSet's pod or a mirror pod, which a drain leaves alone.
    pub belongs_to_node: bool,
    pub node_selector: BTreeMap<String, String>,
    pub required_affinity: Option<NodeSelector>,
    pub tolerations: Vec<Toleration>,
    /// The `hostPath` volumes that a container mounts for writing.
    pub written_host_paths: Vec<HostPathVolumeSource>,
    /// The names of its PersistentVolumeClaims.
    pub claims: Vec<String>,
    /// The volumes bound to `claims`. The caller fills in this and `pinned_to`, from other objects.
    pub volumes: Vec<PersistentVolume>,
    /// The `nodeName` that the controller would give a replacement pod, bypassing the scheduler.
    pub pinned_to: Option<String>,
    /// Set if no such pod exists, and this one stands for a workload's next pod, or for a volume's user.
    pub stands_for: Option<Workload>,
}

impl Object<PodSpec> {
    /// The scheduler's binding adds no managed field, so a managed `nodeName` was set when the pod was created.
    pub fn was_created_with_a_node(&self) -> bool {
        let mut fields = self.metadata.managed_fields.iter().flatten().filter_map(|it| it.fields_v1.as_ref());
        fields.any(|it| it.0["f:spec"]["f:nodeName"].is_object())
    }
}

impl Pod {
    pub fn of(pod: &Object<PodSpec>) -> Self {
        let spec = &pod.spec;
        let belongs_to_node = pod.annotation("kubernetes.io/config.mirror").is_some()
            || pod.is_owned_by("Node")
            || pod.is_owned_by("DaemonSet");
        let is_written = |volume: &&Volume| {
            let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
            let mut mounts = containers.flat_map(|container| container.volume_mounts.iter().flatten());
            mounts.any(|mount| mount.name == volume.name && mount.read_only != Some(true))
        };
        // Each pod gets a new ephemeral volume, so its claim matters only if the pod is not evicted.
        let claim_of = |volume: &Volume| match volume.ephemeral.is_some() && belongs_to_node {
            true => Some(format!("{}-{}", pod.name(), volume.name)),
            false => volume.persistent_volume_claim.as_ref().map(|claim| claim.claim_name.clone()),
        };
        let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.clone());
        let volumes = || spec.volumes.iter().flatten();
        Self {
            namespace: pod.namespace().into(),
            name: pod.name().into(),
            uid: pod.uid().into(),
            node: spec.node_name.clone().filter(|name| !name.is_empty()),
            controller: pod.controller().map(|owner| owner.uid.clone()),
            is_terminating: pod.is_deleting(),
            belongs_to_node,
            node_selector: spec.node_selector.clone().unwrap_or_default(),
            required_affinity: affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution),
            tolerations: spec.tolerations.clone().unwrap_or_default(),
            written_host_paths: volumes().filter(is_written).filter_map(|it| it.host_path.clone()).collect(),
            claims: volumes().filter_map(claim_of).collect(),
            ..Self::default()
        }
    }

    /// A pod that asks nothing of a Node but this volume.
    pub fn using(volume: PersistentVolume) -> Self {
        Self {
            stands_for: Some(Workload::of(VOLUME, &volume)),
            controller: Some(String::new()),
            tolerations: vec![Toleration { operator: Some("Exists".into()), ..Toleration::default() }],
            volumes: vec![volume],
            ..Self::default()
        }
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}
