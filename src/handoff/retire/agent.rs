//! The background half of `retire`: follows the handoff's phase in etcd.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::AgentOptions;
use super::node::{LegacyNode, Mark};
use super::plan::{self, Action, Sight};
use crate::etcd::{Cluster, MemberView, snapshot};
use crate::handoff::cluster::presence::Presence;
use crate::handoff::cluster::store;
use crate::handoff::model::record;
use crate::handoff::model::record::{Phase, Record, RecordVersion, Retirer};
use crate::node::lock;
use crate::node::lock::Lock;
use crate::node::service::Service;
use crate::report::{Outcome, Report};

const POLL_EVERY: Duration = Duration::from_millis(200);
const AFTER_A_FAILURE: Duration = Duration::from_secs(1);
/// While the phase is `retiring`, losing the new machine leaves no API server at all.
const NEW_MEMBER_LOST_AFTER: Duration = Duration::from_secs(5);

struct Agent {
    options: AgentOptions,
    node: LegacyNode,
    cluster: Cluster,
    word: Retirer,
    stopped: bool,
    snapshot_for: Option<RecordVersion>,
    new_machine_silent_since: Option<Instant>,
}

pub async fn run(options: AgentOptions, _: &Report) -> Result<Outcome> {
    let Some(claim) = Service::Retire.claim().await else { return Ok(Outcome::NothingToDo) };
    let node = LegacyNode::find()?;
    let word = Retirer {
        format: record::FORMAT,
        node: node.name.clone(),
        api_server: node.api_server,
        retired_for: None,
        returned_for: None,
        snapshot: None,
        problem: None,
    };
    // By address, since two nodes may share a name.
    let key = format!("{}{}", store::RETIRERS, node.api_server);
    let presence = Presence::sign_in(options.cluster()?.0, key, serde_json::to_vec(&word)?);
    let cluster = options.cluster()?.0;
    let mut agent = Agent {
        options,
        node,
        cluster,
        word,
        stopped: false,
        snapshot_for: None,
        new_machine_silent_since: None,
    };
    tracing::info!("waiting for a handoff");

    while Service::Retire.is_installed() {
        let outcome = agent.turn().await;
        let problem = outcome.as_ref().err().map(|error| format!("{error:#}"));
        if let Some(problem) = problem.as_ref().filter(|_| problem != agent.word.problem) {
            tracing::warn!("{problem}");
        }
        agent.word.problem = problem;
        presence.say(serde_json::to_vec(&agent.word)?);
        match outcome {
            Ok(Action::Idle | Action::Confirm) => tokio::time::sleep(POLL_EVERY).await,
            Ok(action) => crate::crash_point::after(&format!("retire-{}", <&str>::from(action))),
            Err(_) => tokio::time::sleep(AFTER_A_FAILURE).await,
        }
    }
    presence.sign_out().await;
    Service::Retire.sign_off().await;
    drop(claim);
    Ok(Outcome::Done)
}

impl Agent {
    async fn turn(&mut self) -> Result<Action> {
        let (sight, handoff) = match self.look().await {
            Ok(seen) => seen,
            // After a reboot this node may know only members that are gone.
            Err(error) => {
                match super::published_result(1).await.filter(|result| self.node.is_named_in(result)) {
                    Some(_) => (
                        Sight { phase: Some(Phase::Complete), etcd_removed: true, ..self.own_sight()? },
                        None,
                    ),
                    None => return Err(error),
                }
            }
        };
        let version = handoff.as_ref().map(|(_, version)| *version);
        let action = plan::next(&sight);
        if matches!(action, Action::Idle | Action::Confirm) {
            self.word.retired_for = version.filter(|_| action == Action::Confirm);
            self.word.returned_for = version.filter(|_| sight.phase == Some(Phase::Aborting));
            return Ok(action);
        }

        let _lock = Lock::take(lock::RUN, lock::PATIENCE).await?;
        self.word.retired_for = None;
        match (action, handoff) {
            (Action::SaveSnapshot, _) => {
                let view = self.cluster.view().await?;
                let own = view.voters().find(|view| self.node.runs(&view.member) && view.is_healthy());
                let source = self.cluster.member(own.map_or(view.source, |view| view.member.id))?;
                snapshot::require_room(&self.options.snapshot_dir, view.largest_db_bytes())?;
                let saved = snapshot::save_in(&source, &self.options.snapshot_dir).await?;
                tracing::info!(path = %saved.path.display(), sha256 = saved.sha256, "saved {saved}");
                (self.word.snapshot, self.snapshot_for) = (Some(saved), version);
            }
            (Action::StopServing, _) => {
                self.node.stop_serving().await?;
                self.stopped = true;
            }
            (Action::Resume, _) if !Mark::ByHand.is_set() => {
                self.stopped = false;
                self.node.resume().await?;
            }
            (Action::CallOff, Some((record, version))) => {
                tracing::warn!("{} does not answer, so the legacy API servers stay", record.new_node.name);
                let source = self.cluster.view().await?.source;
                let held = Record { phase: Phase::Verified, ..record };
                store::swap(&self.cluster.member(source)?, Some(version), Some(&held)).await?;
            }
            (Action::Leave, _) => {
                self.node.stop_etcd()?;
                Service::Retire.uninstall()?;
                tracing::info!("this control plane is retired for good; any etcd data on it stays");
            }
            _ => {}
        }
        Ok(action)
    }

    fn own_sight(&self) -> Result<Sight> {
        Ok(Sight {
            by_hand: Mark::ByHand.is_set(),
            stopped: self.stopped,
            touched: self.node.is_touched()?,
            ..Sight::default()
        })
    }

    async fn look(&mut self) -> Result<(Sight, Option<(Record, RecordVersion)>)> {
        let view = self.cluster.view().await?;
        anyhow::ensure!(view.has_quorum, "etcd has no quorum");
        let stored = store::read(&self.cluster.member(view.source)?).await?;
        // The record of the handoff that brought this node about says nothing of the next.
        let handoff = stored
            .record
            .filter(|(record, _)| record.phase != Phase::Complete || self.node.is_legacy_in(record));
        let Some((record, version)) = &handoff else { return Ok((self.own_sight()?, None)) };

        let is_new = |view: &MemberView| record.new_node.owns(&view.member) && view.is_healthy();
        // The guardian's lease counts too, since a firewall may keep this node from the new client port.
        let silent =
            record.phase == Phase::Retiring && !stored.guardian_signed_in && !view.members.iter().any(is_new);
        self.new_machine_silent_since =
            silent.then(|| self.new_machine_silent_since.unwrap_or_else(Instant::now));
        let own: Vec<_> = record.legacy.members.iter().filter(|member| self.node.runs(member)).collect();
        let used = if own.is_empty() { record.legacy.members.iter().collect() } else { own };
        let sight = Sight {
            phase: Some(record.phase),
            etcd_removed: used.iter().all(|member| view.member(member.id).is_none()),
            new_member_lost: self
                .new_machine_silent_since
                .is_some_and(|since| since.elapsed() > NEW_MEMBER_LOST_AFTER),
            needs_snapshot: !self.options.no_snapshot && self.snapshot_for != Some(*version),
            ..self.own_sight()?
        };
        Ok((sight, handoff))
    }
}
