//! `postkubeadm`, `switch` and `finish`: everything after `kubeadm init`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clients::kubeadm::block;
use clients::kubeadm::init_config::{self, USUAL_PATHS};
use planner::handoff::model::{
    AttemptId, Check, Command, Ending, EndpointKind, EtcdState, FinishFlags, Intent,
};
use planner::handoff::plan::start::{self, Finishing};

use super::certificate::TemporaryCertificate;
use super::etcd_flags::EtcdFlags;
use super::flags::{ApiServerFlags, Overrides};
use super::{advice, endings, switch};
use crate::handoff::engine::{self, Run};
use crate::handoff::machine::state_file;
use crate::node::lock::Lock;
use crate::node::service::Service;
use crate::output::report::{Outcome, Report};

/// The default wait for the remaining machines. Bare metal can take that long to boot.
pub(crate) const PLACES_TIMEOUT: Duration = Duration::from_secs(3600);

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
    pub overrides: Overrides,
    /// Print the steps, but change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub etcd_flags: EtcdFlags,
    #[command(flatten)]
    pub api_server: ApiServerFlags,
}

impl Options {
    /// These flags, for the machine that is to act on them.
    pub(crate) fn flags(&self) -> FinishFlags {
        FinishFlags {
            endpoint_kind: self.endpoint_kind,
            endpoint_timeout_seconds: self.endpoint_timeout.map(|timeout| timeout.as_secs()),
            snapshot_directory: self.snapshot_dir.clone(),
            ..self.overrides.with(&self.api_server)
        }
    }
}

pub(crate) async fn run_as_hook(
    HookOptions { hold, finish: options }: HookOptions,
    report: &Report,
) -> Result<Outcome> {
    if !state_file::path().try_exists()? {
        if let Some(config) = USUAL_PATHS.map(Path::new).into_iter().find(|config| block::is_set(config)) {
            bail!(
                "prekubeadm did not succeed, so kubeadm could not start; the first line of {} says why",
                config.display()
            );
        }
        let is_for_init = |config: &&Path| config.exists() && !init_config::is_for_join(config);
        if let Some(config) = USUAL_PATHS.map(Path::new).into_iter().find(is_for_init) {
            bail!(
                "prekubeadm has not run here, so no cluster was adopted: with {}, kubeadm init founds an empty one\n  \
                 fix: take this machine out of the load balancer, delete it, and add prekubeadm to preKubeadmCommands",
                config.display()
            );
        }
        tracing::info!("nothing to do: no handoff began on this machine");
        return Ok(Outcome::NothingToDo);
    }
    let outcome = run(Command::Postkubeadm { hold }, &options, Duration::ZERO, None, report).await;
    if outcome.is_err() && clients::process::descends_from("cloud-init") && stays_in_the_handoff() {
        // Proxmox's provider, and Hetzner's for bare metal, never take up a machine whose cloud-init has failed.
        report.advise("this machine stays in etcd, so the exit status is 0, and cloud-init does not fail");
        report.exit_with_zero();
    }
    outcome
}

fn stays_in_the_handoff() -> bool {
    matches!(state_file::load(), Ok(Some(state)) if !matches!(state.intent, Intent::Abort | Intent::Aborted))
}

/// Only `switch` and `finish` have a `timeout`, for machines to join, and an `attempt` that they insist on.
pub(crate) async fn run(
    command: Command,
    options: &Options,
    timeout: Duration,
    attempt: Option<AttemptId>,
    report: &Report,
) -> Result<Outcome> {
    let _lock = Lock::for_a_run_unless(options.dry_run || !state_file::path().exists()).await?;
    let Some(mut state) = state_file::load()? else {
        let fix = "run it on a new machine, or add --cluster with the Cluster's name, to ask one through the management cluster";
        return Err(Check::NoHandoff.refuse("no handoff began on this machine", fix).into());
    };
    start::require_attempt(attempt, state.attempt)?;
    state.no_drain_or_pause |= options.api_server.no_drain_or_pause;
    let is_one_of_several = state.is_one_of_several();
    state.intent = match start::finishing(command, state.intent)? {
        Finishing::Run(intent) => intent,
        Finishing::WasAborted => {
            bail!(endings::aborted(state.abort_reason.as_deref().unwrap_or_default(), is_one_of_several))
        }
        Finishing::AlreadyDone => return Ok(endings::already_complete(report)),
    };
    options.etcd_flags.amend(&mut state)?;
    state.endpoint_kind = options.endpoint_kind.or(state.endpoint_kind);
    if let Some(directory) = &options.snapshot_dir {
        state.snapshot_directory = Some(std::path::absolute(directory)?);
    }

    let certificate = TemporaryCertificate::unless(options.dry_run);
    let cluster = engine::cluster_of(&state, certificate.directory())?;
    let mut run = Run::new(report, command, cluster, Some(state.clone()))?;
    (run.deadlines.chosen, run.deadlines.for_places) = (options.endpoint_timeout, timeout);
    let flags = FinishFlags {
        endpoint_kind: state.endpoint_kind,
        snapshot_directory: options.snapshot_dir.as_ref().and(state.snapshot_directory.clone()),
        ..options.flags()
    };
    run.options.set_flags(flags);
    if options.dry_run {
        return engine::dry_run(&mut run).await;
    }
    state_file::save(&state)?;
    clients::crash_point::after("save-state");
    let warn = |error| report.warn(format!("{error:#}"));
    if state.claim().wanted.policy().has_helping_guardians() {
        // The guardian pauses this machine's API server for the driver, and shows the others that this machine is
        // alive.
        keep_guardian_running().await.unwrap_or_else(warn);
    }

    let before =
        if command == Command::Switch { run.observe().await?.record().map(|it| it.phase) } else { None };
    let ending = run.until_ended().await;
    endings::set_places(&run, report);
    match ending {
        Ok(Ending::Complete) => {
            if let Some(sides) = run.etcd().and_then(EtcdState::sides) {
                endings::complete(sides, report);
            }
            Ok(Outcome::Done)
        }
        Ok(Ending::Holding) => {
            // Without the guardian, nothing on this machine would react to an alarm, or to an abort from
            // elsewhere.
            keep_guardian_running().await.inspect_err(|_| advice::on_membership(&run))?;
            if command == Command::Switch {
                return Ok(switch::conclude(&run, before, report));
            }
            endings::holding(&run, report);
            Ok(Outcome::Holding)
        }
        Ok(_) => bail!(endings::aborted(run.abort_reason(), is_one_of_several)),
        Err(error) => {
            advice::on_membership(&run);
            endings::advise_after(&error, &run, report);
            keep_guardian_running().await.unwrap_or_else(warn);
            Err(error)
        }
    }
}

async fn keep_guardian_running() -> Result<()> {
    if Service::Guardian.is_running() {
        return Ok(());
    }
    Service::Guardian.start(&["guardian".into()]).await.context("the guardian does not run")
}
