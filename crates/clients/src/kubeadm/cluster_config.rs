//! A ClusterConfiguration, in v1beta3 or v1beta4.

use std::path::PathBuf;

use planner::version::Version;
use serde::Deserialize;
use serde_json::Value;

use super::flags;

/// `None` unless `kubernetesVersion` is an exact one. It may be a label such as `stable`.
pub fn kubernetes_version(cluster: &Value) -> Option<Version> {
    cluster["kubernetesVersion"].as_str()?.parse().ok()
}

/// A component's `extraVolumes`. [`super::init_config::InitConfig`] has checked that they can be read.
pub fn extra_volumes(component: &Value) -> Vec<ExtraVolume> {
    Vec::deserialize(&component["extraVolumes"]).unwrap_or_default()
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ExtraVolume {
    pub name: String,
    pub host_path: PathBuf,
    pub mount_path: String,
    pub path_type: Option<String>,
}

/// A component's `extraArgs` in order: a map in v1beta3, a list of names and values in v1beta4.
pub fn extra_args(component: &Value) -> Vec<(&str, &str)> {
    arguments(&component["extraArgs"])
}

/// The same for any field of that shape, such as `kubeletExtraArgs`.
pub fn arguments(field: &Value) -> Vec<(&str, &str)> {
    match field {
        Value::Object(map) => {
            map.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_str()?))).collect()
        }
        Value::Array(list) => {
            list.iter().filter_map(|arg| arg["name"].as_str().zip(arg["value"].as_str())).collect()
        }
        _ => Vec::new(),
    }
}

/// The argument's last value, which is the one that counts.
pub fn extra_arg<'a>(component: &'a Value, name: &str) -> Option<&'a str> {
    flags::last(&extra_args(component), name)
}

pub fn remove_extra_args(component: &mut Value, unwanted: impl Fn(&str) -> bool) {
    if let Some(field) = component.get_mut("extraArgs") {
        remove_arguments(field, unwanted);
    }
}

pub fn remove_arguments(field: &mut Value, unwanted: impl Fn(&str) -> bool) {
    match field {
        Value::Object(map) => map.retain(|name, _| !unwanted(name)),
        Value::Array(list) => list.retain(|arg| !arg["name"].as_str().is_some_and(&unwanted)),
        _ => {}
    }
}
