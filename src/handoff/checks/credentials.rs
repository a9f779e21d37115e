//! Would the cluster's certificates and service-account tokens work on the new API server?

use clients::kube::{Client, Resource};
use clients::kubeadm::init_config::{InitConfig, text};
use clients::kubeadm::standard::Networks;
use clients::pki::{Certificate, PrivateKey, PublicKey};
use planner::handoff::model::Check;
use planner::text;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::sample::{Sample, SigningKey};
use super::subject::Planned;
use super::{Findings, Subject};
use crate::handoff::cluster::api;
use crate::handoff::cluster::legacy::{AUTHENTICATION, LegacyCluster};

const APPLY_SECRETS: &str = "apply the output of `etcd-handoff generate secrets` before the Cluster; \
                             without those Secrets, Cluster API makes new keys";

#[derive(Deserialize)]
struct KeySet {
    keys: Vec<SigningKey>,
}

#[derive(Deserialize)]
struct OpenIdConfiguration {
    issuer: String,
}

pub async fn judge(subject: &Subject<'_>, legacy: &LegacyCluster, secrets: &Sample, findings: &mut Findings) {
    let Some(planned @ Planned { config, .. }) = subject.planned else { return };
    let (keys, discovery) =
        futures::join!(ask(legacy, "/openid/v1/jwks"), ask(legacy, "/.well-known/openid-configuration"));
    findings.judges([Check::ServiceAccountIssuer]);
    issuer(planned, legacy, discovery, findings);
    if subject.machine.is_some() {
        authorities(config, legacy, findings);
        service_account_key(config, keys, secrets, findings);
    }
}

/// The first answer of a legacy API server, or `None` if none is reachable.
async fn ask<T: DeserializeOwned>(legacy: &LegacyCluster, path: &str) -> Option<T> {
    let path = &Resource::path(path);
    let get = |server: Client| async move { server.get_as(path).await };
    api::first_answer(&legacy.objects.api_servers, get).await.ok()?
}

fn authorities(config: &InitConfig, legacy: &LegacyCluster, findings: &mut Findings) {
    let cluster_ca =
        legacy.published_ca().or_else(|| legacy.entry(AUTHENTICATION, "client-ca-file").map(Into::into));
    let proxy_ca = legacy.entry(AUTHENTICATION, "requestheader-client-ca-file").map(Into::into);

    let mismatch = |file: &str, trusted: Option<Vec<u8>>| {
        let (path, trusted) = (config.pki().join(file), Certificate::bundle_from_pem(&trusted?).ok()?);
        let expected = text::list(trusted.iter().map(|ca| ca.public_key.fingerprint()));
        match Certificate::load(&path) {
            Ok(ours) if trusted.iter().any(|ca| ca.public_key == ours.public_key) => None,
            Ok(ours) => Some(format!(
                "{} has the key {}, and the cluster trusts {expected}",
                path.display(),
                ours.public_key.fingerprint()
            )),
            Err(error) => Some(format!("{error:#}")),
        }
    };
    if cluster_ca.is_none() {
        findings.warn(
            Check::ClusterCa,
            "etcd holds no copy of the cluster's CA, so this machine's was not compared",
        );
    }
    if let Some(observed) = mismatch("ca.crt", cluster_ca) {
        findings.refuse(Check::ClusterCa, observed, APPLY_SECRETS);
    }
    if let Some(observed) = mismatch("front-proxy-ca.crt", proxy_ca) {
        findings.warn(Check::ClusterCa, format!("aggregated APIs may reject the new API server: {observed}"));
    }
}

fn service_account_key(
    config: &InitConfig,
    served: Option<KeySet>,
    secrets: &Sample,
    findings: &mut Findings,
) {
    let path = config.pki().join("sa.key");
    let signer = match PrivateKey::load(&path) {
        Ok(key) => key.public_key(),
        Err(error) => return findings.refuse(Check::ServiceAccountKey, format!("{error:#}"), APPLY_SECRETS),
    };
    let public = config.pki().join("sa.pub");
    if public.exists() && !PublicKey::load_all(&public).is_ok_and(|keys| keys.contains(&signer)) {
        let observed = format!("{} does not hold the public key of {}", public.display(), path.display());
        findings.refuse(Check::ServiceAccountKey, observed, APPLY_SECRETS);
    }

    let mut known: Vec<_> = served.into_iter().flat_map(|set| set.keys).filter_map(|key| key.kid).collect();
    if known.is_empty() {
        known.extend(secrets.token_key_ids.iter().cloned());
    }
    if known.is_empty() {
        findings.warn(
            Check::ServiceAccountKey,
            "the service-account key was not compared: no legacy API server answers, and etcd holds no token",
        );
    } else if !known.contains(&signer.key_id()) {
        let observed = format!(
            "{} has the key ID {}, and the cluster signs with {}",
            path.display(),
            signer.key_id(),
            text::list(known)
        );
        findings.refuse(Check::ServiceAccountKey, observed, APPLY_SECRETS);
    }
}

/// Tokens must work on both sides, so each side's first issuer, with which it signs, must be known to the other.
fn issuer(
    planned: &Planned,
    legacy: &LegacyCluster,
    discovery: Option<OpenIdConfiguration>,
    findings: &mut Findings,
) {
    let flag = "service-account-issuer";
    let default_for = |domain: &str| format!("https://kubernetes.default.svc.{domain}");
    let mut old: Vec<_> = discovery.map(|it| it.issuer).into_iter().collect();
    old.extend(legacy.api_server_flag(flag).into_iter().map(String::from));
    old.dedup();
    if old.is_empty() {
        old.extend(text(&legacy.config["networking"]["dnsDomain"]).map(default_for));
    }
    let mut new: Vec<_> = planned.api_server_values(flag).into_iter().map(String::from).collect();
    if new.is_empty() {
        new.push(default_for(Networks::of(planned.config.cluster()).dns_domain));
    }
    if let Some(signing) = old.first().filter(|signing| !new.contains(signing) || !old.contains(&new[0])) {
        findings.refuse(
            Check::ServiceAccountIssuer,
            format!(
                "the cluster's tokens are issued by {}, and the new API server's by {}",
                text::list(&old),
                text::list(&new)
            ),
            format!("set {flag} to {signing} in apiServer.extraArgs"),
        );
    }
}
