//! What runs beside `open-gate --wait`: it tells the handoff's phases as Events, and serves the Cluster's annotation.
//!
//! It keeps nothing that a restart would lose. The request has a name made from the annotation, so a new run
//! finds it, and the answer is noted on the KubeadmControlPlane before the request is deleted.

use std::cell::RefCell;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::adopted::Adopted;
use super::chronicle::{Chronicle, Happening, fingerprint};
use super::management::Management;
use super::sight::{Objects, Sight};
use super::wish::{self, ANNOTATION, ANSWERED_ANNOTATION, RETRYING_ANNOTATION, Wish};
use crate::capi::seat::errand::{self, Errand, Fate};
use crate::capi::seat::standing::{self, Standing};
use crate::capi::seat::survey::Surveyor;
use crate::handoff::model::group::FinishFlags;
use crate::handoff::model::record::{AttemptId, Phase};
use crate::handoff::model::request::{End, FORMAT, Order, Request};
use crate::kube::items;
use crate::text;

const POLL_EVERY: Duration = Duration::from_millis(1500);
/// Without a progress ConfigMap, a look may cost a request to a machine.
const SURVEY_EVERY: Duration = Duration::from_secs(15);
const SURVEY_A_HOLD_EVERY: Duration = Duration::from_secs(60);
const AFTER_A_FAILURE: Duration = Duration::from_secs(15);
const WIND_UP_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Attendant<'a> {
    management: &'a Management,
    chronicle: &'a Chronicle<'a>,
    surveyor: Surveyor<'a>,
    /// The rounds' latest.
    sight: RefCell<Option<Sight>>,
    /// As on the KubeadmControlPlane.
    answered: RefCell<Option<String>>,
}

impl<'a> Attendant<'a> {
    pub fn new(management: &'a Management, chronicle: &'a Chronicle<'a>) -> Self {
        let (sight, answered) = Default::default();
        Self { management, chronicle, surveyor: Surveyor::new(management), sight, answered }
    }

    pub fn saw(&self, sight: &Sight) {
        self.sight.replace(Some(sight.clone()));
    }

    pub async fn attend(&self) -> Infallible {
        tokio::select! {
            never = self.follow_phases() => never,
            never = self.serve_requests() => never,
        }
    }

    /// The control plane may be at full size before the answer to `finish` has been read.
    pub async fn wind_up(&self) {
        let rest = async {
            if let Some((value, objects)) = self.unanswered().await? {
                self.serve(&value, &objects).await?;
            }
            let Some(sight) = self.latest() else { return Ok(()) };
            errand::sweep(&Adopted::of(self.management, &sight.objects.cluster).await?).await
        };
        if let Ok(Err(error)) = tokio::time::timeout(WIND_UP_TIMEOUT, rest).await {
            tracing::debug!("cannot clear the requests away: {error:#}");
        }
    }

    fn latest(&self) -> Option<Sight> {
        self.sight.borrow().clone()
    }

    /// Read here, since the rounds may be held up for long.
    async fn asked(&self) -> Result<Option<String>> {
        let cluster = self.management.client().get(&self.management.cluster()).await?.unwrap_or_default();
        Ok(wish::on(&cluster).map(Into::into))
    }

    /// The annotation's value with the objects, unless this run or another has answered it.
    async fn unanswered(&self) -> Result<Option<(String, Objects)>> {
        if self.asked().await?.is_none_or(|value| Some(value) == *self.answered.borrow()) {
            return Ok(None);
        }
        let Ok(objects) = self.management.observe().await? else { return Ok(None) };
        let answered = wish::mark(&objects, ANSWERED_ANNOTATION);
        self.answered.replace(answered.map(Into::into));
        let value = wish::on(&objects.cluster).filter(|value| Some(*value) != answered).map(String::from);
        Ok(value.map(|value| (value, objects)))
    }

