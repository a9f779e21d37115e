//! What a sample of the stored Secrets shows of the cluster's keys.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use base64::Engine;
use prost::Message;
use serde_json::Value;

use crate::etcd::AnyMember;
use crate::etcd::scan::Scan;
use crate::etcd::stored::{self, Encryption};
use crate::handoff::cluster::legacy::LegacyCluster;
use crate::kubeadm::init_config::text;

/// Reading every Secret of a large cluster would take long and burden etcd.
const SAMPLING_TIME: Duration = Duration::from_millis(700);
/// Small, since each Secret may weigh a megabyte.
const FIRST_PAGE: usize = 16;

/// The public parts of a stored service-account token.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct TokenClaims {
    pub key_id: String,
}

#[derive(Message, serde::Deserialize)]
#[prost(skip_debug)]
struct Secret {
    #[prost(btree_map = "string, bytes", tag = "2")]
    #[serde(skip)]
    data: BTreeMap<String, Vec<u8>>,
    #[prost(string, tag = "3")]
    r#type: String,
}

impl TokenClaims {
    pub fn in_secret(value: &[u8]) -> Option<Self> {
        let secret = stored::decode::<Secret>(value)
            .filter(|secret| secret.r#type == "kubernetes.io/service-account-token")?;
        let header = secret.data.get("token")?.split(|byte| *byte == b'.').next()?;
        let header: Value =
            serde_json::from_slice(&base64::prelude::BASE64_URL_SAFE_NO_PAD.decode(header).ok()?).ok()?;
        Some(Self { key_id: text(&header["kid"])?.into() })
    }
}

#[derive(Default)]
pub struct SecretSample {
    pub encryptions: BTreeSet<Encryption>,
    pub plain: usize,
    pub unread: usize,
    /// Of the stored service-account tokens.
    pub tokens: BTreeSet<TokenClaims>,
}

pub async fn sample(legacy: &LegacyCluster) -> Result<SecretSample> {
    let (etcd, secrets) = (AnyMember::only(&legacy.objects.etcd).await?, legacy.objects.range_of("secrets"));
    let mut scan = Scan::new(&etcd, secrets.clone(), 0).expecting(FIRST_PAGE);
    let (mut sample, mut read, started) = (SecretSample::default(), 0, Instant::now());
    while let Some(page) = scan.next_page().await? {
        read += page.len();
        for entry in page {
            match Encryption::of(entry.value()) {
                Some(encryption) => drop(sample.encryptions.insert(encryption)),
                None => {
                    sample.plain += 1;
                    sample.tokens.extend(TokenClaims::in_secret(entry.value()));
                }
            }
        }
        if started.elapsed() > SAMPLING_TIME {
            sample.unread = usize::try_from(secrets.count(&etcd).await?)?.saturating_sub(read);
            break;
        }
    }
    Ok(sample)
}
