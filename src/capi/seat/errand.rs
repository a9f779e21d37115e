//! Asks the machines to run a command, through a ConfigMap in the adopted cluster, and follows it.

use std::io::Write;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail};
use http::StatusCode;
use serde_json::{Value, json};

use crate::capi::gate::adopted::Adopted;
use crate::handoff::cluster::config_map;
use crate::handoff::cluster::signed;
use crate::handoff::model::request::{self, Answer, BEAT_EVERY, End, LABEL, LIFETIME, NAME_START, Request};
use crate::kube::{ApiError, Resource, name_of, uid_of};
use crate::{random, text, transient};

/// Longer than any machine leaves a request to a better one.
pub const PICKUP_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_EVERY: Duration = Duration::from_millis(300);
const SILENT_AFTER: Duration = BEAT_EVERY.saturating_mul(12);
/// A virtual IP may take a while to move.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(180);

pub struct Errand<'a> {
    adopted: &'a Adopted,
    /// As it was when it was sent or found.
    config_map: Value,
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

async fn remove(adopted: &Adopted, name: &str) -> Result<()> {
    let remove = async |api: crate::kube::Client| match api.get(&config_map::collection().named(name)).await?
    {
        Some(config_map) => signed::remove(&api, &config_map).await,
        None => Ok(()),
    };
    adopted.ask(remove).await
}

/// For when no machine is left to clear away what an interrupted run has sent.
pub async fn sweep(adopted: &Adopted) -> Result<()> {
    for config_map in all(adopted).await?.iter().filter(|it| name_of(it).starts_with(NAME_START)) {
        remove(adopted, name_of(config_map)).await?;
    }
    Ok(())
}

pub async fn take_back(adopted: &Adopted, suffix: &str) -> Result<()> {
    remove(adopted, &format!("{NAME_START}{suffix}")).await
}

impl<'a> Errand<'a> {
    pub async fn new(adopted: &'a Adopted, request: &Request) -> Result<Self> {
        Self::send(adopted, &hex::encode(random::bytes::<8>()?), request).await
    }

    pub async fn send(adopted: &'a Adopted, suffix: &str, request: &Request) -> Result<Self> {
        let name = format!("{NAME_START}{suffix}");
        let document = config_map::of_request(request, &name)?;
        let config_map = adopted.ask(async |api| signed::write(&api, adopted.ca(), &document).await).await?;
        Ok(Self { adopted, config_map })
    }

    /// What was sent under this suffix, and not what someone else has put there.
    pub async fn find(adopted: &'a Adopted, suffix: &str) -> Result<Option<Self>> {
        let address = config_map::collection().named(&format!("{NAME_START}{suffix}"));
        let Some(config_map) = adopted.get(&address).await? else { return Ok(None) };
        Ok(config_map::request_in(&config_map, adopted.cas())?.map(|_| Self { adopted, config_map }))
    }

    /// The same request, if it has not ended: an earlier run was interrupted, and its command goes on.
    pub async fn under_way(adopted: &'a Adopted, request: &Request) -> Result<Option<Self>> {
        let is_it = |it: &Value| {
            let is_open = match config_map::answer_in(it, adopted.cas()) {
                Ok(None) => request::age(it, SystemTime::now()).is_none_or(|age| age < LIFETIME / 2),
                answer => answer.is_ok_and(|answer| answer.is_some_and(|it| it.end.is_none())),
            };
            is_open
                && config_map::request_in(it, adopted.cas())
                    .is_ok_and(|found| found.as_ref() == Some(request))
        };
        Ok(all(adopted).await?.into_iter().find(is_it).map(|config_map| Self { adopted, config_map }))
    }

    fn address(&self) -> Resource {
        config_map::collection().named(name_of(&self.config_map))
    }

    pub async fn delete(&self) -> Result<()> {
        remove(self.adopted, name_of(&self.config_map)).await
    }

    /// Gives `false` if a machine has picked it up at the last moment.
    async fn withdraw(&self, seen: &Value) -> Result<bool> {
        let version = &seen["metadata"]["resourceVersion"];
        // A machine's answer may have been taken out, so nothing proves that none has picked it up.
        if *version != self.config_map["metadata"]["resourceVersion"] {
            self.delete().await?;
            bail!(
                "someone without the cluster CA's key has changed the request, or a machine with an earlier release \
                 has answered it; it is withdrawn, but the command may have run"
            );
        }
        let unchanged = json!({"preconditions": {"resourceVersion": version}});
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
        let (mut lines_seen, mut latest, mut last_beat) = (0, None::<Answer>, Instant::now());
        loop {
            tokio::time::sleep(POLL_EVERY).await;
            let config_map = match self.adopted.get(&self.address()).await {
                Ok(Some(config_map)) if uid_of(&config_map) == uid_of(&self.config_map) => config_map,
                Ok(_) => return Ok(Fate::Gone),
                Err(error)
                    if aloud && transient::may_pass(&error) && last_read.elapsed() < OUTAGE_TIMEOUT =>
                {
                    tracing::debug!("cannot read the answer: {error:#}");
                    // The machine may have been as cut off.
                    last_beat = Instant::now();
                    continue;
                }
                Err(error) => {
                    return Err(error.context("cannot follow the request, which may go on all the same"));
                }
            };
            last_read = Instant::now();
            // Someone else can put an older answer back, or take it out.
            let is_news = |answer: &Answer| latest.as_ref().is_none_or(|latest| answer.beat > latest.beat);
            if let Some(answer) = config_map::answer_in(&config_map, self.adopted.cas())?.filter(is_news) {
                if aloud {
                    repeat(&answer, latest.is_none(), lines_seen);
                }
                (lines_seen, last_beat) = (answer.lines_dropped + answer.log.len(), Instant::now());
                latest = Some(answer);
            }
            match latest {
                Some(Answer { node, end: Some(end), .. }) => return Ok(Fate::Answered { node, end }),
                Some(Answer { node, .. }) if last_beat.elapsed() > SILENT_AFTER => {
                    self.delete().await?;
                    bail!(
                        "{node} picked the request up, and has been silent for {}",
                        text::duration(SILENT_AFTER)
                    );
                }
                None if started.elapsed() >= pickup_timeout && self.withdraw(&config_map).await? => {
                    return Ok(Fate::NotPickedUp);
                }
                _ => {}
            }
        }
    }
}

fn repeat(answer: &Answer, is_first: bool, lines_seen: usize) {
    if is_first {
        tracing::info!("{} has picked the request up; it goes on even if you interrupt this", answer.node);
    }
    answer.lines_after(lines_seen).iter().for_each(|line| _ = writeln!(std::io::stderr(), "{line}"));
}
