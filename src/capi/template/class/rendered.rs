//! What Cluster API will make of a Cluster and its class: a control plane, and the provider's objects.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::patch::{self, Patched};
use crate::capi::template::tree;
use crate::capi::{Reason, Warnings};
use crate::kube::{items, name_of};
use crate::refusal::Refusal;
use crate::yaml::Document;

pub const PATCH_NAME: &str = "etcdHandoffOfThisCluster";
/// Stands for a name that Cluster API makes up.
const MADE_UP: &str = "not-known-until-it-is-created";
const SPEC: &str = "/spec/template/spec";

pub struct Rendered {
    class_name: String,
    control_plane: Value,
    control_plane_naming: Option<String>,
    infrastructure_reference: Value,
    /// The control plane's template first. The others are here if the files hold them.
    parts: Vec<(Role, Patched)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Role {
    ControlPlane,
    Machines,
    Infrastructure,
}

impl Role {
    fn reference(self, class: &Value) -> &Value {
        let holder = match self {
            Self::ControlPlane => &class["spec"]["controlPlane"],
            Self::Machines => &class["spec"]["controlPlane"]["machineInfrastructure"],
            Self::Infrastructure => &class["spec"]["infrastructure"],
        };
        holder.get("templateRef").unwrap_or(&holder["ref"])
    }

    fn selected_as(self) -> &'static str {
        if self == Self::Infrastructure { "infrastructureCluster" } else { "controlPlane" }
    }
}

pub fn class_name(cluster: &Value) -> &str {
    let topology = &cluster["spec"]["topology"];
    topology["classRef"]["name"].as_str().or(topology["class"].as_str()).unwrap_or_default()
}

pub fn is_class(object: &Value, name: &str) -> bool {
    object["kind"] == "ClusterClass" && name_of(object) == name
}

pub fn class_of<'a>(cluster: &Value, all: &'a [Document]) -> Result<&'a Value> {
    let name = class_name(cluster);
    let found = all.iter().map(|document| &document.value).find(|it| is_class(it, name));
    found.with_context(|| format!("its Cluster comes from the ClusterClass {name:?}; give that class and its templates with --class FILE"))
}

impl Rendered {
    pub fn of(cluster: &Value, all: &[Document]) -> Result<Self> {
        let class = class_of(cluster, all)?;
        let wanted = Role::ControlPlane.reference(class);
        ensure!(
            wanted["kind"] == "KubeadmControlPlaneTemplate",
            "its class has no KubeadmControlPlaneTemplate; use one based on kubeadm"
        );
        let part = |role: Role| {
            let reference = role.reference(class);
            let mut objects = all.iter().map(|document| &document.value);
            let template =
                objects.find(|it| it["kind"] == reference["kind"] && reference["name"] == name_of(it))?;
            let mut patched =
                patch::apply(class, template, role.selected_as(), &variables(cluster, class, role));
            if template["apiVersion"] != reference["apiVersion"] {
                let (kind, wanted) = (&reference["kind"], &reference["apiVersion"]);
                patched.unknown.push((
                    "/spec".into(),
                    format!("the class reads its {kind} as {wanted}, and the file has another version"),
                ));
            }
            Some((role, patched))
        };
        let first = part(Role::ControlPlane).with_context(|| {
            format!(
                "the class's KubeadmControlPlaneTemplate {} is missing; add it to the file of --class",
                wanted["name"]
            )
        })?;

        let made_from = |role: Role, suffix: &str| {
            let kind = role.reference(class)["kind"].as_str().unwrap_or_default();
            json!({"kind": kind.strip_suffix(suffix).unwrap_or(kind), "name": MADE_UP})
        };
        let topology = &cluster["spec"]["topology"];
        let control_plane = json!({
            "apiVersion": wanted["apiVersion"],
            "kind": "KubeadmControlPlane",
            "spec": {
                "replicas": topology["controlPlane"]["replicas"],
                "version": topology["version"],
                "machineTemplate": {"infrastructureRef": made_from(Role::Machines, "")},
                "kubeadmConfigSpec": first.1.template["spec"]["template"]["spec"]["kubeadmConfigSpec"],
            },
        });
        let section = &class["spec"]["controlPlane"];
        let naming =
            section["naming"]["template"].as_str().or(section["namingStrategy"]["template"].as_str());
        Ok(Self {
            control_plane_naming: naming.map(Into::into),
            class_name: name_of(class).into(),
            control_plane,
            infrastructure_reference: made_from(Role::Infrastructure, "Template"),
            parts: [first]
                .into_iter()
                .chain([Role::Machines, Role::Infrastructure].into_iter().filter_map(part))
                .collect(),
        })
    }

