//! Copies a ClusterClass and its templates, under names that are specific to one cluster.

use anyhow::{Result, ensure};
use clients::kube::name_of;
use clients::yaml::Document;
use serde_json::{Value, json};

use super::rendered::{PATCH_NAME, class_name, class_named, is_class};
use crate::capi::template::tree::{take, value_at};

const COPY_OF: &str = "etcd-handoff/copy-of";

/// Replaces the class and its templates in `all` with copies, so that the shared ones are not applied again. `shared`
/// is the file of `--class`. `all` is the Cluster's file, which may hold the class too.
pub fn copy_for_cluster(
    all: &mut Vec<Document>,
    cluster: usize,
    shared: &[Document],
    warnings: &mut Vec<String>,
) -> Result<()> {
    let (cluster_name, old_name) =
        (name_of(&all[cluster].value).to_owned(), class_name(&all[cluster].value)?);
    let pool: Vec<_> = shared.iter().chain(all.iter()).cloned().collect();
    let mut class = class_named(&old_name, &pool)?.clone();
    if class["metadata"]["annotations"][COPY_OF].is_string()
        && old_name.starts_with(&format!("{cluster_name}-"))
    {
        // The class is already a copy from an earlier run. Its patch is removed here, and written again later.
        for document in all.iter_mut().filter(|it| is_class(&it.value, &old_name)) {
            if let Some(patches) = document.value.pointer_mut("/spec/patches").and_then(Value::as_array_mut) {
                patches.retain(|patch| patch["name"] != PATCH_NAME);
            }
        }
        return Ok(());
    }

    let shares_it = |it: &Value| {
        it["kind"] == "Cluster"
            && name_of(it) != cluster_name
            && class_name(it).is_ok_and(|it| it == old_name)
    };
    ensure!(
        !all.iter().any(|it| shares_it(&it.value)),
        "it holds another Cluster of the class {old_name}; give a file with this Cluster alone"
    );
    // The copies live beside the Cluster, wherever the shared class does.
    let namespace = all[cluster].value["metadata"]["namespace"].clone();
    for pointer in ["/spec/topology/classRef/namespace", "/spec/topology/classNamespace"] {
        take(&mut all[cluster].value, pointer);
    }
    // The class's list of allowed Kubernetes versions may lack the running one.
    take(&mut class, "/spec/kubernetesVersions");

    let own_name = |name: &str| format!("{cluster_name}-{name}");
    let field: &[&str] = if all[cluster].value["spec"]["topology"]["class"].is_string() {
        &["class"]
    } else {
        &["classRef", "name"]
    };
    *value_at(value_at(&mut all[cluster].value, &["spec", "topology"]), field) = json!(own_name(&old_name));
    let mut originals: Vec<&Document> = Vec::new();
    for reference in references(value_at(&mut class, &["spec"])) {
        let is_it =
            |it: &&Document| it.value["kind"] == reference["kind"] && reference["name"] == name_of(&it.value);
        let Some(template) = pool.iter().find(is_it) else {
            warnings.push(format!(
                "the {} {} is in neither file, so the class's copy shares it",
                reference["kind"], reference["name"]
            ));
            continue;
        };
        if !originals.iter().any(is_it) {
            originals.push(template);
        }
        reference["name"] = json!(own_name(name_of(&template.value)));
        take(reference, "/namespace");
    }

    let is_original = |it: &Document| {
        originals
            .iter()
            .any(|original| original.kind() == it.kind() && name_of(&original.value) == name_of(&it.value))
    };
    all.retain(|it| !is_original(it) && !is_class(&it.value, &old_name));
    let copies = originals.iter().map(|original| original.value.clone()).chain([class]).map(|mut copy| {
        // Drops what the API server and its owners added, if the file came from `kubectl get`.
        let name = name_of(&copy).to_owned();
        copy["metadata"] =
            json!({"name": own_name(&name), "namespace": namespace, "annotations": {COPY_OF: name}});
        take(&mut copy, "/status");
        if namespace.is_null() {
            take(&mut copy, "/metadata/namespace");
        }
        Document::new(copy)
    });
    all.splice(..0, copies);
    Ok(())
}

/// Every reference to a template in a class's spec.
fn references(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(items) => items.iter_mut().flat_map(references).collect(),
        Value::Object(fields) => {
            let fields = fields.iter_mut().filter(|(name, _)| *name != "patches" && *name != "variables");
            let is_one = |name: &str, field: &Value| {
                ["ref", "templateRef"].contains(&name) && field["name"].is_string()
            };
            fields
                .flat_map(|(name, field)| if is_one(name, field) { vec![field] } else { references(field) })
                .collect()
        }
        _ => Vec::new(),
    }
}
