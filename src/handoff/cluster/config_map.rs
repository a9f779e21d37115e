//! How a handoff keeps JSON in the adopted cluster's API: under a key of a ConfigMap in `kube-system`.
//!
//! Add-ons may write there too, so a second key holds a signature by the cluster CA's own key. It covers the
//! ConfigMap's UID, which the API server gives out once, so a copy of a signed ConfigMap is not signed.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use clients::kube::{Resource, is_deleting, name_of, uid_of};
use clients::pki::{Authority, Certificate};
use planner::handoff::model::request::{self, Answer, Request};
use planner::handoff::model::{AttemptId, HandoffResult, ProgressConfigMap};
use planner::stored_format::{self, Stored};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const NAMESPACE: &str = "kube-system";
/// No certificate or revocation list begins like this, so no signature of ours can serve as theirs.
const SIGNED_PREFIX: &str = "etcd-handoff signature 1";

/// The result that a complete handoff publishes.
pub const RESULT: ConfigMapId = ConfigMapId { name: "etcd-handoff", kind: Kind::Result };
/// The progress of a handoff to several machines.
pub const PROGRESS: ConfigMapId = ConfigMapId { name: "etcd-handoff-progress", kind: Kind::Progress };
/// Why the last machine failed, where no record says so. The next machine to pass `kubeadm init` deletes it,
/// and so does `open-gate --give-up`.
pub const FAILURE: ConfigMapId = ConfigMapId { name: "etcd-handoff-failure", kind: Kind::Failure };

pub fn of_result(result: &HandoffResult) -> Result<Document<'static>> {
    RESULT.holding(result.history.as_ref().map(|history| history.attempt), result)
}

pub fn of_progress(progress: &ProgressConfigMap) -> Result<Document<'static>> {
    PROGRESS.holding(Some(progress.attempt), progress)
}

/// A request and its answer share one ConfigMap.
pub fn request_id(name: &str, kind: Kind) -> ConfigMapId<'_> {
    ConfigMapId { name, kind }
}

pub fn of_request<'a>(request: &Request, name: &'a str) -> Result<Document<'a>> {
    let mut document = request_id(name, Kind::Request).holding(request.command.attempt(), request)?;
    document.labels = json!({request::LABEL: request.command.name()});
    Ok(document)
}

/// The request in a ConfigMap, if it is signed.
pub fn request_in(config_map: &Value, cas: &[Certificate]) -> Result<Option<Request>> {
    request_id(name_of(config_map), Kind::Request).read(config_map, cas)
}

/// The signed answer in a ConfigMap. There is none until a machine has claimed the request.
pub fn answer_in(config_map: &Value, cas: &[Certificate]) -> Result<Option<Answer>> {
    request_id(name_of(config_map), Kind::Answer).read(config_map, cas)
}

pub fn collection() -> Resource {
    Resource::new("v1", "configmaps").within(NAMESPACE)
}

#[derive(Debug, Clone, Copy, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Kind {
    Request,
    Answer,
    Progress,
    Failure,
    Result,
}

#[derive(Debug, Clone, Copy)]
pub struct ConfigMapId<'a> {
    pub name: &'a str,
    pub kind: Kind,
}

/// JSON that is ready to be signed and written to a ConfigMap.
pub struct Document<'a> {
    pub id: ConfigMapId<'a>,
    /// `None` outside an attempt.
    attempt: Option<AttemptId>,
    json: String,
    /// The ConfigMap's labels.
    pub labels: Value,
}

#[derive(Serialize, Deserialize)]
struct Signature {
    attempt: Option<AttemptId>,
    /// In Base64.
    signature: String,
}

impl<'a> ConfigMapId<'a> {
    pub fn address(self) -> Resource {
        collection().named(self.name)
    }

    pub fn holding(self, attempt: Option<AttemptId>, value: &impl Serialize) -> Result<Document<'a>> {
        Ok(Document { id: self, attempt, json: serde_json::to_string_pretty(value)?, labels: json!({}) })
    }

    /// `None` unless one of `cas` has signed the JSON, so a forged ConfigMap cannot cause an error.
    pub fn read<T: Stored>(self, config_map: &Value, cas: &[Certificate]) -> Result<Option<T>> {
        self.is_signed(config_map, cas).then(|| self.read_unverified(config_map)).transpose()
    }

    /// Reads the JSON without checking its signature, so anyone may have written it.
    pub fn read_unverified<T: Stored>(self, config_map: &Value) -> Result<T> {
        let what = format!("the ConfigMap {NAMESPACE}/{}", self.name);
        let text = self.json(config_map).with_context(|| format!("{what} has no {}", self.json_key()))?;
        stored_format::decode(text.as_bytes(), &what)
    }

    pub fn is_signed(self, config_map: &Value, cas: &[Certificate]) -> bool {
        let verify = || {
            let Signature { attempt, signature } =
                serde_json::from_str(config_map["data"][self.signature_key()].as_str()?).ok()?;
            let message = self.message(attempt, uid_of(config_map), self.json(config_map)?);
            let signature = BASE64_STANDARD.decode(signature).ok()?;
            Some(cas.iter().any(|ca| ca.is_ca_that_signed(message.as_bytes(), &signature)))
        };
        // Someone's finalizer must not keep a deleted request alive.
        !is_deleting(config_map) && verify() == Some(true)
    }

    /// Whether the ConfigMap holds JSON of this kind, signed or not.
    pub fn is_filled(self, config_map: &Value) -> bool {
        self.json(config_map).is_some()
    }

    fn json(self, config_map: &Value) -> Option<&str> {
        config_map["data"][self.json_key()].as_str()
    }

    fn json_key(self) -> String {
        format!("{}.json", self.kind)
    }

    fn signature_key(self) -> String {
        format!("{}.signature", self.kind)
    }

    fn message(self, attempt: Option<AttemptId>, uid: &str, json: &str) -> String {
        let attempt = attempt.map_or("none".into(), |attempt| attempt.0.to_string());
        format!("{SIGNED_PREFIX}\n{}\n{attempt}\n{uid}\n{json}", self.kind)
    }
}

