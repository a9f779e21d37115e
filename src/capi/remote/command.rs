//! `switch --cluster`, `finish --cluster` and `abort --cluster`.

use anyhow::{Result, bail};
use planner::handoff::model::request::{Request, RequestedCommand};
use planner::handoff::model::{AttemptId, Phase};
use planner::stored_format::Stored;

use super::etcd_status::EtcdStatusReader;
use super::request::{self, CLAIM_TIMEOUT, Reply, SentRequest};
use super::state::{self, HandoffState};
use super::target::Target;
use crate::capi::ClusterName;
use crate::capi::gate::workload::WorkloadCluster;
use crate::output::report::{Outcome, Output, Report};

/// Sends the command for `attempt`, which defaults to the attempt that is under way.
pub async fn run(
    (target, name): (&Target, &ClusterName),
    attempt: Option<AttemptId>,
    command_for: impl Fn(AttemptId) -> RequestedCommand,
    report: &Report,
) -> Result<Outcome> {
    let management = target.connect(name).await?;
    let objects = management.observe().await??;
    let mut workload = WorkloadCluster::of(&management, &objects.cluster).await?;
    let state = match state::read(&mut EtcdStatusReader::new(&management), &mut workload, &objects).await {
        Err(error) if clients::transient::may_pass(&error) => {
            HandoffState::Unknown(format!("no machine can be asked: {error:#}"))
        }
        found => found?,
    };
    let under_way = if let HandoffState::UnderWay(attempt, _) = state { Some(attempt) } else { None };
    let command = command_for(attempt.or(under_way).unwrap_or(AttemptId(0)));
    let mut verdict = state.judge(&command);
    if let Err(refusal) = &mut verdict {
        refusal.fix = management.fill_in_cluster(&refusal.fix);
    }
    if let Some(nothing_to_do) = verdict? {
        tracing::info!("{nothing_to_do}");
        report.set("phase", (state == HandoffState::Complete).then_some(Phase::Complete));
        return Ok(Outcome::NothingToDo);
    }

    let as_json = report.output() == Output::Json;
    let request = Request {
        format: Request::FORMAT,
        command,
        as_json,
        verbose: tracing::enabled!(tracing::Level::DEBUG),
    };
    let sent = match SentRequest::under_way(&workload, &request).await? {
        Some(sent) => sent,
        // Sending fails if etcd takes no writes, or if a policy forbids the ConfigMap.
        None => SentRequest::send(&workload, &request::random_name()?, &request)
            .await
            .inspect_err(|_| report.advise(state::manual_command_advice(&request.command)))?,
    };
    let cluster = format!("{name} -n {}", management.namespace);
    let advise = || {
        report.advise(format!("`etcd-handoff status --cluster {cluster}` shows where the handoff stands; it is safe to run this again"))
    };
    let end = match sent.follow(&workload, CLAIM_TIMEOUT, true).await.inspect_err(|_| advise())? {
        Reply::Answered { end, .. } => end,
        Reply::Unclaimed => return Err(state::unclaimed(&request.command, None).into()),
        Reply::Gone => {
            advise();
            bail!("someone else has deleted the request, or has read its answer")
        }
    };
    if let Err(error) = sent.delete(&workload).await {
        tracing::debug!("cannot delete the request: {error:#}");
    }
    if end.status == 0 && matches!(request.command, RequestedCommand::Abort { dry_run: false, .. }) {
        tracing::info!(
            "`etcd-handoff open-gate {cluster} --retry` replaces the Machines that have left; `--give-up` ends the move"
        );
    }
    report.relay(end.status, end.output);
    Ok(Outcome::Done)
}
