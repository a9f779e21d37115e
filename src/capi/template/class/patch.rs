//! Applies a class's patches to one of its templates, and computes the JSON patch between two templates.

use anyhow::{Context, Result};
use clients::yaml;
use serde_json::{Value, json};

use super::go_template;
use super::schema::{Class, Definition, Matches, Operation, Patch};
use crate::capi::template::tree::is_empty;

/// A template with the class's patches applied.
pub struct Patched {
    pub template: Value,
    /// The JSON pointers that the patches write to.
    pub touched: Vec<String>,
    /// The JSON pointers whose value could not be computed, each with the cause.
    pub unknown: Vec<(String, String)>,
}

/// `is_selected` tells whether a selector's `matchResources` covers the template.
pub fn apply(
    class: &Class,
    template: &Value,
    is_selected: impl Fn(&Matches) -> bool,
    variables: &Value,
) -> Patched {
    let mut patched = Patched { template: template.clone(), touched: Vec::new(), unknown: Vec::new() };
    let selects = |Definition { selector, .. }: &&Definition| {
        template["apiVersion"] == *selector.api_version
            && template["kind"] == *selector.kind
            && is_selected(&selector.match_resources)
    };
    for Patch { name, enabled_if, external, definitions } in &class.patches {
        let is_enabled =
            enabled_if.as_ref().map_or(Ok(true.into()), |condition| as_value(condition, variables));
        if is_enabled.as_ref().is_ok_and(|value| *value != true) {
            continue;
        }
        if external.keys().any(|key| key.starts_with("generate")) {
            patched.unknown.push(("/spec".into(), format!("the patch {name} runs in an extension")));
        }
        for operation in definitions.iter().filter(selects).flat_map(|it| &it.json_patches) {
            let failure = match &is_enabled {
                Ok(_) => {
                    perform(operation, &mut patched.template, variables).err().map(|it| format!("{it:#}"))
                }
                Err(error) => Some(format!("{error:#}")),
            };
            let path = operation.path.clone();
            match failure {
                None => patched.touched.push(path),
                Some(cause) => patched
                    .unknown
                    .push((path, format!("the patch {name} cannot be worked out here: {cause}"))),
            }
        }
    }
    patched
}

fn perform(
    Operation { op, path, value, value_from }: &Operation,
    template: &mut Value,
    variables: &Value,
) -> Result<()> {
    let value = match (&value_from.template, &value_from.variable) {
        (Some(source), _) => as_value(source, variables)?,
        (_, Some(name)) => {
            let pointer = format!("/{}", name.replace(['.', '['], "/").replace(']', ""));
            variables.pointer(&pointer).with_context(|| format!("the variable {name} has no value"))?.clone()
        }
        _ => value.clone(),
    };
    let operation = serde_json::from_value(json!({"op": op, "path": path, "value": value}))?;
    Ok(json_patch::patch(template, &[operation])?)
}

fn as_value(source: &str, variables: &Value) -> Result<Value> {
    let documents = yaml::parse(go_template::render(source, variables)?.as_bytes())?;
    Ok(documents.into_iter().next().map(|document| document.value).unwrap_or_default())
}

/// The operations that turn `before` into `after`. Cluster API lets a patch append to a list or set all of it.
pub fn between(before: &Value, after: &Value, path: &str) -> Vec<Value> {
    let add = |path: &str, value: &Value| json!({"op": "add", "path": path, "value": value});
    let below = |key: &str| format!("{path}/{}", key.replace('~', "~0").replace('/', "~1"));
    let is_configuration = path.ends_with("/clusterConfiguration");
    match (before, after) {
        _ if before == after => Vec::new(),
        // The API server may drop an empty value, so the whole value is added instead of its parts.
        _ if is_empty(before) => vec![add(path, after)],
        (Value::Object(old), Value::Object(new)) => {
            let gone = old.iter().filter(|(key, value)| !new.contains_key(*key) && !is_empty(value));
            let removals = gone.map(|(key, _)| match key.as_str() {
                // These fields are emptied, not removed: conversion to v1beta2 drops them, and a `remove` would then
                // fail.
                "clusterName" | "kubernetesVersion" if is_configuration => add(&below(key), &json!("")),
                "networking" if is_configuration => add(&below(key), &json!({})),
                _ => json!({"op": "remove", "path": below(key)}),
            });
            removals
                .chain(new.iter().flat_map(|(key, value)| between(&before[key], value, &below(key))))
                .collect()
        }
        (Value::Array(old), Value::Array(new)) if new.starts_with(old) => {
            new[old.len()..].iter().map(|item| add(&below("-"), item)).collect()
        }
        _ => vec![add(path, after)],
    }
}
