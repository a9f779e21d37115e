//! Requests to one API server, with a deadline, and with errors that tell a refusal from no answer.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use http::header::RETRY_AFTER;
use http::{Response, StatusCode};
use http_body_util::BodyExt;
use kube::client::{AuthError, Body};
use planner::text;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::session::Session;
use super::{Access, NoAnswer, Request, Resource, proxy};
use crate::https;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const PAGE_SIZE: &str = "500";
/// The media type of an object without its spec, status and data.
pub const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
const OIDC_FIX: &str =
    "run any kubectl command to renew the token; if the issuer has a private CA, name it in SSL_CERT_FILE";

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

impl ApiError {
    pub fn status_of(error: &anyhow::Error) -> Option<StatusCode> {
        error.downcast_ref::<Self>().map(|error| error.status)
    }

    fn new(request: &str, status: StatusCode, page: &str) -> Self {
        let body: Value = serde_json::from_str(page).unwrap_or_default();
        // /readyz lists every check; those that pass say nothing.
        let failures = || text::joined(page.lines().filter(|line| !line.starts_with("[+]")).take(5), "; ");
        let message = body["message"].as_str().map_or_else(failures, Into::into).chars().take(1000).collect();
        Self { request: request.into(), status, message, retry_after: None, body }
    }
}

#[derive(Clone)]
pub struct Client {
    access: Arc<Access>,
    timeout: Duration,
    session: Arc<Mutex<Option<Session>>>,
}

