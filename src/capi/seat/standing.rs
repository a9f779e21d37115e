//! Which attempt is under way, and whether `finish` or `abort` should be sent to it.

use anyhow::Result;

use super::survey::{Depth, Survey, Surveyor};
use crate::capi::gate::adopted::Adopted;
use crate::capi::gate::sight::{Objects, moment};
use crate::handoff::cluster::config_map;
use crate::handoff::model::progress::ProgressConfigMap;
use crate::handoff::model::reason::{self, Check};
use crate::handoff::model::record::{AttemptId, Phase};
use crate::handoff::model::request::Order;
use crate::handoff::model::result::HandoffResult;
use crate::handoff::plan::opening;
use crate::refusal::Refusal;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Standing {
    NoHandoff,
    UnderWay(AttemptId, Phase),
    Complete,
    /// With the cause.
    Unknown(String),
}

/// Fails if the cluster's API does not answer, since then no request can be sent.
pub async fn find(surveyor: &Surveyor<'_>, adopted: &Adopted, objects: &Objects) -> Result<Standing> {
    if let Some(result) = adopted.read::<HandoffResult>(config_map::RESULT).await?
        && !objects.came_after(moment(&result.completed_at))
    {
        return Ok(Standing::Complete);
    }
    let bulletin: Option<ProgressConfigMap> = adopted.read(config_map::PROGRESS).await?;
    // An abort ends a new endpoint, so a survey has to name the legacy one if the Cluster does not.
    let knows_the_way =
        objects.cluster["metadata"]["annotations"][crate::capi::LEGACY_ENDPOINT_ANNOTATION].is_string();
    let from_bulletin =
        bulletin.filter(|it| it.phase != Phase::Complete).map(|it| Standing::UnderWay(it.attempt, it.phase));
    if let Some(standing) = from_bulletin.clone().filter(|_| knows_the_way) {
        return Ok(standing);
    }
    Ok(match surveyor.survey(objects, Some(adopted), Depth::Brief).await {
        Ok(survey) => {
            adopted.learn_legacy_endpoint(survey.legacy_endpoint.as_deref());
            Standing::of(&survey, objects)
        }
        // An earlier release did not sign its result.
        Err(_) if objects.is_marked_as_opened() => Standing::Complete,
        Err(error) => from_bulletin.unwrap_or_else(|| Standing::Unknown(format!("{error:#}"))),
    })
}

impl Standing {
    pub fn of(survey: &Survey, objects: &Objects) -> Self {
        match survey.attempt.zip(survey.phase) {
            None => Self::NoHandoff,
            Some((_, Phase::Complete))
                if objects.came_after(survey.started_at.as_deref().and_then(moment)) =>
            {
                Self::NoHandoff
            }
            Some((_, Phase::Complete)) => Self::Complete,
            Some((attempt, phase)) => Self::UnderWay(attempt, phase),
        }
    }

    /// `None` if the order is to be sent; else why there is nothing to do.
    pub fn judge(&self, order: &Order) -> Result<Option<&'static str>, Refusal> {
        match (self, order) {
            (Self::UnderWay(found, _), _) => opening::require_attempt(order.attempt(), *found).map(|()| None),
            (Self::Unknown(cause), _) => Err(not_picked_up(order, Some(cause))),
            (Self::Complete, Order::Abort { .. }) => {
                Err(reason::nothing_left_to_abort("the handoff is complete"))
            }
            (Self::Complete, _) => Ok(Some("nothing to do: the handoff is complete")),
            (Self::NoHandoff, Order::Abort { .. }) => Ok(Some("nothing to do: no handoff is in progress")),
            (Self::NoHandoff, _) => Err(Check::NoHandoff.refuse(
                "no handoff is in progress",
                "`etcd-handoff status --cluster NAME` shows the next step",
            )),
        }
    }
}

pub fn not_picked_up(order: &Order, cause: Option<&str>) -> Refusal {
    let observed = cause.unwrap_or("no machine has picked the request up, so it is withdrawn");
    let fix = format!(
        "the machines may be down, lack the cluster CA's key, or have a release that takes no requests; {}",
        on_a_node(order)
    );
    Check::NotPickedUp.refuse(observed, fix)
}

pub fn on_a_node(order: &Order) -> String {
    let place = match order {
        Order::Finish { .. } => "a new machine",
        _ => "a new machine or a legacy control plane",
    };
    let words = order.arguments();
    let command =
        shlex::try_join(words.iter().map(String::as_str)).unwrap_or_else(|_| order.command().into());
    format!("as root on {place}, run `etcd-handoff {command}`")
}
