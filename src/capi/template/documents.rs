//! The documents of a template, and which of them are the Cluster and its control plane.

use anyhow::{Context, Result, bail, ensure};
use clients::kube::name_of;
use clients::yaml::{self, Document, typed};
use planner::gate::Object;
use planner::gate::cluster_api::{ControlPlane, Reference};
use serde_json::{Value, json};

use super::class::Rendered;
use super::schema::{self, refers_to};
use super::{tree, v1beta1};
use crate::capi::{ApiVersion, CLUSTER_GROUP, CONTROL_PLANE_GROUP, ClusterName, INFRASTRUCTURE_GROUP};
use crate::output::report::UsageError;

pub struct Documents {
    all: Vec<Document>,
    cluster: usize,
    control_plane: usize,
    /// References to the provider's cluster object, and to its template for the control plane's machines.
    pub infrastructure: Reference,
    pub machines: Reference,
    pub api_version: ApiVersion,
    /// Set if the Cluster has a class. `all` then ends with the objects rendered from it, the control plane first.
    pub class: Option<Rendered>,
}

impl Documents {
    /// A Cluster and a KubeadmControlPlane that refer to `{infrastructure}Cluster` and
    /// `{infrastructure}MachineTemplate`, the names that providers give their kinds.
    pub fn skeleton(name: &ClusterName, infrastructure: &str, api_version: ApiVersion) -> Result<Self> {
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
        Self::of(all.into_iter().map(Document::new).collect(), None)
    }

    /// Reads a provider's template, in which the Cluster must be called `name`.
    #[cfg(test)]
    pub fn parse(text: &[u8], name: &str) -> Result<Self> {
        Self::of(objects_in(text)?, Some(name))
    }

    /// Without a `name`, there must be one Cluster.
    pub fn of(mut all: Vec<Document>, name: Option<&str>) -> Result<Self> {
        let cluster = find_cluster(&all, name)?;
        let Object::<schema::Cluster> { spec, .. } = typed(&all[cluster].value)?;
        let (control_plane, infrastructure, class) = if spec.topology.is_none() {
            let Reference { kind, name, .. } = &spec.control_plane_ref;
            ensure!(
                kind == "KubeadmControlPlane",
                "its Cluster's controlPlaneRef is not a KubeadmControlPlane; use a flavor based on kubeadm"
            );
            (find(&all, CONTROL_PLANE_GROUP, kind, name)?, spec.infrastructure_ref, None)
        } else {
            let (first, rendered) = (all.len(), Rendered::of(&all[cluster].value, &all)?);
            all.extend(rendered.objects().map(Document::new));
            (first, rendered.infrastructure.clone(), Some(rendered))
        };
        let ControlPlane { api_version, spec, .. } = typed(&all[control_plane].value)?;
        let version = api_version.rsplit('/').next().unwrap_or_default();
        let api_version = version.parse().ok().with_context(|| {
            format!(
                "its KubeadmControlPlane is {version}; use a provider release that writes v1beta2 or v1beta1"
            )
        })?;
        let machines = spec.infrastructure_ref().clone();
        let documents = Self { all, cluster, control_plane, infrastructure, machines, api_version, class };
        documents.view().map(|_| documents)
    }

    /// Renders the class again. Call it after editing the Cluster, because the class's patches may read the Cluster.
    pub fn render_again(self) -> Result<Self> {
        let Self { mut all, cluster, control_plane, class: Some(_), .. } = self else { return Ok(self) };
        all.truncate(control_plane);
        let name = name_of(&all[cluster].value).to_owned();
        Self::of(all, Some(&name))
    }

    /// Sets the control plane's replicas, which with a class are in the Cluster's topology.
    pub fn with_replicas(mut self, replicas: usize) -> Result<Self> {
        let place = match self.class {
            Some(_) => tree::value_at(self.cluster(), &["spec", "topology", "controlPlane", "replicas"]),
            None => tree::value_at(self.control_plane(), &["spec", "replicas"]),
        };
        *place = json!(replicas);
        self.render_again()
    }

    /// The Cluster, and its KubeadmControlPlane.
    pub fn pair(&self) -> (&Value, &Value) {
        (&self.all[self.cluster].value, &self.all[self.control_plane].value)
    }

