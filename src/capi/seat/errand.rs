//! Asks the machines to run a command, through a ConfigMap in the adopted cluster, and follows it.

use std::io::Write;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail};
use reqwest::StatusCode;
use serde_json::{Value, json};

use crate::capi::gate::adopted::Adopted;
use crate::capi::gate::patience::PatientClient;
use crate::handoff::model::config_map;
use crate::handoff::model::request::{self, Answer, BEAT_EVERY, End, LABEL, LIFETIME, NAME_START, Request};
use crate::kube::{ApiError, Resource, name_of};
use crate::{random, text, transient};

/// Longer than any machine leaves a request to a better one.
pub const PICKUP_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_EVERY: Duration = Duration::from_millis(300);
const SILENT_AFTER: Duration = BEAT_EVERY.saturating_mul(12);
/// A virtual IP may take a while to move.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(180);

pub struct Errand<'a> {
    adopted: &'a Adopted,
    name: String,
}

pub enum Fate {
    Answered {
        node: String,
        end: End,
    },
    /// It has been withdrawn, so none will.
    NotPickedUp,
    /// Someone else has deleted it.
    Gone,
}

async fn all(adopted: &Adopted) -> Result<Vec<Value>> {
    adopted.ask(async |api| api.list(&config_map::collection(), &[("labelSelector", LABEL)]).await).await
}

/// For when no machine is left to clear away what an interrupted run has sent.
pub async fn sweep(adopted: &Adopted) -> Result<()> {
    for config_map in all(adopted).await?.iter().filter(|it| name_of(it).starts_with(NAME_START)) {
        Errand { adopted, name: name_of(config_map).into() }.delete().await?;
    }
    Ok(())
}

impl<'a> Errand<'a> {
    pub fn named(adopted: &'a Adopted, suffix: &str) -> Self {
        Self { adopted, name: format!("{NAME_START}{suffix}") }
    }

    pub async fn new(adopted: &'a Adopted, request: &Request) -> Result<Self> {
        let errand = Self::named(adopted, &hex::encode(random::bytes::<8>()?));
        errand.send(request).await.map(|()| errand)
    }

    /// The same request, if it has not ended: an earlier run was interrupted, and its command goes on.
    pub async fn under_way(adopted: &'a Adopted, request: &Request) -> Result<Option<Self>> {
        let is_it = |it: &&Value| {
            let is_open = match Answer::of(it) {
                Ok(None) => request::age(it, SystemTime::now()).is_none_or(|age| age < LIFETIME / 2),
                answer => answer.is_ok_and(|answer| answer.is_some_and(|it| it.end.is_none())),
            };
            is_open && Request::of(it).is_ok_and(|found| found == *request)
        };
        Ok(all(adopted).await?.iter().find(is_it).map(|it| Self { adopted, name: name_of(it).into() }))
    }

    fn address(&self) -> Resource {
        config_map::collection().named(&self.name)
    }

    pub async fn exists(&self) -> Result<bool> {
        Ok(self.adopted.get(&self.address()).await?.is_some())
    }

    pub async fn send(&self, request: &Request) -> Result<()> {
        let object = request.to_config_map(&self.name)?;
        self.adopted
            .ask(async |api| {
                PatientClient(api).create_unless_present(&config_map::collection(), &object).await
            })
            .await
    }

    pub async fn delete(&self) -> Result<()> {
        self.adopted.ask(async |api| api.delete(&self.address(), None).await).await.map(drop)
    }

    /// Gives `false` if a machine has picked it up at the last moment.
    async fn withdraw(&self, seen: &Value) -> Result<bool> {
        let unchanged = json!({"preconditions": {"resourceVersion": seen["metadata"]["resourceVersion"]}});
        let withdraw =
            async |api: crate::kube::Client| match api.delete_with(&self.address(), &unchanged).await {
                Err(error) if ApiError::status_of(&error) == Some(StatusCode::CONFLICT) => Ok(false),
                outcome => outcome.map(|_| true),
            };
        self.adopted.ask(withdraw).await
    }

    /// With `aloud`, the command's log is repeated on standard error.
    pub async fn follow(&self, pickup_timeout: Duration, aloud: bool) -> Result<Fate> {
        let (started, mut last_read) = (Instant::now(), Instant::now());
        let (mut lines_seen, mut last_beat) = (0, None::<(u64, Instant)>);
        loop {
            tokio::time::sleep(POLL_EVERY).await;
            let config_map = match self.adopted.get(&self.address()).await {
                Ok(Some(config_map)) => config_map,
                Ok(None) => return Ok(Fate::Gone),
                Err(error)
                    if aloud && transient::may_pass(&error) && last_read.elapsed() < OUTAGE_TIMEOUT =>
                {
                    tracing::debug!("cannot read the answer: {error:#}");
                    // The machine may have been as cut off.
                    last_beat = last_beat.map(|(beat, _)| (beat, Instant::now()));
                    continue;
                }
                Err(error) => {
                    return Err(error.context("cannot follow the request, which may go on all the same"));
                }
            };
            last_read = Instant::now();
            let Some(answer) = Answer::of(&config_map)? else {
                if started.elapsed() >= pickup_timeout && self.withdraw(&config_map).await? {
                    return Ok(Fate::NotPickedUp);
                }
                continue;
            };
            if aloud {
                if last_beat.is_none() {
                    tracing::info!(
                        "{} has picked the request up; it goes on even if you interrupt this",
                        answer.node
                    );
                }
                answer
                    .lines_after(lines_seen)
                    .iter()
                    .for_each(|line| _ = writeln!(std::io::stderr(), "{line}"));
                lines_seen = answer.lines_dropped + answer.log.len();
            }
            let Answer { node, end, beat, .. } = answer;
            if let Some(end) = end {
                return Ok(Fate::Answered { node, end });
            }
            last_beat.take_if(|(before, _)| *before != beat);
            if last_beat.get_or_insert((beat, Instant::now())).1.elapsed() > SILENT_AFTER {
                self.delete().await?;
                bail!(
                    "{node} picked the request up, and has been silent for {}",
                    text::duration(SILENT_AFTER)
                );
            }
        }
    }
}
