//! An API server's EncryptionConfiguration. It holds keys, so nothing here is `Debug`.

use std::path::PathBuf;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::StaticPod;
use crate::kube::items;
use crate::yaml;

pub const FLAG: &str = "encryption-provider-config";

pub struct EncryptionConfig {
    pub path: PathBuf,
    rules: Vec<Value>,
}

/// The key with which an API server encrypts a resource.
pub struct WritingKey {
    pub provider: String,
    /// The key's name, or for KMS the provider's.
    pub name: String,
    /// `None` for KMS.
    pub secret: Option<Vec<u8>>,
}

impl EncryptionConfig {
    pub fn new(path: PathBuf, document: &Value) -> Self {
        Self { path, rules: items(&document["resources"]).to_vec() }
    }

    /// The file as it is now, which the running server may not have loaded. `None` if it names none.
    pub fn of(api_server: &StaticPod) -> Result<Option<Self>> {
        let Some(path) = api_server.file(FLAG) else { return Ok(None) };
        let document = yaml::load_mapping(&path)?;
        Ok(Some(Self::new(path, &document.value)))
    }

    pub fn named_resources(&self) -> impl Iterator<Item = &str> {
        let all = self.rules.iter().flat_map(|rule| items(&rule["resources"]));
        all.filter_map(Value::as_str).filter(|resource| !resource.contains('*'))
    }

    /// `resource` is `PLURAL` or `PLURAL.GROUP`.
    pub fn providers_for(&self, resource: &str) -> Vec<&Value> {
        let group = format!("*.{}", resource.split_once('.').map_or("", |(_, group)| group));
        let listed_under = |name: &str| {
            let rules =
                self.rules.iter().filter(|rule| items(&rule["resources"]).iter().any(|it| it == name));
            Vec::from_iter(rules.flat_map(|rule| items(&rule["providers"])))
        };
        // Only the closest match counts.
        [resource, &group, "*.*"].into_iter().map(listed_under).find(|it| !it.is_empty()).unwrap_or_default()
    }

    /// `None` if the resource is written unencrypted.
    pub fn writing_key(&self, resource: &str) -> Option<WritingKey> {
        let mut fields = self.providers_for(resource).first()?.as_object()?.iter();
        let (provider, settings) = fields.find(|(_, settings)| !settings.is_null())?;
        let first = &settings["keys"][0];
        let name = first["name"].as_str().or(settings["name"].as_str())?;
        Some(WritingKey { provider: provider.clone(), name: name.into(), secret: secret_of(first) })
    }
}

/// Of an entry in a provider's `keys`.
pub fn secret_of(key: &Value) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(key["secret"].as_str()?.trim()).ok()
}
