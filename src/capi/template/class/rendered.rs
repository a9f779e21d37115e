//! What Cluster API will make of a Cluster and its class: a control plane, and the provider's objects.

use anyhow::{Context, Result, ensure};
use clients::kube::{items, name_of};
use clients::yaml::{Document, typed};
use planner::gate::Object;
use planner::gate::cluster_api::{Reference, TemplateOf};
use planner::refusal::Refusal;
use serde_json::{Map, Value, json};

use super::patch::{self, Patched};
use super::schema::{Class, Matches};
use crate::capi::Reason;
use crate::capi::template::schema::{Cluster, Kubeadm, Topology, refers_to};
use crate::capi::template::tree;

pub const PATCH_NAME: &str = "etcdHandoffOfThisCluster";
/// Stands for a name that Cluster API generates.
const GENERATED_NAME: &str = "not-known-until-it-is-created";
const SPEC: &str = "/spec/template/spec";

pub struct Rendered {
    class_name: String,
    control_plane: Value,
    /// The Go template for the KubeadmControlPlane's name.
    pub control_plane_naming: Option<String>,
    /// The labels and annotations that the class gives the control plane and its Machines.
    pub control_plane_metadata: Value,
    pub infrastructure: Reference,
    /// The control plane's template first. The others are here if the files hold them.
    parts: Vec<(Role, Patched)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Role {
    ControlPlane,
    Machines,
    Infrastructure,
}

/// Empty for a Cluster without a topology.
pub fn class_name(cluster: &Value) -> Result<String> {
    let Object::<Cluster> { spec, .. } = typed(cluster)?;
    Ok(spec.topology.unwrap_or_default().class_name().into())
}

pub fn is_class(object: &Value, name: &str) -> bool {
    object["kind"] == "ClusterClass" && name_of(object) == name
}

pub fn class_named<'a>(name: &str, all: &'a [Document]) -> Result<&'a Value> {
    let found = all.iter().map(|document| &document.value).find(|it| is_class(it, name));
    found.with_context(|| format!("its Cluster comes from the ClusterClass {name:?}; give that class and its templates with --class FILE"))
}

impl Rendered {
    pub fn of(cluster: &Value, all: &[Document]) -> Result<Self> {
        let class_name = class_name(cluster)?;
        let Object::<Class> { spec: class, .. } = typed(class_named(&class_name, all)?)?;
        let typed_cluster: Object<Cluster> = typed(cluster)?;
        let wanted = &class.control_plane.template_ref;
        let machines = class.control_plane.machine_infrastructure.clone().unwrap_or_default().template_ref;
        ensure!(
            wanted.kind == "KubeadmControlPlaneTemplate",
            "its class has no KubeadmControlPlaneTemplate; use one based on kubeadm"
        );
        let part = |role: Role, reference: &Reference| {
            let template = all.iter().map(|document| &document.value).find(|it| refers_to(reference, it))?;
            let is_selected = |it: &Matches| {
                if role == Role::Infrastructure { it.infrastructure_cluster } else { it.control_plane }
            };
            let mut patched = patch::apply(
                &class,
                template,
                is_selected,
                &variables(cluster, &typed_cluster, &class, role),
            );
            let (kind, api_version) = (&reference.kind, reference.api_version.as_deref().unwrap_or_default());
            if template["apiVersion"] != api_version {
                let cause = format!(
                    "the class reads its {kind:?} as {api_version:?}, and the file has another version"
                );
                patched.unknown.push(("/spec".into(), cause));
            }
            Some((role, patched))
        };
        let first = part(Role::ControlPlane, wanted).with_context(|| {
            format!(
                "the class's KubeadmControlPlaneTemplate {:?} is missing; add it to the file of --class",
                wanted.name
            )
        })?;
        typed::<Object<TemplateOf<Kubeadm>>>(&first.1.template)
            .context("with the class's patches applied")?;

        let topology = &cluster["spec"]["topology"];
        let control_plane = json!({
            "apiVersion": wanted.api_version,
            "kind": "KubeadmControlPlane",
            "spec": {
                "replicas": topology["controlPlane"]["replicas"],
                "version": topology["version"],
                "machineTemplate": {"infrastructureRef": {"kind": machines.kind, "name": GENERATED_NAME}},
                "kubeadmConfigSpec": first.1.template["spec"]["template"]["spec"]["kubeadmConfigSpec"],
            },
        });
        let infrastructure = &class.infrastructure.template_ref;
        let kind = infrastructure.kind.trim_end_matches("Template").into();
        let parts =
            [Some(first), part(Role::Machines, &machines), part(Role::Infrastructure, infrastructure)];
        Ok(Self {
            control_plane_naming: class.control_plane.naming.template.clone(),
            control_plane_metadata: class.control_plane.metadata.clone(),
            class_name,
            control_plane,
            infrastructure: Reference { kind, name: GENERATED_NAME.into(), ..Reference::default() },
            parts: parts.into_iter().flatten().collect(),
        })
    }

    /// The KubeadmControlPlaneTemplate, patched.
    pub fn control_plane_template(&self) -> &Value {
        &self.parts[0].1.template
    }

