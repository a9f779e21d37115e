use std::fmt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{PrivateKeyDer, SubjectPublicKeyInfoDer};
use rustls::sign::SigningKey;

use super::encoding::{short_digest, without_byte_order_mark};
use crate::files;

/// A DER SubjectPublicKeyInfo.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PublicKey(pub(super) Vec<u8>);

impl PublicKey {
    /// Every `PUBLIC KEY` block, as in `sa.pub`. There is at least one.
    pub fn all_from_pem(pem: &[u8]) -> Result<Vec<Self>> {
        let keys = SubjectPublicKeyInfoDer::pem_slice_iter(without_byte_order_mark(pem))
            .map(|der| der.map(|der| Self(der.to_vec())).map_err(|_| anyhow!("its PEM encoding is damaged")))
            .collect::<Result<Vec<_>>>()?;
        ensure!(!keys.is_empty(), "it holds no PEM public key");
        Ok(keys)
    }

    pub fn load_all(path: &Path) -> Result<Vec<Self>> {
        Self::all_from_pem(&files::read(path)?).with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn der(&self) -> &[u8] {
        &self.0
    }

    pub fn fingerprint(&self) -> String {
        short_digest(&self.0)
    }

    /// The `kid` that Kubernetes gives this key in service-account tokens.
    pub fn key_id(&self) -> String {
        use base64::Engine;
        base64::prelude::BASE64_URL_SAFE_NO_PAD.encode(ring::digest::digest(&ring::digest::SHA256, &self.0))
    }
}

/// An RSA, ECDSA or Ed25519 key, from PKCS#1, SEC1 or PKCS#8.
#[derive(Clone)]
pub struct PrivateKey(pub(super) Arc<dyn SigningKey>);

impl PrivateKey {
    pub fn from_pem(pem: &[u8]) -> Result<Self> {
        // The parser's own errors can quote the input.
        let der = PrivateKeyDer::from_pem_slice(without_byte_order_mark(pem))
            .map_err(|_| anyhow!("it holds no unencrypted PEM private key"))?;
        rustls::crypto::ring::sign::any_supported_type(&der).map(Self).map_err(|_| {
            anyhow!(
                "its key is damaged, or is none of RSA (2048 to 4096 bits), ECDSA (P-256, P-384) and Ed25519"
            )
        })
    }

    pub fn load(path: &Path) -> Result<Self> {
        Self::from_pem(&files::read(path)?).with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn public_key(&self) -> PublicKey {
        PublicKey(self.0.public_key().map(|der| der.to_vec()).unwrap_or_default())
    }
}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PrivateKey(public key {})", self.public_key().fingerprint())
    }
}
