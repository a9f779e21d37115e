//! The Kubernetes client: the kube crate, with this program's TLS, deadlines and errors.

mod access;
mod client;
pub mod discovery;
mod exec_plugin;
mod kubeconfig;
pub mod port_forward;
mod proxy;
mod request;
mod resource;
mod session;
#[cfg(test)]
mod tests;

pub use access::{Access, KubeconfigFlags};
pub use client::{ApiError, Client, METADATA};
pub use request::Request;
pub use resource::Resource;
use serde_json::Value;

pub use crate::https::NoAnswer;

/// A typed view of an object. The error names the object and the field, and may quote that field's value.
pub fn read<T: serde::de::DeserializeOwned>(object: &Value) -> anyhow::Result<T> {
    serde_path_to_error::deserialize(object).map_err(|error| {
        let kind = object["kind"].as_str().unwrap_or("object");
        anyhow::anyhow!("in the {kind} {}, {} is wrong: {}", name_of(object), error.path(), error.inner())
    })
}

/// The same for a document with keys or tokens in it. The error names only the field.
pub fn read_secret<T: serde::de::DeserializeOwned>(document: &Value) -> anyhow::Result<T> {
    serde_path_to_error::deserialize(document)
        .map_err(|error| anyhow::anyhow!("{} has the wrong type, or lacks a field", error.path()))
}

/// For `deserialize_with`: Go reads `null` as an empty list, map or struct.
pub fn or_default<'de, D: serde::Deserializer<'de>, T: serde::Deserialize<'de> + Default>(
    field: D,
) -> Result<T, D::Error> {
    <Option<T> as serde::Deserialize>::deserialize(field).map(Option::unwrap_or_default)
}

pub fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

pub fn uid_of(object: &Value) -> &str {
    object["metadata"]["uid"].as_str().unwrap_or_default()
}

pub fn namespace_of(object: &Value) -> &str {
    object["metadata"]["namespace"].as_str().unwrap_or_default()
}

pub fn is_deleting(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// The entries of a list. Anything else has none.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The host and port of a kubeconfig with one cluster, as kubeadm writes them.
pub fn server_in(kubeconfig: &Value) -> Option<(String, u16)> {
    crate::network::host_and_port(kubeconfig["clusters"][0]["cluster"]["server"].as_str()?, 443)
}

pub fn has_condition(object: &Value, condition: &str) -> bool {
    items(&object["status"]["conditions"])
        .iter()
        .any(|entry| entry["type"] == condition && entry["status"] == "True")
}
