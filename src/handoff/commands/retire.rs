//! `retire`: takes a legacy control plane out of service, so that no API server outlives its etcd.

use std::time::Duration;

use anyhow::{Result, bail};
use clients::etcd::snapshot;
use clients::kubeadm::ADMIN_KUBECONFIG;
use clients::progress::Wait;
use planner::handoff::model::{NodeCommand, NodeEnding, NodeNext};
use planner::handoff::plan::legacy_node::assume_done;

use super::flags::SkipChecks;
use super::retire_agent::AgentOptions;
use crate::handoff::engine::legacy_node::NodeRun;
use crate::handoff::machine::legacy_node::LegacyNode;
use crate::node::api_server;
use crate::node::lock::Lock;
use crate::node::service::Service;
use crate::output::report::{Outcome, Report};

const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Do not stop now: wait in the background, and stop when the handoff switches to the new machines
    #[arg(long)]
    pub on_handoff: bool,
    /// Put this control plane back into service, and stop waiting for a handoff
    #[arg(long, conflicts_with = "on_handoff")]
    pub undo: bool,
    #[command(flatten)]
    pub skip: SkipChecks,
    /// Say what would be done, but change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub agent: AgentOptions,
}

pub async fn run(options: Options, report: &Report) -> Result<Outcome> {
    let command = match (options.undo, options.on_handoff) {
        (true, _) => NodeCommand::Undo,
        (_, true) => NodeCommand::Arm,
        _ => NodeCommand::Retire,
    };
    let node = LegacyNode::find()?;
    let mut run = options.agent.prepare(command, &node, report)?;
    run.state.waived.extend(options.skip.waivers().0);
    if command == NodeCommand::Undo {
        node.peer_endpoints().iter().for_each(|endpoint| run.cluster.add_endpoint(endpoint));
    }

    let ending = until_ended(&mut run, options.dry_run).await;
    if let Some(lock) = run.retire_lock.take() {
        lock.end().await;
    }
    let ending = ending?;
    if ending == NodeEnding::NothingToUndo {
        tracing::info!("nothing to do: this control plane is in service, and waits for no handoff");
        return Ok(Outcome::NothingToDo);
    }
    report.say(describe(ending, &node, options.dry_run));
    Ok(Outcome::Done)
}

async fn until_ended(run: &mut NodeRun<'_>, dry_run: bool) -> Result<NodeEnding> {
    let _lock = Lock::for_a_run_unless(dry_run).await?;
    if run.command == NodeCommand::Undo && !dry_run {
        // Undoes the drain of a `retire` that was killed together with its failsafe.
        api_server::admit_clients(run.node.api_server);
    }
    let (mut wait, mut observation) = (Wait::up_to(SIGN_IN_TIMEOUT), run.observe().await?);
    if let (NodeCommand::Arm, Ok(shared), Some(directory)) =
        (run.command, &observation.etcd, &run.settings.snapshot_directory)
    {
        snapshot::require_room(directory, shared.view.largest_db_bytes())?;
    }
    loop {
        match run.decide(&mut observation).await {
            NodeNext::Do(step) if dry_run => {
                assume_done(step, &mut observation, &mut run.state);
                continue;
            }
            NodeNext::Do(step) => run.execute(step, &observation).await?,
            NodeNext::Wait(what) => wait.pause(what).await?,
            NodeNext::Done(ending) => return Ok(ending),
            NodeNext::Refuse(refusal) => return Err(refusal.into()),
            NodeNext::Fail(cause) => {
                if observation.etcd.is_err() {
                    run.report.advise(format!(
                        "if the handoff is complete, make the endpoint in {ADMIN_KUBECONFIG} lead to the new control plane, and run this again"
                    ));
                }
                bail!(cause)
            }
            other => bail!("{other:?} is for the agent"),
        }
        observation = run.observe().await?;
    }
}

fn describe(ending: NodeEnding, node: &LegacyNode, dry_run: bool) -> String {
    let name = &node.name;
    let etcd = match (node.is_stacked(), ending) {
        (false, _) => "",
        (true, NodeEnding::RetiredForGood) => ", and its removed etcd, whose data stays",
        (true, _) => "; its etcd runs on until its member is removed",
    };
    let (would, did) = match ending {
        NodeEnding::Armed => (
            format!("start {}", Service::Retire.unit_name()),
            format!(
                "{name} keeps serving. At the switch, it will save a snapshot and stop its \
                 control plane.\n`etcd-handoff retire --undo` cancels this."
            ),
        ),
        NodeEnding::Retired | NodeEnding::RetiredForGood => (
            format!("stop the control plane of {name}{etcd}"),
            format!("Stopped the control plane of {name}{etcd}."),
        ),
        NodeEnding::InService | NodeEnding::NothingToUndo => (
            format!("put {name} back into service"),
            format!("{name} is in service again, and waits for no handoff."),
        ),
    };
    if dry_run { format!("Nothing was changed. A real run would {would}.") } else { did }
}
