//! Counts a resource's objects from the bytes in etcd, by stored version and by encryption key.

use std::collections::BTreeMap;

use anyhow::Result;
use clients::etcd::AnyMember;
use clients::etcd::scan::{KeyRange, Scan};
use clients::etcd::stored::{self, Encryption};
use clients::kube::discovery::ApiResource;
use planner::text;
use serde::Serialize;

use super::key::{Evidence, ExpectedKey, UNENCRYPTED};

const HIDDEN_BY_ENCRYPTION: &str = "encrypted";
const UNREADABLE: &str = "unreadable";

pub struct Store {
    pub etcd: AnyMember,
    /// The API server's `--etcd-prefix`, without a trailing slash.
    pub prefix: String,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Counts {
    pub objects: u64,
    pub by_version: BTreeMap<String, u64>,
    pub by_key: BTreeMap<String, u64>,
    /// Objects seen to be in a version other than the storage version.
    pub in_old_version: u64,
    #[serde(skip)]
    pub under_other_key: u64,
}

impl Store {
    pub async fn count(
        &self,
        resource: &ApiResource,
        range: &KeyRange,
        expected: Option<&ExpectedKey<'_>>,
    ) -> Result<Counts> {
        let mut counts = Counts::default();
        let mut scan = Scan::new(&self.etcd, range.clone(), self.etcd.current_revision().await?);
        while let Some(page) = scan.next_page().await? {
            for entry in page {
                counts.add(resource, entry.value());
                counts.under_other_key +=
                    u64::from(expected.is_some_and(|key| !key.holds(entry.key(), entry.value())));
            }
        }
        Ok(counts)
    }
}

impl Counts {
    fn add(&mut self, resource: &ApiResource, value: &[u8]) {
        let (key, version) = match (Encryption::of(value), stored::type_of(value)) {
            (Some(encryption), _) => (encryption.to_string(), HIDDEN_BY_ENCRYPTION.into()),
            (None, None) => (UNENCRYPTED.into(), UNREADABLE.into()),
            (None, Some(stored)) => {
                self.in_old_version +=
                    u64::from(resource.is_stored_as(&stored.api_version, &stored.kind) == Some(false));
                (UNENCRYPTED.into(), stored.api_version)
            }
        };
        self.objects += 1;
        *self.by_key.entry(key).or_default() += 1;
        *self.by_version.entry(version).or_default() += 1;
    }

    /// Values in an encoding that shows us neither version nor key, such as CBOR.
    pub fn unreadable(&self) -> u64 {
        self.by_version.get(UNREADABLE).copied().unwrap_or(0)
    }

    pub fn encryption(&self) -> Evidence {
        if self.by_key.keys().all(|key| key == UNENCRYPTED) {
            Evidence::Unencrypted
        } else {
            Evidence::Encrypted
        }
    }

    /// What a finished migration would not have left. `expected_key` is the one that was counted against.
    pub fn leftovers(&self, expected_key: Option<&ExpectedKey>) -> Vec<String> {
        let objects = |number: u64| text::count(number as usize, "object");
        let mut leftovers = Vec::new();
        if self.in_old_version > 0 {
            leftovers.push(format!("{} in an old version", objects(self.in_old_version)));
        }
        match expected_key {
            Some(expected) if self.under_other_key > 0 => {
                leftovers.push(format!("{} {expected}", objects(self.under_other_key)))
            }
            _ if self.by_key.len() > 1 => leftovers.push(format!("objects under {} keys", self.by_key.len())),
            _ => {}
        }
        leftovers
    }
}

impl std::fmt::Display for Counts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let listed = |counts: &BTreeMap<String, u64>| {
            text::list(counts.iter().map(|(name, count)| format!("{count} {name}")))
        };
        write!(f, "by version: {}; by key: {}", listed(&self.by_version), listed(&self.by_key))
    }
}
