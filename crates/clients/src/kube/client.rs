use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::{Access, Resource, proxy};
use crate::pki::tls;
use crate::{files, text};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const TOKEN_FILE_LIFETIME: Duration = Duration::from_secs(60);
const PAGE_SIZE: &str = "500";

/// The API server's own answer. Any other error means that no answer came.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{request}: {status}: {message}")]
pub struct ApiError {
    pub request: String,
    pub status: StatusCode,
    pub message: String,
    pub retry_after: Option<Duration>,
    /// The Status object, or null.
    pub body: Value,
}

/// The request did not get through, or its answer did not.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoAnswer(String);

impl ApiError {
    pub fn status_of(error: &anyhow::Error) -> Option<StatusCode> {
        error.downcast_ref::<Self>().map(|error| error.status)
    }
}

#[derive(Clone)]
pub struct Client {
    access: Arc<Access>,
    timeout: Duration,
    session: Arc<Mutex<Option<Session>>>,
}

/// A connection pool with the credentials of the moment.
#[derive(Clone)]
struct Session {
    http: reqwest::Client,
    token: Option<String>,
    expires: Option<SystemTime>,
}

impl Client {
    pub fn new(access: Access) -> Self {
        Self { access: Arc::new(access), timeout: REQUEST_TIMEOUT, session: Arc::default() }
    }

    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub fn access(&self) -> &Access {
        &self.access
    }

    /// `None` if there is no such object.
    pub async fn get(&self, object: &Resource) -> Result<Option<Value>> {
        unless_missing(self.json(self.request(Method::GET, object).await?).await)
    }

    /// All objects that match `query`, such as `[("labelSelector", "a=b")]`.
    pub async fn list(&self, collection: &Resource, query: &[(&str, &str)]) -> Result<Vec<Value>> {
        self.list_only(collection, query, |object| object).await
    }

    pub async fn get_as<T: DeserializeOwned>(&self, object: &Resource) -> Result<Option<T>> {
        self.get(object).await?.as_ref().map(super::read).transpose()
    }

    pub async fn list_as<T: DeserializeOwned>(
        &self,
        collection: &Resource,
        query: &[(&str, &str)],
    ) -> Result<Vec<T>> {
        self.list_only(collection, query, |object| super::read(&object)).await?.into_iter().collect()
    }

    /// What `keep` keeps of each, so that no more than a page is in memory whole.
    pub async fn list_only<T>(
        &self,
        collection: &Resource,
        query: &[(&str, &str)],
        keep: impl Fn(Value) -> T,
    ) -> Result<Vec<T>> {
        let (mut objects, mut next) = (Vec::new(), String::new());
        loop {
            let request = self.request(Method::GET, collection).await?.query(query);
            let mut page = self.json(request.query(&[("limit", PAGE_SIZE), ("continue", &next)])).await?;
            let found = page.get_mut("items").and_then(Value::as_array_mut).map(std::mem::take);
            objects.extend(found.into_iter().flatten().map(&keep));
            next = page["metadata"]["continue"].as_str().unwrap_or_default().into();
            if next.is_empty() {
                return Ok(objects);
            }
        }
    }

    pub async fn create(&self, collection: &Resource, object: &Value) -> Result<Value> {
        self.json(self.request(Method::POST, collection).await?.json(object)).await
    }

    pub async fn replace(&self, address: &Resource, object: &Value) -> Result<Value> {
        self.json(self.request(Method::PUT, address).await?.json(object)).await
    }

    /// A JSON merge patch. With `metadata.resourceVersion` in it, it fails on a changed object.
    pub async fn patch(&self, object: &Resource, patch: &Value) -> Result<Value> {
        let request =
            self.request(Method::PATCH, object).await?.header(CONTENT_TYPE, "application/merge-patch+json");
        self.json(request.body(patch.to_string())).await
    }

    /// Whether the object was there. With a `uid`, a newer object of that name is a conflict.
    pub async fn delete(&self, object: &Resource, uid: Option<&str>) -> Result<bool> {
        self.delete_with(object, &json!({"preconditions": {"uid": uid}})).await
    }

