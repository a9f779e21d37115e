//! A proxy on loopback that answers like an API server that has just started.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clients::kube::Resource;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use crate::loopback::ApiServer;

/// Turns away the first GET of each path, with 429 and 503 in turn. It drops queries.
pub struct Overloaded<'a> {
    server: &'a ApiServer,
    listener: TcpListener,
    pub kubeconfig: PathBuf,
}

impl<'a> Overloaded<'a> {
    pub async fn before(server: &'a ApiServer) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let config = json!({
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": format!("http://{}", listener.local_addr()?)}}],
            "users": [{"name": "lab", "user": {}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        });
        let kubeconfig = server.directory().join("overloaded.kubeconfig");
        std::fs::write(&kubeconfig, config.to_string())?;
        Ok(Self { server, listener, kubeconfig })
    }

    /// Answers requests while `client` runs.
    pub async fn serve<T>(&self, client: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            outcome = client => outcome,
            failure = self.answer_forever() => failure,
        }
    }

    async fn answer_forever<T>(&self) -> Result<T> {
        let mut seen = HashSet::new();
        loop {
            let mut stream = BufReader::new(self.listener.accept().await?.0);
            let mut head = String::new();
            while stream.read_line(&mut head).await? > "\r\n".len() {}
            let path = head.split([' ', '?']).nth(1).context("the request has no path")?;
            let (status, body) = if seen.insert(path.to_owned()) {
                ([429, 503][seen.len() % 2], json!({"message": "storage is (re)initializing"}))
            } else {
                self.server
                    .client
                    .get(&Resource::path(path))
                    .await?
                    .map_or((404, json!({})), |found| (200, found))
            };
            stream
                .write_all(format!("HTTP/1.1 {status} -\r\nConnection: close\r\n\r\n{body}").as_bytes())
                .await?;
        }
    }
}