#[derive(Deserialize)]
struct Page {
    items: Option<Vec<Value>>,
    #[serde(default)]
    metadata: kube::core::ListMeta,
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
        unless_missing(self.json(Request::get(object)).await)
    }

    /// All objects that match `query`, such as `[("labelSelector", "a=b")]`. A `limit` is the size of a page.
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

    /// Like [`Self::list`], but reduces each object with `keep`, so that only one page of whole objects is in
    /// memory.
    pub async fn list_only<T>(
        &self,
        collection: &Resource,
        query: &[(&str, &str)],
        keep: impl Fn(Value) -> T,
    ) -> Result<Vec<T>> {
        let request = Request::get(collection).query(&[("limit", PAGE_SIZE)]).query(query);
        let (mut objects, mut next) = (Vec::new(), String::new());
        loop {
            let page: Page = self.json(request.clone().query(&[("continue", &next)])).await?;
            objects.extend(page.items.into_iter().flatten().map(&keep));
            next = page.metadata.continue_.unwrap_or_default();
            if next.is_empty() {
                return Ok(objects);
            }
        }
    }

    pub async fn create(&self, collection: &Resource, object: &Value) -> Result<Value> {
        self.json(Request::post(collection, object)).await
    }

    pub async fn replace(&self, address: &Resource, object: &Value) -> Result<Value> {
        self.json(Request::put(address, object)).await
    }

    /// A JSON merge patch. With `metadata.resourceVersion` in it, it fails on a changed object.
    pub async fn patch(&self, object: &Resource, patch: &Value) -> Result<Value> {
        self.json(Request::merge_patch(object, patch)).await
    }

    /// Whether the object was there. With a `uid`, a newer object of that name is a conflict.
    pub async fn delete(&self, object: &Resource, uid: Option<&str>) -> Result<bool> {
        self.delete_with(object, &json!({"preconditions": {"uid": uid}})).await
    }

    pub async fn delete_with(&self, object: &Resource, options: &Value) -> Result<bool> {
        Ok(unless_missing(self.send(Request::delete(object, options)).await)?.is_some())
    }

    pub async fn json<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        let description = request.describe(&self.access.server)?;
        // serde's error could quote a Secret's value.
        let answer = serde_json::from_slice(&self.send(request).await?).ok();
        Ok(answer
            .ok_or(NoAnswer { request: description, cause: "its answer is not the expected JSON".into() })?)
    }

    /// The answer's body. Fails with an [`ApiError`] on a status of 300 or more.
    pub async fn send(&self, request: Request) -> Result<Vec<u8>> {
        self.exchange(request, |body| async { Ok(body.collect_bytes().await?.into()) }).await
    }

    /// The same for an answer that does not end, such as a watch. The timeout covers only its start.
    pub async fn stream(&self, request: Request) -> Result<Body> {
        self.exchange(request, |body| async { Ok(body) }).await
    }

    /// Calls `on_change` at the start for the objects that exist, and then at each change, until the watch ends.
    pub async fn watch(
        &self,
        collection: &Resource,
        selector: (&str, &str),
        on_change: impl Fn(),
    ) -> Result<()> {
        let request = Request::get(collection).accept(METADATA).query(&[("watch", "true"), selector]);
        let mut events = self.stream(request).await?;
        while events.frame().await.transpose()?.is_some() {
            on_change();
        }
        Ok(())
    }

    /// Runs the credential plugin, if there is one. Requests at the same time would each try a failing one anew.
    pub async fn sign_in(&self) -> Result<()> {
        self.signed_in().await.map(drop)
    }

    /// Requests at the same time need a connection each, which takes two round trips to open.
    pub async fn open_connections(&self, count: usize) {
        let ask = |_| self.send(Request::get(&Resource::path("/version")));
        futures::future::join_all((0..count).map(ask)).await;
    }

    async fn exchange<T, F: Future<Output = Result<T>>>(
        &self,
        request: Request,
        read: impl FnOnce(Body) -> F,
    ) -> Result<T> {
        let description = &request.describe(&self.access.server)?;
        let request = request.into_http(&self.access.server)?;
        let exchange = |kube: kube::Client| async move {
            let response = kube.send(request).await?;
            match response.status().as_u16() {
                ..300 => read(response.into_body()).await,
                _ => Err(refusal(description, response).await.into()),
            }
        };
        self.call(description, exchange).await
    }

    /// Runs one request of the kube crate's client within the timeout, and classifies its error.
    pub(super) async fn call<T, F: Future<Output = Result<T>>>(
        &self,
        description: &str,
        request: impl FnOnce(kube::Client) -> F,
    ) -> Result<T> {
        let outcome = https::within(self.timeout, request(self.signed_in().await?)).await;
        let outcome = outcome.map_err(|error| self.classify(description, error));
        // The token file or the plugin may have a newer credential. An OIDC session holds the only new refresh token.
        if outcome.as_ref().err().and_then(ApiError::status_of) == Some(StatusCode::UNAUTHORIZED)
            && self.access.user.auth_provider.is_none()
        {
            *self.session.lock().await = None;
        }
        outcome
    }

    fn classify(&self, description: &str, error: anyhow::Error) -> anyhow::Error {
        match error.downcast_ref() {
            _ if error.is::<ApiError>() => error,
            Some(kube::Error::Api(status)) => {
                let code = StatusCode::from_u16(status.code).unwrap_or(StatusCode::BAD_GATEWAY);
                ApiError::new(description, code, &json!(status).to_string()).into()
            }
            Some(kube::Error::UpgradeConnection(cause)) => anyhow!(
                "a port-forward needs WebSockets, which something before the API server does not pass on: {cause}"
            ),
            Some(kube::Error::Service(cause)) if cause.is::<AuthError>() => {
                anyhow!("cannot sign in with the kubeconfig: {}\n  fix: {OIDC_FIX}", text::causes(&**cause))
            }
            _ => {
                let proxy = proxy::of(&self.access).ok().flatten();
                let route = proxy.map(|proxy| format!(" through the proxy {}", proxy::shown(&proxy)));
                NoAnswer::new(&format!("{description}{}", route.unwrap_or_default()), &error).into()
            }
        }
    }

    async fn signed_in(&self) -> Result<kube::Client> {
        let mut current = self.session.lock().await;
        if let Some(session) = current.as_ref().filter(|session| session.is_fresh()) {
            return Ok(session.client.clone());
        }
        Ok(current.insert(Session::start(&self.access).await?).client.clone())
    }
}

async fn refusal(description: &str, response: Response<Body>) -> ApiError {
    let (head, body) = response.into_parts();
    let seconds = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    let page = body.collect_bytes().await.unwrap_or_default();
    let error = ApiError::new(description, head.status, &String::from_utf8_lossy(&page));
    ApiError { retry_after: seconds.map(Duration::from_secs), ..error }
}

fn unless_missing<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if ApiError::status_of(&error) == Some(StatusCode::NOT_FOUND) => Ok(None),
        result => result.map(Some),
    }
}
