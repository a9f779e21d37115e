//! `postkubeadm` and `finish`: everything after `kubeadm init`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};

use super::{Reach, TemporaryCertificate, Waivers, advise_on_membership};
use crate::handoff::engine;
use crate::handoff::engine::Run;
use crate::handoff::model::observation::{EndpointKind, Intent};
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::{Phase, Record};
use crate::handoff::model::state::State;
use crate::handoff::plan::{Ending, Goal};
use crate::kubeadm::block;
use crate::kubeadm::init_config::USUAL_PATHS;
use crate::node::lock;
use crate::node::lock::Lock;
use crate::node::service::Service;
use crate::refusal::Refused;
use crate::report::{Outcome, Report};
use crate::text;

/// While a virtual IP has not moved, nobody can reach the API.
const VIP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, clap::Args)]
pub struct HookOptions {
    /// Stop after verifying; the legacy members keep replicating until `finish` or `abort`
    #[arg(long)]
    pub hold: bool,
    #[command(flatten)]
    pub finish: Options,
}

#[derive(Debug, clap::Args)]
pub struct Options {
    /// What the control-plane endpoint is [default: vip if a kube-vip manifest is here, else balancer]
    #[arg(long, value_enum, value_name = "KIND")]
    pub endpoint_kind: Option<EndpointKind>,
    /// How long to wait for the endpoint to lead to this node [default: 5m; 30s for a virtual IP]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub endpoint_timeout: Option<Duration>,
    /// Where to save a new snapshot [default: where prekubeadm saved its own]
    #[arg(long, value_name = "DIR")]
    pub snapshot_dir: Option<PathBuf>,
    #[command(flatten)]
    pub waivers: Waivers,
    /// Print the steps, but change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub reach: Reach,
}

pub async fn run_as_hook(
    HookOptions { hold, finish: options }: HookOptions,
    report: &Report,
) -> Result<Outcome> {
    if !State::path().try_exists()? {
        if let Some(config) = USUAL_PATHS.map(Path::new).into_iter().find(|config| block::is_set(config)) {
            bail!(
                "prekubeadm did not succeed, so kubeadm could not start; the first line of {} says why",
                config.display()
            );
        }
        if Path::new(USUAL_PATHS[0]).exists() {
            report.warn("this machine has a config for kubeadm init, but prekubeadm has not run here: no cluster was adopted");
        }
        tracing::info!("nothing to do: no handoff began on this machine");
        return Ok(Outcome::NothingToDo);
    }
    go_on(if hold { Goal::Hold } else { Goal::Finish }, true, &options, report).await
}

pub async fn run(options: Options, report: &Report) -> Result<Outcome> {
    go_on(Goal::Finish, false, &options, report).await
}

