//! The documents of a template, and which of them are the Cluster and its control plane.

use anyhow::{Context, Result, bail, ensure};
use planner::gate::cluster_api::{ControlPlane, ControlPlaneSpec};
use serde_json::{Value, json};

use super::class::Rendered;
use super::{tree, v1beta1};
use crate::capi::api_endpoint::ApiEndpoint;
use crate::capi::{ApiVersion, CLUSTER_GROUP, CONTROL_PLANE_GROUP, ClusterName, Warnings};
use crate::kube::{items, name_of};
use crate::report::UsageError;
use crate::yaml::{self, Document};

const INFRASTRUCTURE_GROUP: &str = "infrastructure.cluster.x-k8s.io";

pub struct Documents {
    all: Vec<Document>,
    cluster: usize,
    control_plane: usize,
    pub api_version: ApiVersion,
    /// If the Cluster has a class. `all` then ends with what that makes of it, from the control plane on.
    class: Option<Rendered>,
}

impl Documents {
    /// A Cluster and a KubeadmControlPlane that refer to `{infrastructure}Cluster` and
    /// `{infrastructure}MachineTemplate`, the names that providers give their kinds.
    pub fn skeleton(name: &ClusterName, infrastructure: &str, api_version: ApiVersion) -> Self {
        let control_plane_name = format!("{name}-control-plane");
        let reference =
            |group: &str, kind: &str, name: &str| json!({"apiGroup": group, "kind": kind, "name": name});
        let machines =
            reference(INFRASTRUCTURE_GROUP, &format!("{infrastructure}MachineTemplate"), &control_plane_name);
        let mut all = vec![
            json!({
                "apiVersion": format!("{CLUSTER_GROUP}/v1beta2"),
                "kind": "Cluster",
                "metadata": {"name": name.as_str()},
                "spec": {
                    "controlPlaneRef": reference(CONTROL_PLANE_GROUP, "KubeadmControlPlane", &control_plane_name),
                    "infrastructureRef":
                        reference(INFRASTRUCTURE_GROUP, &format!("{infrastructure}Cluster"), name.as_str()),
                },
            }),
            json!({
                "apiVersion": format!("{CONTROL_PLANE_GROUP}/v1beta2"),
                "kind": "KubeadmControlPlane",
                "metadata": {"name": control_plane_name},
                "spec": {"replicas": 3, "machineTemplate": {"spec": {"infrastructureRef": machines}}},
            }),
        ];
        if api_version == ApiVersion::V1beta1 {
            all.iter_mut().for_each(v1beta1::convert);
        }
        Self {
            all: all.into_iter().map(Document::new).collect(),
            cluster: 0,
            control_plane: 1,
            api_version,
            class: None,
        }
    }

    /// Reads a provider's template, in which the Cluster must be called `name`.
    #[cfg(test)]
    pub fn parse(text: &[u8], name: &str) -> Result<Self> {
        Self::of(objects_in(text)?, Some(name))
    }

    /// Without a `name`, there must be one Cluster.
    pub fn of(mut all: Vec<Document>, name: Option<&str>) -> Result<Self> {
        let cluster = find_cluster(&all, name)?;
        let mut class = None;
        let control_plane = if all[cluster].value["spec"]["topology"].is_null() {
            let reference = &all[cluster].value["spec"]["controlPlaneRef"];
            let control_plane_name = reference["name"].as_str().filter(|_| reference["kind"] == "KubeadmControlPlane").context(
                "its Cluster's controlPlaneRef is not a KubeadmControlPlane; use a flavor based on kubeadm",
            )?;
            find(&all, CONTROL_PLANE_GROUP, "KubeadmControlPlane", control_plane_name)?
        } else {
            let rendered = Rendered::of(&all[cluster].value, &all)?;
            let first = all.len();
            all.extend(rendered.objects().map(Document::new));
            class = Some(rendered);
            first
        };
        let version =
            all[control_plane].value["apiVersion"].as_str().and_then(|text| text.rsplit('/').next());
        let version = version.unwrap_or_default();
        let api_version = version.parse().ok().with_context(|| {
            format!(
                "its KubeadmControlPlane is {version}; use a provider release that writes v1beta2 or v1beta1"
            )
        })?;
        Ok(Self { all, cluster, control_plane, api_version, class })
    }

