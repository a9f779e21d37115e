//! Values as a Kubernetes API server stores them.

use prost::Message;
use serde::Deserialize;

const PROTOBUF_MAGIC: &[u8] = b"k8s\0";
const ENCRYPTED_MAGIC: &[u8] = b"k8s:enc:";

/// What an encrypted value's prefix says: `k8s:enc:PROVIDER:VERSION:NAME:`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Encryption {
    /// `aescbc`, `aesgcm`, `secretbox` or `kms`.
    pub provider: String,
    pub version: String,
    /// The key's name, or for KMS the provider's.
    pub name: String,
}

impl Encryption {
    pub fn of(value: &[u8]) -> Option<Self> {
        let mut parts = value.strip_prefix(ENCRYPTED_MAGIC)?.splitn(4, |byte| *byte == b':');
        // The limit keeps ciphertext out of messages, should the prefix be damaged.
        let mut next =
            || parts.next().map(|part| String::from_utf8_lossy(&part[..part.len().min(128)]).into_owned());
        Some(Self { provider: next()?, version: next()?, name: next()? })
    }

    /// What follows this prefix in `value`.
    pub(super) fn payload<'a>(&self, value: &'a [u8]) -> Option<&'a [u8]> {
        value.get(ENCRYPTED_MAGIC.len() + self.to_string().len() + 1..)
    }
}

/// The ID of the plugin's key, which a value of KMS v2 carries in the clear.
pub fn kms_key_id(value: &[u8]) -> Option<String> {
    #[derive(Message)]
    struct EncryptedObject {
        #[prost(string, tag = "2")]
        key_id: String,
    }
    let encryption = Encryption::of(value).filter(|it| it.provider == "kms" && it.version == "v2")?;
    Some(EncryptedObject::decode(encryption.payload(value)?).ok()?.key_id)
}

impl std::fmt::Display for Encryption {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}:{}", self.provider, self.version, self.name)
    }
}

#[derive(Clone, PartialEq, Message)]
struct Envelope {
    #[prost(message, optional, tag = "1")]
    type_meta: Option<TypeMeta>,
    #[prost(bytes = "vec", tag = "2")]
    raw: Vec<u8>,
}

#[derive(Clone, PartialEq, Message, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TypeMeta {
    #[prost(string, tag = "1")]
    pub api_version: String,
    #[prost(string, tag = "2")]
    pub kind: String,
}

/// The version and kind of an unencrypted value, stored as protobuf or as JSON.
pub fn type_of(value: &[u8]) -> Option<TypeMeta> {
    match value.strip_prefix(PROTOBUF_MAGIC) {
        Some(envelope) => Envelope::decode(envelope).ok()?.type_meta,
        None => serde_json::from_slice(value).ok(),
    }
}

/// Reads the fields that `T` names from an unencrypted value, stored as protobuf or as JSON.
pub fn decode<T: Message + Default + serde::de::DeserializeOwned>(value: &[u8]) -> Option<T> {
    match value.strip_prefix(PROTOBUF_MAGIC) {
        Some(envelope) => T::decode(&Envelope::decode(envelope).ok()?.raw[..]).ok(),
        None => serde_json::from_slice(value).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_prefix_of_an_encrypted_value() {
        assert_eq!(Encryption::of(b"k8s:enc:aescbc:v1:key1:\xff:\0").unwrap().to_string(), "aescbc:v1:key1");
        assert_eq!(Encryption::of(b"k8s\0\n"), None);
    }

    #[test]
    fn reads_the_type_from_both_encodings() {
        let protobuf = b"k8s\0\n\x0c\n\x02v1\x12\x06Secret\x12\0";
        assert_eq!(type_of(protobuf).unwrap().kind, "Secret");
        assert_eq!(
            type_of(br#"{"apiVersion":"a.io/v1","kind":"A","spec":{}}"#).unwrap().api_version,
            "a.io/v1"
        );
        assert_eq!(type_of(b"other"), None);
    }
}