    pub async fn delete_with(&self, object: &Resource, options: &Value) -> Result<bool> {
        Ok(unless_missing(self.send(self.request(Method::DELETE, object).await?.json(options)).await)?
            .is_some())
    }

    /// A request with its credentials, for [`Self::send`] or [`Self::json`].
    pub async fn request(&self, method: Method, resource: &Resource) -> Result<RequestBuilder> {
        let url = resource
            .url(&self.access.server)
            .with_context(|| format!("{resource} has an invalid name in it"))?;
        let session = self.session().await?;
        let request = session.http.request(method, url).timeout(self.timeout);
        Ok(match session.token {
            Some(token) => request.bearer_auth(token),
            None => request,
        })
    }

    pub async fn json(&self, request: RequestBuilder) -> Result<Value> {
        let answer = self.send(request).await?.json().await.map_err(reqwest::Error::without_url);
        answer.with_context(|| NoAnswer(format!("cannot read the answer of {}", self.origin())))
    }

    /// Fails with an [`ApiError`] on a status of 300 or more.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let (http, request) = request.build_split();
        let request = request.map_err(reqwest::Error::without_url)?;
        let description = format!("{} {}{}", request.method(), self.origin(), request.url().path());
        let response = http.execute(request).await.map_err(|error| {
            let cause =
                std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source()).last();
            let proxy = proxy::of(&self.access).ok().flatten();
            let route = proxy.map(|proxy| format!(" through the proxy {}", proxy::shown(&proxy)));
            NoAnswer(format!("{description}{}: {}", route.unwrap_or_default(), text::joined(cause, "")))
        })?;
        let status = response.status();
        if status.as_u16() < 300 {
            return Ok(response);
        }
        if status == StatusCode::UNAUTHORIZED {
            *self.session.lock().await = None;
        }
        let retry_after =
            response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let page = response.text().await.unwrap_or_default();
        let body: Value = serde_json::from_str(&page).unwrap_or_default();
        // /readyz lists every check; those that pass say nothing.
        let failures = || text::joined(page.lines().filter(|line| !line.starts_with("[+]")).take(5), "; ");
        let message = body["message"].as_str().map_or_else(failures, Into::into).chars().take(1000).collect();
        Err(ApiError {
            request: description,
            status,
            message,
            retry_after: retry_after.map(Duration::from_secs),
            body,
        }
        .into())
    }

    fn origin(&self) -> String {
        self.access.server.origin().ascii_serialization()
    }

    async fn session(&self) -> Result<Session> {
        let mut current = self.session.lock().await;
        let fresh = |session: &&Session| session.expires.is_none_or(|expires| SystemTime::now() < expires);
        if let Some(session) = current.as_ref().filter(fresh) {
            return Ok(session.clone());
        }
        Ok(current.insert(self.sign_in().await?).clone())
    }

    async fn sign_in(&self) -> Result<Session> {
        let user = &self.access.user;
        let (mut identity, mut token, mut expires) = (user.identity.clone(), user.token.clone(), None);
        if let Some(path) = &user.token_file {
            token = Some(String::from_utf8_lossy(&files::read(path)?).trim().into());
            expires = Some(SystemTime::now() + TOKEN_FILE_LIFETIME);
        } else if let (Some(plugin), None) = (&user.plugin, &token) {
            let credential = plugin.run().await?;
            (identity, token, expires) =
                (credential.identity.or(identity), credential.token, credential.expires);
        }
        let builder = reqwest::Client::builder()
            .tls_backend_preconfigured(tls::client_config(&self.access.trust, identity.as_ref())?)
            .user_agent(concat!("etcd-handoff/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT);
        let builder = match proxy::of(&self.access)? {
            Some(proxy) => builder.proxy(reqwest::Proxy::all(proxy).map_err(reqwest::Error::without_url)?),
            None => builder.no_proxy(),
        };
        Ok(Session { http: builder.build()?, token, expires })
    }
}

fn unless_missing<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if ApiError::status_of(&error) == Some(StatusCode::NOT_FOUND) => Ok(None),
        result => result.map(Some),
    }
}