    /// After a change to the Cluster, which a class's patches may read.
    pub fn render_again(self) -> Result<Self> {
        let Self { mut all, cluster, control_plane, class: Some(_), .. } = self else { return Ok(self) };
        all.truncate(control_plane);
        let name = name_of(&all[cluster].value).to_owned();
        Self::of(all, Some(&name))
    }

    /// With a class, the Cluster holds the number.
    pub fn with_replicas(mut self, replicas: usize) -> Result<Self> {
        let place = match self.class {
            Some(_) => tree::value_at(self.cluster(), &["spec", "topology", "controlPlane", "replicas"]),
            None => tree::value_at(self.control_plane(), &["spec", "replicas"]),
        };
        *place = json!(replicas);
        self.render_again()
    }

    pub fn class(&self) -> Option<&Rendered> {
        self.class.as_ref()
    }

    /// The Cluster, and its KubeadmControlPlane.
    pub fn pair(&self) -> (&Value, &Value) {
        (&self.all[self.cluster].value, &self.all[self.control_plane].value)
    }

    pub fn control_plane_spec(&self) -> Result<ControlPlaneSpec> {
        Ok(crate::kube::read::<ControlPlane>(self.pair().1)?.spec)
    }

    pub fn objects(&self) -> impl Iterator<Item = &Value> {
        self.all.iter().map(|document| &document.value)
    }

    /// The one that the Cluster will have, unless the provider creates it.
    pub fn endpoint(&self) -> Option<ApiEndpoint> {
        self.stated_endpoints().next().map(|(_, endpoint)| endpoint)
    }

    /// Each with its place. kubeadm gets the first.
    pub fn stated_endpoints(&self) -> impl Iterator<Item = (&'static str, ApiEndpoint)> {
        let (cluster, control_plane) = self.pair();
        let configured =
            &control_plane["spec"]["kubeadmConfigSpec"]["clusterConfiguration"]["controlPlaneEndpoint"];
        [
            ("the clusterConfiguration", configured.as_str().and_then(|text| text.parse().ok())),
            ("the Cluster", ApiEndpoint::of(cluster)),
            ("the provider's cluster object", self.infrastructure().and_then(ApiEndpoint::of)),
        ]
        .into_iter()
        .filter_map(|(place, endpoint)| Some((place, endpoint?)))
    }

    pub fn cluster(&mut self) -> &mut Value {
        &mut self.all[self.cluster].value
    }

    pub fn control_plane(&mut self) -> &mut Value {
        &mut self.all[self.control_plane].value
    }

    pub fn config_spec(&mut self) -> &mut Value {
        tree::value_at(self.control_plane(), &["spec", "kubeadmConfigSpec"])
    }

    pub fn infrastructure_reference(&self) -> &Value {
        self.class
            .as_ref()
            .map_or(&self.pair().0["spec"]["infrastructureRef"], Rendered::infrastructure_reference)
    }

    /// The provider's object that the Cluster refers to, if it is here.
    pub fn infrastructure(&self) -> Option<&Value> {
        Some(&self.all[self.position_of(self.infrastructure_reference())?].value)
    }

    pub fn infrastructure_cluster(&mut self) -> Option<&mut Value> {
        self.position_of(self.infrastructure_reference()).map(|at| &mut self.all[at].value)
    }

    pub fn machine_template_reference(&self) -> &Value {
        crate::capi::machine_template_reference(&self.all[self.control_plane].value)
    }

    /// The provider's template for the control plane's machines, if it is here.
    pub fn machines(&self) -> Option<&Value> {
        Some(&self.all[self.position_of(self.machine_template_reference())?].value)
    }

    pub fn machine_template(&mut self) -> Option<&mut Value> {
        self.position_of(self.machine_template_reference()).map(|at| &mut self.all[at].value)
    }

    fn position_of(&self, reference: &Value) -> Option<usize> {
        self.objects()
            .position(|it| it["kind"] == reference["kind"] && it["metadata"]["name"] == reference["name"])
    }

    /// This Cluster's MachineDeployments and MachinePools.
    pub fn workers(&mut self) -> impl Iterator<Item = &mut Value> {
        let cluster_name = self.all[self.cluster].value["metadata"]["name"].clone();
        self.values().filter(move |it| {
            (it["kind"] == "MachineDeployment" || it["kind"] == "MachinePool")
                && it["spec"]["clusterName"] == cluster_name
        })
    }

