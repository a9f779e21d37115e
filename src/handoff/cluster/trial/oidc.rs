//! Shows an API server a made-up ID token of each OIDC issuer. Only its signature is wrong, and to learn
//! that, the server must have done discovery and must fetch the issuer's keys.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, bail};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use clients::kube::Client;
use futures::future::join_all;
use planner::handoff::model::Failure;
use serde_json::json;

use super::issuers::{self, Issuer};
use super::{compare, reviews};

/// Longer than any clock is off.
const LIFETIME: Duration = Duration::from_secs(24 * 3600);
const NO_DISCOVERY: &str = "oidc: authenticator not initialized";
const NO_KEYS: &str = "fetching keys";
/// Only the authenticator of the token's issuer gets this far.
const EXAMINED: &str = "oidc: verify token";

pub async fn failures(new: &Client, legacy: Option<&Client>) -> Result<Vec<Failure>> {
    let issuers = issuers::all(new).await?;
    let outcomes = issuers.iter().map(|issuer| async move {
        let task = format!("verify tokens of the OIDC issuer {}", issuer.url);
        compare(&task, new, legacy, |api| examine(api, issuer)).await
    });
    let mut failures: Vec<_> = join_all(outcomes).await.into_iter().flatten().collect();
    failures.dedup_by(|a, b| a.task == b.task && a.legacy == b.legacy);
    Ok(failures)
}

async fn examine(api: &Client, issuer: &Issuer) -> Result<()> {
    judge(&reviews::rejection_of(api, &made_up_token(issuer)?).await?)
}

fn made_up_token(issuer: &Issuer) -> Result<String> {
    let (name, expiry) = (reviews::made_up_name()?, SystemTime::now().duration_since(UNIX_EPOCH)? + LIFETIME);
    let header = json!({"alg": issuer.algorithm(), "kid": name});
    let claims = json!({"iss": issuer.url, "aud": issuer.audiences, "sub": name, "exp": expiry.as_secs()});
    let parts = [header.to_string(), claims.to_string(), "unsigned".into()];
    Ok(parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join("."))
}

fn judge(rejection: &str) -> Result<()> {
    match rejection {
        _ if rejection.contains(NO_DISCOVERY) => {
            bail!("it has not read the discovery document: {NO_DISCOVERY}")
        }
        _ if rejection.contains(NO_KEYS) => bail!("{rejection}"),
        _ if rejection.contains(EXAMINED) => Ok(()),
        _ => bail!("it does not know that issuer; compare --oidc-issuer-url and --authentication-config"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_server_that_got_as_far_as_the_signature_passes() {
        let verdict =
            |error: &str| judge(&format!("[invalid bearer token, {error}]")).map_err(|it| it.to_string());
        let signature = "oidc: verify token: failed to verify signature:";
        assert_eq!(verdict(&format!("{signature} failed to verify id token signature")), Ok(()));
        let no_keys = format!("{signature} fetching keys oidc: get keys failed Get \"https://id/keys\": EOF");
        assert!(verdict(&no_keys).unwrap_err().contains("https://id/keys"));
        assert!(verdict("oidc: authenticator not initialized").unwrap_err().contains("discovery"));
        assert!(verdict("the webhook's own words").unwrap_err().contains("does not know"));
    }
}
