//! `prekubeadm`: everything before `kubeadm init`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clients::etcd::{Cluster, CredentialFlags, parse_endpoints};
use clients::files;
use clients::kubeadm::init_config::{self, InitConfig};
use clients::kubeadm::{Component, block};
use planner::handoff::model::{Command, Ending, Intent, Size};
use planner::handoff::plan::start::{self, Joining};
use planner::refusal::Refused;

use super::beginning::{Beginning, Outdated};
use super::certificate::TemporaryCertificate;
use super::failure::{self, FailureContext};
use super::flags::{ApiServerFlags, SkipChecks};
use super::queue::Queue;
use super::{advice, endings};
use crate::handoff::checks::{NewDisk, Planned};
use crate::handoff::engine::{self, Run};
use crate::handoff::machine::state_file;
use crate::node::STATE_DIRECTORY;
use crate::node::lock::{self, Lock};
use crate::node::manifests::{self, ABORTED};
use crate::output::report::{Outcome, Report, UsageError};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Legacy etcd members: IP, NAME:IP, "name:NAME ip:IP", HOST, HOST:PORT, URLs or comma lists. One live one is enough
    #[arg(value_name = "ENDPOINT")]
    pub endpoints: Vec<String>,
    /// How many new machines vote before any legacy member goes: an odd number, the same on each [default: 1, if the
    /// legacy etcd tolerates no failure either]
    #[arg(long, value_name = "N")]
    pub members: Option<Size>,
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
    pub skip: SkipChecks,
    /// Run the checks and print the steps, but change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub credentials: CredentialFlags,
    #[command(flatten)]
    pub api_server: ApiServerFlags,
}

impl Options {
    pub fn size(&self) -> Size {
        self.members.unwrap_or(Size::ONE)
    }
}