impl Document<'_> {
    /// The signed `data`, which is valid only in the ConfigMap with this UID.
    pub fn signed_for(&self, uid: &str, ca: &Authority) -> Result<Value> {
        let Self { id, attempt, json, .. } = self;
        let signature = BASE64_STANDARD.encode(ca.sign(id.message(*attempt, uid, json).as_bytes())?);
        let signature = serde_json::to_string(&Signature { attempt: *attempt, signature })?;
        Ok(json!({id.json_key(): json, id.signature_key(): signature}))
    }

    pub fn is_in(&self, config_map: &Value, cas: &[Certificate]) -> bool {
        self.id.json(config_map) == Some(&self.json) && self.id.is_signed(config_map, cas)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, SignatureAlgorithm};

    use super::*;

    const ID: ConfigMapId = ConfigMapId { name: "it", kind: Kind::Request };

    #[derive(Debug, PartialEq, Deserialize)]
    struct Numbered {
        format: u32,
    }

    impl Stored for Numbered {
        const FORMAT: u32 = 1;
    }

    fn authority(algorithm: &'static SignatureAlgorithm) -> Authority {
        let (key, mut params) = (KeyPair::generate_for(algorithm).unwrap(), CertificateParams::default());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let certificate = params.self_signed(&key).unwrap().pem();
        Authority::from_pem(certificate.as_bytes(), key.serialize_pem().as_bytes()).unwrap()
    }

    fn signed_by(ca: &Authority, format: u32) -> Value {
        let document = ID.holding(Some(AttemptId(7)), &json!({"format": format})).unwrap();
        json!({"metadata": {"uid": "one"}, "data": document.signed_for("one", ca).unwrap()})
    }

    #[test]
    fn every_ca_of_a_bundle_can_sign_with_every_kind_of_key() {
        let algorithms =
            [&rcgen::PKCS_ECDSA_P256_SHA256, &rcgen::PKCS_ECDSA_P384_SHA384, &rcgen::PKCS_ED25519];
        let all = algorithms.map(authority);
        let bundle = all.each_ref().map(|ca| ca.bundle()[0].clone());
        for ca in &all {
            assert_eq!(ID.read(&signed_by(ca, 1), &bundle).unwrap(), Some(Numbered { format: 1 }));
        }
        assert!(!ID.is_signed(&signed_by(&all[0], 1), &bundle[1..]));
    }

    #[test]
    fn a_kubelet_cannot_sign_even_if_its_certificate_is_in_the_bundle() {
        let ca = authority(&rcgen::PKCS_ECDSA_P256_SHA256);
        let issued = ca.issue_client("system:node:a", "system:nodes", Duration::from_secs(60)).unwrap();
        let kubelet =
            Authority::from_pem(issued.certificate_pem.as_bytes(), issued.key_pem.as_bytes()).unwrap();
        assert!(
            !ID.is_signed(&signed_by(&kubelet, 1), &[ca.bundle()[0].clone(), kubelet.bundle()[0].clone()])
        );
    }

    #[test]
    fn a_change_to_anything_that_is_signed_reads_as_nothing() {
        let ca = authority(&rcgen::PKCS_ECDSA_P256_SHA256);
        let good = signed_by(&ca, 1);
        let signature = good["data"]["request.signature"].as_str().unwrap();
        for (part, key, value) in [
            ("metadata", "uid", json!("two")),
            ("metadata", "deletionTimestamp", json!("2026-06-01T12:00:00Z")),
            ("data", "request.json", json!(r#"{"format": 9}"#)),
            ("data", "request.json", Value::Null),
            ("data", "request.signature", json!(signature.replace(r#""attempt":7"#, r#""attempt":8"#))),
            ("data", "request.signature", json!(r#"{"signature": "?"}"#)),
            ("data", "request.signature", json!("[".repeat(100_000))),
            ("data", "request.signature", Value::Null),
        ] {
            let mut changed = good.clone();
            changed[part][key] = value;
            assert_eq!(ID.read::<Numbered>(&changed, ca.bundle()).unwrap(), None, "{key}");
        }
        let as_an_answer = serde_json::from_str(&good.to_string().replace("request.", "answer.")).unwrap();
        assert!(!ConfigMapId { kind: Kind::Answer, ..ID }.is_signed(&as_an_answer, ca.bundle()));
    }

    #[test]
    fn a_newer_format_that_is_signed_is_refused() {
        let ca = authority(&rcgen::PKCS_ECDSA_P256_SHA256);
        let error = ID.read::<Numbered>(&signed_by(&ca, 2), ca.bundle()).unwrap_err();
        assert!(error.is::<planner::refusal::Refused>(), "{error}");
    }
}
