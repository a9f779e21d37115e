//! The guardian: runs the loop on a new machine whenever no command does.

use std::time::{Duration, Instant};

use anyhow::Result;
use clients::etcd::ClusterId;
use planner::handoff::model::{AttemptId, Command, GuardianStatus, LocalState, PlaceClaim, Record, Wait};
use planner::handoff::plan::requests::Role;
use planner::handoff::plan::start;
use planner::stored_format::Stored;

use crate::handoff::cluster::leased_key::LeasedKey;
use crate::handoff::cluster::store;
use crate::handoff::engine::{self, BackgroundTasks, RequestWatcher, Run, Turn, WatcherConfig};
use crate::handoff::machine::state_file;
use crate::node::lock::{self, Lock};
use crate::node::service::Service;
use crate::output::report::{Outcome, Output, Report};
use crate::repair::recover::fence::Fence;

const WHILE_A_COMMAND_RUNS: Duration = Duration::from_millis(100);
/// The pause after a failure is long, since a refusal usually needs the operator.
const AFTER_A_FAILURE: Duration = Duration::from_secs(30);

pub async fn run() -> Result<Outcome> {
    let Some(claim) = Service::Guardian.claim().await else { return Ok(Outcome::NothingToDo) };
    // On a full or read-only disk, the state file cannot record that the attempt has ended.
    let mut ended = None;
    while let Some(state) = live_state()?.filter(|state| Some(guarded(state)) != ended) {
        ended = Some(guarded(&state));
        let (fence, credentials) = (Fence::default(), state.credentials.clone());
        // Machines that were given up may come back, and list no legacy member any more.
        if state_file::has_rebooted() {
            fence.look();
        }
        fence.beside(&credentials, guard(state, &fence)).await?;
    }
    drop(claim);
    Service::Guardian.reload_systemd().await;
    Ok(Outcome::Done)
}

/// A recovery gives the cluster a new ID, and the guardian then begins anew.
fn guarded(state: &LocalState) -> (AttemptId, PlaceClaim, ClusterId) {
    (state.attempt, state.claim(), state.cluster_id)
}

/// The state of an attempt under way. Without one, the guardian uninstalls itself.
fn live_state() -> Result<Option<LocalState>> {
    let load = || anyhow::Ok(state_file::load()?.filter(|state| !state.intent.has_ended()));
    let state = load()?;
    // Uninstall only under the lock, or a new prekubeadm could lose its guardian.
    if state.is_none()
        && let Some(_lock) = Lock::try_take(lock::RUN)?
        && load()?.is_none()
    {
        Service::Guardian.uninstall()?;
    }
    Ok(state)
}

/// Returns when this attempt has ended, or another has taken its place.
async fn guard(mut on_disk: LocalState, fence: &Fence) -> Result<()> {
    tracing::info!("guarding the handoff to {}", on_disk.node.name);
    let part = guarded(&on_disk);
    let tasks =
        on_disk.claim().wanted.policy().has_helping_guardians().then(|| BackgroundTasks::begin(&on_disk));
    let watcher = RequestWatcher::begin(WatcherConfig {
        role: Role::NewMachine(on_disk.attempt, on_disk.claim()),
        node: on_disk.node.name.clone(),
        cluster: engine::cluster_of(&on_disk, None)?,
        pki: on_disk.kubeadm.pki.clone(),
        etcd_prefix: None,
        arguments: Vec::new(),
    });
    let mut key: Option<LeasedKey> = None;
    // Nobody reads the guardian's result.
    let report = Report::new("guardian", Output::Text);
    let cluster = engine::cluster_of(&on_disk, None)?;
    let mut run = Run::new(&report, Command::Guardian, cluster, Some(on_disk.clone()))?;
    let mut resume_at = Instant::now();
    while run.host.state.as_ref().is_some_and(|state| !state.intent.has_ended()) {
        let (began, lock) = (Instant::now(), take_the_lock(&mut run).await?);
        let Some(state) = live_state()?.filter(|state| guarded(state) == part) else { break };
        let changed = state != on_disk && Some(&state) != run.host.state.as_ref();
        on_disk = state;
        let (node, is_disk_full) = (on_disk.node.name.clone(), state_file::is_disk_full(&on_disk));
        let status =
            serde_json::to_vec(&GuardianStatus { node, is_disk_full, reads_format: Record::FORMAT })?;
        match &key {
            Some(key) => key.set(status),
            None if began < resume_at => {}
            None => {
                let cluster = engine::cluster_of(&on_disk, None)?;
                key = Some(LeasedKey::publish(cluster, store::guardian_key(on_disk.claim().id), status))
            }
        }
        if changed || lock.is_none() {
            run.start_over(on_disk.clone())?;
            resume_at = began;
        }
        if lock.is_none() || began < resume_at {
            drop(lock);
            tokio::time::sleep(WHILE_A_COMMAND_RUNS).await;
            continue;
        }

        let turn = run.turn().await;
        drop(lock);
        fence.look_unless_whole(run.view().filter(|_| !matches!(turn, Ok(Turn::Waiting(Wait::Quorum, _)))));
        let outcome = match turn {
            Ok(Turn::Waiting(wait, detail)) => run.pause(wait, &detail, began).await,
            other => other.map(drop),
        };
        if let Err(error) = outcome {
            tracing::error!("{error:#}");
            run.step_down(Some(&error)).await;
            // An abort on a legacy node must not wait for a guardian that cannot go on.
            release(&mut key).await;
            resume_at = Instant::now() + AFTER_A_FAILURE;
            run.try_again();
        }
    }
    run.step_down(None).await;
    if let Some(tasks) = tasks {
        tasks.end().await;
    }
    release(&mut key).await;
    watcher.end().await;
    Ok(())
}

/// Takes the node's lock. A suspended command may hold it indefinitely, so during an abort this bypasses it.
async fn take_the_lock(run: &mut Run<'_>) -> Result<Option<Lock>> {
    if let Some(lock) = Lock::try_take(lock::RUN)? {
        return Ok(Some(lock));
    }
    let Some(bypass) = Lock::try_bypass(lock::RUN)? else { return Ok(None) };
    let is_dismissed = run.observe().await.is_ok_and(|observation| start::is_dismissed(&observation));
    Ok(is_dismissed.then_some(bypass))
}

async fn release(key: &mut Option<LeasedKey>) {
    if let Some(key) = key.take() {
        key.release().await;
    }
}