    async fn follow_phases(&self) -> Infallible {
        let (mut under_way, mut next_survey) = (None, Instant::now() + SURVEY_EVERY);
        loop {
            tokio::time::sleep(POLL_EVERY).await;
            let is_moving = |it: &Sight| it.objects.gate().is_some() && it.own_result().is_none();
            let Some(sight) = self.latest().filter(is_moving) else { continue };
            let (objects, cluster) = (&sight.objects, &sight.objects.cluster);
            let standing = match sight.bulletin() {
                Some(bulletin) => {
                    next_survey = Instant::now();
                    Standing::UnderWay(bulletin.attempt, bulletin.phase)
                }
                None if Instant::now() < next_survey
                    || (objects.machines.is_empty() && under_way.is_none()) =>
                {
                    continue;
                }
                None => {
                    let standing = self
                        .standing(objects)
                        .await
                        .unwrap_or_else(|error| Standing::Unknown(error.to_string()));
                    let holds = matches!(standing, Standing::UnderWay(_, Phase::Verified));
                    next_survey = Instant::now() + if holds { SURVEY_A_HOLD_EVERY } else { SURVEY_EVERY };
                    standing
                }
            };
            let now = match standing {
                Standing::UnderWay(attempt, phase) => Some((attempt, phase)),
                Standing::NoHandoff => None,
                Standing::Complete | Standing::Unknown(_) => continue,
            };
            let before = std::mem::replace(&mut under_way, now.map(|(attempt, _)| attempt));
            if let Some(attempt) = before.filter(|_| before != under_way) {
                self.tell_of_abort(objects, attempt).await;
            }
            if let Some((attempt, phase)) = now {
                if before != under_way {
                    self.chronicle.tell_of_phase(cluster, attempt, Phase::Joining).await;
                }
                self.chronicle.tell_of_phase(cluster, attempt, phase).await;
            }
        }
    }

    async fn tell_of_abort(&self, objects: &Objects, attempt: AttemptId) {
        let retry = objects.machines.first().map(|it| Wish::Retry { machine: it.name().into() });
        let next = retry
            .map(|retry| format!("; to try again, annotate the Cluster with {retry}"))
            .unwrap_or_default();
        let message = format!("Attempt {} was aborted{next}", attempt.0);
        self.chronicle.tell(&objects.cluster, Happening::HandoffAborted, &message).await
    }

    async fn standing(&self, objects: &Objects) -> Result<Standing> {
        standing::find(&self.surveyor, &Adopted::of(self.management, &objects.cluster).await?, objects).await
    }

    async fn serve_requests(&self) -> Infallible {
        loop {
            tokio::time::sleep(POLL_EVERY).await;
            let Ok(Some((value, objects))) = self.unanswered().await else { continue };
            let serve = async {
                if let Err(error) = self.serve(&value, &objects).await {
                    let message =
                        format!("{ANNOTATION}={value} will be tried again: {}", text::causes(error.as_ref()));
                    tracing::warn!("{message}");
                    self.chronicle.tell(&objects.cluster, Happening::RequestFailed, &message).await;
                    tokio::time::sleep(AFTER_A_FAILURE).await;
                }
            };
            // An abort must not wait for a `finish` that waits for a machine.
            let replaced = async {
                loop {
                    tokio::time::sleep(POLL_EVERY).await;
                    if self.asked().await.is_ok_and(|now| now.as_ref() != Some(&value)) {
                        break;
                    }
                }
            };
            let is_replaced = tokio::select! {
                () = serve => false,
                () = replaced => true,
            };
            if is_replaced && let Err(error) = self.take_back(&value, &objects).await {
                tracing::warn!(
                    "cannot take {ANNOTATION}={value} back, so a machine may still pick it up: {error:#}"
                );
            }
        }
    }

    /// A machine that has picked the request up goes on all the same.
    async fn take_back(&self, value: &str, objects: &Objects) -> Result<()> {
        let adopted = Adopted::of(self.management, &objects.cluster).await?;
        errand::take_back(&adopted, &fingerprint(&objects.cluster, value)).await
    }

