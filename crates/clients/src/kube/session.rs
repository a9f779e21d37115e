//! Signs in: builds the kube crate's client with the credentials of the moment.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use http::HeaderValue;
use http::header::USER_AGENT;
use kube::client::ConfigExt;
use kube::config::{AuthInfo, AuthProviderConfig};
use secrecy::ExposeSecret;
use tower::{BoxError, ServiceBuilder};

use super::{Access, exec_plugin, proxy};
use crate::pki::tls;
use crate::{files, https};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The kubelet rotates a pod's token.
const TOKEN_FILE_LIFETIME: Duration = Duration::from_secs(60);
/// A JWT whose only claim is `"exp": 0`.
const EXPIRED_ID_TOKEN: &str = "e30.eyJleHAiOjB9.";

pub(super) struct Session {
    pub client: kube::Client,
    expires: Option<SystemTime>,
}

impl Session {
    pub fn is_fresh(&self) -> bool {
        self.expires.is_none_or(|expires| SystemTime::now() < expires)
    }

    pub async fn start(access: &Access) -> Result<Self> {
        let (mut user, mut identity, mut expires) = (access.user.clone(), access.identity.clone(), None);
        // As for kubectl, any other credential outranks a plugin.
        let has_credentials = user.token.is_some() || user.username.is_some() || identity.is_some();
        match (user.token_file.take(), user.exec.take()) {
            // The crate would send the file's line end too, and prefer `token` to the file.
            (Some(path), _) => {
                user.token = Some(String::from_utf8_lossy(&files::read(path.as_ref())?).trim().into());
                expires = Some(SystemTime::now() + TOKEN_FILE_LIFETIME);
            }
            (None, Some(plugin)) if !has_credentials => {
                let credential = exec_plugin::run(&plugin).await?;
                (identity, expires) = (credential.identity, credential.expires);
                user.token = credential.token.map(Into::into);
            }
            _ => {}
        }
        let config = config_for(access, user)?;
        let tls = tls::client_config(&access.trust, identity.as_ref())?;
        let proxy = proxy::of(access)?;
        // This leaves out the crate's retries of 429, 503 and 504: evictions and `storage migrate` act on those.
        let service = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer().context("the kubeconfig's impersonation is unusable")?)
            .map_err(BoxError::from)
            .service(https::pool(tls, access.server_name.as_deref(), proxy.as_ref(), CONNECT_TIMEOUT)?);
        Ok(Self { client: kube::Client::new(service, &access.namespace), expires })
    }
}

fn config_for(access: &Access, mut user: AuthInfo) -> Result<kube::Config> {
    // The kube crate panics on a token that is no valid header value.
    let is_sendable = user.token.iter().all(|token| HeaderValue::from_str(token.expose_secret()).is_ok());
    ensure!(is_sendable, "the token has a line break or another control character in it");
    user.auth_provider = user.auth_provider.map(oidc).transpose()?;
    if let Some(password) = access.server.password() {
        let decoded = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        (user.username, user.password) =
            (Some(decoded(access.server.username())), Some(decoded(password).into()));
    }

    let mut config = kube::Config::new(access.server.as_str().parse()?);
    config.auth_info = user;
    config
        .headers
        .push((USER_AGENT, HeaderValue::from_static(concat!("etcd-handoff/", env!("CARGO_PKG_VERSION")))));
    Ok(config)
}

/// The only auth-provider that kubectl still has.
fn oidc(mut provider: AuthProviderConfig) -> Result<AuthProviderConfig> {
    ensure!(
        provider.name == "oidc",
        "the kubeconfig's auth-provider {:?} has been removed from Kubernetes; use that vendor's exec plugin",
        provider.name
    );
    // kubectl can refresh a token without these two, and the crate requires them.
    provider.config.retain(|_, value| !value.is_empty());
    provider.config.entry("id-token".into()).or_insert(EXPIRED_ID_TOKEN.into());
    provider.config.entry("client-secret".into()).or_default();
    Ok(provider)
}
