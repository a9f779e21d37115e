//! A request for which [`super::Client`] has no method of its own.

use anyhow::{Context, Result};
use http::Method;
use http::header::{ACCEPT, CONTENT_TYPE};
use kube::client::Body;
use serde_json::Value;
use url::Url;

use super::Resource;

const JSON: &str = "application/json";

#[derive(Clone)]
#[must_use]
pub struct Request {
    method: Method,
    resource: Resource,
    query: Vec<(String, String)>,
    accept: &'static str,
    /// The Node whose kubelet the request impersonates.
    node: Option<String>,
    /// The body's media type and text.
    body: Option<(&'static str, String)>,
}

impl Request {
    pub fn get(resource: &Resource) -> Self {
        let (resource, query) = (resource.clone(), Vec::new());
        Self { method: Method::GET, resource, query, accept: "*/*", node: None, body: None }
    }

    pub fn post(collection: &Resource, object: &Value) -> Self {
        Self::with_body(Method::POST, collection, JSON, object)
    }

    pub fn merge_patch(object: &Resource, patch: &Value) -> Self {
        Self::with_body(Method::PATCH, object, "application/merge-patch+json", patch)
    }

    /// Server-side apply, which takes over any field that another manager has.
    pub fn apply(address: &Resource, object: &Value, manager: &str) -> Self {
        let request = Self::with_body(Method::PATCH, address, "application/apply-patch+yaml", object);
        request.query(&[("fieldManager", manager), ("force", "true")])
    }

    pub(super) fn put(address: &Resource, object: &Value) -> Self {
        Self::with_body(Method::PUT, address, JSON, object)
    }

    pub fn delete(object: &Resource, options: &Value) -> Self {
        Self::with_body(Method::DELETE, object, JSON, options)
    }

    fn with_body(method: Method, resource: &Resource, media_type: &'static str, body: &Value) -> Self {
        Self { method, body: Some((media_type, body.to_string())), ..Self::get(resource) }
    }

    /// Each parameter replaces an earlier one of its name.
    pub fn query(mut self, parameters: &[(&str, &str)]) -> Self {
        for (name, value) in parameters {
            self.query.retain(|(earlier, _)| earlier != name);
            self.query.push((name.to_string(), value.to_string()));
        }
        self
    }

    /// The request passes authorization and admission, and nothing is stored.
    pub fn dry_run(self) -> Self {
        self.query(&[("dryRun", "All")])
    }

    pub fn as_kubelet_of(self, node: &str) -> Self {
        Self { node: Some(node.into()), ..self }
    }

    pub fn accept(self, media_type: &'static str) -> Self {
        Self { accept: media_type, ..self }
    }

    /// The method and the URL without its query, for messages.
    pub(super) fn describe(&self, server: &Url) -> Result<String> {
        Ok(format!("{} {}{}", self.method, server.origin().ascii_serialization(), self.url(server)?.path()))
    }

    /// The HTTP request, without the server's own path prefix, which the kube crate adds.
    pub(super) fn into_http(self, server: &Url) -> Result<http::Request<Body>> {
        let mut url = self.url(&server.join("/")?)?;
        if !self.query.is_empty() {
            url.query_pairs_mut().extend_pairs(&self.query);
        }
        let request = http::Request::builder().method(self.method).uri(&url[url::Position::BeforePath..]);
        let mut request = request.header(ACCEPT, self.accept);
        if let Some(node) = self.node {
            request = request.header("Impersonate-User", format!("system:node:{node}"));
            request = request.header("Impersonate-Group", "system:nodes");
        }
        Ok(match self.body {
            Some((media_type, body)) => {
                request.header(CONTENT_TYPE, media_type).body(body.into_bytes().into())
            }
            None => request.body(Body::empty()),
        }?)
    }

    fn url(&self, server: &Url) -> Result<Url> {
        self.resource.url(server).with_context(|| format!("{} has an invalid name in it", self.resource))
    }
}
