//! `finish --cluster` and `abort --cluster`.

use anyhow::{Result, bail};

use super::errand::{Errand, Fate, PICKUP_TIMEOUT};
use super::standing::{self, Standing};
use super::survey::Surveyor;
use super::target::Target;
use crate::capi::ClusterName;
use crate::capi::gate::adopted::Adopted;
use crate::handoff::model::record::{AttemptId, Phase};
use crate::handoff::model::request::{FORMAT, Order, Request};
use crate::report::{Outcome, Output, Report};

/// The order is for `attempt`, or else for the one that is under way now.
pub async fn run(
    (target, name): (&Target, &ClusterName),
    attempt: Option<AttemptId>,
    order_for: impl Fn(AttemptId) -> Order,
    report: &Report,
) -> Result<Outcome> {
    let management = target.connect(name).await?;
    let objects = management.observe().await??;
    let adopted = Adopted::of(&management, &objects.cluster).await?;
    let standing = match standing::find(&Surveyor::new(&management), &adopted, &objects).await {
        Err(error) if crate::transient::may_pass(&error) => {
            Standing::Unknown(format!("no machine can be asked: {error:#}"))
        }
        found => found?,
    };
    let under_way = if let Standing::UnderWay(attempt, _) = standing { Some(attempt) } else { None };
    let order = order_for(attempt.or(under_way).unwrap_or(AttemptId(0)));
    let mut verdict = standing.judge(&order);
    if let Err(refusal) = &mut verdict {
        management.fill_in_name(&mut refusal.fix);
    }
    if let Some(needless) = verdict? {
        tracing::info!("{needless}");
        report.set("phase", (standing == Standing::Complete).then_some(Phase::Complete));
        return Ok(Outcome::NothingToDo);
    }

    let as_json = report.output() == Output::Json;
    let request =
        Request { format: FORMAT, order, as_json, verbose: tracing::enabled!(tracing::Level::DEBUG) };
    let errand = match Errand::under_way(&adopted, &request).await? {
        Some(errand) => errand,
        // As when etcd takes no writes, or a policy forbids the ConfigMap.
        None => Errand::new(&adopted, &request)
            .await
            .inspect_err(|_| report.advise(standing::on_a_node(&request.order)))?,
    };
    let advise = || {
        report.advise(format!("`etcd-handoff status --cluster {name}` shows where the handoff stands; it is safe to run this again"))
    };
    let end = match errand.follow(PICKUP_TIMEOUT, true).await.inspect_err(|_| advise())? {
        Fate::Answered { end, .. } => end,
        Fate::NotPickedUp => return Err(standing::not_picked_up(&request.order, None).into()),
        Fate::Gone => {
            advise();
            bail!("someone else has deleted the request, or has read its answer")
        }
    };
    if let Err(error) = errand.delete().await {
        tracing::debug!("cannot delete the request: {error:#}");
    }
    if end.status == 0 && matches!(request.order, Order::Abort { dry_run: false, .. }) {
        tracing::info!(
            "`etcd-handoff open-gate {name} --retry` replaces the Machines that have left; `--give-up` ends the move"
        );
    }
    report.relay(end.status, end.output);
    Ok(Outcome::Done)
}
