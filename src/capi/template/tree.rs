//! Editing the untyped documents of a template, whose other fields must pass through unchanged.

use serde_json::{Map, Value};

use crate::capi::allowlist::setting::Setting;

/// The value at `path`. Missing parents are created as mappings.
pub fn value_at<'a>(root: &'a mut Value, path: &[&str]) -> &'a mut Value {
    path.iter().fold(root, |value, key| {
        if !value.is_object() {
            *value = Value::Object(Map::new());
        }
        &mut value[*key]
    })
}

/// The list at `path`, which is created if it is missing.
pub fn list_at<'a>(root: &'a mut Value, path: &[&str]) -> &'a mut Vec<Value> {
    let value = value_at(root, path);
    if !value.is_array() {
        *value = Value::Array(Vec::new());
    }
    value.as_array_mut().expect("just made a list")
}

/// Whether the value holds only nulls, empty lists and empty mappings.
pub fn is_empty(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().all(is_empty),
        Value::Array(items) => items.is_empty(),
        other => other.is_null(),
    }
}

/// Removes and returns the value at a JSON pointer.
pub fn take(root: &mut Value, pointer: &str) -> Option<Value> {
    let (parent, key) = pointer.rsplit_once('/')?;
    root.pointer_mut(parent)?.as_object_mut()?.shift_remove(key)
}

/// Drops nulls, empty lists and empty mappings, which Cluster API's v1beta2 schemas reject.
pub fn prune(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.retain(|_, field| {
            prune(field);
            !is_empty(field)
        }),
        Value::Array(items) => items.iter_mut().for_each(prune),
        _ => {}
    }
}

/// Merges the cluster's settings into the provider's. Where both have a value the cluster's
/// wins, and a warning gives both, as far as the allow-list lets it show them.
pub fn merge(provider: &mut Value, cluster: Value, place: &str, warnings: &mut Vec<String>) {
    match (provider, cluster) {
        (Value::Object(provider), Value::Object(cluster)) => {
            for (key, value) in cluster {
                let place = format!("{place}.{key}");
                merge(provider.entry(key).or_insert(Value::Null), value, &place, warnings);
            }
        }
        (Value::Array(provider), Value::Array(cluster)) if !place.ends_with(".cidrBlocks") => {
            for item in cluster {
                if provider.contains(&item) {
                    continue;
                }
                let same =
                    provider.iter_mut().find_map(|other| Some((shared_identity(other, &item)?, other)));
                match same {
                    Some((identity, other)) => {
                        replace(other, item, &format!("{place}[{identity}]"), warnings)
                    }
                    None => provider.push(item),
                }
            }
        }
        (provider, cluster) => replace(provider, cluster, place, warnings),
    }
}

/// The name or path that two list entries share, if they are the same flag, volume or file.
fn shared_identity(one: &Value, other: &Value) -> Option<String> {
    ["name", "mountPath", "path"]
        .iter()
        .find_map(|key| one[key].as_str().filter(|_| one[key] == other[key]))
        .map(String::from)
}

fn replace(provider: &mut Value, cluster: Value, place: &str, warnings: &mut Vec<String>) {
    if !provider.is_null() && *provider != cluster {
        warnings.push(overridden(place, provider, &cluster));
    }
    *provider = cluster;
}

/// The warning that the cluster's value has replaced the provider's.
pub fn overridden(place: &str, provider: &Value, cluster: &Value) -> String {
    let name = place.trim_end_matches(']').rsplit(['.', '[']).next().unwrap_or_default();
    let shown = |value: &Value| {
        let text = value["value"].as_str().or(value.as_str());
        match text {
            _ if value.is_null() => "none".to_owned(),
            _ if place.contains(".files[") => "file".into(),
            Some(text) if place.contains("xtraArgs") => Setting::Flag.shown(name, text),
            Some(text) if place.contains("extraEnvs") => Setting::Variable.shown(name, text),
            Some(text) => text.into(),
            None => value.to_string(),
        }
    };
    format!("{place}: the provider's {} gave way to this cluster's {}", shown(provider), shown(cluster))
}