    async fn serve(&self, value: &str, objects: &Objects) -> Result<()> {
        let (wishes, dry_run) = (FinishFlags::default(), false);
        let order = match Wish::parse(value) {
            Some(Wish::Retry { .. }) => return Ok(()),
            Some(Wish::Finish(attempt)) => Order::Finish { attempt, timeout_seconds: None, wishes, dry_run },
            Some(Wish::Abort(attempt)) => Order::Abort { attempt, machine: None, wishes, dry_run },
            None => return self.answer(value, Err(self.what_would_work(objects).await?)).await,
        };
        let adopted = Adopted::of(self.management, &objects.cluster).await?;
        let suffix = fingerprint(&objects.cluster, value);
        let errand = match Errand::find(&adopted, &suffix).await? {
            Some(errand) => errand,
            None => {
                let standing = standing::find(&self.surveyor, &adopted, objects).await?;
                match standing.judge(&order) {
                    Ok(None) => {}
                    Ok(Some(needless)) => return self.answer(value, Ok(needless.into())).await,
                    Err(refusal) if matches!(standing, Standing::Unknown(_)) => bail!(refusal),
                    Err(refusal) => return self.answer(value, Err(refusal.to_string())).await,
                }
                let request = Request { format: FORMAT, order: order.clone(), as_json: true, verbose: false };
                Errand::send(&adopted, &suffix, &request).await?
            }
        };
        let (node, end) = match errand.follow(errand::PICKUP_TIMEOUT, true).await? {
            Fate::Answered { node, end } => (node, end),
            Fate::NotPickedUp => bail!(standing::not_picked_up(&order, None)),
            // Another run has read it.
            Fate::Gone => return Ok(()),
        };
        let outcome = outcome_of(&node, &end);
        if let Order::Abort { attempt, .. } = order
            && outcome.is_ok()
            && standing::find(&self.surveyor, &adopted, objects)
                .await
                .is_ok_and(|it| it == Standing::NoHandoff)
        {
            self.chronicle.tell_of_phase(&objects.cluster, attempt, Phase::Aborting).await;
            self.tell_of_abort(objects, attempt).await;
        }
        self.answer(value, outcome).await?;
        errand.delete().await
    }

    async fn what_would_work(&self, objects: &Objects) -> Result<String> {
        Ok(match self.standing(objects).await? {
            Standing::UnderWay(attempt, _) => {
                format!(
                    "it must name the attempt: write {} or {}",
                    Wish::Finish(attempt),
                    Wish::Abort(attempt)
                )
            }
            _ => "write finish:ATTEMPT, abort:ATTEMPT or retry:MACHINE; the Events name them".into(),
        })
    }

    /// The annotation's value, if it asks for a retry that the rounds should make now.
    pub async fn retry_that_is_due(&self) -> Result<Option<String>> {
        let Some((value, objects)) = self.unanswered().await? else { return Ok(None) };
        let Some(Wish::Retry { machine }) = Wish::parse(&value) else { return Ok(None) };
        // An interrupted retry may have deleted the one that is named, and not yet the others.
        let was_begun = wish::mark(&objects, RETRYING_ANNOTATION) == Some(&value);
        if objects.machines.iter().any(|it| it.name() == machine || (was_begun && it.is_deleting())) {
            self.management.mark(&objects.control_plane, json!({RETRYING_ANNOTATION: value})).await?;
            return Ok(Some(value));
        }
        self.answer(&value, Ok(format!("nothing to do: there is no Machine {machine}"))).await.map(|()| None)
    }

    /// From now on this value of the annotation does nothing.
    pub async fn answer(&self, value: &str, outcome: Result<String, String>) -> Result<()> {
        let objects = self.management.observe().await??;
        let (happening, message) = match outcome {
            Ok(words) => (Happening::RequestDone, format!("{ANNOTATION}={value}: {words}")),
            Err(words) => (
                Happening::RequestFailed,
                format!("{ANNOTATION}={value}: {words}\nto ask again, change the value"),
            ),
        };
        tracing::info!("{message}");
        self.chronicle.tell(&objects.cluster, happening, &message).await;
        self.management
            .mark(&objects.control_plane, json!({ANSWERED_ANNOTATION: value, RETRYING_ANNOTATION: null}))
            .await?;
        self.answered.replace(Some(value.into()));
        Ok(())
    }
}

fn outcome_of(node: &str, end: &End) -> Result<String, String> {
    let output: Value = serde_json::from_str(&end.output).unwrap_or_default();
    let text_of = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    if end.status == 0 {
        return Ok(format!("{} on {node}", text_of(&output["outcome"])));
    }
    let refusal = |it: &Value| {
        format!(
            "refused ({}): {}\nfix: {}",
            text_of(&it["name"]),
            text_of(&it["observed"]),
            text_of(&it["fix"])
        )
    };
    let causes =
        items(&output["refusals"]).iter().map(refusal).chain(output["error"].as_str().map(Into::into));
    let lines = causes.chain(items(&output["advice"]).iter().map(text_of));
    Err(format!("exit status {} on {node}\n{}", end.status, text::joined(lines, "\n")))
}
