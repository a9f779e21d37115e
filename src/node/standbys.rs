//! Stops and starts a new machine's standbys, which must not be elected in place of the legacy ones.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use clients::files;
use clients::kubeadm::Component;
use planner::handoff::model::{Standby, Standbys};

use super::keepalived;
use super::manifests::{self, ABORTED, STOPPED};

const ALL: [Standby; 3] = [Standby::KubeControllerManager, Standby::KubeScheduler, Standby::AddressHolder];

fn pod_of(standby: Standby) -> Component {
    match standby {
        Standby::KubeControllerManager => Component::KubeControllerManager,
        Standby::KubeScheduler => Component::KubeScheduler,
        Standby::AddressHolder => Component::KubeVip,
    }
}

/// keepalived may be a service, which has no manifest to show that it was stopped.
fn keepalived_marker() -> PathBuf {
    STOPPED.path().join(".keepalived-stopped")
}

/// `recorded` are to be stopped. With `by_keepalived`, that holds the endpoint's address.
pub fn observe(recorded: &BTreeSet<Standby>, by_keepalived: bool) -> Result<Standbys> {
    let mut found = Standbys::default();
    for &standby in recorded {
        let is_keepalived = standby == Standby::AddressHolder && by_keepalived;
        let runs = manifests::in_service(pod_of(standby))? || (is_keepalived && keepalived::is_in_service()?);
        found.to_stop.extend(runs.then_some(standby));
    }
    for standby in ALL.into_iter().filter(|_| STOPPED.path().exists()) {
        let is_keepalived = standby == Standby::AddressHolder && keepalived_marker().exists();
        found.stopped.extend((is_keepalived || STOPPED.holds(pod_of(standby))?).then_some(standby));
    }
    Ok(found)
}

/// Returns once their pods have ended.
pub async fn stop(standbys: &BTreeSet<Standby>, by_keepalived: bool) -> Result<()> {
    STOPPED.take(&Vec::from_iter(standbys.iter().copied().map(pod_of)))?;
    if by_keepalived && standbys.contains(&Standby::AddressHolder) {
        files::write_atomically(&keepalived_marker(), "", 0o600)?;
        keepalived::stop(STOPPED).await?;
    }
    STOPPED.wait_until_stopped().await
}

pub async fn start(standbys: &BTreeSet<Standby>) -> Result<()> {
    STOPPED.put_back(&Vec::from_iter(standbys.iter().copied().map(pod_of)))?;
    if standbys.contains(&Standby::AddressHolder) && keepalived_marker().exists() {
        keepalived::start(STOPPED).await?;
        files::remove_if_present(&keepalived_marker())?;
    }
    STOPPED.remove_if_empty();
    Ok(())
}

/// For a machine that leaves: what is stopped goes where an abort puts it, so that the next attempt starts afresh.
pub async fn hand_to_the_abort() -> Result<()> {
    STOPPED.move_to(ABORTED, &ALL.map(pod_of))?;
    start(&ALL.into()).await
}
