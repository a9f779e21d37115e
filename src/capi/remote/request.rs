//! Sends a command to a machine through a ConfigMap in the workload cluster, and waits for the answer.

use std::io::Write;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail};
use clients::kube::{name_of, uid_of};
use clients::{random, transient};
use http::StatusCode;
use planner::handoff::model::Setback;
use planner::handoff::model::request::{self, Answer, BEAT_EVERY, End, LABEL, LIFETIME, NAME_START, Request};
use planner::text;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::capi::gate::retrying::tolerate_status;
use crate::capi::gate::workload::WorkloadCluster;
use crate::handoff::cluster::{config_map, signed};

/// Longer than the delay with which any machine defers to others before it claims a request.
pub const CLAIM_TIMEOUT: Duration = Duration::from_secs(20);
/// The pause between two readings of the answer grows with the wait, within these limits.
const SHORTEST_PAUSE: Duration = Duration::from_millis(15);
const LONGEST_PAUSE: Duration = Duration::from_millis(300);
const SILENT_AFTER: Duration = BEAT_EVERY.saturating_mul(12);
/// How long the API may be unreachable, as it is while a virtual IP moves.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(180);

/// The request's ConfigMap, as it was when it was sent or found.
pub struct SentRequest(Value);

pub enum Reply {
    Answered {
        node: String,
        end: End,
    },
    /// No machine claimed the request in time, so it was withdrawn.
    Unclaimed,
    /// Someone else has deleted the request.
    Gone,
}

/// The fields of every command's JSON that say how it ended.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CommandOutcome {
    outcome: String,
    pub error: Option<String>,
    refusals: Vec<Setback>,
    advice: Vec<String>,
}

/// Summarises the command's JSON output. `Err` if the command failed.
pub fn summary(node: &str, end: &End) -> Result<String, String> {
    let CommandOutcome { outcome, error, refusals, advice } =
        serde_json::from_str(&end.output).unwrap_or_default();
    if end.status == 0 {
        return Ok(format!("{outcome} on {node}"));
    }
    let refusals =
        refusals.iter().map(|it| format!("refused ({}): {}\nfix: {}", it.name, it.observed, it.fix));
    Err(format!(
        "exit status {} on {node}\n{}",
        end.status,
        text::joined(refusals.chain(error).chain(advice), "\n")
    ))
}

pub fn name(suffix: &str) -> String {
    format!("{NAME_START}{suffix}")
}

pub fn random_name() -> Result<String> {
    Ok(name(&hex::encode(random::bytes::<8>()?)))
}

async fn all(workload: &WorkloadCluster) -> Result<Vec<Value>> {
    workload.ask(async |api| api.list(&config_map::collection(), &[("labelSelector", LABEL)]).await).await
}

pub async fn delete(workload: &WorkloadCluster, name: &str) -> Result<()> {
    let delete =
        async |api: clients::kube::Client| match api.get(&config_map::collection().named(name)).await? {
            Some(config_map) => signed::remove(&api, &config_map).await,
            None => Ok(()),
        };
    workload.ask(delete).await
}

/// Deletes every request. After a handoff or an abort, no machine is left to clean up an interrupted run's.
pub async fn delete_all(workload: &WorkloadCluster) -> Result<()> {
    for name in all(workload).await?.iter().map(name_of).filter(|name| name.starts_with(NAME_START)) {
        delete(workload, name).await?;
    }
    Ok(())
}

impl SentRequest {
    pub async fn send(workload: &WorkloadCluster, name: &str, request: &Request) -> Result<Self> {
        let document = config_map::of_request(request, name)?;
        workload.ask(async |api| signed::write_new(&api, &workload.ca, &document).await).await.map(Self)
    }

    /// `None` unless the ConfigMap of this name is a signed request.
    pub async fn find(workload: &WorkloadCluster, name: &str) -> Result<Option<Self>> {
        let found = workload.get(&config_map::collection().named(name)).await?.unwrap_or_default();
        Ok(config_map::request_in(&found, workload.ca.bundle())?.map(|_| Self(found)))
    }

