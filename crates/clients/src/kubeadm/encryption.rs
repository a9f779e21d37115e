//! An API server's EncryptionConfiguration. It holds keys, so nothing here is `Debug`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::Value;

use super::StaticPod;
use crate::kube::{self, or_default};
use crate::yaml;

pub const FLAG: &str = "encryption-provider-config";

pub struct EncryptionConfig {
    pub path: PathBuf,
    rules: Vec<Rule>,
}

#[derive(Deserialize)]
struct Document {
    #[serde(default, deserialize_with = "or_default")]
    resources: Vec<Rule>,
}

#[derive(Deserialize)]
struct Rule {
    #[serde(default, deserialize_with = "or_default")]
    resources: Vec<String>,
    /// Each has one entry that is set, named for its type: `aescbc`, `kms`, `identity` and so on.
    #[serde(default, deserialize_with = "or_default")]
    providers: Vec<BTreeMap<String, Option<Provider>>>,
}

#[derive(Deserialize)]
pub struct Provider {
    /// Only a KMS plugin has a name, and it has no keys.
    pub name: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    pub keys: Vec<Key>,
}

#[derive(Deserialize)]
pub struct Key {
    pub name: String,
    secret: Option<String>,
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
    pub fn new(path: PathBuf, document: &Value) -> Result<Self> {
        let Document { resources } =
            kube::read_secret(document).with_context(|| format!("cannot parse {}", path.display()))?;
        Ok(Self { path, rules: resources })
    }

    /// The file as it is now, which the running server may not have loaded. `None` if it names none.
    pub fn of(api_server: &StaticPod) -> Result<Option<Self>> {
        let Some(path) = api_server.file(FLAG) else { return Ok(None) };
        let document = yaml::load_mapping(&path)?;
        Self::new(path, &document.value).map(Some)
    }

    /// The resources that it lists without a wildcard.
    pub fn named_resources(&self) -> impl Iterator<Item = &str> {
        let all = self.rules.iter().flat_map(|rule| &rule.resources);
        all.map(String::as_str).filter(|resource| !resource.contains('*'))
    }

    /// Each provider with its type, in order. `resource` is `PLURAL` or `PLURAL.GROUP`.
    pub fn providers_for(&self, resource: &str) -> Vec<(&str, &Provider)> {
        let group = format!("*.{}", resource.split_once('.').map_or("", |(_, group)| group));
        let listed_under = |name: &str| {
            let rules = self.rules.iter().filter(|rule| rule.resources.iter().any(|it| it == name));
            let entries = rules.flat_map(|rule| &rule.providers).flatten();
            Vec::from_iter(entries.filter_map(|(kind, provider)| Some((kind.as_str(), provider.as_ref()?))))
        };
        // Only the closest match counts.
        [resource, &group, "*.*"].into_iter().map(listed_under).find(|it| !it.is_empty()).unwrap_or_default()
    }

    /// `None` if the resource is written unencrypted.
    pub fn writing_key(&self, resource: &str) -> Option<WritingKey> {
        let (kind, provider) = *self.providers_for(resource).first()?;
        let key = provider.keys.first();
        let name = key.map(|key| &key.name).or(provider.name.as_ref())?.clone();
        Some(WritingKey { provider: kind.into(), name, secret: key.and_then(Key::secret) })
    }
}

impl Key {
    pub fn secret(&self) -> Option<Vec<u8>> {
        BASE64_STANDARD.decode(self.secret.as_ref()?.trim()).ok()
    }
}
