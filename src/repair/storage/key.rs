//! Under which encryption key a resource must end up, and whether that can be proven. No I/O.
//!
//! An API server that has not loaded a new config finds every object current. So its answers prove
//! nothing about the key: only the bytes in etcd do, against a key that was named elsewhere.

use std::fmt;
use std::path::Path;

use clients::etcd::decrypt;
use clients::etcd::stored::{self, Encryption};
use clients::kubeadm::encryption::{EncryptionConfig, WritingKey};
use planner::refusal::Refusal;

use super::StorageReason;

/// The encryption config's name for no encryption.
pub const UNENCRYPTED: &str = "identity";
const SECRETS: &str = "secrets";

/// How the manifest on this machine tells the cluster's API server to encrypt.
pub enum NodeEncryption {
    /// This is no control plane of that cluster.
    Elsewhere,
    Off,
    Config(EncryptionConfig),
    /// The config cannot be read, with the error.
    Unreadable(String),
}

pub enum ExpectedKey<'a> {
    /// The key that `--expect-key` names.
    Named(&'a str),
    /// The first key in this node's config.
    Configured(WritingKey, &'a Path),
    /// This node's API server has no key for the resource.
    Unencrypted,
}

/// What the stored values, or else the API server's metrics, show of one resource.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Evidence {
    Encrypted,
    Unencrypted,
    /// Neither can be shown, with the reason.
    Unknown(String),
}

/// The operator's flags and this node's config.
#[derive(Clone, Copy)]
pub struct Expectations<'a> {
    /// The key that `--expect-key` names.
    pub named: Option<&'a str>,
    pub node: &'a NodeEncryption,
    pub is_for_all: bool,
}

impl<'a> Expectations<'a> {
    /// The key to count against in the first scan. Afterwards [`Self::in_etcd`] expects the same key, unless
    /// all values are plain and no encryption is expected.
    pub fn if_encrypted(self, resource: &str) -> Option<ExpectedKey<'a>> {
        self.in_etcd(resource, &Evidence::Encrypted).ok().flatten()
    }

    /// The key to expect of a resource whose values can be read in etcd. `None` if it has no key to prove.
    pub fn in_etcd(self, resource: &str, stored: &Evidence) -> Result<Option<ExpectedKey<'a>>, Refusal> {
        let configured = self.configured(resource);
        let may_be_encrypted = *stored != Evidence::Unencrypted
            || resource == SECRETS
            || matches!(configured, Some(ExpectedKey::Configured(..)));
        if let Some(name) = self.named.filter(|_| !self.is_for_all || may_be_encrypted) {
            return Ok(Some(ExpectedKey::Named(name)));
        }
        match configured {
            Some(ExpectedKey::Configured(key, _)) if key.provider == "kms" => Err(unproven(
                format!(
                    "{resource} are encrypted by the KMS provider {}, and only its plugin knows the current key",
                    key.name
                ),
                &format!(
                    "after a rotation in KMS v2, give the new key's ID to --expect-key; after a change of \
                     provider, add --expect-key {}",
                    key.name
                ),
            )),
            Some(key) => Ok(Some(key)),
            None if self.has_no_key_to_prove(resource, stored) => Ok(None),
            None => {
                let (observed, fix) = match self.node {
                    NodeEncryption::Unreadable(error) => {
                        (format!("the key of {resource} is not known: {error}"), "repair that file")
                    }
                    _ => (
                        format!("no API tells under which key {resource} should be stored"),
                        "run this as root on a control plane",
                    ),
                };
                let or_name = "or give --expect-key the first key's name in the encryption config (identity for no encryption)";
                Err(unproven(observed, &format!("{fix}, {or_name}")))
            }
        }
    }

    /// Refuses if a resource has a key to prove, since the API server's answers alone cannot prove one.
    pub fn without_etcd(self, resource: &str, served: &Evidence) -> Result<(), Refusal> {
        let served = match self.configured(resource) {
            Some(ExpectedKey::Configured(..)) => &Evidence::Encrypted,
            _ => served,
        };
        let observed = match served {
            _ if self.has_no_key_to_prove(resource, served) => return Ok(()),
            Evidence::Encrypted => format!("{resource} are encrypted, and only etcd shows under which key"),
            Evidence::Unencrypted => {
                format!("this API server does not encrypt {resource}, and may not have loaded its config")
            }
            Evidence::Unknown(reason) => format!("{resource} may be encrypted: {reason}"),
        };
        Err(unproven(
            observed,
            "run this as root on a control plane, or give --etcd-endpoints and --expect-key",
        ))
    }

    /// Secrets have only ever had one version, so whoever names them means their key.
    fn has_no_key_to_prove(self, resource: &str, evidence: &Evidence) -> bool {
        *evidence == Evidence::Unencrypted && (self.is_for_all || resource != SECRETS)
    }

    fn configured(self, resource: &str) -> Option<ExpectedKey<'a>> {
        match self.node {
            NodeEncryption::Config(config) => Some(match config.writing_key(resource) {
                Some(key) => ExpectedKey::Configured(key, &config.path),
                None => ExpectedKey::Unencrypted,
            }),
            NodeEncryption::Off => Some(ExpectedKey::Unencrypted),
            NodeEncryption::Elsewhere | NodeEncryption::Unreadable(_) => None,
        }
    }
}

