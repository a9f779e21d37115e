//! `retire`: takes a legacy control plane out of service, so that no API server outlives its etcd.

mod agent;
mod node;
pub mod plan;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

pub use agent::run as run_agent;
use anyhow::Result;
use node::{LegacyNode, Mark};

use super::cluster::api::ApiAccess;
use super::cluster::legacy::LegacyCluster;
use super::cluster::{api, store, turn};
use super::commands::{Reach, Waivers};
use super::model::reason::Check;
use super::model::record::{Phase, Record};
use super::model::result::HandoffResult;
use super::model::state::State;
use crate::etcd::{Cluster, Connection, CredentialFlags, snapshot};
use crate::kube::{Access, Client};
use crate::kubeadm::{ADMIN_KUBECONFIG, PKI};
use crate::node::lock::Lock;
use crate::node::service::Service;
use crate::node::{STATE_DIRECTORY, lock};
use crate::progress::Wait;
use crate::refusal::Refused;
use crate::report::{Outcome, Report};

const API_TIMEOUT: Duration = Duration::from_secs(5);
/// A balancer may still lead to legacy API servers, which hang without their etcd.
pub(super) const CONNECTIONS: usize = 12;
const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Do not stop now: wait in the background, and stop just before this cluster's members are removed
    #[arg(long)]
    pub on_handoff: bool,
    /// Put this control plane back into service, and stop waiting for a handoff
    #[arg(long, conflicts_with = "on_handoff")]
    pub undo: bool,
    #[command(flatten)]
    pub waivers: Waivers,
    /// Say what would be done, but change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub agent: AgentOptions,
}

#[derive(Debug, Clone, clap::Args)]
pub struct AgentOptions {
    /// Where to save this node's snapshot before the legacy members are removed
    #[arg(long, value_name = "DIR", default_value = STATE_DIRECTORY)]
    pub snapshot_dir: PathBuf,
    /// Save no snapshot on this node
    #[arg(long)]
    pub no_snapshot: bool,
    #[command(flatten)]
    pub credentials: CredentialFlags,
}

impl AgentOptions {
    fn cluster(&self) -> Result<(Cluster, String)> {
        let (cluster, access) =
            Reach { endpoints: Vec::new(), credentials: self.credentials.clone() }.find()?;
        Ok((cluster, access.prefix))
    }

    fn command_line(&self) -> Result<Vec<OsString>> {
        let CredentialFlags { cacert, cert, key } = self.credentials.absolute();
        let directory = Some(std::path::absolute(&self.snapshot_dir)?);
        let paths = [
            ("--snapshot-dir", directory),
            ("--etcd-cacert", cacert),
            ("--etcd-cert", cert),
            ("--etcd-key", key),
        ];
        let paths = paths.into_iter().filter_map(|(flag, path)| Some([flag.into(), path?.into()])).flatten();
        Ok(["retire-agent".into()]
            .into_iter()
            .chain(paths)
            .chain(self.no_snapshot.then(|| "--no-snapshot".into()))
            .collect())
    }
}

pub async fn run(options: Options, report: &Report) -> Result<Outcome> {
    let node = LegacyNode::find()?;
    if options.undo {
        return undo(&node, &options, report).await;
    }
    let (mut cluster, prefix) = options.agent.cluster()?;
    let view = cluster.view().await;
    let handed_over = match &view {
        Ok(_) => None,
        Err(_) => published_result(CONNECTIONS).await,
    };
    if let Some(result) = handed_over {
        anyhow::ensure!(
            node.is_named_in(&result),
            "etcd does not answer, and this node is no legacy control plane"
        );
        return retire_now(&node, true, &options, report).await;
    }
    let view = view.inspect_err(|_| {
        report.advise(format!(
            "if the handoff is complete, make the endpoint in {ADMIN_KUBECONFIG} lead to the new control plane, and run this again"
        ))
    })?;
    let source = cluster.member(view.source)?;
    let record = store::read(&source).await?.record.map(|(record, _)| record);
    if State::load()?.is_some_and(|state| !state.intent.has_ended()) {
        anyhow::bail!(
            "this is the first Cluster API machine\n  fix: run `etcd-handoff retire` on the legacy control planes"
        );
    }
    if options.on_handoff {
        return arm(&node, &mut cluster, &options, report).await;
    }

    let retirement = retire_unless_last(&node, &source, &prefix, record, &options, report);
    if options.dry_run { retirement.await } else { turn::take(&source, retirement).await }
}

