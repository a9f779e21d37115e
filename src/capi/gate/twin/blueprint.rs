//! A twin's four objects, as KubeadmControlPlane would have made them. Plain data.

use serde_json::{Value, json};

use crate::capi::gate::machine::{ATTEMPT_LABEL, CONTROL_PLANE_LABEL, Machine, PLACE_LABEL};
use crate::capi::gate::sight::Objects;
use crate::capi::{CLUSTER_NAME_LABEL, machine_template_reference};
use crate::handoff::model::record::AttemptId;
use crate::kube::{name_of, uid_of};

const CONTROL_PLANE_NAME_LABEL: &str = "cluster.x-k8s.io/control-plane-name";
/// Up to Cluster API 1.11, KubeadmControlPlane judges a Machine's ClusterConfiguration by this copy.
const CONFIGURATION_ANNOTATION: &str = "controlplane.cluster.x-k8s.io/kubeadm-cluster-configuration";

/// The place in a handoff that a twin is made for.
#[derive(Debug, Clone, Copy)]
pub struct Vacancy {
    pub attempt: AttemptId,
    pub place: usize,
}

impl Vacancy {
    fn labels(self) -> Value {
        json!({ATTEMPT_LABEL: self.attempt.0.to_string(), PLACE_LABEL: self.place.to_string()})
    }

    pub fn is_filled_by(self, object: &Value) -> bool {
        let labels = self.labels();
        [ATTEMPT_LABEL, PLACE_LABEL].iter().all(|key| object["metadata"]["labels"][key] == labels[key])
    }
}

pub struct Blueprint<'a> {
    /// Of all four objects.
    pub name: &'a str,
    pub vacancy: Vacancy,
    /// The Machine that it is a twin of.
    pub model: &'a Machine,
    pub objects: &'a Objects,
}

/// Who owns an object, and whether as its controller.
enum Owner<'a> {
    Controller(&'a Value),
    /// The Machine takes the object over. Until then it goes with this owner.
    Interim(&'a Value),
}

impl Blueprint<'_> {
    pub fn config(&self, models_config: &Value) -> Value {
        json!({
            "apiVersion": models_config["apiVersion"],
            "kind": models_config["kind"],
            "metadata": self.metadata(Owner::Interim(&self.objects.control_plane), &Value::Null),
            "spec": models_config["spec"],
        })
    }

    /// Without its data, which holds the CAs' keys and so stays out of every plan.
    pub fn secret(&self, config: &Value) -> Value {
        let mut labels = self.vacancy.labels();
        labels[CLUSTER_NAME_LABEL] = json!(name_of(&self.objects.cluster));
        json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": self.name, "labels": labels, "ownerReferences": Owner::Controller(config).references()},
            "type": "cluster.x-k8s.io/secret",
        })
    }

    pub fn infrastructure(&self, template: &Value) -> Value {
        let kind = template["kind"].as_str().unwrap_or_default();
        let group = template["apiVersion"].as_str().and_then(|it| it.split('/').next()).unwrap_or_default();
        let inner = &template["spec"]["template"];
        let mut metadata = self.metadata(Owner::Interim(&self.objects.control_plane), &inner["metadata"]);
        // By these, KubeadmControlPlane judges whether the machine is up to date.
        metadata["annotations"]["cluster.x-k8s.io/cloned-from-name"] = json!(name_of(template));
        metadata["annotations"]["cluster.x-k8s.io/cloned-from-groupkind"] = json!(format!("{kind}.{group}"));
        json!({
            "apiVersion": template["apiVersion"],
            "kind": machine_kind(kind),
            "metadata": metadata,
            "spec": overlaid(&[&inner["spec"]]),
        })
    }

    pub fn machine(&self, failure_domain: Option<&str>) -> Value {
        let (model, control_plane) = (&self.model.0, &self.objects.control_plane);
        let mut metadata = self.metadata(Owner::Controller(control_plane), &Value::Null);
        let configuration = picked(&model["metadata"]["annotations"], &[CONFIGURATION_ANNOTATION]);
        metadata["annotations"] =
            overlaid(&[&metadata["annotations"], &configuration, &Machine::protection(true)]);

        let mut spec = picked(&model["spec"], &["clusterName", "version"]);
        // With its data named already, the bootstrap provider neither waits for the init lock nor writes a join.
        spec["bootstrap"] = json!({"configRef": self.renamed(&model["spec"]["bootstrap"]["configRef"]), "dataSecretName": self.name});
        let template = machine_template_reference(control_plane);
        spec["infrastructureRef"] = self.renamed(template);
        spec["infrastructureRef"]["kind"] =
            json!(machine_kind(template["kind"].as_str().unwrap_or_default()));
        if let Some(domain) = failure_domain {
            spec["failureDomain"] = json!(domain);
        }
        json!({"apiVersion": model["apiVersion"], "kind": "Machine", "metadata": metadata, "spec": spec})
    }

    /// `base` has labels and annotations that give way to the control plane's.
    fn metadata(&self, owner: Owner<'_>, base: &Value) -> Value {
        let wanted = &self.objects.control_plane["spec"]["machineTemplate"]["metadata"];
        let belonging = [CLUSTER_NAME_LABEL, CONTROL_PLANE_LABEL, CONTROL_PLANE_NAME_LABEL];
        let belonging = picked(&self.model.0["metadata"]["labels"], &belonging);
        json!({
            "name": self.name,
            "labels": overlaid(&[&base["labels"], &wanted["labels"], &belonging, &self.vacancy.labels()]),
            "annotations": overlaid(&[&base["annotations"], &wanted["annotations"]]),
            "ownerReferences": owner.references(),
        })
    }

    /// A reference of either API version, to the twin's object of that kind.
    fn renamed(&self, reference: &Value) -> Value {
        let mut renamed = picked(reference, &["apiGroup", "apiVersion", "kind", "namespace"]);
        renamed["name"] = json!(self.name);
        renamed
    }
}

impl Owner<'_> {
    fn references(&self) -> Value {
        let (Self::Controller(owner) | Self::Interim(owner)) = self;
        let mut reference = picked(owner, &["apiVersion", "kind"]);
        (reference["name"], reference["uid"]) = (json!(name_of(owner)), json!(uid_of(owner)));
        if matches!(self, Self::Controller(_)) {
            (reference["controller"], reference["blockOwnerDeletion"]) = (json!(true), json!(true));
        }
        json!([reference])
    }
}

/// The kind that a provider's template is for.
pub fn machine_kind(template_kind: &str) -> &str {
    template_kind.strip_suffix("Template").unwrap_or(template_kind)
}

/// A mapping with those of `keys` that `mapping` has.
pub fn picked(mapping: &Value, keys: &[&str]) -> Value {
    Value::Object(keys.iter().filter_map(|key| Some((key.to_string(), mapping.get(key)?.clone()))).collect())
}

/// One mapping, in which later layers win.
fn overlaid(layers: &[&Value]) -> Value {
    Value::Object(layers.iter().filter_map(|layer| layer.as_object().cloned()).flatten().collect())
}