    /// Finds an identical request that is still open. It is from an interrupted run, whose command continues.
    pub async fn under_way(workload: &WorkloadCluster, request: &Request) -> Result<Option<Self>> {
        let is_it = |it: &Value| {
            let is_open = match config_map::answer_in(it, workload.ca.bundle()) {
                Ok(None) => request::age(it, SystemTime::now()).is_none_or(|age| age < LIFETIME / 2),
                answer => answer.is_ok_and(|answer| answer.is_some_and(|it| it.end.is_none())),
            };
            is_open
                && config_map::request_in(it, workload.ca.bundle())
                    .is_ok_and(|found| found.as_ref() == Some(request))
        };
        Ok(all(workload).await?.into_iter().find(is_it).map(Self))
    }

    pub async fn delete(&self, workload: &WorkloadCluster) -> Result<()> {
        workload.ask(async |api| signed::remove(&api, &self.0).await).await
    }

    /// Deletes the request. Returns `false` if a machine has just claimed it.
    async fn withdraw(&self, workload: &WorkloadCluster, seen: &Value) -> Result<bool> {
        let version = &seen["metadata"]["resourceVersion"];
        // The ConfigMap has changed but has no valid answer. Someone may have removed one, so the command may have
        // run.
        if *version != self.0["metadata"]["resourceVersion"] {
            self.delete(workload).await?;
            bail!(
                "someone without the cluster CA's key has changed the request, or a machine with an earlier release \
                 has answered it; it is withdrawn, but the command may have run"
            );
        }
        let address = config_map::collection().named(name_of(seen));
        let unchanged = json!({"preconditions": {"resourceVersion": version}});
        workload
            .ask(async |api| {
                tolerate_status(StatusCode::CONFLICT, api.delete_with(&address, &unchanged).await)
            })
            .await
    }

    /// Waits for the answer. With `is_foreground`, copies the command's log to standard error and tolerates API
    /// outages.
    pub async fn follow(
        &self,
        workload: &WorkloadCluster,
        claim_timeout: Duration,
        is_foreground: bool,
    ) -> Result<Reply> {
        let (started, mut last_read) = (Instant::now(), Instant::now());
        let (mut latest, mut last_beat) = (None::<Answer>, Instant::now());
        loop {
            tokio::time::sleep((started.elapsed() / 20).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
            let config_map = match workload.get(&config_map::collection().named(name_of(&self.0))).await {
                Ok(Some(config_map)) if uid_of(&config_map) == uid_of(&self.0) => config_map,
                Ok(_) => return Ok(Reply::Gone),
                Err(error)
                    if is_foreground
                        && transient::may_pass(&error)
                        && last_read.elapsed() < OUTAGE_TIMEOUT =>
                {
                    tracing::debug!("cannot read the answer: {error:#}");
                    // The outage may also keep the machine from sending heartbeats, so their timeout restarts.
                    last_beat = Instant::now();
                    continue;
                }
                Err(error) => {
                    return Err(error.context("cannot follow the request, which may go on all the same"));
                }
            };
            last_read = Instant::now();
            // Anyone who can write ConfigMaps can replay or remove an answer, so only a later heartbeat counts.
            let is_newer = |answer: &Answer| latest.as_ref().is_none_or(|latest| answer.beat > latest.beat);
            if let Some(answer) = config_map::answer_in(&config_map, workload.ca.bundle())?.filter(is_newer) {
                if is_foreground {
                    print_new_lines(&answer, latest.as_ref());
                }
                (latest, last_beat) = (Some(answer), Instant::now());
            }
            match latest {
                Some(Answer { node, end: Some(end), .. }) => return Ok(Reply::Answered { node, end }),
                Some(Answer { node, .. }) if last_beat.elapsed() > SILENT_AFTER => {
                    self.delete(workload).await?;
                    bail!(
                        "{node} picked the request up, and has been silent for {}",
                        text::duration(SILENT_AFTER)
                    );
                }
                None if started.elapsed() >= claim_timeout
                    && self.withdraw(workload, &config_map).await? =>
                {
                    return Ok(Reply::Unclaimed);
                }
                _ => {}
            }
        }
    }
}

fn print_new_lines(answer: &Answer, before: Option<&Answer>) {
    if before.is_none() {
        tracing::info!("{} has picked the request up; it goes on even if you interrupt this", answer.node);
    }
    let lines_seen = before.map_or(0, |it| it.lines_dropped + it.log.len());
    answer.lines_after(lines_seen).iter().for_each(|line| _ = writeln!(std::io::stderr(), "{line}"));
}