async fn retire_unless_last(
    node: &LegacyNode,
    etcd: &Connection,
    prefix: &str,
    record: Option<Record>,
    options: &Options,
    report: &Report,
) -> Result<Outcome> {
    if !node.is_retired()? {
        let access = ApiAccess::find(PKI.as_ref())?;
        let mut others = LegacyCluster::read(etcd.clone(), prefix, Some(&access)).await?.api_addresses;
        others.extend(record.iter().map(|record| record.new_node.api_server()));
        others.retain(|address| *address != node.api_server);
        let alone = api::first_ready(&access.clients(&others, API_TIMEOUT)).await.err().map(|error| {
            let fix = "use `etcd-handoff retire --on-handoff`, which waits for the new API server";
            Check::LastApiServer.refuse(format!("no other API server is ready: {error:#}"), fix)
        });
        Refused::unless_waived(alone.into_iter().collect(), &options.waivers.checks, report)?;
    }
    let complete = record.is_some_and(|record| record.phase == Phase::Complete && node.is_legacy_in(&record));
    retire_now(node, complete, options, report).await
}

async fn arm(
    node: &LegacyNode,
    cluster: &mut Cluster,
    options: &Options,
    report: &Report,
) -> Result<Outcome> {
    if !options.agent.no_snapshot {
        snapshot::require_room(&options.agent.snapshot_dir, cluster.view().await?.largest_db_bytes())?;
    }
    if options.dry_run {
        report.say(format_args!(
            "Nothing was changed. A real run would start {}.",
            Service::Retire.unit_name()
        ));
        return Ok(Outcome::Done);
    }
    restart_agent(&options.agent).await?;
    let mut wait = Wait::up_to(SIGN_IN_TIMEOUT);
    loop {
        let source = cluster.view().await?.source;
        if store::read(&cluster.member(source)?)
            .await?
            .retirers
            .iter()
            .any(|retirer| retirer.node == node.name)
        {
            break;
        }
        wait.pause(format_args!("{} to sign in to etcd; see its log", Service::Retire.unit_name())).await?;
    }
    report.say(format_args!(
        "{} keeps serving. Just before the legacy members are removed, it will save a snapshot and stop its control plane.\n\
         `etcd-handoff retire --undo` cancels this.",
        node.name
    ));
    Ok(Outcome::Done)
}

/// With `for_good`, etcd has moved already, and this node's member stops too.
async fn retire_now(
    node: &LegacyNode,
    for_good: bool,
    options: &Options,
    report: &Report,
) -> Result<Outcome> {
    let etcd = match (node.is_stacked(), for_good) {
        (false, _) => "",
        (true, true) => ", and its removed etcd, whose data stays",
        (true, false) => "; its etcd runs on until its member is removed",
    };
    if options.dry_run {
        report.say(format_args!(
            "Nothing was changed. A real run would stop the control plane of {}{etcd}.",
            node.name
        ));
        return Ok(Outcome::Done);
    }
    {
        let _lock = Lock::take(lock::RUN, lock::PATIENCE).await?;
        Mark::ByHand.set()?;
        node.stop_serving().await?;
        if for_good {
            node.stop_etcd()?;
        }
    }
    if !for_good && !Service::Retire.is_running() {
        Service::Retire.start(&options.agent.command_line()?).await?;
    }
    report.say(format_args!("Stopped the control plane of {}{etcd}.", node.name));
    Ok(Outcome::Done)
}

async fn undo(node: &LegacyNode, options: &Options, report: &Report) -> Result<Outcome> {
    let removed = Mark::EtcdMoved.is_set().then(|| {
        Check::MemberRemoved.refuse(
            "the etcd that this control plane used has been removed from the cluster",
            "leave this node retired, unless the manual's recovery page tells you to skip this check",
        )
    });
    Refused::unless_waived(removed.into_iter().collect(), &options.waivers.checks, report)?;
    if !node.is_touched()? && !Service::Retire.is_installed() {
        tracing::info!("nothing to do: this control plane is in service, and waits for no handoff");
        return Ok(Outcome::NothingToDo);
    }
    if options.dry_run {
        report
            .say(format_args!("Nothing was changed. A real run would put {} back into service.", node.name));
        return Ok(Outcome::Done);
    }
    stop_agent().await?;
    let _lock = Lock::take(lock::RUN, lock::PATIENCE).await?;
    node.resume().await?;
    report.say(format_args!("{} is in service again, and waits for no handoff.", node.name));
    Ok(Outcome::Done)
}

async fn stop_agent() -> Result<()> {
    Service::Retire.uninstall()?;
    Lock::take(&Service::Retire.to_string(), lock::PATIENCE).await.map(drop)
}

/// A new start, since the options may have changed.
async fn restart_agent(options: &AgentOptions) -> Result<()> {
    if Service::Retire.is_installed() {
        stop_agent().await?;
    }
    Service::Retire.start(&options.command_line()?).await
}

/// The result of a complete handoff, read through the shared endpoint.
pub(super) async fn published_result(connections: usize) -> Option<HandoffResult> {
    let access = Access::from_files(&[ADMIN_KUBECONFIG.into()], None).ok()?;
    let ask =
        async || Client::new(access.clone()).with_timeout(API_TIMEOUT).get(&HandoffResult::address()).await;
    let tries = std::iter::repeat_with(|| Box::pin(ask())).take(connections);
    let config_map = futures::future::select_ok(tries).await.ok()?.0?;
    HandoffResult::from_config_map(&config_map).ok()
}