    /// The objects that Cluster API will create from the templates, in the order of `parts`.
    pub fn objects(&self) -> impl Iterator<Item = Value> {
        self.parts.iter().map(|(role, Patched { template, .. })| match role {
            Role::ControlPlane => self.control_plane.clone(),
            Role::Machines => json!({"kind": template["kind"], "metadata": {"name": GENERATED_NAME}, "spec": template["spec"]}),
            Role::Infrastructure => {
                let kind = &self.infrastructure.kind;
                json!({"kind": kind, "metadata": {"name": GENERATED_NAME}, "spec": template["spec"]["template"]["spec"]})
            }
        })
    }

    /// Warnings about the parts of the class that could not be rendered.
    pub fn caveats(&self) -> impl Iterator<Item = String> {
        let unknown = self.parts.iter().flat_map(|(_, Patched { template, unknown, .. })| {
            let kind = template["kind"].as_str().unwrap_or_default();
            unknown.iter().map(move |(path, cause)| format!("{path} of the {kind} is not judged: {cause}"))
        });
        let is_missing = self.parts.iter().all(|(role, _)| *role != Role::Infrastructure);
        let missing = "the class's infrastructure template is in neither file, so its endpoint and network are not judged";
        unknown.chain(is_missing.then(|| missing.into()))
    }

    /// Appends a patch to the class, which turns [`Self::objects`] into `edited`.
    pub fn record_edits(
        &self,
        edited: &[Document],
        all: &mut [Document],
        warnings: &mut Vec<String>,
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
            let operations = match patched.template.pointer(SPEC).filter(|spec| !tree::is_empty(spec)) {
                None if *role == Role::ControlPlane => {
                    patch::between(&Value::Null, &json!({"kubeadmConfigSpec": after}), SPEC)
                }
                _ => patch::between(patched.template.pointer(&path).unwrap_or(&Value::Null), after, &path),
            };
            operations.iter().try_for_each(|operation| judge(operation, patched, warnings))?;
            let template = &patched.template;
            let selected =
                if *role == Role::Infrastructure { "infrastructureCluster" } else { "controlPlane" };
            let selector = json!({"apiVersion": template["apiVersion"], "kind": template["kind"], "matchResources": {selected: true}});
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

/// Refuses an operation that reads or overwrites a value that could not be rendered.
fn judge(operation: &Value, patched: &Patched, warnings: &mut Vec<String>) -> Result<(), Refusal> {
    let path = operation["path"].as_str().unwrap_or_default();
    let holds = |outer: &str, inner: &str| format!("{inner}/").starts_with(&format!("{outer}/"));
    // Two patches that append to the same list do not conflict.
    let is_in_the_way = |unknown: &str| {
        (holds(unknown, path) || holds(path, unknown)) && !(unknown == path && path.ends_with("/-"))
    };
    let mut cause =
        patched.unknown.iter().find(|(unknown, _)| is_in_the_way(unknown)).map(|(_, cause)| cause.as_str());
    if operation["value"].to_string().contains(GENERATED_NAME) {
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
        warnings.push(format!("the class's copy sets all of {path}, so its variables no longer change that"));
    }
    Ok(())
}

/// The variables that patches see. The built-in ones come from the untyped Cluster, which may hold clusterctl's
/// `${VARIABLES}`.
fn variables(cluster: &Value, typed: &Object<Cluster>, class: &Class, role: Role) -> Value {
    let given: Topology = typed.spec.topology.clone().unwrap_or_default();
    let overrides = given.control_plane.variables.overrides.iter().filter(|_| role != Role::Infrastructure);
    let mut all: Map<_, _> =
        given.variables.iter().chain(overrides).map(|it| (it.name.clone(), it.value.clone())).collect();
    for variable in &class.variables {
        fill_in_default(
            &mut all,
            &variable.name,
            variable.schema.get("openAPIV3Schema").unwrap_or(&Value::Null),
        );
    }
    let (topology, network) = (&cluster["spec"]["topology"], &cluster["spec"]["clusterNetwork"]);
    let class_name = given.class_name();
    let mut builtin = json!({
        "cluster": {
            "name": name_of(cluster),
            "namespace": typed.metadata.namespace.as_deref().unwrap_or(GENERATED_NAME),
            "uid": GENERATED_NAME,
            "metadata": {"labels": cluster["metadata"]["labels"], "annotations": cluster["metadata"]["annotations"]},
            "topology": {"version": topology["version"], "class": class_name, "classRef": {"name": class_name}},
            "network": {
                "serviceDomain": network["serviceDomain"],
                "services": network["services"]["cidrBlocks"],
                "pods": network["pods"]["cidrBlocks"],
            },
        },
        "controlPlane": {
            "name": GENERATED_NAME,
            "version": topology["version"],
            "replicas": topology["controlPlane"]["replicas"],
            "machineTemplate": {"infrastructureRef": {"name": GENERATED_NAME}},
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
        for (name, schema) in schema["properties"].as_object().into_iter().flatten() {
            fill_in_default(inner, name, schema);
        }
    }
}
