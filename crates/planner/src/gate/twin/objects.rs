//! A twin's four objects, as KubeadmControlPlane would have made them.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde_json::{Value, json};

use super::placement;
use crate::gate::cluster_api::{
    CLUSTER_NAME_LABEL, CONTROL_PLANE_LABEL, KubeadmConfig, MachineTemplate, PROTECTION, Reference,
};
use crate::gate::{Machine, Object, Objects};

const CONTROL_PLANE_NAME_LABEL: &str = "cluster.x-k8s.io/control-plane-name";
/// Up to Cluster API 1.11, KubeadmControlPlane judges a Machine's ClusterConfiguration by this copy.
const CONFIGURATION_ANNOTATION: &str = "controlplane.cluster.x-k8s.io/kubeadm-cluster-configuration";

pub struct Twin<'a> {
    /// The name of all four objects.
    pub name: &'a str,
    /// The attempt and the place that the twin is made for.
    pub labels: [(&'a str, &'a str); 2],
    /// The Machine that the twin is copied from.
    pub original: &'a Machine,
    pub objects: &'a Objects,
}

impl Twin<'_> {
    pub fn config(&self, original_config: &KubeadmConfig) -> Value {
        // The Machine will adopt this object. Until then the control plane owns it, for garbage collection.
        let metadata = self.metadata(owner(&self.objects.control_plane), &ObjectMeta::default(), []);
        json!({"apiVersion": original_config.api_version, "kind": original_config.kind, "metadata": metadata, "spec": original_config.spec})
    }

    /// The bootstrap Secret without its data, which holds the CAs' keys and must stay out of a plan.
    pub fn secret(&self, config: &KubeadmConfig) -> Value {
        let labels = self.labels.into_iter().chain([(CLUSTER_NAME_LABEL, self.objects.cluster.name())]);
        let labels = BTreeMap::from_iter(labels);
        let metadata = json!({"name": self.name, "labels": labels, "ownerReferences": [controller(config)]});
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": "cluster.x-k8s.io/secret"})
    }

    pub fn infrastructure(&self, template: &MachineTemplate) -> Value {
        let (control_plane, inner) = (&self.objects.control_plane, &template.spec.template);
        let reference = control_plane.spec.infrastructure_ref();
        let group_kind = format!("{}.{}", reference.kind, reference.group().unwrap_or_default());
        // KubeadmControlPlane reads these annotations to decide whether the machine is up to date.
        let cloned_from = [
            ("cluster.x-k8s.io/cloned-from-name", template.name()),
            ("cluster.x-k8s.io/cloned-from-groupkind", &group_kind),
        ];
        let metadata = self.metadata(owner(control_plane), &inner.metadata, cloned_from);
        let kind = reference.machine_kind();
        json!({"apiVersion": template.api_version, "kind": kind, "metadata": metadata, "spec": inner.spec})
    }

    pub fn machine(&self) -> Value {
        let (original, control_plane) = (self.original, &self.objects.control_plane);
        let configuration =
            original.annotation(CONFIGURATION_ANNOTATION).map(|it| (CONFIGURATION_ANNOTATION, it));
        let annotations = PROTECTION.map(|key| (key, "etcd-handoff")).into_iter().chain(configuration);
        let metadata = self.metadata(controller(control_plane), &ObjectMeta::default(), annotations);

        let own = |it: &Reference| Reference {
            name: self.name.into(),
            kind: it.machine_kind().into(),
            ..it.clone()
        };
        let mut spec = json!({
            "clusterName": original.spec.cluster_name,
            "version": original.spec.version,
            // With `dataSecretName` set, the bootstrap provider neither takes the init lock nor writes a join config.
            "bootstrap": {"configRef": own(&original.spec.bootstrap.config_ref), "dataSecretName": self.name},
            "infrastructureRef": own(control_plane.spec.infrastructure_ref()),
        });
        if let Some(domain) = placement::failure_domain(self.objects) {
            spec["failureDomain"] = json!(domain);
        }
        json!({"apiVersion": original.api_version, "kind": "Machine", "metadata": metadata, "spec": spec})
    }

    /// The control plane's labels and annotations override those of `base`, and `annotations` override both.
    fn metadata<'a>(
        &self,
        owner: OwnerReference,
        base: &ObjectMeta,
        annotations: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> ObjectMeta {
        let wanted = &self.objects.control_plane.spec.machine_template.metadata;
        let membership = [CLUSTER_NAME_LABEL, CONTROL_PLANE_LABEL, CONTROL_PLANE_NAME_LABEL];
        let membership = membership.into_iter().filter_map(|key| Some((key, self.original.label(key)?)));
        ObjectMeta {
            name: Some(self.name.into()),
            labels: Some(merged([&base.labels, &wanted.labels], membership.chain(self.labels))),
            annotations: Some(merged([&base.annotations, &wanted.annotations], annotations)),
            owner_references: Some(vec![owner]),
            ..ObjectMeta::default()
        }
    }
}

fn merged<'a>(
    inherited: [&Option<BTreeMap<String, String>>; 2],
    own: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> BTreeMap<String, String> {
    let own = own.into_iter().map(|(key, value)| (key.into(), value.into()));
    inherited.into_iter().flat_map(|map| map.clone().unwrap_or_default()).chain(own).collect()
}

fn owner<Spec, Status>(object: &Object<Spec, Status>) -> OwnerReference {
    let (api_version, kind) = (object.api_version.clone(), object.kind.clone());
    OwnerReference {
        api_version,
        kind,
        name: object.name().into(),
        uid: object.uid().into(),
        ..Default::default()
    }
}

fn controller<Spec, Status>(object: &Object<Spec, Status>) -> OwnerReference {
    OwnerReference { controller: Some(true), block_owner_deletion: Some(true), ..owner(object) }
}