    pub fn infrastructure_reference(&self) -> &Value {
        &self.infrastructure_reference
    }

    /// The template for the KubeadmControlPlane's name.
    pub fn control_plane_naming(&self) -> Option<&str> {
        self.control_plane_naming.as_deref()
    }

    /// The KubeadmControlPlaneTemplate, patched.
    pub fn control_plane_template(&self) -> &Value {
        &self.parts[0].1.template
    }

    /// One for each part.
    pub fn objects(&self) -> impl Iterator<Item = Value> {
        self.parts.iter().map(|(role, Patched { template, .. })| match role {
            Role::ControlPlane => self.control_plane.clone(),
            Role::Machines => json!({"kind": template["kind"], "metadata": {"name": MADE_UP}, "spec": template["spec"]}),
            Role::Infrastructure => {
                let kind = &self.infrastructure_reference["kind"];
                json!({"kind": kind, "metadata": {"name": MADE_UP}, "spec": template["spec"]["template"]["spec"]})
            }
        })
    }

    /// Why parts of what the class makes are not known.
    pub fn doubts(&self) -> impl Iterator<Item = String> {
        let unknown = self.parts.iter().flat_map(|(_, Patched { template, unknown, .. })| {
            let kind = template["kind"].as_str().unwrap_or_default();
            unknown.iter().map(move |(path, cause)| format!("{path} of the {kind} is not judged: {cause}"))
        });
        let is_missing = self.parts.iter().all(|(role, _)| *role != Role::Infrastructure);
        let missing = "the class's infrastructure template is in neither file, so its endpoint and network are not judged";
        unknown.chain(is_missing.then(|| missing.into()))
    }

    /// `edited` are [`Self::objects`] as they should be.
    pub fn record_edits(
        &self,
        edited: &[Document],
        all: &mut [Document],
        warnings: &mut Warnings,
    ) -> Result<()> {
        let mut definitions = Vec::new();
        for ((role, patched), Document { value: object, .. }) in self.parts.iter().zip(edited) {
            let (path, after) = match role {
                Role::ControlPlane => {
                    (format!("{SPEC}/kubeadmConfigSpec"), &object["spec"]["kubeadmConfigSpec"])
                }
                Role::Machines => (SPEC.into(), &object["spec"]["template"]["spec"]),
                Role::Infrastructure => (SPEC.into(), &object["spec"]),
            };
            let operations = match patched.template.pointer(SPEC).filter(|spec| !tree::is_hollow(spec)) {
                None if *role == Role::ControlPlane => {
                    patch::between(&Value::Null, &json!({"kubeadmConfigSpec": after}), SPEC)
                }
                _ => patch::between(patched.template.pointer(&path).unwrap_or(&Value::Null), after, &path),
            };
            operations.iter().try_for_each(|operation| judge(operation, patched, warnings))?;
            let template = &patched.template;
            let selector = json!({"apiVersion": template["apiVersion"], "kind": template["kind"], "matchResources": {role.selected_as(): true}});
            definitions.extend(
                (!operations.is_empty()).then(|| json!({"selector": selector, "jsonPatches": operations})),
            );
        }
        let class =
            all.iter_mut().find(|it| is_class(&it.value, &self.class_name)).context("the class is gone")?;
        let description = "The hooks of etcd-handoff, and the settings of the cluster that was adopted";
        let own = json!({"name": PATCH_NAME, "description": description, "definitions": definitions});
        tree::list_at(&mut class.value, &["spec", "patches"]).push(own);
        Ok(())
    }
}

