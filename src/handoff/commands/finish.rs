//! `postkubeadm` and `finish`: everything after `kubeadm init`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};

use super::advice;
use super::certificate::TemporaryCertificate;
use super::choices::{self, Extras, Waivers};
use super::reach::Reach;
use crate::handoff::cluster::join_token;
use crate::handoff::engine::{self, Run};
use crate::handoff::model::facts::Command;
use crate::handoff::model::observation::EndpointKind;
use crate::handoff::model::reason::{Check, SINGLE_VOTER_WARNING};
use crate::handoff::model::record::{Phase, Record};
use crate::handoff::model::state::{Memory, State};
use crate::handoff::model::step::Ending;
use crate::handoff::plan::opening::{self, Finishing};
use crate::kubeadm::block;
use crate::kubeadm::init_config::USUAL_PATHS;
use crate::node::lock::{self, Lock};
use crate::node::service::Service;
use crate::refusal::Refused;
use crate::report::{Outcome, Report};
use crate::text;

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
    /// How long to wait for the endpoint to lead to this node [default: 5m; 30s for a virtual IP],
    /// and for its API server to reach what a legacy one does [default: 2m]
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

pub async fn run_as_hook(options: HookOptions, report: &Report) -> Result<Outcome> {
    run_as_hook_with(options, Extras::default(), report).await
}

pub(crate) async fn run_as_hook_with(
    HookOptions { hold, finish: options }: HookOptions,
    extras: Extras,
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
    go_on(Command::Postkubeadm { hold }, &options, &extras, report).await
}

pub async fn run(options: Options, report: &Report) -> Result<Outcome> {
    run_with(options, Extras::default(), report).await
}

pub(crate) async fn run_with(options: Options, extras: Extras, report: &Report) -> Result<Outcome> {
    go_on(Command::Finish, &options, &extras, report).await
}

async fn go_on(command: Command, options: &Options, extras: &Extras, report: &Report) -> Result<Outcome> {
    let _lock = match options.dry_run || !State::path().exists() {
        true => None,
        false => Some(Lock::take(lock::RUN, lock::PATIENCE).await?),
    };
    let Some(mut memory) = Memory::load()? else {
        let fix = "run it on the first Cluster API machine; `etcd-handoff status` on a legacy control plane names that";
        return Err(Check::NoHandoff.refuse("no handoff began on this machine", fix).into());
    };
    memory.no_drain_or_pause |= extras.no_drain_or_pause;
    let state = &mut memory.state;
    state.intent = match opening::finishing(command, state.intent)? {
        Finishing::Run(intent) => intent,
        Finishing::WasAborted => bail!(aborted(state.abort_reason.as_deref().unwrap_or_default())),
        Finishing::AlreadyDone => {
            tracing::info!("nothing to do: the handoff to this machine is complete");
            report.set("phase", Phase::Complete);
            return Ok(Outcome::NothingToDo);
        }
    };
    options.reach.amend(state)?;
    state.endpoint_kind = options.endpoint_kind.or(state.endpoint_kind);
    if let Some(directory) = &options.snapshot_dir {
        state.snapshot_directory = Some(std::path::absolute(directory)?);
    }

    let certificate = TemporaryCertificate::unless(options.dry_run);
    let cluster = engine::cluster_of(state, certificate.as_ref().map(TemporaryCertificate::directory))?;
    let mut run = Run::new(report, command, cluster, Some(memory.clone()))?;
    choices::waive(&mut run.orders, &options.waivers, extras);
    run.deadlines.chosen = options.endpoint_timeout;
    if options.dry_run {
        return engine::rehearse(&mut run).await.map(|()| Outcome::Done);
    }
    memory.save()?;
    crate::crash_point::after("save-state");

    match run.until_ended().await {
        Ok(Ending::Complete) => {
            run.record().into_iter().for_each(|record| say_what_remains(record, report));
            Ok(Outcome::Done)
        }
        Ok(Ending::Holding) => hold(&run, report).await.map(|()| Outcome::Holding),
        Ok(_) => bail!(aborted(run.abort_reason())),
        Err(error) => {
            advice::on_membership(&run);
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
         member of it.\n  fix: fix the cause, then start again with prekubeadm, or with a new machine"
    )
}

async fn hold(run: &Run<'_>, report: &Report) -> Result<()> {
    keep_guardian_running(report).await;
    if run.record().is_some_and(|record| record.legacy.members.len() == 1) {
        report.warn(SINGLE_VOTER_WARNING);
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
    let requested =
        record.saved.requested_tokens.iter().filter(|name| **name != join_token::secret_name(join_token::ID));
    if let Some(tokens) = Some(Vec::from_iter(requested)).filter(|tokens| !tokens.is_empty()) {
        remains.push(format!("The join tokens that your kubeadm config names stay: {}.", text::list(tokens)));
    }
    let removed = text::count(record.legacy.members.len(), "legacy member");
    report.say(format_args!(
        "The handoff is complete: etcd runs on {}, without its {removed}.\nWhat remains:",
        record.new_node.name
    ));
    remains.iter().for_each(|task| report.say(format_args!("  - {task}")));
    report.set("remains", remains);
}
