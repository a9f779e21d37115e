//! How a handoff keeps JSON in the adopted cluster's API: under a key of a ConfigMap in `kube-system`.

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::kube::Resource;
use crate::stored_format;

pub const NAMESPACE: &str = "kube-system";

pub fn collection() -> Resource {
    Resource::new("v1", "configmaps").within(NAMESPACE)
}

#[derive(Debug, Clone, Copy)]
pub struct Slot<'a> {
    pub name: &'a str,
    pub key: &'static str,
    pub newest_format: u32,
}

impl Slot<'_> {
    pub fn address(self) -> Resource {
        collection().named(self.name)
    }

    pub fn read<T: DeserializeOwned>(self, config_map: &Value) -> Result<T> {
        let (what, key) = (format!("the ConfigMap {NAMESPACE}/{}", self.name), self.key);
        let text = config_map["data"][key].as_str().with_context(|| format!("{what} has no {key}"))?;
        stored_format::decode(text.as_bytes(), self.newest_format, &what)
    }

    /// The ConfigMap, with nothing else in it.
    pub fn holding(self, value: &impl Serialize) -> Result<Value> {
        Ok(json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": self.name, "namespace": NAMESPACE},
            "data": {self.key: serde_json::to_string_pretty(value)?},
        }))
    }
}