    /// The workers' KubeadmConfigTemplates, but for those that another Cluster in the file uses.
    pub fn worker_configs(&mut self) -> impl Iterator<Item = &mut Value> {
        let own = &self.pair().0["metadata"]["name"];
        let others = self.objects().filter(|it| it["spec"]["clusterName"] != *own);
        let taken: Vec<_> = others
            .filter_map(|it| it.pointer("/spec/template/spec/bootstrap/configRef/name").cloned())
            .collect();
        self.values().filter(move |it| {
            it["kind"] == "KubeadmConfigTemplate" && !taken.contains(&it["metadata"]["name"])
        })
    }

    pub fn values(&mut self) -> impl Iterator<Item = &mut Value> {
        self.all.iter_mut().map(|document| &mut document.value)
    }

    /// Sets the namespace where there is none. References may name one too, so none is changed.
    pub fn move_to(&mut self, namespace: &str) -> Result<()> {
        let present = self.cluster()["metadata"]["namespace"].clone();
        ensure!(
            present.is_null() || present == namespace,
            UsageError(format!(
                "the template's Cluster is in the namespace {present}; give that to --namespace"
            ))
        );
        if present.is_null() {
            for object in self.values().filter(|object| object["metadata"]["namespace"].is_null()) {
                *tree::value_at(object, &["metadata", "namespace"]) = json!(namespace);
            }
        }
        Ok(())
    }

    /// With a class, what was done to its rendered objects becomes its last patch.
    pub fn finish(mut self, warnings: &mut Warnings) -> Result<Vec<Document>> {
        if let Some(class) = self.class {
            let edited = self.all.split_off(self.control_plane);
            class.record_edits(&edited, &mut self.all, warnings)?;
        }
        Ok(self.all)
    }
}

/// The objects in a file, with any `List` opened.
pub fn objects_in(text: &[u8]) -> Result<Vec<Document>> {
    let mut all = Vec::new();
    for (index, document) in yaml::parse(text)?.into_iter().enumerate() {
        let objects = match document.kind() {
            "List" => items(&document.value["items"]).iter().cloned().map(Document::new).collect(),
            _ => vec![document],
        };
        ensure!(
            objects.iter().all(|object| !object.kind().is_empty()),
            "document {} has no `kind`, so it is not a Kubernetes object",
            index + 1
        );
        all.extend(objects);
    }
    Ok(all)
}

pub fn find_cluster(all: &[Document], name: Option<&str>) -> Result<usize> {
    let names: Vec<_> = all
        .iter()
        .filter(|it| is_of(&it.value, CLUSTER_GROUP, "Cluster"))
        .map(|it| name_of(&it.value))
        .collect();
    ensure!(
        name.is_some() || names.len() < 2,
        "it holds the Clusters {}; give a file with one",
        names.join(", ")
    );
    find(all, CLUSTER_GROUP, "Cluster", name.or(names.first().copied()).unwrap_or_default())
}

fn is_of(object: &Value, group: &str, kind: &str) -> bool {
    let api_version = object["apiVersion"].as_str().and_then(|text| text.split_once('/'));
    object["kind"] == kind && api_version.is_some_and(|(its_group, _)| its_group == group)
}

fn find(all: &[Document], group: &str, kind: &str, name: &str) -> Result<usize> {
    let all: Vec<_> = all.iter().map(|document| &document.value).collect();
    let is_kind = |document: &Value| is_of(document, group, kind);
    let named: Vec<_> =
        (0..all.len()).filter(|&at| is_kind(all[at]) && all[at]["metadata"]["name"] == name).collect();
    let others: Vec<_> =
        all.iter().filter(|it| is_kind(it)).map(|it| it["metadata"]["name"].to_string()).collect();
    match (named.as_slice(), others.as_slice()) {
        (&[only], _) => Ok(only),
        ([], []) => bail!("it holds no {kind}; pass the whole output of `clusterctl generate cluster`"),
        ([], _) => bail!(
            "it holds no {kind} named \"{name}\", only {}; give `clusterctl generate cluster` and this command \
             the same name",
            others.join(", ")
        ),
        _ => bail!("it holds the {kind} \"{name}\" {} times; keep one", named.len()),
    }
}
