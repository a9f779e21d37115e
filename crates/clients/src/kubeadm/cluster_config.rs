//! A ClusterConfiguration, in v1beta3 or v1beta4.

use std::path::PathBuf;

use planner::version::Version;
use serde::Deserialize;
use serde_json::{Value, json};

use super::flags;

/// The first Kubernetes whose kubeadm has v1beta4, and with it `extraEnvs` and `encryptionAlgorithm`.
pub const V1BETA4_SINCE: Version = Version::new(1, 31, 0);

/// Gives a document of kubeadm's the one API version or the other, and drops its nulls.
pub fn convert(document: &mut Value, to_v1beta4: bool) {
    fn convert_fields(value: &mut Value, to_v1beta4: bool) {
        let Some(fields) = value.as_object_mut() else { return };
        fields.retain(|name, field| !field.is_null() && name != "timeoutForControlPlane");
        for (name, field) in fields {
            if !name.ends_with("xtraArgs") {
                convert_fields(field, to_v1beta4);
                continue;
            }
            let given = arguments(field).into_iter();
            *field = match to_v1beta4 {
                true => given.map(|(name, value)| json!({"name": name, "value": value})).collect(),
                false => given.collect(),
            };
        }
    }
    convert_fields(document, to_v1beta4);
    document["apiVersion"] = json!(format!("kubeadm.k8s.io/v1beta{}", if to_v1beta4 { 4 } else { 3 }));
}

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
