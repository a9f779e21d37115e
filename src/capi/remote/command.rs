//! `switch --cluster`, `finish --cluster` and `abort --cluster`.

use anyhow::{Result, bail};
use planner::handoff::model::request::{Request, RequestedCommand};
use planner::handoff::model::{AttemptId, Phase};
use planner::stored_format::Stored;

use super::request::{self, CLAIM_TIMEOUT, Reply, SentRequest};
use super::state::{self, HandoffState};
use super::target::Target;
use crate::capi::ClusterName;
use crate::capi::gate::beside;
use crate::capi::gate::management::Management;
use crate::capi::gate::workload::WorkloadCluster;
use crate::output::report::{Outcome, Output, Report};
use crate::ssh::Wording;

/// Sends the command for `attempt`, which defaults to the attempt that is under way.
pub async fn run(
    (target, name): (&Target, &ClusterName),
    attempt: Option<AttemptId>,
    command_for: impl Fn(AttemptId) -> RequestedCommand,
    leaves_the_gate: bool,
    report: &Report,
) -> Result<Outcome> {
    let management = target.connect(name).await?;
    let objects = management.observe().await??;
    let mut workload = WorkloadCluster::of(&management, &objects.cluster).await?;
    let state = match state::read(&management, &mut workload, &objects).await {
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
    let nothing_to_do = verdict?;
    let finishes = matches!(command, RequestedCommand::Finish { dry_run: false, .. });
    let needs_machines = matches!(command, RequestedCommand::Switch { undo: false, dry_run: false, .. });
    let (needs_machines, later) =
        (needs_machines && nothing_to_do.is_none(), Target::flags_for(&management, &target.kubeconfig));
    let work = async {
        if let Some(nothing_to_do) = nothing_to_do {
            tracing::info!("{nothing_to_do}");
            report.set("phase", (state == HandoffState::Complete).then_some(Phase::Complete));
            return Ok(finishes);
        }
        Ok(send(command, (&management, &workload), &later, report).await? && finishes)
    };
    if leaves_the_gate || !(finishes || needs_machines) {
        work.await?;
    } else if beside::run(&management, work, report).await? {
        report.say(format_args!("Next step: `etcd-handoff decommission {later}`"));
    }
    Ok(if nothing_to_do.is_some() { Outcome::NothingToDo } else { Outcome::Done })
}

/// Returns whether the command has succeeded on the machine.
async fn send(
    command: RequestedCommand,
    (management, workload): (&Management, &WorkloadCluster),
    later: &str,
    report: &Report,
) -> Result<bool> {
    let as_json = report.output() == Output::Json;
    let request = Request {
        format: Request::FORMAT,
        command,
        as_json,
        verbose: tracing::enabled!(tracing::Level::DEBUG),
    };
    let sent = match SentRequest::under_way(workload, &request).await? {
        Some(sent) => sent,
        // Sending fails if etcd takes no writes, or if a policy forbids the ConfigMap.
        None => SentRequest::send(workload, &request::random_name()?, &request)
            .await
            .inspect_err(|_| report.advise(state::manual_command_advice(&request.command)))?,
    };
    let cluster = format!("{} -n {}", management.name, management.namespace);
    let advise = || {
        report.advise(format!("`etcd-handoff status --cluster {cluster}` shows where the handoff stands; it is safe to run this again"))
    };
    let end = match sent.follow(workload, CLAIM_TIMEOUT, true).await.inspect_err(|_| advise())? {
        Reply::Answered { end, .. } => end,
        Reply::Unclaimed => return Err(state::unclaimed(&request.command, None).into()),
        Reply::Gone => {
            advise();
            bail!("someone else has deleted the request, or has read its answer")
        }
    };
    if let Err(error) = sent.delete(workload).await {
        tracing::debug!("cannot delete the request: {error:#}");
    }
    if end.status == 0 && matches!(request.command, RequestedCommand::Abort { dry_run: false, .. }) {
        tracing::info!(
            "`etcd-handoff open-gate {cluster} --retry` replaces the Machines that have left; `--give-up` ends the move"
        );
    }
    if as_json {
        report.relay(end.status, end.output);
    } else {
        Wording::new(later.into()).of(&end.output).lines().for_each(|line| report.say(line));
        report.relay(end.status, String::new());
    }
    Ok(end.status == 0)
}
