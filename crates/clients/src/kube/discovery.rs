//! The resources that an API server serves, and the names by which people call them.
//!
//! The kube crate's `Discovery` fails as a whole when one aggregated API is down, and drops short names
//! and storage version hashes.

use anyhow::Result;
use base64::Engine;
use futures::future::join_all;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroupList, APIResource, APIResourceList};
use ring::digest::{SHA256, digest};

use super::{Client, Resource};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ApiResource {
    pub group: String,
    /// The most preferred version that serves it.
    pub version: String,
    pub plural: String,
    pub kind: String,
    pub is_namespaced: bool,
    /// The singular and the short names.
    aliases: Vec<String>,
    /// All that an API server publishes about the version in which it stores the resource.
    pub storage_version_hash: Option<String>,
    verbs: Vec<String>,
}

impl ApiResource {
    pub fn api_version(&self) -> String {
        api_version(&self.group, &self.version)
    }

    pub fn collection(&self) -> Resource {
        Resource::new(&self.api_version(), &self.plural)
    }

    pub fn allows(&self, verb: &str) -> bool {
        self.verbs.iter().any(|allowed| allowed == verb)
    }

    /// `None` if the API server does not say.
    pub fn is_stored_as(&self, api_version: &str, kind: &str) -> Option<bool> {
        Some(*self.storage_version_hash.as_ref()? == storage_version_hash(api_version, kind))
    }

    /// `None` for a subresource.
    pub fn from_entry(group: &str, version: &str, entry: APIResource) -> Option<Self> {
        let aliases = entry.short_names.into_iter().flatten().chain([entry.singular_name]);
        (!entry.name.contains('/')).then(|| Self {
            group: group.into(),
            version: version.into(),
            plural: entry.name,
            kind: entry.kind,
            is_namespaced: entry.namespaced,
            aliases: aliases.filter(|alias| !alias.is_empty()).collect(),
            storage_version_hash: entry.storage_version_hash.filter(|hash| !hash.is_empty()),
            verbs: entry.verbs,
        })
    }

    /// Takes `NAME`, `NAME.GROUP` and `NAME.VERSION.GROUP`, as kubectl does.
    pub fn is_called(&self, wanted: &str) -> bool {
        let (name, qualifier) = wanted.split_once('.').unwrap_or((wanted, ""));
        let names = [&self.plural, &self.kind].into_iter().chain(&self.aliases);
        let after_version =
            qualifier.split_once('.').filter(|(version, _)| is_version(version)).map(|(_, group)| group);
        names.into_iter().any(|own| own.eq_ignore_ascii_case(name))
            && (qualifier.is_empty() || qualifier == self.group || after_version == Some(&self.group))
    }
}

impl std::fmt::Display for ApiResource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}{}", self.plural, if self.group.is_empty() { "" } else { "." }, self.group)
    }
}

pub struct Discovery {
    /// The core group first, then in the server's order of preference.
    resources: Vec<ApiResource>,
    /// Group versions that did not answer, such as those of an aggregated API server that is down.
    pub failures: Vec<String>,
}

impl Discovery {
    pub async fn read(client: &Client) -> Result<Self> {
        let list: APIGroupList = client.get_as(&Resource::path("/apis")).await?.unwrap_or_default();
        let mut versions = vec![("", "v1")];
        for group in &list.groups {
            for offered in group.preferred_version.iter().chain(&group.versions) {
                let version = (group.name.as_str(), offered.version.as_str());
                if !versions.contains(&version) {
                    versions.push(version);
                }
            }
        }
        let mut discovery = Self { resources: Vec::new(), failures: Vec::new() };
        for some in versions.chunks(16) {
            for answer in
                join_all(some.iter().map(|(group, version)| resources_in(client, group, version))).await
            {
                match answer {
                    Ok(resources) => resources.into_iter().for_each(|resource| discovery.add(resource)),
                    Err(error) => discovery.failures.push(format!("{error:#}")),
                }
            }
        }
        Ok(discovery)
    }

    fn add(&mut self, resource: ApiResource) {
        if self.get(&resource.group, &resource.plural).is_none() {
            self.resources.push(resource);
        }
    }

    pub fn get(&self, group: &str, plural: &str) -> Option<&ApiResource> {
        self.resources.iter().find(|resource| resource.group == group && resource.plural == plural)
    }

    /// Each resource once, in its most preferred version.
    pub fn resources(&self) -> &[ApiResource] {
        &self.resources
    }

    /// Each resource that allows `list`.
    pub fn listable(&self) -> impl Iterator<Item = &ApiResource> {
        self.resources.iter().filter(|resource| resource.allows("list"))
    }
}

pub async fn resources_in(client: &Client, group: &str, version: &str) -> Result<Vec<ApiResource>> {
    let root = if group.is_empty() { "api" } else { "apis" };
    let address = Resource::path(&format!("/{root}/{group}/{version}"));
    let list: APIResourceList = client.get_as(&address).await?.unwrap_or_default();
    Ok(list
        .resources
        .into_iter()
        .filter_map(|entry| ApiResource::from_entry(group, version, entry))
        .collect())
}

pub fn api_version(group: &str, version: &str) -> String {
    if group.is_empty() { version.into() } else { format!("{group}/{version}") }
}

fn is_version(text: &str) -> bool {
    text.strip_prefix('v').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

/// The `storageVersionHash` that an API server would publish for this version and kind.
fn storage_version_hash(api_version: &str, kind: &str) -> String {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let hash = digest(&SHA256, format!("{group}/{version}/{kind}").as_bytes());
    base64::prelude::BASE64_STANDARD.encode(&hash.as_ref()[..8])
}