fn unproven(observed: String, fix: &str) -> Refusal {
    let fix = format!("{fix}; if you are not changing keys, add --skip-check key-unproven");
    Refusal::new(StorageReason::KeyUnproven, observed, fix)
}

impl ExpectedKey<'_> {
    /// Whether the value that etcd holds at `path` is under this key.
    pub fn holds(&self, path: &[u8], value: &[u8]) -> bool {
        match (self, Encryption::of(value)) {
            (Self::Unencrypted, used) => used.is_none(),
            (Self::Named(name), None) => *name == UNENCRYPTED,
            (Self::Named(name), Some(used)) => {
                used.name == *name
                    || used.to_string() == *name
                    || stored::kms_key_id(value).is_some_and(|id| id == *name)
            }
            (Self::Configured(..), None) => false,
            // A new key may have been given the old one's name.
            (Self::Configured(key, _), Some(used)) => {
                (&used.provider, &used.name) == (&key.provider, &key.name)
                    && key.secret.as_ref().is_some_and(|secret| decrypt::opens(secret, path, value))
            }
        }
    }
}

/// Completes "20 objects ...", of those that it does not hold.
impl fmt::Display for ExpectedKey<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => write!(f, "not under the key {name}"),
            Self::Configured(key, path) => {
                write!(
                    f,
                    "not under the {} key {}, which {} names first",
                    key.provider,
                    key.name,
                    path.display()
                )
            }
            Self::Unencrypted => f.write_str("encrypted, which this node's API server is not set to do"),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Evidence::{Encrypted, Unencrypted, Unknown};
    use super::*;

    const REFUSED: &str = "key-unproven";
    const NO_KEY: &str = "no key";

    fn config() -> NodeEncryption {
        let keys = json!({"keys": [{"name": "new", "secret": "AA=="}, {"name": "old", "secret": "AA=="}]});
        let rules = json!({"resources": [
            {"resources": ["events"], "providers": [{"identity": {}}, {"aescbc": keys}]},
            {"resources": ["*."], "providers": [{"aescbc": keys}]},
            {"resources": ["*.a.io"], "providers": [{"kms": {"name": "vault"}}]},
        ]});
        NodeEncryption::Config(EncryptionConfig::new("/e.yaml".into(), &rules).unwrap())
    }

    fn given<'a>(flags: &'a str, node: &'a NodeEncryption) -> Expectations<'a> {
        let named = flags.split(' ').find(|word| !word.is_empty() && *word != "--all");
        Expectations { named, node, is_for_all: flags.contains("--all") }
    }

    #[test]
    fn with_etcd_a_key_is_expected_or_the_run_is_refused() {
        let (config, off, elsewhere) = (config(), NodeEncryption::Off, NodeEncryption::Elsewhere);
        let unreadable = NodeEncryption::Unreadable(String::new());
        for (flags, node, resource, stored, expected) in [
            ("", &config, "secrets", Encrypted, "not under the aescbc key new, which /e.yaml"),
            ("--all", &config, "configmaps", Unencrypted, "not under the aescbc key new"),
            ("", &config, "events", Encrypted, "encrypted, which"),
            ("", &off, "secrets", Unencrypted, "encrypted, which"),
            ("", &config, "widgets.a.io", Encrypted, REFUSED),
            ("id-2", &config, "widgets.a.io", Encrypted, "not under the key id-2"),
            ("", &unreadable, "configmaps", Encrypted, REFUSED),
            ("", &elsewhere, "widgets.a.io", Encrypted, REFUSED),
            ("", &elsewhere, "widgets.a.io", Unencrypted, NO_KEY),
            ("", &elsewhere, "secrets", Unencrypted, REFUSED),
            ("--all", &elsewhere, "secrets", Unencrypted, NO_KEY),
            ("--all", &elsewhere, "secrets", Encrypted, REFUSED),
            ("new", &elsewhere, "pods", Unencrypted, "not under the key new"),
            ("--all new", &elsewhere, "pods", Unencrypted, NO_KEY),
            ("--all new", &elsewhere, "secrets", Unencrypted, "not under the key new"),
        ] {
            let answer = match given(flags, node).in_etcd(resource, &stored) {
                Ok(key) => key.map_or(NO_KEY.into(), |key| key.to_string()),
                Err(refusal) => refusal.name().into(),
            };
            assert!(answer.starts_with(expected), "{flags} {resource} {stored:?}: {answer}");
        }
    }

    #[test]
    fn one_scan_can_count_against_the_key_that_is_expected_afterwards() {
        for node in [config(), NodeEncryption::Off, NodeEncryption::Elsewhere] {
            for flags in ["", "--all", "new", "--all new"] {
                for resource in ["secrets", "events", "pods", "widgets.a.io"] {
                    let expectations = given(flags, &node);
                    let before = expectations.if_encrypted(resource).map(|key| key.to_string());
                    match expectations.in_etcd(resource, &Unencrypted) {
                        Ok(Some(ExpectedKey::Unencrypted) | None) | Err(_) => {}
                        Ok(Some(after)) => assert_eq!(before, Some(after.to_string()), "{flags} {resource}"),
                    }
                }
            }
        }
    }

    #[test]
    fn without_etcd_only_what_is_seen_unencrypted_passes() {
        let (config, elsewhere) = (config(), NodeEncryption::Elsewhere);
        for (flags, node, resource, served, passes) in [
            ("", &elsewhere, "widgets.a.io", Unencrypted, true),
            ("", &elsewhere, "widgets.a.io", Encrypted, false),
            ("", &elsewhere, "widgets.a.io", Unknown(String::new()), false),
            ("", &elsewhere, "secrets", Unencrypted, false),
            ("--all", &elsewhere, "secrets", Unencrypted, true),
            ("--all", &config, "pods", Unencrypted, false),
        ] {
            assert_eq!(
                given(flags, node).without_etcd(resource, &served).is_ok(),
                passes,
                "{resource} {served:?}"
            );
        }
    }

    #[test]
    fn a_kms_value_is_known_by_its_provider_or_its_key_id() {
        let value = b"k8s:enc:kms:v2:vault:\x0a\x01x\x12\x04id-1\x1a\x01y";
        let holds = |name| ExpectedKey::Named(name).holds(b"/a", value);
        assert_eq!(["vault", "id-1", "id-2", UNENCRYPTED].map(holds), [true, true, false, false]);
    }
}
