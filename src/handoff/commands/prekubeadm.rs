//! `prekubeadm`: everything before `kubeadm init`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::beginning::Beginning;
use super::{TemporaryCertificate, Waivers, advise_on_membership, parse_endpoints};
use crate::etcd::{Cluster, CredentialFlags};
use crate::files;
use crate::handoff::engine;
use crate::handoff::engine::Run;
use crate::handoff::model::observation::Intent;
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::Phase;
use crate::handoff::model::state::State;
use crate::handoff::plan::{Ending, Goal};
use crate::kubeadm::init_config::{self, InitConfig};
use crate::kubeadm::{Component, block};
use crate::node::control_plane::ABORTED;
use crate::node::lock::Lock;
use crate::node::{STATE_DIRECTORY, control_plane, lock};
use crate::refusal::Refused;
use crate::report::{Outcome, Report, UsageError};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Legacy etcd members: IP, NAME:IP, "name:NAME ip:IP", HOST, HOST:PORT, URLs or comma lists. One live one is enough
    #[arg(value_name = "ENDPOINT")]
    pub endpoints: Vec<String>,
    /// kubeadm config [default: /run/kubeadm/kubeadm.yaml, or Ignition's /etc/kubeadm.yml]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where to save snapshots
    #[arg(long, value_name = "DIR", default_value = STATE_DIRECTORY)]
    pub snapshot_dir: PathBuf,
    /// Save no snapshot on this machine, now or later
    #[arg(long, conflicts_with = "snapshot_dir")]
    pub no_snapshot: bool,
    /// How long the guardian waits for the learner to start, and again for it to catch up
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    pub learner_timeout: Duration,
    #[command(flatten)]
    pub waivers: Waivers,
    /// Run the checks and print the steps, but change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub credentials: CredentialFlags,
}

pub async fn run(options: Options, report: &Report) -> Result<Outcome> {
    let config = match init_config::locate(options.config.as_deref()) {
        Err(_) if State::load()?.is_some_and(|state| state.intent == Intent::Completed) => {
            return Ok(already_done(report));
        }
        Err(error) => {
            if !options.dry_run {
                block_after_usage_error(None);
            }
            return Err(error);
        }
        Ok(found) => found,
    };
    if init_config::is_for_join(&config) {
        tracing::info!("nothing to do: this machine joins the cluster");
        return Ok(Outcome::NothingToDo);
    }
    if options.dry_run {
        return prepare(&options, &config, report).await;
    }

    block::set(&config, "prekubeadm has not finished")?;
    crate::crash_point::after("block-kubeadm");
    let _lock = Lock::take(lock::RUN, lock::PATIENCE).await?;
    let result = prepare(&options, &config, report).await;
    match &result {
        Ok(_) => block::lift(&config)?,
        Err(error) => {
            block::set(&config, &summary(error)).unwrap_or_else(|error| tracing::warn!("{error:#}"));
            report.advise("kubeadm init is blocked until a run of prekubeadm succeeds");
        }
    }
    result
}

/// If the named config does not exist, kubeadm is about to read the usual one.
pub fn block_after_usage_error(config: Option<&Path>) {
    if let Ok(config) = init_config::locate(config).or_else(|_| init_config::locate(None))
        && !init_config::is_for_join(&config)
    {
        let _ = block::set(&config, "prekubeadm was given bad arguments");
    }
}

fn summary(error: &anyhow::Error) -> String {
    match error.downcast_ref::<Refused>() {
        Some(Refused(refusals)) => {
            let names = crate::text::list(refusals.iter().map(|refusal| refusal.name()));
            format!(
                "prekubeadm refused ({names}): {}",
                crate::text::joined(refusals.iter().map(|r| &r.observed), "; ")
            )
        }
        None => format!("prekubeadm failed: {error:#}"),
    }
}

fn already_done(report: &Report) -> Outcome {
    tracing::info!("nothing to do: the handoff to this machine is complete");
    report.set("phase", Phase::Complete);
    Outcome::NothingToDo
}

async fn prepare(options: &Options, path: &Path, report: &Report) -> Result<Outcome> {
    let endpoints = parse_endpoints(&options.endpoints)?;
    ensure!(!endpoints.is_empty(), UsageError("give the address of at least one legacy etcd member".into()));
    let certificate = (!options.dry_run).then(|| TemporaryCertificate);
    let keep_in = certificate.as_ref().and_then(TemporaryCertificate::directory);

    let mut earlier = State::load()?;
    if let Some(state) = earlier.clone().filter(|state| state.intent != Intent::Aborted) {
        if state.intent == Intent::Completed {
            if control_plane::in_service(Component::Etcd)? {
                return Ok(already_done(report));
            }
            let observed = "the handoff to this machine is complete, but its etcd is gone; kubeadm init would found an empty cluster";
            let fix = format!(
                "let this machine join instead; to begin another handoff, delete {}",
                State::path().display()
            );
            return Err(Check::HandoffComplete.refuse(observed, fix).into());
        }
        let must_abort =
            state.intent == Intent::Abort || (state.intent == Intent::Join && state.has_rebooted());
        if must_abort || control_plane::in_service(Component::Etcd)? {
            let goal = if must_abort { Goal::Abort } else { Goal::Join };
            let run = Run::new(report, goal, engine::cluster_of(&state, keep_in)?, Some(state))?;
            match resume(run, options.dry_run, report).await? {
                Some(outcome) => return Ok(outcome),
                None => earlier = None,
            }
        }
    }

    let config = InitConfig::load(path)?;
    let credentials =
        crate::handoff::machine::state_file::etcd_credentials(&options.credentials, &config.pki(), keep_in)?;
    let mut cluster = Cluster::new(endpoints.clone(), credentials);
    let begun = Beginning {
        options,
        path,
        config,
        endpoints,
        earlier: earlier.filter(|state| !state.intent.has_ended()),
    };
    let (state, draft) = report.timed("checks", begun.check(&mut cluster, report)).await?;

    let mut run = Run::new(report, Goal::Join, cluster, Some(state.clone()))?;
    run.draft = Some(draft);
    run.evidence.fresh_snapshot |= state.has_fresh_snapshot();
    if options.dry_run {
        return run.rehearse().await.map(|()| Outcome::Done);
    }
    // What an aborted attempt moved aside is kubeadm's to write again, but for kube-vip.
    ABORTED.put_back(&[Component::KubeVip])?;
    files::remove_if_present(ABORTED.path())?;
    state.mark_this_boot()?;
    state.save()?;
    crate::crash_point::after("save-state");

    match run.until_ended().await.inspect_err(|_| advise_on_membership(&run, report))? {
        Ending::Joined => {
            tracing::info!(
                "this node is a learner; kubeadm init may start, and the guardian will promote it"
            );
            Ok(Outcome::Done)
        }
        _ => bail!("the handoff was aborted, because {}", run.abort_reason()),
    }
}

/// Goes on with an attempt that is past its checks. `None` if it was aborted, so that a new one can begin.
async fn resume(mut run: Run<'_>, dry_run: bool, report: &Report) -> Result<Option<Outcome>> {
    if dry_run {
        return run.rehearse().await.map(|()| Some(Outcome::Done));
    }
    if run.until_ended().await.inspect_err(|_| advise_on_membership(&run, report))? == Ending::Aborted {
        return Ok(None);
    }
    tracing::info!("nothing to do: this node has joined etcd already");
    Ok(Some(Outcome::NothingToDo))
}
