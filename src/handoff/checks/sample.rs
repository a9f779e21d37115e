//! What a sample of the stored objects of one resource shows of the cluster's keys.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use base64::Engine;
use clients::etcd::AnyMember;
use clients::etcd::scan::{KeyRange, Scan};
use clients::etcd::stored::{self, Encryption};
use prost::Message;

/// Reading every Secret of a large cluster would take long and burden etcd.
const SAMPLING_TIME: Duration = Duration::from_millis(700);
/// Replaces [`SAMPLING_TIME`] while no value shows the key with which the new API server will write.
const SEARCHING_TIME: Duration = Duration::from_secs(20);
/// The first page is small, since each Secret may be a megabyte.
const FIRST_PAGE: usize = 16;

#[derive(Message, serde::Deserialize)]
#[prost(skip_debug)]
struct Secret {
    #[prost(btree_map = "string, bytes", tag = "2")]
    #[serde(skip)]
    data: BTreeMap<String, Vec<u8>>,
    #[prost(string, tag = "3")]
    r#type: String,
}

/// A service-account token's JWT header, or an entry in an API server's JWKS.
#[derive(serde::Deserialize)]
pub struct SigningKey {
    pub kid: Option<String>,
}

/// The ID of the key that signed the service-account token in this stored Secret, if it holds one.
fn token_key_id(value: &[u8]) -> Option<String> {
    let secret = stored::decode::<Secret>(value)
        .filter(|secret| secret.r#type == "kubernetes.io/service-account-token")?;
    let header = secret.data.get("token")?.split(|byte| *byte == b'.').next()?;
    let header = base64::prelude::BASE64_URL_SAFE_NO_PAD.decode(header).ok()?;
    serde_json::from_slice::<SigningKey>(&header).ok()?.kid.filter(|id| !id.is_empty())
}

#[derive(Default)]
pub struct Sample {
    /// For each encryption in use, one key in etcd and its value.
    pub encrypted: BTreeMap<Encryption, (Vec<u8>, Vec<u8>)>,
    pub plain: usize,
    pub unread: usize,
    /// The IDs of the keys that signed the stored service-account tokens.
    pub token_key_ids: BTreeSet<String>,
}

impl Sample {
    pub fn has(&self, provider: &str, name: &str) -> bool {
        self.encrypted.keys().any(|used| used.provider == provider && used.name == name)
    }
}

/// Samples `range`, and for longer if no value is encrypted with `sought`: a provider's type and a key's name.
pub async fn of(etcd: &AnyMember, range: KeyRange, sought: Option<(String, String)>) -> Result<Sample> {
    let mut scan = Scan::new(etcd, range.clone(), 0).expecting(FIRST_PAGE);
    let (mut sample, mut read, started) = (Sample::default(), 0, Instant::now());
    while let Some(page) = scan.next_page().await? {
        read += page.len();
        for entry in page {
            match Encryption::of(entry.value()) {
                Some(encryption) => {
                    _ = sample.encrypted.entry(encryption).or_insert_with(|| entry.into_key_value())
                }
                None => {
                    sample.plain += 1;
                    sample.token_key_ids.extend(token_key_id(entry.value()));
                }
            }
        }
        let is_found = sought.as_ref().is_none_or(|(provider, name)| sample.has(provider, name));
        if started.elapsed() > if is_found { SAMPLING_TIME } else { SEARCHING_TIME } {
            sample.unread = usize::try_from(range.count(etcd).await?)?.saturating_sub(read);
            break;
        }
    }
    Ok(sample)
}
