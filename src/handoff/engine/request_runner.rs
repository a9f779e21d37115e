//! Runs the command that a request asks for, as an operator on this machine would, and relays what it prints.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clients::kube::{ApiError, Client, name_of, uid_of};
use clients::pki::Authority;
use http::StatusCode;
use planner::handoff::model::request::{Answer, BEAT_EVERY, End, Request, RequestedCommand};
use planner::stored_format::Stored;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::watch;

use crate::handoff::cluster::api;
use crate::handoff::cluster::config_map::{self, Kind};

const API_TIMEOUT: Duration = Duration::from_secs(3);
const BETWEEN_WRITES: Duration = Duration::from_millis(300);
/// How long to retry writing the final answer. After an abort, a legacy API server may have yet to start.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(60);

/// The API servers of both sides, since the command stops those of one.
#[derive(Clone)]
pub struct ApiServers {
    pki: PathBuf,
    addresses: Vec<SocketAddr>,
    current: Option<(Instant, Client)>,
}

impl ApiServers {
    pub fn new(pki: PathBuf, addresses: Vec<SocketAddr>) -> Self {
        Self { pki, addresses: BTreeSet::from_iter(addresses).into_iter().collect(), current: None }
    }

    pub async fn client(&mut self) -> Result<Client> {
        if let Some((_, client)) =
            self.current.as_ref().filter(|(made, _)| made.elapsed() < api::LIFETIME / 2)
        {
            return Ok(client.clone());
        }
        let client = api::first_ready_at(&self.addresses, &self.pki, API_TIMEOUT).await?;
        Ok(self.current.insert((Instant::now(), client)).1.clone())
    }
}

pub struct RequestRunner {
    api_servers: ApiServers,
    ca: Authority,
    name: String,
    uid: String,
    request: Request,
    claim: Answer,
}

impl RequestRunner {
    /// Fails if the request has changed since it was read, as when it was withdrawn.
    pub async fn claim(
        api_servers: ApiServers,
        ca: Authority,
        config_map: &Value,
        request: Request,
        node: &str,
    ) -> Result<Self> {
        let (name, uid) = (name_of(config_map).into(), uid_of(config_map).into());
        let claim = Answer { format: Answer::FORMAT, node: node.into(), ..Answer::default() };
        let mut runner = Self { api_servers, ca, name, uid, request, claim: claim.clone() };
        runner.write(&claim, json!({"resourceVersion": config_map["metadata"]["resourceVersion"]})).await?;
        Ok(runner)
    }

    /// The command runs to its end, whether or not anyone still listens.
    pub async fn run(mut self, own_arguments: Vec<OsString>) {
        let request = self.request.clone();
        if !matches!(request.command, RequestedCommand::Status { .. }) {
            tracing::info!("running `etcd-handoff {}`, as {} asks", request.arguments().join(" "), self.name);
        }
        let (answer, additions) = watch::channel(self.claim.clone());
        let work = async {
            let end = run_command(&request, own_arguments, &answer).await.unwrap_or_else(|error| {
                answer.send_modify(|answer| answer.add_line(format!("error: {error:#}")));
                End { status: 1, output: String::new() }
            });
            answer.send_modify(|answer| answer.end = Some(end));
        };
        tokio::join!(work, self.relay(additions));
    }

    async fn relay(&mut self, mut additions: watch::Receiver<Answer>) {
        let mut ended = None;
        for beat in 1.. {
            // The end does not wait for the pause between two writes.
            let has_just_ended = additions.wait_for(|answer| answer.end.is_some() && ended.is_none());
            _ = tokio::time::timeout(BETWEEN_WRITES, has_just_ended).await;
            let answer = Answer { beat, ..additions.borrow_and_update().clone() };
            let since_the_end = answer.end.as_ref().map(|_| ended.get_or_insert_with(Instant::now).elapsed());
            match self.write(&answer, json!({"uid": self.uid})).await {
                Ok(()) if answer.end.is_some() => return,
                Ok(()) => _ = tokio::time::timeout(BEAT_EVERY, additions.changed()).await,
                Err(error) if ApiError::status_of(&error) == Some(StatusCode::NOT_FOUND) => return,
                Err(error) if since_the_end.is_some_and(|time| time > DELIVERY_TIMEOUT) => {
                    return tracing::warn!("cannot deliver the answer: {error:#}");
                }
                Err(error) => {
                    tracing::debug!("cannot write the answer: {error:#}");
                    self.api_servers.current = None;
                }
            }
        }
    }

    /// Writes the answer. `metadata` is a precondition: the ConfigMap's UID or its resource version.
    async fn write(&mut self, answer: &Answer, metadata: Value) -> Result<()> {
        let id = config_map::request_id(&self.name, Kind::Answer);
        let data = id.holding(self.request.command.attempt(), answer)?.signed_for(&self.uid, &self.ca)?;
        let patch = json!({"metadata": metadata, "data": data});
        self.api_servers.client().await?.patch(&id.address(), &patch).await.map(drop)
    }
}

async fn run_command(
    request: &Request,
    own_arguments: Vec<OsString>,
    answer: &watch::Sender<Answer>,
) -> Result<End> {
    // This program's file may have been deleted or replaced since it started.
    let mut command = tokio::process::Command::new("/proc/self/exe");
    command.arg0("etcd-handoff").args(request.arguments()).args(own_arguments);
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context("cannot start the command")?;
    let mut lines = BufReader::new(child.stderr.take().context("the command has no standard error")?).lines();
    let listen = async {
        while let Ok(Some(line)) = lines.next_line().await {
            answer.send_modify(|answer| answer.add_line(line));
        }
    };
    let ended = tokio::join!(child.wait_with_output(), listen).0?;
    let status = ended.status.code().and_then(|code| code.try_into().ok());
    let status =
        status.with_context(|| format!("the command was killed ({}); run it again", ended.status))?;
    Ok(End { status, output: String::from_utf8_lossy(&ended.stdout).into() })
}