pub(crate) async fn run(options: Options, report: &Report) -> Result<Outcome> {
    let config = match init_config::locate(options.config.as_deref()) {
        Err(_) if state_file::load()?.is_some_and(|state| state.intent == Intent::Completed) => {
            return Ok(endings::already_complete(report));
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
    let mut context = FailureContext::default();
    if options.dry_run {
        return prepare(&options, &config, &mut context, report).await;
    }

    block::set(&config, "prekubeadm has not finished")?;
    clients::crash_point::after("block-kubeadm");
    let _lock = Lock::take(lock::RUN, lock::TIMEOUT).await?;
    let result = prepare(&options, &config, &mut context, report).await;
    match &result {
        Ok(_) => block::lift(&config)?,
        Err(error) => {
            block::set(&config, &failure::summary(error)).unwrap_or_else(|error| tracing::warn!("{error:#}"));
            context.config = context.config.or_else(|| InitConfig::load(&config).ok());
            if let Err(error) = failure::publish(context, error).await {
                tracing::debug!("cannot tell the cluster: {error:#}");
            }
            report.advise("kubeadm init is blocked until a run of prekubeadm succeeds");
        }
    }
    result
}

/// Blocks kubeadm. If the named config does not exist, kubeadm will read the default one, so that is blocked.
pub fn block_after_usage_error(config: Option<&Path>) {
    if let Ok(config) = init_config::locate(config).or_else(|_| init_config::locate(None))
        && !init_config::is_for_join(&config)
    {
        let _ = block::set(&config, "prekubeadm was given bad arguments");
    }
}

async fn prepare(
    options: &Options,
    path: &Path,
    context: &mut FailureContext,
    report: &Report,
) -> Result<Outcome> {
    let endpoints = parse_endpoints(&options.endpoints)?;
    ensure!(!endpoints.is_empty(), UsageError("give the address of at least one legacy etcd member".into()));
    context.endpoints.clone_from(&endpoints);
    let size = options.size();
    size.require_odd()?;
    let certificate = TemporaryCertificate::unless(options.dry_run);
    let keep_in = certificate.directory();

    let mut earlier = state_file::load()?;
    let past_attempts = earlier.iter().flat_map(|it| it.retries.into_iter().chain([it.attempt])).collect();
    let state = earlier.as_ref();
    let (intent, rebooted) = (state.map(|state| state.intent), state_file::has_rebooted());
    match (start::joining(intent, rebooted, manifests::in_service(Component::Etcd)?)?, state) {
        (Joining::AlreadyDone, _) => return Ok(endings::already_complete(report)),
        (Joining::Resume(command), Some(state)) => {
            let mut run = Run::new(report, command, engine::cluster_of(state, keep_in)?, earlier.take())?;
            run.options.leaver = run.options.claim.map(|claim| claim.id);
            if let Some(outcome) = resume(run, options.dry_run).await? {
                return Ok(outcome);
            }
        }
        _ => {}
    }

    let config = InitConfig::load(path)?;
    let credentials = state_file::etcd_credentials(&options.credentials, &config.pki(), keep_in)?;
    let mut cluster = Cluster::new(endpoints.clone(), credentials);
    let beginning = Beginning {
        path,
        config: &config,
        options,
        endpoints,
        snapshot_directory: std::path::absolute(&options.snapshot_dir).ok().filter(|_| !options.no_snapshot),
        has_pulled: false.into(),
        past_attempts,
        earlier: earlier.filter(|state| !state.intent.has_ended()),
    };
    let mut queue = Queue::new(size);
    let outcome = loop {
        match join(&beginning, &mut queue, &mut cluster, report).await {
            Err(error) if error.is::<Refused>() && queue.another_has_acted(&mut cluster).await => {
                tracing::info!("another machine has acted meanwhile, so the checks run again")
            }
            Err(error) if error.is::<Outdated>() => tracing::info!("{error}"),
            outcome => break outcome,
        }
    };
    (context.config, context.cluster) = (Some(config), Some(cluster));
    outcome
}

async fn join(
    beginning: &Beginning<'_>,
    queue: &mut Queue,
    cluster: &mut Cluster,
    report: &Report,
) -> Result<Outcome> {
    let turn = queue.turn(cluster, beginning.earlier.as_ref(), report);
    let (turn, planned) = futures::join!(turn, Planned::of(beginning.config, NewDisk::Here));
    let (state, draft) = report.timed("checks", beginning.check(turn?, &planned, cluster, report)).await?;
    let run = &mut Run::new(report, Command::Prekubeadm, cluster.clone(), Some(state.clone()))?;
    run.host.draft = Some(draft);
    if beginning.options.dry_run {
        return engine::dry_run(run).await;
    }
    // kubeadm writes an aborted attempt's manifests again, except kube-vip's, which must be put back.
    ABORTED.put_back(&[Component::KubeVip])?;
    files::remove_if_present(ABORTED.path())?;
    ABORTED.prepare()?;
    state_file::mark_this_boot(&state)?;
    state_file::save(&state)?;
    clients::crash_point::after("save-state");

    match run.until_ended().await.inspect_err(|_| advice::on_membership(run))? {
        Ending::Joined => {
            tracing::info!(
                "this node is a learner; kubeadm init may start, and the guardian will promote it"
            );
            Ok(Outcome::Done)
        }
        _ if state.is_one_of_several() => {
            bail!("this machine has left the handoff, because {}", run.abort_reason())
        }
        _ => bail!("the handoff was aborted, because {}", run.abort_reason()),
    }
}

/// Resumes an attempt that has passed its checks. `None` if it was aborted, so that a new one can begin.
async fn resume(mut run: Run<'_>, dry_run: bool) -> Result<Option<Outcome>> {
    if dry_run {
        return engine::dry_run(&mut run).await.map(Some);
    }
    if run.until_ended().await.inspect_err(|_| advice::on_membership(&run))? == Ending::Aborted {
        return Ok(None);
    }
    tracing::info!("nothing to do: this node has joined etcd already");
    Ok(Some(Outcome::NothingToDo))
}