async fn go_on(goal: Goal, as_hook: bool, options: &Options, report: &Report) -> Result<Outcome> {
    let _lock = match options.dry_run || !State::path().exists() {
        true => None,
        false => Some(Lock::take(lock::RUN, lock::PATIENCE).await?),
    };
    let Some(mut state) = State::load()? else {
        let fix = "run it on the first Cluster API machine; `etcd-handoff status` on a legacy control plane names that";
        return Err(Check::NoHandoff.refuse("no handoff began on this machine", fix).into());
    };
    match state.intent {
        Intent::Completed => {
            tracing::info!("nothing to do: the handoff to this machine is complete");
            report.set("phase", Phase::Complete);
            return Ok(Outcome::NothingToDo);
        }
        Intent::Aborted => bail!(aborted(state.abort_reason.as_deref().unwrap_or_default())),
        Intent::Join if !as_hook => {
            let fix = "let kubeadm init end and run `etcd-handoff postkubeadm`, or run `etcd-handoff abort`";
            return Err(Check::NoHandoff
                .refuse("there is no hold to end, since postkubeadm has not run", fix)
                .into());
        }
        // Only an operator's `finish` overrules an abort that has not reached the record yet.
        Intent::Abort if as_hook => {}
        _ => state.intent = if goal == Goal::Hold { Intent::Hold } else { Intent::Finish },
    }
    options.reach.amend(&mut state)?;
    state.endpoint_kind = options.endpoint_kind.or(state.endpoint_kind);
    if let Some(directory) = &options.snapshot_dir {
        state.snapshot_directory = Some(std::path::absolute(directory)?);
    }

    let certificate = (!options.dry_run).then(|| TemporaryCertificate);
    let cluster = engine::cluster_of(&state, certificate.as_ref().and_then(TemporaryCertificate::directory))?;
    let mut run = Run::new(report, goal, cluster, Some(state.clone()))?;
    run.evidence.fresh_snapshot |= as_hook && state.has_fresh_snapshot();
    run.policy.waived.extend(&options.waivers.checks);
    let is_vip = run.policy.endpoint_kind == EndpointKind::Vip;
    run.deadlines.endpoint =
        options.endpoint_timeout.or(is_vip.then_some(VIP_TIMEOUT)).unwrap_or(run.deadlines.endpoint);
    if options.dry_run {
        return run.rehearse().await.map(|()| Outcome::Done);
    }
    state.save()?;
    crate::crash_point::after("save-state");

    match run.until_ended().await {
        Ok(Ending::Complete) => {
            run.record().into_iter().for_each(|record| say_what_remains(record, report));
            Ok(Outcome::Done)
        }
        Ok(Ending::Holding) => hold(&run, report).await.map(|()| Outcome::Holding),
        Ok(_) => bail!(aborted(run.abort_reason())),
        Err(error) => {
            advise_on_membership(&run, report);
            if error.is::<Refused>() && matches!(run.phase(), Some(Phase::Joining | Phase::Verified)) {
                report.advise(
                    "the handoff holds; `etcd-handoff finish` goes on, and `etcd-handoff abort` goes back",
                );
            }
            keep_guardian_running(report).await;
            Err(error)
        }
    }
}

fn aborted(reason: &str) -> String {
    format!(
        "the handoff was aborted, because {reason}\n  The legacy cluster is as it was found, and this machine is no \
         member of it.\n  fix: mend the cause, then start again with prekubeadm, or with a new machine"
    )
}

async fn hold(run: &Run<'_>, report: &Report) -> Result<()> {
    keep_guardian_running(report).await;
    if run.record().is_some_and(|record| record.legacy.members.len() == 1) {
        report.warn(crate::handoff::model::reason::SINGLE_VOTER_WARNING);
    }
    report.say(
        "Holding: this node is a voter with proven data, and the legacy members keep replicating.\n\
         Run `etcd-handoff finish` here to go on. To go back, and before you delete this machine, run `etcd-handoff abort`.",
    );
    Ok(())
}

async fn keep_guardian_running(report: &Report) {
    if !Service::Guardian.is_running()
        && let Err(error) = Service::Guardian.start(&["guardian".into()]).await
    {
        report.warn(format!("the guardian does not run: {error:#}"));
    }
}

fn say_what_remains(record: &Record, report: &Report) {
    let mut remains = vec![
        "Let more control planes join now, with `etcd-handoff open-gate NAME --wait` against the management cluster: \
         until then this machine holds the only live copy."
            .to_owned(),
    ];
    if !record.legacy.nodes.is_empty() {
        let nodes = text::list(record.legacy.nodes.iter().map(|node| &node.name));
        remains.push(format!(
            "Take {nodes} out of the load balancer, and run `etcd-handoff retire` there if it has not run. \
             Never empty a legacy etcd's data directory while it can still start."
        ));
    }
    if !record.snapshots.is_empty() {
        let copies =
            record.snapshots.iter().map(|copy| format!("{}:{}", copy.node, copy.snapshot.path.display()));
        remains.push(format!(
            "Keep a snapshot until the new control plane has backups: {}.",
            text::list(copies)
        ));
    }
    let removed = text::count(record.legacy.members.len(), "legacy member");
    report.say(format_args!(
        "The handoff is complete: etcd runs on {}, without its {removed}.\nWhat remains:",
        record.new_node.name
    ));
    remains.iter().for_each(|task| report.say(format_args!("  - {task}")));
    report.set("remains", remains);
}