    pub fn objects(&self) -> impl Iterator<Item = &Value> {
        self.all.iter().map(|document| &document.value)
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

    pub fn find(&self, reference: &Reference) -> Option<&Value> {
        self.objects().find(|object| refers_to(reference, object))
    }

    /// Removes an object other than the Cluster and its control plane, if it is here.
    pub fn remove(&mut self, reference: &Reference) {
        let Some(at) = self.objects().position(|object| refers_to(reference, object)) else { return };
        if ![self.cluster, self.control_plane].contains(&at) {
            self.all.remove(at);
            self.cluster -= usize::from(at < self.cluster);
            self.control_plane -= usize::from(at < self.control_plane);
        }
    }

    /// The provider's object that the Cluster refers to, if it is here.
    pub fn infrastructure(&mut self) -> Option<&mut Value> {
        self.all.iter_mut().map(|it| &mut it.value).find(|it| refers_to(&self.infrastructure, it))
    }

    /// The provider's template for the control plane's machines, if it is here.
    pub fn machine_template(&mut self) -> Option<&mut Value> {
        self.all.iter_mut().map(|it| &mut it.value).find(|it| refers_to(&self.machines, it))
    }

    /// This Cluster's MachineDeployments and MachinePools.
    pub fn workers(&mut self) -> impl Iterator<Item = &mut Value> {
        let cluster_name = self.all[self.cluster].value["metadata"]["name"].clone();
        self.values().filter(move |it| {
            (it["kind"] == "MachineDeployment" || it["kind"] == "MachinePool")
                && it["spec"]["clusterName"] == cluster_name
        })
    }

    /// The workers' KubeadmConfigTemplates, except those that another Cluster in the file uses.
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

    /// Sets the namespace of the objects that have none. An existing one is never changed, since references may name
    /// it.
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

    /// The documents to print. With a class, the edits to its rendered objects become its last patch.
    pub fn finish(mut self, warnings: &mut Vec<String>) -> Result<Vec<Document>> {
        if let Some(class) = self.class {
            let edited = self.all.split_off(self.control_plane);
            class.record_edits(&edited, &mut self.all, warnings)?;
        }
        Ok(self.all)
    }
}

/// The objects in a file, with each `List` replaced by its items.
pub fn objects_in(text: &[u8]) -> Result<Vec<Document>> {
    let mut all = Vec::new();
    for (index, document) in yaml::parse(text)?.into_iter().enumerate() {
        let objects = match document.kind() {
            "List" => typed::<schema::List>(&document.value)?.items.into_iter().map(Document::new).collect(),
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
    let names: Vec<_> = of_kind(all, CLUSTER_GROUP, "Cluster").map(|(_, name)| name).collect();
    ensure!(
        name.is_some() || names.len() < 2,
        "it holds the Clusters {}; give a file with one",
        names.join(", ")
    );
    find(all, CLUSTER_GROUP, "Cluster", name.or(names.first().copied()).unwrap_or_default())
}

/// The position and the name of each object of that kind.
fn of_kind<'a>(all: &'a [Document], group: &str, kind: &str) -> impl Iterator<Item = (usize, &'a str)> {
    let is_it = move |document: &Document| {
        let api_version = document.value["apiVersion"].as_str().and_then(|text| text.split_once('/'));
        document.kind() == kind && api_version.is_some_and(|(its_group, _)| its_group == group)
    };
    all.iter().enumerate().filter(move |(_, it)| is_it(it)).map(|(at, it)| (at, name_of(&it.value)))
}

fn find(all: &[Document], group: &str, kind: &str, name: &str) -> Result<usize> {
    let (named, others): (Vec<_>, Vec<_>) = of_kind(all, group, kind).partition(|(_, its)| *its == name);
    match (named.as_slice(), others.as_slice()) {
        (&[(only, _)], _) => Ok(only),
        ([], []) => bail!("it holds no {kind}; pass the whole output of `clusterctl generate cluster`"),
        ([], _) => bail!(
            "it holds no {kind} named \"{name}\", only {}; give `clusterctl generate cluster` and this command \
             the same name",
            planner::text::list(others.iter().map(|(at, _)| &all[*at].value["metadata"]["name"]))
        ),
        _ => bail!("it holds the {kind} \"{name}\" {} times; keep one", named.len()),
    }
}