/// An operation must not depend on, or write over, what is not known.
fn judge(operation: &Value, patched: &Patched, warnings: &mut Warnings) -> Result<(), Refusal> {
    let path = operation["path"].as_str().unwrap_or_default();
    let holds = |outer: &str, inner: &str| format!("{inner}/").starts_with(&format!("{outer}/"));
    // Two patches may well append to one list.
    let is_in_the_way = |unknown: &str| {
        (holds(unknown, path) || holds(path, unknown)) && !(unknown == path && path.ends_with("/-"))
    };
    let mut cause =
        patched.unknown.iter().find(|(unknown, _)| is_in_the_way(unknown)).map(|(_, cause)| cause.as_str());
    if operation["value"].to_string().contains(MADE_UP) {
        cause = Some("the class puts a name there that Cluster API makes up");
    }
    if let Some(cause) = cause {
        let fix =
            "in a copy of the class's file, write that patch's value out; or use a flavor without a class";
        return Err(Refusal::new(
            Reason::ClassNotUnderstood,
            format!("the handoff must set {path}, but {cause}"),
            fix,
        ));
    }
    let is_set_already = patched.template.pointer(path).is_some_and(|it| !items(it).is_empty());
    if is_set_already && patched.touched.iter().any(|touched| holds(path, touched)) {
        warnings.add(format!("the class's copy sets all of {path}, so its variables no longer change that"));
    }
    Ok(())
}

fn variables(cluster: &Value, class: &Value, role: Role) -> Value {
    let (topology, network) = (&cluster["spec"]["topology"], &cluster["spec"]["clusterNetwork"]);
    let overrides = items(&topology["controlPlane"]["variables"]["overrides"])
        .iter()
        .filter(|_| role != Role::Infrastructure);
    let given = items(&topology["variables"]).iter().chain(overrides);
    let mut all: Map<_, _> =
        given.filter_map(|it| Some((it["name"].as_str()?.into(), it["value"].clone()))).collect();
    for variable in items(&class["spec"]["variables"]) {
        fill_in_default(
            &mut all,
            variable["name"].as_str().unwrap_or_default(),
            &variable["schema"]["openAPIV3Schema"],
        );
    }
    let class_name = class_name(cluster);
    let mut builtin = json!({
        "cluster": {
            "name": name_of(cluster),
            "namespace": cluster["metadata"]["namespace"].as_str().unwrap_or(MADE_UP),
            "uid": MADE_UP,
            "metadata": {"labels": cluster["metadata"]["labels"], "annotations": cluster["metadata"]["annotations"]},
            "topology": {"version": topology["version"], "class": class_name, "classRef": {"name": class_name}},
            "network": {
                "serviceDomain": network["serviceDomain"],
                "services": network["services"]["cidrBlocks"],
                "pods": network["pods"]["cidrBlocks"],
            },
        },
        "controlPlane": {
            "name": MADE_UP,
            "version": topology["version"],
            "replicas": topology["controlPlane"]["replicas"],
            "machineTemplate": {"infrastructureRef": {"name": MADE_UP}},
        },
    });
    tree::prune(&mut builtin);
    all.insert("builtin".into(), builtin);
    all.into()
}

fn fill_in_default(fields: &mut Map<String, Value>, name: &str, schema: &Value) {
    if let Some(default) = schema.get("default") {
        fields.entry(name).or_insert(default.clone());
    }
    if let Some(inner) = fields.get_mut(name).and_then(Value::as_object_mut) {
        schema["properties"]
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(name, schema)| fill_in_default(inner, name, schema));
    }
}
